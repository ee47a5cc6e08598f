"""Times the most promising plans of many problems on an H100, and appends the times to a file for `fit_costs.py`.

It skips the problems that the file has, and takes the rest in a shuffled order, so a short run is a fair sample and the
next one goes on from it. Without a GPU it only fills the disk cache.
"""

import argparse
import copy
import functools
import itertools
import math
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from plan_problems import PROBLEMS, TIMES, Dense, Mixture, append_times, read_times

import fp4kit
from fp4kit.backends.cuda.jit.compiler import build
from fp4kit.backends.cuda.linear import bind_plan
from fp4kit.backends.cuda.moe import bind_moe_plan
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.interface import MoEOperands
from fp4kit.backends.operands import describe_moe
from fp4kit.bench.harness import operands as random_operands
from fp4kit.bench.harness.measure import each_row_within
from fp4kit.bench.harness.moe_workloads import random_experts, random_tokens
from fp4kit.bench.harness.timing import cold_copies, graph_us
from support.cases import PREPARED_SCALES, Operands, describe
from support.makers import in_layout

GPU = torch.device("cuda", 0)
AGREEMENT = 0.02  # Of each plan's rows with the chosen plan's. The tests hold the plans to the contract itself.
GRAPH_US, REPLAYS = 300, 3  # These are less than a benchmark takes, since the fit averages over many times.
WEIGHTS_KEPT = 32
PROBLEMS_AHEAD = 8  # Their kernels compile while an earlier one is timed.

GROUPS = {
    "linear": lambda problem: isinstance(problem, Dense) and not problem.is_unseen,
    "moe": lambda problem: isinstance(problem, Mixture) and not problem.is_unseen,
    "unseen": lambda problem: problem.is_unseen,
}


@functools.lru_cache(WEIGHTS_KEPT)
def random_weights(shape, format, layout):
    """A plain weight, and cold copies of it in `layout`."""
    plain = fp4kit.quantize(torch.randn(shape, dtype=torch.bfloat16, device=GPU) * shape[-1] ** -0.5, format)
    return plain, random_operands.cold_weights(in_layout(plain, "prepared" if layout in PREPARED_SCALES else layout))


@functools.lru_cache(WEIGHTS_KEPT)
def _prepared_experts(layer, format):
    experts = random_experts(random_operands.Operands(GPU, seed=1), layer, format)
    return (experts.gate_up.prepare(), experts.down.prepare()), (experts.gate_up_bias, experts.down_bias)


def _linear_calls(problem):
    """The result's tensor, and a function that gives a plan's calls."""
    case = problem.case
    _, weights = random_weights((case.n, case.k), case.format, case.layout)
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, device=GPU)
    out = x.new_empty((case.m, case.n))

    def calls(plan):
        bound = bind_plan(describe(Operands(x, weights[0]), out, case.activations), plan, H100)
        return [functools.partial(bound, x, weight, None, None, out) for weight in weights]

    return out, calls


def _moe_calls(problem):
    layer = problem.layer
    weights, biases = _prepared_experts(layer, problem.format)
    x, ids, shares = random_tokens(random_operands.Operands(GPU), layer, problem.tokens)
    chosen_bytes = sum(each.nbytes for each in weights) * len(ids.unique()) // layer.experts
    copies = [MoEOperands(x, *copy.deepcopy(weights), ids, shares, *biases) for _ in range(cold_copies(chosen_bytes))]
    out = torch.empty_like(x)

    def calls(plan):
        bound = bind_moe_plan(describe_moe(copies[0], layer.gate, None), plan, H100)
        return [functools.partial(bound, operands, out) for operands in copies]

    return out, calls


def time_plans(problem, plans):
    out, calls = _linear_calls(problem) if isinstance(problem, Dense) else _moe_calls(problem)
    times, check, least_calls = {}, None, math.ceil(GRAPH_US / problem.cost(plans[0]))
    for plan in (*plans, plans[0]):  # The first time after large allocations can be a tenth too long.
        out.fill_(torch.nan)
        times[plan] = graph_us(calls(plan), least_calls=least_calls, replays=REPLAYS)
        check = check or each_row_within(out.float(), AGREEMENT)
        if not check(out) <= 1:
            raise RuntimeError(f"{problem}: {plan} does not give the result of {plans[0]}")
    return times


def compiled(problems, pool):
    """Yields each problem and its promising plans, once their kernels are in the disk cache."""
    start_build = functools.cache(lambda source: pool.submit(build, source, H100.target))

    def start(problem):
        plans = problem.promising_plans()
        return problem, plans, [start_build(launch.source) for plan in plans for launch in problem.launches(plan)]

    started = map(start, problems)
    waiting = list(itertools.islice(started, PROBLEMS_AHEAD))
    while waiting:
        problem, plans, builds = waiting.pop(0)
        waiting += itertools.islice(started, 1)
        for each in builds:
            each.result()
        yield problem, plans


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, nargs="?", default=TIMES)
    parser.add_argument("--only", choices=GROUPS, action="append", help="time this group of problems; repeatable")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no problem after this long")
    options = parser.parse_args()
    deadline, known = time.monotonic() + options.seconds, read_times(options.times)
    problems = [each for each in PROBLEMS if any(GROUPS[group](each) for group in options.only or GROUPS)]
    random.Random(0).shuffle(problems)
    problems, done = [each for each in problems if str(each) not in known], 0
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # NVRTC runs without the GIL.
    try:
        for problem, plans in compiled(problems, pool):
            if time.monotonic() > deadline:
                break
            if torch.cuda.is_available():
                append_times(options.times, problem, time_plans(problem, plans))
            done += 1
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{'Timed' if torch.cuda.is_available() else 'Only compiled'} {done} of {len(problems)} problems")


if __name__ == "__main__":
    main()
