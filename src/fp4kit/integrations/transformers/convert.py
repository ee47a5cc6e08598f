"""Converting a dense or FP8 checkpoint to a packed one, a few tensors at a time. Only calibration runs the model."""

from __future__ import annotations

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Collection, Container, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoint.atomic import atomic_folder
from fp4kit.checkpoint.documents import FileError, write_json
from fp4kit.checkpoint.memory import require_memory
from fp4kit.checkpoint.schemes.interface import Scheme
from fp4kit.checkpoint.sources import CONFIG, GENERATION_CONFIG
from fp4kit.checkpoint.tensor_files import LazyTensor
from fp4kit.checkpoint.tokenizer_files import copy_file, copy_tokenizer
from fp4kit.checkpoint.weight_files import write_weights
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.spec import Format
from fp4kit.integrations.transformers.carried import carried_from
from fp4kit.integrations.transformers.checkpoint import Checkpoint, open_checkpoint, without_notes_on_running
from fp4kit.integrations.transformers.layerwise import layerwise_calibration
from fp4kit.integrations.transformers.other_readers import warn
from fp4kit.integrations.transformers.source_layout import SourceLayout
from fp4kit.integrations.transformers.stored_names import module_of
from fp4kit.integrations.transformers.writer import PackedWeight, Writer, without_settings
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.kept_dense import kept_dense
from fp4kit.quantization.layers import is_named_by, weights_of
from fp4kit.quantization.model import layers_to_quantize
from fp4kit.quantization.siblings import sibling_groups
from fp4kit.quantization.stacks import Stack, stack_of
from fp4kit.quantization.weights import quantize_siblings, row_slabs, stack_weights

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 8192
_MOST_BATCHES = 256  # Each takes two threads.


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    dense_bytes: int
    packed_bytes: int
    # These are the sums of the squares of the weights, and of their errors.
    signal: float
    noise: float


