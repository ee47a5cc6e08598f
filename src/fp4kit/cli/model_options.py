"""What the commands for models share: their options, and turning the library's complaints into one line."""

from __future__ import annotations

import contextlib
import enum
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fp4kit.bench.harness.timing import default_device
from fp4kit.checkpoint.documents import printable
from fp4kit.cli.output import CommandError, note
from fp4kit.integrations.transformers.load import load
from fp4kit.integrations.transformers.skeleton import require_language_model


class DtypeChoice(enum.Enum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class ActivationsChoice(enum.Enum):
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    FP8 = "fp8"


ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint: a folder, or a Hub id.")]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="Such as cpu or cuda:1. By default the GPU, if there is one.")
]
DtypeOption = Annotated[
    DtypeChoice | None, typer.Option("--dtype", help="Of all that is not packed. By default the checkpoint's.")
]
ActivationsOption = Annotated[
    ActivationsChoice | None, typer.Option("--activations", help="Quantize the input of each FP4 layer to this.")
]


def parse_device(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # Which one depends on the build of torch.
        raise typer.BadParameter(f"{name!r} is not a device of this machine", param_hint="--device") from error
    return probe.device


def load_model(
    folder: Path,
    device: torch.device,
    dtype: DtypeChoice | None,
    activations: ActivationsChoice | None = None,
    mesh: Any = None,
) -> Any:
    """Loads a model that predicts the next token of a text, onto `device`, or this rank's share onto `mesh`."""
    model = load(
        folder,
        device=device if mesh is None else None,
        device_mesh=mesh,
        dtype=getattr(torch, dtype.value) if dtype else None,
        activations=activations.value if activations else None,
    )
    require_language_model(model, folder)
    return model


def context_limit(model: Any) -> int | None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) else None


def require_known_tokens(model: Any, tokens: torch.Tensor, folder: Path) -> None:
    known, highest = model.get_input_embeddings().weight.shape[0], int(tokens.max())
    if highest >= known:
        raise CommandError(f"{folder}: its tokenizer gave token {highest}, and the model knows {known}")


@contextlib.contextmanager
def running(folders: Sequence[Path], *files: str) -> Iterator[None]:
    """transformers checks few settings when it reads them, so a wrong one fails only here, with any kind of error."""
    try:
        yield
    except (OSError, ValueError, ImportError, torch.OutOfMemoryError, CommandError, typer.BadParameter):
        raise  # These say what is wrong by themselves.
    except Exception as error:
        problem = f"the model failed, perhaps on a setting in {' or '.join(files)}: {type(error).__name__}: {error}"
        raise CommandError(f"{' or '.join(map(str, folders))}: {problem}") from error


@contextlib.contextmanager
def _printable_logs() -> Iterator[None]:
    """Other libraries quote a checkpoint's files in their logs."""
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        with contextlib.suppress(TypeError, ValueError):  # The logging module reports a malformed call by itself.
            record.msg, record.args = printable(record.getMessage()), ()
        return record

    logging.setLogRecordFactory(make_printable_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)


@contextlib.contextmanager
def reporting_problems() -> Iterator[None]:
    """Shows each warning as one line, and ends the command with one if a file is wrong or missing."""
    with warnings.catch_warnings(), _printable_logs():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {printable(str(message))}")
        try:
            yield
        except BrokenPipeError:
            raise  # Typer ends quietly when the reader of the output has gone.
        except OSError as error:
            raise CommandError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error
        except (ValueError, ImportError) as error:
            raise CommandError(str(error)) from error
