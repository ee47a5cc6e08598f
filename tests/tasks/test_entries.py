"""The exported entries: the boards' rules, the library's own launches, and results in the emulator and on a GPU."""

import ast
import contextlib
import dataclasses
import re
import subprocess
import sys
import types
import zlib
from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_map_only
from triton.tools.tensor_descriptor import TensorDescriptor

from fp4kit.backends.cuda.jit.compiler import build
from fp4kit.backends.triton.launch import Extent
from fp4kit.backends.triton.linear_programs import linear_program
from fp4kit.backends.triton.planner import choose_plan
from fp4kit.backends.triton.targets import TARGETS, target_of
from fp4kit.tasks.builds import chip_like
from fp4kit.tasks.catalog import TASKS
from fp4kit.tasks.export.choices import choose, problem_of
from support.entries import MockGpu, entry_text, load_entry, write_entry
from support.machine_code import dump, loops, parameter_bytes, parse
from support.tasks import assert_task_result, mxfp4_mm_data, nvfp4_dual_gemm_data, nvfp4_gemv_data, task_data

# Every task on its board's chip and on the H100, and the other launchers and multiplies once each.
PAIRS = [
    *((task, arch) for task in TASKS for arch in ("gfx950" if task == "mxfp4-mm" else "sm_100", "sm_90")),
    ("mxfp4-mm", "sm_120"),
    ("nvfp4-gemv", "gfx950"),
    ("nvfp4-dual-gemm", "gfx950"),
]
TRITON_PAIRS = [(task, arch) for task, arch in PAIRS if task != "nvfp4-gemv" or arch == "gfx950"]
HEADERS = {
    "mxfp4-mm": ("amd-mxfp4-mm", "MI355X"),
    "nvfp4-gemv": ("nvfp4_gemv", "NVIDIA"),
    "nvfp4-gemm": ("nvfp4_gemm", "NVIDIA"),
    "nvfp4-dual-gemm": ("nvfp4_dual_gemm", "NVIDIA"),
    "nvfp4-group-gemm": ("nvfp4_group_gemm", "NVIDIA"),
}
# No table has these, and no tile divides them.
RAGGED = {
    "mxfp4-mm": (5, 80, 320),
    "nvfp4-gemv": (37, 272, 2),
    "nvfp4-gemm": (130, 136, 320),
    "nvfp4-dual-gemm": (20, 136, 320),
    "nvfp4-group-gemm": ((4, 136, 320), (132, 136, 320)),
}
IMPORTABLE = {"__future__", "collections", "cuda", "dataclasses", "functools", "torch", "triton", "typing"}
DYNAMIC = {"__import__", "chr", "compile", "eval", "exec", "getattr", "globals", "open", "setattr"}


@pytest.fixture
def load(tmp_path, monkeypatch):
    return lambda task, arch: load_entry(task, arch, tmp_path, monkeypatch)


