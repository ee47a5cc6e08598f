"""What the operations ask of a back end.

`linear` and `moe` run in two steps. `bind_linear` or `bind_moe` sees a description of the operands, once, and does all
the planning. The function that it returns sees only the operands, on every call that fits the description.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from fp4kit.backends.gates import Gate, result_columns
from fp4kit.formats.indexing import AnyPacked
from fp4kit.formats.layouts import Layout
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.spec import FORMATS, Format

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
    """A `PackedTensor`, seen as `[batch, rows, columns]`.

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
    """`out[batch, m, n] = quantized(x)[batch, m, k] @ weight[batch, n, k].T + bias`, valid and with no empty axis.

    A gate takes those n float32 values of each token, and makes the `columns` that are stored.
    """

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
    gate: Gate | None = None
    # The gate rows and the up rows are two tensors, and `weight` describes each. There is no tensor scale and no bias.
    separate_up: bool = False

    @property
    def columns(self) -> int:
        """The width of `out`."""
        return result_columns(self.gate, self.n)

    @property
    def stored_rows(self) -> int:
        """The rows in each matrix that `weight` describes."""
        return self.n // 2 if self.separate_up else self.n

    @property
    def activation_format(self) -> Format | None:
        """The FP4 format in which x enters the GEMM, if any."""
        return self.x.format if isinstance(self.x, Packed) else FORMATS.get(self.activations or "")


class BoundLinear(Protocol):
    def __call__(
        self,
        x: torch.Tensor | PackedTensor,
        weight: PackedTensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        out: torch.Tensor,
        up: PackedTensor | None = None,
        /,
    ) -> None:
        """Each operand keeps the caller's shape, and can be viewed as the problem says. `up` is for `separate_up`."""


BindLinear = Callable[[LinearProblem], BoundLinear]
GroupOperands = tuple[PackedTensor, PackedTensor, torch.Tensor]
"""`(x, weight, out)`"""
BoundGroups = Callable[[Sequence[GroupOperands]], None]
"""Takes the operands of each of several problems. No `out` overlaps any other tensor."""


@dataclass(frozen=True)
class Projection:
    """One of the two GEMMs of every expert. The batch axis of `weight` and `bias` counts the experts."""

    n: int
    k: int
    weight: Packed
    bias: Dense | None = None
    input_scale_stride: int | None = None  # Between the experts' float32 input scales: 0 if they share one.


@dataclass(frozen=True)
class MoEProblem:
    """A mixture of experts as docs/moe.md defines it, valid and with no empty axis.

    A *slot* is one of a token's `top_k` choices. The slots' ids and weights are contiguous `[tokens, top_k]`, with no
    promise of alignment. The result is contiguous and aligned `[tokens, hidden]`, in the dtype of x.
    """

    device: torch.device
    tokens: int
    top_k: int
    experts: int
    x: Dense  # `[1, tokens, hidden]`.
    gate_up: Projection  # `[experts, 2 * intermediate, hidden]`, or half the rows for `SquaredReLU`.
    down: Projection  # `[experts, hidden, intermediate]`. Its format and layouts need not be those of `gate_up`.
    expert_id_dtype: torch.dtype  # int32 or int64.
    expert_weight_dtype: torch.dtype  # bfloat16, float16 or float32.
    gate: Gate
    activations: str | None = None

    @property
    def hidden(self) -> int:
        return self.down.n

    @property
    def intermediate(self) -> int:
        return self.down.k

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k


class MoEOperands(NamedTuple):
    x: torch.Tensor
    gate_up: PackedTensor
    down: PackedTensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    gate_up_input_scale: torch.Tensor | None = None
    down_input_scale: torch.Tensor | None = None


BoundMoE = Callable[[MoEOperands, torch.Tensor], None]
"""`(operands, out)`. It writes all of `out`, the rows of tokens that have no expert included."""


class Backend(Protocol):
    """A back end is a module with these functions. Their arguments have been validated and are not empty."""

    __name__: str

    def refusal(self, device: torch.device) -> str | None:
        """Why this back end cannot run on `device`, or None if it can."""

    def describe_plan(self, problem: LinearProblem | MoEProblem) -> str:
        """One line that says what will run."""

    def token_counts(self, problem: LinearProblem | MoEProblem, most: int) -> set[int]:
        """The numbers of tokens, up to `most`, for which to warm up a problem like this one."""

    def warm_up(self, problems: Sequence[LinearProblem | MoEProblem]) -> None:
        """Compiles and loads the kernels of problems that are all on one device."""

    def bind_linear(self, problem: LinearProblem) -> BoundLinear: ...

    def bind_moe(self, problem: MoEProblem) -> BoundMoE: ...

    def quantize(
        self, x: torch.Tensor, format: Format, recipe: str, tensor_scale: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Contiguous plain codes and scales of `x[batch, rows, k]`, and the tensor scale.

        A given `tensor_scale` is float32, has three axes and broadcasts against `[batch, rows, 1]`. Without one,
        NVFP4 derives a `[batch, 1, 1]` scale.
        """

    def dequantize(self, tensor: PackedTensor, dtype: torch.dtype) -> torch.Tensor:
        """`tensor` has one batch axis at most."""

    def prepare(self, tensor: AnyPacked) -> AnyPacked: ...


@runtime_checkable
class JoinsGroups(Protocol):
    """A back end has this too if it can run independent problems faster together than one by one."""

    __name__: str

    def bind_groups(self, problems: Sequence[LinearProblem]) -> BoundGroups:
        """Each has a packed x, no bias and no gate, and all are on one device."""

    def describe_groups(self, problems: Sequence[LinearProblem]) -> str:
        """One line that says what will run."""
