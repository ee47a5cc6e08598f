"""What the operations ask of a back end.

`linear` runs in two steps. `bind_linear` sees a description of the operands, once, and does all the
planning. The function that it returns sees only the operands, on every call that fits the description.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from fp4kit.formats.layouts import Layout
from fp4kit.formats.spec import FORMATS, Format
from fp4kit.formats.tensor import FP4Tensor

Strides = tuple[int, int, int]
"""Elements between neighbouring batch entries, rows and columns; 0 along an axis that broadcasts."""


@dataclass(frozen=True)
class Dense:
    """A float operand, seen as `[batch, rows, columns]`."""

    dtype: torch.dtype
    strides: Strides
    aligned: bool  # The first element lies on a 16-byte boundary.


@dataclass(frozen=True)
class Packed:
    """An `FP4Tensor`, seen as `[batch, rows, columns]`.

    Strides count bytes. In any layout but "plain" each matrix is contiguous, and only the batch stride matters.
    """

    format: Format
    code_layout: Layout
    scale_layout: Layout
    code_strides: Strides
    scale_strides: Strides
    tensor_scale_strides: Strides | None
    aligned: bool  # Codes and scales both start on a 16-byte boundary.


@dataclass(frozen=True)
class LinearProblem:
    """`out[batch, m, n] = round(x)[batch, m, k] @ weight[batch, n, k].T + bias`, valid and with no empty axis."""

    device: torch.device
    batch: int
    m: int
    n: int
    k: int
    x: Dense | Packed
    weight: Packed
    out: Dense
    bias: Dense | None = None
    activations: str | None = None
    input_scale_strides: Strides | None = None  # Float32, against `[batch, m, 1]`.

    @property
    def activation_format(self) -> Format | None:
        """The FP4 format in which x enters the product, if any."""
        return self.x.format if isinstance(self.x, Packed) else FORMATS.get(self.activations or "")


BoundLinear = Callable[
    [torch.Tensor | FP4Tensor, FP4Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor], None
]
"""`(x, weight, bias, input_scale, out)`. Each keeps the caller's shape, and can be viewed as the problem says."""


class Backend(Protocol):
    """A back end is a module with these functions. Their arguments have been validated and are not empty."""

    def refusal(self, device: torch.device) -> str | None:
        """Why this back end cannot run on `device`, or None if it can."""

    def bind_linear(self, problem: LinearProblem) -> BoundLinear: ...

    def quantize(
        self, x: torch.Tensor, format: Format, recipe: str, tensor_scale: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Contiguous plain codes and scales of `x[batch, rows, k]`, and the tensor scale.

        A given `tensor_scale` is float32, has three axes and broadcasts against `[batch, rows, 1]`. Without one,
        NVFP4 derives a `[batch, 1, 1]` scale.
        """

    def dequantize(self, tensor: FP4Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`tensor` has one batch axis at most."""

    def prepare(self, tensor: FP4Tensor) -> FP4Tensor: ...
