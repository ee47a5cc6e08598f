"""tools/fit_costs.py, on a cost model with one constant: the cost of the second plan over the first."""

import importlib
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

UNSEEN = 99


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module("fit_costs")


@pytest.fixture
def toy(tool, monkeypatch):
    toy = type("Toy", (), {"ratio": 1.05, "tokens": 16})
    monkeypatch.setattr(tool, "fitted", SimpleNamespace(Toy=toy))
    return toy


def problems(toy, ratios):
    """Four problems for each shape, whose second plan takes `ratios[shape]` times as long as the first."""
    return [
        (
            SimpleNamespace(shape=shape, is_unseen=shape == UNSEEN, cost=lambda plan: toy.ratio**plan),
            [0, 1],
            torch.tensor([0, math.log(ratio)]).double(),
        )
        for _ in range(4)
        for shape, ratio in ratios.items()
    ]


@pytest.fixture
def run(tool, toy, monkeypatch, capsys):
    def run(ratios, options="Toy"):
        toy.ratio = 1.05
        monkeypatch.setattr(tool, "timed_problems", lambda path: problems(toy, ratios))
        monkeypatch.setattr(sys, "argv", ["fit_costs.py", *options.split()])
        tool.main()
        return capsys.readouterr().out.splitlines()

    return run


def test_a_shape_is_judged_by_a_fit_that_did_not_see_it(run):
    lines = run({8: 1.2, 16: 0.8})
    assert lines[1:4] == [
        "Held out (8 problems): the chosen plan is 22.5% slower than the best on average, and 25% at worst",
        "  8: the chosen plan is 20.0% slower than the best on average, and 20% at worst",
        "  16: the chosen plan is 25.0% slower than the best on average, and 25% at worst",
    ]
    assert [lines[0], *lines[4:]] == run({8: 1.2, 16: 0.8}, "Toy --folds 0")


def test_each_shape_is_left_out_once_and_every_fit_has_the_same_start(tool, toy, monkeypatch):
    fits = []

    def fit(problems, constants):
        fits.append((toy.ratio, [problem.shape for problem, _, _ in problems]))
        toy.ratio = 9

    monkeypatch.setattr(tool, "fit", fit)
    losses = tool.held_out_losses(problems(toy, dict.fromkeys([3, 1, 2], 2)), [(toy, "ratio")], folds=2)
    assert fits == [(1.05, [2] * 4), (1.05, [1] * 4 + [3] * 4)]
    assert (losses, toy.ratio) == ({shape: [0] * 4 for shape in (1, 2, 3)}, 1.05)


def test_an_unseen_shape_is_reported_and_never_fitted(run):
    lines = run({8: 1.2, UNSEEN: 0.5})
    assert "Fitted, unseen (4 problems): the chosen plan is 100.0% slower than the best on average" in lines[-3]
    assert lines[-1] == run({8: 1.2})[-1] != "Toy.ratio = 1.05"
    assert run({8: 1.2, UNSEEN: 0.5}, "") == lines[:3]


def test_one_shape_leaves_nothing_to_hold_out(run):
    assert "nothing" in run({8: 1.2})[1]


@pytest.mark.parametrize(
    ("ratios", "options"),
    [({8: 1.2}, "--folds 1"), ({8: 1.2}, "--folds -2"), ({}, ""), ({UNSEEN: 2}, "Toy"), ({8: 2}, "No")],
)
def test_bad_input_is_refused(run, ratios, options):
    with pytest.raises(SystemExit, match="2"):
        run(ratios, options)


def test_the_times_of_real_plans_come_back_from_the_file(tool, tmp_path):
    files = importlib.import_module("plan_problems")
    assert len(set(map(str, files.PROBLEMS))) == len(files.PROBLEMS)
    written = {}
    for problem in (files.PROBLEMS[0], files.PROBLEMS[-1]):
        written[problem] = {plan: 1.0 + rank for rank, plan in enumerate(problem.promising_plans())}
        files.append_times(tmp_path / "times", problem, written[problem])
    for problem, plans, times in tool.timed_problems(tmp_path / "times"):
        assert dict(zip(plans, times.exp().tolist(), strict=True)) == pytest.approx(written.pop(problem))
    assert not written


def test_the_kept_times_cover_every_problem_and_the_planner_chooses_well_among_them(tool):
    timed = list(tool.timed_problems(tool.TIMES))
    assert len(timed) == len(tool.PROBLEMS)
    assert sum(tool.losses_of(timed)) / len(timed) < math.log(1.02)
