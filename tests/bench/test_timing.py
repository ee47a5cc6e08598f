from types import SimpleNamespace

import pytest
import torch

from fp4kit.backends.cuda.jit.compiler import compile_source
from fp4kit.bench.harness import read_floor, timing

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
L2 = 50 << 20


@pytest.mark.parametrize(
    ("nbytes", "copies"), [(L2, 3), (L2 + 1, 3), (L2 - 1, 4), (10 * L2, 2), (1 << 20, 150), (16, timing.MAX_COPIES)]
)
def test_copies_total_three_times_the_l2(monkeypatch, nbytes, copies):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=L2))
    assert timing.cold_copies(nbytes, GPU) == copies


def test_a_slow_call_on_the_cpu_is_timed_once(monkeypatch):
    ticks = iter([10.0, 12.0])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    assert timing.time_calls([lambda: "result"], CPU) == (2e6, "result")


def test_the_cpu_rotates_through_copies_that_total_three_times_its_cache(monkeypatch):
    monkeypatch.setattr(timing, "last_cache_bytes", lambda device: 1000)
    monkeypatch.setattr(timing, "CPU_SECONDS", 60)
    used = []
    timing.time_calls([lambda copy=copy: used.append(copy) for copy in range(timing.cold_copies(500, CPU))], CPU)
    assert used == [1, 2, 3, 4, 5, 0] * 4


def test_host_time_is_per_call_and_leaves_out_the_first(monkeypatch):
    durations = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    assert timing.host_us(lambda: durations.append(7e-6 if durations else 3.0), CPU) == pytest.approx(7)


def test_the_compiler_keeps_the_loads_of_the_read_floor():
    ptx, _ = compile_source(read_floor.read_floor_launch(1).source, "compute_80")
    assert ptx.count(b"ld.global.cs.v4") == read_floor.LOADS
