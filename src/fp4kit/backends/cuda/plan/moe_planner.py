"""Choosing how to run a mixture of experts. A grouped GEMM is costed as a dense batch, an entry for each tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fp4kit.backends.cuda import sm80_gemm, sm90_gemm, stream_gemm
from fp4kit.backends.cuda.convert_x import converting_cost
from fp4kit.backends.cuda.operands import MMA_TOKENS, TILE_K, has_vectors
from fp4kit.backends.cuda.plan.chip import Chip
from fp4kit.backends.cuda.plan.fitted import Experts as Fitted
from fp4kit.backends.cuda.plan.planner import cost
from fp4kit.backends.cuda.routing import sorting_cost, term_dtype
from fp4kit.backends.cuda.sm80_gemm import Sm80Plan
from fp4kit.backends.cuda.sm90_gemm import Sm90Plan
from fp4kit.backends.cuda.stream_gemm import StreamPlan
from fp4kit.backends.interface import Dense, LinearProblem, MoEProblem, Projection
from fp4kit.formats.layouts import ceil_div, round_up

_TILE_MS = (MMA_TOKENS, *sorted({*sm90_gemm.TILE_MS, *sm90_gemm.FP8_TILE_MS}))
PLANNED_TOKENS = tuple(1 << power for power in range(14))
_MOST_UNSORTED_TOKENS = 8
_LARGEST_CLUSTER = 8
_LONGEST_INDEXED_STRIDE = 2**31

GroupedPlan = Sm80Plan | Sm90Plan | StreamPlan


@dataclass(frozen=True)
class MoEPlan:
    gate_up: GroupedPlan
    down: GroupedPlan
    sorts: bool = True  # Otherwise each slot runs alone, and there are only the two launches.
    indexes_x: bool = True  # The first GEMM reads the caller's x by index. Otherwise `convert_x` sorts a copy.


def _rows_of(dtype: torch.dtype, columns: int) -> Dense:
    return Dense(dtype, (0, columns, 1), aligned=True)


def grouped_problems(problem: MoEProblem, sorts: bool) -> tuple[LinearProblem, LinearProblem]:
    """The problems of the two grouped GEMMs. Each has a batch of one, and a token for each slot."""

    def gemm(projection: Projection, x: Dense, out: Dense) -> LinearProblem:
        stride = projection.input_scale_stride
        return LinearProblem(
            problem.device,
            batch=1,
            m=problem.slots,
            n=projection.n,
            k=projection.k,
            x=x,
            weight=projection.weight,
            out=out,
            bias=projection.bias,
            activations=problem.activations,
            input_scale_strides=None if stride is None else (stride, 0, 0),
        )

    inner = _rows_of(problem.x.dtype, problem.intermediate)
    terms = _rows_of(term_dtype(problem) if sorts else problem.x.dtype, problem.hidden)
    return replace(gemm(problem.gate_up, problem.x, inner), gate=problem.gate), gemm(problem.down, inner, terms)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def expected_tiles(problem: MoEProblem, tile_m: int) -> int:
    """How many tiles an even router fills, under which an expert's number of tokens is binomial."""
    tokens, share = problem.tokens, min(problem.top_k / problem.experts, 1 - 1e-9)
    mean = tokens * share
    spread = 6 * math.sqrt(mean) + 6
    counts = range(max(int(mean - spread), 1), min(int(mean + spread), tokens + 1))
    chances = (
        math.exp(_log_choose(tokens, count) + count * math.log(share) + (tokens - count) * math.log1p(-share))
        for count in counts
    )
    tiles = sum(chance * ceil_div(count, tile_m) for count, chance in zip(counts, chances, strict=True))
    return max(round(problem.experts * tiles + 1e-3), 1)  # A tie goes up, since one more tile can cost a wave.


def _as_batch(gemm: LinearProblem, tiles: int, tokens: int) -> LinearProblem:
    assert isinstance(gemm.x, Dense)
    _, row, column = gemm.x.strides
    return replace(gemm, batch=tiles, m=tokens, x=replace(gemm.x, strides=(tokens * row, row, column)))


def _grouped_plans(problem: LinearProblem, tile_m: int, chip: Chip, alternates: bool = False) -> Iterator[GroupedPlan]:
    """A grouped GEMM's plans. `alternates` says that it takes its rows in turn from a gate half and an up half."""
    one_tile = replace(problem, batch=1, m=tile_m)
    plans: list[GroupedPlan] = [*sm80_gemm.candidates(one_tile, chip), *sm90_gemm.candidates(one_tile, chip)]
    plans += stream_gemm.grouped_candidates(one_tile, chip)
    for plan in plans:
        grouped = plan.for_experts(problem, alternates) if plan.tile_m == tile_m else None
        if grouped:
            yield grouped


