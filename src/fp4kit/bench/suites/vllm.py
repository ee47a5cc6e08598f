"""Whole models in vLLM, with fp4kit's plug-in and without it.

Starting an engine takes minutes and timing it seconds, so as many as fit start together, and are timed one at a time.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from fp4kit.bench.harness.results import OURS
from fp4kit.bench.suites.vllm_models import TINY_SIZES, Model
from fp4kit.checkpoint.memory import device_memory
from fp4kit.integrations.vllm import settings

STOCK = "vLLM"
# These files are in the folder that an engine shares with this process.
REQUEST, READY, RESULT = "request.json", "ready", "result.json"
KV_CACHE_BYTES = 2 << 30

_WORKING_BYTES = 3e9  # An engine's context, activations and graphs.
_USABLE_MEMORY = 0.9
_POLL_SECONDS = 0.1
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONUNBUFFERED": "1",
}

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    batches: Sequence[int]
    steps: int
    prompt: int
    odd_prompts: Sequence[int]  # Lengths that vLLM's start-up never runs, and that must compile nothing.
    is_compiled: bool


GPU_WORKLOAD = Workload((1, 16, 64), 128, 2000, (3, 23, 67, 101, 149, 211, 307, 419, 577, 769, 1031, 1433, 1867), True)
CPU_WORKLOAD = Workload((1, 2), 4, 40, (3, 23), False)


@dataclass(frozen=True)
class Figures:
    decode: dict[str, float]  # Tokens a second, by batch.
    prefill: float
    weight_bytes: int
    start_seconds: float
    warm_up_seconds: float | None
    late_kernels: int | None  # Those that fp4kit compiled after start-up.
    log_probabilities: list[float]  # Of one prompt's tokens.

    @property
    def rates(self) -> dict[str, float]:
        return {f"batch {batch}": rate for batch, rate in self.decode.items()} | {"prefill": self.prefill}


@dataclass(frozen=True)
class Result:
    model: str
    side: str
    figures: Figures | None = None
    problem: str | None = None


def speedups(ours: Figures, stock: Figures) -> dict[str, float]:
    return {name: rate / stock.rates[name] for name, rate in ours.rates.items()}


def disagreement(ours: Figures, stock: Figures) -> float:
    """The mean difference between the log-probabilities that two engines give one prompt."""
    return statistics.fmean(abs(a - b) for a, b in zip(ours.log_probabilities, stock.log_probabilities, strict=True))


class _Engine:
    def __init__(self, model: Model, side: str, workload: Workload, folder: Path, log: Path) -> None:
        self._model, self._side, self._folder, self._log = model, side, folder, log
        folder.mkdir()
        source = model.name
        if model.config is not None:
            source = str(folder)
            (folder / "config.json").write_text(json.dumps(model.config | ({} if workload.is_compiled else TINY_SIZES)))
        request = {"model": source, "is_random": model.config is not None, "is_ours": side == OURS}
        (folder / REQUEST).write_text(json.dumps(request | {"workload": asdict(workload)}))
        caches = {"FP4KIT_CACHE_DIR": str(folder / "kernels"), "VLLM_CACHE_ROOT": str(folder / "vllm")}
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__name__}_engine", str(folder)],
                env=os.environ | _ENVIRONMENT | caches | {settings.SWITCH: "force" if side == OURS else "0"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that its compilers can be stopped with it.
            )

    def has(self, file: str) -> bool:
        return (self._folder / file).exists()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def measure(self, timeout: float) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        _wait(lambda: self.has(RESULT) or self.has_ended(), timeout)

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.__exit__(None, None, None)

    def finish(self) -> Result:
        has_ended = self.has_ended()
        self.stop()
        name = self._model.name
        if not self.has(RESULT):
            lines = self._log.read_text(errors="replace").strip().splitlines() or ["(no output)"]
            error = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
            problem = error if has_ended else f"it ran past --timeout, and its log ends: {lines[-1]}"
            _logger.info("%s, %s: failed: %s", name, self._side, problem)
            return Result(name, self._side, problem=problem)
        figures = Figures(**json.loads((self._folder / RESULT).read_text()))
        if not all(map(math.isfinite, figures.log_probabilities)):
            return Result(name, self._side, problem="its log-probabilities are not finite")
        rates = ", ".join(f"{name} {rate:.0f}" for name, rate in figures.rates.items())
        _logger.info("%s, %s: %s tokens/s", name, self._side, rates)
        return Result(name, self._side, figures)


def _wait(is_done: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def waves(models: Sequence[Model], memory: float) -> list[list[tuple[Model, str]]]:
    """The engines that start together, in the order of their timing, in which the sides take turns to go first.

    One with a user's checkpoint has the device to itself.
    """
    groups: list[list[tuple[Model, str]]] = []
    free = 0.0
    for turn, model in enumerate(models):
        needed = math.inf if model.config is None else model.weight_bytes + KV_CACHE_BYTES + _WORKING_BYTES
        for side in (OURS, STOCK) if turn % 2 else (STOCK, OURS):
            if needed > free:
                groups.append([])
                free = _USABLE_MEMORY * memory
            groups[-1].append((model, side))
            free -= needed
    return groups


def _run_wave(engines: Sequence[_Engine], timeout: float) -> Iterator[Result]:
    _wait(lambda: all(engine.has(READY) or engine.has_ended() for engine in engines), timeout)
    ready = [engine for engine in engines if engine.has(READY)]
    yield from (engine.finish() for engine in engines if engine not in ready)  # They would disturb the timing.
    for engine in ready:
        engine.measure(timeout)
        yield engine.finish()


def run(
    models: Sequence[Model], workload: Workload, device: torch.device, scratch: Path, logs: Path, timeout: float
) -> Iterator[Result]:
    """One result for each model and side. An engine that fails or runs out of time costs only its own."""
    for wave in waves(models, device_memory(device)):
        _logger.info("Starting %s", "; ".join(f"{model.name}, {side}" for model, side in wave))
        with contextlib.ExitStack() as stack:
            engines = []
            for model, side in wave:
                name = f"{models.index(model)}-{Path(model.name).name}-{side.lower()}"
                engines.append(_Engine(model, side, workload, scratch / name, logs / f"{name}.log"))
                stack.callback(engines[-1].stop)
            yield from _run_wave(engines, timeout)
