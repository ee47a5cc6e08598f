"""Running a program on torch's current stream.

Kernels are compiled ahead of the launch, not by Triton's own dispatch. That is quicker for the host, and a GPU then
runs the very binary that `fp4kit compile` shows and the tests inspect.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from fp4kit.backends.triton import targets
from fp4kit.backends.triton.compiler import compile_kernel
from fp4kit.backends.triton.launch import Descriptor, Kernel, Launch, Program

Tensors = Mapping[str, torch.Tensor | None]
Enqueue = Callable[[list[torch.Tensor | None]], None]


@functools.cache
def _compiled(kernel: Kernel, device: torch.device) -> Any:
    """Each device needs its own compiled kernel, which holds the module that was loaded there."""
    return compile_kernel(kernel, targets.target_of(device))


def arguments(launch: Launch, tensors: list[torch.Tensor | None]) -> list[Any]:
    """The addresses of the tensors, or their descriptors."""
    values: list[Any] = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    for position, (pointer, extent) in enumerate(zip(launch.kernel.pointers, launch.extents, strict=False)):
        assert isinstance(pointer, Descriptor)
        values[position] = TensorDescriptor(tensors[position], extent.shape, extent.strides, list(pointer.box))
    return values


def bind_launch(launch: Launch, device: torch.device) -> Enqueue:
    kernel = launch.kernel
    with torch.cuda.device(device):
        start = _compiled(kernel, device)[launch.workgroups, 1, 1]
    constants = dict(kernel.constants)
    rest = (launch.rows, *(constants[name] for name in kernel.function.arg_names[len(kernel.pointers) + 1 :]))

    def enqueue(tensors: list[torch.Tensor | None]) -> None:
        with torch.cuda.device(device):
            if launch.extents:
                torch.cuda.set_device(device)  # Encoding a descriptor needs a context, which a new thread lacks.
            start(*arguments(launch, tensors), *rest)

    return enqueue


class Launcher:
    """Takes the tensors that the program's pointers name, and returns them with its buffers."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._device, self._buffers = device, program.buffers
        self._steps = [(bind_launch(launch, device), launch.kernel.pointers) for launch in program.launches]

    def __call__(self, given: Tensors) -> dict[str, torch.Tensor]:
        tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
        for buffer in self._buffers:
            tensors[buffer.name] = torch.empty(buffer.shape, dtype=buffer.dtype, device=self._device)
        for enqueue, pointers in self._steps:
            enqueue([None if pointer is None else tensors[pointer.name] for pointer in pointers])
        return tensors
