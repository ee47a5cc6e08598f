import copy
import io

import pytest
import torch

import fp4kit
from fp4kit.nn import Linear
from support.contract import assert_contract, assert_same_bits


def make(format="nvfp4", device="cpu", **options):
    return Linear.from_dense(torch.nn.Linear(96, 40, device=device), format, **options)


@pytest.mark.parametrize("activations", [None, "mxfp4", "nvfp4", "fp8"])
def test_forward_is_linear(format, device, activations):
    layer, x = make(format, device, activations=activations, input_scale=0.01), torch.randn(2, 3, 96, device=device)
    scale = 0.01 if activations == "nvfp4" else None
    assert_same_bits(layer(x), fp4kit.linear(x, layer.weight, layer.bias, activations=activations, input_scale=scale))


def test_from_dense_quantizes_and_leaves_its_source_alone():
    dense = torch.nn.Linear(96, 40).eval().requires_grad_(False)
    layer = Linear.from_dense(dense, "nvfp4", recipe="search")
    assert_same_bits(layer.weight, fp4kit.quantize(dense.weight, "nvfp4", recipe="search"))
    assert torch.equal(layer.bias, dense.bias) and layer.bias.data_ptr() != dense.bias.data_ptr()
    assert not layer.training and not layer.bias.requires_grad
    assert "in_features=96, out_features=40, bias=True, format='nvfp4'" in repr(layer)


def test_the_stored_form_is_fixed(device):
    """Written out by hand: files with this content must load in every release."""
    state = {
        "weight_codes": torch.tensor([[0x21] + [0] * 6 + [0xF0]], dtype=torch.uint8),
        "weight_scales": torch.tensor([[0x40]], dtype=torch.uint8),
        "weight_tensor_scale": torch.tensor(0.25),
        "input_scale": torch.tensor(0.5),
        "bias": torch.tensor([10.0]),
    }
    layer = Linear.from_dense(torch.nn.Linear(16, 1, device=device), "nvfp4")
    layer.load_state_dict(state)
    assert layer(torch.eye(16, device=device)).flatten().tolist() == [10.25, 10.5] + [10] * 13 + [7]
    assert list(layer.state_dict()) == list(state)
    for key, value in layer.state_dict().items():
        assert_same_bits(value, state[key])
    assert layer.weight.code_layout == layer.weight.prepare().code_layout
    assert list(Linear(fp4kit.quantize(torch.ones(1, 32), "mxfp4")).state_dict()) == ["weight_codes", "weight_scales"]


def test_loading_copies_unless_told_to_assign(format):
    state, layer = copy.deepcopy(make(format).state_dict()), make(format)
    layer.load_state_dict(state)
    before = layer.weight.dequantize()
    state["weight_codes"].zero_()
    assert torch.equal(layer.weight.dequantize(), before) and before.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("weight_scales"), "Missing key.*weight_scales"),
        (lambda state: state.pop("weight_tensor_scale"), "Missing key.*weight_tensor_scale"),
        (lambda state: state.update(weight=torch.ones(40, 96)), 'Unexpected key.*"weight"'),
        (lambda state: state.update(make("mxfp4").state_dict()), r"weight_scales has shape \(40, 3\)"),
        (lambda state: state.update(weight_codes=torch.ones(40, 48)), "weight_codes has dtype torch.float32"),
        (lambda state: state.update(weight_tensor_scale=torch.ones(()).half()), "weight_tensor_scale has dtype"),
        (lambda state: state.update(input_scale=torch.ones(2)), r"input_scale has shape \(2,\)"),
    ],
)
def test_a_wrong_state_dict_is_named(change, message):
    state = make().state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        make().load_state_dict(state)


@pytest.mark.parametrize("cast", [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.type(torch.float16)])
def test_a_cast_reaches_only_the_bias(format, cast):
    layer = make(format, input_scale=0.1234567)
    before = copy.deepcopy(layer.state_dict())
    after = cast(layer).state_dict()
    assert after.pop("bias").itemsize == 2
    for key, value in after.items():
        assert_same_bits(value, before[key])


@pytest.mark.gpu
def test_moving_prepares_for_the_new_device(format):
    layer, x = make(format, activations="nvfp4", input_scale=0.01), torch.randn(5, 96)
    before, expected = copy.deepcopy(layer.state_dict()), layer(x)
    layer.cuda()
    assert layer.weight.code_layout == layer.weight.prepare().code_layout and layer.input_scale.is_cuda
    assert_contract(layer(x.cuda()).cpu(), expected.detach().double())
    for key, value in layer.cpu().state_dict().items():
        assert_same_bits(value, before[key])


def test_copies_are_equal_and_independent(format, device):
    layer, x = make(format, device), torch.randn(3, 96, device=device)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    copies = copy.deepcopy(layer), torch.load(file, weights_only=False)
    layer.load_state_dict(make(format).state_dict())
    for twin in copies:
        assert_same_bits(twin(x), expected)
    assert not torch.equal(layer(x), expected)


def test_a_layer_made_on_the_meta_device_can_be_filled(format):
    real, x = make(format), torch.randn(3, 96)
    assigned, emptied = make(format, "meta"), copy.deepcopy(real).to("meta")
    assert assigned(x.to("meta")).shape == (3, 40)
    assert {key: value.shape for key, value in emptied.state_dict().items() if value.is_meta} == {
        key: value.shape for key, value in real.state_dict().items()
    }
    with pytest.raises(NotImplementedError, match="meta"):
        emptied.to("cpu")
    assigned.load_state_dict(real.state_dict(), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert_same_bits(assigned(x), real(x))
    assert_same_bits(emptied(x), real(x))


def test_gradients_reach_the_input_and_the_bias(format, device):
    layer, x = make(format, device), torch.randn(5, 96, device=device, requires_grad=True)
    gradient = torch.randn(5, 40, device=device)
    layer(x).backward(gradient)
    assert_contract(x.grad, gradient.double() @ layer.weight.dequantize().double())
    torch.testing.assert_close(layer.bias.grad, gradient.sum(0))
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


def test_an_adapter_trains_through_a_frozen_layer():
    first, frozen = make().requires_grad_(False), Linear.from_dense(torch.nn.Linear(48, 8, bias=False), "nvfp4")
    down, up = torch.nn.Linear(96, 4, bias=False), torch.nn.Linear(4, 40, bias=False)
    x, target = torch.randn(4, 96), torch.randn(4, 8)
    optimizer, losses = torch.optim.Adam([down.weight, up.weight], lr=0.02), []
    for _ in range(60):
        loss = (frozen(torch.nn.functional.pad(first(x) + up(down(x)), (0, 8))) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": torch.ones(4, 48)}, TypeError, "weight is a Tensor"),
        ({"weight": fp4kit.quantize(torch.ones(2, 4, 48), "nvfp4")}, ValueError, r"expected \[N, K\]"),
        ({"bias": torch.ones(5)}, ValueError, r"bias has shape \(5,\)"),
        ({"activations": "int8"}, ValueError, "activations is 'int8'"),
        ({"activations": "mxfp4"}, ValueError, "K = 48"),
        ({"input_scale": 0.0}, ValueError, "input_scale is 0.0"),
        ({"input_scale": torch.ones(4, 1)}, ValueError, "input_scale has shape"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Linear(**{"weight": fp4kit.quantize(torch.ones(4, 48), "nvfp4")} | arguments)
