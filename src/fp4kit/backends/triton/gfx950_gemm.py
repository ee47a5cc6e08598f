"""The host side of kernels/gfx950_gemm.py: the problems that it takes, its plans, their costs and their launches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fp4kit.backends.interface import Dense, LinearProblem
from fp4kit.backends.operands import ALIGNMENT
from fp4kit.backends.triton.kernels import gfx950_gemm as kernels
from fp4kit.backends.triton.launch import Buffer, Kernel, Launch, Pointer, Program, constants
from fp4kit.backends.triton.targets import Target
from fp4kit.formats.layouts import AITER_CODES, AITER_SCALES, PLAIN, ceil_div
from fp4kit.formats.spec import MXFP4

_LARGEST_TILE = (32, 96)
_LARGEST_TILE_TOKENS = 128  # It has the longest sum in LDS, and the leaderboard's HIP entry only takes it from here on.
_MOST_TURNS = 16  # They are unrolled.
_MOST_SPLIT_K = 8
_MOST_K = 2**16  # Beyond this, most tilings would have to split K further.
_MOST_STRIDE = 2**22  # Byte offsets within a tile then fit in 31 bits.

# As in planner.py, these are round figures that have not been fitted to measurements.
_LAUNCH_CYCLES = 3000
_MEMORY_CYCLES = 1000  # One wait for memory.
_TURN_CYCLES = 300  # One wave quantizes a fragment and multiplies it.
_SUMMED_ELEMENTS = 16  # The accumulators that go into LDS and out of it in a cycle.
_CACHED_BYTES = 64  # One compute unit loads this much in a cycle from the cache,
_UNCACHED_BYTES = 16  # and this much from memory.
_SIMDS = 4
# A GEMM that takes longer can spare the launch that quantizes x once, ahead of the general kernel's larger tiles.
_LATENCY_BOUND_CYCLES = 8 * _LAUNCH_CYCLES


@dataclass(frozen=True)
class Gfx950Plan:
    tile_m: int
    tile_n: int
    waves: int
    split_k: int = 1

    @property
    def tile_k(self) -> int:
        """The K of one turn: a block for each lane that shares a row."""
        return self.waves * int(kernels.LANES.value) // self.tile_m * MXFP4.block

    def turns(self, k: int) -> int:
        return ceil_div(k, self.split_k * self.tile_k)

    def workgroups(self, m: int, n: int) -> int:
        return ceil_div(m, self.tile_m) * ceil_div(n, self.tile_n) * self.split_k

    def summary(self) -> str:
        split = f", split-K {self.split_k}" if self.split_k > 1 else ""
        return f"native {self.tile_m}x{self.tile_n}x{self.tile_k}, K over {self.waves} waves{split}"


TILINGS = (
    *(Gfx950Plan(*tile, waves) for tile in ((16, 16), (16, 32), (32, 64), (32, 96)) for waves in (4, 8)),
    Gfx950Plan(16, 96, 4),
)


def candidates(m: int, k: int) -> Iterator[Gfx950Plan]:
    """These leave no workgroup without a turn."""
    for tiling in TILINGS:
        if (tiling.tile_m, tiling.tile_n) == _LARGEST_TILE and m < _LARGEST_TILE_TOKENS:
            continue
        turns = tiling.turns(k)
        least = ceil_div(turns, _MOST_TURNS)
        for split_k in range(least, max(least, _MOST_SPLIT_K) + 1):
            if (split_k - 1) * ceil_div(turns, split_k) < turns:
                yield replace(tiling, split_k=split_k)


def cost(plan: Gfx950Plan, m: int, n: int, k: int, target: Target) -> float:
    """In cycles: a wave's waits for memory, and the work of the busiest compute unit."""
    turns = plan.turns(k)
    waits = ceil_div(turns, int(kernels.TURNS_AHEAD.value) + 1)
    # Only the first of the workgroups that share weights finds them uncached.
    weight_rate = min(_UNCACHED_BYTES * ceil_div(m, plan.tile_m), _CACHED_BYTES)
    loading = plan.tile_k * (2 * min(m, plan.tile_m) / _CACHED_BYTES + plan.tile_n / 2 / weight_rate)
    summing = plan.waves * plan.tile_m * plan.tile_n / _SUMMED_ELEMENTS
    work = turns * max(loading, plan.waves / _SIMDS * _TURN_CYCLES) + summing
    cycles = waits * _MEMORY_CYCLES + ceil_div(plan.workgroups(m, n), target.units) * work
    if plan.split_k > 1:
        cycles += _LAUNCH_CYCLES + 2 * 4 * m * n * plan.split_k / (target.units * _UNCACHED_BYTES)
    return cycles


