"""Perplexity, and divergence from a baseline, over consecutive windows of a text."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_POSITIONS_AT_ONCE = 128  # Each position takes a float32 row as long as the vocabulary.


@dataclass(frozen=True)
class Scores:
    tokens: int  # This counts the predicted tokens, which are all but the first.
    perplexity: float
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None  # KL(baseline || model), in nats a token.
    top_token_agreement: float | None = None


def _logits(model: Any, inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    logits: torch.Tensor = model(inputs[None].to(model.device), use_cache=False).logits[0]
    return tuple(logits.split(_POSITIONS_AT_ONCE))


def _loss(log_probabilities: torch.Tensor, targets: torch.Tensor) -> float:
    return -log_probabilities.gather(1, targets[:, None].to(log_probabilities.device)).double().sum().item()


def _summed_divergence(theirs: torch.Tensor, ours: torch.Tensor) -> float:
    # A token that the baseline rules out adds nothing, where 0 * inf would add NaN.
    terms = (theirs.exp() * (theirs - ours)).masked_fill_(theirs.isneginf(), 0)
    return terms.sum(dtype=torch.float64).item()


def kl_divergence(baseline_logits: torch.Tensor, logits: torch.Tensor) -> float:
    """KL(baseline || model) in nats a token, from logits `[tokens, vocabulary]`."""
    pairs = zip(baseline_logits.split(_POSITIONS_AT_ONCE), logits.split(_POSITIONS_AT_ONCE), strict=True)
    return sum(_summed_divergence(*(each.float().log_softmax(-1) for each in pair)) for pair in pairs) / len(logits)


@torch.inference_mode()
def evaluate(model: Any, baseline: Any, tokens: torch.Tensor, context: int, advance: Callable[[float], None]) -> Scores:
    """Each window of `context` tokens starts afresh, and every token after the first is predicted exactly once."""
    count = len(tokens) - 1
    loss = baseline_loss = divergence = agreements = 0.0
    for start in range(0, count, context):
        advance(start / count)
        window = tokens[start : start + context + 1]
        logits = _logits(model, window[:-1])
        baseline_logits = None if baseline is None else _logits(baseline, window[:-1])
        for i, targets in enumerate(window[1:].split(_POSITIONS_AT_ONCE)):
            ours = logits[i].float().log_softmax(-1)
            loss += _loss(ours, targets)
            if baseline_logits is not None:
                theirs = baseline_logits[i].float().log_softmax(-1).to(ours.device)
                baseline_loss += _loss(theirs, targets)
                divergence += _summed_divergence(theirs, ours)
                agreements += (ours.argmax(-1) == theirs.argmax(-1)).sum().item()
    if not math.isfinite(loss + baseline_loss + divergence):
        raise ValueError("the logits hold NaN or Inf; a wider dtype may help")
    if baseline is None:
        return Scores(count, math.exp(loss / count))
    return Scores(
        count, math.exp(loss / count), math.exp(baseline_loss / count), divergence / count, agreements / count
    )
