"""Tokens a second of a whole model with random weights, dense and packed, in the loop of `fp4kit generate`."""

from __future__ import annotations

import copy
import functools
import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fp4kit.bench.harness import timing
from fp4kit.bench.harness.measure import in_turn
from fp4kit.bench.harness.results import BF16, OURS
from fp4kit.bench.suites.decode_dense import fuse_like
from fp4kit.formats.spec import FORMATS
from fp4kit.integrations.transformers.decoding.decoder import EAGER_STEPS, Decoder
from fp4kit.integrations.transformers.extras import import_transformers
from fp4kit.nn.linear import Linear
from fp4kit.quantization.model import quantize_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    name: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    prompt_tokens: int
    new_tokens: int
    eager_tokens: int

    @property
    def dense_bytes(self) -> int:
        attention = 2 * self.hidden * (self.heads + self.kv_heads) // self.heads
        return 2 * self.hidden * (self.layers * (attention + 3 * self.intermediate) + 2 * self.vocabulary)


GPU_WORKLOAD = Workload("Llama-3-8B", 32, 4096, 14336, 32, 8, 128256, 32, new_tokens=128, eager_tokens=24)
CPU_WORKLOAD = Workload("a tiny Llama", 2, 256, 512, 4, 2, 1024, 8, new_tokens=8, eager_tokens=4)
ROUNDS = 5
CHECKED_STEPS = 4
# This bounds the logits' relative L2 error. Over 32 random layers bf16 alone nears 0.1, and a wrong GEMM gives about 1.
TOLERANCE = 0.25


@dataclass(frozen=True)
class Result:
    """The compiled figures are those of the captured loop, and the eager one is that of transformers' own."""

    compiled_tokens_per_s: float
    eager_tokens_per_s: float
    compile_s: float
    error: float  # It compares the captured steps' logits with the dense model's ordinary forward pass.

    @property
    def is_correct(self) -> bool:
        return self.error <= TOLERANCE


def build_models(workload: Workload, format: str, device: torch.device) -> dict[str, Any]:
    """The dense model gets the packed one's values, so that both must give the same logits."""
    transformers = import_transformers()
    config = transformers.LlamaConfig(
        num_hidden_layers=workload.layers,
        hidden_size=workload.hidden,
        intermediate_size=workload.intermediate,
        num_attention_heads=workload.heads,
        num_key_value_heads=workload.kv_heads,
        vocab_size=workload.vocabulary,
        eos_token_id=None,  # A random model must not stop early.
        pad_token_id=0,
    )
    with device:
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    dense.eval().requires_grad_(False)
    twin = copy.deepcopy(dense, {id(parameter): parameter for parameter in dense.parameters()})
    packed = quantize_model(twin, format, recipe=FORMATS[format].recipes[0])
    for name, module in packed.named_modules():
        if isinstance(module, Linear):
            dense.get_submodule(name).weight.copy_(module.weight.dequantize(torch.bfloat16))
    return {BF16: dense, OURS: packed}


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    timing.synchronize(device)
    start = time.perf_counter()
    work()
    timing.synchronize(device)
    return time.perf_counter() - start


def _prepare(decoder: Decoder, prompt: list[int]) -> None:
    decoder.compile(prompt)
    decoder.generate(prompt, lambda _: None, max_new_tokens=EAGER_STEPS + 2, do_sample=False)


def _error(decoder: Decoder, text: torch.Tensor, expected: torch.Tensor) -> float:
    """The tokens are given, since one near tie would send two greedy runs different ways."""
    decoder.prefill(text[0, :-CHECKED_STEPS].tolist())
    steps = range(-CHECKED_STEPS, 0)
    errors = [(decoder.step(text[:, i, None])[0] - expected[i]).norm() / expected[i].norm() for i in steps]
    return torch.stack(errors).max().item()


def _compiled_rate(decoder: Decoder, prompt: list[int], count: int) -> float:
    """By the times at which tokens reach the host. The first, which the prompt gives, starts the clock."""
    times: list[float] = []
    decoder.generate(prompt, lambda _: times.append(time.perf_counter()), max_new_tokens=count + 1, do_sample=False)
    return count / (times[-1] - times[0])


def _eager_rate(model: Any, prompt: torch.Tensor, count: int) -> float:
    def generate() -> None:
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)

    return count / _seconds(generate, prompt.device)


def _medians(title: str, rate: Callable[[str], float]) -> dict[str, float]:
    """The models take turns, so that a drifting clock or a busy host slows both. The first round only warms up."""
    contenders = {name: functools.partial(rate, name) for name in (BF16, OURS)}
    rounds = [in_turn(contenders, turn) for turn in range(1 + ROUNDS)][1:]
    medians = {name: statistics.median(each[name] for each in rounds) for name in (BF16, OURS)}
    log.info("%s: %s tokens a second", title, ", ".join(f"{name} {value:.1f}" for name, value in medians.items()))
    return medians


@torch.no_grad()
def run(workload: Workload, format: str, device: torch.device) -> dict[str, Result]:
    log.info("Building %s with %d layers of random weights", workload.name, workload.layers)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        models = build_models(workload, format, device)
        text = torch.randint(1, workload.vocabulary, (1, workload.prompt_tokens + CHECKED_STEPS), device=device)
    prompt, expected = text[:, :-CHECKED_STEPS], models[BF16](text, use_cache=False).logits[0].float()
    fuse_like(models[BF16], models[OURS])

    log.info("Timing generate")
    eager = _medians("eager", lambda name: _eager_rate(models[name], prompt, workload.eager_tokens))
    decoders, compile_s, errors, tokens = {}, {}, {}, prompt[0].tolist()
    for name, model in models.items():
        log.info("Capturing the step for %s", name)
        decoders[name] = Decoder(model)
        compile_s[name] = _seconds(functools.partial(_prepare, decoders[name], tokens), device)
        errors[name] = _error(decoders[name], text, expected)
    compiled = _medians("compiled", lambda name: _compiled_rate(decoders[name], tokens, workload.new_tokens))
    return {name: Result(compiled[name], eager[name], compile_s[name], errors[name]) for name in models}
