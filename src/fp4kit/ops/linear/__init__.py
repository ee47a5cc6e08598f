"""`linear`."""

from __future__ import annotations

import torch
from torch import is_grad_enabled

from fp4kit.backends.gates import Gate
from fp4kit.backends.torch_private import is_watched
from fp4kit.formats.checks import row_scale
from fp4kit.ops.linear import eager, gated_library, library
from fp4kit.ops.linear.checks import check_linear
from fp4kit.ops.raw_memory import NeedsDispatchError, check_traceable
from fp4kit.ops.tensor import FP4Tensor


def linear(
    x: torch.Tensor | FP4Tensor,
    weight: FP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    gate: Gate | None = None,
    activations: str | None = None,
    input_scale: torch.Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`x @ weight.T + bias`, gated if there is a gate. Gradients reach a float `x` and `bias`.

    Args:
        x: `[..., K]`, or `[L, M, K]` with a batched weight: bfloat16, float16, float32 or an `FP4Tensor`.
        weight: `[N, K]` or `[L, N, K]`.
        bias: `[N]`, or `[L, N]` with a batched weight.
        gate: a `SwiGLU`, `GeGLU` or `SquaredReLU`, applied in float32 after the bias. With the first two, the weight
            holds gate and up rows, N = 2I, and the result is `[..., I]`.
        activations: how `x` is quantized first: None (not at all), "mxfp4", "nvfp4" or "fp8". An `FP4Tensor` is never
            quantized again, and takes None or its own format.
        input_scale: the tensor scale for `activations="nvfp4"`: positive float32 that broadcasts against
            `[..., M, 1]`. By default each row gets its own.
        out_dtype: by default that of `out`, else that of `x`, or bfloat16 for an `FP4Tensor`.
        out: receives the result. It may have any strides, and must overlap no input.
        backend: "cuda", "triton", "cpu" or "reference". By default the fastest that can run on the device.
    """
    needs_grad = (
        getattr(x, "requires_grad", False)
        or (bias is not None and getattr(bias, "requires_grad", False))
        or (out is not None and getattr(out, "requires_grad", False))
    ) and is_grad_enabled()
    if not (needs_grad or is_watched()):
        try:
            return eager.linear(x, weight, bias, activations, input_scale, out_dtype, out, backend, gate)
        except NeedsDispatchError:
            pass

    check_traceable("linear", x=x, weight=weight, bias=bias, input_scale=input_scale, out=out)
    dtype = check_linear(x, weight, bias, activations, input_scale, out_dtype, out, backend, gate)
    if needs_grad and out is not None:
        raise ValueError("out was given while x, bias or out requires grad; expected no out, or torch.no_grad()")
    scale = None if input_scale is None else row_scale("input_scale", input_scale, x.shape, x.device).detach()
    if gate is None:
        result = library.linear(x, weight, bias, activations, scale, dtype, backend)
    else:
        result = gated_library.linear(x, weight, bias, activations, scale, dtype, backend, gate)
    return result if out is None else out.copy_(result)
