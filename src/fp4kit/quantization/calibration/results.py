"""What calibration gives for a weight."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fp4kit.formats.recipes import nvfp4_tensor_scale
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.layers import summary
from fp4kit.quantization.stacks import stack_of


@dataclass(frozen=True)
class CalibratedWeight:
    weight: FP4Tensor
    input_scale: torch.Tensor | None = None  # For NVFP4 activations. It is None if no finite input was seen.
    fallbacks: Sequence[str] = ()  # Each matrix that was only rounded has its reason here.

    def to(self, device: torch.device | str) -> CalibratedWeight:
        scale = None if self.input_scale is None else self.input_scale.to(device)
        return replace(self, weight=self.weight.to(device), input_scale=scale)


def input_scale_for(maxima: Iterable[torch.Tensor]) -> torch.Tensor | None:
    usable = [each for each in maxima if 0 < each < torch.inf]
    # Checkpoints store the reciprocal, which must be finite too.
    return nvfp4_tensor_scale(torch.stack(usable).amax()).clamp(min=torch.finfo(torch.float32).tiny) if usable else None


def decoded(module: torch.nn.Module, name: str, weight: FP4Tensor) -> torch.Tensor:
    """What stands in for the module's parameter of that name."""
    dense, stack = module.get_parameter(name), stack_of(module)
    values = weight.to(dense.device).dequantize(dense.dtype)
    return stack.oriented(values).contiguous() if stack else values


def describe_fallbacks(fallbacks: Mapping[str, Sequence[str]]) -> list[str]:
    """Gives a line for each reason, from those of each weight by its name."""
    names: dict[str, list[str]] = collections.defaultdict(list)
    for name, reasons in fallbacks.items():
        for reason in reasons:
            names[reason].append(name)
    return [
        f"{len(each)} {'matrix' if len(each) == 1 else 'matrices'} in {summary(list(dict.fromkeys(each)))} ({reason})"
        for reason, each in names.items()
    ]
