"""`fp4kit bench moe`"""

import enum
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import torch
import typer

from fp4kit.bench.harness import machine, timing
from fp4kit.bench.harness.measure import by_each_clock
from fp4kit.bench.harness.moe_workloads import Layer
from fp4kit.bench.suites import moe as suite
from fp4kit.cli.bench import report
from fp4kit.cli.bench.layers import FormatOption
from fp4kit.cli.bench.options import PlotOption, parse_shape, require_plottable
from fp4kit.cli.output import JsonOption, note, showing_progress
from fp4kit.formats.spec import FORMATS

AXES = "E,TOP_K,H,I"
NAMES, GATES = ", ".join(suite.LAYERS), ", ".join(suite.GATES)


class RoutingChoice(enum.Enum):
    UNIFORM = "uniform"
    SKEWED = "skewed"


LayerOption = Annotated[
    list[str] | None, typer.Option("--layer", metavar="NAME", help=f"One of {NAMES}, instead of all. Repeatable.")
]
ShapeOption = Annotated[
    list[str] | None, typer.Option("--shape", metavar=AXES, help="Another layer, with SiLU and no biases. Repeatable.")
]
GateOption = Annotated[
    list[str] | None,
    typer.Option("--gate", metavar="NAME", help=f"One of {GATES}, instead of each layer's own. Repeatable."),
]
TokensOption = Annotated[
    list[int] | None, typer.Option("--tokens", metavar="T", help="Instead of 1, 16, 64, 1024 and 4096. Repeatable.")
]
RoutingOption = Annotated[
    list[RoutingChoice] | None,
    typer.Option("--routing", help="How tokens choose their experts, instead of uniform. Repeatable."),
]


def moe(
    layer: LayerOption = None,
    shape: ShapeOption = None,
    tokens: TokensOption = None,
    format: FormatOption = None,
    json: JsonOption = False,
    plot: PlotOption = None,
    gate: GateOption = None,
    routing: RoutingOption = None,
) -> None:
    """Check, then time, mixtures of experts with prepared weights, from one token to prefill."""
    device = timing.default_device()
    on_gpu = device.type == "cuda"
    formats = (format.value,) if format else tuple(FORMATS)
    counts = sorted(set(tokens or (suite.TOKENS if on_gpu else suite.CPU_TOKENS)))
    if counts[0] < 1:
        raise typer.BadParameter(f"expected a positive integer, got {counts[0]}", param_hint="--tokens")
    block = max(FORMATS[name].block for name in formats)
    chosen = list(dict.fromkeys([*map(_named, layer or ()), *(_parsed(text, block) for text in shape or ())]))
    layers = chosen or (_those_that_fit(counts[-1], device) if on_gpu else [suite.CPU_LAYER])
    if gate:
        layers = [_with_gate(each, name) for each in layers for name in dict.fromkeys(gate)]
    if routing:
        layers = [_with_routing(each, choice) for each in layers for choice in dict.fromkeys(routing)]
    for each in layers:
        if refusal := each.refusal(counts[-1], device):
            raise typer.BadParameter(refusal)
    require_plottable(plot)

    report.announce(device)
    if not on_gpu and not chosen:
        note("To end in under a minute, the CPU runs a small layer. --layer, --shape and --tokens choose another.")
    with showing_progress():
        comparisons = by_each_clock(
            [timing.Clock.BACK_TO_BACK], device, lambda: suite.run(device, layers, counts, formats)
        )
    report.print_comparisons(device, comparisons, json)
    if plot:
        from fp4kit.bench.report.plots import plot_expert_times

        with report.writing(plot):
            plot_expert_times(comparisons, len(formats), machine.device_name(device), plot)
    report.require_correct(comparisons)


def _named(name: str) -> Layer:
    if name not in suite.LAYERS:
        raise typer.BadParameter(f"expected one of {NAMES}, got {name!r}", param_hint="--layer")
    return suite.LAYERS[name]


def _with_gate(layer: Layer, name: str) -> Layer:
    if name not in suite.GATES:
        raise typer.BadParameter(f"expected one of {GATES}, got {name!r}", param_hint="--gate")
    return replace(layer, name=f"{layer.name}+{name}", gate=suite.GATES[name])


def _with_routing(layer: Layer, choice: RoutingChoice) -> Layer:
    return replace(layer, name=f"{layer.name}+skewed", is_skewed=True) if choice is RoutingChoice.SKEWED else layer


def _parsed(text: str, block: int) -> Layer:
    experts, top_k, hidden, intermediate = sizes = parse_shape(text, AXES, block=1)
    if top_k > experts:
        raise typer.BadParameter(f"TOP_K must be at most E, {experts}, got {top_k}", param_hint="--shape")
    if hidden % block or intermediate % block:
        message = f"H and I must be multiples of the block, {block}, got {hidden} and {intermediate}"
        raise typer.BadParameter(message, param_hint="--shape")
    return Layer(",".join(map(str, sizes)), experts, top_k, hidden, intermediate)


def _those_that_fit(tokens: int, device: torch.device) -> Sequence[Layer]:
    """Keeps the layers that fit. If none does it keeps all, so that the first is refused with its reason."""
    refusals = {layer: layer.refusal(tokens, device) for layer in suite.LAYERS.values()}
    fitting = [layer for layer, refusal in refusals.items() if refusal is None]
    for refusal in filter(None, refusals.values() if fitting else ()):
        note(f"Left out: {refusal}")
    return fitting or list(refusals)
