"""Results as tables for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table

from fp4kit.bench.harness.results import BEST, CONTENDERS, FLOOR, OURS, Comparison, mean_times, over_floor, speedups
from fp4kit.bench.suites.bandwidth import Bandwidth
from fp4kit.bench.suites.latency import Latency

MISSING = "-"
FAILED = "failed"
CPU_BEST_LEGEND = "'best' is the faster of torch's two dense GEMMs, shape by shape."
LEGEND = "Times are in µs. '÷ floor' is fp4kit's time over the read floor; 'vs' is fp4kit's speed-up over a peer."
BEST_LEGEND = "'best' is the faster of torch's dense GEMM and Humming, shape by shape."


def comparison_table(comparison: Comparison, *, means_only: bool = False) -> Table:
    axes = ["M"] if means_only else list(comparison.cases[0].shape)
    names = [name for name in CONTENDERS if any(name in case.timings for case in comparison.cases)]
    peers = [name for name in names if name not in (OURS, FLOOR)] + [BEST] * has_best([comparison])
    headings = [name.replace(" ", "\n") for name in names]
    title = f"{comparison.name}: {comparison.caption}" + ", geometric means" * means_only
    table = _table(title, [*axes, *headings, "÷\nfloor", *(f"vs\n{peer}" for peer in peers)])

    def cells(times: dict[str, float], failed: Iterable[str] = ()) -> list[str]:
        row = [FAILED if name in failed else _number(times.get(name)) for name in names]
        return [*row, _number(over_floor(times)), *(_number(speedups(times).get(peer), "x") for peer in peers)]

    for shared, cases in comparison.groups():
        if means_only:
            table.add_row(str(shared["M"]), *cells(mean_times(cases)))
            continue
        for case in cases:
            failed = [name for name, timing in case.timings.items() if timing.problem]
            table.add_row(*map(str, case.shape.values()), *cells(case.times(), failed))
        if len(cases) > 1:
            table.add_row(*[""] * (len(axes) - 2), "geo.", "mean", *cells(mean_times(cases)), style="bold")
            table.add_section()
    return table


def has_best(comparisons: Sequence[Comparison]) -> bool:
    return any(BEST in case.times() for comparison in comparisons for case in comparison.cases)


def bandwidth_table(bandwidth: Bandwidth) -> Table:
    rows, columns = bandwidth.shape
    title = f"quantize, {rows} x {columns} bf16; a copy moves {bandwidth.copy_gb_per_s:.0f} GB/s"
    table = _table(title, ["format", "tensor scale", "MB moved", "µs", "of copy bandwidth"])
    if any(case.reference_us for case in bandwidth.cases):
        table.add_column("vs reference", justify="right")
    for case in bandwidth.cases:
        fraction = MISSING if case.fraction_of_copy is None else f"{case.fraction_of_copy:.1%}"
        us = FAILED if case.problem else _number(case.us)
        cells = [case.format, case.tensor_scale or MISSING, f"{case.nbytes / 1e6:.1f}", us, fraction]
        if case.reference_us and case.us and not case.problem:
            cells.append(_number(case.reference_us / case.us, "x"))
        table.add_row(*cells)
    return table


def latency_table(latencies: Sequence[Latency]) -> Table:
    measures = ["host time,\nµs", "torch.mm's,\nµs", "first call,\ns", "from the\ndisk cache, s"]
    table = _table("linear on a prepared MXFP4 weight: cost to the host", ["M", "N", "K", "activations", *measures])
    for each in latencies:
        host = (_number(each.host_us), _number(each.torch_mm_host_us))
        first = (f"{each.first_call_s:.3f}", f"{each.first_call_cached_s:.3f}")
        table.add_row(*map(str, each.shape.values()), each.activations or "bf16", *host, *first)
    return table


def _table(title: str, headings: Sequence[str]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, min_width=len(title))
    table.collapse_padding = True
    table.pad_edge = False
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _number(value: float | None, unit: str = "") -> str:
    """Shows at least three significant digits of any value from 1 up."""
    if value is None:
        return MISSING
    decimals = 2 if value < 100 else 1 if value < 1000 else 0
    return f"{value:.{decimals}f}{unit}"
