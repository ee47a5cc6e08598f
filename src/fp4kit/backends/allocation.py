"""Allocating a result or scratch memory with little host time."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that returns a new contiguous tensor."""
    strides = torch.empty(shape, device="meta").stride()
    # The quickest of torch's public ways: it parses no keywords. The empty tensor holds no memory.
    through_dispatcher = functools.partial(torch.empty(0, dtype=dtype, device=device).new_empty_strided, shape, strides)
    # What Inductor's own code calls. It takes half the time, but knows only the current device.
    directly = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or directly is None:
        return through_dispatcher
    index, current_device = device.index, torch._C._cuda_getDevice
    return lambda: directly(shape, strides, dtype) if current_device() == index else through_dispatcher()
