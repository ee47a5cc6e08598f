"""Calls of `linear`, each as the description that a back end plans from and as random operands that fit it."""

import math
from dataclasses import MISSING, dataclass, fields, replace
from typing import NamedTuple

import torch

from fp4kit import FP4Tensor
from fp4kit.backends.interface import LinearProblem
from fp4kit.backends.operands import describe_bias, describe_dense, describe_packed, row_scale_strides
from fp4kit.formats.layouts import CODE_LAYOUTS, SCALE_LAYOUTS
from fp4kit.formats.spec import FORMATS
from support.makers import ORDINARY_SCALES, in_layout, random_floats, random_fp4, random_scale

# What `prepare` can make of an MXFP4 weight, and scale bytes that lead it there. NVFP4 is always "tiled".
PREPARED_SCALES = {"tiled_tight": (116, 127), "tiled_narrow": (103, 127), "tiled": (96, 127)}


def _moved(tensor, device, misaligned):
    if not misaligned:
        return tensor.to(device)
    flat = tensor.flatten()
    return torch.cat((flat[:1], flat)).to(device)[1:].view(tensor.shape)


def moved(operand, device, misaligned=False):
    """A copy in the same layout, with nothing allocated after its last byte. It takes no kernel to make."""
    if not isinstance(operand, FP4Tensor):
        return None if operand is None else _moved(operand, device, misaligned)
    # Only `prepare` makes the tiled layouts, and it aligns them.
    misaligned = misaligned and operand.code_layout != "prepared"
    parts = (moved(part, device, misaligned) for part in (operand._codes, operand._scales, operand._tensor_scale))
    return FP4Tensor(*parts, operand._format, operand._code_layout, operand._scale_layout, tuple(operand.shape[-2:]))


class Operands(NamedTuple):
    """In the order of a `BoundLinear`'s arguments."""

    x: torch.Tensor | FP4Tensor
    weight: FP4Tensor
    bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None


def describe(operands, out, activations):
    x, weight, bias, input_scale = operands
    *batch, n, k = weight.shape
    axes = len(batch)
    return LinearProblem(
        weight.device,
        math.prod(batch),
        x.shape[-2],
        n,
        k,
        describe_packed(x, axes) if isinstance(x, FP4Tensor) else describe_dense(x, axes),
        describe_packed(weight, axes),
        describe_dense(out, axes),
        None if bias is None else describe_bias(bias),
        activations,
        row_scale_strides(input_scale, x.shape, axes),
    )


def _hollow(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def _hollow_fp4(format, shape, layout, tensor_scale):
    *batch, rows, k = shape
    format, names = FORMATS[format], layout.split("/")
    layouts = CODE_LAYOUTS["tiled" if layout in PREPARED_SCALES else names[0]], SCALE_LAYOUTS[names[-1]]
    codes, scales = (
        _hollow(*batch, *each.stored_shape(rows, columns, format), dtype=torch.uint8)
        for each, columns in zip(layouts, (k // 2, k // format.block), strict=True)
    )
    return FP4Tensor(codes, scales, tensor_scale and _hollow(*tensor_scale), format, *layouts, (rows, k))


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    format: str = "mxfp4"
    layout: str = "plain"  # An unprepared one of `makers.LAYOUTS`, or one of `PREPARED_SCALES`.
    activations: str | None = None
    x: torch.dtype | str = torch.bfloat16  # A format stands for an `FP4Tensor`.
    out: torch.dtype | None = None
    batch: int = 1
    bias: torch.dtype | None = None
    scaled: bool = False  # The weight has a tensor scale for each row, and so has x if it can.
    misaligned: bool = False

    def __str__(self):
        options = (
            f"{field.name}={value}".replace("torch.", "")
            for field in fields(self)
            if field.default is not MISSING and (value := getattr(self, field.name)) != field.default
        )
        return "-".join((f"{self.m}x{self.n}x{self.k}", *options))

    @property
    def packs_x(self):
        return isinstance(self.x, str)

    @property
    def out_dtype(self):
        return self.out or (torch.bfloat16 if self.packs_x else self.x)

    def shape(self, *matrix):
        return matrix if self.batch == 1 else (self.batch, *matrix)

    def _scale_shape(self, rows):
        return self.shape(rows, 1) if self.scaled else None

    @property
    def _has_input_scale(self):
        return self.scaled and self.activations == "nvfp4"

    def problem(self):
        """Allocates nothing, so the case may have any size."""
        m, n, k = self.m, self.n, self.k
        if self.packs_x:
            x = _hollow_fp4(self.x, self.shape(m, k), "plain", self._scale_shape(m))
        else:
            x = _hollow(*self.shape(m, k), dtype=self.x)
        weight = _hollow_fp4(self.format, self.shape(n, k), self.layout, self._scale_shape(n))
        bias = self.bias and _hollow(*self.shape(n), dtype=self.bias)
        input_scale = _hollow(*self._scale_shape(m)) if self._has_input_scale else None
        out = _hollow(*self.shape(m, n), dtype=self.out_dtype)
        problem = describe(Operands(x, weight, bias, input_scale), out, self.activations)
        if not self.misaligned:
            return problem
        return replace(
            problem,
            x=replace(problem.x, aligned=False),
            weight=replace(problem.weight, aligned=self.layout in PREPARED_SCALES),
            out=replace(problem.out, aligned=False),
            bias=problem.bias and replace(problem.bias, aligned=False),
        )

    def laid_out(self, plain):
        """A plain weight in this case's layout, which its scales must allow."""
        weight = in_layout(plain, "prepared" if self.layout in PREPARED_SCALES else self.layout)
        assert weight._scale_layout.key == self.layout.split("/")[-1]
        return weight

    def plain_weight(self):
        ordinary = ORDINARY_SCALES[self.format]
        scales = PREPARED_SCALES.get(self.layout, ordinary) if self.format == "mxfp4" else ordinary
        shape = self.shape(self.n, self.k)
        weight = random_fp4(self.format, shape, scales=scales, tensor_scale=self._scale_shape(self.n))
        weight._scales[..., 0, 0], weight._scales[..., 0, -1] = scales
        return weight

    def operands(self):
        """On the CPU."""
        shape, scale_shape = self.shape(self.m, self.k), self._scale_shape(self.m)
        x = random_fp4(self.x, shape, tensor_scale=scale_shape) if self.packs_x else random_floats(shape, dtype=self.x)
        bias = self.bias and random_floats(self.shape(self.n), dtype=self.bias)
        input_scale = random_scale(scale_shape) / 500 if self._has_input_scale else None
        return Operands(x, self.laid_out(self.plain_weight()), bias, input_scale)
