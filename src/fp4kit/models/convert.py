"""From a dense checkpoint to a packed one, a few tensors at a time. The model is never built."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fp4kit.formats.spec import Format
from fp4kit.formats.tensor import FP4Tensor
from fp4kit.models.checkpoint import open_checkpoint
from fp4kit.models.documents import FileError, write_json
from fp4kit.models.families.compressed_tensors import settings_for, tensors_for
from fp4kit.models.families.interface import Scheme
from fp4kit.models.layers import sibling_groups
from fp4kit.models.memory import require_memory
from fp4kit.models.quantize import layers_to_quantize, quantize_siblings, row_slabs
from fp4kit.models.sources import CONFIG, GENERATION_CONFIG
from fp4kit.models.staging import staged
from fp4kit.models.tensor_files import StoredTensor
from fp4kit.models.tokenizer_files import copy_file, copy_tokenizer
from fp4kit.models.weight_files import write_weights
from fp4kit.nn.packed import zero_weight


def sqnr_db(signal: float, noise: float) -> float | None:
    """None if nothing was lost."""
    return 10 * math.log10(signal / noise) if signal and noise else None


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    dense_bytes: int
    packed_bytes: int
    signal: float  # The sum of the squares of the weights.
    noise: float  # That of their errors.


@dataclass
class Report:
    dense_bytes: int
    packed_bytes: int = 0
    layers: list[LayerReport] = field(default_factory=list)
    dense_layers: list[str] = field(default_factory=list)

    @property
    def sqnr_db(self) -> float | None:
        return sqnr_db(sum(layer.signal for layer in self.layers), sum(layer.noise for layer in self.layers))


def _layer_of(stored: StoredTensor) -> str:
    return stored.name.removesuffix(".weight")


def _measure(stored: StoredTensor, dense: torch.Tensor, packed: FP4Tensor) -> LayerReport:
    signal = noise = 0.0
    for rows in row_slabs(dense):
        exact = dense[rows].double()
        signal += exact.square().sum().item()
        noise += exact.sub_(packed[rows].dequantize()).square_().sum().item()
    if not math.isfinite(signal):
        raise stored.error("holds NaN or Inf")
    return LayerReport(_layer_of(stored), stored.shape, stored.nbytes, packed.nbytes, signal, noise)


def convert(
    source: Path,
    target: Path,
    format: Format,
    recipe: str,
    *,
    skip: Iterable[str],
    overwrite: bool,
    device: torch.device,
    advance: Callable[[float], None],
) -> Report:
    """Writes what `quantize_model` and `save` would. `advance` gets the fraction done."""
    if target.exists() and target.samefile(source):
        raise FileError(target, "it is the source, whose dense weights would be lost; expected another folder")
    checkpoint = open_checkpoint(source)
    if checkpoint.family is not None:
        raise FileError(checkpoint.config.path, f"it is quantized already ({checkpoint.family.name})")
    stored, skeleton = checkpoint.weights.tensors, checkpoint.skeleton
    largest = max(stored.values(), key=lambda tensor: tensor.nbytes)
    require_memory(largest.path, f"tensor {largest.name}", largest.nbytes, torch.device("cpu"))
    chosen = {name: checkpoint.dense[f"{name}.weight"] for name in layers_to_quantize(skeleton, [format], skip)}
    if not chosen:
        raise FileError(source, "it has no layer that can be quantized")

    report = Report(sum(tensor.nbytes for tensor in stored.values()))
    schemes: dict[str, Scheme | None] = {}
    for name, module in skeleton.named_modules():
        if isinstance(module, torch.nn.Linear):
            weight = checkpoint.dense.get(f"{name}.weight")
            for alias in (_layer_of(weight) if weight else name, name):
                schemes[alias] = Scheme(format, is_w4a4=False) if name in chosen else None
            report.dense_layers += [name] * (name not in chosen)
    quantized = {weight.name for weight in chosen.values()}
    copied = [tensor for name, tensor in stored.items() if name not in quantized]
    placeholders = {tensor.name: tensor.placeholder() for tensor in copied}
    for weight in chosen.values():
        placeholders |= tensors_for(_layer_of(weight), zero_weight(weight.shape, format.name, "meta"))

    def quantize_group(group: list[StoredTensor]) -> Iterator[tuple[str, torch.Tensor]]:
        dense = [weight.read().to(device) for weight in group]
        for weight, exact, packed in zip(group, dense, quantize_siblings(dense, format, recipe), strict=True):
            report.layers.append(_measure(weight, exact, packed))
            yield from tensors_for(_layer_of(weight), packed).items()

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        done, total = 0, sum(weight.nbytes for weight in chosen.values())
        advance(0)
        for tensor in copied:
            yield tensor.name, tensor.read()
        for names in sibling_groups(chosen):
            group = [chosen[name] for name in names]
            yield from quantize_group(group)
            done += sum(weight.nbytes for weight in group)
            advance(done / total)

    with staged(target, overwrite) as stage:
        # The code that "auto_map" names is not copied.
        config = {key: value for key, value in checkpoint.config.values.items() if key != "auto_map"}
        write_json(stage / CONFIG, config | {"quantization_config": settings_for(schemes)})
        if (source / GENERATION_CONFIG).is_file():
            copy_file(source / GENERATION_CONFIG, stage / GENERATION_CONFIG)
        copy_tokenizer(source, stage)
        report.packed_bytes = write_weights(stage, placeholders, tensors())
    return report
