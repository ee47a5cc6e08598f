"""C kernels for the CPU, which the package's build compiles. docs/cpu.md explains the design."""

from fp4kit.backends.cpu.conversions import dequantize, prepare, quantize
from fp4kit.backends.cpu.library import refusal
from fp4kit.backends.cpu.linear import bind_linear

__all__ = ["bind_linear", "dequantize", "prepare", "quantize", "refusal"]
