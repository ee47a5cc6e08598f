"""The GPU's three clocks, on a model of a CUDA stream and on a real one."""

import contextlib
import functools
from types import SimpleNamespace

import pytest
import torch

from fp4kit.bench.harness import timing
from fp4kit.bench.harness.measure import each_element_within, measure
from fp4kit.bench.harness.timing import Clock

GPU = torch.device("cuda", 0)
SPACER_US, FLUSH_US, CYCLES_PER_US = 1.5, 90, 2000


class FakeCUDA:
    """A stream whose work starts once the host has enqueued it and the work before it has ended."""

    def __init__(self):
        self.log, self.host_now, self.gpu_now = [], 0.0, 0.0
        self.graph_launch_us = 0
        self._capturing = None

    def enqueue(self, name, us, host_us=0):
        self.host_now += host_us
        if self._capturing is not None:
            self._capturing.append((name, us))
        else:
            self.log.append(name)
            self.gpu_now = max(self.gpu_now, self.host_now) + (us() if callable(us) else us)
        return name

    def calls(self, copies, us=7, host_us=0):
        return [functools.partial(self.enqueue, copy, us, host_us) for copy in range(copies)]

    def timed(self):
        """What ran between each pair of events."""
        marks = [index for index, name in enumerate(self.log) if name == "event"]
        return [self.log[start + 1 : end] for start, end in zip(marks[::2], marks[1::2], strict=True)]

    def synchronize(self):
        self.host_now = max(self.host_now, self.gpu_now)

    def _sleep(self, cycles):
        self.enqueue("spin", cycles / CYCLES_PER_US)

    def Event(self, enable_timing):
        def record():
            self.enqueue("event", 0)
            event.at = self.gpu_now

        def elapsed_time(end):
            assert end.at <= self.host_now, "the host has not waited for the event"
            return (end.at - event.at) / 1e3

        event = SimpleNamespace(record=record, elapsed_time=elapsed_time, synchronize=self.synchronize)
        event.query = lambda: event.at <= self.host_now
        return event

    def CUDAGraph(self):
        def replay():
            self.gpu_now += self.graph_launch_us
            for node in graph.nodes:
                self.enqueue(*node)

        graph = SimpleNamespace(nodes=[], replay=replay)
        return graph

    @contextlib.contextmanager
    def graph(self, graph, stream):
        self._capturing = graph.nodes
        yield
        self._capturing = None

    def current_device(self):
        return 0

    stream = device = contextlib.nullcontext


@pytest.fixture
def cuda(monkeypatch):
    cuda = FakeCUDA()

    def zeros(size, device):
        return SimpleNamespace(add_=lambda value: cuda.enqueue("spacer", SPACER_US))

    def empty(size, dtype, device):
        return SimpleNamespace(zero_=lambda: cuda.enqueue(f"overwrite {size * dtype.itemsize >> 20} MiB", FLUSH_US))

    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda, zeros=zeros, empty=empty, uint8=torch.uint8))
    monkeypatch.setattr(timing, "_capture_stream", lambda index: None)
    return cuda


def time_by(clock, calls):
    with timing.using(clock):
        return timing.time_calls(calls, GPU)


@pytest.mark.parametrize(("copies", "rounds"), [(1, 24), (5, 5), (23, 2), (24, 1), (200, 1)])
def test_by_default_a_graph_rotates_through_every_copy_for_at_least_24_calls(cuda, copies, rounds):
    by_replay = [7, 900, 900, 5, 1, 1, 1, 3, 70, 70, 70, 2]  # The first is that of the eager calls.
    us, last = timing.time_calls(cuda.calls(copies, lambda: by_replay[cuda.log.count("spin")]), GPU)
    assert cuda.log[: copies + 1] == [*range(copies), "spin"]
    assert cuda.timed() == [[*range(copies)] * rounds] * 11
    assert (us, last) == (pytest.approx(3), copies - 1)


