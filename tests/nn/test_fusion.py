"""Fused siblings against separate ones. `fuse` is forced on parents that break its terms, to reach its own checks."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_model, save_model
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP

import fp4kit
from fp4kit.nn import Linear, fusion
from fp4kit.nn import linear as linear_module
from fp4kit.quantization.siblings import KNOWN_PARENTS
from support.contract import assert_same_bits
from support.models import TOKENS, tiny_model

pytestmark = pytest.mark.usefixtures("repacks")
ROWS, JOINED, APART = (128, 64, 24), [216], [128, 64, 24]


def in_order(self, x):
    return self.q_proj(x).mul_(2), self.k_proj(x), self.v_proj(x)


class Parent(torch.nn.Module):
    def __init__(self, format="nvfp4", device="cpu", rows=ROWS, **options):
        super().__init__()
        self.body = in_order
        for name, count in zip("qkv", rows, strict=True):
            dense = torch.nn.Linear(64, count, bias=name != "k", device=device).requires_grad_(False)
            setattr(self, f"{name}_proj", Linear.from_dense(dense, format, **options))

    def forward(self, x):
        return torch.cat(self.body(self, x), -1)


def apart_and_fused(*arguments, body=in_order, **options):
    apart = Parent(*arguments, **options)
    apart.body = body
    fused = copy.deepcopy(apart)
    fusion.fuse(fused, dict(fused.named_children()))
    return apart, fused


@pytest.fixture
def gemms(monkeypatch):
    """The rows of each GEMM that a layer or a fusion makes."""
    rows = []

    def counting(x, weight, *arguments, **options):
        rows.append(weight.shape[0])
        return fp4kit.linear(x, weight, *arguments, **options)

    monkeypatch.setattr(fusion, "linear", counting)
    monkeypatch.setattr(linear_module, "linear", counting)
    return rows


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 64, device=device)


@pytest.fixture
def check(gemms, x):
    def same_result(fused, apart, expected_gemms=None):
        expected = apart(x.clone())
        gemms.clear()
        torch.testing.assert_close(fused(x.clone()), expected, rtol=0, atol=1e-4)
        assert expected_gemms is None or gemms == expected_gemms

    return same_result


@pytest.mark.parametrize("activations", [None, "mxfp4", "nvfp4", "fp8"])
def test_siblings_share_one_gemm_and_keep_their_own_weights(format, device, activations, check):
    apart, fused = apart_and_fused(format, device, activations=activations)
    check(fused, apart, JOINED)
    for name, layer in fused.named_children():
        check(layer, apart.get_submodule(name), [layer.out_features])
    assert list(fused.state_dict()) == list(apart.state_dict())
    for key, value in fused.state_dict().items():
        assert_same_bits(value, apart.state_dict()[key])


def test_the_bias_is_added_before_rounding(device, x):
    apart, fused = apart_and_fused(device=device)
    assert (fused(x.bfloat16()) != apart(x.bfloat16())).float().mean() < 0.01  # Twice rounded, a fifth would differ.


def changes_the_input(self, x):
    q = self.q_proj(x)
    x += 1
    return q, self.k_proj(x), self.v_proj(x)


def calls_one_twice(self, x):
    q = self.q_proj(x)
    q *= 0.125
    return q, self.q_proj(x)


def gives_another_input(self, x):
    return self.q_proj(x), self.k_proj(x.flip(0)), self.v_proj(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("body", [changes_the_input, calls_one_twice, gives_another_input])
def test_a_result_serves_only_the_call_that_it_was_made_for(body, mode, device, check):
    apart, fused = apart_and_fused(device=device, body=body)
    with mode():
        check(fused, apart)


def test_an_inference_tensor_gets_separate_gemms(device, check):
    with torch.inference_mode():
        apart, fused = apart_and_fused(device=device)
        check(fused, apart, APART)
    check(fused, apart, JOINED)


def _shift(module, arguments):
    arguments[0].data.add_(1)  # Through `.data`, so that no version counter sees it.


def _replace_forward(module):
    forward = module.forward
    module.forward = lambda x: forward(x.data.add_(1))


@pytest.mark.parametrize(
    "observe",
    [
        lambda parent: parent.k_proj.register_forward_pre_hook(_shift),
        lambda parent: parent.register_forward_pre_hook(_shift),
        lambda parent: parent.q_proj.register_forward_hook(lambda _, x, result: result.view(-1).view_as(result)),
        lambda parent: _replace_forward(parent.k_proj),
        lambda parent: _replace_forward(parent),
        lambda parent: setattr(parent, "k_proj", torch.nn.Sequential(torch.nn.ReLU(inplace=True), parent.k_proj)),
        lambda parent: parent.k_proj.weight.tensor_scale.mul_(2),
        lambda parent: setattr(parent.k_proj, "weight_tensor_scale", parent.k_proj.weight_tensor_scale * 2),
        lambda parent: setattr(parent.k_proj.weight_tensor_scale, "data", parent.k_proj.weight_tensor_scale * 2),
    ],
)
def test_a_hook_a_wrapper_or_a_changed_weight_gets_separate_gemms(observe, device, check):
    apart, fused = apart_and_fused(device=device)
    observe(apart)
    observe(fused)
    check(fused, apart, APART)


def test_a_global_hook_or_a_patched_class_gets_separate_gemms(device, check, monkeypatch):
    apart, fused = apart_and_fused(device=device)
    with torch.nn.modules.module.register_module_forward_pre_hook(_shift):
        check(fused, apart, APART)
    check(fused, apart, JOINED)
    monkeypatch.setattr(Parent, "forward", lambda self, x: self.q_proj(x).view(-1, 4))
    check(fused, apart, APART[:1])


def interrupted(self, x):
    self.q_proj(x)
    raise KeyboardInterrupt


def test_no_result_outlives_an_interrupted_call(device, x):
    apart, fused = apart_and_fused(device=device, body=interrupted)
    with pytest.raises(KeyboardInterrupt):
        fused(x)
    x.data.normal_()
    torch.testing.assert_close(fused.k_proj(x), apart.k_proj(x), rtol=0, atol=1e-4)


def first_without_gradients(self, x):
    with torch.no_grad():
        q = self.q_proj(x)
    return q, self.v_proj(x)


def first_in_a_reentrant_checkpoint(self, x):
    return checkpoint(self.q_proj, x, use_reentrant=True), self.v_proj(x)


def first_in_a_checkpoint(self, x):
    return checkpoint(self.q_proj, x, use_reentrant=False), self.v_proj(x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("of_input", [True, False])
@pytest.mark.parametrize(
    "body", [in_order, first_without_gradients, first_in_a_reentrant_checkpoint, first_in_a_checkpoint]
)
def test_gradients_are_those_of_separate_layers(body, of_input, device, x):
    gradients = []
    for module in apart_and_fused(device=device, body=body):
        leaf = x.clone().requires_grad_(of_input)
        module.requires_grad_()(leaf).square().sum().backward()
        gradients.append((leaf.grad, module.q_proj.bias.grad, module.v_proj.bias.grad))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"activations": "nvfp4", "input_scale": 0.01}, {"rows": (48, 64, 64)}], ids=["input scale", "tiles"]
)
def test_siblings_that_cannot_be_joined_are_prepared_apart(options, device, check):
    apart, fused = apart_and_fused(device=device, **options)
    check(fused, apart, list(options.get("rows", ROWS)))
    assert {layer.weight.code_layout for layer in fused.children()} == {"prepared"}


def test_loading_a_state_dict_repacks_once(format, device, check, repacks):
    fused, other = apart_and_fused(format, device)[1], Parent(format, device)
    repacks.clear()
    fused.load_state_dict(other.state_dict())
    assert repacks == [(216, 64)]
    check(fused, other, JOINED)
    other.q_proj = Parent(format, device).q_proj
    fused.q_proj.load_state_dict(other.q_proj.state_dict())
    check(fused, other, JOINED)


def test_they_stay_joined_through_moves_and_copies(format, device, check, repacks):
    apart, fused = apart_and_fused(format, device)
    emptied = copy.deepcopy(fused).to("meta")
    repacks.clear()
    emptied.to_empty(device=device)
    assert repacks == [(216, 64)]
    emptied.load_state_dict(apart.state_dict())
    for twin in (emptied, pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused), fused.cpu().to(device).half()):
        check(twin, apart.half() if twin is fused else apart, JOINED)


def test_safetensors_saves_and_loads_the_module(format, device, check, tmp_path):
    (apart, fused), other = apart_and_fused(format, device), apart_and_fused(format, device)[1]
    save_model(fused, tmp_path / "model.safetensors")
    load_model(other, tmp_path / "model.safetensors")
    check(other, apart, JOINED)


def test_threads_get_their_own_results(device):
    apart, fused = apart_and_fused(device=device)
    inputs = torch.randn(200, 1, 64, device=device).unbind()
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fused, inputs)), [apart(x) for x in inputs], rtol=0, atol=1e-4)


@pytest.mark.parametrize("keeps_parent", [False, True])
def test_dropping_the_layers_frees_the_weights_at_once(keeps_parent, device, x):
    fused = apart_and_fused(device=device)[1]
    fused(x)
    weight = weakref.ref(fused.q_proj._fusion._whole)
    gc.disable()
    try:
        if keeps_parent:
            del fused.q_proj, fused.k_proj, fused.v_proj
        else:
            del fused
        assert weight() is None
    finally:
        gc.enable()


@torch.no_grad()
def test_equal_modules_compile_once_to_one_gemm(device, x):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    run = torch.compile(lambda module, x: module(x), fullgraph=True, backend=record)
    for _ in range(3):
        apart, fused = apart_and_fused(device=device)
        torch.testing.assert_close(run(fused, x), apart(x), rtol=0, atol=1e-4)
    (graph,) = graphs
    assert sum("fp4kit.linear" in str(node.target) for node in graph.graph.nodes) == 1
    # CUDA graphs would copy any input that is not marked as static before each replay.
    inputs = graph.graph.find_nodes(op="placeholder")
    packed = [node for node in inputs if node.meta["example_value"].dtype == torch.uint8]
    assert len(packed) == 2 and all(node.meta["tensor_dict"]["_dynamo_static_input_type"] for node in packed)


class Unknown(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

    def forward(self, x):
        return self.q_proj(x).view(-1, 16), self.k_proj(x)


@torch.no_grad()
def test_an_unknown_parent_gets_separate_layers(device, gemms, x):
    model = fp4kit.quantize_model(Unknown().to(device))
    assert model(x)[0].shape == (24, 16) and gemms == [64, 64] and not model._forward_pre_hooks


def test_a_known_forward_that_has_been_wrapped_is_unknown(device, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", functools.wraps(forward)(lambda self, x: forward(self, x)))
    layer = fp4kit.quantize_model(tiny_model(**WHOLE_TILES).to(device)).model.layers[0]
    assert layer.self_attn._forward_pre_hooks and not layer.mlp._forward_pre_hooks


WHOLE_TILES = {"head_dim": 32, "intermediate_size": 128, "num_hidden_layers": 1}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 64}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
SPECIAL = {
    "deepseek_v3": EXPERTS | LATENT | {"num_key_value_heads": 4},
    "glm4_moe": EXPERTS,
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {"mlp_only_layers": [0]},
}


@pytest.mark.filterwarnings("ignore:some layers stay dense")
@pytest.mark.parametrize("model_type", KNOWN_PARENTS)
@torch.no_grad()
def test_every_known_parent_is_fused_and_gives_the_same_logits(model_type, device, gemms):
    name = {"gemma3": "gemma3_text"}.get(model_type, model_type)
    model = fp4kit.quantize_model(tiny_model(name, **WHOLE_TILES | SPECIAL.get(model_type, {})).to(device), "nvfp4")
    fused, fused_gemms = model(TOKENS.to(device)).logits, len(gemms)
    parents = [module for module in model.modules() if module._forward_pre_hooks]
    assert sorted(type(parent).__name__ for parent in parents) == sorted(KNOWN_PARENTS[model_type])
    saved = sum(len(parent._forward_pre_hooks.popitem()[1]._rows) - 1 for parent in parents)
    gemms.clear()
    torch.testing.assert_close(fused, model(TOKENS.to(device)).logits, rtol=0, atol=1e-4)
    assert len(gemms) - fused_gemms == saved


@pytest.fixture
def gates(monkeypatch):
    """The gate of each GEMM that a fusion makes."""
    seen = []
    monkeypatch.setattr(
        fusion, "linear", lambda *call, **more: seen.append(more["gate"]) or fp4kit.linear(*call, **more)
    )
    return seen


def apart_and_fused_mlp(device, activation="silu", **options):
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=128, hidden_act=activation, mlp_bias=True)
    fused = fp4kit.quantize_model(LlamaMLP(config).requires_grad_(False).to(device), **options)
    apart = copy.deepcopy(fused)
    fusion.unfuse(apart)
    return apart, fused


@pytest.mark.parametrize(
    ("activation", "options", "gate"),
    [
        ("silu", {}, fp4kit.SwiGLU()),
        ("swish", {"format": "mxfp4"}, fp4kit.SwiGLU()),
        ("gelu_pytorch_tanh", {}, fp4kit.GeGLU("tanh")),
        ("gelu", {}, fp4kit.GeGLU("none")),
        ("gelu_python", {}, None),
        ("relu", {}, None),
        ("silu", {"format": "mxfp4", "activations": "mxfp4"}, None),
    ],
)
def test_an_mlp_applies_a_known_gate_in_its_gemm(activation, options, gate, device, gates, x):
    apart, fused = apart_and_fused_mlp(device, activation, **options)
    for module in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        torch.testing.assert_close(module(4 * x), apart(4 * x), rtol=0, atol=1e-4)
    assert gates == [gate] * 3 and list(fused.state_dict()) == list(apart.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp, _: setattr(mlp, "act_fn", torch.nn.ReLU()),
        lambda mlp, patch: patch.setattr(type(mlp.act_fn), "forward", lambda _, x: x.tanh()),
        lambda mlp, _: mlp.act_fn.register_forward_hook(lambda _, x, result: result + 1),
        lambda mlp, _: mlp.up_proj.register_forward_hook(lambda _, x, result: result + 1),
        lambda mlp, _: setattr(mlp, "up_proj", torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())),
        lambda mlp, _: mlp.up_proj.bias.requires_grad_(),
    ],
)
def test_another_activation_a_hook_a_wrapper_or_a_gradient_keeps_the_gate_apart(change, device, gates, x, monkeypatch):
    apart, fused = apart_and_fused_mlp(device)
    change(apart, monkeypatch)
    change(fused, monkeypatch)
    torch.testing.assert_close(fused(x), apart(x), rtol=0, atol=1e-4)
    assert not any(gates)


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
@torch.no_grad()
def test_the_gate_stays_in_the_gemm_when_compiled_or_exported(activation, device, x):
    graphs = []
    torch.compiler.reset()
    run = torch.compile(lambda mlp, x: mlp(x), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        apart, fused = apart_and_fused_mlp(device, activation)
        torch.testing.assert_close(run(fused, x), apart(x), rtol=0, atol=1e-4)
    (graph,) = graphs
    assert "gated_linear" in graph.code and "silu" not in graph.code and "gelu" not in graph.code
    torch.testing.assert_close(torch.export.export(fused, (x,)).module()(x), apart(x), rtol=0, atol=1e-4)


def test_a_llama_layer_is_repacked_four_times(device, repacks, tmp_path):
    expected = [(256, 64), (64, 128), (256, 64), (64, 128)]
    model = fp4kit.quantize_model(tiny_model(**WHOLE_TILES).to(device))
    assert repacks == expected
    fp4kit.save(model, tmp_path)
    repacks.clear()
    fp4kit.load(tmp_path, device=device)
    assert repacks == expected