def best_plan(m: int, n: int, k: int, target: Target) -> Gfx950Plan:
    """There is one for any shape, whether or not the general kernel would suit it better."""
    return min(candidates(m, k), key=lambda plan: cost(plan, m, n, k, target))


def covers(problem: LinearProblem) -> bool:
    """Whether the kernel can read these operands in place, and does all that the problem asks for."""
    x, weight, out, bias = problem.x, problem.weight, problem.out, problem.bias
    # Any field that is not named here, such as a gate, must have its default.
    understood = LinearProblem(problem.device, 1, problem.m, problem.n, problem.k, x, weight, out, bias, MXFP4.name)
    if problem != understood or not isinstance(x, Dense) or x.dtype != torch.bfloat16 or weight.format != MXFP4:
        return False
    strides = (x.strides, weight.code_strides, weight.scale_strides, out.strides, *([bias.strides] if bias else []))
    return (
        weight.code_layout in (PLAIN, AITER_CODES)
        and weight.scale_layout in (PLAIN, AITER_SCALES)
        and all(row <= _MOST_STRIDE and column == 1 for _, row, column in strides)
        and (weight.tensor_scale_strides is None or weight.tensor_scale_strides[1] <= 1)
        and x.aligned
        and weight.aligned
        and x.strides[1] * x.dtype.itemsize % ALIGNMENT == weight.code_strides[1] % ALIGNMENT == 0
        and problem.k <= _MOST_K
        and problem.n <= _MOST_STRIDE // _MOST_SPLIT_K
    )


def choose_plan(problem: LinearProblem, target: Target) -> Gfx950Plan | None:
    """None leaves the problem to the general kernel."""
    if target.arch != "gfx950" or not covers(problem):
        return None
    shape = (problem.m, problem.n, problem.k)
    plan = best_plan(*shape, target)
    few_tokens = problem.m <= _LARGEST_TILE[0]
    return plan if few_tokens or cost(plan, *shape, target) <= _LATENCY_BOUND_CYCLES else None


def _config(problem: LinearProblem, plan: Gfx950Plan) -> kernels.Config:
    assert isinstance(problem.x, Dense)
    weight = problem.weight
    return kernels.Config(
        n=problem.n,
        k=problem.k,
        tile_m=plan.tile_m,
        tile_n=plan.tile_n,
        split_k=plan.split_k,
        ragged_m=problem.m % plan.tile_m != 0,
        x_stride=problem.x.strides[1],
        out_stride=problem.out.strides[1],
        code_stride=weight.code_strides[1] if weight.code_layout.is_plain else None,
        scale_stride=weight.scale_strides[1] if weight.scale_layout.is_plain else None,
        weight_scale_stride=weight.tensor_scale_strides[1] if weight.tensor_scale_strides else 0,
    )


def program(problem: LinearProblem, plan: Gfx950Plan) -> Program:
    m, n, values = problem.m, problem.n, constants(config=_config(problem, plan))
    operands = (Pointer("x", torch.bfloat16, True), *(Pointer(name, torch.uint8, True) for name in ("codes", "scales")))
    output = (
        Pointer("out", problem.out.dtype, problem.out.aligned),
        Pointer("weight_scale", torch.float32) if problem.weight.tensor_scale_strides else None,
        Pointer("bias", problem.bias.dtype) if problem.bias else None,
    )

    def multiply(*results: Pointer | None) -> Launch:
        return Launch(Kernel(kernels.gfx950_gemm, (*operands, *results), values, plan.waves), plan.workgroups(m, n), m)

    if plan.split_k == 1:
        return Program((multiply(*output),))
    partials = Buffer("partials", torch.float32, (m, plan.split_k, n))
    reduce = Kernel(kernels.gfx950_reduce, (partials.pointer, *output), values, warps=1)
    finish = Launch(reduce, m * ceil_div(n, kernels.REDUCED_COLUMNS.value), m)
    return Program((multiply(partials.pointer, None, None), finish), (partials,))
