"""Layers of experts to benchmark, with random weights, tokens and routing that are made on the device."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

import fp4kit
from fp4kit import FP4Tensor, SwiGLU
from fp4kit.backends.gates import Gate
from fp4kit.bench.harness.operands import Operands, work_refusal
from fp4kit.bench.harness.timing import cold_copies
from fp4kit.formats.spec import FORMATS

T = TypeVar("T")

# These allow for two bf16 copies of a weight, several packed ones, and the float32 rows of the truth's slots.
BYTES_PER_WEIGHT = 8
BYTES_PER_SLOT_ELEMENT = 24

CODE_RMS = 2.9  # This is the root mean square of E2M1's 16 values.
# Block scales spread over three binades, as those of trained weights mostly do. The top is exclusive.
MXFP4_SCALE_STEPS = (-1, 2)
NVFP4_SCALE_BYTES = (0x67, 0x7F)
NVFP4_SCALE_RMS = 230.0


@dataclass(frozen=True)
class Layer:
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gate: Gate = SwiGLU()  # noqa: RUF009  # It is immutable.
    has_bias: bool = False
    is_skewed: bool = False  # Whether the router favours some experts.

    @property
    def gate_up_rows(self) -> int:
        return self.gate._rows_per_result * self.intermediate

    @property
    def sizes(self) -> str:
        return f"{self.experts} experts, top {self.top_k}, H={self.hidden}, I={self.intermediate}"

    def refusal(self, tokens: int, device: torch.device) -> str | None:
        """Says why the layer is too large to benchmark on `device`, or None if it is not."""
        weights_of_an_expert, slots = self.hidden * (self.gate_up_rows + self.intermediate), tokens * self.top_k
        nbytes = BYTES_PER_WEIGHT * self.experts * weights_of_an_expert
        nbytes += BYTES_PER_SLOT_ELEMENT * slots * (self.hidden + self.intermediate)
        label = f"{self.name} with {tokens} tokens"
        work = f"tokens*top_k*{self.gate._rows_per_result + 1}*H*I"
        return work_refusal(label, nbytes, (work, slots * weights_of_an_expert), device)


class Tokens(NamedTuple):
    x: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor


@dataclass(frozen=True)
class Experts:
    """A layer's plain weights."""

    layer: Layer
    gate_up: FP4Tensor
    down: FP4Tensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None

    @property
    def name(self) -> str:
        return f"{self.layer.name}/{self.gate_up.format}"

    def moe(self, tokens: Tokens, backend: str | None = None) -> torch.Tensor:
        return fp4kit.moe(
            tokens.x,
            self.gate_up,
            self.down,
            tokens.expert_ids,
            tokens.expert_weights,
            gate=self.layer.gate,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            backend=backend,
        )


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    expected: torch.Tensor
    chosen_experts: int
    chosen_bytes: int  # The chosen experts' packed weights take this many.

    @property
    def shape(self) -> dict[str, int]:
        return {"tokens": len(self.expected), "experts": self.chosen_experts}

    def cold(self, weights: T, times_larger: int = 1) -> list[T]:
        """Makes enough copies that the chosen experts alone have left the L2 when their turn comes again."""
        count = cold_copies(times_larger * self.chosen_bytes, self.expected.device)
        return [weights] + [copy.deepcopy(weights) for _ in range(count - 1)]


def _random_weight(operands: Operands, format: str, experts: int, n: int, k: int) -> FP4Tensor:
    """Uniform codes, scaled so that a GEMM's result is about as large as its input."""
    factor, blocks = 1 / (CODE_RMS * math.sqrt(k)), (experts, n, k // FORMATS[format].block)
    codes = operands.bytes(experts, n, k // 2)
    if format == "mxfp4":
        low, high = (127 + round(math.log2(factor)) + step for step in MXFP4_SCALE_STEPS)
        return FP4Tensor.from_packed(codes, operands.bytes(*blocks, low=low, high=high), format)
    scales = operands.bytes(*blocks, low=NVFP4_SCALE_BYTES[0], high=NVFP4_SCALE_BYTES[1])
    tensor_scale = operands.normal(experts, 1, 1, dtype=torch.float32, std=0.1).exp() * (factor / NVFP4_SCALE_RMS)
    return FP4Tensor.from_packed(codes, scales, format, tensor_scale=tensor_scale)


def random_experts(operands: Operands, layer: Layer, format: str) -> Experts:
    shapes = (layer.experts, layer.gate_up_rows, layer.hidden), (layer.experts, layer.hidden, layer.intermediate)
    gate_up, down = (_random_weight(operands, format, *shape) for shape in shapes)
    gate_up_bias, down_bias = (operands.normal(*shape[:2], std=0.5) if layer.has_bias else None for shape in shapes)
    return Experts(layer, gate_up, down, gate_up_bias, down_bias)


def random_tokens(operands: Operands, layer: Layer, count: int) -> Tokens:
    """Every expert is equally likely to be chosen, unless the layer is skewed. Skew changes nothing but the ids."""
    scores, ids = operands.normal(count, layer.experts, dtype=torch.float32).topk(layer.top_k)
    x = operands.normal(count, layer.hidden)
    return Tokens(x, _skewed_ids(operands, layer, count) if layer.is_skewed else ids, scores.softmax(-1))


def _skewed_ids(operands: Operands, layer: Layer, count: int) -> torch.Tensor:
    """Follows Zipf's law. The ranks are shuffled, because a model's busy experts are not its first ones."""
    ranks = operands.normal(layer.experts, dtype=torch.float32).argsort() + 1
    return operands.choices((1 / ranks).repeat(count, 1), layer.top_k)


def batches(experts: Experts, tokens: Tokens, counts: Sequence[int]) -> list[Batch]:
    """Every batch is a prefix of the same tokens, so one run of the reference gives the truth for all."""
    expected = experts.moe(tokens._replace(x=tokens.x.float()), backend="reference")
    bytes_of_an_expert = (experts.gate_up.nbytes + experts.down.nbytes) // experts.layer.experts
    found = []
    for count in counts:
        first = Tokens(*(part[:count] for part in tokens))
        chosen = len(first.expert_ids.unique())
        found.append(Batch(first, expected[:count], chosen, chosen * bytes_of_an_expert))
    return found
