"""`quantize` and `dequantize`, and the programs that quantize activations ahead of a GEMM."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

from fp4kit.backends.interface import Packed, Strides
from fp4kit.backends.operands import describe_dense, describe_packed, row_scale_strides
from fp4kit.backends.triton import views
from fp4kit.backends.triton.kernels import conversions as kernels
from fp4kit.backends.triton.launch import Buffer, Kernel, Launch, Pointer, Program, constants
from fp4kit.backends.triton.launcher import Launcher
from fp4kit.formats.layouts import PLAIN, Layout, ceil_div
from fp4kit.formats.packed import PackedTensor
from fp4kit.formats.spec import NVFP4, Format

Shape = tuple[int, int, int]

_TILE_ROWS = 16
_TILE_K = 256
_ROW_TILE_K = views.MOST_TILE_COLUMNS
_REMEMBERED_LAUNCHERS = 1024


@dataclass(frozen=True)
class Floats:
    """A `[batch, rows, k]` array that a program reads."""

    pointer: Pointer
    shape: Shape
    strides: Strides

    @staticmethod
    def of(buffer: Buffer) -> Floats:
        batch, rows, k = buffer.shape
        return Floats(buffer.pointer, (batch, rows, k), (rows * k, k, 1))

    @property
    def view(self) -> views.View:
        return views.strided(self.strides, *self.shape[1:])


def _over_tiles(kernel: Kernel, shape: Shape) -> Launch:
    batch, rows, k = shape
    return Launch(kernel, batch * ceil_div(rows, _TILE_ROWS) * ceil_div(k, _TILE_K), rows)


def _over_rows(kernel: Kernel, x: Floats, result: Buffer) -> Program:
    batch, rows, _ = x.shape
    return Program((Launch(kernel, batch * rows, rows),), (result,))


def row_amax_program(x: Floats, result: Buffer, *, as_scale: bool) -> Program:
    values = constants(x=x.view, as_scale=as_scale, tile_k=_ROW_TILE_K)
    return _over_rows(Kernel(kernels.row_amax, (x.pointer, result.pointer), values), x, result)


def fp8_program(x: Floats, result: Buffer) -> Program:
    values = constants(x=x.view, out=views.contiguous(x.shape[2]), tile_k=_ROW_TILE_K)
    return _over_rows(Kernel(kernels.rows_to_fp8, (x.pointer, result.pointer), values), x, result)


def quantize_program(
    x: Floats,
    format: Format,
    recipe: str,
    tensor_scale: Floats | None,
    *,
    in_hardware: bool = False,
    scale_layout: Layout = PLAIN,
) -> Program:
    """The program's two buffers are the plain codes, and the scales. It leaves their layout's padding unwritten."""
    batch, rows, k = x.shape
    codes = Buffer("quantized_codes", torch.uint8, (batch, rows, k // 2))
    scales = Buffer(
        "quantized_scales", torch.uint8, (batch, *scale_layout.stored_shape(rows, k // format.block, format))
    )
    result = views.contiguous_packed(format, k)
    if not scale_layout.is_plain:
        batch_stride = scales.shape[1] if batch > 1 else 0  # One matrix then has one kernel for any number of rows.
        blocks = k // format.block
        result = replace(result, scales=views.View(blocks, batch_stride, *scale_layout.addressing(blocks, format)))
    values = constants(
        x=x.view,
        tensor_scale=tensor_scale.view if tensor_scale else None,
        result=result,
        recipe=recipe,
        in_hardware=in_hardware,
        rows=_TILE_ROWS,
        tile_k=_TILE_K,
    )
    pointers = (x.pointer, tensor_scale.pointer if tensor_scale else None, codes.pointer, scales.pointer)
    return Program((_over_tiles(Kernel(kernels.quantize, pointers, values), x.shape),), (codes, scales))


def row_scales(name: str, shape: Shape, strides: Strides | None) -> Floats | None:
    """One float32 for each row of an array of this shape, if there are any."""
    return None if strides is None else Floats(Pointer(name, torch.float32), (*shape[:2], 1), strides)


@functools.lru_cache(_REMEMBERED_LAUNCHERS)
def _quantizer(x: Floats, format: Format, recipe: str, scale_strides: Strides | None, device: torch.device) -> Launcher:
    program = Program()
    if format == NVFP4 and scale_strides is None:
        # A matrix's amax is the amax of its rows' amax values.
        batch, rows, _ = x.shape
        row_amax = Buffer("row_amax", torch.float32, (batch, 1, rows))
        program += row_amax_program(x, row_amax, as_scale=False)
        scale = Buffer("tensor_scale", torch.float32, (batch, 1, 1))
        program += row_amax_program(Floats.of(row_amax), scale, as_scale=True)
        scale_strides = (1, 0, 0)
    program += quantize_program(x, format, recipe, row_scales("tensor_scale", x.shape, scale_strides))
    return Launcher(program, device)


def quantize(
    x: torch.Tensor, format: Format, recipe: str, tensor_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    batch, rows, k = x.shape
    dense = describe_dense(x, batch_axes=1)
    source = Floats(Pointer("x", x.dtype, dense.aligned), (batch, rows, k), dense.strides)
    run = _quantizer(source, format, recipe, row_scale_strides(tensor_scale, x.shape, 1), x.device)
    tensors = run({"x": x, "tensor_scale": tensor_scale})
    return tensors["quantized_codes"], tensors["quantized_scales"], tensors.get("tensor_scale")


@functools.lru_cache(_REMEMBERED_LAUNCHERS)
def _dequantizer(source: Packed, shape: Shape, dtype: torch.dtype, device: torch.device) -> Launcher:
    _, rows, k = shape
    out, scale = Buffer("out", dtype, shape), row_scales("tensor_scale", shape, source.tensor_scale_strides)
    codes, scales = (Pointer(name, torch.uint8, source.aligned) for name in ("codes", "scales"))
    values = constants(
        source=views.operand(source, rows, k),
        tensor_scale=scale.view if scale else None,
        out=views.contiguous(k),
        rows=_TILE_ROWS,
        tile_k=_TILE_K,
    )
    kernel = Kernel(kernels.dequantize, (codes, scales, scale.pointer if scale else None, out.pointer), values)
    return Launcher(Program((_over_tiles(kernel, shape),), (out,)), device)


def dequantize(tensor: PackedTensor, dtype: torch.dtype) -> torch.Tensor:
    batch, rows, k = tensor.shape
    run = _dequantizer(describe_packed(tensor, batch_axes=1), (batch, rows, k), dtype, tensor.device)
    return run({"codes": tensor._codes, "scales": tensor._scales, "tensor_scale": tensor._tensor_scale})["out"]
