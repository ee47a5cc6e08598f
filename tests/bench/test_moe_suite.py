"""`fp4kit bench moe` on the CPU, with a stand-in for Humming that reads its indices as the real one does."""

import itertools
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fp4kit
from fp4kit.bench.harness import timing
from fp4kit.bench.harness.moe_workloads import Layer, batches, random_experts, random_tokens
from fp4kit.bench.harness.operands import Operands
from fp4kit.bench.harness.results import BF16, FLOOR, HUMMING, OURS
from fp4kit.bench.peers import humming_peer, moe_peers
from fp4kit.bench.suites import moe
from fp4kit.cli.main import main

TINY = Layer("tiny", 4, 2, 64, 32, moe.GPT_OSS_GATE, has_bias=True)


@pytest.fixture(autouse=True)
def small_and_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(timing, "CPU_SECONDS", 0)
    monkeypatch.setattr(moe, "CPU_LAYER", TINY)


def bench(capsys, options):
    status = main(["bench", "moe", *options.split()])
    return (status, *capsys.readouterr())


def cases_of(out):
    return [case for comparison in json.loads(out)["comparisons"] for case in comparison["cases"]]


def failures(case):
    return {name for name, timing in case["timings"].items() if timing["problem"]}


class FakeLayer(torch.nn.Module):
    def __init__(self, shape_n, shape_k, weight_config, num_experts, has_bias, **rest):
        super().__init__()
        self.format, self.locks = weight_config.get("quant_algo", "mxfp4"), None
        self.humming_config = SimpleNamespace(format=self.format, k=shape_k, to_str=lambda: f"{self.format} {shape_k}")
        self.shapes = {"weight": (num_experts, shape_n, shape_k // 2), "weight_scale_2": (num_experts,)}
        self.has_bias = has_bias

    def load_from_tensors(self, tensors):
        assert ("bias" in tensors) == self.has_bias
        for name, tensor in tensors.items():
            assert tensor.shape == self.shapes.get(name, tensor.shape)
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

    def transform(self):
        pass


def _groups(gemm_type, block, expert_layout, sorted_ids=None, expert_ids=None, num_tokens_padded=None, top_k=1):
    """Each is an expert, the rows that it writes, and how many of those share a row of the input."""
    if gemm_type == "grouped_contiguous":
        return [(e, torch.arange(*expert_layout[e : e + 2]), 1) for e in range(len(expert_layout) - 1)]
    blocks = sorted_ids[: int(num_tokens_padded)].view(-1, block)
    return [(int(expert_ids[i]), rows, top_k) for i, rows in enumerate(blocks)]


@pytest.fixture
def humming(monkeypatch):
    state = SimpleNamespace(compiled=[], ran=set())

    def forward(config, *, inputs, locks, compute_config, tuning_config, weight, weight_scale, **rest):
        state.ran.add((config.to_str(), compute_config, tuning_config))
        bias, scale = rest.pop("bias", None), rest.pop("weight_scale_2", None)
        scale = None if scale is None else scale.view(-1, 1, 1)
        packed = fp4kit.FP4Tensor.from_packed(weight, weight_scale, config.format, tensor_scale=scale)
        out = inputs.new_full((len(inputs) * rest.get("top_k", 1), weight.shape[1]), torch.nan)
        kernel = json.loads(compute_config)["gemm_type"], json.loads(tuning_config)["block_shape"][0]
        for expert, rows, top_k in _groups(*kernel, **rest):
            rows = rows[rows < len(out)]
            out[rows] = fp4kit.linear(inputs[rows // top_k], packed[expert], None if bias is None else bias[expert])
        return out

    def prepare_kernels(layer_config, compute_config, tuning_config, device):
        state.compiled.append((layer_config, compute_config, tuning_config))

    def heuristics(config, shape_m, gemm_type):
        return {"block_shape": (8 if shape_m < 32 else config.k // 4, 128, 64)}

    modules = {
        "humming": SimpleNamespace(),
        "humming.forward": SimpleNamespace(humming_forward=forward),
        "humming.kernel.humming": SimpleNamespace(HummingKernel=SimpleNamespace(prepare_kernels=prepare_kernels)),
        "humming.layer": SimpleNamespace(HummingLayer=FakeLayer),
        "humming.tune": SimpleNamespace(get_heuristics_config=heuristics),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(humming_peer, "available", lambda device: True)
    monkeypatch.setattr(torch.cuda, "device", torch.device)
    return state


def test_the_default_run_prints_a_table_for_each_format_and_draws(capsys, tmp_path):
    status, out, err = bench(capsys, f"--plot {tmp_path / 'experts.svg'}")
    assert status == 0
    assert "tiny/mxfp4: 4 experts, top 2, H=64, I=32" in out and "tiny/nvfp4" in out and "failed" not in out
    assert "No GPU found" in err
    drawing = (tmp_path / "experts.svg").read_text()
    assert all(f"<!-- {contender} -->" in drawing for contender in (OURS, FLOOR, BF16))


def test_it_follows_its_options(capsys, monkeypatch):
    monkeypatch.setitem(moe.LAYERS, "deepseek", TINY)
    status, out, _ = bench(capsys, "--layer deepseek --shape 3,3,48,16 --format nvfp4 --tokens 9 --tokens 1 --json")
    assert status == 0
    assert [comparison["name"] for comparison in json.loads(out)["comparisons"]] == ["tiny/nvfp4", "3,3,48,16/nvfp4"]
    assert [tuple(case["shape"].values()) for case in cases_of(out)] == [(1, 2), (9, 4), (1, 3), (9, 3)]
    assert all(0 < case["timings"][name]["error"] < 1 for case in cases_of(out) for name in (OURS, BF16))


def test_each_chosen_gate_gets_a_table(capsys):
    status, out, _ = bench(capsys, "--gate geglu --gate relu2 --format mxfp4 --tokens 3 --json")
    names = [comparison["name"] for comparison in json.loads(out)["comparisons"]]
    assert (status, names) == (0, ["tiny+geglu/mxfp4", "tiny+relu2/mxfp4"])
    errors = [case["timings"][name]["error"] for case in cases_of(out) for name in (OURS, BF16)]
    assert len(set(errors)) == 4 and all(0 < error < 1 for error in errors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--layer llama", "expected one of gpt-oss-20b"),
        ("--gate gelu", "expected one of swiglu, geglu"),
        ("--routing zipf", "skewed"),
        ("--tokens 0", "positive integer"),
        ("--shape 4,2,64", "expected E,TOP_K,H,I"),
        ("--shape 2,4,64,64", "TOP_K must be at most E"),
        ("--shape 4,2,48,64", "multiples of the block, 32"),
        ("--shape 1000000,2,4096,4096", "GiB"),
        ("--plot experts.txt", ".png"),
    ],
)
def test_a_bad_option_gets_one_line(capsys, options, message):
    status, out, err = bench(capsys, options)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_wrong_result_fails_the_run_but_keeps_the_report(capsys, monkeypatch):
    right = fp4kit.moe
    monkeypatch.setattr(fp4kit, "moe", lambda *a, backend, **k: right(*a, **k) * (1 if backend else 1.02))
    status, out, _ = bench(capsys, "--tokens 3 --format mxfp4 --json")
    assert (status, [failures(case) for case in cases_of(out)]) == (1, [{OURS}])


def test_the_floor_counts_only_the_chosen_experts(format):
    operands = Operands(torch.device("cpu"))
    experts = random_experts(operands, TINY, format)
    one_token, many = batches(experts, random_tokens(operands, TINY, 50), [1, 50])
    assert 2 * one_token.chosen_bytes == many.chosen_bytes == experts.gate_up.nbytes + experts.down.nbytes
    assert 0.5 < experts.gate_up.dequantize().std() * TINY.hidden**0.5 < 2


def test_skewed_routing_follows_zipfs_law_and_changes_only_the_ids():
    layer = Layer("wide", 16, 3, 32, 32)
    uniform, skewed = (
        random_tokens(Operands(torch.device("cpu")), replace(layer, is_skewed=skew), 20000) for skew in (False, True)
    )
    assert torch.equal(uniform.x, skewed.x) and torch.equal(uniform.expert_weights, skewed.expert_weights)
    assert (skewed.expert_ids.sort().values.diff() > 0).all()
    shares, busiest = (skewed.expert_ids[:, 0].bincount() / 20000).sort(descending=True)
    odds = 1 / torch.arange(1, 17)
    torch.testing.assert_close(shares, odds / odds.sum(), rtol=0.15, atol=0)
    assert busiest[:3].tolist() != [0, 1, 2]


def test_skewed_routing_gets_its_own_table_and_a_floor_of_the_experts_in_use(capsys, humming, monkeypatch):
    monkeypatch.setattr(moe, "read_floor_us", lambda nbytes, device: nbytes)
    status, out, _ = bench(
        capsys, "--shape 32,2,64,32 --routing uniform --routing skewed --tokens 24 --format mxfp4 --json"
    )
    names = [comparison["name"] for comparison in json.loads(out)["comparisons"]]
    assert (status, names) == (0, ["32,2,64,32/mxfp4", "32,2,64,32+skewed/mxfp4"])
    uniform, skewed = cases_of(out)
    assert skewed["shape"]["experts"] < uniform["shape"]["experts"]
    assert skewed["timings"][FLOOR]["us"] == skewed["shape"]["experts"] * 3 * 64 * 32 * 17 / 32
    assert {BF16, HUMMING} <= set(skewed["speedup"])


def test_every_setting_of_humming_is_compiled_once_beforehand_and_is_right(capsys, humming, monkeypatch):
    # A wrong setting must not hide behind a right one.
    monkeypatch.setattr(humming_peer, "fastest", lambda timings: max(timings, key=lambda each: bool(each.problem)))
    status, out, _ = bench(capsys, "--tokens 1 --tokens 2 --tokens 40 --json")
    assert status == 0
    assert all(HUMMING in case["speedup"] and not failures(case) for case in cases_of(out))
    assert sorted(humming.compiled) == sorted(humming.ran)
    settings = {(json.loads(compute)["gemm_type"], "use_pdl" in tuning) for _, compute, tuning in humming.ran}
    assert settings == set(itertools.product((moe_peers.INDEXED, moe_peers.GROUPED), (False, True)))


@pytest.mark.parametrize("tokens", [1, 40])
def test_each_kernel_of_humming_also_runs_with_pdl(capsys, humming, tokens):
    bench(capsys, f"--tokens {tokens} --format mxfp4")
    with_pdl, without = ({run[:2] for run in humming.ran if ("use_pdl" in run[2]) == pdl} for pdl in (True, False))
    assert with_pdl == without != set()


def test_failing_peers_show_in_their_cells_and_the_run_goes_on(capsys, humming, monkeypatch):
    monkeypatch.setattr(torch, "_grouped_mm", lambda *arguments, offs: 1 / 0)
    monkeypatch.setattr(FakeLayer, "transform", lambda self: 1 / 0)
    status, out, err = bench(capsys, "--tokens 1 --tokens 40 --format mxfp4 --json")
    assert (status, [failures(case) for case in cases_of(out)]) == (0, [{BF16, HUMMING}] * 2)
    assert err.count("warning:") == 4
