"""`fp4kit quantize`"""

import collections
import contextlib
import enum
import functools
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from fp4kit.checkpoint.atomic import check_target
from fp4kit.checkpoint.documents import printable
from fp4kit.checkpoint.signals import signals_as_interrupt
from fp4kit.checkpoint.sources import CONFIG, find_folder
from fp4kit.cli import calibration_text as calibration
from fp4kit.cli.bench.options import FormatChoice
from fp4kit.cli.layer_kinds import AllOption, kinds, shown_kind
from fp4kit.cli.model_options import DeviceOption, ModelArgument, parse_device, reporting_problems, running
from fp4kit.cli.output import JsonOption, note, print_json, print_rows, progress_bar, shown_bytes, shown_shape
from fp4kit.formats.spec import NVFP4, Format
from fp4kit.integrations.transformers.convert import CalibrationText, LayerReport, Report, convert, open_source, sqnr_db
from fp4kit.quantization.calibration.results import describe_fallbacks
from fp4kit.quantization.layers import summary
from fp4kit.quantization.model import DEFAULT_SKIP, choose_recipe, default_format

FORMAT_HELP = "By default nvfp4, and for gpt-oss mxfp4."
RECIPE_HELP = "For nvfp4: search (default) or nearest. For mxfp4: even (default), floor, ceil or rceil."
SKIP_HELP = "Leave these layers dense, besides lm_head: parts of a name, with wildcards. Repeatable."
INCLUDE_HELP = "Pack these layers though they are dense by default, as vision towers are. '*' names all. Repeatable."
ACTIVATIONS_HELP = "Calibrate, and record input scales too, so that the checkpoint is W4A4."
WORST_SHOWN = 3


class ActivationsChoice(enum.Enum):
    NVFP4 = "nvfp4"


def quantize(
    model: ModelArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")],
    format: Annotated[FormatChoice | None, typer.Option("--format", help=FORMAT_HELP)] = None,
    recipe: Annotated[str | None, typer.Option("--recipe", help=RECIPE_HELP)] = None,
    skip: Annotated[list[str] | None, typer.Option("--skip", metavar="NAME", help=SKIP_HELP)] = None,
    include: Annotated[list[str] | None, typer.Option("--include", metavar="NAME", help=INCLUDE_HELP)] = None,
    calibrate: calibration.CalibrateOption = False,
    calibration_text: calibration.TextOption = None,
    calibration_tokens: calibration.TokensOption = None,
    seed: calibration.SeedOption = 0,
    activations: Annotated[ActivationsChoice | None, typer.Option("--activations", help=ACTIVATIONS_HELP)] = None,
    device: DeviceOption = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the checkpoint in OUT.")] = False,
    json: JsonOption = False,
    every_layer: AllOption = False,
) -> None:
    """Quantize a dense or FP8 checkpoint's linear layers and experts, a few tensors at a time, into a new one."""
    if format:
        _choose_recipe(format.value, recipe, activations)  # A wrong recipe is reported before any download.
    where, patterns = parse_device(device), [*DEFAULT_SKIP, *(skip or ())]
    with reporting_problems():
        check_target(out, force)
        source = open_source(find_folder(model), out)
        spec, recipe = _choose_recipe(format.value if format else default_format(source.skeleton), recipe, activations)
        get_text = None
        if calibrate or calibration_text or calibration_tokens or activations:
            files = calibration_text or ()
            get_text = functools.partial(calibration.calibration_text, source, files, calibration_tokens, seed, where)
        blaming_the_model = running([source.config.path.parent], CONFIG) if get_text else contextlib.nullcontext()
        with blaming_the_model, signals_as_interrupt(then_end=False), progress_bar("Quantizing") as advance:
            report = convert(
                source,
                out,
                spec,
                recipe,
                skip=patterns,
                include=include or (),
                overwrite=force,
                device=where,
                advance=advance,
                get_text=get_text,
                is_w4a4=activations is not None,
            )
    text = report.text
    if json:
        document = {"folder": str(out), "format": spec.name, "recipe": recipe} | _as_json(report)
        print_json(document | ({"calibration": _calibration_as_json(report, text)} if text else {}))
        _warn_if_worse(report, out)
        return
    _print_layers(report.layers, every_layer)
    method = f"calibrated on {text.rows.numel()} tokens" if text else f"recipe {recipe}"
    method += ", with input scales" if activations else ""
    print(f"{len(report.layers)} layers in {spec.name} ({method}), weight SQNR {_decibels(sqnr_db(report.layers))}")
    if report.source_is_fp8:
        print("The source is FP8. SQNR is against its decoded weights, and layers left dense are written decoded.")
    _print_dense(report)
    print(f"Wrote {out}: {shown_bytes(report.packed_bytes)}, from {shown_bytes(report.dense_bytes)}")
    if text:
        _print_calibration(report, text, recipe)
    _warn_if_worse(report, out)


