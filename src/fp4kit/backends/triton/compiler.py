"""Kernels to machine code, through Triton's disk cache. Nothing here needs a GPU."""

from __future__ import annotations

import functools
import subprocess
import tempfile
import threading
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from fp4kit.backends import debug
from fp4kit.backends.operands import ALIGNMENT
from fp4kit.backends.triton.launch import Descriptor, Kernel
from fp4kit.backends.triton.targets import Target

_ELEMENT_TYPES = {
    torch.uint8: "u8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "i32",
    torch.int64: "i64",
}
_HASH_DIGITS = 12
_lock = threading.Lock()  # Triton's choice of cache is global.


def _source(kernel: Kernel) -> Any:
    names = kernel.function.arg_names
    signature = dict.fromkeys(names, "constexpr") | {names[len(kernel.pointers)]: "i32"}
    constants, attributes = dict(kernel.constants), {}
    for position, pointer in enumerate(kernel.pointers):
        if pointer is None:
            constants[names[position]] = None
        elif isinstance(pointer, Descriptor):
            signature[names[position]] = f"tensordesc<{_ELEMENT_TYPES[pointer.dtype]}{list(pointer.box)}>"
        else:
            signature[names[position]] = f"*{_ELEMENT_TYPES[pointer.dtype]}"
            if pointer.aligned:
                attributes[position,] = [["tt.divisibility", ALIGNMENT]]
    source = GluonASTSource if kernel.function.is_gluon() else ASTSource
    return source(kernel.function, signature, constants, attributes)


@functools.cache
def _private_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fp4kit-")


def compile_kernel(kernel: Kernel, target: Target) -> Any:
    """Returns Triton's `CompiledKernel`, and keeps its assembly if debugging is on."""
    compiled = _compile(kernel, target)
    if debug.folder() is not None:
        # The hash tells apart the builds of one kernel for different plans and shapes.
        stem = f"triton-{kernel.name}-{target.arch}-{compiled.hash[:_HASH_DIGITS]}"
        for kind in ("amdgcn",) if target.is_amd else ("ptx", "sass"):
            try:
                debug.keep(f"{stem}.{kind}", compiled.asm[kind])
            except subprocess.CalledProcessError:
                debug.say(f"no SASS is kept for {stem}, since Triton's cuobjdump does not know {target.arch}")
    return compiled


def _compile(kernel: Kernel, target: Target) -> Any:
    # The recipes round after each operation, so none may fuse.
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": False}
    if target.is_amd:
        gpu = GPUTarget("hip", target.arch, target.lanes)
        options["matrix_instr_nonkdim"] = kernel.mfma_size
    else:
        gpu = GPUTarget("cuda", target.capability, target.lanes)
    with _lock:
        try:
            return triton.compile(_source(kernel), target=gpu, options=options)
        except (OSError, ValueError):
            # The cache cannot be written, or its records cannot be read. That should cost time and nothing else.
            with triton.knobs.cache.scope():
                triton.knobs.cache.dir = _private_cache().name
                return triton.compile(_source(kernel), target=gpu, options=options)
