"""`fp4kit generate` without a prompt. A reply must be that of a fresh `generate` on the whole conversation."""

import io
import json
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import fp4kit
from fp4kit.cli import model_options, replies
from fp4kit.cli.chat import FINAL_CHANNEL
from fp4kit.cli.main import main
from fp4kit.cli.replies import Replier
from support.golden import golden_checkpoint
from support.models import VOCABULARY, editing_json, packed_model

TEMPLATE = "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} w3 {% endfor %}w2"
# As with models that reason, an earlier reply comes back with another start.
REWRITING = TEMPLATE.replace("m.content", "m.content if m.role == 'user' else 'w0 ' ~ m.content.split()[2:]|join(' ')")
LINES = ["w5 w9 w11", "w7", "w20 w21 w22 w23"]
COUNT = 5
REASONING = "<|channel|>analysis<|message|>hm"
SLIDING = {"sliding_window": 4}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def readline(self):
        line = super().readline()
        if "\x03" in line:
            raise KeyboardInterrupt
        return line


def save_tokenizer(folder, template=TEMPLATE, size=VOCABULARY):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


@pytest.fixture
def save(tmp_path):
    def save(model_type="llama", template=TEMPLATE, settings=None, **changes):
        torch.manual_seed(0)
        fp4kit.save(packed_model(model_type, **changes), tmp_path)
        save_tokenizer(tmp_path, template)
        with editing_json(tmp_path / "generation_config.json") as config:
            config |= settings or {}

    return save


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Runs the command on the checkpoint in `tmp_path`, and records each step's number of tokens and its logits."""
    load_model = model_options.load_model

    def chat(lines, *flags, stdin=io.StringIO, ctrl_c_at=()):
        steps, logits = [], []

        def watch(_, arguments, options, output):
            steps.append(options["input_ids"].shape[1])
            logits.append(output.logits[0, -1])
            for _ in range(ctrl_c_at.count(len(steps))):
                signal.raise_signal(signal.SIGINT)

        def load_watched(*arguments):
            model = load_model(*arguments)
            model.register_forward_hook(watch, with_kwargs=True)
            return model

        monkeypatch.setattr(model_options, "load_model", load_watched)
        monkeypatch.setattr(sys, "stdin", stdin("".join(f"{line}\n" for line in lines)))
        capsys.readouterr()
        status = main(["generate", str(tmp_path), "--device=cpu", "--dtype=float32", f"--max-tokens={COUNT}", *flags])
        out, err = capsys.readouterr()
        said = [line.split() for line in out.splitlines()]
        return SimpleNamespace(status=status, replies=said, err=err, steps=steps, logits=logits)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    yield chat
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def fresh(folder, lines, counts=None, remembered=None):
    """Each turn by a `generate` of its own, on the whole conversation or on its last `remembered` turns."""
    model = fp4kit.load(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    messages, result = [], SimpleNamespace(replies=[], lengths=[], logits=[])
    for line, count in zip(lines, counts or [COUNT] * len(lines), strict=True):
        messages = [*messages[-2 * (remembered or len(lines)) :], {"role": "user", "content": line}]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=count,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
        )
        reply = output.sequences[0, tokens.shape[1] :].tolist()
        said = [f"w{token}" for token in reply if token != model.generation_config.eos_token_id]
        messages.append({"role": "assistant", "content": " ".join(said)})
        result.replies.append([f"w{token}" for token in reply])
        result.lengths.append(tokens.shape[1])
        result.logits += [step[0] for step in output.logits]
    return result


def assert_same(result, expected):
    """A tiny model's tokens could survive a slightly wrong cache, so the logits are compared too."""
    assert (result.status, result.replies) == (0, expected.replies), result.err
    torch.testing.assert_close(torch.stack(result.logits), torch.stack(expected.logits), rtol=0, atol=1e-4)


def prefills(result):
    return [count for count in result.steps if count > 1]


