"""Building, without a GPU, the kernels that `linear` would run on a chip."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import triton

from fp4kit.backends.interface import LinearProblem
from fp4kit.backends.triton import planner
from fp4kit.backends.triton.compiler import compile_kernel
from fp4kit.backends.triton.linear_programs import linear_program
from fp4kit.backends.triton.targets import Target
from fp4kit.ops.dispatch import triton_takes_over
from fp4kit.tasks.record import Task, groups_of

if TYPE_CHECKING:
    from fp4kit.backends.cuda.jit.launch import Launch
    from fp4kit.backends.cuda.plan.chip import Chip

_MATRIX_INSTRUCTION = re.compile(r"\b(?:v_mfma_|tcgen05\.mma\.|wgmma\.mma_async\.|mma\.sync\.)[\w.:]+")
_BARRIER = re.compile(r"\b(?:s_barrier|(?:bar|barrier)(?:\.cta)?\.(?:sync|red)|barrier\.cluster\.wait)\b")
_REGISTER_BYTES = 4
# Scripts read the file names and plans that `fp4kit compile` reports, so both keep the words of the first release.
_REPORTED_KERNELS = {
    "sm80_gemm": "skinny",
    "sm90_gemm": "gemm",
    "convert_x": "stage",
    "gfx950_gemm": "gemm",
    "gfx950_reduce": "reduce_split_k",
}
_REPORTED_PLANS = {
    "gemv": "lanes {0.lanes}, teams {0.row_groups}, team_rows {0.group_rows}",
    "quantize_gemm": "tile_n {0.tile_n}, tile_m {0.tile_m}, split_k {0.split_k}, cta_split_k {0.cta_split_k}",
    "sm80_gemm": "tiles {0.mmas_n}, groups {0.mmas_m}, warps {0.warps}, split {0.split_k}, depth {0.depth}, "
    "registers {0.registers}",
    "sm90_gemm": "step_scales {0.k_tile_scales}, panels {0.warpgroups_n}, teams {0.cta_split_k}, tokens {0.tile_m}, "
    "split {0.split_k}, sharing {0.multicast}, blocks_per_sm {0.ctas_per_sm}, stages {0.stages}",
}


@dataclass(frozen=True)
class Build:
    backend: str
    kernel: str
    plan: str
    registers: int  # Of each thread.
    spill_bytes: int  # Likewise.
    shared_bytes: int  # LDS, on AMD.
    text: str  # AMD assembly, or PTX.
    grid: int  # Workgroups, or CTAs.
    threads: int  # Of each.

    @property
    def barriers(self) -> int:
        """Those in the text, so one in a loop counts once."""
        return len(_BARRIER.findall(self.text))

    @property
    def matrix_instruction(self) -> str | None:
        return " ".join(sorted(set(_MATRIX_INSTRUCTION.findall(self.text)))) or None


def _number_after(label: str, text: str) -> int:
    match = re.search(rf"{label}: *(\d+)", text)
    if match is None:
        raise RuntimeError(f"the compiler did not report {label}")
    return int(match[1])


def _amd_resources(assembly: str) -> tuple[int, int]:
    spilled = _REGISTER_BYTES * _number_after(".vgpr_spill_count", assembly)
    return _number_after(".vgpr_count", assembly), max(spilled, _number_after(".private_segment_fixed_size", assembly))


def _nvidia_resources(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return _number_after("REG", report), _number_after("STACK", report)


def _triton_builds(problem: LinearProblem, target: Target) -> Iterator[Build]:
    plan = planner.choose_plan(problem, target)
    for launch in linear_program(problem, plan, target).launches:
        compiled = compile_kernel(launch.kernel, target)
        text = compiled.asm["amdgcn" if target.is_amd else "ptx"]
        resources = _amd_resources(text) if target.is_amd else _nvidia_resources(compiled.asm["cubin"])
        kernel = _REPORTED_KERNELS.get(launch.kernel.name, launch.kernel.name)
        grid = (launch.workgroups, compiled.metadata.num_warps * target.lanes)
        yield Build("triton", kernel, plan.summary(), *resources, compiled.metadata.shared, text, *grid)


def chip_like(target: Target) -> Chip:
    # A build of torch for AMD has no CUDA bindings.
    from fp4kit.backends.cuda.plan.chip import RESERVED_SHARED_BYTES, Chip

    return Chip(target.capability, target.units, target.shared_bytes + RESERVED_SHARED_BYTES)


def _launch_builds(launches: Sequence[Launch], plan: object, chip: Chip) -> Iterator[Build]:
    from fp4kit.backends.cuda.jit.compiler import build
    from fp4kit.backends.cuda.jit.listings import is_cubin

    summary = _REPORTED_PLANS[launches[-1].source.name].format(plan)
    for launch in launches:
        name, image = launch.source.name, build(launch.source, chip.target)
        if not is_cubin(image):
            raise ImportError(f"the installed NVRTC is too old to write machine code for {chip.target}")
        resources = _nvidia_resources(image)
        text = build(launch.source, replace(chip, as_ptx=True).target).rstrip(b"\0").decode()
        static_shared = sum(map(int, re.findall(r"^\s*\.shared .*\.b8 \S+\[(\d+)\]", text, re.MULTILINE)))
        kernel = _REPORTED_KERNELS.get(name, name)
        shared_bytes = launch.shared_bytes + static_shared
        yield Build("cuda", kernel, summary, *resources, shared_bytes, text, launch.ctas, launch.threads)


def _cuda_builds(problem: LinearProblem, target: Target) -> Iterator[Build]:
    from fp4kit.backends.cuda.plan.planner import choose_plan, plan_launches

    chip = chip_like(target)
    plan = choose_plan(problem, chip)
    yield from _launch_builds(plan_launches(problem, plan, chip), plan, chip)


def _uses_triton(problem: LinearProblem, target: Target) -> bool:
    return target.is_amd or triton_takes_over(problem, target.capability)


def builds(problem: LinearProblem, target: Target) -> Iterator[Build]:
    """In the order of their launches, from the back end that is the default there."""
    return (_triton_builds if _uses_triton(problem, target) else _cuda_builds)(problem, target)


def task_builds(task: Task[Any], target: Target) -> dict[str, Iterator[Build]]:
    """For each GEMM of all the board's shapes, by a name for its files. Nothing is compiled until it is asked for."""
    found = {}
    for shape in (*task.timed_shapes, *task.checked_shapes):
        problems, sizes = task.problems(shape), groups_of(shape)
        if task.is_grouped and not _uses_triton(problems[0], target):
            from fp4kit.backends.cuda.groups import choose_steps

            chip = chip_like(target)
            for step in choose_steps(problems, chip):
                label = task.label(tuple(sizes[i] for i in step.positions))
                found[f"{task.name}-{label}"] = _launch_builds(step.launches(chip), step.plan, chip)
        else:
            for each, problem in zip(sizes, problems, strict=True):
                found[f"{task.name}-{task.label(each)}"] = builds(problem, target)
    return found
