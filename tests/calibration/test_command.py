"""`fp4kit quantize --calibrate`."""

import json
import os
import shlex
import signal
import threading
from pathlib import Path

import pytest
import torch
import transformers

import fp4kit
from fp4kit.cli import calibration_text as options
from fp4kit.cli.main import main
from fp4kit.integrations.transformers import layerwise
from fp4kit.integrations.transformers.calibration_files import read_rows
from fp4kit.integrations.transformers.checkpoint import open_checkpoint
from fp4kit.quantization.calibration import layer as layer_module
from fp4kit.quantization.evaluation import kl_divergence
from support.architectures import tiny
from support.models import (
    assert_same_logits,
    editing_tensors,
    files_of,
    logits_of,
    packed_experts,
    packed_layers,
    tiny_model,
    tiny_tokenizer,
)

WORDS = torch.randint(3, 64, (40, 32), generator=torch.Generator().manual_seed(0))
LINES = [" ".join(f"w{word}" for word in line) for line in WORDS.tolist()]
FEW = "--calibration-tokens 1024"
CPU = torch.device("cpu")


@pytest.fixture
def run(capsys):
    def run(arguments, device="cpu"):
        capsys.readouterr()
        return (main(["quantize", *shlex.split(arguments), "--device", str(device)]), *capsys.readouterr())

    return run


def write(model, folder="dense"):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


