"""The numerical contract, as assertions."""

import torch

import fp4kit
from support.makers import stored
from support.truth import true_linear

BACKEND_OF = {"cpu": "reference", "cuda": "cuda"}  # conftest.py enters what is built, and what the options choose.
BOUNDS = {torch.bfloat16: 3e-3, torch.float16: 5e-4, torch.float32: 2e-4}
FP8_BOUND = 5e-3
_SHORT_ROW = 8


def _bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def assert_same_bits(result, expected):
    """Tensors, or `FP4Tensor`s in any layouts. Zeros must agree in sign; NaNs may differ in payload."""
    assert result.shape == expected.shape
    if isinstance(result, fp4kit.FP4Tensor):
        assert result.format == expected.format
        assert (result.tensor_scale is None) == (expected.tensor_scale is None)
        for ours, theirs in zip(result.to_packed(), expected.to_packed(), strict=True):
            assert_same_bits(ours, theirs)
        if result.tensor_scale is not None:
            assert_same_bits(result.tensor_scale, expected.tensor_scale)
        return
    assert result.dtype == expected.dtype
    result, expected = result.detach(), expected.detach().to(result.device)
    wrong = (_bits(result) != _bits(expected)) & ~(result.isnan() & expected.isnan())
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} differ, first at {wrong.nonzero()[0].tolist()}: "
        f"{result[wrong][:4].tolist()} instead of {expected[wrong][:4].tolist()}"
    )


def assert_contract(result, truth, activations=None):
    """Every row of `result` is within the bound of the float64 `truth`, and NaN exactly where that is."""
    assert result.shape == truth.shape
    result, spoiled = result.detach(), truth.isnan()
    stray = result.isnan() != spoiled
    assert not stray.any(), f"NaN is wrong in {int(stray.sum())} places, first at {stray.nonzero()[0].tolist()}"
    if result.numel() == 0:
        return

    def row_norms(values):
        return values.masked_fill(spoiled, 0).reshape(-1, truth.shape[-1]).norm(dim=-1)

    size, error = row_norms(truth), row_norms(result.double() - truth)
    if truth.shape[-1] < _SHORT_ROW:
        # A few sums can all cancel by chance, which says nothing about the arithmetic.
        size = size.clamp(min=size.median())
    bound = FP8_BOUND if activations == "fp8" else BOUNDS[result.dtype]
    own_rounding = row_norms(truth.to(result.dtype).double() - truth)
    assert own_rounding.isfinite().all(), f"the truth overflows {result.dtype}"
    wrong = ~(error <= torch.maximum(bound * size, own_rounding + BOUNDS[torch.float32] * size))
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows exceed {bound}: rows {wrong.nonzero()[:4, 0].tolist()} "
        f"have relative errors {(error / size)[wrong][:4].tolist()}"
    )


def checked_linear(x, weight, bias=None, *, activations=None, input_scale=None, backend=None, **options):
    """Calls `linear` on the device's own back end, and asserts the contract and that no input changed."""
    rounding = {"activations": activations, "input_scale": input_scale}
    inputs = [part for operand in (x, weight, bias, input_scale) for part in stored(operand)]
    before = [part.clone() for part in inputs]
    result = fp4kit.linear(x, weight, bias, backend=backend or BACKEND_OF[weight.device.type], **rounding, **options)
    for part, copy in zip(inputs, before, strict=True):
        assert_same_bits(part, copy)
    assert result.device == weight.device
    assert_contract(result, true_linear(x, weight, bias, gate=options.get("gate"), **rounding), activations)
    return result
