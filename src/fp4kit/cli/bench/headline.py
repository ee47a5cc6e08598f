"""`fp4kit bench`"""

from typing import Annotated

import typer

from fp4kit.bench.harness import machine, timing
from fp4kit.bench.harness.measure import by_each_clock
from fp4kit.bench.harness.results import Comparison
from fp4kit.bench.suites import gemm_tasks, headline
from fp4kit.cli.bench import report
from fp4kit.cli.bench.options import (
    ClockOption,
    PlotOption,
    TaskOption,
    chosen_clocks,
    parse_shape,
    require_feasible,
    require_plottable,
)
from fp4kit.cli.output import JsonOption, showing_progress
from fp4kit.formats.spec import MXFP4
from fp4kit.tasks import gemv, mm
from fp4kit.tasks.catalog import TASKS

ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="M,N,K", help="Time quantize + GEMM at this shape, and the GEMV too if M is 1. Repeatable."
    ),
]


def bench(
    context: typer.Context,
    shape: ShapeOption = None,
    json: JsonOption = False,
    plot: PlotOption = None,
    task: TaskOption = None,
    clock: ClockOption = None,
) -> None:
    """Check, then time, the leaderboard tasks beside their peers. By default a CPU runs only the first two."""
    if context.invoked_subcommand:
        if shape or json or plot or task or clock:
            raise typer.BadParameter(f"options go after '{context.invoked_subcommand}'")
        return

    device = timing.default_device()
    if task and shape:
        raise typer.BadParameter("a task has its own shapes", param_hint="--task")
    usual = [*TASKS.values()] if device.type == "cuda" and not shape else [mm.TASK, gemv.TASK]
    chosen = [TASKS[choice.value] for choice in task] if task else usual
    mm_shapes = headline.MM_SHAPES if mm.TASK in chosen else ()
    gemv_shapes = headline.GEMV_SHAPES if gemv.TASK in chosen else ()
    if shape:
        parsed = dict.fromkeys(parse_shape(text, "M,N,K", MXFP4.block) for text in shape)
        mm_shapes = tuple((m, n, k) for m, n, k in parsed)
        gemv_shapes = tuple((n, k, 1) for m, n, k in parsed if m == 1)
        for sizes in mm_shapes:
            require_feasible(*sizes, device)
    clocks = chosen_clocks(clock, device)
    require_plottable(plot)

    def run() -> list[Comparison]:
        first = headline.run(device, mm_shapes, gemv_shapes)
        return first + [gemm_tasks.run(device, each) for each in gemm_tasks.TITLES if each in chosen]

    report.announce(device)
    with showing_progress():
        comparisons = by_each_clock(clocks, device, run)
    report.print_comparisons(device, comparisons, json)
    if plot:
        from fp4kit.bench.report.plots import plot_times

        with report.writing(plot):
            plot_times(comparisons, machine.device_name(device), plot)
    report.require_correct(comparisons)