@pytest.fixture(autouse=True)
def dense(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("\n".join(LINES))
    return write(tiny_model(tie_word_embeddings=True))


def text_of(*files, seed=0, device=CPU):
    return options.calibration_text(open_checkpoint(Path("dense")), list(map(Path, files)), 1024, seed, device)


# Gemma 4's later layers take keys and values from a mapping that its earlier ones fill.
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


@pytest.mark.parametrize(("model_type", "format"), [("llama", "nvfp4"), ("mixtral", "mxfp4"), ("gemma4_text", "nvfp4")])
def test_it_writes_what_the_function_gives_and_reports_the_true_divergence(model_type, format, device, run):
    dense = write(tiny_model(model_type, **(SHARING if model_type == "gemma4_text" else {}))).to(device)
    status, out, err = run(f"dense out --format {format} --calibration-text text.txt {FEW} --json", device)
    assert status == 0 and "worse" not in err
    text, ours = text_of("text.txt"), fp4kit.load("out", device=device)
    plain = fp4kit.quantize_model(fp4kit.load("dense", device=device), format)
    exact = logits_of(dense, text.held_out).flatten(0, 1)
    divergences = [kl_divergence(exact, logits_of(each, text.held_out).flatten(0, 1)) for each in (ours, plain)]
    assert json.loads(out)["calibration"] == {
        "tokens": 1024,
        "held_out_tokens": 128,
        "kl_divergence": pytest.approx(divergences[0], rel=0.02),
        "plain_kl_divergence": pytest.approx(divergences[1], rel=0.02),
        "fallbacks": {},
    }
    assert divergences[0] < divergences[1]
    if device == CPU:  # On a GPU the command computes the rotary embedding elsewhere, which moves a few codes.
        assert_same_logits(ours, fp4kit.quantize_model(dense, format, calibration=[text.rows]))


@pytest.mark.parametrize("option", ["", "--json"])
def test_a_result_that_is_worse_than_plain_rounding_gets_a_warning(option, run, monkeypatch):
    def negated(dense, plain, statistics, drift_is_of_inputs):
        pairs = zip(dense, plain, strict=True)
        return [fp4kit.quantize(-weight, "nvfp4", tensor_scale=like.tensor_scale) for weight, like in pairs]

    monkeypatch.setattr(layer_module, "calibrate_matrices", negated)
    status, _, err = run(f"dense out --calibration-text text.txt {FEW} {option}")
    assert status == 0
    assert "warning: calibration made this model worse than plain rounding" in err and "--calibration-tokens" in err


def test_the_seed_decides_the_bytes(run, device):
    write(tiny_model("mixtral", num_hidden_layers=1))
    for out, seed in (("first", 0), ("again", 0), ("other", 1)):
        status, printed, progress = run(f"dense {out} --calibrate {FEW} --seed {seed}", device)
        assert status == 0 and "Writing calibration text" in progress
    assert files_of(Path("first")) == files_of(Path("again")) != files_of(Path("other"))
    assert printed.splitlines()[-1].startswith("Weight-only KL divergence on 128 held-out tokens: 0.0")


def test_its_own_text_is_varied_and_has_chats(dense, device):
    dense.generation_config.update(do_sample=True, top_k=1, eos_token_id=5, max_new_tokens=2)
    write(dense)
    text = text_of(device=device)
    rows = torch.cat([text.rows, text.held_out])
    assert rows.shape == (18, 64) and len(rows.unique(dim=0)) == 18 and len(rows.unique()) > 50
    assert [row[0] == 1 for row in text.rows.tolist()] == [False, False, False, True] * 4


@pytest.mark.gpu
def test_a_model_that_is_larger_than_the_gpu_writes_its_text(monkeypatch):
    dense, real, loaded = write(tiny_model(num_hidden_layers=6)), layerwise.device_memory, []
    size = 4 * dense.num_parameters()
    monkeypatch.setattr(layerwise, "device_memory", lambda device: size if device.type == "cuda" else real(device))
    monkeypatch.setattr(layerwise, "load", lambda *a, **k: loaded.append(fp4kit.load(*a, **k)) or loaded[0])
    monkeypatch.setattr(layerwise, "_CACHE_SHARE", 100)
    assert text_of(device=torch.device("cuda", 0)).rows.shape == (16, 64)
    assert "cpu" in loaded[0].hf_device_map.values()


def test_one_layer_is_held_at_a_time(run, device, monkeypatch):
    models, held, solve = [], set(), layer_module.calibrate_matrices
    monkeypatch.setattr(layerwise, "open_checkpoint", lambda *a: models.append(open_checkpoint(*a)) or models[0])
    monkeypatch.delattr(layerwise, "load")

    def watching(*arguments, **keywords):
        model = models[0].skeleton.model
        held.add(tuple(next(each.parameters()).device.type for each in (model.embed_tokens, *model.layers)))
        return solve(*arguments, **keywords)

    monkeypatch.setattr(layer_module, "calibrate_matrices", watching)
    assert run(f"dense out --calibration-text text.txt {FEW}", device)[0] == 0
    assert held == {("cpu", device.type, "meta"), ("cpu", "meta", device.type)}


def test_a_w4a4_checkpoint_has_usable_scales_even_for_what_never_ran(run):
    write(tiny("gemma3"))
    status, out, _ = run(f"dense out --activations nvfp4 --include '*' --calibration-text text.txt {FEW}")
    assert status == 0 and "Not calibrated, but rounded by search: 8 matrices in " in out
    [group] = json.loads(Path("out/config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["num_bits"] == 4
    layers = packed_layers(fp4kit.load("out", activations="nvfp4"))
    assert len(layers) == 22 and all(0 < each.input_scale < torch.inf for each in layers.values())


def test_experts_get_input_scales(run):
    write(tiny_model("qwen3_moe"))
    assert run(f"dense out --activations nvfp4 {FEW}")[0] == 0
    for experts in packed_experts(fp4kit.load("out", activations="nvfp4")).values():
        assert all(((each > 0) & (each < 1)).all() for each in (experts.gate_up_input_scale, experts.down_input_scale))


@pytest.mark.parametrize("arguments", ["--format mxfp4", "--format nvfp4", "--activations nvfp4"])
def test_compressed_tensors_reads_it(arguments, run):
    pytest.importorskip("compressed_tensors")
    write(tiny_model(dtype=torch.bfloat16))
    assert run(f"dense out {arguments} --calibration-text text.txt {FEW}")[0] == 0
    theirs = logits_of(transformers.AutoModelForCausalLM.from_pretrained("out"))
    is_w4a4 = "activations" in arguments
    ours = logits_of(fp4kit.load("out", activations="nvfp4" if is_w4a4 else None))
    # In bfloat16 a rounding moves some activations to the next code.
    assert (theirs - ours).norm() / ours.norm() < (0.2 if is_w4a4 else 0.02)


def test_activations_that_are_not_finite_are_reported(run):
    with editing_tensors(Path("dense")) as tensors:
        tensors["model.layers.1.post_attention_layernorm.weight"][3] = torch.inf
    status, out, _ = run(f"dense out --calibration-text text.txt {FEW}")
    assert status == 0 and "3 matrices in model.layers.1.mlp.gate_proj" in out and "tokens: unknown" in out
    assert all(each.weight.dequantize().isfinite().all() for each in packed_layers(fp4kit.load("out")).values())
    status, _, error = run(f"dense other --calibrate {FEW}")
    assert status == 1 and "logits hold NaN or Inf, so it cannot write" in error


def test_an_interrupted_run_leaves_nothing(run, monkeypatch):
    before, threads = sorted(Path().iterdir()), threading.active_count()
    monkeypatch.setattr(layer_module, "calibrate_matrices", lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM))
    assert run(f"dense out --calibration-text text.txt {FEW}")[0] == 130
    assert sorted(Path().iterdir()) == before and threading.active_count() == threads


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", "\r\n".join(LINES), "utf-16"),
        ("a.jsonl", "\n\n".join(map(json.dumps, LINES)) + "\n", "utf-8-sig"),
        ("a.data", "\r\n".join(json.dumps({"id": 1, "text": each}) for each in LINES), "utf-8"),
    ],
    ids=["windows", "strings", "records"],
)
def test_other_forms_of_a_text_give_the_same_tokens(name, content, encoding):
    Path(name).write_bytes(content.encode(encoding))
    assert torch.equal(text_of(name).rows, text_of("text.txt").rows)


