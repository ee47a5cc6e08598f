"""Mixtures of experts made of other libraries' grouped GEMMs, and the same glue."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fp4kit.bench.harness.measure import each_row_within, measure
from fp4kit.bench.harness.moe_workloads import Batch, Experts, Layer, Tokens
from fp4kit.bench.harness.results import Timing
from fp4kit.bench.peers import humming_peer
from fp4kit.bench.peers.moe_glue import ExpertBias, glue_for

# From this many slots an expert, Humming's TMA loads may repay a gather.
MANY_SLOTS = 16
BF16_OVER_PACKED = 3  # This is the ratio of their bytes, rounded down.
INDEXED, GROUPED = "indexed", "grouped_contiguous"

GroupedGemm = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""`(rows, offsets)`: rows that are sorted by expert, and where each expert's rows start."""
Biases = Sequence[torch.Tensor | None]


def _gathering_moe(layer: Layer, tokens: Tokens, gemms: Sequence[GroupedGemm], biases: Biases) -> torch.Tensor:
    glue = glue_for(tokens.x.device)
    order = glue.sort_slots(tokens.expert_ids, layer.experts, 1)
    gate_up_bias, down_bias = (None if bias is None else ExpertBias(bias, order.block_experts) for bias in biases)
    projected = gemms[0](tokens.x.index_select(0, order.tokens), order.offsets)
    results = gemms[1](glue.apply_gate(projected, layer.gate, gate_up_bias), order.offsets)
    return glue.sum_slots(results, tokens.expert_weights, order.positions, down_bias)


def _grouped_mm(weight: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(rows, weight.mT, offs=offsets[1:])


class GroupedMM:
    """`torch._grouped_mm` on the same weights as bf16. They are made on first use, where a failure can be reported."""

    def __init__(self, experts: Experts) -> None:
        self._experts = experts

    @functools.cached_property
    def _weights(self) -> list[torch.Tensor]:
        return [weight.dequantize(torch.bfloat16) for weight in (self._experts.gate_up, self._experts.down)]

    def time(self, batch: Batch) -> Timing:
        layer, biases = self._experts.layer, (self._experts.gate_up_bias, self._experts.down_bias)

        def bind(weights: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
            gemms = [functools.partial(_grouped_mm, weight) for weight in weights]
            return functools.partial(_gathering_moe, layer, batch.tokens, gemms, biases)

        check = each_row_within(batch.expected, humming_peer.BOUND)
        return measure(lambda: map(bind, batch.cold(self._weights, BF16_OVER_PACKED)), batch.expected.device, check)


class Variant(NamedTuple):
    gemm_type: str  # Humming's name: "indexed" gathers and scatters by itself.
    pdl: bool


class _HummingGemm(NamedTuple):
    layer: Any
    gemm_type: str
    tuning: dict[str, Any]

    @property
    def configs(self) -> dict[str, str]:
        return {"compute_config": json.dumps({"gemm_type": self.gemm_type}), "tuning_config": json.dumps(self.tuning)}

    @property
    def block(self) -> int:
        """The rows of its tile, to which an indexed GEMM needs each expert's slots padded."""
        return int(self.tuning["block_shape"][0])

    def compile(self, device: torch.device) -> None:
        from humming.kernel.humming import HummingKernel

        HummingKernel.prepare_kernels(self.layer.humming_config.to_str(), device=device, **self.configs)

    def run(
        self, tensors: dict[str, torch.Tensor], rows: torch.Tensor, offsets: torch.Tensor | None, **indices: object
    ) -> torch.Tensor:
        arguments = self.configs | tensors | indices
        return humming_peer.forward(self.layer, rows, expert_layout=offsets, **arguments)


class HummingExperts:
    """Humming's GEMMs, which add the biases. Weights are repacked on first use, where a failure can be reported."""

    def __init__(self, experts: Experts) -> None:
        self._experts = experts
        self._layers: list[Any] = []

    def kernels(self, batches: Sequence[Batch]) -> list[Callable[[], None]]:
        """Returns a function that compiles each distinct kernel that these batches need."""
        gemms = {
            (id(gemm.layer), *gemm.configs.values()): gemm
            for batch in batches
            for variant in self._variants(batch)
            for gemm in self._gemms(batch, variant)
        }
        return [functools.partial(gemm.compile, self._experts.gate_up.device) for gemm in gemms.values()]

    def time(self, batch: Batch) -> Timing:
        check, device = each_row_within(batch.expected, humming_peer.BOUND), batch.expected.device
        return humming_peer.fastest(
            measure(functools.partial(self._calls, batch, variant), device, check) for variant in self._variants(batch)
        )

    def _variants(self, batch: Batch) -> list[Variant]:
        are_many = batch.tokens.expert_ids.numel() >= MANY_SLOTS * self._experts.layer.experts
        gemm_types = (INDEXED, GROUPED) if are_many else (INDEXED,)
        return [Variant(gemm_type, pdl) for gemm_type in gemm_types for pdl in (False, True)]

    def _repacked(self) -> list[Any]:
        if not self._layers:
            experts = self._experts
            parts = (experts.gate_up, experts.gate_up_bias), (experts.down, experts.down_bias)
            self._layers = [humming_peer.repack(weight, torch.bfloat16, bias=bias) for weight, bias in parts]
        return self._layers

    def _gemms(self, batch: Batch, variant: Variant) -> list[_HummingGemm]:
        """Returns both grouped GEMMs, with the kernels that Humming's own heuristic picks."""
        from humming.tune import get_heuristics_config

        problem = {"shape_m": batch.tokens.expert_ids.numel(), "gemm_type": variant.gemm_type}
        pdl = {"use_pdl": True} if variant.pdl else {}
        return [
            _HummingGemm(layer, variant.gemm_type, get_heuristics_config(layer.humming_config, **problem) | pdl)
            for layer in self._repacked()
        ]

    def _calls(self, batch: Batch, variant: Variant) -> list[Callable[[], torch.Tensor]]:
        gemms = self._gemms(batch, variant)
        run = self._indexed if variant.gemm_type == INDEXED else self._grouped
        weights = [dict(gemm.layer.named_parameters()) for gemm in gemms]
        return [functools.partial(run, batch.tokens, gemms, copy) for copy in batch.cold(weights)]

    def _grouped(
        self, tokens: Tokens, gemms: list[_HummingGemm], weights: list[dict[str, torch.Tensor]]
    ) -> torch.Tensor:
        bound = [functools.partial(gemm.run, tensors) for gemm, tensors in zip(gemms, weights, strict=True)]
        return _gathering_moe(self._experts.layer, tokens, bound, (None, None))

    def _indexed(
        self, tokens: Tokens, gemms: list[_HummingGemm], weights: list[dict[str, torch.Tensor]]
    ) -> torch.Tensor:
        layer, glue = self._experts.layer, glue_for(tokens.x.device)
        blocks = {gemm.block for gemm in gemms}
        orders = {block: glue.sort_slots(tokens.expert_ids, layer.experts, block) for block in blocks}

        def multiply(index: int, rows: torch.Tensor, top_k: int) -> torch.Tensor:
            order = orders[gemms[index].block]
            indices = {"sorted_ids": order.slots, "expert_ids": order.block_experts, "top_k": top_k}
            return gemms[index].run(weights[index], rows, None, num_tokens_padded=order.offsets[-1:], **indices)

        inner = glue.apply_gate(multiply(0, tokens.x, layer.top_k), layer.gate, None)
        return glue.sum_slots(multiply(1, inner, 1), tokens.expert_weights, None, None)
