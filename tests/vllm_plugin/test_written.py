"""vLLM, without the plug-in, reads what fp4kit writes, and refuses only what `save` has warned of."""

import re

import pytest
import torch

import fp4kit
from fp4kit.cli.main import main
from fp4kit.integrations.transformers.other_readers import _STACKS_IN_VLLM
from support.architectures import add_draft_head, add_modelopt_kv_scales, name_tower, tiny
from support.models import tiny_tokenizer
from vllm_plugin import engines, stock
from vllm_plugin.checkpoints import assert_matches, truth_of, written

pytestmark = pytest.mark.filterwarnings("error:vLLM:UserWarning")


@pytest.fixture(autouse=True)
def _stock_vllm(monkeypatch):
    stock.install(monkeypatch)


def by_command(model, tmp_path, *options):
    model.save_pretrained(tmp_path / "dense")
    name_tower(tmp_path / "dense", "vision_model.")
    return quantized(tmp_path, *options)


def quantized(tmp_path, *options):
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), *options]) == 0
    return tmp_path / "out"


def by_functions(model, tmp_path, skip=()):
    fp4kit.save(fp4kit.quantize_model(model, skip=["lm_head", *skip]), tmp_path / "out")
    return tmp_path / "out"


def assert_runs(folder, **options):
    with engines.engine(folder, **options) as llm:
        assert_matches(llm, truth_of(fp4kit.load(folder, dtype=torch.float32)))
        assert engines.layers_that_ran(llm) == [0]


def test_skipping_keys_and_values(tmp_path):
    assert_runs(by_command(tiny("llama"), tmp_path, "--skip", "*.[kv]_proj"))
    with pytest.warns(UserWarning, match="vLLM will refuse this checkpoint: it fuses q_proj, k_proj, v_proj"):
        fp4kit.save(fp4kit.quantize_model(tiny("llama"), skip=["lm_head", "*.[kv]_proj"]), tmp_path / "mixed")
    with pytest.raises(ValueError, match="different quantization schemes"):
        stock.loaded(tmp_path / "mixed")


def test_a_calibrated_checkpoint_runs(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "dense")
    assert_runs(by_command(tiny("llama"), tmp_path, "--calibration-tokens", "1024"))


def test_calibrated_input_scales_reach_linear_layers_and_experts(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "dense")
    options = "--activations", "nvfp4", "--calibration-tokens", "1024"
    model = stock.loaded(by_command(tiny("qwen3_moe"), tmp_path, *options))
    assert not stock.unequal_tensor_scales(model)
    ours, theirs = (each.model.layers[0] for each in (fp4kit.load(tmp_path / "out"), model))
    pairs = (
        (ours.self_attn.k_proj.input_scale, theirs.self_attn.qkv_proj),
        (ours.mlp.experts.down_input_scale.max(), theirs.mlp.experts),
    )
    for scale, layer in pairs:
        *_, reciprocal = (value for name, value in layer.named_parameters() if name.endswith("input_global_scale"))
        torch.testing.assert_close(reciprocal.data * scale, torch.ones_like(reciprocal))


def test_a_packed_head_runs(tmp_path):
    fp4kit.save(fp4kit.quantize_model(tiny("llama"), skip=["o_proj"]), tmp_path)
    assert_runs(tmp_path)


def test_dense_experts_run(tmp_path):
    assert_runs(by_command(tiny("qwen3_moe"), tmp_path, "--skip", "experts"))


def test_mixtrals_experts_must_be_packed(tmp_path):
    with pytest.warns(UserWarning, match="vLLM may refuse .* or leave them uninitialised"):
        fp4kit.save(fp4kit.quantize_model(tiny("mixtral"), skip=["lm_head", "experts"]), tmp_path / "stacked")
    with pytest.raises(AssertionError, match="w13_weight"):
        stock.loaded(tmp_path / "stacked")
    assert stock.packed_layers(stock.loaded(by_command(tiny("mixtral"), tmp_path)))


@pytest.mark.parametrize("model_type", _STACKS_IN_VLLM)
def test_dense_experts_load_as_stacks(model_type, tmp_path):
    assert stock.packed_layers(stock.loaded(by_functions(tiny(model_type), tmp_path, ["experts"])))


def test_deepseeks_dense_experts_load_only_one_by_one(tmp_path):
    stock.loaded(by_command(tiny("deepseek_v3"), tmp_path, "--skip", "experts"))
    with pytest.warns(UserWarning, match="vLLM may refuse model.layers.1.mlp.experts"):
        fp4kit.save(fp4kit.quantize_model(tiny("deepseek_v3"), skip=["lm_head", "experts"]), tmp_path / "stacked")
    with pytest.raises(KeyError, match="experts"):
        stock.loaded(tmp_path / "stacked")


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "deepseek_v3", "llama4_text"])
def test_fused_layers_have_one_tensor_scale(model_type, tmp_path):
    model = stock.loaded(by_functions(tiny(model_type), tmp_path))
    assert stock.packed_layers(model) and not stock.unequal_tensor_scales(model)


@pytest.mark.parametrize("model_type", ["gemma3", "deepseek_v32"])
def test_the_commands_defaults_load(model_type, tmp_path):
    model = stock.loaded(by_command(tiny(model_type), tmp_path))
    assert stock.packed_layers(model) and not stock.unequal_tensor_scales(model)


@pytest.mark.parametrize(("model_type", "remedy"), [("gemma3", "vision_tower"), ("deepseek_v32", "indexer.wk")])
def test_the_warning_is_true_and_its_remedy_works(model_type, remedy, tmp_path):
    with pytest.warns(UserWarning, match=f"vLLM builds .*'{remedy}'") as caught:
        fp4kit.save(fp4kit.quantize_model(tiny(model_type)), tmp_path / "all")
    with pytest.raises((ValueError, KeyError, AssertionError), match=r"vision|wk|encoder"):
        stock.loaded(tmp_path / "all")
    [warning] = [str(each.message) for each in caught if str(each.message).startswith("vLLM")]
    assert stock.packed_layers(stock.loaded(by_functions(tiny(model_type), tmp_path, re.findall("'(.+?)'", warning))))


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "deepseek_v3"])
def test_a_draft_head_survives_quantizing_loading_and_saving(model_type, tmp_path):
    tiny(model_type).save_pretrained(tmp_path / "dense")
    add_draft_head(tmp_path / "dense")
    fp4kit.save(fp4kit.load(quantized(tmp_path)), tmp_path / "again")
    draft = stock.loaded(tmp_path / "again", draft=True)
    assert "MTP" in type(draft).__name__ and not stock.packed_layers(draft)


def test_kv_scales_reach_the_attention(tmp_path):
    written(tmp_path / "source", "llama", "nvfp4", "modelopt", unequal=False)
    scales = add_modelopt_kv_scales(tmp_path / "source")
    fp4kit.save(fp4kit.load(tmp_path / "source"), tmp_path / "again")
    model = stock.loaded(tmp_path / "again")
    for name, scale in scales.items():
        attention, _, own = name.rpartition(".")
        assert model.get_parameter(f"{attention}.attn.{own}").item() == scale.item()