@pytest.mark.parametrize("record", [lambda chat: {"messages": chat}, lambda chat: chat])
def test_chats_go_through_the_template_and_files_share_the_rows(record):
    chats = [[{"role": "user", "content": " ".join(line.split()[:7])}] for line in LINES]
    Path("chats").write_text("\n".join(json.dumps(record(chat)) for chat in chats))
    rows = read_rows([Path("chats"), Path("text.txt")], tiny_tokenizer(), (10, 8), 0).tolist()
    assert len(rows) == 10 and sum(row[0] == 1 and row[1:] in WORDS[:, :7].tolist() for row in rows) == 5


def test_a_large_file_is_read_only_as_far_as_it_is_needed():
    lines = [" ".join(f"w{word}" for word in line) for line in torch.randint(3, 64, (3000, 16)).tolist()]
    Path("bulky.jsonl").write_text("".join(json.dumps({"text": x, "id": "x" * 2000}) + "\n" for x in lines) + "broken")
    Path("book.txt").write_text("w3\n" + " ".join(lines))
    assert text_of("bulky.jsonl").rows.shape == text_of("book.txt").rows.shape == (16, 64)
    Path("windows.txt").write_text(Path("book.txt").read_text(), "utf-16", newline="\r\n")
    assert torch.equal(text_of("windows.txt").rows, text_of("book.txt").rows)


def test_no_row_is_both_used_and_held_out():
    text = text_of("text.txt", "text.txt")
    assert len(torch.cat([text.rows, text.held_out]).unique(dim=0)) == 18


def test_other_mistakes_are_reported_before_the_model_writes(run, monkeypatch):
    monkeypatch.delattr(options, "own_text")
    assert "no layer that can be quantized" in run("dense out --calibrate --skip '*'")[2]
    assert "text.txt" in run("dense text.txt/out --calibrate")[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "a.txt: it holds no text"),
        ("a.txt", "w3 w4", "a.txt: it has only 2 tokens"),
        ("a.txt", " ".join(LINES[:35]), "too short: its distinct rows have only 1088 tokens; expected at least 1216"),
        ("a.jsonl", '"w3"\n\n{"text": "w4"', "a.jsonl: line 3 is not valid JSON"),
        ("a.jsonl", '{"prompt": "w3"}', "a.jsonl: line 1 holds neither a text nor a chat"),
        ("a.json", '[\n{"text": "w3"}\n]', "expected JSON Lines"),
        ("a.txt", None, "a.txt: No such file"),
    ],
    ids=range(7),
)
def test_a_bad_text_is_named(name, content, message, run):
    if content is not None:
        Path(name).write_text(content)
    status, _, error = run(f"dense out --calibration-text {name}")
    assert status == 1 and message in error and error.count("\n") == 1 and not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--calibration-tokens 10", "--calibration-tokens"),
        ("--calibration-tokens 1000000000000", "--calibration-tokens"),
        ("--calibration-tokens 4000000", "too many: their activations take"),
        ("--activations nvfp4 --format mxfp4", "expected --format nvfp4"),
    ],
)
def test_wrong_options_are_refused(arguments, message, run, monkeypatch):
    monkeypatch.setattr(options, "device_memory", lambda device: 1 << 30)
    status, _, error = run(f"dense out {arguments}")
    assert status == 2 and message in error
