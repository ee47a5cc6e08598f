"""Calls that reach every descriptor, index and mask of the TMA kernel, for a GPU and for Triton's interpreter."""

from dataclasses import dataclass, replace

import torch

from fp4kit import FP4Tensor, GeGLU, SquaredReLU, SwiGLU
from fp4kit.backends.operands import describe_linear
from fp4kit.backends.triton import linear, planner, targets
from fp4kit.backends.triton.plans import candidates
from support.cases import moved
from support.contract import assert_contract
from support.makers import in_layout, random_floats, random_fp4
from support.truth import true_gate, true_linear
from support.views import assert_surroundings_intact, awkward, awkward_fp4, with_nan_padding

NVIDIA = "plain/nvidia"


@dataclass(frozen=True)
class TmaCase:
    m: int
    n: int
    k: int
    format: str = "nvfp4"
    x_layout: str | None = NVIDIA  # None stands for floats, which the call quantizes.
    layout: str = NVIDIA
    batch: tuple[int, ...] = ()
    split_k: int = 1
    gate: object = None
    separate_up: bool = False
    scaled: bool = False  # There are tensor scales and a bias.


CASES = {
    "ragged": TmaCase(130, 260, 576, batch=(2,), scaled=True),
    "split-K past the end": TmaCase(9, 130, 1088, split_k=3),
    "plain scales": TmaCase(131, 140, 768, x_layout="plain", layout="plain", batch=(2,)),
    "quantized x": TmaCase(19, 70, 512, x_layout=None, layout="plain", batch=(2,), scaled=True),
    "mxfp4": TmaCase(133, 130, 384, "mxfp4", x_layout=None, batch=(2,)),
    "mxfp4 with plain scales": TmaCase(130, 70, 1024, "mxfp4", layout="plain"),
    "two tensors": TmaCase(130, 400, 512, gate=SwiGLU(), separate_up=True),
    "two halves with split-K": TmaCase(5, 300, 1024, layout="plain", split_k=2, gate=GeGLU(), scaled=True),
    "two halves": TmaCase(9, 512, 384, "mxfp4", gate=SwiGLU(), batch=(2,), scaled=True),
    "interleaved": TmaCase(70, 140, 384, "mxfp4", gate=SwiGLU(interleaved=True), scaled=True),
    "one row a result": TmaCase(70, 130, 128, "mxfp4", gate=SquaredReLU()),
}


def _packed(case, rows, negative_at):
    """One scale is negative, so that of the CTAs only some take the second loop."""
    shape = (*case.batch, rows, case.k)
    tensor = random_fp4(case.format, shape, tensor_scale=(*shape[:-1], 1) if case.scaled else None)
    if case.format == "nvfp4":
        tensor._scales[(..., *negative_at)] = tensor._scales.max() | 0x80
    return tensor


def _placed(tensor, layout, device):
    tensor = moved(in_layout(tensor, layout), device)
    return awkward_fp4(tensor, "padded") if layout == "plain" else with_nan_padding(tensor)


def _half(weight, index):
    codes, scales = (part.chunk(2, -2)[index].clone() for part in weight.to_packed())
    return FP4Tensor.from_packed(codes, scales, weight.format)


def check(case, device, monkeypatch, *, general=False):
    """Runs the case on the TMA kernel, or the general one, and compares the result with the truth."""
    weight = _packed(case, case.n, (-1, -1))
    activations = None if case.x_layout else case.format
    x = (
        _packed(case, case.m, (1, 0))
        if case.x_layout
        else random_floats((*case.batch, case.m, case.k), dtype=torch.float32)
    )
    bias = random_floats((*case.batch, case.n), dtype=torch.float32) if case.scaled else None
    truth = true_linear(x, weight, bias, activations=activations)
    truth = true_gate(truth, case.gate) if case.gate else truth

    x = _placed(x, case.x_layout, device) if case.x_layout else x.to(device)
    parts = [_half(weight, 0), _half(weight, 1)] if case.separate_up else [weight]
    weight, *up = (_placed(part, case.layout, device) for part in parts)
    bias, out = moved(bias, device), awkward(torch.full(truth.shape, torch.nan, device=device), "padded")
    problem = describe_linear(x, weight, bias, activations, None, out, case.gate)
    problem = replace(problem, n=case.n, separate_up=case.separate_up)

    target = targets.target_of(problem.device)
    plan = list(candidates(problem, target))[-1] if general else planner.choose_tma_plan(problem, target)
    monkeypatch.setattr(linear, "choose_plan", lambda problem, target: replace(plan, split_k=case.split_k))
    linear.bind_linear(problem)(x, weight, bias, None, out, *up)
    assert_contract(out.cpu(), truth)
    assert_surroundings_intact(out)
