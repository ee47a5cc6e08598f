"""`warm_up`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

import torch

from fp4kit.backends.gates import Gate, result_columns
from fp4kit.backends.interface import LinearProblem, MoEOperands, MoEProblem
from fp4kit.backends.operands import describe_linear, describe_moe
from fp4kit.formats.checks import FLOAT_DTYPES, check_float_dtype
from fp4kit.formats.slabs import as_batch
from fp4kit.formats.spec import NVFP4
from fp4kit.nn.experts import Experts
from fp4kit.nn.linear import Linear
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.ops.warm_up import Call, warm_up_calls

_MOST_TOKENS = 1 << 24
_USUAL_TOP_K = (1, 2, 4, 6, 8)


def warm_up(module: torch.nn.Module, *, max_tokens: int = 8192, dtype: torch.dtype | None = None) -> None:
    """Compiles, in parallel, the kernels that the FP4 layers in `module` can need on the devices where they are.

    Nothing is run. Afterwards no call with a contiguous input of up to `max_tokens` tokens waits for the compiler.

    Args:
        module: any module.
        max_tokens: the most tokens in one call, over all the leading axes.
        dtype: of the inputs. By default that of the module's first float parameter, or else bfloat16.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module is a {type(module).__name__}; expected a torch.nn.Module")
    if not isinstance(max_tokens, int) or isinstance(max_tokens, bool):
        raise TypeError(f"max_tokens is a {type(max_tokens).__name__}; expected an integer")
    if not 1 <= max_tokens <= _MOST_TOKENS:
        raise ValueError(f"max_tokens is {max_tokens}; expected 1 to {_MOST_TOKENS}")
    if dtype is None:
        dtype = next((each.dtype for each in module.parameters() if each.dtype in FLOAT_DTYPES), torch.bfloat16)
    check_float_dtype("dtype", dtype)
    warm_up_calls((call for layer in module.modules() for call in _calls_of(layer, dtype)), max_tokens)


def warm_up_for(module: torch.nn.Module, token_counts: Collection[int], dtype: torch.dtype) -> None:
    """Compiles only what inference with just so many tokens needs, in which joined siblings never run alone."""
    warm_up_calls((call for layer in module.modules() for call in _calls_of(layer, dtype, False)), token_counts)


def _calls_of(
    layer: torch.nn.Module, dtype: torch.dtype, may_run_alone: bool = True
) -> Iterator[tuple[Call, str | None]]:
    if isinstance(layer, Linear) and layer.weight.shape.numel():
        fusion = layer._fusion
        whole = None if fusion is None else fusion._whole
        if whole is None or may_run_alone:
            yield functools.partial(_linear, layer, layer.weight, layer.bias, layer._gate, dtype), None
        if fusion is not None and whole is not None and layer._index == 0:
            bias = None if layer.bias is None else _blank(layer.bias.dtype, whole.shape[0])
            yield functools.partial(_linear, layer, whole, bias, fusion.gate, dtype), None
    elif isinstance(layer, Experts) and layer.num_experts:
        for top_k in _USUAL_TOP_K if layer._top_k is None else (layer._top_k,):
            yield functools.partial(_moe, layer, top_k, dtype), layer._backend


def _blank(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _linear(
    layer: Linear, weight: FP4Tensor, bias: torch.Tensor | None, gate: Gate | None, dtype: torch.dtype, tokens: int
) -> LinearProblem:
    n, k = weight.shape
    x, out = _blank(dtype, tokens, k), _blank(layer._out_dtype or dtype, tokens, result_columns(gate, n))
    return describe_linear(x, weight, bias, layer.activations, layer._used_scale, out, gate)


def _moe(layer: Experts, top_k: int, dtype: torch.dtype, tokens: int) -> MoEProblem:
    scales = (layer.gate_up_input_scale, layer.down_input_scale) if layer.activations == NVFP4.name else (None, None)
    operands = MoEOperands(
        _blank(dtype, tokens, layer.hidden_size),
        as_batch(layer.gate_up),
        as_batch(layer.down),
        _blank(torch.int64, tokens, top_k),
        _blank(dtype, tokens, top_k),
        layer.gate_up_bias,
        layer.down_bias,
        *scales,
    )
    return describe_moe(operands, layer.gate, layer.activations)
