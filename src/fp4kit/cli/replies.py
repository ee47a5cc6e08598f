"""One reply of `fp4kit generate`: encoding what it answers, and decoding it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoint.sources import CONFIG, GENERATION_CONFIG
from fp4kit.cli import model_options as options
from fp4kit.cli.output import CommandError, note
from fp4kit.integrations.transformers.decoding.architectures import refusal
from fp4kit.integrations.transformers.decoding.decoder import Decoder
from fp4kit.integrations.transformers.extras import import_transformers
from fp4kit.integrations.transformers.prefix_cache import PrefixCache
from fp4kit.integrations.transformers.tokenizer import chat_tokens

Message = dict[str, str]

LEAST_TEMPERATURE = 1e-4  # Dividing logits by less could overflow, and would pick the likeliest token anyway.
# These choose other searches, which need code from the Hub or more of a model, or which rewrite the prompt.
OTHER_SEARCHES = (
    "assistant_early_exit",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "is_assistant",
    "num_beam_groups",
    "penalty_alpha",
    "speculation_type",
    "token_healing",
    "use_mtp",
)
# These caches need a GPU, another package or a server's scheduler.
OTHER_CACHES = ("offloaded", "quantized", "paged")
# A checkpoint may ask for these, and `generate` would then pile them up beside the cache that it returns.
OTHER_OUTPUTS = ("output_attentions", "output_hidden_states", "output_logits", "output_scores")
CAPTURING_DEVICES = ("cuda",)
PATIENCE_SECONDS = 1.0


def decoder_for(model: Any, speaks: bool) -> Decoder | None:
    """The loop that replays a CUDA graph, if the model and its device allow it."""
    if model.device.type not in CAPTURING_DEVICES:
        return None
    if (reason := refusal(model)) is None:
        return Decoder(model)
    if speaks:
        note(f"Decoding is eager, and so several times slower: {reason}.")
    return None


@dataclass(frozen=True)
class Replier:
    """A loaded model, and the command's settings for all of its replies."""

    model: Any
    tokenizer: Any
    folder: Path
    max_tokens: int
    temperature: float
    raw: bool
    speaks: bool = True  # Under torchrun, only one rank prints.
    decoder: Decoder | None = None  # Without one, transformers' own loop runs.

    @property
    def uses_template(self) -> bool:
        return not self.raw and self.tokenizer.chat_template is not None

    @property
    def context(self) -> int | None:
        return options.context_limit(self.model)

    @property
    def end_tokens(self) -> list[int]:
        """A tuned model's config often names only the base model's end, and its tokenizer the end of a turn."""
        named = self.model.generation_config.eos_token_id
        ends = list(named) if isinstance(named, list) else [named]
        if self.uses_template:
            ends.insert(0, self.tokenizer.eos_token_id)
        return [end for end in dict.fromkeys(ends) if end is not None]

    def encode(self, prompt: str, history: Sequence[Message] = ()) -> list[int]:
        if self.uses_template:
            messages = [*history, {"role": "user", "content": prompt}]
            try:
                tokens = chat_tokens(self.tokenizer, messages, awaits_answer=True)
            except ValueError as error:
                raise CommandError(f"{error}; --raw goes without it") from error
            if not tokens:
                raise CommandError("the chat template gave no tokens; --raw goes without it")
        elif not (tokens := self.tokenizer(prompt, verbose=False).input_ids):
            raise CommandError("the prompt has no tokens")
        options.require_known_tokens(self.model, torch.tensor(tokens), self.folder)
        return tokens

    def room_after(self, tokens: list[int]) -> int:
        """The most tokens that a reply may have, which is at least one."""
        if self.context is None:
            return self.max_tokens
        if len(tokens) >= self.context:
            raise CommandError(f"the prompt has {len(tokens)} tokens, and the model's context holds {self.context}")
        return min(self.max_tokens, self.context - len(tokens))

    def reply(
        self, tokens: list[int], cache: PrefixCache | None = None, is_stopped: Callable[[], bool] | None = None
    ) -> list[int]:
        """Prints the reply to `tokens` as it comes, and then its speed. Returns the new tokens."""
        room, start = self.room_after(tokens), time.perf_counter()
        with options.running([self.folder], CONFIG, GENERATION_CONFIG):
            reply = self._decode(tokens, room, cache, is_stopped)
        seconds = time.perf_counter() - start
        if self.speaks:
            note(f"{len(reply)} tokens in {seconds:.1f} s, {len(reply) / seconds:.1f} a second")
            if len(reply) == room and reply[-1] not in self.end_tokens:
                note(f"The reply reached {'--max-tokens' if room == self.max_tokens else 'the end of the context'}.")
        return reply

    def _decode(
        self, tokens: list[int], room: int, cache: PrefixCache | None, is_stopped: Callable[[], bool] | None
    ) -> list[int]:
        """The one place that runs the model. It asks `is_stopped` after each token."""
        _keep_to_plain_decoding(self.model.generation_config)
        settings: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        settings |= {"max_new_tokens": room, "tokenizer": self.tokenizer}  # It finds the checkpoint's stop strings.
        if self.tokenizer.eos_token_id in self.end_tokens:
            settings["eos_token_id"] = self.end_tokens
        if self.temperature >= LEAST_TEMPERATURE:
            settings |= {"do_sample": True, "temperature": self.temperature}
        if is_stopped is not None:
            settings["stopping_criteria"] = [lambda ids, _: torch.full((1,), is_stopped(), device=ids.device)]
        if self.decoder is None:
            return self._decode_eagerly(tokens, cache, settings)
        with _noting_if_slow("Compiling kernels for this model and prompt length. Later runs find them on disk."):
            self.decoder.compile(tokens)
        streamer = self._streamer(skip_prompt=False)
        reply = self.decoder.generate(tokens, streamer.put, **settings)
        streamer.end()
        return reply

    def _streamer(self, skip_prompt: bool) -> Any:
        # Cleaning up takes back a space that is printed already, and the streamer then skips a character.
        decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return import_transformers().TextStreamer(self.tokenizer, skip_prompt=skip_prompt, **decoding)

    def _decode_eagerly(self, tokens: list[int], cache: PrefixCache | None, settings: dict[str, Any]) -> list[int]:
        if cache is not None:
            settings = settings | dict.fromkeys(OTHER_OUTPUTS, False) | cache.take(tokens)
        inputs = torch.tensor([tokens], device=self.model.device)
        output = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            streamer=self._streamer(skip_prompt=True) if self.speaks else None,
            return_dict_in_generate=cache is not None,
            **settings,
        )
        if cache is not None:
            cache.keep(output)
            output = output.sequences
        return list(output[0, len(tokens) :].tolist())


@contextlib.contextmanager
def _noting_if_slow(message: str) -> Iterator[None]:
    timer = threading.Timer(PATIENCE_SECONDS, note, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _keep_to_plain_decoding(settings: Any) -> None:
    """The command decodes one sequence, a token at a time. The checkpoint still says when to stop and what to avoid."""
    for name in OTHER_SEARCHES:
        if hasattr(settings, name):
            setattr(settings, name, None)
    if type(settings.repetition_penalty) is int:  # JSON has one kind of number, and transformers takes only a float.
        settings.repetition_penalty = float(settings.repetition_penalty)
    settings.max_length = None  # --max-tokens overrides it, of which transformers would warn before each reply.
    if str(settings.cache_implementation).startswith(OTHER_CACHES):
        settings.cache_implementation = settings.cache_config = None
