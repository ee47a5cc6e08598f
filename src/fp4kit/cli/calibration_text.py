"""The options of `fp4kit quantize` that choose calibration text, and getting that text."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from fp4kit.checkpoint.documents import shown_bytes
from fp4kit.checkpoint.memory import device_memory
from fp4kit.cli import model_options as options
from fp4kit.cli.output import CommandError, note, progress_bar
from fp4kit.formats.layouts import ceil_div
from fp4kit.integrations.transformers.calibration_files import read_rows
from fp4kit.integrations.transformers.checkpoint import Checkpoint
from fp4kit.integrations.transformers.convert import CalibrationText
from fp4kit.integrations.transformers.layerwise import own_text
from fp4kit.integrations.transformers.skeleton import require_language_model
from fp4kit.integrations.transformers.tokenizer import load_tokenizer

DEFAULT_TOKENS = 65536
FEWEST_TOKENS = 1024
MOST_TOKENS = 1 << 22
_ROW_TOKENS = 256
_MOST_HELD_OUT_ROWS = 16
_ROWS_PER_HELD_OUT = 8
# Two passes each keep a token's embedding and its hidden states, in float32 at most, and a layer makes new ones.
_BYTES_PER_FEATURE = 2 * 3 * 4

CalibrateOption = Annotated[
    bool, typer.Option("--calibrate", help="Keep the outputs nearer the dense model's, on text that it writes itself.")
]
TextOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--calibration-text",
        metavar="FILE",
        help="Calibrate on this instead: plain text, or JSON Lines of texts or chat messages. Repeatable.",
    ),
]
TokensOption = Annotated[
    int | None,
    typer.Option(
        "--calibration-tokens",
        metavar="N",
        min=FEWEST_TOKENS,
        max=MOST_TOKENS,
        help=f"Calibrate on this many tokens, instead of {DEFAULT_TOKENS}.",
    ),
]
SeedOption = Annotated[int, typer.Option("--seed", min=0, max=2**32 - 1, help="For the calibration text.")]


def _held_out(rows: int) -> int:
    return min(_MOST_HELD_OUT_ROWS, ceil_div(rows, _ROWS_PER_HELD_OUT))


def calibration_text(
    source: Checkpoint, files: Sequence[Path], tokens: int | None, seed: int, device: torch.device
) -> CalibrationText:
    folder, model = source.config.path.parent, source.skeleton
    require_language_model(model, folder)
    tokenizer = load_tokenizer(folder, model.config)
    length = min(_ROW_TOKENS, options.context_limit(model) or _ROW_TOKENS)
    wanted = ceil_div(tokens or DEFAULT_TOKENS, length)
    shape = wanted + _held_out(wanted), length
    needed = wanted * length * model.get_input_embeddings().weight.shape[1] * _BYTES_PER_FEATURE
    if needed > (memory := device_memory(torch.device("cpu"))):
        problem = f"their activations take up to {shown_bytes(needed)}, and the host has {shown_bytes(memory)}"
        raise typer.BadParameter(f"{wanted * length} are too many: {problem}", param_hint="--calibration-tokens")

    if files:
        rows = read_rows(files, tokenizer, shape, seed)
        options.require_known_tokens(model, rows, folder)
    else:
        with progress_bar("Writing calibration text") as advance:
            rows = own_text(source, tokenizer, shape, seed, device, advance)
    used = min(wanted, len(rows) - _held_out(len(rows))) if len(rows) < shape[0] else wanted
    if used * length < FEWEST_TOKENS:
        fewest = ceil_div(FEWEST_TOKENS, length)
        fewest += _held_out(fewest + 1)
        problem = f"its distinct rows have only {rows.numel()} tokens; expected at least {fewest * length}"
        raise CommandError(f"{' and '.join(map(str, files))}: the calibration text is too short: {problem}")
    if used < wanted:
        note(f"warning: the text gives only {used * length} of {wanted * length} calibration tokens")
    return CalibrationText(rows[:used], rows[used:])
