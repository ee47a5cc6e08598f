"""The two headline workloads: MXFP4 quantize + GEMM, and batched NVFP4 GEMV."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import fp4kit
from fp4kit import FP4Tensor, tasks
from fp4kit.bench.harness.measure import Check, each_element_within, finish_case, in_turn, measure, truth
from fp4kit.bench.harness.operands import Operands, cold_weights
from fp4kit.bench.harness.results import BF16, FLOOR, HUMMING, OURS, Case, Comparison, Timing
from fp4kit.bench.harness.timing import cold_copies
from fp4kit.bench.peers import baselines, humming_peer
from fp4kit.tasks import gemv, mm
from fp4kit.tasks.record import Shape

MM_SHAPES, GEMV_SHAPES = mm.TASK.timed_shapes, gemv.TASK.timed_shapes
MM = "mxfp4_mm"
GEMV = "nvfp4_gemv"
TITLES = {MM: "MXFP4 quantize + GEMM", GEMV: "batched NVFP4 GEMV"}

GEMV_SCALE_VALUES = 3  # The task draws scales from 0, 1 and 2.


@dataclass(frozen=True)
class Workload:
    """One shape of a task. The peers cannot take FP4 activations, and get the plain GEMM `x @ weight.T`."""

    name: str
    shape: dict[str, int]
    make_calls: Callable[[], Iterator[Callable[[], torch.Tensor]]]
    check: Check
    x: torch.Tensor
    weight: FP4Tensor


def run(
    device: torch.device, mm_shapes: Sequence[Shape] = MM_SHAPES, gemv_shapes: Sequence[Shape] = GEMV_SHAPES
) -> list[Comparison]:
    """Times mxfp4_mm at each (M, N, K), and nvfp4_gemv at each (M, K, L)."""
    operands = Operands(device)
    workloads = [mm_workload(operands, *shape) for shape in mm_shapes]
    workloads += [gemv_workload(operands, *shape) for shape in gemv_shapes]
    has_humming = humming_peer.available(device)
    peers = [humming_peer.Humming(each.weight, each.x.dtype) if has_humming else None for each in workloads]
    humming_peer.precompile([(peer, [len(each.x)]) for each, peer in zip(workloads, peers, strict=True) if peer])

    cases: dict[str, list[Case]] = {}
    for turn, (workload, peer) in enumerate(zip(workloads, peers, strict=True)):
        cases.setdefault(workload.name, []).append(_compare(workload, peer, operands, turn))
    return [Comparison(name, TITLES[name], found) for name, found in cases.items()]


def mm_workload(operands: Operands, m: int, n: int, k: int) -> Workload:
    x = operands.normal(m, k)
    dense = operands.normal(n, k)
    weight = fp4kit.quantize(dense, "mxfp4")

    def task_calls() -> Iterator[Callable[[], torch.Tensor]]:
        plain, _ = weight.to_packed()
        shuffled, scales = weight.to_packed(code_layout="aiter", scale_layout="aiter")
        for _ in range(cold_copies(weight.nbytes, x.device)):
            data = (x, dense, _as_fp4(plain), _as_fp4(shuffled), scales.clone().view(torch.float8_e8m0fnu))
            yield partial(tasks.mxfp4_mm, data)

    def linear_calls() -> Iterator[Callable[[], torch.Tensor]]:
        for copy in cold_weights(weight):
            yield partial(fp4kit.linear, x, copy, activations="mxfp4")

    fits_task = n % mm.SHUFFLED_MULTIPLE == 0 and k % mm.SHUFFLED_MULTIPLE == 0
    check = each_element_within(truth(x, weight, "mxfp4"), mm.TASK.tolerance)
    return Workload(MM, {"M": m, "N": n, "K": k}, task_calls if fits_task else linear_calls, check, x, weight)


def gemv_workload(operands: Operands, m: int, k: int, batch: int) -> Workload:
    def random_packed(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        scale_bytes = torch.arange(GEMV_SCALE_VALUES).to(torch.float8_e4m3fn).view(torch.uint8).to(operands.device)
        picks = operands.bytes(batch, rows, k // 16, high=GEMV_SCALE_VALUES)
        return operands.bytes(batch, rows, k // 2), scale_bytes[picks.int()]

    codes, scales = random_packed(m)
    vector_codes, vector_scales = random_packed(gemv.VECTOR_ROWS)
    vectors = FP4Tensor.from_packed(vector_codes[:, :1], vector_scales[:, :1], "nvfp4")
    folded = FP4Tensor.from_packed(codes.flatten(0, 1), scales.flatten(0, 1), "nvfp4")

    def calls() -> Iterator[Callable[[], torch.Tensor]]:
        b = _as_fp4(vector_codes).permute(1, 2, 0)
        sfb = vector_scales.view(torch.float8_e4m3fn).permute(1, 2, 0)
        unread = sfb[:0]  # This stands in for the permuted scales, which the task forbids reading.
        for _ in range(cold_copies(folded.nbytes, operands.device)):
            a = _as_fp4(codes).permute(1, 2, 0)
            sfa = scales.clone().view(torch.float8_e4m3fn).permute(1, 2, 0)
            c = torch.full((batch, m, 1), torch.nan, dtype=torch.float16, device=operands.device).permute(1, 2, 0)
            yield partial(tasks.nvfp4_gemv, (a, b, sfa, sfb, unread, unread, c))

    expected = truth(vectors, FP4Tensor.from_packed(codes, scales, "nvfp4")).permute(2, 1, 0)
    check = each_element_within(expected, gemv.TASK.tolerance)
    return Workload(GEMV, {"M": m, "K": k, "L": batch}, calls, check, operands.normal(1, k), folded)


def _as_fp4(codes: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the dtype that the tasks use."""
    return codes.clone().view(torch.float4_e2m1fn_x2)


def _compare(workload: Workload, peer: humming_peer.Humming | None, operands: Operands, turn: int) -> Case:
    x, weight = workload.x, workload.weight
    contenders: dict[str, Callable[[], Timing]] = {
        OURS: partial(measure, workload.make_calls, x.device, workload.check),
        FLOOR: partial(baselines.read_floor, weight),
        BF16: partial(baselines.Dense(operands.normal(*weight.shape)).time, x),
    }
    if peer:
        contenders[HUMMING] = partial(peer.time, x, truth(x, weight))
    timings = in_turn(contenders, turn)
    if peer:
        peer.release()
    return finish_case(workload.name, workload.shape, timings)
