"""The launches that carry out a plan. These are pure functions, so that every kernel can be built without a GPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from fp4kit.backends.interface import LinearProblem, Packed
from fp4kit.backends.triton import gfx950_gemm, tma, views
from fp4kit.backends.triton.conversions import Floats, fp8_program, quantize_program, row_amax_program, row_scales
from fp4kit.backends.triton.kernels.gated_gemm import gated_gemm, gated_reduce_split_k
from fp4kit.backends.triton.kernels.gemm import gemm, reduce_split_k
from fp4kit.backends.triton.kernels.tma_gemm import tma_gemm
from fp4kit.backends.triton.launch import Buffer, Kernel, Launch, Pointer, Program, constants
from fp4kit.backends.triton.plans import Plan
from fp4kit.backends.triton.targets import Target
from fp4kit.formats.layouts import PLAIN, ceil_div
from fp4kit.formats.spec import FORMATS, NVFP4

_SUMMED_COLUMNS = 512


@dataclass(frozen=True)
class Loop:
    """All that the loop over K is compiled with. An axis is ragged if a tile can pass its end."""

    x: views.Operand
    weight: views.Operand
    plan: Plan
    k_tiles: int
    ragged_m: bool
    ragged_n: bool
    ragged_k: bool
    quantizes_x: bool
    in_hardware: bool
    signed_scales: bool = False  # A scale may be negative, and the matrix unit takes no sign.

    @property
    def within_rows(self) -> Loop:
        return replace(self, x=self.x.within_rows, weight=self.weight.within_rows, ragged_m=False, ragged_n=False)

    @property
    def within_weight_rows(self) -> Loop:
        return replace(self, weight=self.weight.within_rows, ragged_n=False)


@dataclass(frozen=True)
class Activations:
    """The form in which the GEMM reads x, and the launches that bring x into that form."""

    operand: views.Operand
    values: Pointer
    scales: Pointer | None = None
    token_scale: Floats | None = None
    prepass: Program = field(default_factory=Program)


def _quantizes_in_hardware(target: Target) -> bool:
    return target.arch == "gfx950"


def activations_of(problem: LinearProblem, plan: Plan, target: Target) -> Activations:
    x, shape = problem.x, (problem.batch, problem.m, problem.k)
    as_given = views.operand(x, problem.m, problem.k)
    if isinstance(x, Packed):
        codes, scales = (Pointer(name, torch.uint8, x.aligned) for name in ("x", "x_scales"))
        return Activations(as_given, codes, scales, row_scales("token_scale", shape, x.tensor_scale_strides))
    source = Floats(Pointer("x", x.dtype, x.aligned), shape, x.strides)
    if problem.activations is None or not plan.prequantized:
        return Activations(as_given, source.pointer)
    if problem.activations == "fp8":
        quantized = Buffer("quantized", torch.bfloat16, shape)
        operand = views.Operand(views.contiguous(problem.k))
        return Activations(operand, quantized.pointer, prepass=fp8_program(source, quantized))

    format, prepass = FORMATS[problem.activations], Program()
    token_scale = row_scales("token_scale", shape, problem.input_scale_strides)
    if format == NVFP4 and token_scale is None:
        found = Buffer("token_scale", torch.float32, (problem.batch, problem.m, 1))
        prepass, token_scale = row_amax_program(source, found, as_scale=True), Floats.of(found)
    in_hardware, layout = _quantizes_in_hardware(target), tma.x_of(problem).scale_layout if plan.tma else PLAIN
    quantizing = quantize_program(
        source, format, format.recipes[0], token_scale, in_hardware=in_hardware, scale_layout=layout
    )
    codes, scales = (buffer.pointer for buffer in quantizing.buffers)
    operand = views.operand(tma.x_of(problem), *shape[1:]) if plan.tma else views.contiguous_packed(format, problem.k)
    return Activations(operand, codes, scales, token_scale, prepass + quantizing)


def output_of(problem: LinearProblem, token_scale: Floats | None) -> tuple[views.Output, tuple[Pointer | None, ...]]:
    per_weight_row = (problem.batch, problem.n, 1)
    weight_scale, bias = row_scales("weight_scale", per_weight_row, problem.weight.tensor_scale_strides), None
    if problem.bias:
        batch, _, column = problem.bias.strides
        bias = Floats(Pointer("bias", problem.bias.dtype), per_weight_row, (batch, column, 0))
    out = Floats(
        Pointer("out", problem.out.dtype, problem.out.aligned),
        (problem.batch, problem.m, problem.columns),
        problem.out.strides,
    )
    applied = (token_scale, weight_scale, bias)
    return (
        views.Output(out.view, *(each.view if each else None for each in applied)),
        (out.pointer, *(each.pointer if each else None for each in applied)),
    )


def loop_of(
    problem: LinearProblem, plan: Plan, target: Target, x: Activations
) -> tuple[Loop, tuple[Pointer | None, ...]]:
    loop = Loop(
        x=x.operand,
        weight=views.operand(problem.weight, problem.stored_rows, problem.k),
        plan=plan,
        k_tiles=plan.k_tiles(problem.k),
        ragged_m=problem.m % plan.tile_m != 0,
        ragged_n=problem.n % plan.tile_n != 0,
        ragged_k=problem.k % (plan.split_k * plan.tile_k) != 0,
        quantizes_x=problem.activations is not None and not plan.prequantized,
        in_hardware=_quantizes_in_hardware(target),
        signed_scales=plan.native and problem.weight.format == NVFP4,
    )
    weight = (Pointer(name, torch.uint8, problem.weight.aligned) for name in ("codes", "scales"))
    return loop, (x.values, x.scales, *weight)


def _gemm_launch(
    problem: LinearProblem,
    plan: Plan,
    target: Target,
    x: Activations,
    output: views.Output,
    output_pointers: tuple[Pointer | None, ...],
) -> Launch:
    loop, pointers = loop_of(problem, plan, target, x)
    function, values = gemm, constants(loop=loop, output=output)
    if problem.gate:
        function, values = gated_gemm, values + constants(gate=problem.gate)
        for name in ("up_codes", "up_scales"):
            pointers += (Pointer(name, torch.uint8, problem.weight.aligned) if problem.separate_up else None,)
    kernel = Kernel(function, (*pointers, *output_pointers), values, plan.warps, plan.stages, plan.mfma_size)
    return Launch(kernel, plan.workgroups(problem), problem.m)


def _tma_gemm_launch(
    problem: LinearProblem,
    plan: Plan,
    target: Target,
    x: Activations,
    output: views.Output,
    output_pointers: tuple[Pointer | None, ...],
) -> Launch:
    assert x.scales is not None
    tokens, weight = tma.x_of(problem), problem.weight
    pointers = (
        *tma.descriptors(x.values.name, x.scales.name, tokens, plan.tile_k),
        *tma.descriptors("codes", "scales", weight, plan.tile_k),
        *(tma.descriptors("up_codes", "up_scales", weight, plan.tile_k) if problem.separate_up else (None, None)),
    )
    values = constants(loop=tma.loop_of(plan, problem.k, weight.format, target), output=output, gate=problem.gate)
    kernel = Kernel(tma_gemm, (*pointers, *output_pointers), values, plan.warps, plan.stages)
    return Launch(kernel, plan.workgroups(problem), problem.m, tma.operand_extents(problem))


def linear_program(problem: LinearProblem, plan: Plan | gfx950_gemm.Gfx950Plan, target: Target) -> Program:
    if isinstance(plan, gfx950_gemm.Gfx950Plan):
        return gfx950_gemm.program(problem, plan)
    x = activations_of(problem, plan, target)
    output, pointers = output_of(problem, x.token_scale)
    gemm_launch = _tma_gemm_launch if plan.tma else _gemm_launch
    if plan.split_k == 1:
        return x.prepass + Program((gemm_launch(problem, plan, target, x, output, pointers),))

    partial = Buffer("partials", torch.float32, (problem.batch * plan.split_k, problem.m, problem.n))
    view = views.contiguous(problem.n)
    multiply = gemm_launch(problem, plan, target, x, views.Output(view), (partial.pointer, None, None, None))
    values = constants(partials=view, output=output, split_k=plan.split_k, columns=_SUMMED_COLUMNS)
    function = reduce_split_k
    if problem.gate:
        function, values = gated_reduce_split_k, values + constants(gate=problem.gate)
    workgroups = problem.batch * problem.m * ceil_div(problem.n, _SUMMED_COLUMNS)
    finish = Launch(Kernel(function, (partial.pointer, *pointers), values), workgroups, problem.m)
    return x.prepass + Program((multiply, finish), (partial,))
