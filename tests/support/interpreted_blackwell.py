"""A script that runs sm_100's plans in Triton's interpreter. It needs a process of its own, with TRITON_INTERPRET=1.

The interpreter's `dot_scaled` is wrong for E4M3 scales, so the matrix instruction has a stand-in.
"""

import sys
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from fp4kit.backends.triton import launcher, targets
from fp4kit.backends.triton.kernels import gemm, tma_gemm
from fp4kit.backends.triton.kernels.floats import decode, decode_scales
from fp4kit.backends.triton.launch import Descriptor
from support.tma_cases import CASES, check


@triton.jit
def _values(packed, BLOCK: tl.constexpr):
    """The hardware takes no sign from an E4M3 scale."""
    scales = packed[1].to(tl.uint8, bitcast=True)
    return decode(packed[0], decode_scales(scales & 0x7F if BLOCK == 16 else scales, BLOCK))


@triton.jit
def multiply_packed(acc, left, right, BLOCK: tl.constexpr, SWAP_AB: tl.constexpr):
    if SWAP_AB:
        left, right = right, left
    return tl.dot(_values(left, BLOCK), _values(right, BLOCK).T, acc)


def _bind_launch(launch, device):
    kernel = launch.kernel

    def enqueue(tensors):
        values = [
            replace(value, base=tensor.view(pointer.dtype)) if isinstance(pointer, Descriptor) else tensor
            for pointer, tensor, value in zip(
                kernel.pointers, tensors, launcher.arguments(launch, tensors), strict=True
            )
        ]
        kernel.function[(launch.workgroups,)](*values, launch.rows, **dict(kernel.constants))

    return enqueue


def _new_constant(cls, value=None):
    """The compiler looks through a constant to a value that is no number, and the interpreter would not."""
    return object.__new__(cls) if isinstance(value, (int, float)) else value


def _call_device_function(function, *args, usual=InterpretedFunction.__call__, **kwargs):
    """The launch has switched the language over already. Doing so again in each call would take most of the time."""
    if function.fn.__module__.startswith("triton."):
        return usual(function, *args, **kwargs)
    return function.rewrite()(*args, **kwargs)


def patch_interpreter(patch):
    patch.setattr(tl.constexpr, "__new__", _new_constant)
    patch.setattr(tl.constexpr, "__rmod__", lambda self, other: other % self.value, raising=False)
    patch.setattr(InterpretedFunction, "__call__", _call_device_function)


def main():
    torch.manual_seed(0)
    patch = pytest.MonkeyPatch()
    patch.setattr(targets, "target_of", lambda device: targets.TARGETS["sm_100"])
    patch.setattr(launcher, "bind_launch", _bind_launch)
    patch_interpreter(patch)
    for module in (gemm, tma_gemm):
        patch.setattr(module, "multiply_packed", multiply_packed)
    for name in sys.argv[1:]:
        print(name, flush=True)
        check(CASES[name.removeprefix("general: ")], "cpu", patch, general=name.startswith("general: "))


if __name__ == "__main__":
    main()
