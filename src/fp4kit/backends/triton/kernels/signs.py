"""NVFP4 scales may be negative, but Blackwell's tensor cores take unsigned ones.

No recipe writes a negative scale, so the main loop passes scales on untouched. Afterwards the CTA reads its scales once
more, from the cache. If it finds a sign, it discards its accumulators and runs a slower loop that moves each sign to
the codes.
"""

import triton
import triton.language as tl

E4M3_MAGNITUDE = tl.constexpr(0x7F)
_NIBBLE_SIGNS = tl.constexpr(0x88)


@triton.jit
def any_negative(scale_bytes: tl.tensor) -> tl.tensor:
    return tl.max(scale_bytes) > E4M3_MAGNITUDE


@triton.jit
def with_unsigned_scales(packed: tl.tuple) -> tl.tuple:
    """The same values, as codes and scales of the same types."""
    codes, scales = packed[0], packed[1].to(tl.uint8, bitcast=True)
    blocks = codes.reshape(scales.shape[0], scales.shape[1], codes.shape[1] // scales.shape[1])
    blocks ^= ((scales >> 7) * _NIBBLE_SIGNS)[:, :, None]
    return blocks.reshape(codes.shape), (scales & E4M3_MAGNITUDE).to(packed[1].dtype, bitcast=True)
