"""Fits the cost model's constants to the output of `time_plans.py`, and prints them. It needs no GPU.

It also reports the loss on weight shapes that a fit leaves out, by cross-validation. Each fit starts from the constants
in `fitted.py` and is drawn towards them, so that loss is optimistic for shapes to which they were once fitted.
"""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path

import torch
from time_plans import CASES

from fp4kit.backends.cuda.plan import fitted
from fp4kit.backends.cuda.plan.chip import H100
from fp4kit.backends.cuda.plan.planner import candidates, cost
from support.plans import plan_name

FOLDS = 4
ROUNDS = 12
NUDGE = 1e-3
LEVEL_WEIGHT = 0.3  # An error that all of a problem's plans share changes no choice.
NEAR = 0.15  # A plan that is this much slower than its problem's best counts half.
INERTIA = 0.15  # Holds a constant that the times say little about.


def timed_problems(path):
    """For each case: its problem, the plans that were timed and are still candidates, and their log times."""
    times = defaultdict(dict)
    for entry in map(json.loads, path.read_text().splitlines()):
        times[entry["case"]][entry["plan"]] = entry["us"]
    for case in CASES:
        problem, known = case.problem(), times[str(case)]
        if plans := [plan for plan in candidates(problem, H100) if plan_name(plan) in known]:
            yield problem, plans, torch.tensor([known[plan_name(plan)] for plan in plans]).double().log()


def _log_costs(problem, plans):
    return torch.tensor([cost(problem, plan, H100) for plan in plans], dtype=torch.float64).log()


def _errors(problems):
    parts = []
    for problem, plans, times in problems:
        errors = _log_costs(problem, plans) - times
        weights = 1 / (1 + (times - times.min()) / NEAR)
        level = (errors * weights).sum() / weights.sum()
        parts.append(weights * (errors - (1 - LEVEL_WEIGHT) * level))
    return torch.cat(parts)


def losses_of(problems):
    """For each problem, the logarithm of the chosen plan's time over the best plan's."""
    return [float(times[_log_costs(problem, plans).argmin()] - times.min()) for problem, plans, times in problems]


def regret(losses):
    mean, worst = math.expm1(sum(losses) / len(losses)), math.expm1(max(losses))
    return f"the chosen plan is {mean:.1%} slower than the best on average, and {worst:.0%} at worst"


def _assign(constants, values):
    for constant, value in zip(constants, values, strict=True):
        setattr(*constant, value)


def fit(problems, constants):
    """Levenberg-Marquardt on the logarithms, which keeps every constant positive. Leaves the result in `fitted`."""
    start = torch.tensor([getattr(*constant) for constant in constants], dtype=torch.float64).log()

    def residuals(logs):
        _assign(constants, logs.exp().tolist())
        return torch.cat((_errors(problems), INERTIA * (logs - start)))

    logs, unit = start, torch.eye(len(start), dtype=torch.float64)
    for _ in range(ROUNDS):
        here = residuals(logs)
        slopes = torch.stack([(residuals(logs + NUDGE * axis) - here) / NUDGE for axis in unit])
        steps = [torch.linalg.solve(slopes @ slopes.T + damping * unit, slopes @ here) for damping in (0, 0.1, 1, 10)]
        logs = min((logs, *(logs - step for step in steps)), key=lambda tried: residuals(tried).norm())
    residuals(logs)


def by_shape(problems):
    """Groups by the weight's (N, K): the same weight at another M or in another format is too alike to test a fit."""
    groups = defaultdict(list)
    for problem, plans, times in problems:
        groups[problem.n, problem.k].append((problem, plans, times))
    return dict(sorted(groups.items()))


def held_out_losses(problems, constants, folds):
    """Each shape's losses under a fit without its fold. Leaves `fitted` as it was."""
    groups, losses = by_shape(problems), {}
    start = [getattr(*constant) for constant in constants]
    for fold in range(min(folds, len(groups))):
        left_out = list(groups)[fold::folds]
        fit([each for shape in groups if shape not in left_out for each in groups[shape]], constants)
        losses |= {shape: losses_of(groups[shape]) for shape in left_out}
        _assign(constants, start)
    return dict(sorted(losses.items()))


def print_held_out(problems, constants, folds):
    if len(by_shape(problems)) < 2:
        print("Held out: nothing, because the times are of one shape")
        return
    losses = held_out_losses(problems, constants, folds)
    print(f"Held out: {regret([loss for each in losses.values() for loss in each])}")
    for (n, k), each in losses.items():
        print(f"  N={n} K={k}: {regret(each)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("classes", nargs="+", help="those of plan/fitted.py to fit, such as Sm90Gemm")
    parser.add_argument("--folds", type=int, default=FOLDS, help="fits that each leave some shapes out; 0 for none")
    options = parser.parse_args()
    if options.folds < 2 and options.folds != 0:
        parser.error(f"--folds must be 0 or at least 2, got {options.folds}")
    problems = list(timed_problems(options.times))
    if not problems:
        parser.error(f"{options.times} has no time of a current plan")
    groups = [getattr(fitted, name) for name in options.classes]
    constants = [(group, name) for group in groups for name in vars(group) if not name.startswith("_")]
    print(f"Before: {regret(losses_of(problems))}")
    if options.folds:
        print_held_out(problems, constants, options.folds)
    fit(problems, constants)
    print(f"After: {regret(losses_of(problems))}")
    for group, name in constants:
        print(f"{group.__name__}.{name} = {getattr(group, name):.3g}")


if __name__ == "__main__":
    main()
