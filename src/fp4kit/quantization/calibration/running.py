"""Running one of a model's layers on a recorded call, whole or in part, with other weights."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from fp4kit.quantization.calibration.passes import Abandoned, Call, replacing, with_forwards

Module = torch.nn.Module
Weights = Mapping[tuple[Module, str], torch.Tensor]
"""Stand-ins for parameters, by their module and their name in it."""


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Copies the containers too. torch's pytrees would pass over the `UserDict`s in which layers share state."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, each in value.items():
            mapped[key] = map_tensors(function, each)
        return mapped
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))([map_tensors(function, each) for each in value])
    return value


def floats_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from floats_in(each)


def _zeros(module: Module, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    width = module.out_features if isinstance(module, torch.nn.Linear) else x.shape[-1]
    return x.new_zeros((*x.shape[:-1], width))


def silenced(modules: Collection[Module]) -> contextlib.AbstractContextManager[None]:
    """These linear layers and stacks of experts give zeros, at no cost."""
    return with_forwards({module: functools.partial(_zeros, module) for module in modules})


@dataclass(frozen=True)
class Runner:
    device: torch.device | None  # Where the layers run, if not where the rest of the model does.

    def _run(self, call: Call, weights: Weights) -> tuple[Any, Any]:
        """Returns the output and the arguments. It runs on copies of those, which a layer may change."""
        args, kwargs = map_tensors(
            lambda each: each.to(self.device or each.device, copy=True), (call.args, call.kwargs)
        )
        with replacing((module._parameters, name, weight) for (module, name), weight in weights.items()):
            return call.layer.forward(*args, **kwargs), (*args, *kwargs.values())

    def finish(self, call: Call, weights: Weights) -> Any:
        """The output, for the model to go on with. What the layer put in a mapping reaches later layers too."""
        output, arguments = self._run(call, weights)
        given = (*call.args, *call.kwargs.values())
        home = next((each.device for each in floats_in(given)), None) if self.device else None
        bring_back = functools.partial(map_tensors, lambda each: each.to(home or each.device))
        for original, changed in zip(given, arguments, strict=True):
            if isinstance(original, MutableMapping):
                for key, value in changed.items():
                    original[key] = bring_back(value)
        return bring_back(output)

    def observe(
        self, call: Call, weights: Weights, modules: Collection[Module], *, to_the_end: bool
    ) -> tuple[dict[Module, tuple[Any, ...]], torch.Tensor | None]:
        """The arguments of each module's first call, in the order of those calls, and the layer's hidden states.

        Unless it is to run to the end, it stops at the first of the modules.
        """
        seen: dict[Module, tuple[Any, ...]] = {}

        def record(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            seen.setdefault(module, (*args, *kwargs.values()))
            if not to_the_end:
                raise Abandoned
            return forward(*args, **kwargs)

        recording = with_forwards({module: functools.partial(record, module, module.forward) for module in modules})
        with recording, contextlib.suppress(Abandoned):
            return seen, next(floats_in(self._run(call, weights)[0]), None)
        return seen, None
