"""A model's own forward pass, which waits at each of its layers for the caller to run that layer.

Each pass has a thread, because nothing else can suspend a function that somebody else wrote. Only one thread runs at a
time. Whatever the model does between its layers therefore happens as usual, for any architecture.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

Forward = Callable[..., Any]


class Abandoned(BaseException):
    """Unwinds a forward whose result is not needed. No model's `except Exception` catches it."""


@dataclass(frozen=True)
class Call:
    layer: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextlib.contextmanager
def replacing(entries: Iterable[tuple[MutableMapping[str, Any], str, Any]]) -> Iterator[None]:
    """Gives each mapping's key another value for a while."""
    with contextlib.ExitStack() as stack:
        for mapping, key, value in entries:
            if key in mapping:
                stack.callback(mapping.__setitem__, key, mapping[key])
            else:
                stack.callback(mapping.pop, key)
            mapping[key] = value
        yield


def with_forwards(forwards: Mapping[torch.nn.Module, Forward]) -> contextlib.AbstractContextManager[None]:
    return replacing((vars(module), "forward", forward) for module, forward in forwards.items())


class ForwardPass(threading.Thread):
    """It stands at the layer of `call`, or has ended with `result` if that is None."""

    def __init__(self, forward: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._forward, self._is_inference = forward, torch.is_inference_mode_enabled()
        self._outputs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stops: queue.SimpleQueue[Call | BaseException | None] = queue.SimpleQueue()
        self.call: Call | None = None
        self.result: Any = None

    def run(self) -> None:
        # Each pass would otherwise keep a team of OpenMP threads. Reading first applies the default, which is lazy.
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        try:
            with torch.inference_mode(self._is_inference), torch.no_grad():
                self.result = self._forward()
            self._stops.put(None)
        except BaseException as error:
            self._stops.put(error)

    def wait_at(self, call: Call) -> Any:
        self._stops.put(call)
        if (output := self._outputs.get()) is Abandoned:
            raise Abandoned
        return output

    def begin(self) -> None:
        """Runs to the first layer."""
        threads = torch.get_num_threads()
        try:
            self.start()
            self._await_stop()
        finally:
            torch.set_num_threads(threads)  # The setting in `run` is also the default of later threads.

    def call_to(self, layer: torch.nn.Module) -> Call | None:
        return self.call if self.call is not None and self.call.layer is layer else None

    def advance(self, output: Any) -> None:
        """Runs on to the next layer, given the `output` of the one at which it stands."""
        self._outputs.put(output)
        self._await_stop()

    def _await_stop(self) -> None:
        if isinstance(stop := self._stops.get(), BaseException):
            raise stop
        self.call = stop

    def close(self) -> None:
        if self.is_alive():
            self._outputs.put(Abandoned)
            self.join()
        self.call = self.result = None
        while not self._stops.empty():
            self._stops.get()  # An exception holds the frames, and with them the activations.


def _wait_or_run(layer: torch.nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    return thread.wait_at(Call(layer, args, kwargs)) if isinstance(thread, ForwardPass) else forward(*args, **kwargs)


def waiting_at(layers: Iterable[torch.nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Makes every `ForwardPass` wait at these modules. In other threads they run as before."""
    return with_forwards({layer: functools.partial(_wait_or_run, layer, layer.forward) for layer in layers})