def _warn_if_worse(report: Report, out: Path) -> None:
    if report.divergences and report.divergences[0] > report.divergences[1]:
        note(
            f"warning: calibration made this model worse than plain rounding, on the held-out text. Replace {out} "
            "(--force): quantize without calibration, or with more --calibration-tokens of varied --calibration-text."
        )


def _print_calibration(report: Report, text: CalibrationText, recipe: str) -> None:
    for line in describe_fallbacks(report.fallbacks):
        print(f"Not calibrated, but rounded by {recipe}: {printable(line)}")
    result = "unknown, as the logits hold NaN or Inf"
    if report.divergences:
        ours, plain = report.divergences
        result = f"{ours:.4f} nats a token, against {plain:.4f} with plain rounding ({recipe})"
    print(f"Weight-only KL divergence on {text.held_out.numel()} held-out tokens: {result}")


def _calibration_as_json(report: Report, text: CalibrationText) -> dict[str, Any]:
    ours, plain = report.divergences or (None, None)
    return {
        "tokens": text.rows.numel(),
        "held_out_tokens": text.held_out.numel(),
        "kl_divergence": ours,
        "plain_kl_divergence": plain,
        "fallbacks": {name: collections.Counter(reasons) for name, reasons in report.fallbacks.items()},
    }


def _print_layers(layers: list[LayerReport], every_layer: bool) -> None:
    groups = [[each] for each in layers] if every_layer else kinds(layers, attrgetter("name"), attrgetter("shape"))
    rows = [
        (
            shown_kind([layer.name for layer in group]),
            str(len(group)),
            shown_shape(group[0].shape),
            shown_bytes(sum(layer.dense_bytes for layer in group)),
            shown_bytes(sum(layer.packed_bytes for layer in group)),
            _decibels(sqnr_db(group)),
        )
        for group in groups
    ]
    print_rows(("layer", "count", "shape", "dense", "packed", "SQNR"), rows)
    lossy = sorted((value, layer.name) for layer in layers if (value := sqnr_db([layer])) is not None)
    if lossy and len(groups) < len(layers):
        print("Lowest SQNR (--all lists every layer):")
        for value, name in lossy[:WORST_SHOWN]:
            print(f"  {_decibels(value)}  {shown_kind([name])}")


def _print_dense(report: Report) -> None:
    by_reason: dict[str | None, list[str]] = {}
    for name in report.dense_layers:
        by_reason.setdefault(report.dense_by_default.get(name), []).append(name)
    for reason, names in by_reason.items():
        shown = summary([shown_kind(kind) for kind in kinds(names, str, lambda name: None)])
        print(f"Left dense ({reason}): {shown}" if reason else f"Left dense: {shown}")
    if report.dense_by_default:
        print("--include NAME packs a layer that was left dense for a reason in brackets.")
    if report.carried:
        print(f"Carried over, for other engines: {report.carried}")


def _choose_recipe(format: str, recipe: str | None, activations: ActivationsChoice | None) -> tuple[Format, str]:
    if activations and format != NVFP4.name:
        raise typer.BadParameter(f"the weights are {format}; expected --format nvfp4", param_hint="--activations")
    try:
        return choose_recipe(format, recipe)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--recipe") from error


def _decibels(value: float | None) -> str:
    return "exact" if value is None else f"{value:.2f} dB"


def _as_json(report: Report) -> dict[str, Any]:
    layers = [
        {
            "name": layer.name,
            "shape": layer.shape,
            "dense_bytes": layer.dense_bytes,
            "packed_bytes": layer.packed_bytes,
            "sqnr_db": sqnr_db([layer]),
        }
        for layer in report.layers
    ]
    return {
        "dense_bytes": report.dense_bytes,
        "packed_bytes": report.packed_bytes,
        "sqnr_db": sqnr_db(report.layers),
        "layers": layers,
        "dense_layers": report.dense_layers,
        "dense_by_default": report.dense_by_default,
    }
