"""The launches that carry out a mixture of experts, and their scratch memory. Nothing here needs a GPU."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.chip import Chip
from fp4kit.backends.cuda.compiler import Source
from fp4kit.backends.cuda.device_types import FLOAT_TYPES, float_type_code
from fp4kit.backends.cuda.grouping import Grouping, Schedule
from fp4kit.backends.cuda.launch import POINTER, WARP_SIZE, Fields, Launch
from fp4kit.backends.cuda.moe_planner import MoEPlan, ProductPlan, products, term_dtype
from fp4kit.backends.cuda.plans import GemmPlan
from fp4kit.backends.cuda.products import product_launches, staging_for
from fp4kit.backends.interface import LinearProblem, MoEProblem
from fp4kit.formats.layouts import ceil_div, round_up

_INT_BYTES = 4
_SOURCE_BYTES = 8
_TILE_BYTES = 16
_SCRATCH_ALIGNMENT = 256
_COUNT_BYTES = 80 << 10  # Of shared memory, which every supported chip has.
MOST_EXPERTS = _COUNT_BYTES // _INT_BYTES
_ROUTING_WARPS = (1, 8, 32)
_COMBINED_COLUMNS = 8
_COMBINING_THREADS = 128


class Product(NamedTuple):
    problem: LinearProblem
    plan: ProductPlan
    grouping: Grouping


class Scratch(NamedTuple):
    """Where each part starts, in bytes."""

    positions: int
    sources: int
    tiles: int
    inner: int
    terms: int
    staged: int  # For each product in turn.
    end: int


@dataclass(frozen=True)
class MoELaunches:
    problem: MoEProblem
    plan: MoEPlan

    @property
    def most_tiles(self) -> int:
        """Each expert may leave one tile with a single token."""
        slots, tile_tokens = self.problem.slots, self.plan.down.tokens
        return (slots + min(self.problem.experts, slots) * (tile_tokens - 1)) // tile_tokens

    @property
    def _routing(self) -> Fields:
        """Takes the pointers of the ids, the weights, and the first three parts of the scratch."""
        problem = self.problem
        wide_ids, weight_type = problem.expert_id_dtype == torch.int64, float_type_code(problem.expert_weight_dtype)
        return (*[POINTER] * 5, int(wide_ids), weight_type, problem.top_k, problem.experts)

    @property
    def products(self) -> tuple[Product, Product]:
        problem, plan = self.problem, self.plan
        if plan.sorts:
            first = Schedule.GATHERING if plan.gathers else Schedule.SORTED, self.most_tiles
            second = Schedule.SORTED, self.most_tiles
        else:
            # The second product reads the ids before its wait, and a staging launch would admit it too early.
            assert not any(isinstance(each, GemmPlan) or each.staged for each in (plan.gate_up, plan.down))
            first, second = (Schedule.SLOT, problem.slots), (Schedule.SLOT_SUM, problem.tokens)
        gate_up, down = products(problem, plan.sorts)
        return (
            Product(gate_up, plan.gate_up, Grouping(*first, self._routing, problem.gate)),
            Product(down, plan.down, Grouping(*second, self._routing)),
        )

    @property
    def scratch(self) -> Scratch:
        problem, slots = self.problem, self.problem.slots
        stagings = [staging_for(*product) for product in self.products]
        sizes = (
            slots * _INT_BYTES,
            slots * _SOURCE_BYTES,
            self.most_tiles * _TILE_BYTES,
            slots * problem.intermediate * problem.x.dtype.itemsize,
            slots * problem.hidden * term_dtype(problem).itemsize if self.plan.sorts else 0,
            max(staging.scratch_bytes if staging else 0 for staging in stagings),
        )
        return Scratch(0, *itertools.accumulate(round_up(size, _SCRATCH_ALIGNMENT) for size in sizes))

    def route(self) -> Launch:
        problem = self.problem
        fitting = [warps for warps in _ROUTING_WARPS if warps * problem.experts * _INT_BYTES <= _COUNT_BYTES]
        threads_wanted = max(problem.slots, problem.experts)
        warps = next((warps for warps in fitting if warps * WARP_SIZE >= threads_wanted), fitting[-1])
        fields = (*self._routing, problem.slots, self.plan.down.tokens, self.most_tiles)
        shared_bytes = warps * problem.experts * _INT_BYTES
        return Launch(Source.of("route", warps=warps), fields, 1, warps * WARP_SIZE, shared_bytes, shares_sms=True)

    def combine(self) -> Launch:
        """Takes the routing's pointers, the terms' and the result's."""
        problem = self.problem
        source = Source.of(
            "combine",
            term_type=FLOAT_TYPES[term_dtype(problem)],
            result_type=FLOAT_TYPES[problem.x.dtype],
            top_k=problem.top_k,
            hidden=problem.hidden,
            threads=_COMBINING_THREADS,
        )
        blocks = ceil_div(problem.tokens * problem.hidden, _COMBINED_COLUMNS * _COMBINING_THREADS)
        return Launch(source, (*self._routing, POINTER, POINTER, problem.tokens), blocks, _COMBINING_THREADS)

    def in_order(self, chip: Chip) -> list[Launch]:
        multiplies = [
            launch
            for each in self.products
            for launch in product_launches(each.problem, each.plan, chip, each.grouping)
        ]
        return [self.route(), *multiplies, self.combine()] if self.plan.sorts else multiplies
