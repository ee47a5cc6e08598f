"""What `fp4kit.linear` costs the host: per eager call, and on the first call of a new shape."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import fp4kit
from fp4kit.bench.harness.measure import in_turn, progress
from fp4kit.bench.harness.operands import Operands
from fp4kit.bench.harness.results import BF16, OURS
from fp4kit.bench.harness.timing import host_us, synchronize

Call = tuple[int, int, int, str | None]  # M, N, K and activations.

CALLS: tuple[Call, ...] = tuple((m, 4096, 4096, activations) for activations in (None, "mxfp4") for m in (1, 4096))
SCALE_BYTES = (120, 124)


@dataclass(frozen=True)
class Latency:
    shape: dict[str, int]
    activations: str | None
    host_us: float
    torch_mm_host_us: float
    first_call_s: float
    first_call_cached_s: float


class FirstCallError(RuntimeError):
    pass


def run(device: torch.device, calls: Sequence[Call] = CALLS) -> list[Latency]:
    with tempfile.TemporaryDirectory(prefix="fp4kit-cache-") as cache:
        progress.info("Timing first calls with an empty disk cache")
        compiling = first_calls_s(calls, device, Path(cache))
        progress.info("Timing first calls with a warm disk cache")
        cached = first_calls_s(calls, device, Path(cache))

    progress.info("Timing eager calls on the host")
    operands = Operands(device)
    found = []
    for turn, (m, n, k, activations) in enumerate(calls):
        contenders = {
            OURS: partial(host_us, _bind(operands, (m, n, k, activations)), device),
            BF16: partial(host_us, partial(torch.mm, operands.normal(m, k), operands.normal(n, k).T), device),
        }
        us = in_turn(contenders, turn)
        found.append(Latency({"M": m, "N": n, "K": k}, activations, us[OURS], us[BF16], compiling[turn], cached[turn]))
    return found


def first_calls_s(calls: Sequence[Call], device: torch.device, cache: Path) -> list[float]:
    """Seconds for the first call of each shape, in turn, in one new process whose disk cache is `cache`."""
    search_path = [str(Path(fp4kit.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "FP4KIT_CACHE_DIR": str(cache),
        "CUDA_CACHE_DISABLE": "1",  # NVRTC has a cache of its own, which would hide the compilation.
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
    }
    command = [sys.executable, "-m", "fp4kit.bench.suites.latency", str(device), json.dumps(calls)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise FirstCallError(f"the process that times first calls failed: {reason}")
    seconds: list[float] = json.loads(child.stdout.splitlines()[-1])
    return seconds


def _bind(operands: Operands, call: Call) -> Callable[[], torch.Tensor]:
    """Makes the weight from random bytes, so that no quantize kernel is compiled before the clock starts."""
    m, n, k, activations = call
    scales = operands.bytes(n, k // 32, low=SCALE_BYTES[0], high=SCALE_BYTES[1])
    weight = fp4kit.FP4Tensor.from_packed(operands.bytes(n, k // 2), scales, "mxfp4").prepare()
    return partial(fp4kit.linear, operands.normal(m, k), weight, activations=activations)


def _first_call_s(operands: Operands, call: Call) -> float:
    bound = _bind(operands, call)
    synchronize(operands.device)
    start = time.perf_counter()
    bound()
    synchronize(operands.device)
    return time.perf_counter() - start


if __name__ == "__main__":
    child_operands = Operands(torch.device(sys.argv[1]))
    print(json.dumps([_first_call_s(child_operands, call) for call in json.loads(sys.argv[2])]))
