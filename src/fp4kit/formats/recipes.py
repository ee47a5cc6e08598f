"""How floats become codes and scales. Every back end matches these bit for bit.

Arithmetic is float32, rounded after each operation. Divisors are tensors, because on a GPU torch turns division by a
Python number into multiplication by its reciprocal.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fp4kit.formats.encodings import (
    E2M1_MAX,
    E4M3_MAX,
    E4M3_MIN,
    FLOAT32_BIAS,
    FLOAT32_MANTISSA_BITS,
    decode,
    decode_scales,
    encode_e2m1,
    encode_e4m3,
    pack_nibbles,
    power_of_two,
)
from fp4kit.formats.spec import MXFP4, NVFP4, Format

# Added to the bits of a block's maximum, these carry into the exponent where the recipe takes the next scale.
_CARRY = {"floor": 0, "even": 0x200000, "ceil": 0x7FFFFF}
_CARRY_ABOVE_1_75 = 0x1FFFFF
_E2M1_TOP_EXPONENT = 2
_E4M3_TOP_EXPONENT = 8
_LARGEST_E8M0 = 252  # Above it, the largest element overflows float32.
_LARGEST_E4M3 = 0x7E
_SEARCH_OFFSETS = (-2, -1, 1, 2, 3, 4, 5, 6, 7, 8)
_E8M0_SEARCH_OFFSETS = (-1, 1)


def _divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    return values / values.new_full((), divisor)


def _exponent_after(values: torch.Tensor, carry: int) -> torch.Tensor:
    return (values.view(torch.int32) + carry) >> FLOAT32_MANTISSA_BITS


def finite_row_maximum(x: torch.Tensor) -> torch.Tensor:
    """The largest finite magnitude of each row, as float32 `[..., 1]`."""
    return x.abs().nan_to_num_(nan=0.0, posinf=0.0).amax(-1, keepdim=True).float()


def nvfp4_tensor_scale(maximum: torch.Tensor) -> torch.Tensor:
    scale = _divide(maximum, E2M1_MAX * E4M3_MAX)
    return scale.masked_fill_(scale == 0, 1.0)


def _mxfp4(blocks: torch.Tensor, maximum: torch.Tensor, recipe: str) -> tuple[torch.Tensor, torch.Tensor]:
    if recipe == "rceil":
        exponent = _exponent_after(_divide(maximum, E2M1_MAX), _CARRY["ceil"])
    else:
        exponent = _exponent_after(maximum, _CARRY[recipe]) - _E2M1_TOP_EXPONENT
    exponent = exponent.clamp_(0, _LARGEST_E8M0)
    scaled = blocks * power_of_two(2 * FLOAT32_BIAS - exponent)
    return pack_nibbles(encode_e2m1(scaled, blocks.signbit())), exponent.to(torch.uint8)


def _nvfp4_codes(blocks: torch.Tensor, scales: torch.Tensor, tensor_scale: torch.Tensor) -> torch.Tensor:
    return pack_nibbles(encode_e2m1(blocks / (decode_scales(scales, NVFP4) * tensor_scale), blocks < 0))


def _squared_error(blocks: torch.Tensor, scales: torch.Tensor, tensor_scale: torch.Tensor) -> torch.Tensor:
    decoded = decode(_nvfp4_codes(blocks, scales, tensor_scale), scales, tensor_scale, NVFP4, torch.float32)
    error = decoded.double().sub_(blocks)
    error = error * error
    # `sum` adds in an order that depends on the device, and near ties would then pick different scales.
    while error.shape[-1] > 1:
        error = error[..., 0::2] + error[..., 1::2]
    return error


def scales_near(scales: torch.Tensor, format: Format) -> Iterator[torch.Tensor]:
    """The other scale bytes that a search tries."""
    offsets, largest = (_SEARCH_OFFSETS, _LARGEST_E4M3) if format == NVFP4 else (_E8M0_SEARCH_OFFSETS, _LARGEST_E8M0)
    return ((scales.to(torch.int16) + offset).clamp_(1, largest).to(torch.uint8) for offset in offsets)


def _search(blocks: torch.Tensor, nearest: torch.Tensor, tensor_scale: torch.Tensor) -> torch.Tensor:
    best, least = nearest, _squared_error(blocks, nearest, tensor_scale)
    for candidate in scales_near(nearest, NVFP4):
        error = _squared_error(blocks, candidate, tensor_scale)
        better = error < least
        best, least = torch.where(better, candidate, best), torch.where(better, error, least)
    return best


def _nvfp4(
    blocks: torch.Tensor, maximum: torch.Tensor, recipe: str, tensor_scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    target = maximum / (tensor_scale * E2M1_MAX)
    target = target.masked_fill_(target == 0, 1.0).nan_to_num_(nan=E4M3_MIN)
    scales = encode_e4m3(target.clamp_(E4M3_MIN, E4M3_MAX))
    if recipe == "search":
        scales = _search(blocks, scales, tensor_scale)
    return _nvfp4_codes(blocks, scales, tensor_scale), scales


def encode(
    x: torch.Tensor, format: Format, recipe: str, tensor_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Plain codes and scales of `x[..., K]`. NVFP4 needs a `tensor_scale` that broadcasts against `[..., 1]`."""
    blocks = torch.unflatten(x.float().contiguous(), -1, (x.shape[-1] // format.block, format.block))
    maximum = blocks.abs().amax(-1, keepdim=True)
    if format == MXFP4:
        codes, scales = _mxfp4(blocks, maximum, recipe)
    else:
        assert tensor_scale is not None
        codes, scales = _nvfp4(blocks, maximum, recipe, tensor_scale.unsqueeze(-1))
    spoiled = ~maximum.isfinite()
    return codes.masked_fill_(spoiled, 0).flatten(-2), scales.masked_fill_(spoiled, format.nan_scale).squeeze(-1)


def round_to_fp8(x: torch.Tensor) -> torch.Tensor:
    """`x` rounded to E4M3 under one power of two a row, as float64. A row that holds NaN or Inf is all NaN."""
    x = x.float()
    maximum = x.abs().amax(-1, keepdim=True)
    # 448 is 1.75 * 2^8.
    scale = power_of_two((_exponent_after(maximum, _CARRY_ABOVE_1_75) - _E4M3_TOP_EXPONENT).clamp_(min=1))
    rounded = (x / scale).to(torch.float8_e4m3fn).float().double() * scale
    return rounded.masked_fill_(~maximum.isfinite(), torch.nan)
