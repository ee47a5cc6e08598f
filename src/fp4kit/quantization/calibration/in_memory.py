"""Calibrating a model that is in memory, on the caller's inputs."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from fp4kit.formats.spec import Format
from fp4kit.quantization.calibration.results import CalibratedWeight, describe_fallbacks
from fp4kit.quantization.calibration.running import map_tensors
from fp4kit.quantization.calibration.walk import Calibration

_MOST_INPUTS = 2048  # Each takes two threads.
_KINDS = "a tensor, a tuple of arguments or a mapping of keyword arguments"


def _checked(calibration: Iterable[Any]) -> list[Any]:
    if isinstance(calibration, (str, bytes, Mapping, torch.Tensor)) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration is a {type(calibration).__name__}; expected a list of inputs, each {_KINDS}")
    inputs = list(itertools.islice(calibration, _MOST_INPUTS + 1))
    if not inputs:
        raise ValueError("calibration is empty; expected inputs for the model")
    if len(inputs) > _MOST_INPUTS:
        raise ValueError(f"calibration has more than {_MOST_INPUTS} inputs; expected fewer, in larger batches")
    for index, each in enumerate(inputs):
        tensors: list[torch.Tensor] = []
        map_tensors(tensors.append, each)
        if not any(tensor.numel() for tensor in tensors):
            found = f"calibration[{index}] is a {type(each).__name__} with no tensor, or only empty ones"
            raise TypeError(f"{found}; expected {_KINDS}, as a tokenizer gives with return_tensors='pt'")
    return inputs


def calibrate_model(
    model: torch.nn.Module, siblings: Sequence[Sequence[str]], format: Format, recipe: str, calibration: Iterable[Any]
) -> dict[str, CalibratedWeight]:
    """Returns each weight by its key in the state dict, and warns of those that were only rounded."""
    inputs = _checked(calibration)
    if any(each.is_meta for each in model.parameters()):
        raise ValueError("model has parameters on the meta device; expected all its weights, to calibrate it")
    results = dict(Calibration(model, siblings, format, recipe).run(inputs)) if siblings else {}
    if lines := describe_fallbacks({key.removesuffix(".weight"): each.fallbacks for key, each in results.items()}):
        warnings.warn(f"not calibrated, but rounded by {recipe}: {'; '.join(lines)}", stacklevel=3)
    return results
