import importlib.util
import json
import re
import subprocess
import sys

import pytest
import torch

from fp4kit import tasks
from fp4kit.backends.triton.targets import target_of
from fp4kit.cli import compile as compile_command
from fp4kit.cli.main import main
from support.emulation import Emulation
from support.tasks import mxfp4_mm_data, nvfp4_gemv_data

TASKS = {
    "mxfp4-mm": (tasks.mxfp4_mm, mxfp4_mm_data, 1e-2, "#!POPCORN leaderboard amd-mxfp4-mm\n#!POPCORN gpu MI355X\n"),
    "nvfp4-gemv": (tasks.nvfp4_gemv, nvfp4_gemv_data, 1e-3, "#!POPCORN leaderboard nvfp4_gemv\n#!POPCORN gpu NVIDIA\n"),
}
# Runs an entry where importing the library fails, and where its slow fallback's warning is an error.
ALONE = """
import sys, warnings, torch
sys.modules["fp4kit"] = None
warnings.filterwarnings("error", message=".*slow reference")
import entry
cases = [[tensor.view(dtype) for tensor, dtype in case] for case in torch.load("cases.pt")]
torch.save([entry.custom_kernel(tuple(case)) for case in cases], "results.pt")
"""


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda command: (main(command.split()), *capsys.readouterr())


@pytest.fixture
def exported(run, tmp_path):
    def export(task, arch):
        status, text, _ = run(f"export {task} --arch {arch}")
        assert status == 0
        (tmp_path / "entry.py").write_text(text, encoding="utf-8")
        return text

    return export


def load_entry(folder):
    spec = importlib.util.spec_from_file_location("entry", folder / "entry.py")
    spec.loader.exec_module(entry := importlib.util.module_from_spec(spec))
    return entry


def expected_of(task, data):
    """From the reference, on a copy: one task writes its result into `data`."""
    copy = [
        tensor.view(torch.uint8).cpu().view(tensor.dtype) if tensor.itemsize == 1 else tensor.cpu() for tensor in data
    ]
    return TASKS[task][0]([*copy[:-1], copy[-1].clone()] if task == "nvfp4-gemv" else copy)


def assert_passes(task, result, expected):
    torch.testing.assert_close(result.cpu(), expected, rtol=TASKS[task][2], atol=TASKS[task][2])


def assert_passes_alone(task, shapes, device, folder):
    cases = [TASKS[task][1](*shape, device) for shape in shapes]
    saved = [[(t.view(torch.uint8) if t.itemsize == 1 else t, t.dtype) for t in case] for case in cases]
    torch.save(saved, folder / "cases.pt")
    subprocess.run([sys.executable, "-c", ALONE], cwd=folder, check=True)
    for case, result in zip(cases, torch.load(folder / "results.pt"), strict=True):
        assert_passes(task, result, expected_of(task, case))


def test_compile_writes_assembly_and_reports_on_it(run, tmp_path):
    status, out, err = run("compile --arch gfx950 --shape 16,2112,7168 --out new/folder")
    assert status == 0 and "compiling" in err
    assert all(word in out for word in ("split-K 7", "registers", "spill", "shared", "v_mfma_scale_f32_16x16x128"))
    product, reduction = sorted((tmp_path / "new/folder").iterdir())
    assert reduction.name == "gfx950-mxfp4-mxfp4-16x2112x7168-reduce_split_k.s"
    assert "v_mfma_scale_f32_16x16x128" in product.read_text()
    assert all(word in out for word in ("grid", "barriers", "LDS"))


def test_compile_reports_the_grid_the_barriers_and_the_lds(run):
    _, out, _ = run("compile --arch gfx950 --shape 4,2880,512 --out . --json")
    (kernel,) = json.loads(out)["kernels"]
    assert kernel["file"] == "gfx950-mxfp4-mxfp4-4x2880x512-gemm.s"
    assert [kernel[key] for key in ("grid", "threads", "barriers", "shared_bytes")] == [180, 256, 1, 4 * 16 * 16 * 4]


@pytest.mark.parametrize(
    ("options", "backend", "instruction"),
    [
        ("--arch sm_100 --format nvfp4", "triton", "mxf4nvf4.block_scale"),
        ("--arch sm_80 --format nvfp4 --activations none", "cuda", "bf16"),
    ],
)
def test_compile_writes_ptx(run, tmp_path, options, backend, instruction):
    status, out, _ = run(f"compile {options} --shape 16,256,256 --out . --json")
    product = json.loads(out)["kernels"][-1]
    assert (status, product["backend"], product["spill_bytes"]) == (0, backend, 0)
    assert instruction in product["matrix_instruction"]
    assert min(product["grid"], product["threads"], product["barriers"]) > 0
    assert product["matrix_instruction"] in (tmp_path / product["file"]).read_text()


