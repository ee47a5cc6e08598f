"""`fp4kit bench layers`"""

import enum
from typing import Annotated

import typer

from fp4kit.bench.harness import machine, timing
from fp4kit.bench.harness.measure import by_each_clock
from fp4kit.bench.suites import layers as suite
from fp4kit.cli.bench import report
from fp4kit.cli.bench.options import (
    ClockOption,
    FormatChoice,
    PlotOption,
    chosen_clocks,
    parse_shape,
    require_feasible,
    require_plottable,
)
from fp4kit.cli.output import JsonOption, note, showing_progress
from fp4kit.formats.spec import FORMATS


class DtypeChoice(enum.Enum):
    BF16 = "bf16"
    FP16 = "fp16"


RowsOption = Annotated[
    list[int] | None,
    typer.Option("--m", metavar="M", help="Rows of activations, instead of 1, 16, 64, 256 and 4096. Repeatable."),
]
ShapeOption = Annotated[
    list[str] | None, typer.Option("--shape", metavar="N,K", help="A weight, instead of Llama-3-8B's. Repeatable.")
]
FormatOption = Annotated[FormatChoice | None, typer.Option("--format", help="One weight format, instead of both.")]
DtypeOption = Annotated[DtypeChoice, typer.Option("--dtype", help="The type of the activations and the result.")]


def layers(
    m: RowsOption = None,
    shape: ShapeOption = None,
    format: FormatOption = None,
    dtype: DtypeOption = DtypeChoice.BF16,
    json: JsonOption = False,
    plot: PlotOption = None,
    clock: ClockOption = None,
) -> None:
    """Check, then time, linear layers with prepared weights, from one token to prefill."""
    device = timing.default_device()
    on_gpu = device.type == "cuda"
    formats = (format.value,) if format else suite.FORMATS
    block = max(FORMATS[name].block for name in formats)
    parsed = dict.fromkeys(parse_shape(text, "N,K", block) for text in shape or ())
    shapes = tuple((n, k) for n, k in parsed) or (suite.SHAPES if on_gpu else suite.CPU_SHAPES)
    rows = sorted(set(m or (suite.ROWS if on_gpu else suite.CPU_ROWS)))
    if rows[0] < 1:
        raise typer.BadParameter(f"expected a positive integer, got {rows[0]}", param_hint="--m")
    for n, k in shapes:
        require_feasible(rows[-1], n, k, device)
    clocks = chosen_clocks(clock, device)
    require_plottable(plot)

    report.announce(device)
    if not on_gpu and not (m and shape):
        note("To end in about a minute, the CPU runs only a part of the suite. --shape and --m choose another.")
    with showing_progress():
        comparisons = by_each_clock(clocks, device, lambda: suite.run(device, shapes, rows, formats, dtype.value))
    report.print_comparisons(device, comparisons, json, suite.weight_only(comparisons))
    if plot:
        from fp4kit.bench.report.plots import plot_speedups

        with report.writing(plot):
            plot_speedups(comparisons, dtype.value, machine.device_name(device), plot)
    report.require_correct(comparisons)
