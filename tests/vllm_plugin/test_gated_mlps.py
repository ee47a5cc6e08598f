"""An MLP's gate runs in its GEMM. test_results.py has that on two ranks, and with an adapter, which keeps it apart."""

import ast
import importlib
import inspect
import textwrap

import pytest
import torch

import fp4kit
from fp4kit.integrations.vllm.gated_mlps import KNOWN_MLPS
from support.models import TOKENS, tiny_model
from vllm_plugin import checkpoints, engines
from vllm_plugin.checkpoints import TOLERANCE, assert_matches, written


@pytest.mark.parametrize(("module", "name"), KNOWN_MLPS.items())
def test_a_known_mlp_gives_gate_and_up_to_its_activation_alone(module, name):
    mlp = getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), name)
    first, second, *rest = map(ast.unparse, ast.parse(textwrap.dedent(inspect.getsource(mlp.forward))).body[0].body)
    gate_up, (result, activated) = first.partition(",")[0], second.split(" = ")
    assert first == f"{gate_up}, _ = self.gate_up_proj(x)"
    assert activated in (f"self.act_fn({gate_up})", f"maybe_fused_act_quant(self.act_fn, {gate_up}, self.down_proj)")
    assert "act_fn" not in str(rest) and (gate_up == result or gate_up not in str(rest))


def test_a_compiled_llama_gates_in_its_gemms_before_and_after_a_reload(tmp_path):
    first, second = (written(tmp_path / name, "llama", "nvfp4", num_hidden_layers=1) for name in ("first", "second"))
    with engines.engine(tmp_path / "first", enforce_eager=False) as llm:
        assert_matches(llm, first)
        torch.testing.assert_close(engines.decode(llm, TOKENS[:1, :1], 1)[1], first[:1, :1], rtol=0, atol=TOLERANCE)
        assert engines.gates(llm) == [[fp4kit.SwiGLU()]]
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "second")})
        assert_matches(llm, second)
    torch.compiler.reset()


def test_gemma_gets_its_gelu(tmp_path):
    model = fp4kit.quantize_model(tiny_model("gemma3_text", hidden_size=128, intermediate_size=128, head_dim=32))
    fp4kit.save(model, tmp_path)
    with engines.engine(tmp_path, dtype="float32") as llm:
        torch.testing.assert_close(engines.prefill(llm, TOKENS), checkpoints.truth_of(model), rtol=0, atol=2e-4)
        assert engines.gates(llm) == [[fp4kit.GeGLU("tanh")] * 2]


@pytest.mark.parametrize(("activations", "intermediate_size"), [("fp8", 128), ("", 96)])
def test_fp8_activations_and_ragged_halves_keep_the_gate_apart(activations, intermediate_size, tmp_path, monkeypatch):
    monkeypatch.setenv("FP4KIT_VLLM_ACTIVATIONS", activations)
    written(tmp_path, "qwen3", "mxfp4", intermediate_size=intermediate_size, num_hidden_layers=1)
    with engines.engine(tmp_path) as llm:
        assert engines.gates(llm) == [[]]
