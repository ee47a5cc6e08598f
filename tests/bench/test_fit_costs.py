"""tools/fit_costs.py, on a cost model with one constant: the cost of the second plan over the first."""

import importlib
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    tool = importlib.import_module("fit_costs")
    toy = type("Toy", (), {"ratio": 1.05})
    monkeypatch.setattr(tool, "fitted", SimpleNamespace(Toy=toy))
    monkeypatch.setattr(tool, "cost", lambda problem, plan, chip: toy.ratio**plan)
    return tool


def problems(ratios):
    """Four problems for each N, whose second plan takes `ratios[n]` times as long as the first."""
    return [
        (SimpleNamespace(m=m, n=n, k=64), [0, 1], torch.tensor([0, math.log(ratio)]).double())
        for m in range(4)
        for n, ratio in ratios.items()
    ]


@pytest.fixture
def run(tool, monkeypatch, capsys):
    def run(ratios, *options):
        tool.fitted.Toy.ratio = 1.05
        monkeypatch.setattr(tool, "timed_problems", lambda path: problems(ratios))
        monkeypatch.setattr(sys, "argv", ["fit_costs.py", "times.jsonl", "Toy", *options])
        tool.main()
        return capsys.readouterr().out.splitlines()

    return run


def test_a_shape_is_judged_by_a_fit_that_did_not_see_it(run):
    lines = run({8: 1.2, 16: 0.8})
    assert lines[1:4] == [
        "Held out: the chosen plan is 22.5% slower than the best on average, and 25% at worst",
        "  N=8 K=64: the chosen plan is 20.0% slower than the best on average, and 20% at worst",
        "  N=16 K=64: the chosen plan is 25.0% slower than the best on average, and 25% at worst",
    ]
    assert [lines[0], *lines[4:]] == run({8: 1.2, 16: 0.8}, "--folds", "0")


def test_each_shape_is_left_out_once_and_every_fit_has_the_same_start(tool, monkeypatch):
    toy, fits = tool.fitted.Toy, []

    def fit(problems, constants):
        fits.append((toy.ratio, [problem.n for problem, _, _ in problems]))
        toy.ratio = 9

    monkeypatch.setattr(tool, "fit", fit)
    losses = tool.held_out_losses(problems(dict.fromkeys([3, 1, 2], 2)), [(toy, "ratio")], folds=2)
    assert fits == [(1.05, [2] * 4), (1.05, [1] * 4 + [3] * 4)]
    assert (losses, toy.ratio) == ({(n, 64): [0] * 4 for n in (1, 2, 3)}, 1.05)


def test_one_shape_leaves_nothing_to_hold_out(run):
    assert "nothing" in run({8: 1.2})[1]


@pytest.mark.parametrize(("ratios", "folds"), [({8: 1.2}, "1"), ({8: 1.2}, "-2"), ({}, "2")])
def test_bad_input_is_refused(run, ratios, folds):
    with pytest.raises(SystemExit, match="2"):
        run(ratios, "--folds", folds)
