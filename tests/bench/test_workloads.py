import pytest
import torch

import fp4kit
from fp4kit.bench.harness import timing
from fp4kit.bench.harness.operands import Operands
from fp4kit.bench.harness.results import BF16, FLOOR, FP16, OURS, Timing
from fp4kit.bench.peers import baselines
from fp4kit.bench.suites import bandwidth, gemm_tasks, headline, latency, layers
from fp4kit.tasks import dual_gemm, gemm, group_gemm
from support.tasks import assert_task_result

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench_device(request, monkeypatch):
    monkeypatch.setattr(timing, "CPU_SECONDS", 0)
    monkeypatch.setattr(timing, "MAX_COPIES", 3)
    monkeypatch.setattr("fp4kit.bench.peers.humming_peer.available", lambda device: False)
    return CPU if request.param == "cpu" else timing.default_device()


def assert_all_timed(comparisons, names):
    for comparison in comparisons:
        assert comparison.problems(ours=True) + comparison.problems(ours=False) == []
        assert all(names <= set(case.times()) and case.timings[OURS].error <= 1 for case in comparison.cases)


def test_the_headline_workloads_pass_their_checks(bench_device):
    comparisons = headline.run(bench_device, [(4, 128, 192), (3, 7, 96)], [(128, 256, 2), (7, 96, 1)])
    assert [(each.name, len(each.cases)) for each in comparisons] == [("mxfp4_mm", 2), ("nvfp4_gemv", 2)]
    assert_all_timed(comparisons, {OURS, FLOOR, BF16})


GEMM_TASKS = pytest.mark.parametrize(
    ("task", "shape"),
    [
        (gemm.TASK, (128, 256, 256)),
        (dual_gemm.TASK, (256, 512, 256)),
        (group_gemm.TASK, ((128, 256, 256), (72, 256, 256))),
    ],
    ids=["gemm", "dual", "group"],
)


@GEMM_TASKS
def test_the_gemm_tasks_pass_their_checks(bench_device, task, shape):
    assert_all_timed([gemm_tasks.run(bench_device, task, [shape])], {OURS, FLOOR, BF16})


@GEMM_TASKS
def test_the_gemm_tasks_get_the_boards_data_and_a_wrong_element_fails(monkeypatch, task, shape):
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    workload = gemm_tasks.Workload(task, shape, Operands(CPU))
    first, second = workload.calls()
    result = first()
    assert_task_result(task.name, first.args[0], result)
    weights = [(call.args[0][0][0] if task is group_gemm.TASK else call.args[0])[1] for call in (first, second)]
    assert weights[0].data_ptr() != weights[1].data_ptr()
    result[-1][-1] += 100
    assert workload.check(result) > 1


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_layers_pass_their_checks(bench_device, dtype):
    comparisons = layers.run(bench_device, [(128, 256)], [1, 17], dtype=dtype)
    assert [each.name for each in comparisons] == ["mxfp4", "nvfp4", "mxfp4+fp8", "mxfp4+mxfp4"]
    assert_all_timed(comparisons, {OURS, FLOOR, dtype})


@pytest.mark.gpu
@pytest.mark.parametrize("clock", [timing.Clock.BETWEEN, timing.Clock.ISOLATED])
def test_the_other_clocks_time_every_contender(monkeypatch, clock):
    monkeypatch.setattr(timing, "MAX_COPIES", 3)
    monkeypatch.setattr("fp4kit.bench.peers.humming_peer.available", lambda device: False)
    device = timing.default_device()
    with timing.using(clock):
        comparisons = headline.run(device, [(4, 128, 192)], [(128, 256, 2)]) + layers.run(device, [(128, 256)], [1])
        comparisons.append(gemm_tasks.run(device, group_gemm.TASK, [((128, 256, 256), (72, 256, 256))]))
    assert_all_timed(comparisons, {OURS, FLOOR, BF16})


def test_on_a_cpu_the_contenders_take_turns_and_no_failure_is_lost(monkeypatch):
    order, dense_us = [], iter([9.0, 1.0, 4.0])
    ours = iter([Timing(1.0), Timing(2.0), Timing(3.0, problem="wrong")])
    monkeypatch.setattr(layers, "CPU_TURNS", 3)
    monkeypatch.setattr(layers, "_time_linear", lambda *_: order.append(OURS) or next(ours))

    def time_dense(self, x):
        if self._weights[0].dtype != torch.bfloat16:
            return Timing(1.0)
        order.append(BF16)
        return Timing(next(dense_us))

    monkeypatch.setattr(baselines.Dense, "time", time_dense)
    (comparison,) = layers.run(CPU, [(8, 32)], [1], ["nvfp4"])
    assert order == [BF16, OURS, OURS, BF16, BF16, OURS]
    assert (comparison.cases[0].timings[BF16].us, comparison.cases[0].timings[OURS].problem) == (4.0, "wrong")


@pytest.mark.parametrize("make", [headline.mm_workload, headline.gemv_workload])
def test_weights_use_all_16_codes_in_both_nibbles(make):
    codes, _ = make(Operands(CPU), 64, 64, 64).weight.to_packed()
    assert (codes & 15).unique().tolist() == (codes >> 4).unique().tolist() == list(range(16))


@pytest.mark.parametrize(("make", "read"), [(headline.mm_workload, (2, 3, 4)), (headline.gemv_workload, (0, 2))])
def test_every_call_of_a_task_has_its_own_weight(monkeypatch, make, read):
    monkeypatch.setattr(headline, "cold_copies", lambda nbytes, device: 3)
    calls = list(make(Operands(CPU), 64, 64, 64).make_calls())
    assert len({call.args[0][index].data_ptr() for call in calls for index in read}) == 3 * len(read)


def test_quantize_counts_the_bytes_that_each_recipe_must_move(bench_device):
    found = bandwidth.run(bench_device, (256, 128))
    per_element = {(case.format, case.tensor_scale): case.nbytes / (256 * 128) for case in found.cases}
    assert per_element == {
        ("mxfp4", None): 2 + 1 / 2 + 1 / 32,
        ("nvfp4", "derived"): 4 + 1 / 2 + 1 / 16,
        ("nvfp4", "given"): 2 + 1 / 2 + 1 / 16,
    }
    for case in found.cases:
        assert case.fraction_of_copy == pytest.approx(case.nbytes / case.us / 1e3 / found.copy_gb_per_s)
        assert (case.reference_us is not None) == (bench_device == CPU)


def test_a_wrong_quantizer_gets_no_figure(monkeypatch):
    quantize = fp4kit.quantize

    def negating(x, format, **options):
        return quantize(-x if len(x) == 256 else x, format, **options)

    monkeypatch.setattr(fp4kit, "quantize", negating)
    for case in bandwidth.run(CPU, (256, 32)).cases:
        assert case.fraction_of_copy is None
        assert "differs" in case.problem


def test_first_calls_are_timed_in_another_process(tmp_path):
    seconds = latency.first_calls_s([(1, 8, 32, None), (2, 8, 32, "mxfp4")], CPU, tmp_path)
    assert len(seconds) == 2
    assert min(seconds) > 0


def test_the_second_process_finds_the_cache_of_the_first(monkeypatch):
    caches = []
    monkeypatch.setattr(latency, "first_calls_s", lambda calls, device, cache: caches.append(cache) or [len(caches)])
    monkeypatch.setattr(timing, "HOST_BATCH_CALLS", 1)
    (found,) = latency.run(CPU, [(1, 8, 32, None)])
    assert (found.first_call_s, found.first_call_cached_s) == (1, 2)
    assert caches[0] == caches[1]
    assert not caches[0].exists()
