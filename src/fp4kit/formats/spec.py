"""The two block-scaled formats."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fp4kit.formats.checks import check_choice


@dataclass(frozen=True)
class Format:
    """E2M1 elements, with one scale byte for every `block` of them along the last axis."""

    name: str
    block: int
    scale_dtype: torch.dtype
    nan_scale: int  # The byte written for a block that holds NaN or Inf.
    recipes: tuple[str, ...]  # The first is the default.


MXFP4 = Format("mxfp4", 32, torch.float8_e8m0fnu, 0xFF, ("even", "floor", "ceil", "rceil"))
NVFP4 = Format("nvfp4", 16, torch.float8_e4m3fn, 0x7F, ("nearest", "search"))
FORMATS = {format.name: format for format in (MXFP4, NVFP4)}


def format_named(name: str) -> Format:
    check_choice("format", name, FORMATS)
    return FORMATS[name]


def check_whole_blocks(argument: str, k: int, format: Format) -> None:
    if k % format.block:
        raise ValueError(
            f"{argument} has K = {k} elements along its last axis; expected a multiple of {format.block}, "
            f"the block size of {format.name}"
        )
