"""The host sides of `quantize`, `amax` and `dequantize` in kernels/convert/."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.backends.cuda.jit.config import KERNELS, Config, CppType
from fp4kit.backends.cuda.jit.launch import Launch
from fp4kit.backends.cuda.jit.launcher import Launcher, pointer_of
from fp4kit.backends.cuda.jit.params import Pointer
from fp4kit.backends.cuda.operands import CHUNK_SIZE, FLOAT_TYPES, PackedArgs, View, operand_type, packed_args, view
from fp4kit.backends.cuda.plan.chip import chip_of
from fp4kit.backends.interface import Dense, Packed, Strides
from fp4kit.backends.operands import describe_dense, describe_packed, row_scale_strides
from fp4kit.formats.layouts import ceil_div
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.spec import NVFP4, Format

Shape = tuple[int, int, int]

_THREADS = 256
_AMAX_CTAS_PER_SM = 8
_REMEMBERED_LAUNCHERS = 1024


class Recipe(enum.Enum):
    EVEN = "Even"
    FLOOR = "Floor"
    CEIL = "Ceil"
    RCEIL = "Rceil"
    NEAREST = "Nearest"
    SEARCH = "Search"


@dataclass(frozen=True)
class AmaxConfig(Config):
    path = KERNELS / "convert/amax.cu"

    x: CppType
    threads: int = _THREADS


class AmaxParams(NamedTuple):
    x: View
    amax: Pointer
    rows: int
    ctas_per_matrix: int


@dataclass(frozen=True)
class QuantizeConfig(Config):
    path = KERNELS / "convert/quantize.cu"

    x: CppType
    recipe: Recipe
    threads: int = _THREADS


class QuantizeParams(NamedTuple):
    x: View
    codes: Pointer
    scales: Pointer
    tensor_scale: View
    amax: Pointer
    rows: int
    all_chunks: int


@dataclass(frozen=True)
class DequantizeConfig(Config):
    path = KERNELS / "convert/dequantize.cu"

    weight: CppType
    result: CppType
    threads: int = _THREADS


class DequantizeParams(NamedTuple):
    weight: PackedArgs
    tensor_scale: View
    out: Pointer
    rows: int
    all_chunks: int


def _all_chunks(shape: Shape) -> int:
    batch, rows, k = shape
    return batch * rows * ceil_div(k, CHUNK_SIZE)


def amax_launch(x: Dense, shape: Shape, sms: int) -> Launch:
    batch, rows, k = shape
    ctas = min(ceil_div(_all_chunks((1, rows, k)), _THREADS), ceil_div(_AMAX_CTAS_PER_SM * sms, batch))
    params = AmaxParams(x=view(Pointer("x"), x.strides), amax=Pointer("amax"), rows=rows, ctas_per_matrix=ctas)
    return Launch(AmaxConfig(operand_type(x, k)), params, batch * ctas, _THREADS)


def quantize_launch(x: Dense, shape: Shape, recipe: str, scale_strides: Strides | None) -> Launch:
    _, rows, k = shape
    params = QuantizeParams(
        x=view(Pointer("x"), x.strides),
        codes=Pointer("codes"),
        scales=Pointer("scales"),
        tensor_scale=view(Pointer("tensor_scale"), scale_strides),
        amax=Pointer("amax"),
        rows=rows,
        all_chunks=_all_chunks(shape),
    )
    config = QuantizeConfig(operand_type(x, k), Recipe[recipe.upper()])
    return Launch(config, params, ceil_div(params.all_chunks, _THREADS), _THREADS)


def dequantize_launch(weight: Packed, shape: Shape, dtype: torch.dtype) -> Launch:
    _, rows, k = shape
    params = DequantizeParams(
        weight=packed_args(weight, Pointer("codes"), Pointer("scales")),
        tensor_scale=view(Pointer("tensor_scale"), weight.tensor_scale_strides),
        out=Pointer("out"),
        rows=rows,
        all_chunks=_all_chunks(shape),
    )
    config = DequantizeConfig(operand_type(weight, k), FLOAT_TYPES[dtype])
    return Launch(config, params, ceil_div(params.all_chunks, _THREADS), _THREADS)


@functools.lru_cache(_REMEMBERED_LAUNCHERS)
def _launcher(names: tuple[str, ...], device: torch.device, launch: Callable[..., Launch], *facts: object) -> Launcher:
    """It is remembered by the facts that describe the launch, so a repeated call does not describe it again."""
    return Launcher(launch(*facts), names, device)


def quantize(
    x: torch.Tensor, format: Format, recipe: str, tensor_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    batch, rows, k = x.shape
    shape, source = (batch, rows, k), describe_dense(x, batch_axes=1)
    codes = x.new_empty((batch, rows, k // 2), dtype=torch.uint8)
    scales = x.new_empty((batch, rows, k // format.block), dtype=torch.uint8)
    amax = None
    if format == NVFP4 and tensor_scale is None:
        amax = x.new_zeros(batch, dtype=torch.float32)
        tensor_scale = x.new_empty((batch, 1, 1), dtype=torch.float32)
        find_amax = _launcher(("x", "amax"), x.device, amax_launch, source, shape, chip_of(x.device).sms)
        find_amax(x.data_ptr(), amax.data_ptr())
    facts = source, shape, recipe, row_scale_strides(tensor_scale, shape, 1)
    run = _launcher(("x", "codes", "scales", "tensor_scale", "amax"), x.device, quantize_launch, *facts)
    run(x.data_ptr(), codes.data_ptr(), scales.data_ptr(), pointer_of(tensor_scale), pointer_of(amax))
    return codes, scales, tensor_scale


def dequantize(tensor: PackedTensor, dtype: torch.dtype) -> torch.Tensor:
    batch, rows, k = tensor.shape
    out = tensor._codes.new_empty((batch, rows, k), dtype=dtype)
    facts = describe_packed(tensor, batch_axes=1), (batch, rows, k), dtype
    run = _launcher(("codes", "scales", "tensor_scale", "out"), tensor.device, dequantize_launch, *facts)
    run(tensor._codes.data_ptr(), tensor._scales.data_ptr(), pointer_of(tensor._tensor_scale), out.data_ptr())
    return out
