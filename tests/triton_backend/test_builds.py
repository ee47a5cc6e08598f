"""What the compilers make of the kernels. Triton falls back to bfloat16 silently, so the instruction is asserted."""

from dataclasses import replace

import pytest
import torch

from fp4kit.backends.triton import compiler, planner, plans
from fp4kit.backends.triton.linear_programs import linear_program
from fp4kit.backends.triton.targets import TARGETS
from fp4kit.formats.layouts import NVIDIA_SCALES
from fp4kit.formats.spec import MXFP4, NVFP4
from fp4kit.tasks import builds as building
from fp4kit.tasks import gemv, mm
from fp4kit.tasks.gemv import gemv_problem
from fp4kit.tasks.mm import mm_problem
from support.cases import Operands, describe
from support.makers import random_fp4
from support.views import awkward_fp4

NATIVE = {"gfx950": ("v_mfma_scale_f32_", "f8f6f4"), "sm_100": ("tcgen05.mma", "block_scale")}
NATIVE["sm_120"] = ("mma.sync", "block_scale")
native_chips = pytest.mark.parametrize("arch", NATIVE)


def checked_builds(problem, arch, build=building.builds):
    found = {each.kernel: each for each in build(problem, TARGETS[arch])}
    for each in found.values():
        assert each.registers > 0
        assert each.spill_bytes == 0, each.plan
        assert each.shared_bytes <= TARGETS[arch].shared_bytes
    return found


def assert_native(build, arch):
    for instruction in build.matrix_instruction.split():
        assert all(part in instruction for part in NATIVE[arch])


@native_chips
@pytest.mark.parametrize("shape", mm.TASK.timed_shapes + mm.TASK.checked_shapes, ids=str)
def test_the_mxfp4_task_is_native_and_does_not_spill(arch, shape):
    found = checked_builds(mm_problem(*shape), arch)
    assert_native(found["gemm"], arch)
    assert ("v_cvt_scalef32_pk_fp4_bf16" in found["gemm"].text) == (arch == "gfx950")


@native_chips
@pytest.mark.parametrize("shape", gemv.TASK.timed_shapes + gemv.TASK.checked_shapes, ids=str)
def test_the_gemv_task_does_not_spill(arch, shape):
    first = next(iter(checked_builds(gemv_problem(*shape), arch).values()))
    assert (first.backend, first.kernel) == (("triton", "gemm") if arch == "gfx950" else ("cuda", "gemv"))


@pytest.mark.parametrize(
    ("arch", "tiling"),
    # test_tma_gemm.py builds the last of each.
    [("sm_100", t) for t in plans.TENSOR_MEMORY_TILINGS[:-1]] + [("sm_120", t) for t in plans.WARP_MMA_TILINGS[:-1]],
    ids=lambda value: value if isinstance(value, str) else value.summary(),
)
def test_blackwell_s_tilings_are_native_for_nvfp4_in_the_128x4_layout(monkeypatch, arch, tiling):
    monkeypatch.setattr(planner, "choose_plan", lambda problem, target: replace(tiling, prequantized=True))
    problem = mm_problem(250, 2880, 2880, NVFP4, "nvfp4")
    problem = replace(problem, weight=replace(problem.weight, scale_layout=NVIDIA_SCALES))
    gemm = checked_builds(problem, arch)["gemm"]
    assert_native(gemm, arch)
    assert "mxf4nvf4" in gemm.matrix_instruction


@pytest.mark.parametrize("arch", ["gfx942", "sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize(("m", "format", "activations"), [(1, MXFP4, "fp8"), (4096, NVFP4, "nvfp4")])
def test_the_portable_path_builds_for_older_chips(arch, m, format, activations):
    found = checked_builds(mm_problem(m, 4096, 4096, format, activations), arch, building._triton_builds)
    assert "bf16" in found["gemm"].matrix_instruction


@pytest.mark.parametrize("fault", ["unwritable", "corrupt"])
def test_a_broken_cache_only_costs_time(monkeypatch, tmp_path, fault):
    target, problem = TARGETS["gfx950"], mm_problem(1, 64, 64)
    kernel = linear_program(problem, replace(plans.GFX950_TILINGS[0], prequantized=True), target).launches[0].kernel
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    expected = compiler.compile_kernel(kernel, target).asm["amdgcn"]
    records = list(tmp_path.rglob("*.json"))
    for record in records:
        record.write_text("{")
    if fault == "unwritable":
        monkeypatch.setenv("TRITON_CACHE_DIR", str(records[0] / "below_a_file"))
    assert compiler.compile_kernel(kernel, target).asm["amdgcn"] == expected


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("gfx950", {".amdgcn": "s_endpgm"}),
        ("sm_90", {".ptx": ".entry", ".sass": "EXIT"}),
        ("sm_100", {".ptx": ".entry", ".sass": "EXIT"}),
    ],
)
def test_debugging_keeps_each_kernel_s_assembly(monkeypatch, tmp_path, arch, expected):
    monkeypatch.setenv("FP4KIT_DEBUG", str(tmp_path))
    target, problem = TARGETS[arch], mm_problem(1, 64, 64, MXFP4, "fp8")
    kernel = linear_program(problem, planner.choose_plan(problem, target), target).launches[0].kernel
    compiler.compile_kernel(kernel, target)
    kept = {path.suffix: path.read_text() for path in tmp_path.glob(f"triton-{kernel.name}-{arch}-*")}
    assert kept.keys() == expected.keys()
    assert all(word in kept[suffix] for suffix, word in expected.items())


def test_packed_activations_with_strided_bytes_build_for_hopper():
    """They reach `dot` through shared memory, where Triton 3.6 fails on some reshapes."""
    target = TARGETS["sm_90"]
    x, weight = (awkward_fp4(random_fp4("nvfp4", (2, rows, 48)), "transposed") for rows in (1, 70))
    problem = describe(Operands(x, weight), torch.empty(2, 1, 70), None)
    kernel = linear_program(problem, planner.choose_plan(problem, target), target).launches[0].kernel
    assert "wgmma" in compiler.compile_kernel(kernel, target).asm["ptx"]
