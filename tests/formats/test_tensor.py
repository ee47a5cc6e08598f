"""`FP4Tensor`: wrapping, converting, moving and saving."""

import copy
import io
import pickle

import pytest
import torch

from fp4kit import FP4Tensor
from support.contract import assert_same_bits
from support.makers import LAYOUTS, in_layout, random_bytes, random_fp4, stored
from support.views import VIEWS, awkward

SCALE_DTYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


def test_only_the_documented_members_are_public():
    assert {name for name in dir(FP4Tensor) if not name.startswith("_")} == {
        *("from_packed", "to_packed", "dequantize", "to", "prepare", "cat"),
        *("format", "shape", "device", "tensor_scale", "code_layout", "scale_layout", "nbytes"),
    }


def test_properties(device):
    tensor = random_fp4("nvfp4", (3, 16, 64), device, tensor_scale=(3, 1, 1), layout="aiter/nvidia")
    assert (tensor.format, tensor.shape, tensor.device) == ("nvfp4", torch.Size((3, 16, 64)), device)
    assert (tensor.code_layout, tensor.scale_layout) == ("aiter", "nvidia")
    assert tensor.nbytes == 3 * (16 * 32 + 128 * 4 + 4)
    assert "shape=(3, 16, 64)" in repr(tensor)
    prepared = in_layout(tensor, "prepared")
    assert (prepared.code_layout, prepared.scale_layout, prepared.shape) == ("prepared", "prepared", tensor.shape)


@pytest.mark.parametrize("view", VIEWS)
def test_from_packed_shares_memory_of_torchs_own_dtypes(format, view):
    expected = random_fp4(format, (5, 96))
    codes, scales = (awkward(part, view) for part in expected.to_packed())
    tensor = FP4Tensor.from_packed(codes.view(torch.float4_e2m1fn_x2), scales.view(SCALE_DTYPES[format]), format)
    assert [part.data_ptr() for part in stored(tensor)] == [codes.data_ptr(), scales.data_ptr()]
    assert_same_bits(tensor, expected)


@pytest.mark.parametrize(("layout", "padded"), [("nvidia", (128, 4)), ("aiter", (256, 8))])
@pytest.mark.parametrize("batch", [(), (3,), (2, 2)])
def test_shuffled_scales_may_be_flat_or_padded(layout, padded, batch):
    expected = random_fp4("mxfp4", (*batch, 70, 96))
    codes, scales = expected.to_packed(scale_layout=layout)
    assert scales.shape == (*batch, *(padded if layout == "aiter" else (512,)))
    for shape in (padded, (-1,)):
        tensor = FP4Tensor.from_packed(codes, scales.view(*batch, *shape), "mxfp4", scale_layout=layout)
        assert tensor._scales.data_ptr() == scales.data_ptr()
        assert_same_bits(tensor, expected)


@pytest.mark.parametrize("source", LAYOUTS)
def test_every_layout_converts_to_every_other(device, format, source):
    tensor = random_fp4(format, (2, 48, 192), device, scales=(0, 255))
    for target in LAYOUTS:
        assert_same_bits(in_layout(in_layout(tensor, source), target), tensor)


def test_to_packed_zeroes_uninitialised_padding():
    tensor = FP4Tensor.from_packed(
        random_bytes((3, 16)), torch.full((256, 8), 255, dtype=torch.uint8), "mxfp4", scale_layout="aiter"
    )
    assert tensor.to_packed(scale_layout="aiter")[1].count_nonzero() == 3


def test_prepare_keeps_the_values(device, backend, format):
    tensor = random_fp4(format, (2, 70, 96), device, tensor_scale=(2, 70, 1))
    prepared = tensor.prepare()
    assert prepared.code_layout == ("prepared" if backend == "cuda" else "plain")
    assert_same_bits(prepared, tensor)
    assert prepared.prepare() is prepared


@pytest.mark.parametrize("layout", ["plain", "aiter", "prepared"])
def test_to_moves_every_part_and_keeps_the_layouts(device, format, layout):
    tensor = random_fp4(format, (16, 64), device, tensor_scale=(16, 1), layout=layout)
    assert tensor.to(device) is tensor
    for target in ("cpu", "meta"):
        moved = tensor.to(target)
        assert {part.device.type for part in stored(moved)} == {target}
        assert (moved.shape, moved.code_layout, moved.nbytes) == (tensor.shape, layout, tensor.nbytes)
    assert_same_bits(tensor.to("cpu").to(device), tensor)


@pytest.mark.parametrize(("layout", "saved_as"), [("plain", "plain"), ("aiter", "aiter"), ("prepared", "plain")])
def test_saving_never_stores_prepared_bytes(device, format, layout, saved_as):
    tensor = random_fp4(format, (16, 64), device, tensor_scale=(), layout=layout)
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for loaded in (torch.load(file, weights_only=True), pickle.loads(pickle.dumps(tensor))):
        assert (loaded.code_layout, loaded.scale_layout) == (saved_as, saved_as)
        assert_same_bits(loaded, tensor)


def test_deepcopy_stays_prepared_and_shares_nothing(format):
    tensor = random_fp4(format, (16, 64), tensor_scale=(), layout="prepared")
    twin = copy.deepcopy(tensor)
    assert twin.code_layout == "prepared"
    assert_same_bits(twin, tensor)
    assert not {part.data_ptr() for part in stored(twin)} & {part.data_ptr() for part in stored(tensor)}


def test_rebinding_the_callers_tensors_does_not_reach_the_wrapper():
    codes, scales = random_fp4("mxfp4", (4, 32)).to_packed()
    tensor = FP4Tensor.from_packed(codes, scales, "mxfp4")
    codes.data = random_bytes((2, 2))
    assert tensor.shape == (4, 32)
