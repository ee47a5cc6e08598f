"""`nvfp4_gemv` on NVIDIA GPUs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import nvrtc
from torch.cuda._utils import _cuda_load_module

from fp4kit.backends.cuda.gemv import GemvPlan
from fp4kit.formats.layouts import ceil_div
from fp4kit.tasks.export.launchers.kernels.gemv import SOURCE
from fp4kit.tasks.export.launchers.operands import Shape, gemv_operands, result

ARCH: str = NotImplemented
# The planner's choice for each timed (M, K, L), and a plan that serves any other.
PLANS: dict[Shape, GemvPlan] = NotImplemented
FALLBACK: GemvPlan = NotImplemented


def _output_of(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer)


def build(plan: GemvPlan, k: int, whole_tiles: bool) -> bytes:
    """Torch's own compile helper would need the headers of a CUDA toolkit."""
    macros = {
        "SIZE_K": k,
        "LANES": plan.lanes,
        "ROW_GROUPS": plan.row_groups,
        "GROUP_ROWS": plan.group_rows,
        "WHOLE_TILES": int(whole_tiles),
        "WIDE": int(plan.wide),
        "CTAS_PER_SM": plan.ctas_per_sm,
    }
    options = [f"-arch={ARCH}", "-std=c++17", *(f"-D{name}={value}" for name, value in macros.items())]
    _, program = nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"gemv.cu", 0, [], [])
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if failure:
            raise RuntimeError(_output_of(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode())
        return _output_of(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _kernel(plan: GemvPlan, k: int, whole_tiles: bool, device: torch.device) -> Any:
    """Each device loads a copy of its own."""
    with torch.cuda.device(device):
        module: Any = _cuda_load_module(build(plan, k, whole_tiles))
        return module.nvfp4_gemv


def custom_kernel(data: Sequence[torch.Tensor]) -> torch.Tensor:
    a, b, sfa, sfb, _, _, c = data
    m, k, batch = len(a), 2 * a.shape[1], a.shape[2]
    matrices, vectors = gemv_operands(a, b, sfa, sfb)
    out = result(c, (batch, m, 1))
    if m * k * batch == 0:
        return c.zero_()
    plan = PLANS.get((m, k, batch), FALLBACK)
    kernel = _kernel(plan, k, m % plan.tile_n == 0, c.device)
    with torch.cuda.device_of(c):
        kernel((batch * ceil_div(m, plan.tile_n), 1, 1), (plan.threads, 1, 1), [*matrices, *vectors, out, m, len(b)])
    return c
