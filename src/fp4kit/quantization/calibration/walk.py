"""Calibrating a model a layer at a time.

Each input goes through the model twice at once: with the weights that have been calibrated so far, and with the dense
ones. All these passes wait at a layer while it is calibrated. Held-out inputs come along, with a third pass on plainly
rounded weights, and add nothing to the statistics.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fp4kit.formats.spec import Format
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.calibration.layer import Batch, LayerCalibration
from fp4kit.quantization.calibration.passes import ForwardPass, waiting_at
from fp4kit.quantization.calibration.results import CalibratedWeight, decoded
from fp4kit.quantization.calibration.running import Module, Runner, Weights, map_tensors
from fp4kit.quantization.evaluation import kl_divergence
from fp4kit.quantization.layers import weights_of
from fp4kit.quantization.stacks import stack_of
from fp4kit.quantization.weights import quantize_weights

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def layers_of(module: Module, wanted: Collection[Module]) -> Iterator[Module]:
    """The parts that run one at a time: the items of each outermost list with a wanted module, or that module alone."""
    if module in wanted:
        yield module
    elif any(each in wanted for each in module.modules()):
        for child in module.children():
            if isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS):
                yield child
            else:
                yield from layers_of(child, wanted)


def _forward(model: Module, inputs: Any) -> Any:
    device = next(each.device for each in model.parameters() if not each.is_meta)
    inputs = map_tensors(lambda each: each.to(device, copy=True), inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, (tuple, list)) else model(inputs)


def _padding_mask(inputs: Any) -> torch.Tensor | None:
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    return mask.flatten().bool() if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None


def _close(passes: list[ForwardPass]) -> None:
    for each in passes:
        each.close()


@contextlib.contextmanager
def _repeatable(model: Module) -> Iterator[None]:
    """Each layer runs many times on the same call, which dropout or a cache would turn into different results."""
    modules = list(model.modules())
    settings = [(module, "training") for module in modules if module.training]
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    settings += [(config, "use_cache") for config in configs.values() if getattr(config, "use_cache", False)]
    with contextlib.ExitStack() as stack:
        for owner, name in settings:
            stack.callback(setattr, owner, name, True)
            setattr(owner, name, False)
        yield


@dataclass
class Calibration:
    """It changes nothing in the model.

    Args:
        siblings: the names of the linear layers and stacks to quantize, as `sibling_groups` gives them.
        recipe: for what cannot be calibrated, and for the comparison.
        device: where the layers run, if the rest of the model stays on the host.
        holding: gives the context in which a layer's weights are on that device.
        head: a language model's last layer, which only held-out inputs need.
    """

    model: Module
    siblings: Sequence[Sequence[str]]
    format: Format
    recipe: str
    device: torch.device | None = None
    holding: Callable[[Module], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    head: Module | None = None
    # Each held-out input's KL divergence from the dense model, calibrated and plainly rounded.
    divergences: list[tuple[float, float]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._names = {self.model.get_submodule(name): name for group in self.siblings for name in group}
        self._groups = {name: group for group in self.siblings for name in group}
        self._runner = Runner(self.device)
        # A model may run a layer again, so these are kept, on the host.
        self._done: dict[tuple[Module, str], CalibratedWeight] = {}
        wanted = {*self._names, *([] if self.head is None else [self.head])}
        self.layers = list(dict.fromkeys(layers_of(self.model, wanted)))

    def run(
        self, inputs: Sequence[Any], held_out: Sequence[Any] = ()
    ) -> Generator[tuple[str, CalibratedWeight], None, None]:
        """Yields each weight by its key in the state dict. Close the generator if you leave it early."""
        self._masks = [_padding_mask(each) for each in inputs]
        with contextlib.ExitStack() as stack:
            stack.enter_context(_repeatable(self.model))
            stack.enter_context(waiting_at(self.layers))

            def start(each: Any) -> ForwardPass:
                started = stack.enter_context(
                    contextlib.closing(ForwardPass(functools.partial(_forward, self.model, each)))
                )
                started.begin()
                return started

            samples = [[start(each) for _ in ("calibrated", "dense")] for each in inputs]
            tests = [[start(each) for _ in ("calibrated", "dense", "plain")] for each in held_out]
            positions = {layer: position for position, layer in enumerate(self.layers)}
            while waiting := [each.call.layer for passes in (*samples, *tests) for each in passes if each.call]:
                yield from self._visit(min(waiting, key=positions.__getitem__), samples, tests)
        for layer in self.layers:
            if self._pending(layer):
                yield from self._visit(layer, [], [])

    def _modules(self, layer: Module) -> list[Module]:
        return [module for module in layer.modules() if module in self._names]

    def _pending(self, layer: Module) -> list[Module]:
        return [module for module in self._modules(layer) if (module, weights_of(module)[0]) not in self._done]

    def _plain(self, modules: list[Module]) -> dict[Module, dict[str, FP4Tensor]]:
        """Their weights as they would be without calibration, where siblings get their shared tensor scale."""
        plain: dict[Module, dict[str, FP4Tensor]] = {}
        for module in modules:
            if module not in plain:
                group = [self.model.get_submodule(name) for name in self._groups[self._names[module]]]
                dense = [each.get_parameter(own) for each in group for own in weights_of(each)]
                packed = iter(quantize_weights(dense, stack_of(module), self.format, self.recipe))
                plain |= {each: {own: next(packed) for own in weights_of(each)} for each in group}
        return {module: plain[module] for module in modules}

    @torch.no_grad()
    def _visit(
        self, layer: Module, samples: list[list[ForwardPass]], tests: list[list[ForwardPass]]
    ) -> list[tuple[str, CalibratedWeight]]:
        with self.holding(layer):
            plain = self._plain(self._modules(layer))
            weights = {key: decoded(*key, each.weight) for key, each in self._done.items() if key[0] in plain}
            results = self._calibrate(layer, samples, plain, weights)
            is_finished = layer is self.head or not any(map(self._pending, self.layers))
            for passes in samples:
                if is_finished:
                    _close(passes)
                else:
                    self._go_through(layer, passes, (weights, {}))
            if tests:
                rounded = {(each, own): decoded(each, own, plain[each][own]) for each in plain for own in plain[each]}
                for passes in tests:
                    self._go_through(layer, passes, (weights, {}, rounded))
                    if all(each.result is not None for each in passes):
                        self._compare(passes)
        return results

    def _calibrate(
        self,
        layer: Module,
        samples: list[list[ForwardPass]],
        plain: Mapping[Module, Mapping[str, FP4Tensor]],
        weights: dict[tuple[Module, str], torch.Tensor],
    ) -> list[tuple[str, CalibratedWeight]]:
        """Adds the decoded results to `weights`."""
        calls = [[each.call_to(layer) for each in passes] for passes in samples]
        batches = [Batch(a, b, mask) for (a, b), mask in zip(calls, self._masks, strict=False) if a and b]
        calibration = LayerCalibration(self._runner, batches, weights)
        results = []
        for module, own, result in calibration.run({module: plain[module] for module in self._pending(layer)}):
            self._done[module, own] = result.to("cpu")
            results.append((f"{self._names[module]}.{own}", self._done[module, own]))
        return results

    def _go_through(self, layer: Module, passes: list[ForwardPass], weights: Sequence[Weights]) -> None:
        for each, own_weights in zip(passes, weights, strict=True):
            if call := each.call_to(layer):
                each.advance(self._runner.finish(call, own_weights))

    def _compare(self, passes: list[ForwardPass]) -> None:
        ours, dense, plain = (each.result.logits.flatten(0, -2).to(self.device) for each in passes)
        self.divergences.append((kl_divergence(dense, ours), kl_divergence(dense, plain)))
        _close(passes)
