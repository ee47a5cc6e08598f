"""The layer suite: `fp4kit.linear` on prepared weights, from one token to prefill."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.bench.harness.measure import each_row_within, finish_case, in_turn, measure, rehearse, truth
from fp4kit.bench.harness.operands import Operands, cold_weights
from fp4kit.bench.harness.results import (
    BF16,
    CUBLAS_FP8,
    FLOOR,
    FP16,
    FP32,
    HUMMING,
    HUMMING_FP8,
    OURS,
    Case,
    Comparison,
    Timing,
    split_by_clock,
)
from fp4kit.bench.peers import baselines, humming_peer

SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Llama-3-8B's, as (N, K).
ROWS = (1, 16, 64, 256, 4096)
FORMATS = ("mxfp4", "nvfp4")

# A CPU gets through these in about a minute.
CPU_SHAPES = ((4096, 4096),)
CPU_ROWS = (1, 16, 64, 256)
CPU_TURNS = 5  # Other work on the machine comes and goes, so the contenders take turns.

DTYPES = {BF16: torch.bfloat16, FP16: torch.float16}
BOUNDS = {torch.bfloat16: 3e-3, torch.float16: 5e-4}
FP8_BOUND = 5e-3
ACTIVATIONS: dict[str, tuple[str | None, ...]] = {"mxfp4": (None, "fp8", "mxfp4"), "nvfp4": (None,)}

_Contenders = dict[Hashable, Callable[[], Timing]]


@dataclass(frozen=True)
class Layer:
    """One weight, in each format."""

    dense: torch.Tensor
    packed: dict[str, FP4Tensor]
    peers: dict[tuple[str, str], humming_peer.Humming]  # The keys are (format, contender).


def run(
    device: torch.device,
    shapes: Sequence[tuple[int, int]] = SHAPES,
    rows: Sequence[int] = ROWS,
    formats: Sequence[str] = FORMATS,
    dtype: str = BF16,
) -> list[Comparison]:
    """Times each (N, K) at each M. There is one comparison for each format and kind of activations."""
    operands = Operands(device)
    layers = [_make_layer(operands, n, k, formats, DTYPES[dtype]) for n, k in shapes]
    humming_peer.precompile([(peer, rows) for layer in layers for peer in layer.peers.values()])

    cases: dict[tuple[str, str | None], list[Case]] = {}
    for turn, layer in enumerate(layers):
        for format, activations, case in _compare(layer, rows, dtype, operands, turn):
            cases.setdefault((format, activations), []).append(case)
    weight_only_first = sorted(cases, key=lambda kind: kind[1] is not None)
    return [Comparison(_name(*kind), _title(*kind, dtype), cases[kind], by_m=True) for kind in weight_only_first]


def weight_only(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """For each clock, the weight-only cases of both formats together, if both were run."""
    summaries = []
    for parts in split_by_clock([comparison for comparison in comparisons if comparison.name in FORMATS]):
        if len(parts) == len(FORMATS):
            cases = [case for part in parts for case in part.cases]
            summaries.append(Comparison("weight-only", "both formats", cases, by_m=True, clock=parts[0].clock))
    return summaries


def _name(format: str, activations: str | None) -> str:
    return f"{format}+{activations}" if activations else format


def _title(format: str, activations: str | None, dtype: str) -> str:
    return f"{format.upper()} weights, {activations.upper() if activations else dtype} activations"


def _make_layer(operands: Operands, n: int, k: int, formats: Sequence[str], dtype: torch.dtype) -> Layer:
    dense = operands.normal(n, k, dtype=dtype, std=k**-0.5)
    packed = {format: fp4kit.quantize(dense, format) for format in formats}
    peers = {}
    if humming_peer.available(operands.device):
        for format, weight in packed.items():
            peers[format, HUMMING] = humming_peer.Humming(weight, dtype)
            if "fp8" in ACTIVATIONS[format]:
                peers[format, HUMMING_FP8] = humming_peer.Humming(weight, dtype, fp8=True)
    return Layer(dense, packed, peers)


def _compare(
    layer: Layer, rows: Sequence[int], dtype: str, operands: Operands, first_turn: int
) -> Iterator[tuple[str, str | None, Case]]:
    """Makes the copies of each weight once, and times each peer once a turn, however many cases show it."""
    n, k = layer.dense.shape
    dense: dict[str, baselines.Dense | baselines.DenseFP8] = {dtype: baselines.Dense(layer.dense)}
    if layer.dense.is_cpu:
        dense[FP32] = baselines.Dense(layer.dense.float())  # Most processors have no faster type.
    if baselines.DenseFP8.supports(layer.dense):
        dense[CUBLAS_FP8] = baselines.DenseFP8(layer.dense)
    prepared = {format: cold_weights(weight.prepare()) for format, weight in layer.packed.items()}

    for turn, m in enumerate(rows, first_turn):
        x = operands.normal(m, k, dtype=layer.dense.dtype)
        contenders: _Contenders = {name: partial(baseline.time, x) for name, baseline in dense.items()}
        for format, weight in layer.packed.items():
            contenders |= _contenders_with(x, weight, prepared[format], layer)
        if turn == first_turn:
            rehearse(contenders, x.device)
        found = _in_turns(contenders, range(turn, turn + (CPU_TURNS if x.is_cpu else 1)))
        for format in layer.packed:
            for activations in ACTIVATIONS[format]:
                timings = {OURS: found[format, OURS, activations], FLOOR: found[format, FLOOR]}
                timings |= {name: found[name] for name in dense}
                # Each row shows the Humming that does the most similar work.
                rival = HUMMING_FP8 if activations else HUMMING
                if (format, rival) in found:
                    timings[rival] = found[format, rival]
                yield format, activations, finish_case(_name(format, activations), {"M": m, "N": n, "K": k}, timings)
    for peer in layer.peers.values():
        peer.release()


def _contenders_with(x: torch.Tensor, weight: FP4Tensor, prepared: Sequence[FP4Tensor], layer: Layer) -> _Contenders:
    format, weight_only = weight.format, truth(x, weight)
    contenders: _Contenders = {(format, FLOOR): partial(baselines.read_floor, weight)}
    for (of, name), peer in layer.peers.items():
        if of == format:
            contenders[format, name] = partial(peer.time, x, weight_only)
    for activations in ACTIVATIONS[format]:
        expected = truth(x, weight, activations) if activations else weight_only
        contenders[format, OURS, activations] = partial(_time_linear, x, prepared, activations, expected)
    return contenders


def _in_turns(contenders: _Contenders, turns: range) -> dict[Hashable, Timing]:
    """Returns each contender's median turn, or a turn in which it failed."""
    rounds = [in_turn(contenders, turn) for turn in turns]

    def typical(timings: list[Timing]) -> Timing:
        failed = [timing for timing in timings if timing.problem]
        return failed[0] if failed else sorted(timings, key=lambda timing: timing.us or 0)[len(turns) // 2]

    return {name: typical([timings[name] for timings in rounds]) for name in contenders}


def _time_linear(
    x: torch.Tensor, weights: Sequence[FP4Tensor], activations: str | None, expected: torch.Tensor
) -> Timing:
    check = each_row_within(expected, FP8_BOUND if activations == "fp8" else BOUNDS[x.dtype])
    return measure(
        lambda: (partial(fp4kit.linear, x, weight, activations=activations) for weight in weights), x.device, check
    )
