"""Calibrating each expert of a stack on the tokens that were routed to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fp4kit.backends.gates import gated
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.calibration.gptq import calibrate_matrices
from fp4kit.quantization.calibration.results import CalibratedWeight, input_scale_for
from fp4kit.quantization.calibration.statistics import NotCalibratedError, Statistics
from fp4kit.quantization.llama4 import is_llama4_stack
from fp4kit.quantization.stacks import BIAS, DOWN, gate_of, stack_of
from fp4kit.quantization.weights import stack_weights

_TOKENS_AT_ONCE = 4096


class RoutedTokens:
    """A stack's inputs in both models. They wait on the host, as all its experts' Hessians may not fit on a device."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._batches: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, arguments: Sequence[Any], dense_arguments: Sequence[Any], mask: torch.Tensor | None) -> None:
        x, dense_x = (each[0].flatten(0, -2) for each in (arguments, dense_arguments))
        copies = len(self._module.get_parameter(DOWN)) if is_llama4_stack(self._module) else 1
        is_used = torch.ones(len(x), dtype=torch.bool, device=x.device)
        if mask is not None and copies * len(mask) == len(x):
            is_used = mask.to(x.device).repeat(copies)
        if is_llama4_stack(self._module):
            # It is given every token once for each expert, times a score that is zero unless the router chose that one.
            ids = torch.arange(copies, device=x.device).repeat_interleave(len(x) // copies)[:, None]
            is_used &= x.any(-1)
            dense_x = torch.where(dense_x.any(-1, keepdim=True), dense_x, x)
        else:
            ids = arguments[1].reshape(len(x), -1)
        self._batches.append((torch.stack((x[is_used], dense_x[is_used]), 1).cpu(), ids[is_used].cpu()))

    def of(self, expert: int, device: torch.device) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yields batches of its tokens, each as the quantized model has them and as the dense one does."""
        chosen = [pairs[(ids == expert).any(-1)] for pairs, ids in self._batches]
        for pairs in torch.cat(chosen).split(_TOKENS_AT_ONCE) if chosen else ():
            yield pairs.to(device).float().unbind(1)


def calibrate_experts(
    module: torch.nn.Module, plain: Mapping[str, FP4Tensor], routed: RoutedTokens
) -> dict[str, CalibratedWeight]:
    """All the experts of a projection get one input scale, since a rare expert's few tokens say little of its range."""
    stack, gate = stack_of(module), gate_of(module)
    assert stack is not None
    assert gate is not None
    first, _ = stack.projections
    dense = {name: stack.oriented(module.get_parameter(name)) for name in stack.projections}
    biases, device = module._parameters.get(first + BIAS), dense[DOWN].device
    weights: dict[str, list[FP4Tensor]] = {name: [] for name in dense}
    maxima: dict[str, list[torch.Tensor]] = {name: [] for name in dense}
    fallbacks: dict[str, list[str]] = {name: [] for name in dense}

    def calibrate(name: str, expert: int, inputs: Iterator[Sequence[torch.Tensor]]) -> FP4Tensor:
        statistics, weight = Statistics(dense[name].shape[-1], device), plain[name][expert]
        for x, dense_x in inputs:
            statistics.add(x, dense_x - x)
        try:
            [weight] = calibrate_matrices([dense[name][expert]], [weight], statistics, drift_is_of_inputs=True)
        except NotCalibratedError as error:
            fallbacks[name].append(str(error))
        weights[name].append(weight)
        maxima[name].append(statistics.amax)
        return weight

    def intermediates(expert: int, gate_up: FP4Tensor) -> Iterator[Sequence[torch.Tensor]]:
        matrices = gate_up.dequantize(), dense[first][expert].float()
        bias = 0.0 if biases is None else biases[expert]
        for pair in routed.of(expert, device):
            yield [gated(gate, x @ matrix.T + bias) for x, matrix in zip(pair, matrices, strict=True)]

    for expert in range(stack.experts):
        calibrate(DOWN, expert, intermediates(expert, calibrate(first, expert, routed.of(expert, device))))
    return {
        name: CalibratedWeight(
            stack_weights(stack.experts, weights[name]), input_scale_for(maxima[name]), fallbacks[name]
        )
        for name in dense
    }