def _grouped_cost(problem: LinearProblem, plan: GroupedPlan, chip: Chip) -> float:
    """The time of a GEMM whose batch is the experts' tiles of tokens."""
    dense = cost(problem, plan, chip)
    if isinstance(plan, Sm90Plan):
        return dense * (1 + Fitted.second_cta * (plan.ctas_per_sm > 1 and plan.tile_m <= Fitted.memory_bound_tokens))
    if isinstance(plan, StreamPlan):
        ctas_on_sm = plan.ctas(problem) / chip.sms
        # Only the second GEMM finds its experts and fills its stages while the kernel before it ends.
        starting = Fitted.stream_start if problem.gate else Fitted.stream_slice * plan.cta_split_k
        starting += ctas_on_sm * (plan.split_k - 1) * Fitted.stream_cluster_cta
        if ctas_on_sm <= plan.ctas_per_sm:
            return dense * Fitted.streaming + starting
        k_tiles = ceil_div(ceil_div(problem.k, TILE_K), plan.split_k)
        in_flight = plan.ctas_per_sm * plan.stages * plan.stage_weight_bytes
        last_cta = plan.passes * k_tiles * plan.stage_weight_bytes / Fitted.last_cta_bytes_per_us
        return dense * (Fitted.streaming + Fitted.turnover_bytes / in_flight) + starting + last_cta
    # A CTA that starts after the first wave loads no weight until it has looked up its expert.
    ctas_on_sm = problem.batch * ceil_div(problem.n, plan.tile_n) * plan.split_k / chip.sms
    starting = max(ctas_on_sm - plan.ctas_per_sm, 0) * (Fitted.look_up / plan.ctas_per_sm + Fitted.late_cta)
    return dense + starting + ctas_on_sm * (plan.split_k - 1) * Fitted.cluster_cta


def _scattered_x_cost(problem: LinearProblem, plan: GroupedPlan, indexes_x: bool, chip: Chip) -> float:
    """What `_grouped_cost` leaves out when an expert's tokens are not consecutive rows of x."""
    if not isinstance(plan, Sm90Plan) or plan.convert_x(problem):
        return 0.0
    if indexes_x:
        exposed = max(problem.m - Fitted.hidden_tokens, 0)
        copies = problem.batch * exposed * ceil_div(problem.n, plan.tile_n) * ceil_div(problem.k, TILE_K)
        return copies * Fitted.index_token_k_tile / chip.sms
    return converting_cost(problem, problem.batch * problem.m * problem.k)  # Most of x is read again from L2.


def _ways_to_read_x(gemm: LinearProblem, plan: GroupedPlan) -> tuple[bool, ...]:
    """The values of `MoEPlan.indexes_x` that this plan of the first GEMM allows."""
    if not isinstance(plan, Sm90Plan):
        return (plan.convert_x(gemm) is None,)
    assert isinstance(gemm.x, Dense)
    readable = sm90_gemm.tma_can_read_x(gemm) and gemm.x.strides[1] < _LONGEST_INDEXED_STRIDE
    return (True, False) if readable and plan.multicast == 1 else (False,)


Costed = list[tuple[float, GroupedPlan, bool]]
"""A grouped GEMM's plans, cheapest first, each with its cost and whether it reads x by index."""


@dataclass(frozen=True)
class Family:
    """Plans that agree on how the tokens are tiled, so that any first GEMM goes with any second."""

    sorts: bool
    fixed_cost: float
    gate_up: Costed
    down: Costed

    @property
    def cost(self) -> float:
        return self.fixed_cost + self.gate_up[0][0] + self.down[0][0]

    def plan(self, gate_up: int = 0, down: int = 0) -> MoEPlan:
        _, first, indexes_x = self.gate_up[gate_up]
        return MoEPlan(first, self.down[down][1], self.sorts, indexes_x)


def _cheapest_first(costed: Costed) -> Costed:
    return sorted(costed, key=lambda entry: entry[0])


