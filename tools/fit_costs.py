"""Reports how well the cost model chooses among the plans that `time_plans.py` timed, and fits it. It needs no GPU.

The unseen shapes enter no fit, so their loss is what a new model can expect. Cross-validation gives a second opinion on
the other shapes. Its fits start from the constants in `fitted.py` and are drawn towards them, so it is optimistic.
"""

import argparse
import math
from collections import defaultdict
from pathlib import Path

import torch
from plan_problems import PROBLEMS, TIMES, read_times

from fp4kit.backends.cuda.plan import fitted

FOLDS = 4
ROUNDS = 12
NUDGE = 1e-3
LEVEL_WEIGHT = 0.15  # An error that all of a problem's plans share changes no choice.
NEAR = 0.04  # A plan that is this much slower than its problem's best counts half.
INERTIA = 0.05  # Holds a constant that the times say little about.


def timed_problems(path):
    """Each problem, the plans that were timed and are still candidates, and their log times."""
    times = read_times(path)
    for problem in PROBLEMS:
        known = times.get(str(problem))
        if known and (plans := problem.plans_named(known)):
            yield problem, plans, torch.tensor([known[problem.plan_name(plan)] for plan in plans]).double().log()


def _log_costs(problem, plans):
    return torch.tensor([problem.cost(plan) for plan in plans], dtype=torch.float64).log()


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
    """Groups by the weights' shapes: the same weight at another M or in another format is too alike to test a fit."""
    groups = defaultdict(list)
    for problem, plans, times in problems:
        groups[problem.shape].append((problem, plans, times))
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


def print_losses(title, by_name):
    losses = [loss for each in by_name.values() for loss in each]
    print(f"{title} ({len(losses)} problems): {regret(losses)}")
    for shape, each in by_name.items():
        print(f"  {shape}: {regret(each)}")


def report(when, seen, unseen):
    if seen:
        print(f"{when} ({len(seen)} problems): {regret(losses_of(seen))}")
    if unseen:
        print_losses(f"{when}, unseen", {shape: losses_of(each) for shape, each in by_shape(unseen).items()})


def main():
    classes = [name for name, value in vars(fitted).items() if isinstance(value, type)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", help=f"those to fit, of {', '.join(classes)}; with none it only reports")
    parser.add_argument("--times", type=Path, default=TIMES)
    parser.add_argument("--folds", type=int, default=FOLDS, help="fits that each leave some shapes out; 0 for none")
    options = parser.parse_args()
    if options.folds < 2 and options.folds != 0:
        parser.error(f"--folds must be 0 or at least 2, got {options.folds}")
    if unknown := [name for name in options.classes if name not in classes]:
        parser.error(f"fitted.py has no class {unknown[0]}")
    problems = list(timed_problems(options.times))
    seen, unseen = ([each for each in problems if each[0].is_unseen == wanted] for wanted in (False, True))
    if not (seen if options.classes else problems):
        parser.error(f"{options.times} has no time of a current plan{' to fit' if options.classes else ''}")
    report("Today", seen, unseen)
    groups = [getattr(fitted, name) for name in options.classes]
    # An integer is a count of tokens at which a term sets in, and has no slope to follow.
    constants = [(group, name) for group in groups for name, value in vars(group).items() if isinstance(value, float)]
    if not constants:
        return
    if options.folds and len(by_shape(seen)) < 2:
        print("Held out: nothing, because the times are of one shape")
    elif options.folds:
        print_losses("Held out", held_out_losses(seen, constants, options.folds))
    fit(seen, constants)
    report("Fitted", seen, unseen)
    for group, name in constants:
        print(f"{group.__name__}.{name} = {getattr(group, name):.3g}")


if __name__ == "__main__":
    main()
