"""The gates of `linear` and `moe`, in float32. backends/gates.py defines them. Each passes a NaN on."""

import triton
import triton.language as tl


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE.limit is not None:
        # A minimum would drop NaN, which these comparisons keep.
        gate = tl.where(gate > GATE.limit, GATE.limit, gate)
        up = tl.where(up > GATE.limit, GATE.limit, tl.where(up < -GATE.limit, -GATE.limit, up))
    return (up + GATE.up_offset) * (gate * tl.sigmoid(GATE.alpha * gate))


@triton.jit
def _normal_tail(t: tl.tensor) -> tl.tensor:
    """The fit of `GeGluErf` in the CUDA kernels' gates.cuh. `tl.erf` would cancel for a negative gate."""
    s = 1 / tl.fma(t, 0.3125, 1.0)
    polynomial = tl.fma(tl.fma(tl.fma(s, -0.071976684, 0.169165775), s, 0.0258272327), s, 0.129901439)
    return tl.fma(tl.fma(polynomial, s, 0.12228477), s, 0.124794565) * s * tl.exp(t * t * -0.5)


@triton.jit
def _gelu(gate: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE.approximate == "tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and the first factor is 2 * sqrt(2 / pi).
        result = gate * tl.sigmoid(gate * tl.fma(gate * gate, 1.59576912 * 0.044715, 1.59576912))
    else:
        result = tl.fma(-tl.abs(gate), _normal_tail(tl.abs(gate)), tl.maximum(gate, 0.0))
    return result


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """For the gates that take two values."""
    return _swiglu(gate, up, GATE) if GATE._name == "swiglu" else up * _gelu(gate, GATE)


@triton.jit
def squared_relu(up: tl.tensor) -> tl.tensor:
    return tl.where(up < 0, 0.0, up * up)


@triton.jit
def stored_rows(first: tl.tensor, ROWS: tl.constexpr, N: tl.constexpr, GATE: tl.constexpr) -> tl.tensor:
    """Where the weight stores a tile's rows, with gate and up rows in turn. Rows past the end repeat the last."""
    row = tl.minimum(first + tl.arange(0, ROWS), N - 1)
    if GATE is not None and GATE._has_halves:
        row = row // 2 + row % 2 * (N // 2)
    return row


@triton.jit
def gated_tile(projected: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """Where a result takes a gate and an up value, their columns alternate."""
    if GATE._rows_per_result == 1:
        result = squared_relu(projected)
    else:
        gate, up = projected.reshape(projected.shape[0], projected.shape[1] // 2, 2).split()
        result = gated(gate, up, GATE)
    return result
