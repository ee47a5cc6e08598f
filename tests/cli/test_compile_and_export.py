import json
import re

import pytest

from fp4kit.cli.main import main
from fp4kit.tasks import builds
from support.entries import entry_text


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda command: (main(command.split()), *capsys.readouterr())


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


def test_compile_covers_every_task_by_default(run, monkeypatch):
    build = builds.Build("any", "gemm", "", 1, 0, 0, "", 1, 1)
    for name in ("_triton_builds", "_launch_builds"):
        monkeypatch.setattr(builds, name, lambda *arguments: [build])

    def names(options):
        kernels = json.loads(run(f"compile {options} --out . --json")[1])["kernels"]
        return [kernel["file"].partition("-")[2].rpartition("-")[0] for kernel in kernels]

    every = names("--arch gfx950")
    assert (every[0], every[21]) == ("mxfp4-mxfp4-4x2880x512", "nvfp4-gemv-512x1536x2")
    assert {"nvfp4-gemm-128x256x256", "nvfp4-dual-gemm-256x4096x7168", "nvfp4-group-gemm-76x7168x2048"} < set(every)
    assert names("--arch sm_90 --task nvfp4-group-gemm")[2] == "nvfp4-group-gemm-192+320x3072x4096"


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
        ("compile --arch gfx950 --out . --task nvfp4-gemm --format nvfp4", "its own shapes"),
        ("compile --arch gfx950 --out file", "cannot write 'file'"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, command, message):
    (tmp_path / "file").touch()
    status, out, err = run(command)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_export_prints_the_entry(run):
    status, out, err = run("export nvfp4-gemv --arch sm_80")
    assert (status, out, err) == (0, entry_text("nvfp4-gemv", "sm_80"), "")
