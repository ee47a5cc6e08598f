import json
import sys

import pytest
import torch

import fp4kit
from fp4kit.bench.harness import timing
from fp4kit.bench.suites import bandwidth, gemm_tasks, headline, latency, layers
from fp4kit.cli.bench import options
from fp4kit.cli.main import main
from fp4kit.ops import dispatch
from fp4kit.tasks import group_gemm
from support.contract import BACKEND_OF


@pytest.fixture(autouse=True)
def small_and_on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(timing, "CPU_SECONDS", 0)
    monkeypatch.setattr(timing, "MAX_COPIES", 3)
    monkeypatch.setattr(headline, "MM_SHAPES", ((4, 64, 64), (8, 128, 64)))
    monkeypatch.setattr(headline, "GEMV_SHAPES", ((32, 64, 2),))
    monkeypatch.setattr(layers, "CPU_SHAPES", ((32, 64),))
    monkeypatch.setattr(bandwidth, "SHAPE", (32, 64))


@pytest.fixture
def run(capsys):
    def run(command):
        status = main(command.split())
        return (status, *capsys.readouterr())

    return run


def shapes_of(out):
    return {
        comparison["name"]: [tuple(case["shape"].values()) for case in comparison["cases"]]
        for comparison in json.loads(out)["comparisons"]
    }


def test_no_arguments_show_the_commands(run):
    status, out, _ = run("")
    assert status == 0
    assert "info" in out and "bench" in out


def test_info_names_the_device_the_versions_and_the_back_ends(run):
    status, out, _ = run("info --json")
    facts = json.loads(out)
    assert status == 0
    assert facts["device"]["type"] == "cpu"
    assert facts["versions"]["fp4kit"] == fp4kit.__version__
    operations = ("quantize", "quantize_search", "dequantize", "linear", "linear_w4a4", "moe")
    assert facts["backends"] == dict.fromkeys(operations, BACKEND_OF["cpu"]) | {"gradients": "reference"}
    assert ["linear", BACKEND_OF["cpu"]] in [line.split() for line in run("info")[1].splitlines()]


def test_a_mistyped_back_end_in_the_environment_is_one_line(run, monkeypatch):
    for name in ("_forced", "_fastest"):
        monkeypatch.setattr(dispatch, name, getattr(dispatch, name).__wrapped__)
    monkeypatch.setenv("FP4KIT_BACKEND", "CPU")
    status, _, err = run("info")
    assert status == 1 and err.startswith("fp4kit: error: FP4KIT_BACKEND is 'CPU'") and err.count("\n") == 1


def test_bench_prints_both_tables_draws_and_says_that_it_has_no_gpu(run, tmp_path):
    status, out, err = run("bench --plot times.png")
    assert status == 0
    assert all(text in out for text in ("mxfp4_mm", "nvfp4_gemv", "geo.", "no GPU", torch.__version__))
    assert "No GPU found" in err and "mxfp4_mm M=4 N=64 K=64" in err
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


def test_a_shape_with_one_row_is_also_a_gemv(run):
    status, out, _ = run("bench --shape 1,48,96 --shape 3,64,64 --shape 3,64,64 --json")
    assert status == 0
    assert shapes_of(out) == {"mxfp4_mm": [(1, 48, 96), (3, 64, 64)], "nvfp4_gemv": [(48, 96, 1)]}


def test_bench_takes_tasks_by_name(run, monkeypatch):
    monkeypatch.setitem(vars(group_gemm.TASK), "timed_shapes", (((4, 128, 64), (8, 128, 64)),))
    status, out, _ = run("bench --task nvfp4-group-gemm --task nvfp4-gemv --json --plot times.png")
    assert status == 0
    assert shapes_of(out) == {"nvfp4_gemv": [(32, 64, 2)], "nvfp4_group_gemm": [(2, 12, 128, 64)]}
    assert "groups" in run("bench --task nvfp4-group-gemm")[1]


