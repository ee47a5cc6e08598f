"""The tuned path for NVIDIA GPUs: CUDA C++, compiled at first use. docs/kernels.md explains the design."""

from __future__ import annotations

import torch

from fp4kit.backends.cuda.chip import OLDEST_CAPABILITY, chip_of
from fp4kit.backends.cuda.conversions import dequantize, quantize
from fp4kit.backends.cuda.linear import bind_linear
from fp4kit.backends.cuda.moe import bind_moe
from fp4kit.formats.tiled import tile as prepare

__all__ = ["bind_linear", "bind_moe", "dequantize", "prepare", "quantize", "refusal"]


def refusal(device: torch.device) -> str | None:
    if torch.version.cuda is None:
        return "this build of torch is not for NVIDIA GPUs"
    capability = chip_of(device).capability
    if capability < OLDEST_CAPABILITY:
        return f"it needs sm_{OLDEST_CAPABILITY} or newer, and this GPU is sm_{capability}"
    return None
