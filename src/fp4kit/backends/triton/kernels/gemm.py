"""`out = x @ weight.T`, for every chip, format and layout."""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.floats import MXFP4_BLOCK
from fp4kit.backends.triton.kernels.mma import decoded, multiply_floats, multiply_packed
from fp4kit.backends.triton.kernels.recipes import quantize_mxfp4
from fp4kit.backends.triton.kernels.signs import any_negative, with_unsigned_scales
from fp4kit.backends.triton.kernels.tiles import load_packed, load_row_values, load_tile, locate_tile, store_tile

_SCANNED_TOGETHER = tl.constexpr(4)  # Tiles of scales, whose loads then overlap.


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
    """Each iteration loads `tile_k` elements of both operands from where the caller has them. With `quantizes_x` it
    quantizes the activations to MXFP4 in registers. A native plan then hands both tiles to the matrix unit packed, and
    a portable one decodes them to bfloat16 first.
    """
    PLAN: tl.constexpr = tl.constexpr(LOOP.plan)
    X: tl.constexpr = tl.constexpr(LOOP.x)
    WEIGHT: tl.constexpr = tl.constexpr(LOOP.weight)
    TILE_M: tl.constexpr = PLAN.tile_m
    TILE_N: tl.constexpr = PLAN.tile_n
    TILE_K: tl.constexpr = PLAN.tile_k
    RAGGED_M: tl.constexpr = LOOP.ragged_m
    RAGGED_K: tl.constexpr = LOOP.ragged_k
    X_BLOCK: tl.constexpr = MXFP4_BLOCK if LOOP.quantizes_x else X.block

    acc = tl.zeros((TILE_N, TILE_M) if PLAN.swap_ab else (TILE_M, TILE_N), tl.float32)
    for turn in tl.range(LOOP.k_tiles, num_stages=1 if MOVES_SIGNS else None):
        k_tile = first_k_tile + turn
        if X.scales is None:
            tokens = load_tile(
                x[0], tl.constexpr(X.values), x_place, k_tile * TILE_K, TILE_M, TILE_K, RAGGED_M, RAGGED_K
            )
            if LOOP.quantizes_x:
                tokens = quantize_mxfp4(tokens, "even", LOOP.in_hardware)
        else:
            tokens = load_packed(x[0], x[1], X, x_place, k_tile, TILE_M, TILE_K, RAGGED_M, RAGGED_K)
        weights = load_packed(
            weight[0], weight[1], WEIGHT, weight_place, k_tile, TILE_N, TILE_K, LOOP.ragged_n, RAGGED_K
        )
        if MOVES_SIGNS:
            tokens, weights = with_unsigned_scales(tokens), with_unsigned_scales(weights)
        if PLAN.native:
            acc = multiply_packed(acc, tokens, weights, WEIGHT.block, PLAN.swap_ab)
        else:
            if X_BLOCK != 0:
                tokens = decoded(tokens, X_BLOCK)
            acc = multiply_floats(acc, tokens, decoded(weights, WEIGHT.block), PLAN.swap_ab)
    if PLAN.swap_ab:
        acc = acc.T
    return acc


@triton.jit
def _has_negative_scale(
    scales: tl.tensor,
    VIEW: tl.constexpr,
    place: tl.tuple,
    first_k_tile: tl.tensor,
    ROWS: tl.constexpr,
    RAGGED_ROWS: tl.constexpr,
    LOOP: tl.constexpr,
) -> tl.tensor:
    BLOCKS: tl.constexpr = LOOP.plan.tile_k // LOOP.weight.block
    seen = tl.zeros((ROWS, BLOCKS), tl.uint8)
    for turn in tl.range(LOOP.k_tiles, loop_unroll_factor=_SCANNED_TOGETHER):
        seen |= load_tile(scales, VIEW, place, (first_k_tile + turn) * BLOCKS, ROWS, BLOCKS, RAGGED_ROWS, LOOP.ragged_k)
    return any_negative(seen)


@triton.jit
def accumulate(
    x: tl.tuple,
    weight: tl.tuple,
    x_place: tl.tuple,
    weight_place: tl.tuple,
    first_k_tile: tl.tensor,
    LOOP: tl.constexpr,
) -> tl.tensor:
    """Fills `tile_m` by `tile_n` float32 accumulators. Each operand is (values, scales).

    signs.py explains the second loop.
    """
    acc = _main_loop(x, weight, x_place, weight_place, first_k_tile, LOOP, False)
    if LOOP.signed_scales:
        negative = _has_negative_scale(
            weight[1],
            tl.constexpr(LOOP.weight.scales),
            weight_place,
            first_k_tile,
            LOOP.plan.tile_n,
            LOOP.ragged_n,
            LOOP,
        )
        if not LOOP.plan.prequantized:
            negative |= _has_negative_scale(
                x[1], tl.constexpr(LOOP.x.scales), x_place, first_k_tile, LOOP.plan.tile_m, LOOP.ragged_m, LOOP
            )
        if negative:
            acc = _main_loop(x, weight, x_place, weight_place, first_k_tile, LOOP, True)
    return acc