@functools.lru_cache(1024)
def _costed_problems(problem: MoEProblem, sorts: bool, tile_m: int) -> tuple[LinearProblem, LinearProblem]:
    """The dense batches that stand for the two grouped GEMMs."""
    first, second = grouped_problems(problem, sorts)
    if sorts:
        tiles = expected_tiles(problem, tile_m)
        tokens = min(ceil_div(problem.slots, tiles), tile_m)
        return _as_batch(first, tiles, tokens), _as_batch(second, tiles, tokens)
    # One token's slots cost what a longer K would, split among them.
    k = problem.top_k * round_up(second.k, TILE_K)
    joined = replace(second, k=k, x=_rows_of(problem.x.dtype, k))
    return _as_batch(first, problem.slots, 1), _as_batch(joined, problem.tokens, 1)


def moe_cost(problem: MoEProblem, plan: MoEPlan, chip: Chip) -> float:
    """One plan's cost: the sum of the parts by which its family ranks it."""
    first, second = _costed_problems(problem, plan.sorts, plan.down.tile_m)
    gemms = _grouped_cost(first, plan.gate_up, chip) + _grouped_cost(second, plan.down, chip)
    if not plan.sorts:
        return gemms
    return gemms + sorting_cost(problem) + _scattered_x_cost(first, plan.gate_up, plan.indexes_x, chip)


def _sorted_family(problem: MoEProblem, tile_m: int, chip: Chip) -> Family:
    grouped = grouped_problems(problem, sorts=True)
    first, second = _costed_problems(problem, True, tile_m)
    gate_up: Costed = [
        (_grouped_cost(first, plan, chip) + _scattered_x_cost(first, plan, indexes_x, chip), plan, indexes_x)
        for plan in _grouped_plans(first, tile_m, chip, alternates=problem.gate._has_halves)
        for indexes_x in _ways_to_read_x(grouped[0], plan)
    ]
    down: Costed = [(_grouped_cost(second, plan, chip), plan, False) for plan in _grouped_plans(second, tile_m, chip)]
    return Family(True, sorting_cost(problem), _cheapest_first(gate_up), _cheapest_first(down))


def _unsorted_family(problem: MoEProblem, chip: Chip) -> Family:
    _, second = grouped_problems(problem, sorts=False)
    first, joined = _costed_problems(problem, False, _TILE_MS[0])
    gate_up: Costed = [
        (_grouped_cost(first, plan, chip), plan, True)
        for plan in _grouped_plans(first, _TILE_MS[0], chip, alternates=problem.gate._has_halves)
    ]
    down: Costed = [
        (_grouped_cost(joined, plan, chip), plan, False)
        for alone in _grouped_plans(second, _TILE_MS[0], chip)
        if alone.split_k == 1 and isinstance(alone, Sm80Plan) and alone.mmas_n <= 2 * alone.warps
        for plan in [replace(alone, split_k=problem.top_k)]
    ]
    down += [
        (_grouped_cost(joined, plan, chip), plan, False)
        for plan in stream_gemm.slot_sum_candidates(second, problem.top_k, chip)
    ]
    return Family(False, 0.0, _cheapest_first(gate_up), _cheapest_first(down))


def families(problem: MoEProblem, chip: Chip) -> Iterator[Family]:
    found = []
    fits_cluster = problem.top_k <= (_LARGEST_CLUSTER if chip.has_clusters else 1)
    if problem.tokens <= _MOST_UNSORTED_TOKENS and fits_cluster and problem.activations in (None, "mxfp4"):
        found.append(_unsorted_family(problem, chip))
    mean = problem.slots / problem.experts
    narrowest = min(mean, _TILE_MS[-1]) / 4 if chip.has_wgmma else 0
    for tile_m in _TILE_MS:
        if narrowest <= tile_m <= 3 * mean + 16:
            found.append(_sorted_family(problem, tile_m, chip))
    return (family for family in found if family.gate_up and family.down)


def choose_moe_plan(problem: MoEProblem, chip: Chip) -> MoEPlan:
    """A plan serves every number of tokens up to the next power of two, which bounds the kernels that a layer needs."""
    tokens = next((each for each in PLANNED_TOKENS if each >= problem.tokens), PLANNED_TOKENS[-1])
    # The strides of a transposed x change with the tokens, and no plan depends on them.
    x = problem.x if has_vectors(problem.x) else Dense(problem.x.dtype, (0, 0, 0), aligned=False)
    # Nor does any depend on the router's dtypes, so one search serves them all.
    routed = replace(problem, tokens=tokens, x=x, expert_id_dtype=torch.int64, expert_weight_dtype=torch.float32)
    return _cheapest(routed, chip)


@functools.lru_cache(1024)
def _cheapest(problem: MoEProblem, chip: Chip) -> MoEPlan:
    return min(families(problem, chip), key=lambda family: family.cost).plan()
