"""Which launcher an entry gets, and what the planner chooses for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fp4kit.backends.interface import LinearProblem
from fp4kit.backends.triton import gfx950_gemm, planner
from fp4kit.backends.triton.targets import Target
from fp4kit.formats.spec import NVFP4
from fp4kit.tasks import gemv, group_gemm, mm
from fp4kit.tasks.builds import chip_like
from fp4kit.tasks.export.flatten.cuda import flatten_cuda
from fp4kit.tasks.record import Shape, Task

# The fallback is the planner's choice for a shape of middling size, less its split of K, which suits only that shape.
_MIDDLING_GEMM = (64, 4096, 2048)
_MIDDLING_GEMV = (4096, 4096, 1)


@dataclass(frozen=True)
class Choice:
    launcher: str  # A module of `launchers`,
    function: str  # and the function there that becomes `custom_kernel`.
    plans: dict[Shape, Any]
    fallback: Any
    values: dict[str, str] = field(default_factory=dict)  # Source text for the launcher's other blanks.


def problem_of(task: Task[Any], shape: Shape) -> LinearProblem:
    (problem,) = task.problems((shape,) if task is group_gemm.TASK else shape)
    return problem


def _plans(task: Task[Any], choose_plan: Callable[[LinearProblem], Any]) -> tuple[dict[Shape, Any], Any]:
    """The table and the fallback. A group's products are planned one by one."""
    shapes = [shape for each in task.timed_shapes for shape in (each if task is group_gemm.TASK else [each])]
    fallback = choose_plan(problem_of(task, _MIDDLING_GEMV if task is gemv.TASK else _MIDDLING_GEMM))
    if hasattr(fallback, "split_k"):
        fallback = replace(fallback, split_k=1)
    return {shape: choose_plan(problem_of(task, shape)) for shape in shapes}, fallback


def _cuda_gemv(target: Target) -> Choice:
    # A build of torch for AMD has no CUDA bindings.
    from fp4kit.backends.cuda.jit.config import KERNELS
    from fp4kit.backends.cuda.plan.planner import choose_plan

    chip = chip_like(target)
    source = flatten_cuda(Path(__file__).parent / "launchers/kernels/gemv.cu", KERNELS, chip.capability)
    values = {"SOURCE": f'r"""\n{source}"""', "ARCH": f'"{chip.target}"'}
    return Choice("gemv_cuda", "custom_kernel", *_plans(gemv.TASK, lambda problem: choose_plan(problem, chip)), values)


def _nvfp4_gemm(task: Task[Any], target: Target) -> Choice:
    """The library would not choose TMA on sm_90. An entry does, so that an H100 executes what Blackwell's would."""
    uses_tma = target.arch == "sm_90" or NVFP4 in target.native_formats
    choose_plan = planner.choose_tma_plan if uses_tma else planner.choose_plan
    values = {"USES_TMA": str(uses_tma), "HAS_TENSOR_MEMORY": str(target.has_tensor_memory)}
    return Choice("nvfp4_gemms", task.function.__name__, *_plans(task, lambda each: choose_plan(each, target)), values)


def choose(task: Task[Any], target: Target) -> Choice:
    if task not in (mm.TASK, gemv.TASK):
        return _nvfp4_gemm(task, target)
    if task is gemv.TASK and not target.is_amd:
        return _cuda_gemv(target)
    if task is mm.TASK and target.arch == "gfx950":
        plans = _plans(task, lambda problem: gfx950_gemm.best_plan(problem.m, problem.n, problem.k, target))
        return Choice("mm_gfx950", "custom_kernel", *plans)
    plans = _plans(task, lambda problem: planner.choose_plan(problem, target))
    return Choice("mm" if task is mm.TASK else "gemv", "custom_kernel", *plans)
