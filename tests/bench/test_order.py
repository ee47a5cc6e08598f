"""No contender is always timed first."""

import functools

import pytest
import torch

from fp4kit.bench.harness import timing
from fp4kit.bench.harness.measure import in_turn
from fp4kit.bench.harness.moe_workloads import Layer
from fp4kit.bench.harness.results import BF16, OURS
from fp4kit.bench.peers import humming_peer
from fp4kit.bench.suites import gemm_tasks, headline, layers, moe
from fp4kit.tasks import gemm

CPU = torch.device("cpu")
SHAPES = [(4, 64, 64)] * 2
SUITES = {
    "headline": lambda: headline.run(CPU, SHAPES, []),
    "gemm": lambda: [gemm_tasks.run(CPU, gemm.TASK, [(128, 128, 256)] * 2)],
    "layers-by-m": lambda: layers.run(CPU, [(32, 64)], [1, 2], ["nvfp4"]),
    "layers-by-shape": lambda: layers.run(CPU, [(32, 64), (64, 64)], [1], ["nvfp4"]),
    "moe-by-tokens": lambda: moe.run(CPU, [Layer("tiny", 4, 2, 64, 32)], [1, 2], ["nvfp4"]),
    "moe-by-format": lambda: moe.run(CPU, [Layer("tiny", 4, 2, 64, 32)], [1], ["nvfp4", "mxfp4"]),
}


def test_results_keep_their_order_in_a_reversed_turn():
    position = functools.partial(next, iter(range(3)))
    assert list(in_turn(dict.fromkeys("abc", position), 1).items()) == [("a", 2), ("b", 1), ("c", 0)]


@pytest.mark.gpu
@pytest.mark.parametrize("suite", [layers, moe], ids=["layers", "moe"])
def test_the_first_timing_of_a_weight_is_not_kept(suite, monkeypatch):
    positions = iter(range(1, 100))
    monkeypatch.setattr(timing, "_time_in_graph", lambda calls: (next(positions), calls[0]()))
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setattr(humming_peer, "available", lambda device: False)
    weight = (64, 128) if suite is layers else Layer("tiny", 4, 2, 128, 64)
    (comparison,) = suite.run(torch.device("cuda", 0), [weight], [1, 2], ["nvfp4"])
    first, second = (sorted(case.times().values()) for case in comparison.cases)
    assert first + second == list(range(len(first) + 1, 3 * len(first) + 1))


@pytest.mark.parametrize("suite", SUITES)
def test_the_order_alternates_from_case_to_case(suite, monkeypatch):
    positions = iter(range(1, 100))
    monkeypatch.setattr(timing, "_time_on_cpu", lambda calls: (next(positions), calls[0]()))
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setattr(layers, "CPU_TURNS", 1)
    times = [case.times() for comparison in SUITES[suite]() for case in comparison.cases]
    assert sorted(each[OURS] < each[BF16] for each in times) == [False, True]
