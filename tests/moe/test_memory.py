"""Awkward views, NaN that must stay where it is, the range of the scales, and sizes at which offsets overflow."""

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from support.contract import assert_same_bits
from support.experts import FEW, MANY, SILU, Layer, assert_moe_contract, checked_moe, input_scales
from support.makers import NAN_SCALE, in_layout, random_fp4
from support.views import awkward, awkward_fp4, with_nan_padding

few_and_many = pytest.mark.parametrize("tokens", [FEW, MANY])
GPU = torch.device("cuda", 0)
WEIGHTS = ("gate_up", "down")


def _in_view(argument, view):
    if isinstance(argument, FP4Tensor):
        return awkward_fp4(argument, view)
    return awkward(argument, view) if isinstance(argument, torch.Tensor) else argument


@pytest.mark.parametrize(
    ("view", "tokens"),
    [("padded", MANY), ("odd_rows", FEW), ("misaligned", MANY), ("transposed", FEW), ("every_other", FEW)],
)
def test_every_operand_in_a_view_amid_nan(device, view, tokens):
    call = Layer(layout="plain", tensor_scale="row").call(tokens, device)
    checked_moe({name: _in_view(argument, view) for name, argument in call.items()})


def test_strided_input_scales_and_a_broadcast_token(device):
    call = Layer(activations="nvfp4", format="nvfp4", tensor_scale="row", gate=SILU).call(12, device)
    scales = {name: awkward(scale, "every_other") for name, scale in input_scales((6,), device).items()}
    checked_moe(call | scales | {"x": call["x"][0].expand(12, -1)})


def test_shuffled_bytes_in_a_view_and_nan_in_their_padding(device):
    call = Layer(layout="aiter", intermediate=64, gate=SILU).call(40, device)
    expected = checked_moe(call | {name: with_nan_padding(call[name]) for name in WEIGHTS})
    assert_same_bits(checked_moe(call | {name: awkward_fp4(call[name], "padded") for name in WEIGHTS}), expected)


@few_and_many
def test_nan_in_a_token_reaches_only_that_token(device, tokens):
    call = Layer().call(tokens, device)
    call["x"][1, 200] = torch.nan
    assert checked_moe(call).isnan().any(1).nonzero().tolist() == [[1]]


@few_and_many
@pytest.mark.parametrize(("name", "row"), [("gate_up", 4), ("gate_up", 5), ("down", 4)], ids=["gate", "up", "down"])
def test_a_nan_scale_reaches_only_its_expert_s_tokens(device, name, row, tokens):
    """It has to pass the gate's clamps, and a weight of zero."""
    call = Layer(layout="plain").call(tokens, device)
    call["expert_ids"][:2] = torch.tensor([[0, 1, 2], [3, 4, 5]], device=device)
    call["expert_weights"][0, 2] = 0
    call[name]._scales[2, row, 1] = NAN_SCALE["mxfp4"]
    assert torch.equal(checked_moe(call).isnan().any(1), (call["expert_ids"] == 2).any(1))


@few_and_many
def test_the_whole_range_of_scale_bytes(device, format, tokens):
    """Each row takes its scales from a stretch of the range, and a tensor scale that brings it back to about 1."""
    layer = Layer(format=format, tensor_scale="row", gate=SILU, bias=None)
    call = layer.call(tokens, device)
    lowest, highest, stretch, unit, per_binade = (30, 220, 30, 127, 1) if format == "mxfp4" else (0, 126, 16, 56, 8)
    for name in WEIGHTS:
        shape = call[name].shape
        codes, offsets = random_fp4(format, shape, device, scales=(0, stretch)).to_packed()
        first = torch.randint(lowest, highest - stretch + 1, (*shape[:-1], 1), device=device)
        tensor_scale = torch.exp2((unit - first - stretch) / per_binade)
        weight = FP4Tensor.from_packed(codes, (first + offsets).byte(), format, tensor_scale=tensor_scale)
        call[name] = in_layout(weight, "prepared")
    checked_moe(call)


def test_float16_whose_unscaled_sums_would_overflow(device):
    layer = Layer(dtype=torch.float16, bias=torch.float16, format="nvfp4", tensor_scale="one", scales=(0x70, 0x7E))
    call = layer.call(FEW, device)
    call["x"] *= 4096
    call["gate_up"].tensor_scale.mul_(2.0**-20)
    # An expert's result overflows float16 too, until its weight is applied.
    call["down"].tensor_scale.mul_(4)
    call["expert_weights"] /= 256
    assert checked_moe(call).isfinite().all()


def _far_apart(tensor):
    """The same values, with the last entry of the first axis more than 2^31 elements after the first."""
    stride = 2**31 // (len(tensor) - 1) // 256 * 256 + 256
    memory = tensor.new_empty(stride * (len(tensor) - 1) + tensor[0].numel())
    return memory.as_strided(tensor.shape, (stride, *tensor.stride()[1:])).copy_(tensor)


@pytest.mark.gpu
@few_and_many
def test_offsets_past_31_bits(tokens, release_gpu_memory):
    call = Layer(layout="plain").call(tokens, GPU)
    call["expert_ids"][-1, 0] = 5
    far = {"x": _far_apart(call["x"])}
    for name in WEIGHTS:
        codes, scales = call[name].to_packed()
        far[name] = FP4Tensor.from_packed(_far_apart(codes), scales, "mxfp4")
    assert_moe_contract(fp4kit.moe(**call | far), call)


@pytest.mark.gpu
def test_65536_tokens(release_gpu_memory):
    """The slots' results are more than 2^31 elements together."""
    call = Layer(experts=16, top_k=12, hidden=2880, intermediate=96).call(65536, GPU)
    result = fp4kit.moe(**call)
    assert result.isfinite().all()
    rows = torch.cat((torch.arange(0, 65536, 61), torch.arange(65536 - 200, 65536))).to(GPU)
    assert_moe_contract(result[rows], call | {name: call[name][rows] for name in ("x", "expert_ids", "expert_weights")})


def _peak_bytes_for_each_slot(experts):
    call = Layer(experts=experts, top_k=8, hidden=64, intermediate=32).call(32768, GPU)
    fp4kit.moe(**call)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fp4kit.moe(**call)
    return (torch.cuda.max_memory_allocated() - before) / call["expert_ids"].numel()


@pytest.mark.gpu
def test_scratch_memory_follows_the_slots_and_not_the_experts():
    """The limits leave room for padding each expert's slots, and each row, to a tile."""
    with_few_experts = _peak_bytes_for_each_slot(8)
    assert with_few_experts <= 2048
    assert _peak_bytes_for_each_slot(260) <= 1.3 * with_few_experts
