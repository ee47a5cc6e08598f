"""The problems whose plans `time_plans.py` times and `fit_costs.py` fits, and the file that holds their times."""

import functools
import json
from dataclasses import dataclass, fields
from pathlib import Path

from fp4kit.backends.cuda.moe import MoELaunches
from fp4kit.backends.cuda.operands import Arithmetic
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.moe_planner import choose_moe_plan, families, moe_cost
from fp4kit.backends.cuda.plan.planner import candidates, choose_plan, cost, plan_launches
from fp4kit.bench.harness.moe_workloads import Layer
from fp4kit.bench.suites import headline, layers, moe
from support.cases import Case
from support.moe_plans import large_problem

TIMES = Path(__file__).with_name("plan_times.jsonl")

OTHER_SHAPES = ((2880, 2880), (5120, 2880), (1536, 5120), (3584, 2048), (8192, 8192), (3584, 18944))
OTHER_LAYERS = (Layer("qwen3-30b", 128, 8, 2048, 768),)
# No fit may see these, so that the loss on them is what a new model can expect.
UNSEEN_SHAPES = ((3072, 8192), (9216, 3072), (5120, 13824), (21504, 5376))
UNSEEN_LAYERS = (Layer("olmoe", 64, 8, 2048, 1024), Layer("qwen1.5-moe", 60, 4, 2048, 1408))

PREPARED = (("mxfp4", "tiled_tight"), ("nvfp4", "tiled"))
TOKENS = (1, 8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 448, 576, 768, 1280)
FP8_TOKENS = (16, 64, 160, 224, 256, 448, 576, 768, 1024)
FEW_TOKENS = (1, 4, 16, 64, 256, 1024)


def _gemm_name(plan):
    values = (getattr(plan, field.name) for field in fields(plan))
    settings = (str(value if isinstance(value, Arithmetic) else int(value)) for value in values)
    return f"{type(plan).__name__.removesuffix('Plan')}:{','.join(settings)}"


def _gemm_kind(plan):
    return type(plan), *(getattr(plan, name, None) for name in ("arithmetic", "tile_n", "tile_m"))


@dataclass(frozen=True)
class Dense:
    """A call of `linear`."""

    case: Case
    is_unseen: bool = False

    plan_name = staticmethod(_gemm_name)
    kind = staticmethod(_gemm_kind)

    def __str__(self):
        return str(self.case)

    @property
    def shape(self):
        return f"N={self.case.n} K={self.case.k}"

    @functools.cached_property
    def problem(self):
        return self.case.problem()

    def chosen(self):
        return choose_plan(self.problem, H100)

    def plans(self):
        return list(candidates(self.problem, H100))

    def cost(self, plan):
        return cost(self.problem, plan, H100)

    def launches(self, plan):
        return plan_launches(self.problem, plan, H100)


@dataclass(frozen=True)
class Mixture:
    """A call of `moe`. A plan's time is that of all its launches."""

    layer: Layer
    format: str
    tokens: int
    is_unseen: bool = False

    def __str__(self):
        return f"{self.layer.name}-{self.format}-{self.tokens}"

    @property
    def shape(self):
        return self.layer.name

    @functools.cached_property
    def problem(self):
        layer = self.layer
        sizes = layer.experts, layer.top_k, layer.hidden, layer.intermediate
        return large_problem(self.tokens, *sizes, self.format, layer.gate)

    def chosen(self):
        return choose_moe_plan(self.problem, H100)

    def plans(self):
        """Every plan of each GEMM, once. Those of one rank go together, so that a time tells of two."""
        return [
            family.plan(min(rank, len(family.gate_up) - 1), min(rank, len(family.down) - 1))
            for family in families(self.problem, H100)
            for rank in range(max(len(family.gate_up), len(family.down)))
        ]

    def cost(self, plan):
        return moe_cost(self.problem, plan, H100)

    def launches(self, plan):
        return MoELaunches(self.problem, plan).in_order(H100)

    @staticmethod
    def plan_name(plan):
        return f"{plan.sorts:d}{plan.indexes_x:d} {_gemm_name(plan.gate_up)} {_gemm_name(plan.down)}"

    @staticmethod
    def kind(plan):
        return plan.sorts, plan.indexes_x, _gemm_kind(plan.gate_up), _gemm_kind(plan.down)


def _dense(shapes, tokens, is_unseen=False):
    return (Dense(Case(m, *shape, *PREPARED[i % 2]), is_unseen) for i, shape in enumerate(shapes) for m in tokens)


def _mixtures(each_layer, is_unseen=False):
    return (
        Mixture(layer, PREPARED[i % 2][0], tokens, is_unseen)
        for i, layer in enumerate(each_layer)
        for tokens in FEW_TOKENS
    )


PROBLEMS = (
    *(Dense(Case(m, n, k, "mxfp4", "aiter", "mxfp4")) for m, n, k in headline.MM_SHAPES),
    *_dense((*layers.SHAPES, *OTHER_SHAPES), TOKENS),
    *(Dense(Case(m, n, k, "mxfp4", "aiter", "mxfp4")) for n, k in OTHER_SHAPES[:4] for m in (16, 48, 128)),
    *(Dense(Case(m, n, k, *PREPARED[0], "fp8")) for n, k in (*layers.SHAPES, *OTHER_SHAPES[::4]) for m in FP8_TOKENS),
    *_mixtures((moe.LAYERS["gpt-oss-20b"], moe.LAYERS["deepseek"], *OTHER_LAYERS)),
    *_dense(UNSEEN_SHAPES, FEW_TOKENS, is_unseen=True),
    *_mixtures(UNSEEN_LAYERS, is_unseen=True),
)


def read_times(path):
    """Microseconds by the names of the problem and the plan. A later line replaces a problem's earlier ones."""
    return dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}


def append_times(path, problem, times):
    by_name = {problem.plan_name(plan): float(f"{us:.4g}") for plan, us in times.items()}
    with path.open("a") as file:
        print(json.dumps([str(problem), by_name], separators=(",", ":")), file=file)
