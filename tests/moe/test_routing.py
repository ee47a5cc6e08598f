"""Whatever the ids and weights hold, each token gets its own experts' results."""

import pytest
import torch

import fp4kit
from fp4kit.backends import per_expert
from support.contract import assert_same_bits
from support.experts import FEW, MANY, Layer, assert_moe_contract, checked_moe, input_scales

few_and_many = pytest.mark.parametrize("tokens", [FEW, MANY])
USUAL = Layer()


def test_empty_axes(device, backend):
    assert checked_moe(USUAL.call(0, device)).shape == (0, USUAL.hidden)
    assert not checked_moe(Layer(top_k=0).call(FEW, device)).any()
    call = USUAL.call(FEW, device)
    no_experts = {name: call[name][:0] for name in ("gate_up", "down", "gate_up_bias", "down_bias")}
    assert_same_bits(fp4kit.moe(**call | no_experts, backend=backend), torch.zeros_like(call["x"]))


@few_and_many
def test_experts_with_no_tokens_have_no_effect(device, tokens):
    call = USUAL.call(tokens, device)
    call["expert_ids"] = torch.tensor([1, 2, 4], device=device)[call["expert_ids"] % 3]
    for name in ("gate_up_bias", "down_bias"):
        call[name][[0, 3, 5]] = torch.nan
    assert checked_moe(call).isfinite().all()


@few_and_many
@pytest.mark.parametrize("expert", [0, USUAL.experts - 1])
def test_every_slot_on_one_expert(device, tokens, expert):
    call = USUAL.call(tokens, device)
    call["expert_ids"].fill_(expert)
    checked_moe(call)


@few_and_many
def test_a_repeated_expert_counts_each_time(device, tokens):
    call = USUAL.call(tokens, device)
    call["expert_ids"][:, 2] = call["expert_ids"][:, 0]
    checked_moe(call)


@pytest.mark.parametrize("counts", [(1, 7, 8, 9, 16, 17), (31, 33, 63, 64, 65, 0), (127, 128, 129, 0, 256, 257)])
def test_groups_that_end_at_and_beside_a_tile_s_edge(device, counts):
    call = USUAL.call(MANY, device)
    ids = torch.full((MANY * USUAL.top_k,), -1)
    ids[: sum(counts)] = torch.arange(USUAL.experts).repeat_interleave(torch.tensor(counts))
    call["expert_ids"] = ids[torch.randperm(len(ids))].view(MANY, -1).to(device)
    checked_moe(call)


@pytest.mark.parametrize("tokens", [1, 130])
def test_hundreds_of_experts(device, tokens):
    checked_moe(Layer(experts=260, top_k=8, hidden=64, intermediate=32).call(tokens, device))


@pytest.mark.parametrize(
    ("id_dtype", "weight_dtype", "tokens"),
    [
        (torch.int32, torch.bfloat16, FEW),
        (torch.int32, torch.float16, MANY),
        (torch.int64, torch.float64, FEW),
        (torch.int64, torch.float8_e4m3fn, FEW),
    ],
    ids=str,
)
def test_dtypes_of_the_routing(device, id_dtype, weight_dtype, tokens):
    call = USUAL.call(tokens, device)
    call["expert_ids"][0, 0] = -1
    call |= {"expert_ids": call["expert_ids"].to(id_dtype), "expert_weights": call["expert_weights"].to(weight_dtype)}
    assert_moe_contract(fp4kit.moe(**call), call)


@few_and_many
@pytest.mark.parametrize("outside", [-1, USUAL.experts, 2**31 - 1, 2**32 + 1, -(2**63)])
def test_an_id_out_of_range_contributes_nothing(device, tokens, outside):
    call = USUAL.call(tokens, device)
    absent = torch.rand(tokens, USUAL.top_k, device=device) < 0.3
    absent[0], absent[1, 0], absent[1, 1] = True, True, False
    call["expert_ids"][absent] = outside
    call["expert_weights"][absent] = torch.nan
    result = checked_moe(call)
    assert result.isfinite().all()
    assert not result[0].any()


@few_and_many
def test_no_id_in_range(device, tokens):
    call = USUAL.call(tokens, device)
    call["expert_ids"] += USUAL.experts
    call["x"].fill_(torch.nan)
    assert not checked_moe(call).any()


def test_ranks_that_hold_some_experts_each_add_up_to_the_whole(device):
    call, share = USUAL.call(FEW, device), USUAL.experts // 2
    total = 0
    for first in (0, share):
        own = {name: call[name][first : first + share] for name in ("gate_up", "down", "gate_up_bias", "down_bias")}
        total += checked_moe(call | own | {"expert_ids": call["expert_ids"] - first}).float()
    assert_moe_contract(total.to(USUAL.dtype), call)


@few_and_many
def test_slots_are_added_in_order(device, tokens):
    """Two huge terms cancel exactly. A small one survives after them, and is lost before or between them."""
    call = USUAL.call(tokens, device)
    call["expert_ids"] = call["expert_ids"][:, :1].repeat(1, 3)

    def with_weights(*weights):
        return fp4kit.moe(**call | {"expert_weights": torch.tensor(weights, device=device).repeat(tokens, 1)})

    huge = 2.0**40
    assert_same_bits(with_weights(huge, -huge, 1.0), with_weights(0.0, 0.0, 1.0))
    assert not with_weights(1.0, huge, -huge).any()
    assert not with_weights(huge, 1.0, -huge).any()


def test_the_reference_s_way_for_gpus_gives_the_same_result(monkeypatch):
    call = Layer(activations="nvfp4").call(9) | input_scales((USUAL.experts,))
    call["expert_ids"][:3] = torch.tensor([[-1, 6, 7], [2, 2, -1], [5, 0, 5]])
    call["down_bias"][5, 0] = call["x"][4, 0] = call["expert_weights"][0, 0] = torch.nan
    expected = checked_moe(call, "reference")
    monkeypatch.setattr(per_expert, "_routes_of_own_tokens", per_expert._routes_of_all_tokens)
    assert_same_bits(fp4kit.moe(**call, backend="reference"), expected)
