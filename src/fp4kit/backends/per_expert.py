"""`moe` as two GEMMs for each expert in turn, on any back end's `linear`.

On the CPU an expert sees only its own tokens. Elsewhere, counting them would wait for the device, so every expert sees
every token and the unchosen results are dropped. That is slow, but a graph can capture it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fp4kit.backends.gates import Gate, gated
from fp4kit.backends.interface import BindLinear, BoundLinear, BoundMoE, LinearProblem, MoEOperands, MoEProblem
from fp4kit.backends.operands import describe_linear
from fp4kit.formats.packed import PackedTensor

_REMEMBERED_GEMMS = 1024


# The routing decides each expert's number of tokens, and each number is bound anew. All calls of `moe` share this
# cache, because one for each would grow with the distinct token counts that a process sees.
@functools.lru_cache(_REMEMBERED_GEMMS)
def _bound_gemm(bind_linear: BindLinear, problem: LinearProblem) -> BoundLinear:
    return bind_linear(problem)


class Route(NamedTuple):
    expert: int
    tokens: torch.Tensor | slice  # They include all that chose the expert, each once.
    chosen: torch.Tensor  # Bool `[those tokens, top_k]`: the slots that name it.


def _routes_of_all_tokens(expert_ids: torch.Tensor, experts: int) -> Iterator[Route]:
    return (Route(expert, slice(None), expert_ids == expert) for expert in range(experts))


def _routes_of_own_tokens(expert_ids: torch.Tensor, experts: int) -> Iterator[Route]:
    for expert in expert_ids.unique().tolist():
        if 0 <= expert < experts:
            chosen = expert_ids == expert
            tokens = chosen.any(1).nonzero().squeeze(1)
            yield Route(expert, tokens, chosen[tokens])


def routes(expert_ids: torch.Tensor, experts: int) -> Iterator[Route]:
    return (_routes_of_own_tokens if expert_ids.is_cpu else _routes_of_all_tokens)(expert_ids, experts)


class ExpertRunner:
    def __init__(self, gate: Gate, activations: str | None, bind_linear: BindLinear) -> None:
        self._gate, self._activations, self._bind_linear = gate, activations, bind_linear

    def __call__(self, operands: MoEOperands, route: Route) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 results of both of the expert's GEMMs, for the route's tokens."""
        x, expert = operands.x[route.tokens], route.expert
        projected = self._gemm(x, expert, operands.gate_up, operands.gate_up_bias, operands.gate_up_input_scale)
        inner = gated(self._gate, projected).to(x.dtype)
        return projected, self._gemm(inner, expert, operands.down, operands.down_bias, operands.down_input_scale)

    def _gemm(
        self, x: torch.Tensor, expert: int, weights: PackedTensor, bias: torch.Tensor | None, scale: torch.Tensor | None
    ) -> torch.Tensor:
        weight = weights[expert]
        bias = None if bias is None else bias[expert]
        scale = None if scale is None else scale.flatten()[expert % scale.numel()]
        out = x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)
        problem = describe_linear(x, weight, bias, self._activations, scale, out)
        _bound_gemm(self._bind_linear, problem)(x, weight, bias, scale, out)
        return out


def bind_moe(problem: MoEProblem, bind_linear: BindLinear) -> BoundMoE:
    run_expert = ExpertRunner(problem.gate, problem.activations, bind_linear)

    @torch.no_grad()
    def run(operands: MoEOperands, out: torch.Tensor) -> None:
        weights = operands.expert_weights.float()
        terms = out.new_zeros((problem.tokens, problem.top_k, problem.hidden), dtype=torch.float32)
        for route in routes(operands.expert_ids, problem.experts):
            _, results = run_expert(operands, route)
            weighted = weights[route.tokens].unsqueeze(2) * results.unsqueeze(1)
            terms[route.tokens] = torch.where(route.chosen.unsqueeze(2), weighted, terms[route.tokens])
        # The slots are added in order, which `sum` does not promise.
        out.copy_(functools.reduce(torch.add, terms.unbind(1)))

    return run
