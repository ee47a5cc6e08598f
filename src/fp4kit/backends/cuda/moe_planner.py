"""Choosing how to run a mixture of experts. Each product is costed as a batch of dense ones, one for each tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fp4kit.backends.cuda.candidates import TILE_TOKENS, expert_plans
from fp4kit.backends.cuda.chip import Chip
from fp4kit.backends.cuda.costs import experts_cost, gathering_cost, sorting_cost
from fp4kit.backends.cuda.device_types import has_vectors
from fp4kit.backends.cuda.launch import STEP_SIZE
from fp4kit.backends.cuda.plans import GemmPlan, SkinnyPlan
from fp4kit.backends.cuda.products import copy_engine_can_read
from fp4kit.backends.interface import Dense, LinearProblem, MoEProblem, Projection
from fp4kit.formats.layouts import ceil_div, round_up

_MOST_PLANNED_TOKENS = 8192
_MOST_UNSORTED_TOKENS = 8
_LARGEST_CLUSTER = 8
_LONGEST_GATHERED_STRIDE = 2**31

ProductPlan = SkinnyPlan | GemmPlan


@dataclass(frozen=True)
class MoEPlan:
    gate_up: ProductPlan
    down: ProductPlan
    sorts: bool = True  # Otherwise each slot runs alone, and there are only the two launches.
    gathers: bool = True  # The first product reads the caller's x. Otherwise it is staged in sorted order.


def term_dtype(problem: MoEProblem) -> torch.dtype:
    """Of the second product's results, until they are added up."""
    return torch.bfloat16 if problem.x.dtype == torch.bfloat16 else torch.float32


def products(problem: MoEProblem, sorts: bool) -> tuple[LinearProblem, LinearProblem]:
    """As a `Grouping` wants them."""

    def rows_of(dtype: torch.dtype, columns: int) -> Dense:
        return Dense(dtype, (0, columns, 1), aligned=True)

    def product(projection: Projection, x: Dense, out: Dense) -> LinearProblem:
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

    inner = rows_of(problem.x.dtype, problem.intermediate)
    terms = rows_of(term_dtype(problem) if sorts else problem.x.dtype, problem.hidden)
    return product(problem.gate_up, problem.x, inner), product(problem.down, inner, terms)


def expected_tiles(problem: MoEProblem, tile_tokens: int) -> int:
    """With an even router, under which an expert's number of tokens is about Poisson."""
    mean = problem.slots / problem.experts
    spread = 6 * math.sqrt(mean) + 6
    counts = range(max(int(mean - spread), 1), int(mean + spread))
    chances = (math.exp(count * math.log(mean) - mean - math.lgamma(count + 1)) for count in counts)
    tiles = sum(chance * ceil_div(count, tile_tokens) for count, chance in zip(counts, chances, strict=True))
    return max(round(problem.experts * tiles), 1)


def _as_batch(product: LinearProblem, tiles: int, tokens: int) -> LinearProblem:
    assert isinstance(product.x, Dense)
    _, row, column = product.x.strides
    return replace(product, batch=tiles, m=tokens, x=replace(product.x, strides=(tokens * row, row, column)))


def _ways_to_gather(product: LinearProblem, plan: ProductPlan) -> tuple[bool, ...]:
    """Values of `MoEPlan.gathers`."""
    if isinstance(plan, SkinnyPlan):
        return (not plan.staged,)
    assert isinstance(product.x, Dense)
    readable = copy_engine_can_read(product) and product.x.strides[1] < _LONGEST_GATHERED_STRIDE
    return (True, False) if readable and plan.sharing == 1 else (False,)


Costed = list[tuple[float, ProductPlan, bool]]
"""A product's plans, cheapest first, each with whether it gathers."""