@triton.jit
def scale_and_bias(
    acc: tl.tensor, pointers: tl.tuple, OUTPUT: tl.constexpr, x_place: tl.tuple, weight_place: tl.tuple
) -> tl.tensor:
    """Applies both tensor scales and the bias in float32."""
    token_scale, weight_scale, bias = pointers
    if OUTPUT.weight_scale is not None:
        acc *= load_row_values(weight_scale, tl.constexpr(OUTPUT.weight_scale), weight_place, acc.shape[1]).T
    if OUTPUT.token_scale is not None:
        acc *= load_row_values(token_scale, tl.constexpr(OUTPUT.token_scale), x_place, acc.shape[0])
    if OUTPUT.bias is not None:
        acc += load_row_values(bias, tl.constexpr(OUTPUT.bias), weight_place, acc.shape[1]).T
    return acc


@triton.jit
def epilogue(
    acc: tl.tensor, pointers: tl.tuple, OUTPUT: tl.constexpr, place: tl.tuple, first_n: tl.tensor, RAGGED: tl.constexpr
) -> None:
    out, token_scale, weight_scale, bias = pointers
    weight_place = (place[0], first_n, OUTPUT.out.width)
    acc = scale_and_bias(acc, (token_scale, weight_scale, bias), OUTPUT, place, weight_place)
    store_tile(out, tl.constexpr(OUTPUT.out), place, first_n, acc, RAGGED)


@triton.jit
def locate_work(m: tl.tensor, N: tl.constexpr, LOOP: tl.constexpr) -> tl.tuple:
    """This workgroup's matrix of the operands and of `out`, and its first token, weight row and tile of K."""
    TILE_M: tl.constexpr = LOOP.plan.tile_m
    TILE_N: tl.constexpr = LOOP.plan.tile_n
    SPLIT_K: tl.constexpr = LOOP.plan.split_k
    N_TILES: tl.constexpr = (N + TILE_N - 1) // TILE_N

    m_tiles = tl.cdiv(m, TILE_M)
    first_m, strip = tl.program_id(0) % m_tiles * TILE_M, tl.program_id(0) // m_tiles
    first_n, out_matrix = strip % N_TILES * TILE_N, strip // N_TILES
    return out_matrix // SPLIT_K, out_matrix, first_m, first_n, out_matrix % SPLIT_K * LOOP.k_tiles


@triton.jit
def gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    token_scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    LOOP: tl.constexpr,
    OUTPUT: tl.constexpr,
) -> None:
    """A workgroup owns `tile_m` tokens by `tile_n` weight rows, over one of `split_k` ranges of K.

    Tiles of tokens vary fastest across the grid, so workgroups that run together share a weight tile in the cache.
    With split-K, `out` is float32 `[batch * split_k, m, n]`, for `reduce_split_k` to finish.
    """
    N: tl.constexpr = OUTPUT.out.width
    matrix, out_matrix, first_m, first_n, first_k_tile = locate_work(m, N, LOOP)
    acc = accumulate((x, x_scales), (codes, scales), (matrix, first_m, m), (matrix, first_n, N), first_k_tile, LOOP)
    epilogue(acc, (out, token_scale, weight_scale, bias), OUTPUT, (out_matrix, first_m, m), first_n, LOOP.ragged_m)


@triton.jit
def sum_partials(
    partials: tl.tensor, m: tl.tensor, PARTIALS: tl.constexpr, SPLIT_K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This workgroup's accumulators, their place and their first column."""
    N: tl.constexpr = PARTIALS.width
    place, across = locate_tile(tl.program_id(0), m, N, 1, COLUMNS)
    acc = tl.zeros((1, COLUMNS), tl.float32)
    for part in tl.static_range(SPLIT_K):
        source = (place[0] * SPLIT_K + part, place[1], m)
        acc += load_tile(partials, PARTIALS, source, across * COLUMNS, 1, COLUMNS, False, N % COLUMNS != 0)
    return acc, place, across * COLUMNS


@triton.jit
def reduce_split_k(
    partials: tl.tensor,
    out: tl.tensor,
    token_scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    PARTIALS: tl.constexpr,
    OUTPUT: tl.constexpr,
    SPLIT_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A workgroup adds the `SPLIT_K` partial accumulators of `COLUMNS` results of one token, in a fixed order."""
    acc, place, first_n = sum_partials(partials, m, PARTIALS, SPLIT_K, COLUMNS)
    epilogue(acc, (out, token_scale, weight_scale, bias), OUTPUT, place, first_n, False)
