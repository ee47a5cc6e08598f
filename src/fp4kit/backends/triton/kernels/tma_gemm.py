"""`out = x @ weight.T` for two FP4 operands of one format, loaded by TMA.

Tiling: a CTA owns 128 tokens by 128 weight rows, over one of `split_k` ranges of K. If gate and up rows lie
apart, it takes 128 of the one kind and then 128 of the other. TMA fills what lies past the end of an operand with
zeros, so no load has a mask.

Data flow on sm_100 and sm_103, where each arrow has warps of its own and barriers join them:

    codes, scales --TMA--> stages in shared memory --tcgen05.cp, tcgen05.mma--> tensor memory --> epilogue

Scales in the 128x4 layout reach tensor memory by tcgen05.cp, and plain ones through registers. On other chips the same
warps do everything, and the accumulators are in registers.

Each operand is a pair of descriptors, of its codes and its scales. backends/triton/tma.py gives their shapes.
"""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.floats import MXFP4_BLOCK
from fp4kit.backends.triton.kernels.gated_gemm import gated_epilogue
from fp4kit.backends.triton.kernels.gemm import epilogue, locate_work
from fp4kit.backends.triton.kernels.mma import decoded, multiply_floats, multiply_packed
from fp4kit.backends.triton.kernels.signs import E4M3_MAGNITUDE, any_negative, with_unsigned_scales

ROWS = tl.constexpr(128)  # Of each operand: those of one tcgen05.mma, and of a tile of the 128x4 layout.
_SCAN_STAGES = tl.constexpr(8)  # Tiles of scales are small, so it takes many in flight to hide their latency.


@triton.jit
def _load_scales(scales: tl.tensor_descriptor, place: tl.tuple, k_tile: tl.tensor) -> tl.tensor:
    """`place` is (matrix, first row). Triton knows this reordering of the 128x4 layout, and leaves it to tcgen05.cp."""
    ALONG_K: tl.constexpr = scales.block_shape[2]
    if len(scales.block_shape) == 3:
        tile = scales.load([place[0], place[1], k_tile * ALONG_K]).reshape(ROWS, ALONG_K)
    else:
        stored = scales.load([place[0], place[1] // ROWS, k_tile * ALONG_K, 0, 0])
        tile = stored.reshape(1, ALONG_K, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(ROWS, 4 * ALONG_K)
    return tile


@triton.jit
def _load_packed(operand: tl.tuple, place: tl.tuple, k_tile: tl.tensor) -> tl.tuple:
    BYTES: tl.constexpr = operand[0].block_shape[2]
    codes = operand[0].load([place[0], place[1], k_tile * BYTES]).reshape(ROWS, BYTES)
    return codes, _load_scales(operand[1], place, k_tile)


@triton.jit
def _decoded(packed: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """Like the tensor cores that it stands in for, this takes no sign from an E4M3 scale."""
    scales = packed[1].to(tl.uint8, bitcast=True)
    return decoded((packed[0], scales if BLOCK == MXFP4_BLOCK else scales & E4M3_MAGNITUDE), BLOCK)


@triton.jit
def _main_loop(
    x: tl.tuple,
    weight: tl.tuple,
    x_place: tl.tuple,
    weight_place: tl.tuple,
    first_k_tile: tl.tensor,
    LOOP: tl.constexpr,
    MOVES_SIGNS: tl.constexpr,
) -> tl.tensor:
    STAGES: tl.constexpr = 1 if MOVES_SIGNS else LOOP.plan.stages
    SPECIALIZED: tl.constexpr = LOOP.warp_specialized and not MOVES_SIGNS
    acc = tl.zeros((ROWS, ROWS), tl.float32)
    for turn in tl.range(LOOP.k_tiles, num_stages=STAGES, warp_specialize=SPECIALIZED):
        tokens = _load_packed(x, x_place, first_k_tile + turn)
        weights = _load_packed(weight, weight_place, first_k_tile + turn)
        if MOVES_SIGNS:
            tokens, weights = with_unsigned_scales(tokens), with_unsigned_scales(weights)
        if LOOP.plan.native:
            acc = multiply_packed(acc, tokens, weights, LOOP.block, False)
        else:
            acc = multiply_floats(acc, _decoded(tokens, LOOP.block), _decoded(weights, LOOP.block), False)
    return acc


@triton.jit
def _has_negative_scale(
    scales: tl.tensor_descriptor, place: tl.tuple, first_k_tile: tl.tensor, LOOP: tl.constexpr
) -> tl.tensor:
    seen = tl.zeros((ROWS, LOOP.plan.tile_k // LOOP.block), tl.uint8)
    for turn in tl.range(LOOP.k_tiles, num_stages=_SCAN_STAGES):
        seen |= _load_scales(scales, place, first_k_tile + turn).to(tl.uint8, bitcast=True)
    return any_negative(seen)


@triton.jit
def _accumulate(
    x: tl.tuple,
    weight: tl.tuple,
    x_place: tl.tuple,
    weight_place: tl.tuple,
    first_k_tile: tl.tensor,
    LOOP: tl.constexpr,
) -> tl.tensor:
    """signs.py explains the second loop."""
    acc = _main_loop(x, weight, x_place, weight_place, first_k_tile, LOOP, False)
    if LOOP.signed_scales:
        negative = _has_negative_scale(weight[1], weight_place, first_k_tile, LOOP)
        if not LOOP.plan.prequantized:
            negative |= _has_negative_scale(x[1], x_place, first_k_tile, LOOP)
        if negative:
            acc = _main_loop(x, weight, x_place, weight_place, first_k_tile, LOOP, True)
    return acc


@triton.jit
def tma_gemm(
    x: tl.tensor_descriptor,
    x_scales: tl.tensor_descriptor,
    codes: tl.tensor_descriptor,
    scales: tl.tensor_descriptor,
    up_codes: tl.tensor_descriptor,
    up_scales: tl.tensor_descriptor,
    out: tl.tensor,
    token_scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    LOOP: tl.constexpr,
    OUTPUT: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """The grid and the results, with split-K too, are those of `gemm`, or with a gate those of `gated_gemm`."""
    GATES: tl.constexpr = GATE is not None and LOOP.plan.split_k == 1
    N: tl.constexpr = OUTPUT.out.width * (GATE._rows_per_result if GATES else 1)

    matrix, out_matrix, first_m, first_n, first_k_tile = locate_work(m, N, LOOP)
    tokens, weight, x_place = (x, x_scales), (codes, scales), (matrix, first_m)
    if GATE is not None and GATE._has_halves:
        gates = _accumulate(tokens, weight, x_place, (matrix, first_n // 2), first_k_tile, LOOP)
        if up_codes is None:
            ups = _accumulate(tokens, weight, x_place, (matrix, (N + first_n) // 2), first_k_tile, LOOP)
        else:
            ups = _accumulate(tokens, (up_codes, up_scales), x_place, (matrix, first_n // 2), first_k_tile, LOOP)
        acc = tl.interleave(gates, ups)
    else:
        acc = _accumulate(tokens, weight, x_place, (matrix, first_n), first_k_tile, LOOP)
    place = (out_matrix, first_m, m)
    if GATES:
        gated_epilogue(acc, (out, token_scale, weight_scale, bias), OUTPUT, GATE, place, first_n, True)
    else:
        epilogue(acc, (out, token_scale, weight_scale, bias), OUTPUT, place, first_n, True)