@pytest.mark.parametrize(("task", "arch"), PAIRS)
def test_an_entry_meets_the_boards_rules(task, arch):
    text = entry_text(task, arch)
    assert text.startswith("#!POPCORN leaderboard {}\n#!POPCORN gpu {}\n".format(*HEADERS[task]))
    assert "stream" not in text.lower()
    assert len(text.encode()) <= 1_000_000 and len(zlib.compress(text.encode())) < 38_000
    assert text.count("\n") <= 1_000

    tree = ast.parse(text)
    imports = [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
    assert set(imports) <= set(tree.body)
    assert {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports} <= IMPORTABLE
    assert not {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & {"NotImplemented", *DYNAMIC}
    assert (tree.body[-1].name, ast.unparse(tree.body[-1].args.args[0]).partition(":")[0]) == ("custom_kernel", "data")


@pytest.mark.parametrize(
    ("task", "arch", "unreached"),
    [
        ("mxfp4-mm", "sm_90", "dot_scaled|nvfp4|v_cvt|load_row_values|rceil"),
        ("nvfp4-gemm", "sm_100", r"quantize_|decode_|tl\.dot\(|gated|load_row_values"),
        ("nvfp4-dual-gemm", "sm_100", "gelu|squared_relu|limit"),
        ("nvfp4-gemv", "sm_100", "triton|IntegerChunk|Mxfp4|#include|AiterCodes|SwiGlu|struct Dense"),
    ],
)
def test_an_entry_leaves_out_what_its_task_cannot_reach(task, arch, unreached):
    code = re.sub(r'(?s)\n +""".*?"""|# [^\n]*|  +// [^\n]*|\n// [^\n]*', "", entry_text(task, arch))
    assert not re.findall(unreached, code)


def assert_same_constant(ours, theirs):
    """An entry's dataclasses lack the fields that it never reads. With one matrix, no batch stride matters."""
    if dataclasses.is_dataclass(ours):
        for name in {field.name for field in dataclasses.fields(ours)} - {"batch_stride"}:
            assert_same_constant(getattr(ours, name), getattr(theirs, name))
    elif isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same_constant(*pair)
    else:
        assert ours == theirs


def assert_same_launch(ours, theirs):
    kernel = theirs.kernel
    assert (ours.name, ours.grid) == (kernel.name, (theirs.workgroups,))
    assert (ours.options.get("num_warps", 4), ours.options["enable_fp_fusion"]) == (kernel.warps, False)
    assert ours.options.get("num_stages", 1) == kernel.stages
    expected = dict(zip(kernel.function.arg_names, (*kernel.pointers, theirs.rows), strict=False))
    assert {name for name, pointer in expected.items() if pointer} - {"m"} <= set(ours.arguments)
    extents = list(theirs.extents)
    for name, value in ours.arguments.items():
        if isinstance(value, TensorDescriptor):
            assert Extent(tuple(value.shape), tuple(value.strides)) == extents.pop(0)
            assert (value.base.dtype, tuple(value.block_shape)) == (expected[name].dtype, expected[name].box)
        elif isinstance(value, torch.Tensor):
            assert value.dtype == expected[name].dtype
        else:
            assert_same_constant(value, (expected | dict(kernel.constants))[name])


@pytest.mark.parametrize(("task", "arch"), TRITON_PAIRS)
def test_an_entry_makes_the_library_s_launches(load, monkeypatch, task, arch):
    """On every shape that its board lists. The library is given the entry's plan."""
    entry, gpu, target = load(task, arch), MockGpu(monkeypatch, arch), TARGETS[arch]
    choice = choose(TASKS[task], target)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)  # The group task's unread scales go there.
    for shape in (*TASKS[task].timed_shapes, *TASKS[task].checked_shapes):
        entry.custom_kernel(task_data(task, shape, "meta"))
        for each in shape if task == "nvfp4-group-gemm" else [shape]:
            program = linear_program(problem_of(TASKS[task], each), choice.plans.get(each, choice.fallback), target)
            for launch in program.launches:
                assert_same_launch(gpu.launches.pop(0), launch)
        assert not gpu.launches


def test_the_gfx950_table_has_the_plans_that_the_library_runs():
    task, target = TASKS["mxfp4-mm"], TARGETS["gfx950"]
    assert choose(task, target).plans == {
        each: choose_plan(problem_of(task, each), target) for each in task.timed_shapes
    }


def test_each_plan_of_the_gfx950_entry_meets_the_contract_in_the_emulator(load, monkeypatch):
    """A timed shape would take too long, so its plan runs a ragged one. Then the same memory gets new data."""
    entry, gpu = load("mxfp4-mm", "gfx950"), MockGpu(monkeypatch, "gfx950", "emulate")
    for plan in (*dict.fromkeys(entry.PLANS.values()), None):
        shape = (plan.tile_m + 1, plan.tile_n + 16, plan.split_k * plan.tile_k - 64) if plan else (1, 48, 320)
        entry.PLANS |= {shape: plan} if plan else {}
        data = task_data("mxfp4-mm", shape, "cpu")
        assert_task_result("mxfp4-mm", data, entry.custom_kernel(data))
    for old, new in zip(data, task_data("mxfp4-mm", shape, "cpu"), strict=True):
        old.view(torch.uint8).copy_(new.view(torch.uint8))
    assert_task_result("mxfp4-mm", data, entry.custom_kernel(data))
    assert {launch.name for launch in gpu.launches} == {"gfx950_gemm", "gfx950_reduce"}


@pytest.mark.parametrize(
    ("task", "arch", "data"),
    [
        ("mxfp4-mm", "sm_90", lambda: mxfp4_mm_data(*RAGGED["mxfp4-mm"], "cpu")),
        ("nvfp4-gemv", "gfx950", lambda: nvfp4_gemv_data(*RAGGED["nvfp4-gemv"], "cpu")),
        ("nvfp4-dual-gemm", "gfx950", lambda: nvfp4_dual_gemm_data(5, 24, 192, "cpu", batch=2)),
    ],
)
def test_a_portable_entry_meets_the_contract_in_the_emulator(load, monkeypatch, task, arch, data):
    entry, _, data = load(task, arch), MockGpu(monkeypatch, "gfx950", "emulate"), data()
    assert_task_result(task, data, entry.custom_kernel(data))


def loop_opcodes(cubin):
    """The loads and the arithmetic. The addresses come from other arguments, and Hopper's HFMA2.MMA sets a constant."""
    wanted = ("LDG", "PRMT", "IDP", "F2FP", "HFMA2", "FFMA")
    found = loops(parse(dump(cubin, "-sass")))
    opcodes = ([(each.name, *each.modifiers) for each in loop if each.name in wanted] for loop in found)
    return [Counter(opcode for opcode in loop if opcode != ("HFMA2", "MMA")) for loop in opcodes]


@pytest.mark.parametrize(("arch", "shape"), [("sm_100", (4096, 7168, 8)), ("sm_90", RAGGED["nvfp4-gemv"])])
def test_a_cuda_gemv_entry_launches_the_library_s_loop(load, monkeypatch, arch, shape):
    entry, target, calls = load("nvfp4-gemv", arch), TARGETS[arch], []

    def load_module(cubin):
        return types.SimpleNamespace(nvfp4_gemv=lambda *arguments: calls.append((cubin, *arguments)))

    monkeypatch.setattr(entry, "_cuda_load_module", load_module)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    a, b, sfa, sfb, *_, c = data = task_data("nvfp4-gemv", shape, "cpu" if shape[0] < 128 else "meta")
    assert entry.custom_kernel(data) is c
    ((cubin, grid, block, arguments),) = calls

    choice, chip = choose(TASKS["nvfp4-gemv"], target), chip_like(target)
    launch = choice.plans.get(shape, choice.fallback).launch(problem_of(TASKS["nvfp4-gemv"], shape), chip)
    assert (grid, block) == ((launch.ctas, 1, 1), (launch.threads, 1, 1))
    assert [each.data_ptr() for each in arguments[:5]] == [each.data_ptr() for each in (a, sfa, b, sfb, c)]
    assert arguments[5:] == [shape[0], 128] and parameter_bytes(cubin) == [8] * 5 + [4] * 2
    assert loop_opcodes(cubin) == loop_opcodes(build(launch.source, chip.target)) != []


@pytest.mark.parametrize(
    ("task", "position", "spoil", "message"),
    [
        ("mxfp4-mm", 0, lambda a: a.half(), "A is torch.float16"),
        ("mxfp4-mm", 0, lambda a: a[:, :256], r"B_shuffle has shape \(80, 160\)"),
        ("mxfp4-mm", 3, lambda codes: codes[:8], "N is 8; expected a multiple of 16"),
        ("mxfp4-mm", 4, lambda scales: scales[:32], "B_scale_sh has shape"),
        ("nvfp4-gemv", 1, lambda b: b[..., :1], "b has shape"),
        ("nvfp4-gemv", 6, lambda c: c.float(), "c must be"),
        ("nvfp4-dual-gemm", 2, lambda b2: b2[:128], "b2 has shape"),
        ("nvfp4-dual-gemm", 7, lambda scales: scales[:, :, :1], "sfb_permuted has shape"),
        ("nvfp4-dual-gemm", 9, lambda c: c.transpose(0, 1).contiguous().transpose(0, 1), "c must be"),
    ],
)
def test_an_entry_refuses_wrong_data_before_it_launches(load, monkeypatch, task, position, spoil, message):
    entry, gpu = load(task, "gfx950"), MockGpu(monkeypatch, "gfx950")
    data = list(task_data(task, RAGGED[task], "cpu"))
    data[position] = spoil(data[position])
    with pytest.raises((TypeError, ValueError), match=message):
        entry.custom_kernel(data)
    assert not gpu.launches


def test_an_entry_takes_no_tokens_and_copies_what_is_strided_or_misaligned(load, monkeypatch):
    entry, gpu = load("mxfp4-mm", "gfx950"), MockGpu(monkeypatch, "gfx950")
    a, *weight = task_data("mxfp4-mm", RAGGED["mxfp4-mm"], "cpu")
    assert entry.custom_kernel((a[:0], *weight)).shape == (0, 80) and not gpu.launches
    for given in (a, a.T.contiguous().T, torch.cat([a[0, :1], a.flatten()])[1:].view_as(a)):
        entry.custom_kernel((given, *weight))
        x = gpu.launches.pop().arguments["x"]
        assert x.is_contiguous() and x.data_ptr() % 16 == 0 and x.equal(a) and (x is given) == (given is a)


# Runs an entry where importing the library fails. Torch cannot save every FP4 dtype, so each tensor travels as bytes.
ALONE = """
import sys, torch
from torch.utils._pytree import tree_map
sys.modules["fp4kit"] = None
from submission import custom_kernel
def restore(leaf):
    return leaf["stored"].view(leaf["dtype"]) if isinstance(leaf, dict) else leaf
cases = tree_map(restore, torch.load("cases.pt"), is_leaf=lambda leaf: isinstance(leaf, dict))
torch.save([custom_kernel(data) for data in cases], "results.pt")
"""


def results_alone(cases, folder, prelude=""):
    def stored(tensor):
        return {"stored": tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, "dtype": tensor.dtype}

    torch.save(tree_map_only(torch.Tensor, stored, cases), folder / "cases.pt")
    subprocess.run([sys.executable, "-c", prelude + ALONE], cwd=folder, check=True)
    return torch.load(folder / "results.pt")


INTERPRETED = """
import os, sys
os.environ["TRITON_INTERPRET"] = "1"
sys.path[1:1] = {path}
import pytest, submission
from support.interpreted_blackwell import multiply_packed, patch_interpreter
patch_interpreter(pytest.MonkeyPatch())
submission.multiply_packed = lambda acc, left, right: multiply_packed(acc, left, right, 16, False)
submission.PLANS[{shape}] = max(submission.PLANS.values(), key=lambda plan: plan.split_k)
"""


def test_a_tma_entry_meets_the_contract_in_the_interpreter(tmp_path):
    """The first case splits K, and the second has a batch."""
    write_entry("nvfp4-dual-gemm", "sm_100", tmp_path)
    cases = [nvfp4_dual_gemm_data(3, 136, 576, "cpu"), nvfp4_dual_gemm_data(130, 24, 64, "cpu", batch=2)]
    results = results_alone(cases, tmp_path, INTERPRETED.format(path=sys.path, shape=(3, 136, 576)))
    for data, result in zip(cases, results, strict=True):
        assert_task_result("nvfp4-dual-gemm", data, result)


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.parametrize("task", TASKS)
def test_this_gpu_s_entry_passes_its_task_without_the_library(tmp_path, task):
    """The first shape takes its plan from the table, and the second takes the fallback."""
    write_entry(task, target_of(torch.device("cuda", 0)).arch, tmp_path)
    cases = [task_data(task, shape, "cuda") for shape in (TASKS[task].timed_shapes[-1], RAGGED[task])]
    for data, result in zip(cases, results_alone(cases, tmp_path), strict=True):
        assert_task_result(task, data, result)
