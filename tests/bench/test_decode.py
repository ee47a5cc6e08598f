import json
from dataclasses import replace

import pytest
import torch

from fp4kit.bench.harness import timing
from fp4kit.bench.harness.results import BF16, OURS
from fp4kit.bench.suites import decode
from fp4kit.bench.suites.decode_dense import fuse_like
from fp4kit.cli.main import main
from fp4kit.nn import Linear

TINY = replace(decode.CPU_WORKLOAD, hidden=128, intermediate=256, vocabulary=128)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr(decode, "CPU_WORKLOAD", TINY)
    monkeypatch.setattr(decode, "ROUNDS", 1)
    monkeypatch.setattr(timing, "default_device", lambda: torch.device("cpu"))


def test_the_workload_is_llama_3_8b():
    assert decode.GPU_WORKLOAD.dense_bytes / 2 == pytest.approx(8.03e9, rel=1e-3)


@torch.no_grad()
def test_the_dense_model_gets_four_gemms_a_layer_too(monkeypatch):
    models, text = decode.build_models(TINY, "nvfp4", torch.device("cpu")), torch.tensor([[1, 2, 3]])
    expected, linear, rows = models[BF16](text).logits, torch.nn.functional.linear, []
    fuse_like(models[BF16], models[OURS])
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *call: rows.append(len(call[1])) or linear(*call))
    torch.testing.assert_close(models[BF16](text).logits, expected)
    assert rows == [256, 128, 512, 128] * TINY.layers + [128]


def test_the_command_reports_both_models(capsys):
    assert main(["bench", "decode", "--format", "mxfp4", "--layers", "1", "--json"]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    ours, dense = report["results"]["fp4kit"], report["results"]["bf16"]
    assert report["workload"]["layers"] == 1 and "No GPU found" in err
    assert report["speedup"]["compiled"] == ours["compiled_tokens_per_s"] / dense["compiled_tokens_per_s"]
    assert max(ours["error"], dense["error"]) < 0.03


def test_a_wrong_result_fails_the_command(capsys, monkeypatch):
    forward = Linear.forward
    monkeypatch.setattr(Linear, "forward", lambda layer, x: -forward(layer, x))
    assert main(["bench", "decode", "--layers", "1"]) == 1
    out, err = capsys.readouterr()
    assert "speed-up" in out and "failed: fp4kit: the logits are off" in err
