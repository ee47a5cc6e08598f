"""`out = x @ weight.T`, for every chip, format and layout."""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.floats import MXFP4_BLOCK
from fp4kit.backends.triton.kernels.multiplies import decoded, multiply_floats, multiply_packed
from fp4kit.backends.triton.kernels.recipes import round_to_mxfp4
from fp4kit.backends.triton.kernels.tiles import load_packed, load_row_values, load_tile, locate_tile, store_tile


@triton.jit
def accumulate(
    x: tl.tuple, weight: tl.tuple, x_place: tl.tuple, weight_place: tl.tuple, first_step: tl.tensor, LOOP: tl.constexpr
) -> tl.tensor:
    """The float32 sums of `tile_m` tokens by `tile_n` weight rows. Each operand is a pair: values and scales.

    Each step loads `tile_k` elements of both operands from where the caller has them. With `rounds_x` it rounds the
    activations to MXFP4 in registers. A native plan then hands both tiles to the matrix unit packed, and a portable one
    decodes them to bfloat16 first.
    """
    PLAN: tl.constexpr = tl.constexpr(LOOP.plan)
    X: tl.constexpr = tl.constexpr(LOOP.x)
    WEIGHT: tl.constexpr = tl.constexpr(LOOP.weight)
    TILE_M: tl.constexpr = PLAN.tile_m
    TILE_N: tl.constexpr = PLAN.tile_n
    TILE_K: tl.constexpr = PLAN.tile_k
    RAGGED_M: tl.constexpr = LOOP.ragged_m
    RAGGED_K: tl.constexpr = LOOP.ragged_k
    X_BLOCK: tl.constexpr = MXFP4_BLOCK if LOOP.rounds_x else X.block

    sums = tl.zeros((TILE_N, TILE_M) if PLAN.swap else (TILE_M, TILE_N), tl.float32)
    for turn in range(LOOP.steps):
        step = first_step + turn
        if X.scales is None:
            tokens = load_tile(x[0], tl.constexpr(X.values), x_place, step * TILE_K, TILE_M, TILE_K, RAGGED_M, RAGGED_K)
            if LOOP.rounds_x:
                tokens = round_to_mxfp4(tokens, "even", LOOP.in_hardware)
        else:
            tokens = load_packed(x[0], x[1], X, x_place, step, TILE_M, TILE_K, RAGGED_M, RAGGED_K)
        weights = load_packed(weight[0], weight[1], WEIGHT, weight_place, step, TILE_N, TILE_K, LOOP.ragged_n, RAGGED_K)
        if PLAN.native:
            sums = multiply_packed(sums, tokens, weights, WEIGHT.block, PLAN.swap)
        else:
            if X_BLOCK != 0:
                tokens = decoded(tokens, X_BLOCK)
            sums = multiply_floats(sums, tokens, decoded(weights, WEIGHT.block), PLAN.swap)
    if PLAN.swap:
        sums = sums.T
    return sums


@triton.jit
def scale_and_bias(
    sums: tl.tensor, pointers: tl.tuple, OUTPUT: tl.constexpr, x_place: tl.tuple, weight_place: tl.tuple
) -> tl.tensor:
    """Applies both tensor scales and the bias in float32."""
    token_scale, weight_scale, bias = pointers
    if OUTPUT.weight_scale is not None:
        sums *= load_row_values(weight_scale, tl.constexpr(OUTPUT.weight_scale), weight_place, sums.shape[1]).T
    if OUTPUT.token_scale is not None:
        sums *= load_row_values(token_scale, tl.constexpr(OUTPUT.token_scale), x_place, sums.shape[0])
    if OUTPUT.bias is not None:
        sums += load_row_values(bias, tl.constexpr(OUTPUT.bias), weight_place, sums.shape[1]).T
    return sums


@triton.jit
def _finish(
    sums: tl.tensor, pointers: tl.tuple, OUTPUT: tl.constexpr, place: tl.tuple, first_n: tl.tensor, RAGGED: tl.constexpr
) -> None:
    out, token_scale, weight_scale, bias = pointers
    weight_place = (place[0], first_n, OUTPUT.out.width)
    sums = scale_and_bias(sums, (token_scale, weight_scale, bias), OUTPUT, place, weight_place)
    store_tile(out, tl.constexpr(OUTPUT.out), place, first_n, sums, RAGGED)


@triton.jit
def product(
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
    """A workgroup owns `tile_m` tokens by `tile_n` weight rows, over one of `split` ranges of K.

    Tiles of tokens vary fastest across the grid, so workgroups that run together share a weight tile in the cache.
    With a split, `out` is float32 `[batch * split, m, n]`, for `sum_splits` to finish.
    """
    TILE_M: tl.constexpr = LOOP.plan.tile_m
    TILE_N: tl.constexpr = LOOP.plan.tile_n
    SPLIT: tl.constexpr = LOOP.plan.split
    N: tl.constexpr = OUTPUT.out.width
    N_TILES: tl.constexpr = (N + TILE_N - 1) // TILE_N

    m_tiles = tl.cdiv(m, TILE_M)
    first_m, strip = tl.program_id(0) % m_tiles * TILE_M, tl.program_id(0) // m_tiles
    first_n, out_matrix = strip % N_TILES * TILE_N, strip // N_TILES
    matrix, first_step = out_matrix // SPLIT, out_matrix % SPLIT * LOOP.steps
    sums = accumulate((x, x_scales), (codes, scales), (matrix, first_m, m), (matrix, first_n, N), first_step, LOOP)
    _finish(sums, (out, token_scale, weight_scale, bias), OUTPUT, (out_matrix, first_m, m), first_n, LOOP.ragged_m)


@triton.jit
def sum_splits(
    partial_sums: tl.tensor,
    out: tl.tensor,
    token_scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    PARTIAL_SUMS: tl.constexpr,
    OUTPUT: tl.constexpr,
    SPLIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A workgroup adds the `SPLIT` partial sums of `COLUMNS` results of one token, always in the same order."""
    N: tl.constexpr = OUTPUT.out.width
    place, across = locate_tile(tl.program_id(0), m, N, 1, COLUMNS)
    sums = tl.zeros((1, COLUMNS), tl.float32)
    for part in tl.static_range(SPLIT):
        source = (place[0] * SPLIT + part, place[1], m)
        sums += load_tile(partial_sums, PARTIAL_SUMS, source, across * COLUMNS, 1, COLUMNS, False, N % COLUMNS != 0)
    _finish(sums, (out, token_scale, weight_scale, bias), OUTPUT, place, across * COLUMNS, False)
