"""The suite of `fp4kit.moe` on prepared weights, from one token to prefill."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fp4kit import GeGLU, SquaredReLU, SwiGLU
from fp4kit.backends.gates import Gate
from fp4kit.bench.harness.measure import attempt, each_row_within, finish_case, in_turn, measure, progress, rehearse
from fp4kit.bench.harness.moe_workloads import Batch, Experts, Layer, batches, random_experts, random_tokens
from fp4kit.bench.harness.operands import Operands
from fp4kit.bench.harness.results import BF16, FLOOR, HUMMING, OURS, Comparison, Timing
from fp4kit.bench.harness.timing import read_floor_us
from fp4kit.bench.peers import humming_peer
from fp4kit.bench.peers.moe_peers import GroupedMM, HummingExperts

GPT_OSS_GATE = SwiGLU(1.702, 7.0, 1.0, interleaved=True)
GATES: dict[str, Gate] = {"swiglu": SwiGLU(), "geglu": GeGLU(), "geglu-erf": GeGLU("none"), "relu2": SquaredReLU()}
LAYERS = {
    layer.name: layer
    for layer in (
        Layer("gpt-oss-20b", 32, 4, 2880, 2880, GPT_OSS_GATE, has_bias=True),
        Layer("gpt-oss-120b", 128, 4, 2880, 2880, GPT_OSS_GATE, has_bias=True),
        Layer("deepseek", 256, 8, 7168, 256),
    )
}
TOKENS = (1, 16, 64, 1024, 4096)

# A CPU gets through these in under a minute.
CPU_LAYER = Layer("small", 8, 2, 1024, 512, GPT_OSS_GATE, has_bias=True)
CPU_TOKENS = (1, 16, 64)

BOUND = 8e-3


@dataclass(frozen=True)
class Workload:
    """One layer in one format."""

    experts: Experts
    batches: list[Batch]
    humming: HummingExperts | None


def run(
    device: torch.device, layers: Sequence[Layer], tokens: Sequence[int], formats: Sequence[str]
) -> list[Comparison]:
    """One comparison for each layer and format.

    A kernel that faults takes the process's GPU context with it. So all data is made before any peer runs, and from
    then on nothing touches the GPU without its failure being reported in a cell.
    """
    workloads = [_make_workload(device, layer, tokens, format) for layer in layers for format in formats]
    if planners := [functools.partial(each.humming.kernels, each.batches) for each in workloads if each.humming]:
        humming_peer.compile_kernels(planners, device)
    return [_compare(workload, turn) for turn, workload in enumerate(workloads)]


def _compare(workload: Workload, first_turn: int) -> Comparison:
    experts, cases = workload.experts, []
    timers = {OURS: _Ours(experts).time, FLOOR: _time_floor, BF16: GroupedMM(experts).time}
    if workload.humming:
        timers[HUMMING] = workload.humming.time
    for turn, batch in enumerate(workload.batches, first_turn):
        contenders = {name: functools.partial(time, batch) for name, time in timers.items()}
        if turn == first_turn:
            rehearse(contenders, batch.expected.device)
        cases.append(finish_case(experts.name, batch.shape, in_turn(contenders, turn)))
    return Comparison(experts.name, experts.layer.sizes, cases)


def _make_workload(device: torch.device, layer: Layer, counts: Sequence[int], format: str) -> Workload:
    progress.info("Making %s in %s, and its expected results", layer.name, format)
    # A source of its own gives both formats the same routing.
    tokens = random_tokens(Operands(device), layer, max(counts))
    experts = random_experts(Operands(device, seed=1), layer, format)
    humming = HummingExperts(experts) if humming_peer.available(device) else None
    return Workload(experts, batches(experts, tokens, counts), humming)


class _Ours:
    def __init__(self, experts: Experts) -> None:
        self._plain = experts

    @functools.cached_property
    def _prepared(self) -> Experts:
        return replace(self._plain, gate_up=self._plain.gate_up.prepare(), down=self._plain.down.prepare())

    def time(self, batch: Batch) -> Timing:
        return measure(
            lambda: (functools.partial(copy.moe, batch.tokens) for copy in batch.cold(self._prepared)),
            batch.expected.device,
            each_row_within(batch.expected, BOUND),
        )


def _time_floor(batch: Batch) -> Timing:
    return attempt(lambda: Timing(read_floor_us(batch.chosen_bytes, batch.expected.device)))
