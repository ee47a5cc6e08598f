"""The commands that a user runs, each in processes of its own."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from fp4kit.bench.suites import vllm as benchmark
from fp4kit.bench.suites.vllm_models import MODELS, Model
from fp4kit.cli.main import main

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 300

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def _serving(folder, log):
    port = _free_port()
    options = f"--host 127.0.0.1 --port {port} --enforce-eager --max-model-len 256 --kv-cache-memory-bytes 64M"
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *options.split()]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_what_fp4kit_quantize_wrote_is_served(tmp_path):
    # The files are named, because not every mirror of the Hub lists a repository.
    source = tmp_path / "dense"
    source.mkdir()
    for name in (
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        (source / name).symlink_to(hf_hub_download(CHAT_MODEL, name))
    folder, log = tmp_path / "model", tmp_path / "log"
    assert main(["quantize", str(source), str(folder), "--format", "nvfp4"]) == 0
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    body = json.dumps(question | {"temperature": 0, "max_tokens": 16}).encode()
    with _serving(folder, log) as address:
        request = urllib.request.Request(f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"})
        with _direct.open(request, timeout=120) as response:
            answer = json.load(response)["choices"][0]["message"]["content"]
    assert "Paris" in answer
    assert log.read_text().count("fp4kit took 120 linear and 0 expert layers") == 1


def test_the_benchmark_outlives_an_engine_that_fails(capsys):
    """vLLM alone has no NVFP4 kernel for a CPU."""
    assert main(["bench", "vllm", "qwen3-30b-a3b-nvfp4", "--json"]) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)["models"]["qwen3-30b-a3b-nvfp4"]
    ours = result["fp4kit"]
    assert set(ours["decode"]) == {"1", "2"} and ours["prefill"] > 0 and ours["late_kernels"] == 0
    # Random weights that behave like trained ones give logits of about unit size.
    assert 0 < -sum(ours["log_probabilities"]) / len(ours["log_probabilities"]) - math.log(512) < 1.5
    assert "Error: " in result["vLLM"]["problem"] and "warning: qwen3-30b-a3b-nvfp4, vLLM" in printed.err


def test_the_benchmark_compares_the_sides_and_fails_on_a_late_kernel(capsys, monkeypatch):
    stock = benchmark.Figures({"1": 100.0}, 1000.0, 10**9, 60.0, None, None, [-1.0, -2.0])
    ours = benchmark.Figures({"1": 120.0}, 2000.0, 10**9, 70.0, 9.0, 3, [-1.5, -2.0])
    results = [benchmark.Result("gpt-oss-20b", "vLLM", stock), benchmark.Result("gpt-oss-20b", "fp4kit", ours)]
    monkeypatch.setattr(benchmark, "run", lambda *_: results)
    assert main(["bench", "vllm", "gpt-oss-20b"]) == 1
    printed = capsys.readouterr()
    assert "ratio 1.20x 2.00x 1.00x" in " ".join(printed.out.split()) and "differ by 0.250" in printed.out
    assert "3 kernels were compiled after start-up" in printed.err


def test_sigterm_lets_the_benchmark_stop_its_engines(monkeypatch):
    engines, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: engines.append(start(*a, **k)) or engines[-1])
    monkeypatch.setattr(benchmark, "_wait", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main(["bench", "vllm", "gpt-oss-20b"]) == 130
    assert engines[-1].returncode == -signal.SIGKILL


def test_the_benchmark_refuses_a_mistyped_setting_at_once(capsys, monkeypatch):
    monkeypatch.setenv("FP4KIT_VLLM_ACTIVATIONS", "int8")
    monkeypatch.delattr(benchmark, "run")
    assert main(["bench", "vllm"]) == 1 and "FP4KIT_VLLM_ACTIVATIONS is 'int8'" in capsys.readouterr().err


def test_engines_start_together_only_while_they_fit():
    own = Model("some/checkpoint")
    waves = benchmark.waves([*MODELS.values(), own], 85e9)
    assert [len(wave) for wave in waves] == [5, 3, 1, 1]


@pytest.mark.parametrize("name", ["llama", "/no/such/folder"])
def test_the_benchmark_refuses_an_unknown_model(name, capsys):
    assert main(["bench", "vllm", name]) == 2
    assert "gpt-oss-20b" in capsys.readouterr().err
