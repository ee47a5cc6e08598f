"""What runs between the GEMMs of a step. On the CPU these check its definitions in torch."""

import pytest

from support.decoding import ATTENTIONS, NORMS, check_attention, check_norm


@pytest.mark.parametrize("case", NORMS, ids=str)
def test_the_norm_is_that_of_the_rounded_sum(case, device):
    check_norm(*case, device)


@pytest.mark.parametrize("case", ATTENTIONS, ids=str)
def test_attention_stores_the_token_and_reads_only_what_it_may_see(case, device):
    check_attention(*case, device)