def test_chatter_from_a_library_stays_out_of_the_json(run, monkeypatch):
    task = fp4kit.tasks.mxfp4_mm
    monkeypatch.setattr(fp4kit.tasks, "mxfp4_mm", lambda data: print("chatter") or task(data))
    _, out, err = run("bench --json")
    assert json.loads(out)["gpu"] is False
    assert "chatter" in err


def test_a_wrong_result_fails_the_run_but_keeps_the_report(run, monkeypatch):
    task = fp4kit.tasks.nvfp4_gemv
    monkeypatch.setattr(fp4kit.tasks, "nvfp4_gemv", lambda data: -task(data))
    status, out, err = run("bench")
    assert status == 1
    assert "failed" in out and "mxfp4_mm" in out
    assert "failed: fp4kit, nvfp4_gemv M=32 K=64 L=2: the error is" in err


def test_layers_follows_its_options(run):
    status, out, _ = run("bench layers --m 5 --m 2 --shape 24,48 --format nvfp4 --dtype fp16 --json")
    assert status == 0
    assert shapes_of(out) == {"nvfp4": [(2, 24, 48), (5, 24, 48)]}
    assert set(json.loads(out)["comparisons"][0]["cases"][0]["speedup"]) == {"fp16", "fp32", "best"}


def test_layers_on_the_cpu_says_that_it_runs_a_part_and_sums_up_both_formats(run, tmp_path):
    status, out, err = run("bench layers --plot layers.svg")
    assert status == 0
    assert "a part of the suite" in err
    assert "weight-only: both formats" in out
    assert "speed-up over bf16" in (tmp_path / "layers.svg").read_text()


US_BY_CLOCK = {"back-to-back": 1, "between": 2, "isolated": 3}
ALL_CLOCKS = "--clock isolated --clock between --clock back-to-back --clock between"


@pytest.fixture
def pretended_gpu(monkeypatch):
    """The commands see a GPU. The suites run on the CPU, where each time tells which clock was in force."""
    monkeypatch.setattr(timing, "default_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some card")
    monkeypatch.setattr(options, "size_refusal", lambda *sizes: None)
    monkeypatch.setattr("fp4kit.bench.peers.humming_peer.available", lambda device: False)
    monkeypatch.setattr(timing, "_time_on_cpu", lambda calls: (US_BY_CLOCK[timing._clock.get().value], calls[-1]()))
    monkeypatch.setattr(layers, "CPU_TURNS", 1)
    monkeypatch.setitem(vars(group_gemm.TASK), "timed_shapes", (((4, 128, 64), (8, 128, 64)),))
    for suite in (headline, gemm_tasks, layers):
        monkeypatch.setattr(suite, "run", lambda _, *rest, run=suite.run: run(torch.device("cpu"), *rest))


@pytest.mark.parametrize(
    "command", ["bench --task mxfp4-mm --task nvfp4-group-gemm", "bench layers --m 2 --shape 8,32"]
)
def test_every_contender_is_timed_by_each_clock_on_the_same_data(run, pretended_gpu, command):
    alone, together = (json.loads(run(f"{command} --json {clocks}")[1]) for clocks in ("", ALL_CLOCKS))
    count, comparisons = len(alone["comparisons"]), together["comparisons"]
    assert (comparisons[:count], together.get("summary")) == (alone["comparisons"], alone.get("summary"))
    assert [each["clock"] for each in comparisons] == [clock for clock in US_BY_CLOCK for _ in range(count)]
    for each, first in zip(comparisons, alone["comparisons"] * 3, strict=True):
        timings = each["cases"][0]["timings"]
        assert {found["us"] for found in timings.values()} == {US_BY_CLOCK[each["clock"]]}
        assert timings["fp4kit"]["error"] == first["cases"][0]["timings"]["fp4kit"]["error"] < 1
    means = [
        (each["clock"], round(each["geometric_means"][0]["us"]["fp4kit"])) for each in together.get("summaries", ())
    ]
    assert means == ([*US_BY_CLOCK.items()] if "layers" in command else [])


