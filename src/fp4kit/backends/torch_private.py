"""Every use of torch's private API. Where there is a slower public way, it stands in if a release drops the name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch, _pytree

EXTENSION_PATH: str = torch._C.__file__
"""The shared library through which torch's own dependencies, such as OpenMP, can be looked up."""

current_cuda_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

current_cuda_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

empty_on_current_cuda_device: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

cpu_multiplies_bfloat16: Callable[[], bool] = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


def _assume_so(*arguments: object) -> bool:
    """Stands in for a question whose answer "yes" only leads to a slower path."""
    return True


_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", _assume_so)
_has_transforms = getattr(torch._C, "_are_functorch_transforms_active", _assume_so)
_is_jit_tracing = getattr(torch._C, "_is_tracing", _assume_so)


def is_watched() -> bool:
    """Whether a tracer, a transform or a dispatch mode expects to see each operation, which a raw launch would hide."""
    return bool(
        is_dynamo_compiling()
        or _python_dispatch._is_in_torch_dispatch_mode  # This one also knows the modes that run before dispatch.
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _has_transforms()
        or _is_jit_tracing()
    )


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether `vmap`, `torch.func` or forward-mode AD has attached something to `tensor`."""
    if _has_transforms() and (_functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor)):
        return True
    # Under torch.compile a dual tensor may look like any other.
    return forward_ad._current_level >= 0 and (
        is_dynamo_compiling() or forward_ad.unpack_dual(tensor).tangent is not None
    )


def version(tensor: torch.Tensor) -> int:
    """A count of the changes in place. An inference tensor has none."""
    return tensor._version


def register_pytree_node(cls: type, flatten_with_keys: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """`flatten_with_keys` returns the children by attribute name, and the rest as text."""

    def flatten(node: object) -> tuple[list[Any], str]:
        children, context = flatten_with_keys(node)
        return list(children.values()), context

    def keyed(node: object) -> tuple[list[Any], str]:
        children, context = flatten_with_keys(node)
        return [(_pytree.GetAttrKey(name), child) for name, child in children.items()], context

    name = f"{cls.__module__}.{cls.__name__}"
    _pytree.register_pytree_node(cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=keyed)


# Registering a hook would give it a new key each time. torch.compile guards on the keys, and so would compile each of a
# model's equal layers anew.
_HOOK_KEY = -1


def set_forward_pre_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """Gives `module` its one hook of ours, which takes keyword arguments too."""
    module._forward_pre_hooks[_HOOK_KEY] = hook
    module._forward_pre_hooks_with_kwargs[_HOOK_KEY] = True


def remove_forward_pre_hook(module: torch.nn.Module) -> None:
    module._forward_pre_hooks.pop(_HOOK_KEY, None)
    module._forward_pre_hooks_with_kwargs.pop(_HOOK_KEY, None)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Replacing `forward` on the instance counts, as that is how accelerate attaches its hooks."""
    return bool(module._forward_pre_hooks or module._forward_hooks or "forward" in module.__dict__)


def has_other_pre_hooks(module: torch.nn.Module) -> bool:
    """Whether any code but our own hook runs before `module`'s forward, or around that of every module."""
    return bool(
        len(module._forward_pre_hooks) > 1
        or "forward" in module.__dict__
        or _module._global_forward_pre_hooks
        or _module._global_forward_hooks
    )
