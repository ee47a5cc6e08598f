import json
import logging
import math
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models

import fp4kit
from fp4kit.checkpoint.tensor_files import StoredTensor
from fp4kit.cli.main import main
from support.models import (
    EXPERTS,
    Q_PROJ,
    editing_json,
    editing_tensors,
    files_of,
    packed_layers,
    tiny_model,
    tiny_tokenizer,
)

WORDS = torch.randint(1, 64, (41,), generator=torch.Generator().manual_seed(0))
TEXT = "\n".join(" ".join(f"w{word}" for word in line) for line in WORDS.split(7))


@pytest.fixture
def run(capsys):
    def run(command):
        capsys.readouterr()
        return (main(shlex.split(command)), *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def dense(monkeypatch, tmp_path):
    """The working directory has a dense checkpoint, the packed one and a text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained("dense")
    tiny_tokenizer().save_pretrained("dense")
    fp4kit.save(fp4kit.quantize_model(fp4kit.load("dense")), "packed")
    Path("text.txt").write_text(TEXT)
    return model


def answer(tokens, count):
    output = fp4kit.load("packed").generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return [f"w{token}" for token in output[0, len(tokens) :]]


def test_quantize_writes_what_the_functions_would(run, dense):
    status, out, err = run("quantize dense 'out/é 1' --json")
    assert status == 0 and "Quantizing: 100%" in err
    ours, theirs = files_of(Path("out/é 1")), files_of(Path("packed"))
    assert ours.keys() == theirs.keys()
    model = fp4kit.load("out/é 1")
    torch.testing.assert_close(model.state_dict(), fp4kit.load("packed").state_dict(), rtol=0, atol=0)
    assert (
        json.loads(ours["config.json"])["quantization_config"]
        == json.loads(theirs["config.json"])["quantization_config"]
    )

    report, exact = json.loads(out), dense.get_submodule(Q_PROJ).weight.detach()
    error = model.get_submodule(Q_PROJ).weight.dequantize() - exact
    sqnr = pytest.approx(20 * math.log10(exact.norm() / error.norm()), abs=1e-3)
    assert report["layers"][0] == {
        "name": Q_PROJ,
        "shape": [64, 64],
        "dense_bytes": 16384,
        "packed_bytes": 2308,
        "sqnr_db": sqnr,
    }
    assert report["dense_layers"] == ["lm_head"] and report["packed_bytes"] < report["dense_bytes"] / 3


def test_quantize_takes_a_format_a_recipe_and_layers_to_skip(run, dense):
    status, out, err = run("quantize dense packed --force --format mxfp4 --recipe ceil --skip mlp --skip nothing")
    assert status == 0 and "warning: skip has 'nothing'" in err
    assert "8 layers in mxfp4 (recipe ceil)" in out and "Left dense: model.layers.*.mlp.gate_proj" in out
    expected = fp4kit.quantize(dense.get_submodule(Q_PROJ).weight, "mxfp4", recipe="ceil")
    assert torch.equal(packed_layers(fp4kit.load("packed"))[Q_PROJ].weight.dequantize(), expected.dequantize())


def test_a_terminated_quantize_leaves_nothing(run, monkeypatch, tmp_path):
    before, handler = files_of(tmp_path), signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(StoredTensor, "write", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert run("quantize dense out")[0] == run("quantize dense packed --force")[0] == 130
    assert files_of(tmp_path) == before and signal.getsignal(signal.SIGTERM) == handler


def test_quantize_refuses_weights_that_are_not_finite(run):
    with editing_tensors(Path("dense")) as tensors:
        tensors[f"{Q_PROJ}.weight"][3, 3] = torch.nan
    status, _, err = run("quantize dense out")
    assert status == 1 and f"{Q_PROJ}.weight holds NaN or Inf" in err and not Path("out").exists()


def test_inspect_lists_the_layers(run, dense):
    facts = json.loads(run("inspect packed --json")[1])
    assert (facts["family"], facts["parameters"]) == ("compressed-tensors", dense.num_parameters())
    assert facts["packed_parameters"] == sum(each.numel() for name, each in dense.named_parameters() if "proj" in name)
    assert [layer["format"] for layer in facts["layers"]] == ["float32"] + ["nvfp4"] * 14
    assert f"{Q_PROJ} 1 64 x 64 nvfp4 - 2.3 kB" in " ".join(run("inspect packed --all")[1].split())
    assert "LlamaForCausalLM, not quantized" in run("inspect dense")[1]


def test_generate_applies_the_chat_template_unless_told_not_to(run):
    status, out, err = run("generate packed 'w5 w9' --max-tokens 6")
    assert (status, out.split()) == (0, answer([1, 5, 9, 2], 6)) and "6 tokens in" in err
    assert run("generate packed 'w5 w9' --max-tokens 6 --raw")[1].split() == answer([5, 9], 6)
    assert len(run("generate packed w5 --raw")[1].split()) == 63  # The context is full.


def test_generate_prints_tokens_as_they_come(run, monkeypatch):
    forward, printed = transformers.LlamaModel.forward, []

    def watched(*arguments, **options):
        printed.append(len(sys.stdout.getvalue().split()))
        return forward(*arguments, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", watched)
    run("generate packed w5 --max-tokens 6")
    assert printed[0] == 0 and printed[-1] >= 4


def test_sampling_follows_the_seed(run):
    first, again, other = (
        run(f"generate packed w5 --max-tokens 9 --temperature 2 --seed {seed}")[1] for seed in (1, 1, 2)
    )
    assert first == again != other


@torch.no_grad()
def test_eval_measures_perplexity_and_divergence(run, dense):
    ours, theirs = (
        torch.cat([model(window[None]).logits[0] for window in WORDS[:-1].split(16)]).log_softmax(-1)
        for model in (fp4kit.load("packed"), dense)
    )
    loss, divergence = torch.nn.functional.nll_loss, torch.nn.functional.kl_div
    assert json.loads(run("eval packed text.txt --baseline dense --context 16 --json")[1]) == {
        "context": 16,
        "tokens": 40,
        "perplexity": pytest.approx(loss(ours, WORDS[1:]).exp().item(), rel=1e-5),
        "baseline_perplexity": pytest.approx(loss(theirs, WORDS[1:]).exp().item(), rel=1e-5),
        "kl_divergence": pytest.approx(
            divergence(ours, theirs, reduction="batchmean", log_target=True).item(), rel=1e-4
        ),
        "top_token_agreement": pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()),
    }
    assert "10, in windows of 64" in run("eval packed text.txt --max-tokens 10")[1]


def test_windows_files_change_no_result(run):
    expected = run("eval packed text.txt --json")[1], run("generate packed w5 --max-tokens 4")[1]
    for path in (Path("text.txt"), *Path("dense").glob("*.j*")):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert run("quantize dense packed --force")[0] == 0
    assert (run("eval packed text.txt --json")[1], run("generate packed w5 --max-tokens 4")[1]) == expected
    assert run("generate dense w5 --max-tokens 1")[0] == 0


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("quantize dense packed", 1, "--force"),
        ("quantize dense dense --force", 1, "it is the source"),
        ("quantize dense text.txt", 1, "it is a file"),
        ("quantize dense text.txt/out", 1, "text.txt/out: "),
        ("quantize packed out", 1, "quantized already"),
        ("quantize dense out --skip model", 1, "no layer that can be quantized"),
        ("quantize dense out --recipe even", 2, "'nearest' or 'search'"),
        ("quantize dense out --device gpu", 2, "'gpu' is not a device"),
        ("inspect ./absent", 1, "no such folder"),
        ("generate packed ''", 2, "it is empty"),
        (f"generate packed '{'w5 ' * 70}'", 1, "context holds 64"),
        ("generate packed w5 --temperature nan", 2, "--temperature"),
        ("eval packed absent.txt", 1, "absent.txt: No such file"),
        ("eval packed packed/model.safetensors", 1, "UTF-8"),
        ("eval packed text.txt --context 65", 2, "at most 64"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, command, status, message):
    before = files_of(tmp_path)
    result, out, err = run(command)
    assert (result, out) == (status, "") and message in err and len(err.splitlines()) == 1
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("command", ["generate dense w5", "quantize dense out"])
@pytest.mark.parametrize(
    ("text", "problem"), [("{,}", "it is not valid JSON"), ('{"model_max_length": "64"}', "model_max")]
)
def test_a_wrong_tokenizer_config_is_named(run, command, text, problem):
    Path("dense/tokenizer_config.json").write_text(text)
    status, _, err = run(command)
    assert status == 1 and f"dense/tokenizer_config.json: {problem}" in err


def test_a_tokenizer_that_git_lfs_did_not_fetch_is_named(run):
    Path("packed/tokenizer.json").write_text("version 1\noid sha256:0\nsize 2104556\n")
    status, _, err = run("generate packed w5")
    assert status == 1 and "packed/tokenizer.json: it is not valid JSON" in err


@pytest.mark.parametrize("command", ["generate packed w5 --raw", "eval packed text.txt"])
@pytest.mark.parametrize("kept", [(), ("vocab.json",), ("merges.txt",), ("vocab.json", "merges.txt")])
def test_a_tokenizer_needs_all_of_its_vocabulary(run, command, kept):
    pieces = {piece: i for i, piece in enumerate([*"w0123456789ĠĊ", "w5"])}
    texts = {"vocab.json": json.dumps(pieces), "merges.txt": "#version: 0.2\nw 5\n"}
    Path("packed/tokenizer.json").unlink()
    Path("packed/tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    for name in kept:
        Path("packed", name).write_text(texts[name])
    status, _, err = run(command)
    assert status == (len(kept) < 2), err
    assert status == 0 or err.startswith("fp4kit: error: packed: its tokenizer")


def test_without_a_generation_config_the_configs_settings_hold(run):
    Path("dense/generation_config.json").unlink()
    with editing_json(Path("dense/config.json")) as config:
        config |= {"repetition_penalty": 3.0, "eos_token_id": 7}
    assert run("quantize dense out")[0] == 0
    expected = transformers.AutoModelForCausalLM.from_pretrained("dense").generation_config
    assert expected.repetition_penalty == 3.0
    assert fp4kit.load("out").generation_config.to_diff_dict().items() >= expected.to_diff_dict().items()


def test_a_missing_tokenizer_or_extra_gets_one_line(run, monkeypatch):
    for path in (*Path("packed").glob("tokenizer*"), *Path("packed").glob("chat*")):
        path.unlink()
    assert (
        run("generate packed w5")[2]
        == "fp4kit: error: packed: it has no tokenizer; expected tokenizer.json or the like\n"
    )
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[models]"' in run("inspect packed")[2]


@pytest.mark.parametrize(
    ("model_type", "format", "skip"), [("mixtral", "nvfp4", "layers.1"), ("gpt_oss", "mxfp4", "lm_head")]
)
def test_experts_are_quantized_as_in_python_and_inspected(run, model_type, format, skip):
    model = tiny_model(model_type)
    model.save_pretrained("experts")
    tiny_tokenizer().save_pretrained("experts")
    down = model.get_submodule(EXPERTS).down_proj.detach()
    down = down.mT if model_type == "gpt_oss" else down
    fp4kit.save(fp4kit.quantize_model(model, skip=["lm_head", skip]), "python")
    status, out, _ = run(f"quantize experts out --skip {skip} --json")
    report = json.loads(out)
    assert status == 0 and report["format"] == format
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("out", "python"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    ours, theirs = (json.loads(Path(folder, "config.json").read_text()) for folder in ("out", "python"))
    assert ours["quantization_config"] == theirs["quantization_config"]
    row = next(layer for layer in report["layers"] if layer["name"].endswith("experts.down_proj"))
    noise = model.get_submodule(EXPERTS).down.dequantize() - down
    assert row["sqnr_db"] == pytest.approx(20 * math.log10(down.norm() / noise.norm()), abs=1e-3)

    facts = json.loads(run("inspect out --json")[1])
    rows = {each["name"]: (each["shape"], each["format"]) for each in facts["layers"] if EXPERTS in each["name"]}
    assert rows == {f"{EXPERTS}.gate_up_proj": ([3, 192, 64], format), f"{EXPERTS}.down_proj": ([3, 64, 96], format)}
    assert facts["packed_parameters"] == sum(math.prod(layer["shape"]) for layer in report["layers"])
    status, out, _ = run("generate out w5 --raw --max-tokens 3")
    expected = model.generate(torch.tensor([[5]]), max_new_tokens=3)[0, 1:]
    assert status == 0 and out.split() == [f"w{token}" for token in expected]


def test_an_expert_with_nan_is_named(run):
    tiny_model("mixtral").save_pretrained("experts")
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    with editing_tensors(Path("experts")) as tensors:
        tensors[name][5, 7] = torch.nan
    status, _, err = run("quantize experts out --format mxfp4")
    assert status == 1 and f"{name} holds NaN" in err and not Path("out").exists()


def test_a_layer_that_the_model_lacks_is_copied_and_declared_dense(run):
    with editing_tensors(Path("dense")) as tensors:
        tensors["mtp.fc.weight"] = weight = torch.randn(64, 128)
    assert run("quantize dense out --format mxfp4")[0] == 0
    assert torch.equal(load_file("out/model.safetensors")["mtp.fc.weight"], weight)
    assert "mtp.fc" in json.loads(Path("out/config.json").read_text())["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    "settings",
    [
        {"return_dict_in_generate": True, "output_scores": True, "output_attentions": True},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 2, "num_return_sequences": 2, "force_words_ids": [[3]]},
        {"penalty_alpha": 0.6, "top_k": 4, "dola_layers": "high"},
        {"cache_implementation": "offloaded"},
        {"cache_implementation": "quantized", "cache_config": {"nbits": 4}},
        {"is_assistant": True, "use_mtp": True, "token_healing": True},
    ],
)
def test_generate_searches_in_its_own_way_whatever_the_checkpoint_says(run, settings):
    expected = answer([5], 4)
    with editing_json(Path("packed/generation_config.json")) as config:
        config |= settings
    status, out, _ = run("generate packed w5 --raw --max-tokens 4")
    assert (status, out.split()) == (0, expected)


def test_generate_stops_at_the_checkpoints_strings(run):
    letters = Tokenizer(models.BPE({chr(ord("0") + i): i for i in range(64)}, []))
    letters.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("packed")
    whole = run("generate packed abc --raw --max-tokens 9")[1].strip()
    with editing_json(Path("packed/generation_config.json")) as config:
        config["stop_strings"] = [whole[3]]
    status, out, _ = run("generate packed abc --raw --max-tokens 9")
    assert len(whole) == 9 and (status, out.strip()) == (0, whole[: whole.index(whole[3]) + 1])


def test_a_config_that_asks_for_tuples_changes_no_result(run):
    commands = "eval packed text.txt", "generate packed w5 --max-tokens 3"
    expected = [run(command)[:2] for command in commands]
    with editing_json(Path("packed/config.json")) as config:
        config["return_dict"] = False
    assert [run(command)[:2] for command in commands] == expected


@pytest.mark.parametrize(
    ("command", "file", "settings"),
    [
        ("generate packed w5", "config.json", {"sliding_window": "x"}),
        ("eval packed text.txt", "config.json", {"is_causal": [1]}),
        ("generate packed w5", "generation_config.json", {"eos_token_id": "x"}),
        ("generate packed w5", "generation_config.json", {"top_k": [1]}),
        ("generate packed w5", "generation_config.json", {"watermarking_config": "x"}),
        ("generate packed w5", "tokenizer_config.json", {"model_input_names": 5}),
        ("eval packed text.txt", "tokenizer_config.json", {"model_input_names": 5}),
    ],
)
def test_a_setting_of_the_wrong_type_gets_one_line(run, command, file, settings):
    with editing_json(Path("packed", file)) as config:
        config |= settings
    status, _, err = run(command)
    assert status == 1 and err.splitlines()[-1].startswith("fp4kit: error: packed") and file in err


@pytest.mark.parametrize("template", ["{{ messages[0].content + 1 }}", ""])
def test_a_chat_template_that_fails_gets_one_line(run, template):
    Path("packed/chat_template.jinja").write_text(template)
    status, _, err = run("generate packed w5")
    assert status == 1 and "--raw goes without it" in err


@pytest.mark.parametrize("place", ["warning", "error", "library's error", "library's log", "listing"])
def test_what_a_file_says_reaches_the_terminal_short_and_harmless(run, place, caplog, monkeypatch):
    text = "\x1b]0;title\x07\x9b2J\u202e"
    long = text * 50_000
    with editing_tensors(Path("packed")) as tensors, editing_json(Path("packed/config.json")) as config:
        tensors |= {"warning": {long: torch.ones(1)}, "error": {f"{Q_PROJ}.{long}": torch.ones(1)}}.get(place, {})
        config |= {"library's error": {"hidden_size": long}}.get(place, {})
        config["rope_parameters"] |= {long: 1} if place == "library's log" else {}
    if place == "listing":
        Path("packed/model.safetensors").rename(f"packed/{text}.safetensors")
        index = {"weight_map": dict.fromkeys(tensors, f"{text}.safetensors")}
        Path("packed/model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    shown = "".join(run("inspect packed")[1:]) + "".join(caplog.messages)
    assert "title" in shown and len(shown) < 8000 and shown.replace("\n", "").isprintable()
