"""`fp4kit bench vllm`"""

import importlib.util
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fp4kit.bench.harness import timing
from fp4kit.bench.harness.results import OURS
from fp4kit.bench.suites import vllm as benchmark
from fp4kit.bench.suites.vllm import STOCK, Figures, Result
from fp4kit.bench.suites.vllm_models import MODELS, Model
from fp4kit.checkpoint.signals import signals_as_interrupt
from fp4kit.cli.bench import report
from fp4kit.cli.model_options import reporting_problems
from fp4kit.cli.output import CommandError, JsonOption, note, print_rows, showing_progress, shown_bytes
from fp4kit.integrations.vllm import settings
from fp4kit.integrations.vllm.plugin import TESTED_VERSION

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def vllm(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"A checkpoint's folder or Hub name, or shapes with random weights: {', '.join(MODELS)}. "
            "By default, all of those.",
            show_default=False,
        ),
    ] = None,
    timeout: Annotated[int, typer.Option("--timeout", min=1, help="Seconds that an engine may take to start.")] = 1800,
    logs: Annotated[Path | None, typer.Option("--logs", metavar="FOLDER", help="Keep the engines' logs.")] = None,
    json: JsonOption = False,
) -> None:
    """Time whole models in vLLM, with fp4kit's kernels and with vLLM's own."""
    chosen = [_model(name) for name in dict.fromkeys(models or MODELS)]
    if importlib.util.find_spec("vllm") is None:
        raise CommandError(f"this benchmark needs vLLM: pip install 'vllm=={TESTED_VERSION}.*'")
    with reporting_problems():
        settings.activations("mxfp4")  # An engine would take a minute to find a mistyped value.
    if logs is not None:
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise typer.BadParameter(f"cannot make '{logs}': {error.strerror}", param_hint="--logs") from error

    device = timing.default_device()
    workload = benchmark.GPU_WORKLOAD if device.type == "cuda" else benchmark.CPU_WORKLOAD
    report.announce(device)
    if not workload.is_compiled and any(model.config for model in chosen):
        note("The models with random weights are tiny ones of the same architectures.")
    with (
        signals_as_interrupt(then_end=False),  # The engines have sessions of their own, and would outlive this one.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        showing_progress(),
    ):
        results = list(benchmark.run(chosen, workload, device, Path(scratch), logs or Path(scratch), timeout))
    by_model = {model.name: {each.side: each for each in results if each.model == model.name} for model in chosen}
    if json:
        documents = {name: _document(sides) for name, sides in by_model.items()}
        report.print_document(device, {"workload": asdict(workload), "models": documents})
    else:
        report.print_heading(device)
        for name, sides in by_model.items():
            _print_model(name, sides)
    _report_problems(results, has_logs=logs is not None)


def _model(name: str) -> Model:
    if name in MODELS:
        return MODELS[name]
    if not (Path(name).is_dir() or HUB_NAME.fullmatch(name)):
        raise typer.BadParameter(f"{name!r} is not a folder, a Hub name, or one of {', '.join(MODELS)}")
    return Model(name)


def _document(sides: dict[str, Result]) -> dict[str, Any]:
    document: dict[str, Any] = {
        side: asdict(result.figures) if result.figures else {"problem": result.problem}
        for side, result in sides.items()
    }
    ours, stock = sides[OURS].figures, sides[STOCK].figures
    if ours and stock:
        document |= {"speedup": benchmark.speedups(ours, stock), "disagreement": benchmark.disagreement(ours, stock)}
    return document


def _cells(figures: Figures) -> Iterator[str]:
    yield from (f"{rate:,.0f}" for rate in figures.rates.values())
    yield shown_bytes(figures.weight_bytes)
    yield f"{figures.start_seconds:.0f}"
    yield "" if figures.warm_up_seconds is None else f"{figures.warm_up_seconds:.1f}"
    yield "" if figures.late_kernels is None else str(figures.late_kernels)


def _print_model(name: str, sides: dict[str, Result]) -> None:
    timed = {side: figures for side in (STOCK, OURS) if (figures := sides[side].figures)}
    if not timed:
        return
    rows = [(side, *_cells(figures)) for side, figures in timed.items()]
    title = f"{name}: tokens/s"
    if len(timed) == 2:
        ours, stock = timed[OURS], timed[STOCK]
        ratios = [*benchmark.speedups(ours, stock).values(), ours.weight_bytes / max(stock.weight_bytes, 1)]
        rows.append(("ratio", *(f"{ratio:.2f}x" for ratio in ratios)))
        title += f"; log-probabilities differ by {benchmark.disagreement(ours, stock):.3f} on average"
    print(title)
    print_rows(("", *next(iter(timed.values())).rates, "weights", "start, s", "warm-up, s", "late kernels"), rows)


def _report_problems(results: Sequence[Result], *, has_logs: bool) -> None:
    problems = []
    for result in results:
        if result.problem and result.side == STOCK:
            note(f"warning: {result.model}, {STOCK}: {result.problem}")
        elif result.problem:
            problems.append(f"{result.model}: {result.problem}")
        elif result.figures and result.figures.late_kernels:
            problems.append(f"{result.model}: {result.figures.late_kernels} kernels were compiled after start-up")
    if any(result.problem for result in results) and not has_logs:
        note("--logs keeps each engine's whole output.")
    report.fail_on(problems)
