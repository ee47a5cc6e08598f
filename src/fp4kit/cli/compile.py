"""`fp4kit compile`"""

import contextlib
import enum
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from fp4kit.backends.interface import LinearProblem
from fp4kit.cli.architectures import ArchOption, needing_compilers, target_named
from fp4kit.cli.bench.options import FormatChoice, TaskOption, parse_shape
from fp4kit.cli.output import JsonOption, note, print_json, print_table
from fp4kit.formats.spec import FORMATS, MXFP4
from fp4kit.tasks import mm
from fp4kit.tasks.catalog import TASKS

_LARGEST_SIZE = 2**31 - 1
_FACTS = (
    "backend",
    "plan",
    "grid",
    "threads",
    "registers",
    "spill_bytes",
    "shared_bytes",
    "barriers",
    "matrix_instruction",
)


class ActivationsChoice(enum.Enum):
    NONE = "none"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    FP8 = "fp8"


OutOption = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the assembly or PTX files.")]
ShapeOption = Annotated[
    list[str] | None, typer.Option("--shape", metavar="M,N,K", help="A product, instead of the tasks'. Repeatable.")
]
FormatOption = Annotated[FormatChoice | None, typer.Option("--format", help="The weight's format, instead of mxfp4.")]
ActivationsOption = Annotated[
    ActivationsChoice | None,
    typer.Option("--activations", help="How the activations are rounded, instead of to the weight's format."),
]


def _problems(
    texts: list[str], format_choice: FormatChoice | None, choice: ActivationsChoice | None
) -> dict[str, LinearProblem]:
    """By the name that their files get."""
    format = FORMATS[format_choice.value] if format_choice else MXFP4
    rounding = choice.value if choice else format.name
    block = max(format.block, FORMATS.get(rounding, format).block)
    shapes = [parse_shape(text, "M,N,K", block) for text in texts]
    if any(size > _LARGEST_SIZE for shape in shapes for size in shape):
        raise typer.BadParameter(f"expected sizes of at most {_LARGEST_SIZE}", param_hint="--shape")
    activations = None if choice == ActivationsChoice.NONE else rounding
    return {
        f"{format.name}-{rounding}-{m}x{n}x{k}": mm.mm_problem(m, n, k, format, activations)
        for m, n, k in shapes or (*mm.TASK.timed_shapes, *mm.TASK.checked_shapes)
    }


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise typer.BadParameter(f"cannot write '{path}': {error.strerror}", param_hint="--out") from error


def _table(rows: list[dict[str, object]], *, is_amd: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, value in rows[0].items():
        heading = name.replace("_", " ") + (" (LDS)" if is_amd and name == "shared_bytes" else "")
        table.add_column(heading, justify="right" if isinstance(value, int) else "left")
    for row in rows:
        table.add_row(*("-" if value is None else str(value) for value in row.values()))
    return table


def compile_kernels(
    arch: ArchOption,
    out: OutOption,
    shape: ShapeOption = None,
    format: FormatOption = None,
    activations: ActivationsOption = None,
    json: JsonOption = False,
    task: TaskOption = None,
) -> None:
    """Build, with no GPU, the kernels that a chip would run, and write their AMD assembly or PTX."""
    target = target_named(arch)
    tasks = [TASKS[choice.value] for choice in task] if task else [*TASKS.values()]
    if shape or format or activations:
        if task:
            raise typer.BadParameter("a task has its own shapes, format and activations", param_hint="--task")
        tasks = [mm.TASK]
    # The files of this task are named as those of any other product are.
    products = _problems(shape or [], format, activations) if mm.TASK in tasks else {}
    with _writing(out):
        out.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, object]] = []
    with needing_compilers():
        from fp4kit.tasks.builds import builds, task_builds

        named = {name: builds(problem, target) for name, problem in products.items()}
        for each in tasks:
            if each is not mm.TASK:
                named |= task_builds(each, target)
        for position, (name, its_builds) in enumerate(named.items(), 1):
            note(f"[{position}/{len(named)}] compiling {name} for {arch}")
            for build in its_builds:
                path = out / f"{arch}-{name}-{build.kernel}.{'s' if target.is_amd else 'ptx'}"
                with _writing(path):
                    path.write_text(build.text, encoding="utf-8")
                rows.append({"file": path.name} | {fact: getattr(build, fact) for fact in _FACTS})
    if json:
        print_json({"arch": arch, "kernels": rows})
    else:
        print_table(_table(rows, is_amd=target.is_amd))
