"""Gradients of `linear`."""

import pytest
import torch

import fp4kit
from support.contract import assert_contract, assert_same_bits
from support.makers import ACTIVATIONS, random_floats, random_fp4
from support.truth import decoded


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("layout", ["plain", "prepared"])
def test_gradients_pass_straight_through(device, layout, activations):
    x = random_floats((17, 256), device).requires_grad_()
    weight = random_fp4("mxfp4", (200, 256), device, layout=layout)
    result, gradient = fp4kit.linear(x, weight, activations=activations), random_floats((17, 200), device)
    assert_same_bits(result, fp4kit.linear(x.detach(), weight, activations=activations))
    result.backward(gradient)
    assert_contract(x.grad, gradient.double() @ decoded(weight))


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "bias_shape"),
    [
        ((64,), (20, 64), (20,)),
        ((2, 3, 64), (20, 64), (20,)),
        ((2, 3, 64), (2, 20, 64), (20,)),
        ((2, 3, 64), (2, 20, 64), (2, 20)),
        ((0, 64), (20, 64), (20,)),
        ((3, 64), (0, 64), (0,)),
        ((3, 0), (20, 0), (20,)),
    ],
)
def test_gradients_match_a_dense_layer(x_shape, weight_shape, bias_shape):
    x, bias = (torch.randn(shape, requires_grad=True) for shape in (x_shape, bias_shape))
    weight = random_fp4("nvfp4", weight_shape, tensor_scale=(*weight_shape[:-1], 1))
    dense = x @ weight.dequantize().mT + (bias[:, None] if bias.ndim == 2 else bias)
    gradient = torch.randn_like(dense)
    ours, theirs = (torch.autograd.grad(y, (x, bias), gradient) for y in (fp4kit.linear(x, weight, bias), dense))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_bias_gets_its_gradient_beside_a_packed_x():
    bias = torch.zeros(20, dtype=torch.float16, requires_grad=True)
    fp4kit.linear(random_fp4("mxfp4", (3, 64)), random_fp4("nvfp4", (20, 64)), bias).sum().backward()
    assert_same_bits(bias.grad, torch.full_like(bias, 3))


def test_second_derivatives():
    x, weight = torch.randn(3, 64, requires_grad=True), random_fp4("mxfp4", (20, 64))

    def curvature(y):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    assert_contract(curvature(fp4kit.linear(x, weight)), curvature(x @ weight.dequantize().T).double())


def test_out_cannot_drop_a_gradient():
    x, weight, out = torch.randn(3, 64, requires_grad=True), random_fp4("mxfp4", (20, 64)), torch.empty(3, 20)
    with pytest.raises(ValueError, match="requires grad"):
        fp4kit.linear(x, weight, out=out)
    with torch.no_grad():
        assert not fp4kit.linear(x, weight, out=out).requires_grad


def test_autograd_notices_that_out_was_overwritten(device):
    out = random_floats((3, 72), device)
    product = (torch.ones_like(out, requires_grad=True) * out).sum()
    fp4kit.linear(random_floats((3, 256), device), random_fp4("mxfp4", (72, 256), device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_call_bound_in_inference_mode_serves_other_modes():
    x, weight = torch.randn(7, 64), random_fp4("mxfp4", (23, 64))
    with torch.inference_mode():
        expected = fp4kit.linear(x, weight)
        assert_same_bits(fp4kit.linear(x, weight, out=torch.empty(7, 23)), expected)
    assert not fp4kit.linear(x, weight).is_inference()
