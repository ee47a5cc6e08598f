"""Blackwell's GEMM: which problems it takes, what it compiles to, and its results without Blackwell's tensor cores."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fp4kit
from fp4kit.backends.triton import linear, planner, targets
from fp4kit.backends.triton.compiler import compile_kernel
from fp4kit.backends.triton.linear_programs import linear_program
from fp4kit.backends.triton.targets import TARGETS
from fp4kit.formats.layouts import NVIDIA_SCALES
from fp4kit.ops import dispatch
from fp4kit.tasks.catalog import TASKS
from support import tma_cases
from support.cases import Case, Operands, describe
from support.contract import assert_contract
from support.machine_code import dump, loops, parse
from support.makers import random_fp4
from support.truth import true_linear
from support.views import awkward_fp4

B200 = TARGETS["sm_100"]
GPU = torch.device("cuda", 0)


def in_128x4(format):
    problem = Case(4096, 4096, 4096, format, "plain/nvidia", x=format).problem()
    return replace(problem, x=replace(problem.x, scale_layout=NVIDIA_SCALES))


def compiled_gemm(problem, target):
    program = linear_program(problem, planner.choose_plan(problem, target), target)
    (kernel,) = (launch.kernel for launch in program.launches if "gemm" in launch.kernel.name)
    compiled = compile_kernel(kernel, target)
    assert compiled.metadata.shared <= target.shared_bytes
    assert "block_scale" in compiled.asm["ptx"]
    assert "STACK:0" in dump(compiled.asm["cubin"], "--dump-resource-usage")
    return compiled


def skip_unless_by_tma(arch):
    if arch in ("sm_120", "sm_121") and targets._TRITON < (3, 8):
        pytest.skip(f"needs Triton 3.8 for {arch}")


@pytest.mark.parametrize("arch", ["sm_100", "sm_103", "sm_120", "sm_121"])
def test_the_three_gemm_tasks_load_by_tma(arch):
    skip_unless_by_tma(arch)
    tasks = [task for name, task in TASKS.items() if name.endswith("gemm")]
    assert len(tasks) == 3
    for task in tasks:
        for shape in task.timed_shapes + task.checked_shapes:
            for problem in task.problems(shape):
                plan = planner.choose_plan(problem, TARGETS[arch])
                assert plan.tma and plan.native and dispatch.triton_takes_over(problem, TARGETS[arch].capability)


@pytest.mark.parametrize("version", [(3, 6), (3, 7)])
def test_fallbacks_under_an_older_triton(monkeypatch, version):
    monkeypatch.setattr(targets, "_TRITON", version)
    problem = in_128x4("nvfp4")
    assert not dispatch.triton_takes_over(problem, 121) and dispatch.triton_takes_over(problem, 103)
    assert not planner.choose_plan(problem, TARGETS["sm_121"]).native
    plan = planner.choose_plan(problem, TARGETS["sm_120"])
    assert plan.native and plan.tma == (version == (3, 7))


@pytest.mark.parametrize(
    "problem",
    [
        Case(64, 256, 512, "nvfp4", "tiled", "nvfp4").problem(),
        Case(64, 256, 512, "mxfp4", "aiter/nvidia", "mxfp4").problem(),
        Case(64, 256, 512, "mxfp4", "plain/aiter", "mxfp4").problem(),
        Case(64, 256, 512, "nvfp4", x="nvfp4", misaligned=True).problem(),
        Case(64, 256, 512, "nvfp4", activations="mxfp4").problem(),
        Case(64, 256, 512 + 128, "nvfp4", x="nvfp4").problem(),
        Case(64, 256, 512 + 32, "nvfp4", "plain/nvidia", "nvfp4").problem(),
        replace(Case(64, 320, 512, "nvfp4", "plain/nvidia", "nvfp4").problem(), gate=fp4kit.SwiGLU()),
    ],
    ids=["prepared", "aiter codes", "aiter scales", "misaligned", "two formats", "scale rows", "padding", "up rows"],
)
def test_what_tma_cannot_address_stays_on_the_general_kernel(problem):
    assert not planner.choose_plan(problem, B200).tma


@pytest.mark.parametrize(
    ("view", "tokens", "expected"),
    [
        ("contiguous", 16, True),
        ("padded", 4096, True),
        ("padded", 16, False),  # The driver may encode a small array with gaps wrongly.
        *((view, 4096, False) for view in ("odd_rows", "transposed", "every_other", "broadcast")),
    ],
)
def test_which_views_are_addressed(view, tokens, expected):
    x, weight = (random_fp4("nvfp4", (2, rows, 256)) for rows in (tokens, 32))
    if view == "broadcast":
        x = fp4kit.FP4Tensor.from_packed(*(part[:1].expand(2, -1, -1) for part in x.to_packed()), "nvfp4")
    else:
        x = awkward_fp4(x, view)
    assert planner.choose_plan(describe(Operands(x, weight), torch.empty(2, tokens, 32), None), B200).tma == expected


def _dual():
    task = next(task for name, task in TASKS.items() if "dual" in name)
    return task.problems(task.timed_shapes[1])[0]


@pytest.mark.parametrize(
    ("arch", "problem"), [("sm_100", in_128x4("nvfp4")), ("sm_100", in_128x4("mxfp4")), ("sm_103", _dual())]
)
def test_warps_specialize_and_scales_go_straight_to_tensor_memory(arch, problem):
    compiled = compiled_gemm(problem, TARGETS[arch])
    assert all(word in compiled.asm["ptx"] for word in ("cp.async.bulk.tensor", "tcgen05.cp", "tcgen05.mma"))
    assert compiled.asm["ttgir"].count("ttg.warp_specialize(") == (2 if problem.gate else 1)
    assert compiled.metadata.num_warps > planner.choose_plan(problem, TARGETS[arch]).warps


def test_sm_121_is_native():
    skip_unless_by_tma("sm_121")
    ptx = compiled_gemm(in_128x4("nvfp4"), TARGETS["sm_121"]).asm["ptx"]
    assert all(word in ptx for word in (".target sm_121a", "cp.async.bulk.tensor", "mxf4nvf4.block_scale"))


def main_loop(problem, target):
    """The instructions of the shortest loop that multiplies, with those of the loop that loads for it, if any."""
    instructions = parse(dump(compiled_gemm(problem, target).asm["cubin"], "-sass"))
    found = sorted(([each.name for each in loop] for loop in loops(instructions)), key=len)
    names = next(loop for loop in found if any(name.endswith("MMA") for name in loop))
    if "UTCCP" in names:
        assert not {"UTMALDG", "LDG", "LDS", "STTM"} & set(names)
        names += next(loop for loop in found if loop.count("UTMALDG") == 4)
    return names


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
@pytest.mark.parametrize("by_tma", [True, False])
def test_nvfp4_s_main_loop_is_little_longer_than_mxfp4_s(monkeypatch, arch, by_tma):
    if by_tma:
        skip_unless_by_tma(arch)
    else:
        monkeypatch.setattr(planner, "choose_tma_plan", lambda problem, target: None)
    nvfp4, mxfp4 = (main_loop(in_128x4(format), TARGETS[arch]) for format in ("nvfp4", "mxfp4"))
    assert ("UTMALDG" in nvfp4) == by_tma
    assert sum(name.endswith("MMA") for name in nvfp4) == sum(name.endswith("MMA") for name in mxfp4)
    assert len(nvfp4) <= 1.5 * len(mxfp4)


def test_sm_100_s_plans_in_the_interpreter():
    names = [*tma_cases.CASES, "general: two tensors", "general: plain scales"]
    paths = os.pathsep.join((str(Path(tma_cases.__file__).parents[1]), *sys.path))
    command = [sys.executable, "-m", "support.interpreted_blackwell", *names]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == names


@pytest.fixture
def has_tma():
    if torch.version.hip or torch.cuda.get_device_capability(GPU) < (9, 0):
        pytest.skip("needs TMA, from sm_90")


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.parametrize("name", tma_cases.CASES)
def test_on_this_gpu(has_tma, monkeypatch, name):
    """Hopper runs it with the portable multiply, which like Blackwell's takes no sign from a scale."""
    case = tma_cases.CASES[name]
    if "plain" in (case.layout, case.x_layout) and torch.cuda.get_device_capability(GPU) >= (12, 0):
        pytest.skip("plain scales stay on the general kernel here")
    tma_cases.check(case, GPU, monkeypatch)


@pytest.mark.gpu
@pytest.mark.triton
def test_descriptors_in_a_new_thread_and_in_a_graph(has_tma, monkeypatch):
    monkeypatch.setattr(linear, "choose_plan", planner.choose_tma_plan)
    x, weight = (random_fp4("mxfp4", (rows, 256), GPU, layout="plain/nvidia") for rows in (70, 130))
    outs = [torch.full((70, 130), torch.nan, device=GPU) for _ in range(2)]
    run = linear.bind_linear(describe(Operands(x, weight), outs[0], None))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, x, weight, None, None, outs[0]).result()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(x, weight, None, None, outs[1])
    graph.replay()
    for out in outs:
        assert_contract(out, true_linear(x, weight))