@pytest.mark.parametrize(("copies", "rounds"), [(2, 12), (5, 5), (40, 1)])
def test_between_puts_a_kernel_before_each_call_and_takes_off_its_time(cuda, copies, rounds):
    cuda.graph_launch_us = 11
    assert time_by(Clock.BETWEEN, cuda.calls(copies)) == (pytest.approx(7), copies - 1)
    spaced = [name for copy in range(copies) for name in ("spacer", copy)]
    assert cuda.timed() == [["spacer"] * copies * rounds] * 11 + [spaced * rounds] * 11


def test_between_gives_no_time_to_a_call_that_is_lost_in_the_spacer(cuda):
    with timing.using(Clock.BETWEEN):
        found = measure(lambda: cuda.calls(2, us=-0.1), GPU)
    assert found.us is None and "1.50 µs alone, and 1.40 µs with" in found.problem


def test_isolated_overwrites_and_spins_before_each_eager_call_and_takes_the_median(cuda):
    durations = iter([900] * 5 + [1] * 12 + [7] + [70] * 12)
    assert time_by(Clock.ISOLATED, cuda.calls(3, lambda: next(durations), host_us=40)) == (pytest.approx(7), 2)
    samples = [name for copy in [0, 1, 2] * 9 for name in ("overwrite 256 MiB", "spin", "event", copy, "event")]
    assert cuda.log == [0, 1, 2, *samples]


def test_isolated_spins_longer_for_a_slow_host_and_leaves_its_time_out(cuda):
    assert time_by(Clock.ISOLATED, cuda.calls(3, host_us=5000))[0] == pytest.approx(7)
    assert len(cuda.timed()) == 27 + 4


def test_isolated_gives_no_time_to_a_call_that_waits_for_the_gpu(cuda):
    with timing.using(Clock.ISOLATED):
        found = measure(lambda: [cuda.synchronize], GPU)
    assert found.us is None and "the host's" in found.problem


@pytest.mark.parametrize("clock", Clock)
def test_each_clock_checks_a_timed_result(cuda, clock):
    with timing.using(clock):
        found = measure(lambda: cuda.calls(3), GPU, check=lambda copy: 0.5 if copy == 0 else 4)
    assert "4 times what is allowed" in found.problem


def test_a_clock_ends_with_its_block_even_after_an_error(cuda):
    with pytest.raises(ZeroDivisionError):
        time_by(Clock.ISOLATED, [lambda: 1 / 0])
    timing.time_calls(cuda.calls(24), GPU)
    assert cuda.timed()[0] == [*range(24)]


def least_of_several(time_us):
    """Other test workers share the GPU, and their time slices of about 2 ms only ever add to a time.

    Some measurement escapes them all only if it fits in one slice, so 24 calls must take under a millisecond.
    """
    return min(time_us() for _ in range(7))


def spin_us(cycles):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(cycles)
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@pytest.mark.gpu
@pytest.mark.parametrize("clock", Clock)
def test_a_spin_gets_its_own_time(clock):
    """A long spin between two events gives the GPU's frequency, without any of the clocks."""
    cycles, times_longer = 64_000, 16
    expected_us = least_of_several(lambda: spin_us(times_longer * cycles)) / times_longer
    us = least_of_several(lambda: time_by(clock, [functools.partial(torch.cuda._sleep, cycles)])[0])
    assert 0.8 * expected_us < us < 1.25 * expected_us


@pytest.mark.gpu
@pytest.mark.parametrize("clock", Clock)
def test_a_short_kernel_is_checked_and_gets_a_few_microseconds(clock):
    x = torch.randn(1 << 16, device=GPU)
    with timing.using(clock):
        found = measure(lambda: [x.neg], GPU, each_element_within(-x, 1e-6))
    assert (found.problem, found.error) == (None, 0)
    assert 0.2 < found.us < 20


@pytest.mark.gpu
@pytest.mark.parametrize("clock", Clock)
def test_the_read_floor_grows_with_the_bytes(clock):
    with timing.using(clock):
        small, large = (least_of_several(functools.partial(timing.read_floor_us, mib << 20, GPU)) for mib in (24, 96))
    assert 2 < large / small < 5
