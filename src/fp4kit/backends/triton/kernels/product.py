"""`out = x @ weight.T`, for every chip, format and layout."""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.floats import MXFP4_BLOCK
from fp4kit.backends.triton.kernels.multiplies import decoded, multiply_floats, multiply_packed
from fp4kit.backends.triton.kernels.recipes import round_to_mxfp4
from fp4kit.backends.triton.kernels.tiles import load_packed, load_row_values, load_tile, locate_tile, store_tile


@triton.jit
def _finish(
    sums: tl.tensor, pointers: tl.tuple, OUTPUT: tl.constexpr, place: tl.tuple, first_n: tl.tensor, RAGGED: tl.constexpr
) -> None:
    """Applies both tensor scales and the bias in float32, and stores the result."""
    out, token_scale, weight_scale, bias = pointers
    weight_place = (place[0], first_n, OUTPUT.out.width)
    if OUTPUT.weight_scale is not None:
        sums *= load_row_values(weight_scale, tl.constexpr(OUTPUT.weight_scale), weight_place, sums.shape[1]).T
    if OUTPUT.token_scale is not None:
        sums *= load_row_values(token_scale, tl.constexpr(OUTPUT.token_scale), place, sums.shape[0])
    if OUTPUT.bias is not None:
        sums += load_row_values(bias, tl.constexpr(OUTPUT.bias), weight_place, sums.shape[1]).T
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
    X: tl.constexpr,
    WEIGHT: tl.constexpr,
    OUTPUT: tl.constexpr,
    PLAN: tl.constexpr,
    STEPS: tl.constexpr,
    RAGGED_M: tl.constexpr,
    RAGGED_K: tl.constexpr,
    ROUNDS_X: tl.constexpr,
    IN_HARDWARE: tl.constexpr,
) -> None:
    """A workgroup owns `tile_m` tokens by `tile_n` weight rows, over one of `split` ranges of K.

    In each of its `STEPS` it loads `tile_k` elements of both operands from where the caller has them. With `ROUNDS_X`
    it rounds the activations to MXFP4 in registers. A native plan then hands both tiles to the matrix unit packed, and
    a portable one decodes them to bfloat16 first.

    Tiles of tokens vary fastest across the grid, so workgroups that run together share a weight tile in the cache.
    With a split, `out` is float32 `[batch * split, m, n]`, for `sum_splits` to finish.
    """
    TILE_M: tl.constexpr = PLAN.tile_m
    TILE_N: tl.constexpr = PLAN.tile_n
    TILE_K: tl.constexpr = PLAN.tile_k
    N: tl.constexpr = OUTPUT.out.width
    N_TILES: tl.constexpr = (N + TILE_N - 1) // TILE_N
    X_BLOCK: tl.constexpr = MXFP4_BLOCK if ROUNDS_X else X.block

    m_tiles = tl.cdiv(m, TILE_M)
    first_m, strip = tl.program_id(0) % m_tiles * TILE_M, tl.program_id(0) // m_tiles
    first_n, out_matrix = strip % N_TILES * TILE_N, strip // N_TILES
    matrix, first_step = out_matrix // PLAN.split, out_matrix % PLAN.split * STEPS
    x_place, weight_place = (matrix, first_m, m), (matrix, first_n, N)

    sums = tl.zeros((TILE_N, TILE_M) if PLAN.swap else (TILE_M, TILE_N), tl.float32)
    for turn in range(STEPS):
        step = first_step + turn
        if X.scales is None:
            tokens = load_tile(x, tl.constexpr(X.values), x_place, step * TILE_K, TILE_M, TILE_K, RAGGED_M, RAGGED_K)
            if ROUNDS_X:
                tokens = round_to_mxfp4(tokens, "even", IN_HARDWARE)
        else:
            tokens = load_packed(x, x_scales, X, x_place, step, TILE_M, TILE_K, RAGGED_M, RAGGED_K)
        weights = load_packed(codes, scales, WEIGHT, weight_place, step, TILE_N, TILE_K, N % TILE_N != 0, RAGGED_K)
        if PLAN.native:
            sums = multiply_packed(sums, tokens, weights, WEIGHT.block, PLAN.swap)
        else:
            if X_BLOCK != 0:
                tokens = decoded(tokens, X_BLOCK)
            sums = multiply_floats(sums, tokens, decoded(weights, WEIGHT.block), PLAN.swap)
    if PLAN.swap:
        sums = sums.T
    _finish(sums, (out, token_scale, weight_scale, bias), OUTPUT, (out_matrix, first_m, m), first_n, RAGGED_M)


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
