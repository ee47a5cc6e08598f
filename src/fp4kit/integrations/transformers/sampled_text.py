"""Calibration text that a model writes itself, from openings of many kinds."""

from __future__ import annotations

import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp4kit.integrations.transformers.extras import import_transformers
from fp4kit.integrations.transformers.tokenizer import chat_tokens

# A word from the model's vocabulary goes in each, so that no two rows are about the same thing.
_OPENINGS = (
    "{Word}",
    "The {word}",
    "{Word} is",
    "In {year}, the",
    "On Tuesday, officials said that",
    "Chapter {number}\n\n",
    '"{Word}',
    "Abstract\n\nWe study {word}",
    "Posted in {Word} on",
    "Problem {number}. Let $",
    "# {Word}\n\n## Usage\n\n",
    "The {word} option",
    "def {word}(",
    "import {word}",
    "class {Word}",
    "#include <",
    "function {word}(",
    "/**\n * {Word}",
    '{{"{word}":',
    "",
)
_REQUESTS = (
    "Tell me about {word}.",
    "Write a news report about {word}.",
    "Write a story in which {word} matters.",
    "Write a program that deals with {word}.",
    "Make up a maths problem about {word}, and solve it step by step.",
    "Write the manual of a tool called {word}.",
    "I have a problem with {word}. What should I do?",
    "Answer in {language}: what does {word} mean?",
)
_LANGUAGES = ("Chinese", "French", "German", "Hindi", "Japanese", "Portuguese", "Russian", "Spanish", "Arabic")
_ROWS_PER_CHAT = 4
_TRIES_FOR_A_WORD = 20


def _fields(tokenizer: Any, generator: random.Random) -> dict[str, object]:
    tokens = (generator.randrange(len(tokenizer)) for _ in range(_TRIES_FOR_A_WORD))
    pieces = (tokenizer.decode([token], clean_up_tokenization_spaces=False).strip() for token in tokens)
    word = next((piece for piece in pieces if piece.isalpha() and len(piece) > 3), "time")
    numbers = {"year": generator.randrange(1800, 2025), "number": generator.randrange(1, 30)}
    return {"word": word.lower(), "Word": word.capitalize(), "language": generator.choice(_LANGUAGES)} | numbers


def _prompts(tokenizer: Any, generator: random.Random) -> Iterator[list[int]]:
    openings, requests = itertools.cycle(_OPENINGS), itertools.cycle(_REQUESTS)
    chats = tokenizer.chat_template is not None
    for row in itertools.count(1):
        fields = _fields(tokenizer, generator)
        if chats and row % _ROWS_PER_CHAT == 0:
            message = {"role": "user", "content": next(requests).format(**fields)}
            try:
                yield chat_tokens(tokenizer, [message], awaits_answer=True)
                continue
            except ValueError as error:
                chats = False
                warnings.warn(f"{error}, so the calibration text has no chat", stacklevel=2)
        yield tokenizer(next(openings).format(**fields)).input_ids


class _Sampler:
    """A logits processor that leaves each row one token: its prompt's next, and after the prompt a drawn one.

    Prompts of any length then share a batch without padding, and torch's global generator is left alone.
    """

    def __init__(self, prompts: list[list[int]], generator: random.Random, advance: Callable[[int], None]) -> None:
        self._prompts, self._generator, self._advance = prompts, generator, advance

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        position = tokens.shape[1]
        cumulative = logits.softmax(-1).cumsum(-1)
        total = cumulative[:, -1:]
        if not total.isfinite().all():
            raise ValueError("the model's logits hold NaN or Inf, so it cannot write its calibration text")
        draws = total.new_tensor([[self._generator.random()] for _ in self._prompts])
        drawn = torch.searchsorted(cumulative, draws * total).flatten().tolist()
        chosen = [
            row[position] if position < len(row) else each for row, each in zip(self._prompts, drawn, strict=True)
        ]
        self._advance(position)
        return logits.fill_(-torch.inf).scatter_(1, torch.tensor(chosen, device=logits.device)[:, None], 0)


@torch.no_grad()
def sample_text(
    model: Any,
    tokenizer: Any,
    shape: tuple[int, int],
    batch_rows: int,
    seed: int,
    device: torch.device,
    advance: Callable[[float], None],
) -> torch.Tensor:
    """Tokens of that `shape`, sampled at temperature 1. A row goes on past an end of text, as packed documents do."""
    (rows, length), generator = shape, random.Random(seed)
    known = min(len(tokenizer), model.get_input_embeddings().weight.shape[0])
    prompts = (
        [token for token in prompt if token < known] or [generator.randrange(known)]
        for prompt in _prompts(tokenizer, generator)
    )
    # The checkpoint's own settings would narrow the text, and end it early.
    model.generation_config = import_transformers().GenerationConfig(max_length=length, use_cache=True)
    batches: list[torch.Tensor] = []

    def advance_batch(position: int) -> None:
        done = len(batches) * batch_rows
        advance((done + min(batch_rows, rows - done) * position / length) / rows)

    for start in range(0, rows, batch_rows):
        batch = list(itertools.islice(prompts, min(batch_rows, rows - start)))
        first = torch.tensor([prompt[:1] for prompt in batch], device=device)
        sampler = _Sampler(batch, generator, advance_batch)
        batches.append(model.generate(first, attention_mask=torch.ones_like(first), logits_processor=[sampler]).cpu())
    return torch.cat(batches)
