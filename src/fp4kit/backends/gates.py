"""The gates of `linear` and `moe`, and their definitions in PyTorch.

Each tells the back ends its `_name`, how many rows of the weight make one result, and whether those lie in two halves.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from fp4kit.formats.checks import check_choice

_FLOAT32_GREATEST = torch.finfo(torch.float32).max
_GELU_SLOPE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True)
class SwiGLU:
    """`(up + up_offset) * gate * sigmoid(alpha * gate)`. gpt-oss uses `SwiGLU(1.702, 7.0, 1.0, True)`.

    Args:
        alpha: 1 gives SiLU.
        limit: if given, `gate` is first capped at it, and `up` clamped to `[-limit, limit]`.
        up_offset: added to `up` after the clamp.
        interleaved: gate and up rows alternate, gate first. Otherwise all the gate rows come first.
    """

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False

    _name: ClassVar[str] = "swiglu"
    _rows_per_result: ClassVar[int] = 2

    @property
    def _has_halves(self) -> bool:
        return not self.interleaved

    def __post_init__(self) -> None:
        for name in ("alpha", "up_offset") if self.limit is None else ("alpha", "limit", "up_offset"):
            value = getattr(self, name)
            if not isinstance(value, (int, float)) or isinstance(value, bool):
                raise TypeError(f"{name} is a {type(value).__name__}; expected a number")
            if not -_FLOAT32_GREATEST <= value <= _FLOAT32_GREATEST:
                raise ValueError(f"{name} is {value}; expected a finite number that float32 can hold")
            object.__setattr__(self, name, float(value))
        if self.limit is not None and self.limit <= 0:
            raise ValueError(f"limit is {self.limit}; expected a positive number or None")
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"interleaved is a {type(self.interleaved).__name__}; expected a bool")


@dataclass(frozen=True)
class GeGLU:
    """`up * gelu(gate)`, as in Gemma 4. All the gate rows come first.

    Args:
        approximate: "tanh" or "none", as in `torch.nn.functional.gelu`.
    """

    approximate: str = "tanh"

    _name: ClassVar[str] = "geglu"
    _rows_per_result: ClassVar[int] = 2
    _has_halves: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_choice("approximate", self.approximate, ("tanh", "none"))


@dataclass(frozen=True)
class SquaredReLU:
    """`max(up, 0) ** 2`, as in Nemotron-H. There are no gate rows, so `gate_up` is `[E, I, H]`."""

    _name: ClassVar[str] = "relu2"
    _rows_per_result: ClassVar[int] = 1
    _has_halves: ClassVar[bool] = False


Gate = SwiGLU | GeGLU | SquaredReLU

# Saved files name the classes by their public paths, which cannot move, and load under torch's `weights_only`.
SwiGLU.__module__ = GeGLU.__module__ = SquaredReLU.__module__ = "fp4kit"
torch.serialization.add_safe_globals([SwiGLU, GeGLU, SquaredReLU])


def check_gate(gate: object) -> None:
    if not isinstance(gate, (SwiGLU, GeGLU, SquaredReLU)):
        raise TypeError(f"gate is a {type(gate).__name__}; expected an fp4kit.SwiGLU, GeGLU or SquaredReLU")


def result_columns(gate: Gate | None, rows: int) -> int:
    """How many results a token gets from a weight of so many rows."""
    return rows if gate is None else rows // gate._rows_per_result


def _gates_and_ups(gate: SwiGLU | GeGLU, projected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the gate and up columns."""
    gates, ups = projected.chunk(2, dim=-1) if gate._has_halves else (projected[..., 0::2], projected[..., 1::2])
    return gates, ups


def _terms(gate: SwiGLU | GeGLU, projected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Three factors of the result: from up, from the gate, and the share of the gate that passes."""
    gates, ups = _gates_and_ups(gate, projected)
    if isinstance(gate, GeGLU):
        # torch's gelu adds 1 to a tanh or an erf, which cancels for a negative gate.
        if gate.approximate == "tanh":
            return ups, gates, (_GELU_SLOPE * gates * (1 + _GELU_CUBIC * gates.square())).sigmoid()
        return ups, gates, (gates * -math.sqrt(0.5)).erfc() / 2
    if gate.limit is not None:
        gates, ups = gates.clamp(max=gate.limit), ups.clamp(-gate.limit, gate.limit)
    return ups + gate.up_offset, gates, (gate.alpha * gates).sigmoid()


def _slope_of_share(gate: SwiGLU | GeGLU, gates: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    if isinstance(gate, SwiGLU):
        return gate.alpha * share * (1 - share)
    if gate.approximate == "none":
        return (gates.square() / -2).exp() / math.sqrt(2 * math.pi)
    # The zero slope of a saturated sigmoid comes first, as the square of a large gate overflows.
    slope = _GELU_SLOPE * share * (1 - share)
    return slope + 3 * _GELU_CUBIC * slope * gates * gates


def gated(gate: Gate, projected: torch.Tensor) -> torch.Tensor:
    """Applies the gate to a GEMM's results. A NaN passes through the clamps."""
    if isinstance(gate, SquaredReLU):
        return projected.relu().square()
    ups, gates, share = _terms(gate, projected)
    return ups * (gates * share)


def gated_gradient(gate: Gate, projected: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """The gradient of `projected`, given that of `gated(gate, projected)`."""
    if isinstance(gate, SquaredReLU):
        return 2 * gradient * projected.relu()
    ups, gates, share = _terms(gate, projected)
    result = torch.empty_like(projected)
    of_gates, of_ups = _gates_and_ups(gate, result)
    of_gates.copy_(gradient * ups * (share + gates * _slope_of_share(gate, gates, share)))
    of_ups.copy_(gradient * gates * share)
    if isinstance(gate, SwiGLU) and gate.limit is not None:
        unclamped_gates, unclamped_ups = _gates_and_ups(gate, projected)
        of_gates.masked_fill_(unclamped_gates > gate.limit, 0)
        of_ups.masked_fill_(unclamped_ups.abs() > gate.limit, 0)
    return result
