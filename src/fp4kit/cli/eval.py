"""`fp4kit eval`"""

import collections
import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fp4kit.checkpoint.documents import FileError, read_prefixes
from fp4kit.checkpoint.sources import CONFIG, find_folder
from fp4kit.checkpoint.tokenizer_files import tokenizer_files
from fp4kit.cli import model_options as options
from fp4kit.cli.output import CommandError, JsonOption, print_json, progress_bar
from fp4kit.integrations.transformers.tokenizer import load_tokenizer
from fp4kit.quantization import evaluation

DEFAULT_CONTEXT = 1024
SPARE_TOKENS = 16  # A tokenizer may end any text with a few tokens of its own.
BASELINE_HELP = "Also measure the KL divergence from this checkpoint, usually the dense original."
CONTEXT_HELP = f"Tokens in each window. By default {DEFAULT_CONTEXT}, or all that the model takes if that is less."


def evaluate(
    model: options.ModelArgument,
    text: Annotated[Path, typer.Argument(metavar="TEXT", help="A text file.")],
    baseline: Annotated[str | None, typer.Option("--baseline", metavar="MODEL", help=BASELINE_HELP)] = None,
    context: Annotated[int | None, typer.Option("--context", min=1, help=CONTEXT_HELP)] = None,
    max_tokens: Annotated[int | None, typer.Option("--max-tokens", min=1, help="Score only this many.")] = None,
    activations: options.ActivationsOption = None,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Measure a model's perplexity on a text."""
    where = options.parse_device(device)
    with options.reporting_problems(), contextlib.closing(read_prefixes(text)) as prefixes:
        first = next(filter(str.strip, prefixes), None)
        if first is None:
            raise FileError(text, "it holds no text")
        folder, baseline_folder = find_folder(model), None if baseline is None else find_folder(baseline)
        loaded = options.load_model(folder, where, dtype, activations)
        tokenizer = load_tokenizer(folder, loaded.config)
        content, tokens = _enough_text(tokenizer, itertools.chain([first], prefixes), max_tokens)
        if len(tokens) < 2:
            raise FileError(text, "it has one token at most; expected two or more")
        options.require_known_tokens(loaded, tokens, folder)
        reference = None
        if baseline_folder is not None:
            reference = options.load_model(baseline_folder, where, dtype)
            _require_same_vocabulary(loaded, reference, tokens, content, max_tokens)
        context = _window(context, [each for each in (loaded, reference) if each is not None])
        folders = [each for each in (folder, baseline_folder) if each is not None]
        with options.running(folders, CONFIG), progress_bar("Scoring") as advance:
            scores = evaluation.evaluate(loaded, reference, tokens, context, advance)

    if json:
        print_json({"context": context} | asdict(scores))
        return
    print(f"tokens               {scores.tokens}, in windows of {context}")
    print(f"perplexity           {scores.perplexity:.3f}")
    if reference is not None:
        print(f"baseline perplexity  {scores.baseline_perplexity:.3f}")
        print(f"KL divergence        {scores.kl_divergence:.4f} nats a token")
        print(f"same top token       {scores.top_token_agreement:.1%}")


def _tokens(tokenizer: Any, content: str, max_tokens: int | None) -> torch.Tensor:
    tokens = tokenizer(content, verbose=False).input_ids
    return torch.tensor(tokens if max_tokens is None else tokens[: max_tokens + 1])


def _enough_text(tokenizer: Any, prefixes: Iterable[str], max_tokens: int | None) -> tuple[str, torch.Tensor]:
    """Returns a beginning of the text that starts with the same tokens as the whole, and those tokens.

    Tokenizing takes hundreds of bytes for each character. Cutting a text changes only the tokens near the cut, so the
    first tokens are final once doubling the text leaves them as they were.
    """
    if max_tokens is None:
        [content] = collections.deque(prefixes, maxlen=1)
        return content, _tokens(tokenizer, content, None)
    earlier, compared = None, max_tokens + SPARE_TOKENS
    for content in prefixes:
        tokens = _tokens(tokenizer, content, compared)
        if earlier is not None and len(tokens) > compared and torch.equal(tokens, earlier):
            break
        earlier = tokens
    return content, tokens[: max_tokens + 1]


def _require_same_vocabulary(model: Any, baseline: Any, tokens: torch.Tensor, content: str, limit: int | None) -> None:
    folder = Path(baseline.name_or_path)
    ours, theirs = (each.config.get_text_config().vocab_size for each in (model, baseline))
    if ours != theirs:
        raise CommandError(f"{folder}: the baseline has a vocabulary of {theirs} tokens; expected the model's {ours}")
    if not tokenizer_files(folder):
        return
    if not torch.equal(_tokens(load_tokenizer(folder, baseline.config), content, limit), tokens):
        raise CommandError(f"{folder}: the baseline splits the text into other tokens; expected the model's tokenizer")


def _window(context: int | None, models: list[Any]) -> int:
    limits = [limit for limit in map(options.context_limit, models) if limit is not None]
    if context is None:
        return min([DEFAULT_CONTEXT, *limits])
    if limits and context > min(limits):
        raise typer.BadParameter(f"the model takes at most {min(limits)} tokens, got {context}", param_hint="--context")
    return context