def test_compile_reports_cuda_kernels_by_their_released_names(run):
    _, out, _ = run("compile --arch sm_90 --activations fp8 --shape 4,64,128 --shape 128,64,128 --out . --json")
    kernels = json.loads(out)["kernels"]
    assert [kernel["file"].rpartition("-")[2] for kernel in kernels] == [
        "stage.ptx",
        "skinny.ptx",
        "stage.ptx",
        "gemm.ptx",
    ]
    assert [re.sub(r" \d+", "", kernel["plan"]) for kernel in kernels[1::2]] == [
        "tiles, groups, warps, split, depth, registers",
        "step_scales, panels, teams, tokens, split, sharing, blocks_per_sm, stages",
    ]


def test_compile_covers_the_tasks_shapes():
    names = list(compile_command._task_problems(["mxfp4-mm", "nvfp4-gemv"]))
    assert (len(names), names[0], names[-1]) == (22, "mxfp4-mxfp4-4x2880x512", "nvfp4-gemv-512x1536x2")
    assert compile_command._task_problems(["nvfp4-dual-gemm"])["nvfp4-dual-gemm-256x4096x7168"].n == 8192
    assert "nvfp4-group-gemm-76x7168x2048" in compile_command._task_problems(["nvfp4-group-gemm"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile --arch gfx1 --out .", "unknown architecture 'gfx1'; expected one of gfx942, gfx950, sm_80"),
        ("export mxfp4-mm --arch sm_75", "unknown architecture 'sm_75'"),
        ("export moe --arch gfx950", "'mxfp4-mm', 'nvfp4-gemv'"),
        ("compile --arch gfx950 --out . --shape 1,2", "M,N,K"),
        (
            "compile --arch gfx950 --out . --shape 1,16,48 --format nvfp4 --activations mxfp4",
            "multiple of the block, 32",
        ),
        ("compile --arch gfx950 --out . --shape 4294967296,16,64", "at most"),
        ("compile --arch gfx950 --out . --activations int8", "int8"),
        ("compile --arch gfx950 --out file", "cannot write 'file'"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, command, message):
    (tmp_path / "file").touch()
    status, out, err = run(command)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("arch", "has_cuda", "has_triton"), [("gfx950", False, True), ("sm_90", True, False), ("sm_100", True, True)]
)
def test_an_entry_has_the_header_and_its_chip_s_kernels(exported, task, arch, has_cuda, has_triton):
    text = exported(task, arch)
    assert text.startswith(TASKS[task][3])
    assert not re.search(r"(import|from) fp4kit", text)
    assert ("__global__" in text, "@triton.jit" in text) == (has_cuda, has_triton)


def test_an_entry_runs_without_the_library(exported, tmp_path):
    exported("nvfp4-gemv", "sm_90")
    assert_passes_alone("nvfp4-gemv", [(128, 256, 2)], "cpu", tmp_path)


@pytest.mark.parametrize(("task", "shape"), [("mxfp4-mm", (5, 128, 320)), ("nvfp4-gemv", (128, 256, 2))])
def test_the_gfx950_entries_pass_in_the_emulator(exported, monkeypatch, tmp_path, task, shape):
    exported(task, "gfx950")
    entry, data = load_entry(tmp_path), TASKS[task][1](*shape, "cpu")
    expected = expected_of(task, data)
    emulation = Emulation(monkeypatch, entry._run.__module__.partition(".")[0])
    emulation.make_default()
    assert_passes(task, entry.custom_kernel(data), expected)
    assert emulation.kernels == ["gfx950_gemm" if task == "mxfp4-mm" else "gemm"]
    assert any("mfma_scale" in opcode for opcode in emulation.opcodes) == (task == "mxfp4-mm")


def test_an_sm_90_entry_compiles_its_own_copy_of_the_cuda_sources(exported, tmp_path):
    exported("nvfp4-gemv", "sm_90")
    package = load_entry(tmp_path)._run.__module__.partition(".")[0]
    own, library = (importlib.import_module(f"{name}.backends.cuda.conversions") for name in (package, "fp4kit"))
    assert own.KERNELS != library.KERNELS
    assert {path.name for path in own.KERNELS.rglob("*")} == {path.name for path in library.KERNELS.rglob("*")}
    launch = own.amax_launch(own.Dense(torch.bfloat16, (0, 64, 1), aligned=True), (1, 1, 64), sms=1)
    compiler = importlib.import_module(f"{package}.backends.cuda.jit.compiler")
    assert compiler.compile_source(launch.source, "sm_90a")[0].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.parametrize(
    ("task", "shapes"),
    [("mxfp4-mm", [(4, 2880, 512), (256, 3072, 1536)]), ("nvfp4-gemv", [(128, 256, 1), (512, 4096, 2)])],
)
def test_this_gpu_s_entries_pass_without_the_library(exported, tmp_path, task, shapes):
    exported(task, target_of(torch.device("cuda", 0)).arch)
    assert_passes_alone(task, shapes, "cuda", tmp_path)