@pytest.mark.parametrize("command", ["bench --shape 2,64,64", "bench layers --m 2 --shape 8,32 --format nvfp4"])
def test_tables_and_plots_name_their_clocks(run, pretended_gpu, tmp_path, command):
    status, out, _ = run(f"{command} --clock between --clock isolated --plot clocks.svg")
    assert status == 0
    for text in (out, (tmp_path / "clocks.svg").read_text()):
        assert "(between clock)" in text and "(isolated clock)" in text and "back-to-back" not in text


def test_a_cpus_clock_is_not_named_like_a_gpus(run):
    assert [each["clock"] for each in json.loads(run("bench --shape 2,64,64 --json")[1])["comparisons"]] == ["wall"]


def test_overheads_on_the_cpu_times_quantize_alone(run):
    status, out, err = run("bench overheads --json")
    assert status == 0
    assert (len(json.loads(out)["quantize"]["cases"]), json.loads(out)["linear"]) == (3, [])
    assert "left out" in err


def test_overheads_on_a_gpu_shows_the_cost_to_the_host(run, monkeypatch):
    quantize = bandwidth.run(torch.device("cpu"), (32, 64))
    monkeypatch.setattr(timing, "default_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some card")
    monkeypatch.setattr(bandwidth, "run", lambda device, shape: quantize)
    monkeypatch.setattr(latency, "run", lambda *_: [latency.Latency({"M": 1, "N": 2, "K": 32}, None, 3, 4, 5, 6)])
    status, out, _ = run("bench overheads")
    assert status == 0
    assert "of copy bandwidth" in out
    assert ["1", "2", "32", "bf16", "3.00", "4.00", "5.000", "6.000"] in [line.split() for line in out.splitlines()]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("frobnicate", "frobnicate"),
        ("bench --nope", "--nope"),
        ("bench --shape", "--shape"),
        ("bench --shape 4,64", "expected M,N,K"),
        ("bench --shape 4x64x64", "expected M,N,K"),
        ("bench --shape 0,64,64", "positive"),
        ("bench --shape=-4,64,64", "positive"),
        ("bench --shape 4,64,48", "multiple of the block, 32"),
        ("bench --shape 4,64000000,64000000", "GiB"),
        ("bench --shape 16384,8192,8192", "too long without a GPU"),
        ("bench --plot missing/times.png", "cannot write"),
        ("bench --plot times.doc", ".png"),
        ("bench --task nvfp4", "nvfp4-dual-gemm"),
        ("bench --task nvfp4-gemm --shape 4,64,64", "its own shapes"),
        ("bench --clock wall", "back-to-back"),
        ("bench --clock isolated", "the isolated clock needs a GPU"),
        ("bench --clock between layers", "options go after 'layers'"),
        ("bench layers --clock back-to-back --clock between", "the between clock needs a GPU"),
        ("bench --json layers", "options go after 'layers'"),
        ("bench layers --m 0", "positive"),
        ("bench layers --m many", "--m"),
        ("bench layers --m 99999999999999", "GiB"),
        ("bench layers --shape 1,64,64", "expected N,K"),
        ("bench layers --shape 64,48", "multiple of the block, 32"),
        ("bench layers --format int4", "mxfp4"),
        ("bench layers --dtype fp32", "bf16"),
        ("bench layers --plot missing/layers.png", "cannot write"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(run, command, reason):
    status, out, err = run(command)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert reason in err


def test_a_plot_without_matplotlib_is_refused_and_leaves_no_file(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = run("bench --plot times.png")
    assert (status, err.count("\n")) == (2, 1)
    assert "matplotlib" in err
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_run_keeps_the_earlier_plot(run, monkeypatch, tmp_path):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(headline, "run", interrupt)
    (tmp_path / "times.png").write_bytes(b"earlier")
    assert run("bench --plot times.png")[0] == 130
    assert (tmp_path / "times.png").read_bytes() == b"earlier"