@dataclass(frozen=True)
class Family:
    """Plans that agree on how the tokens are tiled, so that any first product goes with any second."""

    sorts: bool
    fixed_cost: float
    gate_up: Costed
    down: Costed

    @property
    def cost(self) -> float:
        return self.fixed_cost + self.gate_up[0][0] + self.down[0][0]

    def plan(self, gate_up: int = 0, down: int = 0) -> MoEPlan:
        _, first, gathers = self.gate_up[gate_up]
        return MoEPlan(first, self.down[down][1], self.sorts, gathers)


def _cheapest_first(costed: Costed) -> Costed:
    return sorted(costed, key=lambda entry: entry[0])


def _sorted_family(problem: MoEProblem, tile_tokens: int, chip: Chip) -> Family:
    tiles = expected_tiles(problem, tile_tokens)
    tokens = min(ceil_div(problem.slots, tiles), tile_tokens)
    grouped = products(problem, sorts=True)
    first, second = (_as_batch(product, tiles, tokens) for product in grouped)
    gate_up: Costed = [
        (experts_cost(first, plan, chip) + gathering_cost(first, plan, gathers, chip), plan, gathers)
        for plan in expert_plans(first, tile_tokens, chip, alternates=not problem.gate.interleaved)
        for gathers in _ways_to_gather(grouped[0], plan)
    ]
    down: Costed = [(experts_cost(second, plan, chip), plan, False) for plan in expert_plans(second, tile_tokens, chip)]
    return Family(True, sorting_cost(problem), _cheapest_first(gate_up), _cheapest_first(down))


def _unsorted_family(problem: MoEProblem, chip: Chip) -> Family:
    first, second = products(problem, sorts=False)
    first = _as_batch(first, problem.slots, 1)
    # One token's slots cost what a longer K would, split among them.
    joined = replace(_as_batch(second, problem.tokens, 1), k=problem.top_k * round_up(second.k, STEP_SIZE))
    gate_up: Costed = [
        (experts_cost(first, plan, chip), plan, True)
        for plan in expert_plans(first, TILE_TOKENS[0], chip, alternates=not problem.gate.interleaved)
    ]
    down: Costed = [
        (experts_cost(joined, plan, chip), plan, False)
        for alone in expert_plans(second, TILE_TOKENS[0], chip)
        if alone.split == 1 and isinstance(alone, SkinnyPlan) and alone.tiles <= 2 * alone.warps
        for plan in [replace(alone, split=problem.top_k)]
    ]
    return Family(False, 0.0, _cheapest_first(gate_up), _cheapest_first(down))


def families(problem: MoEProblem, chip: Chip) -> Iterator[Family]:
    found = []
    fits_cluster = problem.top_k <= (_LARGEST_CLUSTER if chip.has_clusters else 1)
    if problem.tokens <= _MOST_UNSORTED_TOKENS and fits_cluster and problem.activations in (None, "mxfp4"):
        found.append(_unsorted_family(problem, chip))
    mean = problem.slots / problem.experts
    narrowest = min(mean, TILE_TOKENS[-1]) / 4 if chip.has_wgmma else 0
    for tile_tokens in TILE_TOKENS:
        if narrowest <= tile_tokens <= 3 * mean + 16:
            found.append(_sorted_family(problem, tile_tokens, chip))
    return (family for family in found if family.gate_up and family.down)


def choose_moe_plan(problem: MoEProblem, chip: Chip) -> MoEPlan:
    """A plan serves every number of tokens up to the next power of two, which bounds the kernels that a layer needs."""
    tokens = min(1 << (problem.tokens - 1).bit_length(), _MOST_PLANNED_TOKENS)
    # The strides of a transposed x change with the tokens, and no plan depends on them.
    x = problem.x if has_vectors(problem.x) else Dense(problem.x.dtype, (0, 0, 0), aligned=False)
    return _cheapest(replace(problem, tokens=tokens, x=x), chip)


@functools.lru_cache(1024)
def _cheapest(problem: MoEProblem, chip: Chip) -> MoEPlan:
    return min(families(problem, chip), key=lambda family: family.cost).plan()
