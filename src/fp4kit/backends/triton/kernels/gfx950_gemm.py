"""`out = mxfp4(x) @ weight.T` for few bfloat16 tokens on gfx950, in Gluon, which fixes what each lane holds.

A workgroup owns `tile_m` tokens by `tile_n` weight rows. In each *turn* each of its waves takes the K of one MFMA,
whose operands are *fragments* of 16 rows by 128 elements, or of 32 by 64. Either way a lane holds one block of one row.

    x        64 bytes a lane -> amax -> v_cvt_scalef32_pk_fp4_bf16 -> operand A and its scale
    weight   16 bytes and 1 a lane ---------------------------------> operand B and its scale

The next turns load during the multiply, and no operand passes through LDS. At the end the waves' accumulators meet
there, behind the only barrier, and are added in a fixed order.

Triton 3.6 has no batched MFMA, so the waves' fragments of x are stacked as the rows of one operand A. By its layout all
waves then hold the same B, but each loads its own. So B and its scales must never change their layouts.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout, cdna4

LANES = gl.constexpr(64)
BLOCK = gl.constexpr(32)
PAIRS = gl.constexpr(16)  # In a block. A pair is a byte of codes, or a word of x.
STRIP = gl.constexpr(32)  # Tensors have powers of two for sizes, so a wider tile is a tuple of such strips.
TURNS_AHEAD = gl.constexpr(2)
REDUCED_COLUMNS = gl.constexpr(256)

# $0 to $3 are the codes, $4 to $19 the pairs, and $20 the scale. The compiler pads no hazard in here, so this waits for
# any MFMA that still reads those registers, never writes a word twice in a row, and idles before an MFMA may read them.
_CONVERSIONS = "".join(
    f"v_cvt_scalef32_pk_fp4_bf16 ${word}, ${4 + 4 * byte + word}, $20 op_sel:[0,0,{byte % 2},{byte // 2}]\n\t"
    for byte in range(4)
    for word in range(4)
)
_CONVERT = gl.constexpr(f"s_nop 6\n\t{_CONVERSIONS}s_nop 1")
_REGISTERS = gl.constexpr(",".join(["=&v"] * 4 + ["v"] * 20))


@dataclass(frozen=True)
class Config:
    """All that the kernels are compiled with. Strides count the elements between rows."""

    n: int
    k: int
    tile_m: int  # The size of the MFMA: 16 or 32.
    tile_n: int
    split_k: int
    ragged_m: bool
    x_stride: int
    out_stride: int
    code_stride: int | None = None  # None stands for aiter's shuffle.
    scale_stride: int | None = None
    weight_scale_stride: int = 0


@tl.core.extern
def _thread_id(_semantic: object = None) -> gl.tensor:
    intrinsic = {(): ("llvm.amdgcn.workitem.id.x", gl.int32)}
    return tl.core.extern_elementwise("", "", [], intrinsic, is_pure=True, _semantic=_semantic)


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def _below(index: gl.tensor, end: gl.tensor, RAGGED: gl.constexpr) -> gl.tensor:
    """A mask, which the compiler drops unless the axis is ragged."""
    return (index < end) | (not RAGGED)


@gluon.jit
def _code_offset(row: gl.tensor, block: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    if CONFIG.code_stride is None:
        # Tiles of 16 rows by one block follow each other along K.
        tile = row // 16 * (CONFIG.k // BLOCK) + block
        offset = (tile * 16 + row % 16) * PAIRS
    else:
        offset = row * CONFIG.code_stride + block * PAIRS
    return offset


@gluon.jit
def _scale_offset(row: gl.tensor, block: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    if CONFIG.scale_stride is None:
        # Tiles of 32 rows by 8 blocks follow each other along K.
        tile = row // 32 * ((CONFIG.k // BLOCK + 7) // 8) + block // 8
        offset = tile * 256 + block % 4 * 64 + row % 16 * 4 + block // 4 % 2 * 2 + row // 16 % 2
    else:
        offset = row * CONFIG.scale_stride + block
    return offset


@gluon.jit
def _load_turn(
    pointers: gl.tuple, left: gl.tuple, turn: gl.tensor, MFMA: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """`left` counts the tokens and weight rows from the tile's corner on. Whatever lies past an end loads as zero."""
    SIZE: gl.constexpr = CONFIG.tile_m
    WIDTH: gl.constexpr = min(CONFIG.tile_n, STRIP)
    WAVES: gl.constexpr = gl.num_warps()
    BLOCKS: gl.constexpr = LANES // SIZE
    K_BLOCKS: gl.constexpr = CONFIG.k // BLOCK
    RAGGED_K: gl.constexpr = K_BLOCKS % (CONFIG.split_k * WAVES * BLOCKS) != 0
    RAGGED_N: gl.constexpr = CONFIG.n % CONFIG.tile_n != 0
    B: gl.constexpr = gl.DotOperandLayout(1, MFMA, PAIRS)
    x, codes, scales = pointers

    stacked, pair = _indices(WAVES * SIZE, BLOCKS * PAIRS, gl.DotOperandLayout(0, MFMA, PAIRS))
    token, first_block = stacked % SIZE, (turn * WAVES + stacked // SIZE) * BLOCKS
    inside = _below(token, left[0], CONFIG.ragged_m) & _below(first_block + pair // PAIRS, K_BLOCKS, RAGGED_K)
    pairs = cdna4.buffer_load(x, token * (CONFIG.x_stride // 2) + first_block * PAIRS + pair, inside)

    first_block = (turn * WAVES + _thread_id() // LANES) * BLOCKS
    strips: gl.tuple = ()
    for first_row in gl.static_range(0, gl.constexpr(CONFIG.tile_n), WIDTH):
        pair, row = _indices(BLOCKS * PAIRS, WIDTH, B)
        row, block = first_row + row, first_block + pair // PAIRS
        inside = _below(row, left[1], RAGGED_N) & _below(block, K_BLOCKS, RAGGED_K)
        strip = cdna4.buffer_load(codes, _code_offset(row, block, CONFIG) + pair % PAIRS, inside)

        row, block = _indices(WIDTH, BLOCKS, cdna4.get_mfma_scale_layout(B, [WIDTH, BLOCKS]))
        row, block = first_row + row, first_block + block
        inside = _below(row, left[1], RAGGED_N) & _below(block, K_BLOCKS, RAGGED_K)
        strips += ((strip, cdna4.buffer_load(scales, _scale_offset(row, block, CONFIG), inside)),)
    return pairs, strips


@gluon.jit
def _maximum(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def _amax_of_high_halves(blocks: gl.tensor) -> gl.tensor:
    """The low half of a word only adds bits that are too low to reach the scale."""
    return gl.reduce(gl.abs(blocks.to(gl.float32, bitcast=True)), 2, _maximum)


@gluon.jit
def _convert(blocks: gl.tensor, divisor: gl.tensor) -> gl.tensor:
    """Each pair becomes a byte. The assembly returns whole words, and taking them apart costs no instruction."""
    even, odd = blocks.reshape(blocks.shape[0], blocks.shape[1], 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    divisor = gl.convert_layout(divisor, gl.SliceLayout(2, first.type.layout), assert_trivial=True)
    sources = (first, second, third, fourth, divisor[:, :, None])
    words = gl.inline_asm_elementwise(_CONVERT, _REGISTERS, sources, gl.int32, is_pure=False, pack=4)
    return gl.join(gl.join(words, words >> 16), gl.join(words >> 8, words >> 24)).to(gl.uint8)


@gluon.jit
def _quantize(pairs: gl.tensor) -> gl.tuple:
    """Each lane's block of x as codes and a scale, by the recipe "even". Nothing leaves the lane."""
    A: gl.constexpr = pairs.type.layout
    SHAPE: gl.constexpr = [pairs.shape[0], pairs.shape[1] // PAIRS]
    blocks = pairs.reshape(SHAPE[0], SHAPE[1], PAIRS)
    amax = _maximum(_amax_of_high_halves(blocks), _amax_of_high_halves(blocks << 16))
    exponent = gl.minimum(gl.maximum(((amax.to(gl.int32, bitcast=True) + 0x200000) >> 23) - 2, 0), 252)
    codes = _convert(blocks, exponent << 23).reshape(pairs.shape)
    scales = gl.where(amax < float("inf"), exponent, 0xFF).to(gl.uint8)
    return (
        gl.convert_layout(codes, A, assert_trivial=True),
        gl.convert_layout(scales, cdna4.get_mfma_scale_layout(A, SHAPE), assert_trivial=True),
    )


@gluon.jit
def _multiply(loaded: gl.tuple, accumulators: gl.tuple) -> gl.tuple:
    pairs, strips = loaded
    # Loads and impure assembly keep their order. So this empty piece has later turns start before the wait for x.
    pairs = gl.inline_asm_elementwise("", "=v,0", [pairs], gl.int32, is_pure=False, pack=1)
    codes, scales = _quantize(pairs)
    sums: gl.tuple = ()
    for i in gl.static_range(len(strips)):
        sums += (cdna4.mfma_scaled(codes, scales, "e2m1", strips[i][0], strips[i][1], "e2m1", accumulators[i]),)
    return sums


@gluon.jit
def _sum_over_waves(accumulators: gl.tuple, RESULT: gl.constexpr) -> gl.tuple:
    """All stores come before all loads, so one barrier serves. The swizzle spreads a column over the banks."""
    WIDTH: gl.constexpr = accumulators[0].shape[1]
    SHAPE: gl.constexpr = [gl.num_warps(), accumulators[0].shape[0] // gl.num_warps(), WIDTH]
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(4, STRIP // WIDTH, WIDTH // 4, [2, 1, 0])
    shared = [gl.allocate_shared_memory(gl.float32, SHAPE, SWIZZLED, strip.reshape(SHAPE)) for strip in accumulators]
    return [gl.sum(strip.load(RESULT), 0) for strip in shared]


@gluon.jit
def _load_columns(values: gl.tensor, STRIDE: gl.constexpr, column: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Columns past the end repeat the last one."""
    return gl.load(values + gl.minimum(column, CONFIG.n - 1) * STRIDE)


@gluon.jit
def _load_strips(values: gl.tensor, STRIDE: gl.constexpr, column: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """`column` numbers those of the tile's first strip."""
    strips: gl.tuple = ()
    for first_row in gl.static_range(0, gl.constexpr(CONFIG.tile_n), column.shape[1]):
        strips += (_load_columns(values, STRIDE, first_row + column, CONFIG),)
    return strips


@gluon.jit(do_not_specialize=["m"])
def gfx950_gemm(
    x: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    out: gl.tensor,
    weight_scale: gl.tensor,
    bias: gl.tensor,
    m: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """With split-K, `out` is float32 `[m, split_k, n]`, for `gfx950_reduce` to finish.

    Weight tiles vary fastest across the grid. Workgroups go to the eight dies in rotation, so those that share weights
    share a cache whenever eight divides the number of tiles.
    """
    SIZE: gl.constexpr = CONFIG.tile_m
    WIDTH: gl.constexpr = min(CONFIG.tile_n, STRIP)
    WAVES: gl.constexpr = gl.num_warps()
    MFMA_K: gl.constexpr = LANES // SIZE * BLOCK
    MFMA: gl.constexpr = AMDMFMALayout(4, [SIZE, SIZE, MFMA_K], transposed=True, warps_per_cta=[WAVES, 1])
    TURNS: gl.constexpr = (CONFIG.k - 1) // (CONFIG.split_k * WAVES * MFMA_K) + 1
    N_TILES: gl.constexpr = (CONFIG.n - 1) // CONFIG.tile_n + 1
    RAGGED_N: gl.constexpr = CONFIG.n % CONFIG.tile_n != 0
    OUT_STRIDE: gl.constexpr = CONFIG.out_stride if CONFIG.split_k == 1 else CONFIG.split_k * CONFIG.n
    RUN: gl.constexpr = max(SIZE * WIDTH // (WAVES * LANES), 1)  # The columns of a strip that one thread finishes.
    RUNS: gl.constexpr = WIDTH // RUN
    RESULT: gl.constexpr = gl.BlockedLayout([1, 1, RUN], [1, LANES // RUNS, RUNS], [1, WAVES, 1], [2, 1, 0])

    workgroup = gl.program_id(0)
    gl.assume(workgroup >= 0)
    first_n = workgroup % N_TILES * CONFIG.tile_n
    part = workgroup // N_TILES % CONFIG.split_k
    first_m = workgroup // N_TILES // CONFIG.split_k * SIZE
    left = (m - first_m, CONFIG.n - first_n)
    pointers = (
        (x + first_m.to(gl.int64) * CONFIG.x_stride).to(gl.pointer_type(gl.int32)),
        codes + _code_offset(first_n.to(gl.int64), 0, CONFIG),
        scales + _scale_offset(first_n.to(gl.int64), 0, CONFIG),
    )
    token, column = _indices(SIZE, WIDTH, gl.SliceLayout(0, RESULT))
    accumulators: gl.tuple = ()
    for _ in gl.static_range(0, gl.constexpr(CONFIG.tile_n), WIDTH):
        accumulators += (gl.zeros([WAVES * SIZE, WIDTH], gl.float32, MFMA),)
    if weight_scale is not None:
        factors = _load_strips(weight_scale, CONFIG.weight_scale_stride, first_n + column, CONFIG)
    if bias is not None:
        terms = _load_strips(bias, 1, first_n + column, CONFIG)

    # This is unrolled, since a loop would copy the registers of later turns, and so wait for them.
    loaded: gl.tuple = ()
    for turn in gl.static_range(TURNS + TURNS_AHEAD):
        if turn < TURNS:
            loaded += (_load_turn(pointers, left, part * TURNS + turn, MFMA, CONFIG),)
        if turn >= TURNS_AHEAD:
            accumulators = _multiply(loaded[turn - TURNS_AHEAD], accumulators)

    sums = _sum_over_waves(accumulators, RESULT)
    out += first_m.to(gl.int64) * OUT_STRIDE + part * CONFIG.n + first_n
    for i in gl.static_range(len(sums)):
        result = sums[i]
        if weight_scale is not None:
            result *= factors[i]
        if bias is not None:
            result += terms[i]
        inside = _below(token, left[0], CONFIG.ragged_m) & _below(i * WIDTH + column, left[1], RAGGED_N)
        cdna4.buffer_store(result.to(out.dtype.element_ty), out, token * OUT_STRIDE + i * WIDTH + column, inside)


@gluon.jit(do_not_specialize=["m"])
def gfx950_reduce(
    partials: gl.tensor, out: gl.tensor, weight_scale: gl.tensor, bias: gl.tensor, m: gl.tensor, CONFIG: gl.constexpr
) -> None:
    """One wave adds the partial sums of `REDUCED_COLUMNS` results of one token, in a fixed order."""
    ACROSS: gl.constexpr = (CONFIG.n - 1) // REDUCED_COLUMNS + 1
    LAYOUT: gl.constexpr = gl.BlockedLayout([REDUCED_COLUMNS // LANES], [LANES], [1], [0])
    token = (gl.program_id(0) // ACROSS).to(gl.int64)
    column = gl.program_id(0) % ACROSS * REDUCED_COLUMNS + gl.arange(0, REDUCED_COLUMNS, LAYOUT)
    inside = _below(column, CONFIG.n, CONFIG.n % REDUCED_COLUMNS != 0)
    if weight_scale is not None:
        factor = _load_columns(weight_scale, CONFIG.weight_scale_stride, column, CONFIG)
    if bias is not None:
        term = _load_columns(bias, 1, column, CONFIG)
    total = gl.zeros([REDUCED_COLUMNS], gl.float32, LAYOUT)
    for part in gl.static_range(gl.constexpr(CONFIG.split_k)):
        total += cdna4.buffer_load(partials + token * (CONFIG.split_k * CONFIG.n), part * CONFIG.n + column, inside)
    if weight_scale is not None:
        total *= factor
    if bias is not None:
        total += term
    cdna4.buffer_store(total.to(out.dtype.element_ty), out + token * CONFIG.out_stride, column, inside)
