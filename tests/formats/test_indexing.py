"""Slicing and `cat` do to an `FP4Tensor` what torch does to its values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp4kit
from fp4kit import FP4Tensor
from support.contract import assert_same_bits
from support.makers import LAYOUTS, random_floats, random_fp4
from support.truth import decoded

SHAPE = (3, 144, 128)
TENSOR_SCALES = st.sampled_from([None, (), (1,), (3, 1, 1), (144, 1), (3, 144, 1)])


def _axis_indices(size):
    bounds = st.none() | st.integers(-size - 2, size + 2)
    return st.integers(-size, size - 1) | st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, 5]))


COLUMN_BOUNDS = st.sampled_from([None, 0, 32, 96, 128, 500, -32])


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    index=st.tuples(_axis_indices(3), _axis_indices(144), st.builds(slice, COLUMN_BOUNDS, COLUMN_BOUNDS)),
    length=st.integers(1, 3),
    tensor_scale=TENSOR_SCALES,
)
def test_slices_match_torch(format, layout, index, length, tensor_scale):
    tensor = random_fp4(format, SHAPE, tensor_scale=tensor_scale, layout=layout)
    assert_same_bits(decoded(tensor[index[:length]]), decoded(tensor)[index[:length]])


@pytest.mark.parametrize("layout", ["plain", "aiter", "prepared"])
def test_lists_tensors_and_ellipses(device, layout):
    tensor = random_fp4("nvfp4", SHAPE, device, tensor_scale=(3, 144, 1), layout=layout)
    rows = torch.tensor([143, 0, 0, 70], device=device)
    every = slice(None)
    for index in ([2, 0], (every, rows), (1, rows), ([2, 1], 5), (..., slice(16, 48)), (1, ...), torch.tensor(2)):
        assert_same_bits(decoded(tensor[index]), decoded(tensor)[index])
    assert_same_bits(decoded(tensor[1, 2][16:64]), decoded(tensor)[1, 2, 16:64])


def test_plain_slices_and_whole_matrices_are_views(format):
    plain, prepared = (random_fp4(format, SHAPE, layout=layout) for layout in ("plain", "prepared"))
    for whole, part in (
        (plain, plain[1]),
        (plain, plain[1][3:90:2]),
        (plain, plain[..., 32:]),
        (prepared, prepared[2]),
    ):
        assert part.code_layout == whole.code_layout
        assert part._codes.untyped_storage().data_ptr() == whole._codes.untyped_storage().data_ptr()
        assert part._scales.untyped_storage().data_ptr() == whole._scales.untyped_storage().data_ptr()


def test_an_expert_is_that_matrix_quantized_alone(format):
    x = random_floats((3, 5, 64))
    assert_same_bits(fp4kit.quantize(x, format)[1], fp4kit.quantize(x[1], format))


@pytest.mark.parametrize("dim", [0, 1, -2])
@given(parts=st.lists(st.tuples(TENSOR_SCALES, st.sampled_from(LAYOUTS)), min_size=1, max_size=3))
def test_cat_keeps_every_rows_tensor_scale(dim, parts):
    tensors = [random_fp4("nvfp4", (3, 144, 64), tensor_scale=scale, layout=layout) for scale, layout in parts]
    assert_same_bits(decoded(FP4Tensor.cat(tensors, dim)), torch.cat([decoded(tensor) for tensor in tensors], dim))


def test_cat_of_experts_keeps_one_scale_each():
    tensors = [random_fp4("nvfp4", (experts, 8, 32), tensor_scale=(experts, 1, 1)) for experts in (2, 3)]
    assert FP4Tensor.cat(tensors).tensor_scale.shape == (5, 1, 1)


@pytest.mark.parametrize("tensor_scale", [None, (), (20, 1)])
def test_cat_undoes_a_split_of_columns(device, format, tensor_scale):
    tensor = random_fp4(format, (20, 96), device, tensor_scale=tensor_scale, layout="prepared")
    left, right = tensor[:, :32], tensor[:, 32:]
    assert_same_bits(FP4Tensor.cat([left, right], dim=1), tensor)
    assert_same_bits(FP4Tensor.cat([left, right.to("cpu").to(device)], dim=-1), tensor)
