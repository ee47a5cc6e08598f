"""Results as pictures. Importing this needs matplotlib."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4kit.bench.harness import results
from fp4kit.bench.harness.results import CONTENDERS, FLOOR, OURS, Comparison, mean_times, split_by_clock

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    OURS: "#0072b2",
    FLOOR: "#c8c8c8",
    results.BF16: "#555555",
    results.FP16: "#555555",
    results.FP32: "#d55e00",
    results.CUBLAS_FP8: "#009e73",
    results.HUMMING: "#e69f00",
    results.HUMMING_FP8: "#cc79a7",
}
DPI = 130


def plot_times(comparisons: Sequence[Comparison], device_name: str, path: Path) -> None:
    """One subplot for each workload, with a group of bars for each shape. Each clock has a column."""
    most_shapes = max(len(comparison.cases) for comparison in comparisons)
    columns = len(split_by_clock(comparisons))
    rows = len(comparisons) // columns
    figure = Figure(figsize=(columns * max(7, 1.6 * (most_shapes + 1)), 3.6 * rows), layout="constrained")
    for axes, comparison in zip(figure.subplots(rows, columns, squeeze=False).T.flat, comparisons, strict=True):
        _draw_bars(axes, comparison)
    _finish(figure, f"Time per call on {device_name} (lower is better)", path)


def plot_speedups(comparisons: Sequence[Comparison], dense: str, device_name: str, path: Path) -> None:
    """One subplot for each kind of layer, with a line of speed-up over `dense` against M for each contender."""
    columns = 2 if len(comparisons) == 4 else len(split_by_clock(comparisons)[0])  # Each clock gets a row.
    rows = len(comparisons) // columns
    figure = Figure(figsize=(max(8, 5 * columns), 0.8 + 3.6 * rows), layout="constrained")
    subplots = figure.subplots(rows, columns, squeeze=False, sharey=True)
    for axes, comparison in zip(subplots.flat, comparisons, strict=True):
        _draw_lines(axes, comparison, dense)
    for axes in subplots[:, 0]:
        axes.set_ylabel(f"speed-up over {dense}")
        axes.set_ylim(bottom=0)
    _finish(figure, f"Linear layers on {device_name}\ngeometric mean over the shapes (higher is better)", path)


def plot_expert_times(comparisons: Sequence[Comparison], columns: int, device_name: str, path: Path) -> None:
    """A row of subplots for each layer, with a line of time against tokens for each contender."""
    rows = len(comparisons) // columns
    figure = Figure(figsize=(max(8, 5 * columns), 0.8 + 3.6 * rows), layout="constrained")
    subplots = figure.subplots(rows, columns, squeeze=False, sharey="row")
    for axes, comparison in zip(subplots.flat, comparisons, strict=True):
        times = {case.shape["tokens"]: case.times() for case in comparison.cases}
        for name in CONTENDERS:
            _draw_line(axes, name, {tokens: each[name] for tokens, each in times.items() if name in each}, "{:.0f}")
        _set_token_axis(axes, list(times))
        axes.set(title=f"{comparison.name}\n{comparison.caption}", xlabel="tokens", ylabel="µs", yscale="log")
    _finish(figure, f"Mixtures of experts on {device_name} (lower is better)", path)


def _draw_bars(axes: Axes, comparison: Comparison) -> None:
    groups = [(", ".join(map(str, case.shape.values())), case.times()) for case in comparison.cases]
    if len(groups) > 1:
        groups.append(("geometric mean", mean_times(comparison.cases)))
    names = [name for name in CONTENDERS if any(name in times for _, times in groups)]
    slowest = max((us for _, times in groups for us in times.values()), default=0)
    unit, unit_us = ("ms", 1000) if slowest >= 1000 else ("µs", 1)
    width = 0.88 / max(len(names), 1)
    for index, name in enumerate(names):
        centres = [group + (index - (len(names) - 1) / 2) * width for group in range(len(groups))]
        heights = [times.get(name, math.nan) / unit_us for _, times in groups]
        bars = axes.bar(centres, heights, width, label=name, color=COLOURS[name])
        axes.bar_label(bars, fmt="%.3g", fontsize=8, padding=1)
    axes.set_xticks(range(len(groups)), [label for label, _ in groups])
    axes.set(title=comparison.caption, xlabel=", ".join(comparison.cases[0].shape), ylabel=unit)
    axes.margins(x=0.02, y=0.1)


def _draw_lines(axes: Axes, comparison: Comparison, dense: str) -> None:
    means = {shared["M"]: mean_times(cases) for shared, cases in comparison.groups()}
    axes.axhline(1, color=COLOURS[dense], linestyle="--", linewidth=1, label=dense)
    for name in CONTENDERS:
        points = {m: times[dense] / times[name] for m, times in means.items() if name in times and dense in times}
        if name not in (FLOOR, dense):
            _draw_line(axes, name, points, "{:.2f}")
    _set_token_axis(axes, list(means))
    axes.set(title=comparison.caption, xlabel="M (tokens)")


def _draw_line(axes: Axes, name: str, points: dict[int, float], label_format: str) -> None:
    if not points:
        return
    width, layer = (2.5, 3) if name == OURS else (1.5, 2)
    axes.plot(*zip(*points.items(), strict=True), "o-", color=COLOURS[name], lw=width, zorder=layer, label=name)
    if name == OURS:
        for point in points.items():
            label = label_format.format(point[1])
            axes.annotate(label, point, xytext=(0, 6), textcoords="offset points", color=COLOURS[OURS])


def _set_token_axis(axes: Axes, counts: Sequence[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, [str(count) for count in counts])
    axes.minorticks_off()
    axes.margins(x=0.1, y=0.15)


def _finish(figure: Figure, title: str, path: Path) -> None:
    legend: dict[str, Artist] = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#eeeeee")
        axes.set_axisbelow(True)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    names = [name for name in CONTENDERS if name in legend]
    if names:
        handles = [legend[name] for name in names]
        figure.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)
    figure.suptitle(title, fontweight="bold")
    figure.savefig(path, dpi=DPI)
