import copy
import io

import pytest
import torch

import fp4kit
from fp4kit.nn import Experts
from support.contract import assert_same_bits

E, H, INTERMEDIATE = 3, 64, 32
GATE = fp4kit.SwiGLU(1.702, 7.0, 1.0, True)


def arguments(format="nvfp4", device="cpu"):
    shapes = {"gate_up": (E, 2 * INTERMEDIATE, H), "down": (E, H, INTERMEDIATE)}
    weights = {name: fp4kit.quantize(torch.randn(shape, device=device) / 8, format) for name, shape in shapes.items()}
    biases = {f"{name}_bias": torch.randn(shape[:2], device=device) for name, shape in shapes.items()}
    return weights | biases | {"gate": GATE}


def input_scales(device="cpu"):
    return {"gate_up_input_scale": torch.tensor([1e-3, 2e-3, 3e-3], device=device), "down_input_scale": 0.01}


def call(device="cpu"):
    return torch.randn(5, H).bfloat16().to(device), torch.randint(E, (5, 2)).to(device), torch.rand(5, 2).to(device)


@pytest.mark.parametrize("activations", [None, "nvfp4"])
@torch.no_grad()
def test_it_is_moe_and_uses_input_scales_only_for_nvfp4(format, device, activations):
    given, scales, (x, ids, weights) = arguments(format, device), input_scales(device), call(device)
    module = Experts(**given, **scales, activations=activations)
    prepared = given | {name: given[name].prepare() for name in ("gate_up", "down")} | (scales if activations else {})
    expected = fp4kit.moe(x, expert_ids=ids, expert_weights=weights, activations=activations, **prepared)
    assert_same_bits(module(x, ids, weights), expected)


def test_the_state_dict_is_plain_and_loads(device):
    given = arguments(device=device)
    module = Experts(**given, **input_scales(device))
    state = module.state_dict()
    assert {key: (value.dtype, tuple(value.shape)) for key, value in state.items()} == {
        "gate_up_codes": (torch.uint8, (3, 64, 32)),
        "gate_up_scales": (torch.uint8, (3, 64, 4)),
        "gate_up_tensor_scale": (torch.float32, (3, 1, 1)),
        "gate_up_input_scale": (torch.float32, (3,)),
        "gate_up_bias": (torch.float32, (3, 64)),
        "down_codes": (torch.uint8, (3, 64, 16)),
        "down_scales": (torch.uint8, (3, 64, 2)),
        "down_tensor_scale": (torch.float32, (3, 1, 1)),
        "down_input_scale": (torch.float32, ()),
        "down_bias": (torch.float32, (3, 64)),
    }
    assert all(map(torch.equal, (state["down_codes"], state["down_scales"]), given["down"].to_packed()))
    other, inputs = Experts(**arguments(device=device)), call(device)
    other.load_state_dict(state)
    torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)
    assert_same_bits(other(*inputs), module(*inputs))
    for key, wrong in (("down_codes", state["gate_up_codes"]), ("down_input_scale", torch.ones(2))):
        with pytest.raises(RuntimeError, match=f"{key} has shape"):
            other.load_state_dict(state | {key: wrong})


def test_a_cast_reaches_only_the_biases(device):
    module = Experts(**arguments(), **input_scales())
    expected = {key: value.half() if "bias" in key else value for key, value in module.state_dict().items()}
    state = module.to(device, torch.float16).state_dict()
    assert {value.device for value in state.values()} == {device}
    torch.testing.assert_close(state, expected, rtol=0, atol=0, check_device=False)


def test_copies_and_the_meta_device(device):
    module, inputs = Experts(**arguments(device=device), **input_scales(device), activations="nvfp4"), call(device)
    file = io.BytesIO()
    torch.save(module, file)
    assigned, emptied = copy.deepcopy(module).to("meta"), copy.deepcopy(module).to("meta").to_empty(device=device)
    assert all(value.is_meta for value in assigned.state_dict().values())
    assigned.load_state_dict(module.state_dict(), assign=True)
    emptied.load_state_dict(module.state_dict())
    for each in (copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False), assigned, emptied):
        assert_same_bits(each(*inputs), module(*inputs))


def test_it_traces_whole_and_trains_its_biases():
    module, (x, ids, weights) = Experts(**arguments()), call()
    result = torch.compile(module, fullgraph=True, backend="eager")(x.requires_grad_(), ids, weights)
    assert_same_bits(result, module(x, ids, weights))
    result.sum().backward()
    assert [name for name, each in module.named_parameters() if each.grad.any()] == ["gate_up_bias", "down_bias"]
    assert x.grad.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate_up": torch.zeros(3, 64, 64)}, TypeError, "gate_up is a Tensor"),
        ({"down": fp4kit.quantize(torch.zeros(3, 64, 64), "mxfp4")}, ValueError, "down has shape"),
        ({"down_bias": torch.zeros(64)}, ValueError, "down_bias has shape"),
        ({"gate": "silu"}, TypeError, "gate is a str"),
        ({"activations": "int8"}, ValueError, "activations is"),
        ({"backend": "fast"}, ValueError, "backend is"),
        ({"down_input_scale": 0}, ValueError, "down_input_scale is 0"),
        ({"gate_up_input_scale": torch.ones(2)}, ValueError, "gate_up_input_scale has shape"),
    ],
)
def test_wrong_arguments(change, error, message):
    with pytest.raises(error, match=message):
        Experts(**arguments() | change)
