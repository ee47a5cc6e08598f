"""Awkward views of ordinary values. All memory around and between their elements holds 0xFF: NaN in every format."""

import torch

from fp4kit import FP4Tensor

VIEWS = ("padded", "odd_rows", "misaligned", "transposed", "every_other")
_MARGIN = 256


def _strides(shape, kind):
    order = range(len(shape)) if kind == "transposed" else reversed(range(len(shape)))
    gap = {"padded": 32, "odd_rows": 1}.get(kind, 0)
    strides, stride = [0] * len(shape), 2 if kind == "every_other" else 1
    for axis in order:
        strides[axis] = stride
        stride = stride * shape[axis] + gap
    return strides, stride


def awkward(tensor, kind):
    """A copy of `tensor` as one of `VIEWS`, or "contiguous" for only the poisoned surroundings."""
    strides, size = _strides(tensor.shape, kind)
    memory = torch.full(((size + 2 * _MARGIN) * tensor.itemsize,), 0xFF, dtype=torch.uint8, device=tensor.device)
    return memory.view(tensor.dtype).as_strided(tensor.shape, strides, _MARGIN + (kind == "misaligned")).copy_(tensor)


def awkward_fp4(tensor, kind):
    layouts = {"code_layout": tensor.code_layout, "scale_layout": tensor.scale_layout}
    codes, scales = (awkward(part, kind) for part in tensor.to_packed(**layouts))
    scale = None if tensor.tensor_scale is None else awkward(tensor.tensor_scale, kind)
    return FP4Tensor.from_packed(codes, scales, tensor.format, tensor_scale=scale, **layouts)


def whole_memory(view):
    """Every byte of the allocation that `view` lies in."""
    return torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())


def assert_surroundings_intact(view):
    memory = whole_memory(view).clone()
    inside = memory.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[view.itemsize])
    inside.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(-1)
    assert bool((memory == 0xFF).all()), "memory outside the view was written"


def with_nan_padding(tensor):
    """The same `FP4Tensor`, with NaN bytes wherever its layout pads the scales."""
    ones = torch.ones_like(tensor.to_packed()[1])
    used = tensor._scale_layout.arrange(ones, tensor._format)
    scales = tensor._scales.clone()
    scales[..., : used.shape[-1]].masked_fill_(used == 0, 0xFF)
    return tensor._with(tensor._codes, scales, tensor._tensor_scale)
