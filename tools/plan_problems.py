"""The problems whose plans `time_plans.py` times and `fit_costs.py` fits, and the file that holds their times."""

import functools
import itertools
import json
from dataclasses import dataclass, fields
from pathlib import Path

from fp4kit.backends.cuda.moe import MoELaunches
from fp4kit.backends.cuda.operands import MMA_TOKENS, Arithmetic
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.moe_planner import families, moe_cost
from fp4kit.backends.cuda.plan.planner import candidates, choose_plan, cost, plan_launches
from fp4kit.bench.harness.moe_workloads import Layer
from fp4kit.bench.suites import headline, layers, moe
from support.cases import Case
from support.moe_plans import large_problem

TIMES = Path(__file__).with_name("plan_times.jsonl")

OTHER_SHAPES = ((2880, 2880), (5120, 2880), (1536, 5120), (3584, 2048), (8192, 8192), (3584, 18944))
LAYERS = (moe.LAYERS["gpt-oss-20b"], Layer("qwen3-30b", 128, 8, 2048, 768), moe.LAYERS["deepseek"])
SMALL_SHAPES = ((1024, 1024), (4096, 1024), (8192, 768), (1024, 8192), (6144, 4096))  # These suit quantize_gemm.
# No fit may see these, so that the loss on them is what a new model can expect.
UNSEEN_SHAPES = ((3072, 8192), (9216, 3072), (5120, 13824), (21504, 5376))
UNSEEN_SMALL_SHAPES = ((2048, 2048), (3072, 3072))
UNSEEN_LAYERS = (Layer("olmoe", 64, 8, 2048, 1024), Layer("qwen1.5-moe", 60, 4, 2048, 1408))

PREPARED = (("mxfp4", "tiled_tight"), ("nvfp4", "tiled"))
TOKENS = (1, 8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 448, 576, 768, 1280)
FP8_TOKENS = (16, 64, 160, 224, 256, 448, 576, 768, 1024)
FEW_TOKENS = (1, 4, 16, 64, 256, 1024)
MOE_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)

HOPELESS = 1.35  # No plan is timed that costs this many times as much as the cheapest.
# These count the cheapest plans and the kinds that are timed. `stream_mma` has hundreds of plans, all close in cost.
FEW_PLANS, SOME_PLANS, MANY_PLANS = (1, 2), (4, 6), (8, 24)


def _gemm_name(plan):
    values = (getattr(plan, field.name) for field in fields(plan))
    settings = (str(value if isinstance(value, Arithmetic) else int(value)) for value in values)
    return f"{type(plan).__name__.removesuffix('Plan')}:{','.join(settings)}"


def _gemm_kernel(plan):
    return type(plan), getattr(plan, "uses_wgmma", None)


def _gemm_kind(plan):
    settings = (getattr(plan, name, None) for name in ("arithmetic", "tile_n", "tile_m", "ctas_per_sm"))
    return _gemm_kernel(plan), getattr(plan, "split_k", 1) > 1, *settings


def _varied(costed, cheapest, kinds):
    """The cheapest few entries, and the cheapest of each kernel and of some kinds. Each is (cost, plan, ...)."""
    ranked = sorted(costed, key=lambda entry: entry[0])
    by_kernel, by_kind = {}, {}
    for entry in ranked:
        if entry[0] < HOPELESS * ranked[0][0]:
            by_kernel.setdefault(_gemm_kernel(entry[1]), entry)
            by_kind.setdefault(_gemm_kind(entry[1]), entry)
    return list(dict.fromkeys((*ranked[:cheapest], *by_kernel.values(), *itertools.islice(by_kind.values(), kinds))))


