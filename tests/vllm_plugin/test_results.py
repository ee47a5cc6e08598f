"""The real engine gives the right log-probabilities, and fp4kit computes them."""

import json

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

import fp4kit
from support.golden import golden_checkpoint
from support.models import TOKENS, packed_layers
from vllm_plugin import checkpoints, engines
from vllm_plugin.checkpoints import TOLERANCE, assert_matches, written

LLAMAS = ["ct-nvfp4-w4a16", "ct-nvfp4-w4a4", "ct-mxfp4-w4a16", "ct-mxfp4-w4a4", "modelopt-nvfp4", "quark-mxfp4"]
RANKS = {
    "one": {},
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
# Less than this between the last expert chosen and the first one left out, and bfloat16 may swap them.
ROUTER_TIE = 0.02


def assert_ran(llm, layers, ranks="one"):
    assert engines.layers_that_ran(llm) == [layers] * (1 if ranks == "one" else 2)


@pytest.mark.parametrize("ranks", ["one", "tensor"])
@pytest.mark.parametrize("name", LLAMAS)
def test_golden_llamas(name, ranks, tmp_path):
    folder, ids, truth = checkpoints.golden(name, tmp_path)
    with engines.engine(folder, **RANKS[ranks]) as llm:
        assert_matches(llm, truth, ids)
        assert_ran(llm, 8, ranks)
        assert all(gates == [fp4kit.SwiGLU()] * 2 for gates in engines.gates(llm))


def _router_margins(folder, ids):
    model, margins = fp4kit.load(folder, dtype=torch.float32), []
    for layer in model.model.layers:
        layer.mlp.router.register_forward_hook(lambda _, __, out: margins.append(-out[0].topk(3).values.diff()[:, -1]))
    with torch.no_grad():
        model(ids)
    return torch.stack(margins).amin(0).view(ids.shape)


@pytest.mark.parametrize("ranks", RANKS)
def test_golden_gpt_oss(ranks, tmp_path):
    folder, ids, truth = checkpoints.golden("gpt-oss-mxfp4", tmp_path)
    is_clear = _router_margins(golden_checkpoint("gpt-oss-mxfp4"), ids)[:, :-1] > ROUTER_TIE
    assert is_clear.float().mean() > 0.85
    with engines.engine(folder, **RANKS[ranks]) as llm:
        torch.testing.assert_close(engines.prefill(llm, ids)[is_clear], truth[is_clear], rtol=0, atol=TOLERANCE)
        assert_ran(llm, 2, ranks)


@pytest.mark.parametrize(
    ("model_type", "format", "scheme", "ranks", "layers"),
    [
        ("llama", "nvfp4", "compressed-tensors", "tensor", 8),  # With biases, which must be added once.
        ("qwen3", "nvfp4", "modelopt", "one", 8),
        ("qwen3_moe", "nvfp4", "compressed-tensors", "tensor", 6),
        ("qwen3_moe", "nvfp4", "modelopt", "tensor", 6),
        ("qwen3_moe", "nvfp4", "modelopt", "expert", 6),
        ("qwen3_moe", "nvfp4", "quark", "one", 6),
        ("qwen3_moe", "mxfp4", "compressed-tensors", "one", 6),
        ("qwen3_moe", "mxfp4", "quark", "one", 6),
        ("qwen2_moe", "nvfp4", "compressed-tensors", "expert", 10),  # With shared experts.
    ],
)
def test_every_scheme_with_unequal_tensor_scales(model_type, format, scheme, ranks, layers, tmp_path):
    truth = written(tmp_path, model_type, format, scheme)
    with engines.engine(tmp_path, **RANKS[ranks]) as llm:
        assert_matches(llm, truth)
        assert_ran(llm, layers, ranks)


def test_gpt_oss_on_ranks_that_get_unequal_numbers_of_blocks(tmp_path):
    model = checkpoints.tiny("gpt_oss")
    fp4kit.save(fp4kit.quantize_model(model, "mxfp4", skip=("lm_head", "self_attn")), tmp_path)
    with engines.engine(tmp_path, **RANKS["tensor"]) as llm:
        assert_matches(llm, checkpoints.truth_of(model))
        assert_ran(llm, 2, "tensor")


def test_float16_decodes_as_it_prefills(tmp_path):
    truth = written(tmp_path, "qwen3_moe", "nvfp4")
    with engines.engine(tmp_path, dtype="float16") as llm:
        torch.testing.assert_close(engines.prefill(llm, TOKENS), truth, rtol=0, atol=TOLERANCE / 8)
        tokens, stepped = engines.decode(llm, TOKENS, 3)
        whole = checkpoints.truth_of(fp4kit.load(tmp_path, dtype=torch.float32), torch.cat([TOKENS, tokens], 1))
        torch.testing.assert_close(stepped, whole[:, -3:], rtol=0, atol=TOLERANCE / 8)


def test_fp8_activations_are_for_mxfp4_only(tmp_path, monkeypatch, said):
    monkeypatch.setenv("FP4KIT_VLLM_ACTIVATIONS", "fp8")
    weight_only = written(tmp_path / "mxfp4", "qwen3_moe", "mxfp4", num_hidden_layers=1)
    truth = checkpoints.truth_of(fp4kit.load(tmp_path / "mxfp4", dtype=torch.float32, activations="fp8"))
    with engines.engine(tmp_path / "mxfp4", dtype="float32") as llm:
        result = engines.prefill(llm, TOKENS)
    assert (result - truth).abs().mean() < (result - weight_only).abs().mean() / 10
    truth = written(tmp_path / "nvfp4", "qwen3", "nvfp4")
    with engines.engine(tmp_path / "nvfp4") as llm:
        assert_matches(llm, truth)
    assert "MXFP4 W4A8" in said()[0] and "NVFP4 W4A16" in said()[1]


def test_a_lora_adapter(tmp_path):
    plain, adapter = written(tmp_path, "qwen3", "nvfp4"), tmp_path / "adapter"
    model, tensors, rank = fp4kit.load(tmp_path, dtype=torch.float32), {}, 8
    for name, layer in packed_layers(model).items():
        a, b = torch.randn(rank, layer.in_features) / 8, torch.randn(layer.out_features, rank) / 8
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        layer.register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a.T @ b.T)
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    targets = sorted({name.rpartition(".")[2] for name in packed_layers(model)})
    (adapter / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets}))
    adapted = checkpoints.truth_of(model)
    assert (adapted - plain).abs().max() > 10 * TOLERANCE
    with engines.engine(tmp_path, enable_lora=True, max_lora_rank=rank) as llm:
        assert_matches(llm, adapted, lora=LoRARequest("adapter", 1, str(adapter)))
        assert_matches(llm, plain)
        assert engines.gates(llm) == [[]]
        assert_ran(llm, 8)
