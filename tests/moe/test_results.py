"""`moe` meets its contract with every kind of operand, and rounds where docs/moe.md says."""

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from support.contract import assert_same_bits
from support.experts import FEW, GPT_OSS, MANY, SILU, Layer, checked_moe, input_scales
from support.makers import in_layout, random_fp4

few_and_many = pytest.mark.parametrize("tokens", [FEW, MANY])
NVFP4 = Layer(format="nvfp4", tensor_scale="row", gate=SILU, bias=None)


@few_and_many
@pytest.mark.parametrize("layout", ["plain", "prepared"])
def test_each_format_as_its_models_use_it(device, format, layout, tokens):
    options = {} if format == "mxfp4" else {"tensor_scale": "row", "gate": SILU, "bias": None}
    call = Layer(format=format, layout=layout, **options).call(tokens, device)
    assert_same_bits(checked_moe(call), fp4kit.moe(**call))


@pytest.mark.parametrize(
    ("layer", "tokens"),
    [
        (Layer(dtype=torch.float16, bias=torch.float32, tensor_scale="expert", gate=fp4kit.SwiGLU(0.5, 2.0)), MANY),
        (Layer(dtype=torch.float16, bias=torch.float16, format="nvfp4", tensor_scale="one"), FEW),
        (Layer(dtype=torch.float32, tensor_scale="row", gate=fp4kit.SwiGLU(up_offset=-1.0, interleaved=True)), FEW),
        (Layer(dtype=torch.float32, format="nvfp4", tensor_scale="expert", layout="plain/nvidia"), MANY),
        (Layer(format="nvfp4", down_format="mxfp4", tensor_scale="row"), 40),
        (Layer(layout="aiter", intermediate=64, gate=SILU), 40),
    ],
    ids=str,
)
def test_dtypes_gates_scales_and_layouts(device, layer, tokens):
    checked_moe(layer.call(tokens, device))


@pytest.mark.parametrize(
    ("layer", "tokens"),
    [
        (Layer(experts=3, top_k=2, hidden=2880, intermediate=96), FEW),
        (Layer(experts=3, top_k=2, hidden=96, intermediate=2880, gate=SILU), 70),
        (Layer(experts=1, top_k=1, hidden=48, intermediate=16, format="nvfp4", gate=SILU), 17),
    ],
    ids=str,
)
def test_ragged_sizes(device, layer, tokens):
    checked_moe(layer.call(tokens, device))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 1024])
def test_a_layer_of_gpt_oss(tokens, release_gpu_memory):
    checked_moe(Layer(experts=32, top_k=4, hidden=2880, intermediate=2880).call(tokens, "cuda"))


def test_one_bias_without_the_other(device):
    call = Layer().call(FEW, device)
    checked_moe(call | {"gate_up_bias": None})
    checked_moe(call | {"down_bias": None})


@few_and_many
def test_unequal_gate_and_up_scales_stay_exact(device, tokens):
    shape = (NVFP4.experts, NVFP4.intermediate, NVFP4.hidden)
    halves = [random_fp4("nvfp4", shape, device, tensor_scale=scale) for scale in (0.7, 30.0)]
    joined = FP4Tensor.cat(halves, dim=1)
    per_row = joined.tensor_scale.expand(NVFP4.experts, -1, -1).contiguous()
    gate_up = in_layout(FP4Tensor.from_packed(*joined.to_packed(), "nvfp4", tensor_scale=per_row), "prepared")
    checked_moe(NVFP4.call(tokens, device) | {"gate_up": gate_up})


@pytest.mark.parametrize(
    ("layer", "tokens"),
    [
        (Layer(activations="fp8"), 12),
        (Layer(activations="fp8"), MANY),
        (Layer(activations="mxfp4"), 12),
        (Layer(activations="mxfp4", gate=SILU), MANY),
        (Layer(activations="nvfp4", format="nvfp4", tensor_scale="row", gate=SILU), MANY),
        (Layer(activations="nvfp4", dtype=torch.float16), 12),
    ],
    ids=str,
)
def test_activations_round_the_input_of_both_products(device, layer, tokens):
    checked_moe(layer.call(tokens, device))


@pytest.mark.parametrize(("shape", "tokens"), [(None, 12), ((), 12), ((6,), 12), ((6, 1, 1), MANY)], ids=str)
def test_input_scales(device, shape, tokens):
    call = Layer(activations="nvfp4", format="nvfp4", tensor_scale="row", gate=SILU).call(tokens, device)
    numbers = {"gate_up_input_scale": 4e-4, "down_input_scale": 0.06}
    checked_moe(call | (numbers if shape is None else input_scales(shape, device)))


@few_and_many
def test_only_the_gate_s_result_is_rounded_between_the_products(device, tokens):
    """With x zero the biases are the first product's results. The gate is then 2, whose sigmoid is 1 at this alpha."""
    layer = Layer(bias=torch.float32, gate=fp4kit.SwiGLU(64.0, 7.0, -1.0, True))
    call = layer.call(tokens, device)
    call["x"].zero_()
    call["expert_weights"].fill_(1)
    call["down_bias"].zero_()
    call["gate_up_bias"][:, 0::2] = 2
    # bfloat16 would round this to 1, and the result to 0. The gate gives 2^-9 and a little that bfloat16 drops.
    call["gate_up_bias"][:, 1::2] = 1 + 2.0**-10 + 2.0**-20
    assert checked_moe(call).any()
    call["down_bias"] -= 2.0**-9 * call["down"].dequantize().sum(-1)
    assert not fp4kit.moe(**call).any()


@few_and_many
def test_a_very_negative_gate_gives_zero_and_is_not_clamped(device, tokens):
    call = Layer(gate=GPT_OSS).call(tokens, device)
    call["gate_up_bias"][:, 0::2] = -1e4
    call["down_bias"].zero_()
    assert not fp4kit.moe(**call).any()
