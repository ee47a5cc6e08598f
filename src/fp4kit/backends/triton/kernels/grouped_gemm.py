"""Both grouped GEMMs of `moe`: the main loop of `gemm`, over rows that the routing picks."""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.gates import gated_tile, stored_rows
from fp4kit.backends.triton.kernels.gemm import accumulate, scale_and_bias
from fp4kit.backends.triton.kernels.routing import TILE_FIELDS
from fp4kit.backends.triton.kernels.tiles import operand_starts, row_starts, store_tile


@triton.jit
def grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    token_scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    LOOP: tl.constexpr,
    OUTPUT: tl.constexpr,
    GATE: tl.constexpr,
    TOP_K: tl.constexpr,
    X_PER_SLOT: tl.constexpr,
) -> None:
    """A workgroup owns one of `route`'s tiles of slots by `tile_n` rows of that tile's expert.

    `out` is `[TOP_K, tokens, :]`, and so is x with `X_PER_SLOT`. Otherwise a token's slots share its row of x. Every
    operand is reached through a pointer to each of the tile's rows, so nothing is gathered or scattered in memory.
    With gate and up rows the tile takes them in turn, wherever they lie, and stores half as many columns.

    Weight rows vary fastest across the grid, so workgroups that run together share an expert in the cache.
    """
    TILE_M: tl.constexpr = LOOP.plan.tile_m
    TILE_N: tl.constexpr = LOOP.plan.tile_n
    N: tl.constexpr = OUTPUT.out.width * (1 if GATE is None else GATE._rows_per_result)
    N_TILES: tl.constexpr = (N + TILE_N - 1) // TILE_N

    fields, across = tiles + tl.program_id(0) // N_TILES * TILE_FIELDS, tl.program_id(0) % N_TILES
    expert, position, count = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    if count <= 0:
        return

    # Rows past the end repeat the last one, and are never stored.
    slot = tl.load(order + position + tl.minimum(tl.arange(0, TILE_M), count - 1))
    weight_row = stored_rows(across * TILE_N, TILE_N, N, GATE)
    zero = tl.zeros((), tl.int32)
    token, choice = slot // TOP_K, (slot % TOP_K)[:, None]
    x_rows, weight_rows = (choice if X_PER_SLOT else zero, token, tokens), (expert, weight_row, N)
    place = (zero, zero, count)

    x_starts = operand_starts(x, x_scales, tl.constexpr(LOOP.x), x_rows)
    weight_starts = operand_starts(codes, scales, tl.constexpr(LOOP.weight), weight_rows)
    acc = accumulate(x_starts, weight_starts, place, place, zero, tl.constexpr(LOOP.within_rows))

    applied = (
        row_starts(token_scale, tl.constexpr(OUTPUT.token_scale), x_rows),
        row_starts(weight_scale, tl.constexpr(OUTPUT.weight_scale), weight_rows),
        row_starts(bias, tl.constexpr(OUTPUT.bias), weight_rows),
    )
    acc = scale_and_bias(acc, applied, tl.constexpr(OUTPUT.within_rows), place, place)
    if GATE is not None:
        acc = gated_tile(acc, GATE)
    out_starts = row_starts(out, tl.constexpr(OUTPUT.out), (choice, token, tokens))
    store_tile(out_starts, tl.constexpr(OUTPUT.out.within_rows), place, across * acc.shape[1], acc, True)
