"""Three clocks on a GPU and wall time on a CPU, all over cold weights; host time, and the read floor."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

import torch

from fp4kit.bench.harness.machine import last_cache_bytes

T = TypeVar("T")

MIN_GRAPH_CALLS = 24
REPLAYS = 9
WARM_REPLAYS = 2
COLD_L2_MULTIPLE = 3
MAX_COPIES = 512  # This bounds the size of a graph for tiny weights.
HEAD_START_CYCLES = 300_000
CPU_SECONDS = 0.25

ISOLATED_CALLS = 25
FLUSH_BYTES = 256 << 20
MIN_SPIN_CYCLES = 1 << 20
MAX_SPIN_CYCLES = 1 << 28  # This is over a tenth of a second, which no host needs to launch a call.

HOST_BATCHES = 15
HOST_BATCH_CALLS = 100  # These are few enough that the launch queue never fills and blocks the host.

VECTOR_BYTES = 16


class Clock(enum.Enum):
    """What surrounds a call on a GPU while it is timed."""

    BACK_TO_BACK = "back-to-back"
    BETWEEN = "between"
    ISOLATED = "isolated"


_clock = ContextVar("clock", default=Clock.BACK_TO_BACK)


@contextlib.contextmanager
def using(clock: Clock) -> Iterator[None]:
    """Sets the clock for all that is timed inside, so that no contender can get another one than its rivals."""
    token = _clock.set(clock)
    try:
        yield
    finally:
        _clock.reset(token)


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def cold_copies(nbytes: int, device: torch.device | None = None) -> int:
    """How many copies of a weight to rotate through, so that each has left the cache when its turn comes again."""
    cold_bytes = COLD_L2_MULTIPLE * last_cache_bytes(device or default_device())
    return min(max(math.ceil(cold_bytes / nbytes), 2), MAX_COPIES)


def cold_clones(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor] + [tensor.clone() for _ in range(cold_copies(tensor.nbytes, tensor.device) - 1)]


def time_calls(calls: Sequence[Callable[[], T]], device: torch.device) -> tuple[float, T]:
    """Microseconds per call, and what the last timed call returned. Each of `calls` reads its own weight."""
    if device.type != "cuda":
        return _time_on_cpu(calls)
    with torch.cuda.device(device):
        if _clock.get() is Clock.BETWEEN:
            return _time_between(calls, device)
        if _clock.get() is Clock.ISOLATED:
            return _time_isolated(calls, device)
        return _time_in_graph(calls)


def graph_us(
    calls: Sequence[Callable[[], object]], *, least_calls: int = MIN_GRAPH_CALLS, replays: int = REPLAYS
) -> float:
    """Microseconds per call on the current GPU, back to back."""
    return _time_in_graph(calls, least_calls, replays)[0]


def host_us(call: Callable[[], object], device: torch.device) -> float:
    """Microseconds until an eager call returns, without waiting for the GPU."""
    call()
    batches = []
    for _ in range(HOST_BATCHES):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(HOST_BATCH_CALLS):
            call()
        batches.append(time.perf_counter() - start)
    synchronize(device)
    return statistics.median(batches) * 1e6 / HOST_BATCH_CALLS


def read_floor_us(nbytes: int, device: torch.device) -> float:
    """The time of a kernel that only reads `nbytes` once."""
    vectors = math.ceil(nbytes / VECTOR_BYTES)
    buffers = cold_clones(torch.randint(256, (vectors * VECTOR_BYTES,), dtype=torch.uint8, device=device))
    if device.type != "cuda" or torch.version.hip:
        return time_calls([buffer.view(torch.int64).sum for buffer in buffers], device)[0]

    # A CPU build of torch has no CUDA bindings.
    from fp4kit.backends.cuda.jit.launcher import Launcher
    from fp4kit.bench.harness.read_floor import POINTERS, read_floor_launch

    sink = torch.zeros(1, dtype=torch.int32, device=device)
    launch = Launcher(read_floor_launch(vectors), POINTERS, sink.device)
    calls = [functools.partial(launch, buffer.data_ptr(), sink.data_ptr()) for buffer in buffers]
    return time_calls(calls, device)[0]


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """One stream serves all captures, because cuBLAS keeps a workspace for every stream that it sees."""
    return torch.cuda.Stream(device_index)


def _time_in_graph(
    calls: Sequence[Callable[[], T]], least_calls: int = MIN_GRAPH_CALLS, replays: int = REPLAYS
) -> tuple[float, T]:
    stream = _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:  # Compiling and allocating workspaces must not happen during the capture.
            call()
    torch.cuda.synchronize()

    captured = list(calls) * math.ceil(least_calls / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for call in captured[:-1]:
            call()
        result = captured[-1]()
    times = [_replay_us(graph) for _ in range(WARM_REPLAYS + replays)]
    return statistics.median(times[WARM_REPLAYS:]) / len(captured), result


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    # The GPU spins while the host submits the graph, so that it never waits for the host between the events.
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _time_between(calls: Sequence[Callable[[], T]], device: torch.device) -> tuple[float, T]:
    """An ordinary kernel before each call waits for all of the call before it, so that no two calls overlap."""
    spacer = functools.partial(torch.zeros(1, device=device).add_, 1)

    def after_spacer(call: Callable[[], T]) -> T:
        spacer()
        return call()

    spacer_us, _ = _time_in_graph([spacer] * len(calls))  # Both graphs must spread their launch over as many calls.
    us, result = _time_in_graph([functools.partial(after_spacer, call) for call in calls])
    if us <= spacer_us:
        raise RuntimeError(f"the spacer took {spacer_us:.2f} µs alone, and {us:.2f} µs with the call")
    return us - spacer_us, result


def _time_isolated(calls: Sequence[Callable[[], T]], device: torch.device) -> tuple[float, T]:
    """Times one eager call at a time, after overwriting the L2. The GPU spins while the host launches the call."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)
    for call in calls:
        call()
    times: list[float] = []
    spin = MIN_SPIN_CYCLES
    while spin <= MAX_SPIN_CYCLES:
        call = calls[len(times) % len(calls)]
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        torch.cuda._sleep(spin)
        start.record()
        result = call()
        end.record()
        host_was_late = start.query()
        end.synchronize()
        if host_was_late:  # The GPU may have waited for the host between the events, so this time does not count.
            spin *= 2
            continue
        times.append(start.elapsed_time(end) * 1e3)
        if len(times) == WARM_REPLAYS + ISOLATED_CALLS:
            return statistics.median(times[WARM_REPLAYS:]), result
    raise RuntimeError("the call did not return while the GPU spun, so its time would include the host's")


def _time_on_cpu(calls: Sequence[Callable[[], T]]) -> tuple[float, T]:
    seconds: list[float] = []
    while True:
        call = calls[(len(seconds) + 1) % len(calls)]  # The check has just brought the first weight into the cache.
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
        if len(seconds) == MIN_GRAPH_CALLS or sum(seconds) > CPU_SECONDS:
            return statistics.median(seconds) * 1e6, result