@dataclass(frozen=True)
class Dense:
    """A call of `linear`."""

    case: Case
    is_unseen: bool = False

    plan_name = staticmethod(_gemm_name)

    def __str__(self):
        return str(self.case)

    @property
    def shape(self):
        return f"N={self.case.n} K={self.case.k}"

    @functools.cached_property
    def problem(self):
        return self.case.problem()

    def promising_plans(self):
        """The planner's choice comes first."""
        costed = ((self.cost(plan), plan) for plan in candidates(self.problem, H100))
        varied = _varied(costed, *(MANY_PLANS if self.case.m <= MMA_TOKENS else SOME_PLANS))
        return list(dict.fromkeys((choose_plan(self.problem, H100), *(plan for _, plan in varied))))

    def plans_named(self, names):
        return [plan for plan in candidates(self.problem, H100) if self.plan_name(plan) in names]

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

    def promising_plans(self):
        """The planner's choice comes first. Each other plan differs from its family's cheapest in one GEMM."""
        ranked, plans = sorted(families(self.problem, H100), key=lambda family: family.cost)[:3], []
        for place, family in enumerate(each for each in ranked if each.cost < HOPELESS * ranked[0].cost):
            counts = FEW_PLANS if place else MANY_PLANS if family.plan().down.tile_m <= MMA_TOKENS else SOME_PLANS
            first, second = (_varied(each, *counts) for each in (family.gate_up, family.down))
            plans += (family.plan(gate_up=family.gate_up.index(entry)) for entry in first)
            plans += (family.plan(down=family.down.index(entry)) for entry in second)
        return list(dict.fromkeys(plans))

    def plans_named(self, names):
        plans = []
        for family in families(self.problem, H100):
            firsts = {
                (f"{family.sorts:d}{by_index:d}", _gemm_name(plan)): i
                for i, (_, plan, by_index) in enumerate(family.gate_up)
            }
            seconds = {_gemm_name(plan): i for i, (_, plan, _) in enumerate(family.down)}
            for flags, first, second in map(str.split, names):
                if (flags, first) in firsts and second in seconds:
                    plans.append(family.plan(firsts[flags, first], seconds[second]))
        return plans

    def cost(self, plan):
        return moe_cost(self.problem, plan, H100)

    def launches(self, plan):
        return MoELaunches(self.problem, plan).in_order(H100)

    @staticmethod
    def plan_name(plan):
        return f"{plan.sorts:d}{plan.indexes_x:d} {_gemm_name(plan.gate_up)} {_gemm_name(plan.down)}"


def _dense(shapes, tokens, is_unseen=False):
    return (Dense(Case(m, *shape, *PREPARED[i % 2]), is_unseen) for i, shape in enumerate(shapes) for m in tokens)


def _quantizing(shapes, is_unseen=False):
    cases = (Case(m, n, k, activations="mxfp4") for n, k in shapes for m in (8, 32, 64, 256))
    return (Dense(case, is_unseen) for case in cases)


def _mixtures(each_layer, all_tokens, is_unseen=False):
    return (
        Mixture(layer, PREPARED[i % 2][0], tokens, is_unseen)
        for i, layer in enumerate(each_layer)
        for tokens in all_tokens
    )


PROBLEMS = (
    *(Dense(Case(m, n, k, "mxfp4", "aiter", "mxfp4")) for m, n, k in headline.MM_SHAPES),
    *_dense((*layers.SHAPES, *OTHER_SHAPES), TOKENS),
    *(Dense(Case(m, n, k, "mxfp4", "aiter", "mxfp4")) for n, k in OTHER_SHAPES[:4] for m in (16, 48, 128)),
    *_quantizing(SMALL_SHAPES),
    *(Dense(Case(m, n, k, *PREPARED[0], "fp8")) for n, k in (*layers.SHAPES, *OTHER_SHAPES[::4]) for m in FP8_TOKENS),
    *_mixtures(LAYERS, MOE_TOKENS),
    *_dense(UNSEEN_SHAPES, FEW_TOKENS, is_unseen=True),
    *_quantizing(UNSEEN_SMALL_SHAPES, is_unseen=True),
    *_mixtures(UNSEEN_LAYERS, FEW_TOKENS, is_unseen=True),
)


def read_times(path):
    """Microseconds by the names of the problem and the plan. A later line replaces a problem's earlier ones."""
    return dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}


def append_times(path, problem, times):
    by_name = {problem.plan_name(plan): float(f"{us:.4g}") for plan, us in times.items()}
    with path.open("a") as file:
        print(json.dumps([str(problem), by_name], separators=(",", ":")), file=file)
