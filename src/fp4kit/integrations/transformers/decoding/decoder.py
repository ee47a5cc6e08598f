"""The loop: a prompt through the model as it is, and then a replayed step for each token."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fp4kit.integrations.transformers.decoding.step import Step
from fp4kit.integrations.transformers.extras import import_transformers
from fp4kit.integrations.transformers.prefix_cache import cache_argument, reusable_tokens
from fp4kit.nn.warm_up import warm_up_for

# These load the kernels, which a capture must not do. They also spare the shortest replies its cost.
EAGER_STEPS = 2


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Torch then raises before a wait for the device, which would spoil a capture beyond repair."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class Decoder:
    """Generates from a model that `architectures.refusal` has nothing against, and keeps the cache between replies."""

    def __init__(self, model: Any) -> None:
        from fp4kit.integrations.transformers.decoding.cache import StaticCache

        self._model, self._cache = model, StaticCache(model.config, model.device)
        self._run_step = Step(model, self._cache)
        self._token = torch.zeros((1, 1), dtype=torch.int64, device=model.device)
        self._stream = torch.cuda.Stream(model.device) if self._token.is_cuda else None  # Captures, and reads tokens.
        self._can_capture = self._stream is not None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._logits = torch.empty(0)
        self._steps = self._length = 0
        self._held: list[int] = []  # The tokens that the cache is known to hold.

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def compile(self, tokens: list[int]) -> None:
        """Compiles the GEMMs for this prompt and for a step in parallel, which their first calls would do in turn."""
        warm_up_for(self._model, {1, len(tokens) - reusable_tokens(self._held, tokens)}, self._model.dtype)

    @torch.no_grad()
    def prefill(self, tokens: list[int]) -> torch.Tensor:
        """The logits of the token that follows. A start that the cache holds already is not run again."""
        kept = reusable_tokens(self._held, tokens)
        self._held = []
        self._reserve(len(tokens))
        inputs = {
            "input_ids": torch.tensor([tokens[kept:]], device=self._token.device),
            cache_argument(self._model): self._cache.after(kept),
        }
        logits: torch.Tensor = self._model(**inputs, use_cache=True, logits_to_keep=1, return_dict=True).logits
        self._held, self._length = list(tokens), len(tokens)
        self._cache.position.fill_(self._length)
        return logits[:, -1].float()

    @torch.no_grad()
    def step(self, token: torch.Tensor) -> torch.Tensor:
        """Appends a token, which is on the device, and returns logits that the next step may overwrite."""
        self._reserve(self._length + 1)
        self._token.copy_(token)
        if self._graph is None and self._can_capture and self._steps >= EAGER_STEPS:
            self._capture()
        if self._graph is None:
            self._logits = self._run_step(self._token)
        else:
            self._graph.replay()
        self._steps, self._length = self._steps + 1, self._length + 1
        return self._logits

    def generate(
        self,
        tokens: list[int],
        on_token: Callable[[torch.Tensor], object],
        *,
        tokenizer: Any = None,
        stopping_criteria: Sequence[Callable[..., torch.Tensor]] = (),
        **settings: Any,
    ) -> list[int]:
        """The new tokens of `model.generate` with these arguments. `on_token` gets each as it comes, on the CPU.

        transformers turns the settings into logits processors and stopping criteria, and then calls the loop.
        """
        criteria = list(stopping_criteria)
        if (strings := self._model.generation_config.stop_strings) is not None:
            # transformers drops the tokenizer that finds them if the loop is not its own.
            criteria.append(import_transformers().StopStringCriteria(tokenizer, strings))
        inputs = torch.tensor([tokens], device=self._token.device)
        reply: list[int] = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            custom_generate=functools.partial(self._loop, on_token),
            stopping_criteria=criteria,
            stop_strings=None,
            cache_implementation=None,
            **settings,
        )
        return reply

    def _loop(
        self,
        on_token: Callable[[torch.Tensor], object],
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **_: object,
    ) -> list[int]:
        """Tokens are chosen on the device. The host reads, shows and judges each while the next step is running."""
        prompt, text = input_ids.shape[1], input_ids.cpu()
        logits = self.prefill(text[0].tolist())
        while True:
            scores = logits_processor(input_ids, logits)
            token = scores.softmax(-1).multinomial(1) if generation_config.do_sample else scores.argmax(-1, True)
            input_ids = torch.cat((input_ids, token), -1)
            if self._stream is not None:
                self._stream.wait_stream(torch.cuda.current_stream(token.device))
            # An eager step keeps the host busy, and so would only delay this token.
            runs_ahead = self._steps >= EAGER_STEPS and input_ids.shape[1] < generation_config.max_length
            if runs_ahead:
                logits = self.step(token)
            with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                chosen = token.cpu()
            text = torch.cat((text, chosen), -1)
            on_token(chosen)
            if stopping_criteria(text, None):
                self._held = text[0, : self._length].tolist()
                return list(text[0, prompt:].tolist())
            if not runs_ahead:
                logits = self.step(token)

    def _reserve(self, tokens: int) -> None:
        if self._cache.reserve(tokens) and self._graph is not None:
            torch.cuda.synchronize(self._token.device)  # The graph may still be running.
            self._graph = None

    def _capture(self) -> None:
        """`torch.cuda.graph` would first collect garbage and empty the allocator's cache, which takes much longer."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(self._stream), _refusing_to_wait():
                graph.capture_begin()
                try:
                    self._logits = self._run_step(self._token)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            self._can_capture = False
            warnings.warn(f"decoding is eager, as the step could not be captured: {error}", stacklevel=1)
        else:
            self._graph = graph
