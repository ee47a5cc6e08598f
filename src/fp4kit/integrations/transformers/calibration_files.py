"""Calibration text from the user's files: plain text, or JSON Lines of texts or of chat messages."""

from __future__ import annotations

import contextlib
import itertools
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoint.documents import FileError, read_prefixes
from fp4kit.integrations.transformers.tokenizer import chat_tokens

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Rows are drawn from several times the text that they need, and the rest of a large file is never read.
_TOKENS_READ_PER_TOKEN = 4
_SPARE_TOKENS = 64  # Where a prefix ends depends on the encoding, and so do its last few tokens.
_EXPECTED = 'a string, {"text": ...}, or {"messages": [{"role": ..., "content": ...}, ...]} on each line'


def _is_json_lines(path: Path, text: str) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES or text.lstrip().startswith(('{"', '[{"'))


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)


def _documents(path: Path, text: str, tokenizer: Any) -> Iterator[list[int]]:
    if not _is_json_lines(path, text):
        yield tokenizer(text, verbose=False).input_ids
        return
    # Unlike `splitlines`, this leaves alone the separators that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            problem = f"line {number} is not valid JSON ({cause})"
            raise FileError(path, f"{problem}; expected JSON Lines, with a whole record on each line") from None
        if isinstance(value, dict):
            value = value.get("messages") or value.get("text")
        if isinstance(value, str):
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            yield tokenizer(value.encode(errors="replace").decode(), verbose=False).input_ids if value else []
        elif not _is_chat(value):
            raise FileError(path, f"line {number} holds neither a text nor a chat; expected {_EXPECTED}")
        elif tokenizer.chat_template is None:
            raise FileError(path, f"line {number} is a chat, and the model has no chat template; expected a text")
        else:
            try:
                yield chat_tokens(tokenizer, value)
            except ValueError as error:
                raise FileError(path, f"line {number}: {error}") from error


def _tokens(path: Path, tokenizer: Any, enough: int) -> list[int]:
    """The first `enough` of the documents' tokens, or all that there are."""

    def joined(text: str) -> list[int]:
        return [token for document in _documents(path, text, tokenizer) for token in document]

    with contextlib.closing(read_prefixes(path)) as prefixes:
        text = next(prefixes)
        for longer in prefixes:
            tokens = joined(text.rpartition("\n")[0] if _is_json_lines(path, text) else text)
            if len(tokens) >= enough + _SPARE_TOKENS:
                return tokens[:enough]
            text = longer
    if not text.strip():
        raise FileError(path, "it holds no text")
    return joined(text)[:enough]


def _rows(path: Path, tokenizer: Any, shape: tuple[int, int]) -> list[list[int]]:
    """Documents are joined and cut into rows. Each starts with the model's first token, where attention rests."""
    count, length = shape
    tokens = _tokens(path, tokenizer, _TOKENS_READ_PER_TOKEN * count * length)
    start = [each for each in tokenizer("").input_ids[:1] if each == tokenizer.bos_token_id]
    if tokens[: len(start)] == start:
        del tokens[: len(start)]
    step = length - len(start)
    if len(tokens) < step:
        raise FileError(path, f"it has only {len(tokens)} tokens; expected at least {step} in each file")
    return [start + tokens[first : first + step] for first in range(0, len(tokens) - step + 1, step)]


def read_rows(paths: Sequence[Path], tokenizer: Any, shape: tuple[int, int], seed: int) -> torch.Tensor:
    """Tokens of that `shape`, or all the rows that there are. Each file gives an equal share while it lasts."""
    generator = random.Random(seed)
    files = [_rows(path, tokenizer, shape) for path in paths]
    for rows in files:
        generator.shuffle(rows)
    # A repeated row adds nothing, and could be both calibrated on and held out.
    turns = list(dict.fromkeys(tuple(row) for turn in itertools.zip_longest(*files) for row in turn if row))[: shape[0]]
    generator.shuffle(turns)
    return torch.tensor(turns)
