"""Checkpoints that the real tools wrote."""

import json

import pytest
import torch
from safetensors.torch import load_file

import fp4kit
from support.golden import golden_checkpoint
from support.models import logits_of, packed_experts, packed_layers

NAMES = ["ct-nvfp4-w4a16", "ct-nvfp4-w4a4", "ct-mxfp4-w4a16", "ct-mxfp4-w4a4", "modelopt-nvfp4", "quark-mxfp4"]
K_PROJ = "model.layers.0.self_attn.k_proj"

pytestmark = pytest.mark.filterwarnings("error::UserWarning:.*test_golden_checkpoints")


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_match_and_again_after_saving(name, device, tmp_path):
    folder = golden_checkpoint(name)
    expected, model = (
        load_file(folder / "expected.safetensors"),
        fp4kit.load(folder, device=device, dtype=torch.float32),
    )
    fp4kit.save(model, tmp_path)
    for each in (model, fp4kit.load(tmp_path, device=device)):
        assert len(packed_layers(each)) == 14
        torch.testing.assert_close(logits_of(each, expected["input_ids"]), expected["logits"], rtol=0, atol=2e-3)
        weight = each.get_submodule(K_PROJ).weight.dequantize().cpu()
        torch.testing.assert_close(weight, expected[f"dequant.{K_PROJ}.weight"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", NAMES[:4])
def test_saving_gives_back_what_the_real_writer_wrote(name, tmp_path):
    folder = golden_checkpoint(name)
    fp4kit.save(fp4kit.load(folder), tmp_path)
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, folder))
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        torch.testing.assert_close(ours[key], tensor, rtol=2**-23 if "global" in key else 0, atol=0)

    ours, theirs = (
        json.loads((each / "config.json").read_text())["quantization_config"] for each in (tmp_path, folder)
    )
    for rounding in ("weights", "input_activations"):
        (theirs["config_groups"]["group_0"][rounding] or {}).pop("observer", None)
    assert ours == {key: theirs[key] for key in ours}


@pytest.mark.parametrize(
    ("name", "key", "power"), [("ct-nvfp4-w4a4", "input_global_scale", -1), ("modelopt-nvfp4", "input_scale", 1)]
)
def test_stored_input_scales_are_used_on_request_and_always_kept(name, key, power, tmp_path):
    folder = golden_checkpoint(name)
    scale, x = load_file(folder / "model.safetensors")[f"{K_PROJ}.{key}"].reshape(()) ** power, torch.randn(3, 128)
    fp4kit.save(fp4kit.load(folder), tmp_path)
    for source in (folder, tmp_path):
        layer = fp4kit.load(source, activations="nvfp4").get_submodule(K_PROJ)
        torch.testing.assert_close(layer.input_scale, scale, rtol=2**-22, atol=0)
        torch.testing.assert_close(layer(x), fp4kit.linear(x, layer.weight, activations="nvfp4", input_scale=scale))


def test_gpt_oss_matches_and_again_after_saving(device, tmp_path):
    folder = golden_checkpoint("gpt-oss-mxfp4")
    expected = load_file(folder / "expected.safetensors")
    model = fp4kit.load(folder, device=device, dtype=torch.float32)
    fp4kit.save(model, tmp_path)
    for each in (model, fp4kit.load(tmp_path, device=device)):
        assert len(packed_experts(each)) == 2 and not packed_layers(each)
        torch.testing.assert_close(logits_of(each, expected["input_ids"]), expected["logits"], rtol=0, atol=2e-3)


def test_gpt_oss_is_saved_as_it_came(device, tmp_path):
    folder = golden_checkpoint("gpt-oss-mxfp4")
    fp4kit.save(fp4kit.load(folder, device=device), tmp_path)
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, folder))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (tmp_path, folder))
    assert ours["quantization_config"] == theirs["quantization_config"]


@torch.no_grad()
def test_the_moe_block_of_gpt_oss_matches_in_bfloat16(device):
    folder = golden_checkpoint("gpt-oss-mxfp4")
    expected = load_file(folder / "expected.safetensors", device=str(device))
    x, truth = (expected[f"moe0.{end}"].flatten(0, -2) for end in ("input", "output"))
    block = fp4kit.load(folder, device=device, dtype=torch.bfloat16).model.layers[0].mlp
    whole = block(x.bfloat16()[None])[0][0]
    rounded_ids = block.router(x.bfloat16())[2]
    _, weights, ids = block.router.float()(x)
    routed = block.experts(x.bfloat16(), ids, weights)

    def errors(result):
        assert result.dtype == torch.bfloat16
        return (result.float() - truth).norm(dim=-1) / truth.norm(dim=-1)

    assert errors(routed).max() < 8e-3
    # In bfloat16 the router rounds its scores, and where two are close it may choose another expert.
    agrees = (rounded_ids.sort().values == ids.sort().values).all(-1)
    assert agrees.float().mean() > 0.8 and errors(whole)[agrees].max() < 2e-2