@pytest.mark.parametrize(
    "name",
    [
        "ct-nvfp4-w4a16",
        "ct-nvfp4-w4a4",
        "ct-mxfp4-w4a16",
        "ct-mxfp4-w4a4",
        "modelopt-nvfp4",
        "quark-mxfp4",
        "gpt-oss-mxfp4",
    ],
)
def test_a_chat_on_a_golden_checkpoint_equals_fresh_replies(chat, tmp_path, name):
    for path in golden_checkpoint(name).iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    save_tokenizer(tmp_path, size=json.loads((tmp_path / "config.json").read_text())["vocab_size"])
    result, expected = chat(LINES), fresh(tmp_path, LINES)
    assert_same(result, expected)
    assert prefills(result)[-1] < expected.lengths[-1] / 2


@pytest.mark.filterwarnings("ignore:some layers stay dense", "ignore:plain transformers leaves", "ignore:vLLM builds")
@pytest.mark.parametrize(
    ("model_type", "changes", "expected_prefills"),
    [
        ("llama", {}, [6, 6, 9]),
        ("llama", {"template": REWRITING}, [6, 9, 12]),
        ("llama", {"settings": {"repetition_penalty": 2.0}}, [6, 6, 9]),
        ("llama", {"sliding_window": 64}, [6, 6, 9]),
        ("mistral", SLIDING, [6, 6, 9]),
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 96}, [6, 6, 9]),
        # The rest must run the whole conversation in each turn.
        ("mistral", SLIDING | {"template": REWRITING}, [6, 15, 27]),
        ("nemotron_h", {}, [6, 16, 29]),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}, [6, 16, 29]),
        ("llama", {"rope_parameters": LONG_ROPE}, [6, 16, 29]),
        ("llama", SLIDING, [6, 16, 29]),
        ("llama", {"is_causal": False}, [6, 16, 29]),
        ("roformer", {"embedding_size": 64}, [6, 16, 29]),
        ("llama", {"settings": {"cache_implementation": "static"}}, [6, 16, 29]),
        ("llama", {"settings": {"prefill_chunk_size": 32}}, [6, 16, 29]),
    ],
)
def test_the_cache_is_reused_only_where_it_changes_nothing(
    save, chat, tmp_path, model_type, changes, expected_prefills
):
    save(model_type, **changes)
    result = chat(LINES)
    assert_same(result, fresh(tmp_path, LINES))
    assert prefills(result) == expected_prefills


@pytest.fixture
def static_loop(monkeypatch):
    """The loop of a GPU, whose step is then run and not replayed."""
    monkeypatch.setattr(replies, "CAPTURING_DEVICES", ("cpu",))


@pytest.mark.usefixtures("static_loop")
@pytest.mark.parametrize(
    ("model_type", "changes", "expected_prefills", "is_eager"),
    [
        ("llama", {"settings": {"repetition_penalty": 2.0, "output_scores": True}}, [6, 6, 9], False),
        ("mistral", SLIDING | {"template": REWRITING}, [6, 9, 12], False),
        ("llama", {"rope_parameters": LONG_ROPE}, [6, 16, 29], True),
    ],
)
def test_the_static_loop_gives_the_same_chat_or_says_that_it_cannot(
    save, chat, tmp_path, model_type, changes, expected_prefills, is_eager
):
    save(model_type, **changes)
    result = chat(LINES)
    assert_same(result, fresh(tmp_path, LINES))
    assert prefills(result) == expected_prefills and result.err.count("Decoding is eager") == is_eager


@pytest.mark.usefixtures("static_loop")
def test_ctrl_c_stops_the_static_loop_although_it_runs_ahead(save, chat, tmp_path):
    save()
    result = chat(LINES, stdin=Terminal, ctrl_c_at=[4])
    assert result.replies == fresh(tmp_path, LINES, counts=[3, COUNT, COUNT]).replies


def test_a_checkpoint_may_turn_the_cache_off(save, chat, tmp_path):
    save(settings={"use_cache": False})
    assert_same(chat(LINES), fresh(tmp_path, LINES))


def test_the_token_that_ends_a_reply_stays_out_of_the_history(save, chat, tmp_path):
    save()
    end = fresh(tmp_path, LINES[:1]).replies[0][-1]
    with editing_json(tmp_path / "generation_config.json") as config:
        config["eos_token_id"] = int(end[1:])
    assert_same(chat(LINES), fresh(tmp_path, LINES))
    assert "reached" not in chat(LINES[:1]).err


