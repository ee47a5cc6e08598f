"""C kernels for the CPU, which the package's build compiles. docs/cpu.md explains the design."""

from fp4kit.backends import per_expert
from fp4kit.backends.cpu.conversions import dequantize, prepare, quantize
from fp4kit.backends.cpu.library import refusal
from fp4kit.backends.cpu.linear import bind_linear
from fp4kit.backends.interface import BoundMoE, MoEProblem

__all__ = ["bind_linear", "bind_moe", "dequantize", "prepare", "quantize", "refusal"]


def bind_moe(problem: MoEProblem) -> BoundMoE:
    return per_expert.bind_moe(problem, bind_linear)
