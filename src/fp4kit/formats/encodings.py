"""E2M1, E8M0 and E4M3 to and from floats.

All of it is arithmetic. A look-up table would have to be copied to the device, which graph capture forbids.
"""

from __future__ import annotations

import torch

from fp4kit.formats.spec import MXFP4, Format

E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_MIN = 2.0**-9
FLOAT32_MANTISSA_BITS = 23
FLOAT32_BIAS = 127


def encode_e2m1(scaled: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    """One code a byte: nearest, ties to even, saturating. NaN has magnitude 0."""
    magnitude = scaled.abs().nan_to_num_(nan=0.0).clamp_(max=E2M1_MAX)
    # The code is concave in the magnitude, with steps of 0.5, 1 and 2: the least of three lines.
    code = torch.minimum((magnitude * 2).round_(), magnitude.round().add_(2))
    code = torch.minimum(code, magnitude.mul_(0.5).round_().add_(4))
    return code.to(torch.uint8) | (negative.to(torch.uint8) << 3)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def decode_e2m1(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Two values for every byte of `packed`, low nibble first."""
    pairs = packed.to(torch.int32, memory_format=torch.contiguous_format)
    pairs |= pairs << 12
    # With its exponent at the bottom of a float16's, a code reads as its value times 2^-14, subnormal included.
    halves = ((pairs & 0x00070007) << 9) | ((pairs & 0x00080008) << 12)
    return halves.view(torch.float16).to(dtype).mul_(2.0**14)


def power_of_two(biased_exponent: torch.Tensor) -> torch.Tensor:
    """The float32 whose exponent field is the given int32, in 1..254."""
    return (biased_exponent << FLOAT32_MANTISSA_BITS).view(torch.float32)


def encode_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float8_e4m3fn).view(torch.uint8)


def decode_scales(scales: torch.Tensor, format: Format) -> torch.Tensor:
    return scales.view(format.scale_dtype).to(torch.float32)


def decode(
    codes: torch.Tensor, scales: torch.Tensor, tensor_scale: torch.Tensor | None, format: Format, dtype: torch.dtype
) -> torch.Tensor:
    """The values of plain bytes, computed in `dtype`. In float64 no step rounds or overflows."""
    blocks = torch.unflatten(decode_e2m1(codes, dtype), -1, (scales.shape[-1], format.block))
    factors = decode_scales(scales, format).to(dtype)
    if tensor_scale is None:
        return blocks.mul_(factors.unsqueeze(-1)).flatten(-2)
    if format == MXFP4:
        # E8M0 spans all of float32, so its product with the tensor scale could leave the range on its own.
        return blocks.mul_(factors.unsqueeze(-1)).flatten(-2).mul_(tensor_scale)
    return blocks.mul_((factors * tensor_scale).unsqueeze(-1)).flatten(-2)
