"""`linear` with a gate: the main loop of `gemm`, over weight rows in the order that the gate needs.

A result takes a gate row and an up row. Where those lie in two halves, or in two tensors, the rows are numbered as if
they alternated, and reached through a pointer to each. A tile then has the size of an ungated one, and stores half as
many columns. The partial accumulators of split-K keep that order.
"""

import triton
import triton.language as tl

from fp4kit.backends.triton.kernels.gates import gated_tile, stored_rows
from fp4kit.backends.triton.kernels.gemm import accumulate, locate_work, scale_and_bias, sum_partials
from fp4kit.backends.triton.kernels.tiles import operand_starts, row_starts, store_tile


@triton.jit
def gated_epilogue(
    acc: tl.tensor,
    pointers: tl.tuple,
    OUTPUT: tl.constexpr,
    GATE: tl.constexpr,
    place: tl.tuple,
    first_n: tl.tensor,
    RAGGED: tl.constexpr,
) -> None:
    """Scales, biases, gates and stores `acc`, whose columns are the alternating rows from `first_n` on."""
    N: tl.constexpr = OUTPUT.out.width * GATE._rows_per_result
    out, token_scale, weight_scale, bias = pointers
    rows = (place[0], stored_rows(first_n, acc.shape[1], N, GATE), N)
    of_weight_scale = row_starts(weight_scale, tl.constexpr(OUTPUT.weight_scale), rows)
    applied = (token_scale, of_weight_scale, row_starts(bias, tl.constexpr(OUTPUT.bias), rows))
    acc = scale_and_bias(acc, applied, tl.constexpr(OUTPUT.within_weight_rows), place, place)
    store_tile(out, tl.constexpr(OUTPUT.out), place, first_n // GATE._rows_per_result, gated_tile(acc, GATE), RAGGED)


@triton.jit
def _starts_in_two_tensors(
    gates: tl.tuple, ups: tl.tuple, WEIGHT: tl.constexpr, matrix: tl.tensor, row: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    """`row` counts the rows of `gates` and then those of `ups`. Each is (codes, scales)."""
    rows, is_up = (matrix, tl.where(row < HALF, row, row - HALF), HALF), (row >= HALF)[:, None]
    of_gates, of_ups = operand_starts(gates[0], gates[1], WEIGHT, rows), operand_starts(ups[0], ups[1], WEIGHT, rows)
    return tl.where(is_up, of_ups[0], of_gates[0]), tl.where(is_up, of_ups[1], of_gates[1])


@triton.jit
def gated_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    up_codes: tl.tensor,
    up_scales: tl.tensor,
    out: tl.tensor,
    token_scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    LOOP: tl.constexpr,
    OUTPUT: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """The grid is that of `gemm`. With split-K, `out` is the partial accumulators, for `gated_reduce_split_k`."""
    SPLITS_K: tl.constexpr = LOOP.plan.split_k > 1
    N: tl.constexpr = OUTPUT.out.width * (1 if SPLITS_K else GATE._rows_per_result)
    WEIGHT: tl.constexpr = tl.constexpr(LOOP.weight)

    matrix, out_matrix, first_m, first_n, first_k_tile = locate_work(m, N, LOOP)
    row = stored_rows(first_n, LOOP.plan.tile_n, N, GATE)
    if up_codes is None:
        weight = operand_starts(codes, scales, WEIGHT, (matrix, row, N))
    else:
        weight = _starts_in_two_tensors((codes, scales), (up_codes, up_scales), WEIGHT, matrix, row, N // 2)
    x_place, out_place = (matrix, first_m, m), (out_matrix, first_m, m)
    acc = accumulate((x, x_scales), weight, x_place, x_place, first_k_tile, tl.constexpr(LOOP.within_weight_rows))
    if SPLITS_K:
        store_tile(out, tl.constexpr(OUTPUT.out), out_place, first_n, acc, LOOP.ragged_m)
    else:
        gated_epilogue(acc, (out, token_scale, weight_scale, bias), OUTPUT, GATE, out_place, first_n, LOOP.ragged_m)


@triton.jit
def gated_reduce_split_k(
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
    GATE: tl.constexpr,
) -> None:
    acc, place, first_n = sum_partials(partials, m, PARTIALS, SPLIT_K, COLUMNS)
    gated_epilogue(acc, (out, token_scale, weight_scale, bias), OUTPUT, GATE, place, first_n, False)