@dataclass(frozen=True)
class CalibrationText:
    """Both are tokens `[rows, length]`."""

    rows: torch.Tensor
    held_out: torch.Tensor

    def batches(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        rows, length = self.rows.shape
        tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
        return tuple(self.rows.split(max(tokens // length, ceil_div(rows, _MOST_BATCHES))))


@dataclass
class Report:
    dense_bytes: int
    packed_bytes: int = 0
    layers: list[LayerReport] = field(default_factory=list)
    dense_layers: list[str] = field(default_factory=list)
    dense_by_default: dict[str, str] = field(default_factory=dict)  # It gives the reason for some of those.
    carried: str = ""
    source_is_fp8: bool = False
    text: CalibrationText | None = None
    fallbacks: dict[str, Sequence[str]] = field(default_factory=dict)  # Why each matrix in a layer was not calibrated.
    divergences: tuple[float, float] | None = None  # On the held-out text: calibrated, and plainly rounded.


def sqnr_db(layers: Collection[LayerReport]) -> float | None:
    """Returns the ratio of signal to quantization noise, or None if nothing was lost."""
    signal, noise = sum(layer.signal for layer in layers), sum(layer.noise for layer in layers)
    return 10 * math.log10(signal / noise) if signal and noise else None


def _energies(stored: LazyTensor, dense: torch.Tensor, packed: FP4Tensor) -> tuple[float, float]:
    """Returns the sums of the squares of the weights and of their errors."""
    signal = noise = 0.0
    for rows in row_slabs(dense):
        exact = dense[rows].double()
        signal += exact.square().sum().item()
        noise += exact.sub_(packed[rows].dequantize()).square_().sum().item()
    if not math.isfinite(signal):
        raise stored.error("holds NaN or Inf")
    return signal, noise


@dataclass(frozen=True)
class _Quantizer:
    """Reads and quantizes weights, and adds each to the report."""

    checkpoint: Checkpoint
    format: Format
    recipe: str
    device: torch.device
    report: Report

    def rounded(self, groups: Iterable[Sequence[str]]) -> Generator[tuple[str, PackedWeight], None, None]:
        for names in groups:
            if stack := stack_of(self.checkpoint.skeleton.get_submodule(names[0])):
                keys = [f"{names[0]}.{own}" for own in stack.projections]
                yield from ((key, PackedWeight(self._projection(key, stack))) for key in keys)
            else:
                yield from self._siblings([f"{name}.weight" for name in names])

    def calibrated(
        self, groups: Sequence[Sequence[str]], text: CalibrationText, *, is_w4a4: bool
    ) -> Generator[tuple[str, PackedWeight], None, None]:
        calibration = layerwise_calibration(self.checkpoint, groups, self.format, self.recipe, self.device)
        with contextlib.closing(calibration.run(text.batches(self.device), text.held_out.split(1))) as results:
            for key, result in results:
                self._measure(key, result.weight.to(self.device))
                if result.fallbacks:
                    self.report.fallbacks[self.report.layers[-1].name] = result.fallbacks
                # The config has promised a scale. Under 1, block scales alone cover inputs of up to 2688.
                input_scale = torch.ones(()) if result.input_scale is None else result.input_scale
                yield key, PackedWeight(result.weight, input_scale if is_w4a4 else None)
        ours, plain = map(statistics.fmean, zip(*calibration.divergences, strict=True))
        self.report.divergences = (ours, plain) if math.isfinite(ours + plain) else None

    def _measure(self, key: str, packed: FP4Tensor) -> None:
        whole, stack = self.checkpoint.dense[key], stack_of(self.checkpoint.skeleton.get_submodule(module_of(key)))
        if stack is None:
            energies = [_energies(whole, whole.read().to(self.device), packed)]
        else:
            energies = [
                _energies(whole[each], stack.oriented(whole[each].read().to(self.device)), packed[each])
                for each in range(stack.experts)
            ]
        self._record(key, packed, *map(sum, zip(*energies, strict=True)))

    def _siblings(self, keys: list[str]) -> Iterator[tuple[str, PackedWeight]]:
        stored = [self.checkpoint.dense[key] for key in keys]
        dense = [each.read().to(self.device) for each in stored]
        for index, packed in enumerate(quantize_siblings(dense, self.format, self.recipe)):
            self._record(keys[index], packed, *_energies(stored[index], dense[index], packed))
            yield keys[index], PackedWeight(packed)

    def _projection(self, key: str, stack: Stack) -> FP4Tensor:
        """Reads one expert at a time, as together they may be a hundred times the largest tensor in the files."""
        energies = []

        def quantize_expert(stored: LazyTensor) -> FP4Tensor:
            dense = stack.oriented(stored.read().to(self.device)).contiguous()
            [packed] = quantize_siblings([dense], self.format, self.recipe)
            energies.append(_energies(stored, dense, packed))
            return packed

        whole = self.checkpoint.dense[key]
        packed = stack_weights(stack.experts, (quantize_expert(whole[expert]) for expert in range(stack.experts)))
        self._record(key, packed, *map(sum, zip(*energies, strict=True)))
        return packed

    def _record(self, key: str, packed: FP4Tensor, signal: float, noise: float) -> None:
        stored = self.checkpoint.dense[key]
        name = stored.name.removesuffix(".weight")
        self.report.layers.append(LayerReport(name, tuple(packed.shape), stored.nbytes, packed.nbytes, signal, noise))


def open_source(source: Path, target: Path) -> Checkpoint:
    if target.exists() and target.samefile(source):
        raise FileError(target, "it is the source, whose dense weights would be lost; expected another folder")
    with without_notes_on_running():
        checkpoint = open_checkpoint(source)
    if checkpoint.family and checkpoint.packed:
        raise FileError(checkpoint.config.path, f"it is quantized already ({checkpoint.family.name})")
    largest = max(checkpoint.weights.tensors.values(), key=lambda tensor: tensor.nbytes)
    require_memory(largest.path, f"tensor {largest.name}", largest.nbytes, torch.device("cpu"))
    return checkpoint


def _left_dense(skeleton: torch.nn.Module, chosen: Container[str]) -> list[str]:
    layers = (name for name, each in skeleton.named_modules() if isinstance(each, torch.nn.Linear) or stack_of(each))
    return [name for name in layers if name not in chosen]


def _choose(
    skeleton: Any, format: Format, skip: Iterable[str], include: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """Returns the layers to pack, and the reason for each that could be and stays dense."""
    possible = layers_to_quantize(skeleton, format, None, skip)
    for pattern in include:
        if not any(is_named_by(name, pattern) for name in possible):
            warnings.warn(f"include has {pattern!r}, which names no layer that can be packed", stacklevel=2)
    reasons = kept_dense(skeleton, possible, include)
    return [name for name in possible if name not in reasons], reasons


def convert(
    checkpoint: Checkpoint,
    target: Path,
    format: Format,
    recipe: str,
    *,
    skip: Iterable[str],
    include: Collection[str],
    overwrite: bool,
    device: torch.device,
    advance: Callable[[float], None],
    get_text: Callable[[], CalibrationText] | None = None,
    is_w4a4: bool = False,
) -> Report:
    """Writes what `quantize_model` and `save` would, with `kept_dense` in `skip`. `advance` gets the fraction done.

    With `get_text` the weights are calibrated, and only then can NVFP4 be W4A4. It may take minutes, so it is called
    after every check.
    """
    source, skeleton, dense = checkpoint.config.path.parent, checkpoint.skeleton, checkpoint.dense
    chosen, reasons = _choose(skeleton, format, skip, include)
    if not chosen:
        hint = f"; --include packs those that are dense by default, such as {next(iter(reasons))}" if reasons else ""
        raise FileError(source, f"it has no layer that can be quantized{hint}")
    keys = [f"{name}.{own}" for name in chosen for own in weights_of(skeleton.get_submodule(name))]
    schemes = dict.fromkeys(keys, Scheme(format, is_w4a4))
    writer = Writer(skeleton, schemes, SourceLayout.of(checkpoint), carried_from(checkpoint))
    for problem in writer.problems():
        warn(problem)
    copied = {key: tensor for key, tensor in dense.items() if key not in schemes}
    placeholders = dict(chain(writer.dense(copied, as_placeholders=True), writer.carried_tensors(as_placeholders=True)))
    for key in schemes:
        placeholders.update(writer.placeholders(key))
    report = Report(
        sum(tensor.nbytes for tensor in checkpoint.weights.tensors.values()),
        dense_layers=_left_dense(skeleton, set(chosen)),
        dense_by_default=reasons,
        carried=str(writer.carried),
        source_is_fp8=checkpoint.family is not None,
    )
    quantizer, groups = _Quantizer(checkpoint, format, recipe, device, report), sibling_groups(skeleton, chosen)

    def tensors() -> Generator[tuple[str, torch.Tensor], None, None]:
        done, total = 0, sum(dense[key].nbytes for key in schemes)
        text = report.text = get_text() if get_text else None
        advance(0)
        yield from writer.dense(copied)
        yield from writer.carried_tensors()
        weights = quantizer.calibrated(groups, text, is_w4a4=is_w4a4) if text else quantizer.rounded(groups)
        with contextlib.closing(weights):
            for key, weight in weights:
                yield from writer.packed(key, weight)
                del weight  # It must be freed before the next is made.
                done += dense[key].nbytes
                advance(done / total)

    with atomic_folder(target, overwrite, source) as partial, contextlib.closing(tensors()) as contents:
        # The code that "auto_map" names is not copied.
        config = {key: value for key, value in without_settings(checkpoint.config.values).items() if key != "auto_map"}
        write_json(partial / CONFIG, config | {"quantization_config": writer.settings()})
        if (source / GENERATION_CONFIG).is_file():
            copy_file(source / GENERATION_CONFIG, partial / GENERATION_CONFIG)
        copy_tokenizer(source, partial)
        report.packed_bytes = write_weights(partial, placeholders, contents)
    return report