@pytest.mark.parametrize("capturing", [(), ("cpu",)], ids=["eager", "static"])
@pytest.mark.parametrize("ends", [None, 0, [0, 1]])
def test_the_tokenizers_end_ends_a_turn_but_not_a_raw_text(save, chat, tmp_path, monkeypatch, capturing, ends):
    monkeypatch.setattr(replies, "CAPTURING_DEVICES", capturing)
    save(settings={"eos_token_id": ends})
    whole = chat([], LINES[0]).replies[0]
    with editing_json(tmp_path / "tokenizer_config.json") as config:
        config["eos_token"] = whole[2]
    result = chat([], LINES[0])
    assert f"{whole.index(whole[2]) + 1} tokens in" in result.err and "reached" not in result.err
    assert f"{COUNT} tokens in" in chat([], f"w1 {LINES[0]} w3 w2", "--raw").err


def test_a_single_reply_that_is_cut_short_says_so(save, chat):
    save()
    assert "reached --max-tokens" in chat([], "w5").err
    assert "reached the end of the context" in chat([], "w6 " * 59).err


@pytest.mark.parametrize(("said", "kept"), [(f"{REASONING}{FINAL_CHANNEL}yes", "yes"), (REASONING, ""), ("yes", "yes")])
def test_only_the_final_channel_goes_into_the_history(save, chat, tmp_path, monkeypatch, said, kept):
    save()
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}, []))
    letters.decoder = decoders.Fuse()
    letters.add_special_tokens(["<|channel|>", "<|message|>"])
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=template).save_pretrained(tmp_path)
    reply, prompts = letters.encode(said).ids, []
    monkeypatch.setattr(Replier, "_decode", lambda _, tokens, *rest: prompts.append(letters.decode(tokens)) or reply)
    assert chat(["ask", "more"]).status == 0 and prompts == ["ask", f"ask{kept}more"]


