"""The fused forms that the GEMM tasks use give what their calls of `linear` would."""

import pytest
import torch

from fp4kit import FP4Tensor
from fp4kit.backends import reference
from fp4kit.ops import dispatch
from fp4kit.ops.linear import eager, fused
from support.contract import assert_contract
from support.experts import SILU
from support.makers import random_fp4
from support.truth import true_linear
from support.views import assert_surroundings_intact, awkward, awkward_fp4

M, N, K = 5, 32, 128


def _nvfp4(rows, device="cpu", **options):
    return random_fp4("nvfp4", (rows, K), device, **options)


PAIRS = {
    "alike": lambda device: (_nvfp4(N, device), _nvfp4(N, device)),
    "odd rows": lambda device: (_nvfp4(7, device), _nvfp4(7, device)),
    "prepared": lambda device: (_nvfp4(N, device, layout="prepared"), _nvfp4(N, device, layout="prepared")),
    "one misaligned": lambda device: (_nvfp4(N, device), awkward_fp4(_nvfp4(N, device), "misaligned")),
    "tensor scales": lambda device: (_nvfp4(N, device, tensor_scale=0.5), _nvfp4(N, device, tensor_scale=3.0)),
}


@pytest.mark.parametrize("make", PAIRS.values(), ids=PAIRS)
def test_two_weights_count_as_one(device, make):
    x, weights = _nvfp4(M, device), make(device)
    out = awkward(torch.zeros((M, weights[0].shape[0]), device=device), "padded")
    fused.dual_linear(x, *weights, SILU, out)
    assert_contract(out, true_linear(x, FP4Tensor.cat(weights), gate=SILU))
    assert_surroundings_intact(out)


@pytest.mark.parametrize(("rows", "columns"), [(N + 2, N), (N, 2 * N)])
def test_two_weights_and_their_result_must_fit(rows, columns):
    with pytest.raises(ValueError, match="out has shape"):
        fused.dual_linear(_nvfp4(M), _nvfp4(N), _nvfp4(rows), SILU, torch.zeros(M, columns))


@pytest.fixture
def joined(monkeypatch):
    """The numbers of groups that reach a back end which joins them."""
    counts = []

    def bind_groups(problems):
        def run(groups):
            counts.append(len(groups))
            for problem, (x, weight, out) in zip(problems, groups, strict=True):
                reference.bind_linear(problem)(x, weight, None, None, out)

        return run

    functions = {"bind_groups": bind_groups, "describe_groups": str, "bind_linear": reference.bind_linear}
    backend = type("Backend", (), {name: staticmethod(each) for name, each in functions.items()})
    monkeypatch.setattr(dispatch, "choose_for_linear", lambda problem, name=None: backend)
    for module in (eager, fused):
        monkeypatch.setattr(module, "_calls", {})
    return counts


def test_groups_are_joined_unless_their_results_overlap(joined):
    xs, weights, outs = [_nvfp4(M), _nvfp4(M)], [_nvfp4(N), _nvfp4(N)], [torch.zeros(M, N), torch.zeros(M, N)]
    fused.grouped_linear(xs, weights, outs)
    for x, weight, out in zip(xs, weights, outs, strict=True):
        assert_contract(out, true_linear(x, weight))
    fused.grouped_linear(xs, weights, [outs[0], outs[0]])
    assert_contract(outs[0], true_linear(xs[1], weights[1]))
    assert joined == [2]


def test_a_result_over_its_own_operand_is_refused(joined):
    weight = _nvfp4(N)
    with pytest.raises(ValueError, match="out overlaps weight"):
        fused.grouped_linear([_nvfp4(M)], [weight], [weight._codes.view(torch.float32).view(-1, N)[:M]])


def test_groups_may_be_empty_or_absent(joined):
    xs, weights, outs = [_nvfp4(0), _nvfp4(M)], [_nvfp4(N), _nvfp4(N)], [torch.zeros(0, N), torch.zeros(M, N)]
    fused.grouped_linear(xs, weights, outs)
    assert_contract(outs[1], true_linear(xs[1], weights[1]))
    fused.grouped_linear([], [], [])
    assert joined == [1]


def test_no_group_runs_if_a_later_one_is_invalid():
    outs = [torch.zeros(M, N), torch.zeros(M, N + 1)]
    with pytest.raises(ValueError, match="out has shape"):
        fused.grouped_linear([_nvfp4(M)] * 2, [_nvfp4(N)] * 2, outs)
    assert not outs[0].any()
