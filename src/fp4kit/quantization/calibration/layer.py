"""Calibrating the linear layers and experts within one of a model's layers, in the order in which they run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.calibration.experts import RoutedTokens, calibrate_experts
from fp4kit.quantization.calibration.gptq import calibrate_matrices
from fp4kit.quantization.calibration.passes import Call, with_forwards
from fp4kit.quantization.calibration.results import CalibratedWeight, decoded, input_scale_for
from fp4kit.quantization.calibration.running import Module, Runner, floats_in, silenced
from fp4kit.quantization.calibration.statistics import NotCalibratedError, Statistics, relative_to
from fp4kit.quantization.stacks import stack_of

_LINEARITY = 0.05  # bfloat16 rounds the residual by far less than this share of the probe.


def _tokens(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1]).float()


class Batch(NamedTuple):
    call: Call
    dense_call: Call  # The same input's, in the dense model.
    mask: torch.Tensor | None  # For each token, whether it is more than padding.

    def unpadded(self, tokens: torch.Tensor) -> torch.Tensor:
        """Rows that are not the input's tokens, such as an image's patches, all stay."""
        if self.mask is None or len(self.mask) != len(tokens):
            return tokens
        return tokens[self.mask.to(tokens.device)]


@dataclass(frozen=True)
class LayerCalibration:
    runner: Runner
    batches: Sequence[Batch]
    # This holds the decoded weights of the modules that are done, and grows.
    weights: dict[tuple[Module, str], torch.Tensor]

    def run(self, plain: Mapping[Module, Mapping[str, FP4Tensor]]) -> Iterator[tuple[Module, str, CalibratedWeight]]:
        """`plain` has the modules to calibrate, and their weights as the recipe rounds them."""
        groups = self._groups(list(plain))
        for position, group in enumerate(groups):
            if stack_of(group[0]):
                results = [(group[0], *each) for each in self._experts(group[0], plain[group[0]]).items()]
            else:
                later = [module for each in groups[position + 1 :] for module in each]
                weights = self._linears(group, [plain[module]["weight"] for module in group], later)
                results = [(module, "weight", each) for module, each in zip(group, weights, strict=True)]
            for module, name, result in results:
                self.weights[module, name] = decoded(module, name, result.weight)
            yield from results

    def _groups(self, modules: list[Module]) -> list[list[Module]]:
        """Linear layers that are given the same tensor share their statistics. Names would not prove that they are."""
        seen: Mapping[Module, tuple[object, ...]] = {}
        if self.batches and modules:
            seen, _ = self.runner.observe(self.batches[0].call, self.weights, modules, to_the_end=True)
        groups: dict[int, list[Module]] = {}
        for module in (*seen, *(each for each in modules if each not in seen)):
            has_shared_input = module in seen and not stack_of(module)
            groups.setdefault(id(seen[module][0] if has_shared_input else module), []).append(module)
        return list(groups.values())

    def _residual_gain(self, linear: Module) -> float | None:
        """The factor with which the output of `linear` is added to the hidden states, if nothing else happens to it.

        Architectures do not declare this, so it adds a probe to that output and looks for it in the result.
        """
        call, forward = self.batches[0].call, linear.forward
        seen, hidden = self.runner.observe(call, self.weights, [linear], to_the_end=True)
        if not seen or hidden is None or hidden.shape[-1] != linear.out_features:
            return None
        if hidden.shape[:-1].numel() != seen[linear][0].shape[:-1].numel():
            return None
        probe = hidden.roll(1, -1)
        with with_forwards({linear: lambda x: forward(x) + probe.reshape(*x.shape[:-1], -1).to(x)}):
            _, probed = self.runner.observe(call, self.weights, [], to_the_end=True)
        assert probed is not None
        change, probe = probed.float() - hidden, probe.float()
        gain = (change * probe).sum() / probe.square().sum()
        return gain.item() if (change - gain * probe).norm() < _LINEARITY * change.norm() else None

    def _statistics(self, linear: Module, gain: float | None) -> Statistics:
        """With a `gain` the drift is that of the hidden states, and otherwise that of the inputs of `linear`."""
        weight = linear.get_parameter("weight")
        statistics = Statistics(weight.shape[1], weight.device)
        for batch in self.batches:
            seen, hidden = self.runner.observe(batch.call, self.weights, [linear], to_the_end=gain is not None)
            if not seen or not seen[linear][0].numel():
                continue
            dense_seen, dense_hidden = self.runner.observe(batch.dense_call, {}, [linear], to_the_end=gain is not None)
            inputs, drift, factors = seen[linear][0], None, None
            x = batch.unpadded(_tokens(inputs))
            # Where a router picks some of the tokens, the two models' rows need not be of the same ones.
            given = floats_in((batch.call.args, batch.call.kwargs))
            sees_all = any(each.shape[:-1].numel() == inputs.shape[:-1].numel() for each in given)
            if sees_all and gain is not None and hidden is not None and dense_hidden is not None:
                states = batch.unpadded(_tokens(dense_hidden))
                drift, factors = (states - batch.unpadded(_tokens(hidden))) / gain, relative_to(states)
            elif sees_all and gain is None and dense_seen and dense_seen[linear][0].shape == inputs.shape:
                drift = batch.unpadded(_tokens(dense_seen[linear][0])) - x
            statistics.add(x, drift, factors)
        return statistics

    def _linears(self, group: list[Module], plain: list[FP4Tensor], later: list[Module]) -> list[CalibratedWeight]:
        with silenced(later):  # The layer's result is then the residual as it stands after this group.
            gain = self._residual_gain(group[0]) if self.batches and len(group) == 1 else None
            statistics = self._statistics(group[0], gain)
        input_scale = input_scale_for([statistics.amax])
        try:
            dense = [module.get_parameter("weight") for module in group]
            weights = calibrate_matrices(dense, plain, statistics, drift_is_of_inputs=gain is None)
        except NotCalibratedError as error:
            return [CalibratedWeight(each, input_scale, [str(error)]) for each in plain]
        return [CalibratedWeight(each, input_scale) for each in weights]

    def _experts(self, module: Module, plain: Mapping[str, FP4Tensor]) -> dict[str, CalibratedWeight]:
        routed = RoutedTokens(module)
        for call, dense_call, mask in self.batches:
            seen, _ = self.runner.observe(call, self.weights, [module], to_the_end=False)
            dense_seen, _ = self.runner.observe(dense_call, {}, [module], to_the_end=False)
            if seen:
                routed.add(seen[module], dense_seen.get(module, seen[module]), mask)
        return calibrate_experts(module, plain, routed)