def test_streaming_loses_no_punctuation_to_a_tokenizer_that_cleans_up_spaces(save, chat, tmp_path):
    save(settings={"sequence_bias": [[[5, 6], 100.0], [[6, 7], 100.0], [[7, 5], 100.0]]})
    pieces = {5: "a", 6: " ", 7: "."}
    letters = Tokenizer(models.WordLevel({pieces.get(i, f"w{i}"): i for i in range(VOCABULARY)}, unk_token="w0"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, clean_up_tokenization_spaces=True)
    tokenizer.save_pretrained(tmp_path)
    assert chat([], "w1 .", "--raw").replies == [["a", ".a"]]


def test_transformers_does_not_warn_of_lengths_that_the_command_sees_to(save, chat, tmp_path, monkeypatch, caplog):
    save(settings={"max_length": 20})
    with editing_json(tmp_path / "tokenizer_config.json") as config:
        config["model_max_length"] = 2
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    assert chat(LINES, "--raw").status == 0 and "length" not in caplog.text


def piping(text, encoding):
    return lambda _: io.TextIOWrapper(io.BytesIO(text.encode(encoding)), "ascii", "surrogateescape", newline="\n")


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_piped_lines_may_be_blank_and_have_any_ending(save, chat, tmp_path, end):
    save()
    result = chat([], stdin=piping(f"w5{end}{end}  {end}w7 é", "utf-8-sig"))
    assert_same(result, fresh(tmp_path, ["w5", "w7 w0"]))
    assert "> w5\n" in result.err and result.err.count("reached --max-tokens") == 2


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_piped_lines_in_another_encoding_are_refused(save, chat, encoding):
    save()
    result = chat([], stdin=piping("w5 é\r\nw7\r\n", encoding))
    assert (result.status, result.replies) == (1, []) and "save it as UTF-8" in result.err


def test_a_prompt_in_another_encoding_gets_a_warning(save, chat):
    save()
    assert "not valid UTF-8" in chat([], "w5 caf\udce9").err and "UTF-8" not in chat([], "w5 café").err


def test_a_line_that_the_terminal_has_cut_is_not_answered(save, chat, tmp_path):
    save()
    result = chat([LINES[0], "w5".ljust(4095), *LINES[1:]], stdin=Terminal)
    assert_same(result, fresh(tmp_path, LINES))
    assert "the terminal cuts a line" in result.err


def test_no_input_gives_no_output(save, chat):
    save()
    result = chat([])
    assert (result.status, result.replies) == (0, [])
    assert "no standard input" in chat([], stdin=lambda _: None).err


def test_clear_forgets_the_history(save, chat, tmp_path):
    save()
    assert chat([*LINES[:2], "/clear", *LINES[:2]]).replies == fresh(tmp_path, LINES[:2]).replies * 2


def test_ctrl_c_stops_a_reply_or_drops_a_line_and_keeps_the_chat(save, chat, tmp_path):
    save()
    result = chat([LINES[0], "w8\x03", *LINES[1:]], stdin=Terminal, ctrl_c_at=[2])
    assert_same(result, fresh(tmp_path, LINES, counts=[2, COUNT, COUNT]))
    assert result.err.count("was stopped") == 1 and result.err.count("> ") == 5 and prefills(result) == [6, 6, 9]


@pytest.mark.parametrize(("stdin", "presses"), [(Terminal, [2, 2]), (io.StringIO, [2])])
def test_ctrl_c_ends_the_command_if_it_is_repeated_or_the_input_is_piped(save, chat, stdin, presses):
    save()
    result = chat(LINES, stdin=stdin, ctrl_c_at=presses)
    assert (result.status, len(result.steps)) == (130, 2)


def test_a_full_context_forgets_the_oldest_turns(save, chat, tmp_path):
    save(max_position_embeddings=24)
    lines = ["w5", "w6", "w7", "w8"]
    result = chat(lines)
    assert_same(result, fresh(tmp_path, lines, remembered=1))
    assert result.err.count("forgetting the oldest turn.") == 2


def test_a_reply_ends_with_the_context(save, chat):
    save()
    result = chat(["w5", "w6 " * 59])
    assert [len(reply) for reply in result.replies] == [COUNT, 2] and "end of the context" in result.err


def test_a_line_that_is_too_long_ends_a_script_and_costs_a_person_no_history(save, chat, tmp_path):
    save()
    lines = [LINES[0], "w5 " * 70, *LINES[1:]]
    typed, piped = chat(lines, stdin=Terminal), chat(lines)
    assert_same(typed, fresh(tmp_path, LINES))
    assert "Not answered: the prompt has 73 tokens" in typed.err and "forgetting" not in typed.err
    assert (piped.status, piped.replies) == (1, typed.replies[:1]) and "context holds 64" in piped.err


@pytest.mark.parametrize(
    ("template", "flags", "reason"), [(None, [], "no chat template"), (TEMPLATE, ["--raw"], "raw")], ids=["none", "raw"]
)
def test_without_a_template_each_line_is_a_prompt_of_its_own(save, chat, template, flags, reason):
    save(template=template)
    lines = ["w5 w9", "w5 w9", "w5 w9 w11", "w7"]
    result = chat(lines, *flags)
    assert result.replies == [chat([], line, *flags).replies[0] for line in lines] and reason in result.err


@pytest.mark.parametrize(
    ("template", "flags", "is_noted"), [(None, [], True), (None, ["--raw"], False), (TEMPLATE, [], False)]
)
def test_a_single_prompt_that_misses_a_template_says_so(save, chat, template, flags, is_noted):
    save(template=template)
    assert ("no chat template" in chat([], "w5", *flags).err) == is_noted


def test_a_penalty_may_be_a_whole_number(save, chat, tmp_path):
    save(settings={"repetition_penalty": 3.0})
    expected = fresh(tmp_path, LINES)
    with editing_json(tmp_path / "generation_config.json") as config:
        config["repetition_penalty"] = 3
    assert_same(chat(LINES), expected)


def test_a_sampled_chat_follows_the_seed(save, chat):
    save()
    first, again, other = (chat(LINES, "--temperature=2", f"--seed={seed}").replies for seed in (1, 1, 2))
    assert first == again != other


def test_torchrun_is_refused_before_anything_is_loaded(chat, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")
    result = chat(LINES)
    assert result.status == 2 and "needed under torchrun" in result.err
