"""The static-cache loop against transformers' own. On a GPU its step is captured."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import fp4kit
from fp4kit.integrations.transformers.decoding import cache, step
from fp4kit.integrations.transformers.decoding.architectures import ARCHITECTURES, refusal
from fp4kit.integrations.transformers.decoding.decoder import Decoder
from support.golden import golden_checkpoint
from support.models import VOCABULARY, packed_model, tiny_model

GOLDEN = ["ct-nvfp4-w4a16", "ct-nvfp4-w4a4", "ct-mxfp4-w4a16", "ct-mxfp4-w4a4", "modelopt-nvfp4", "quark-mxfp4"]
PROMPT = [5, 9, 11]
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
SPECIAL = {
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.1},
    "gemma3_text": WINDOWS,
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "use_qk_norm": True},
    "gpt_oss": WINDOWS,
    "granite": {"residual_multiplier": 0.5, "attention_multiplier": 0.3},
    "mistral": {"sliding_window": 4},
    "mixtral": {"sliding_window": 4},
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen2_moe": WINDOWS
    | EXPERTS
    | {"use_sliding_window": True, "num_experts": 4, "shared_expert_intermediate_size": 64},
    "qwen3": WINDOWS | {"use_sliding_window": True},
    "qwen3_moe": {"sliding_window": 4, "use_sliding_window": True},
    "smollm3": WINDOWS | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
}


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(cache, "GROWTH", 8)


def assert_same_reply(decoder, model, tokens, count, **settings):
    """A tiny model's tokens could survive a slightly wrong cache, so the scores are compared too."""
    scores, streamed = [], []
    settings = {"max_new_tokens": count, "do_sample": False} | settings
    settings["logits_processor"] = [lambda _, each: scores.append(each.clone()) or each]
    inputs = torch.tensor([tokens], device=model.device)
    torch.manual_seed(1)
    expected = model.generate(inputs, attention_mask=torch.ones_like(inputs), **settings)[0, len(tokens) :].tolist()
    torch.manual_seed(1)
    reply = decoder.generate(tokens, lambda token: streamed.append(token.item()), **settings)
    assert reply == streamed == expected
    torch.testing.assert_close(*torch.stack(scores).chunk(2), rtol=0, atol=1e-4)
    return reply


@pytest.mark.parametrize("name", [*GOLDEN, "gpt-oss-mxfp4"])
def test_turns_on_a_golden_checkpoint_equal_eager_ones_past_the_first_cache(name, device):
    model = fp4kit.load(golden_checkpoint(name), dtype=torch.float32, device=device)
    model.generation_config.eos_token_id = None
    decoder, text, prefills = Decoder(model), [], []
    model.register_forward_pre_hook(lambda *call: prefills.append(call[2]["input_ids"].shape[1]), with_kwargs=True)
    for line in (PROMPT, [7, 8], [20, 21, 22, 23]):
        text += line
        text += assert_same_reply(decoder, model, text, 9)
        assert decoder.is_captured == (device.type == "cuda")
    # Eager runs each conversation whole, and the decoder only the last token of its reply and the new line.
    assert [count for count in prefills if count > 1] == [3, 3, 14, 3, 27, 5]
    assert_same_reply(decoder, model, [*text[:6], 1, 2], 4)


@pytest.mark.filterwarnings("ignore:some layers stay dense")
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_architecture_equals_its_eager_self(model_type, device):
    model = tiny_model(model_type, **SPECIAL.get(model_type, {}))
    for name, parameter in model.named_parameters():
        if "norm" in name or "sinks" in name:
            parameter.data.add_(torch.randn_like(parameter) / 4)
    decoder = Decoder(fp4kit.quantize_model(model).to(device))
    assert refusal(model) is None
    reply = assert_same_reply(decoder, model, PROMPT, 8)
    assert_same_reply(decoder, model, [*PROMPT, *reply[:5], 1, 2], 2)
    assert decoder.is_captured == (device.type == "cuda")


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "forced_eos_token_id": 3},
        {"eos_token_id": list(range(1, 40)), "min_new_tokens": 5},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_generation_config_is_followed(settings, device):
    model = packed_model().to(device)
    model.generation_config.update(**settings)
    decoder, options = Decoder(model), {"do_sample": "do_sample" in settings}
    reply = assert_same_reply(decoder, model, PROMPT, 12, **options)
    assert ("eos_token_id" in settings) == (len(reply) < 12)
    assert_same_reply(decoder, model, [*PROMPT, *reply, 4], 6, **options)


def test_a_stop_string_ends_the_reply(device):
    letters = Tokenizer(models.BPE({chr(ord("?") + i): i for i in range(VOCABULARY)}, []))
    letters.decoder = decoders.Fuse()
    model, tokenizer = packed_model().to(device), transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    decoder = Decoder(model)
    model.generation_config.stop_strings = [letters.decode(assert_same_reply(decoder, model, PROMPT, 8)[3:5])]
    assert len(assert_same_reply(decoder, model, PROMPT, 8, tokenizer=tokenizer)) <= 5


def test_a_step_fuses_each_rotation_and_addition_and_leaves_the_model_as_it_was(monkeypatch):
    model, calls = packed_model(), []
    attention, add_norm = step.attention, step.add_norm
    monkeypatch.setattr(step, "attention", lambda *call: calls.append(call[5] is not None) or attention(*call))
    monkeypatch.setattr(step, "add_norm", lambda *call: calls.append(call[1] is not None) or add_norm(*call))
    decoder, tokens = Decoder(model), torch.tensor([PROMPT])
    before = model(tokens).logits
    decoder.prefill(PROMPT)
    decoder.step(tokens[:, :1])
    assert calls == [False] + [True] * 6
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        decoder.step(tokens[:, :1])
    assert torch.equal(model(tokens).logits, before)


@pytest.mark.gpu
def test_a_step_that_waits_for_the_device_runs_eagerly_and_says_so():
    model = packed_model().cuda()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 0 * logits.sum().item())
    decoder = Decoder(model)
    with pytest.warns(UserWarning, match="could not be captured"):
        assert_same_reply(decoder, model, PROMPT, 8, do_sample=True)
    assert not decoder.is_captured


@pytest.mark.parametrize(
    ("model_type", "changes", "settings", "reason"),
    [
        ("phi3", {}, {}, "phi3"),
        ("mixtral", {}, {}, "experts"),
        ("llama", {"is_causal": False}, {}, "not causal"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, {}, "rotary"),
        ("llama", {"sliding_window": 4}, {}, "sliding window"),
        ("mixtral", WINDOWS, {}, "sliding window"),
        ("llama", {}, {"use_cache": False}, "cache off"),
        ("llama", {}, {"prefill_chunk_size": 4}, "prefill_chunk_size"),
    ],
)
def test_other_models_are_refused_with_the_reason(model_type, changes, settings, reason):
    model = tiny_model(model_type, **changes)
    model.generation_config.update(**settings)
    assert reason in refusal(model)
