"""`fp4kit generate` without a prompt: each line of the input is a turn."""

from __future__ import annotations

import contextlib
import importlib
import io
import signal
import sys
from collections.abc import Callable, Iterator

from fp4kit.checkpoint.documents import printable
from fp4kit.cli.output import CommandError, note
from fp4kit.cli.replies import Message, Replier
from fp4kit.integrations.transformers.prefix_cache import PrefixCache

PROMPT = "> "
CLEAR = "/clear"
REPLY_SHARE = 4  # Old turns make way for a reply of up to a quarter of the context, however large --max-tokens is.
TERMINAL_LINE_BYTES = 4095  # Without readline, Linux drops the rest of a typed line.
CHANNEL = "<|channel|>"
FINAL_CHANNEL = f"{CHANNEL}final<|message|>"  # gpt-oss reasons first, and its template takes back only what follows.


def chat(replier: Replier) -> None:
    """Answers until the input ends. A person can go on after a refused line or Ctrl-C, but a script should stop."""
    if sys.stdin is None:
        raise CommandError("there is no prompt, and no standard input to chat on")
    is_typed = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        # At a terminal, a backspace can leave half a character.
        sys.stdin.reconfigure(encoding="utf-8", errors="replace" if is_typed else "strict", newline=None)
    if not replier.uses_template:
        reason = "With --raw" if replier.raw else "The model has no chat template, so"
        note(f"{reason} each line is continued by itself, with no history.")
    if is_typed:
        note(f"Ctrl-C stops a reply, {CLEAR} starts afresh, and Ctrl-D ends the chat.")

    history: list[Message] = []
    cache = PrefixCache(replier.model)
    for line in _typed_lines() if is_typed else _piped_lines():
        if not line.strip():
            continue
        if line.strip() == CLEAR:
            history = []
            note("The history is cleared.")
            continue
        try:
            history, tokens = _fit(replier, history, line)
        except CommandError as error:
            if not is_typed:
                raise
            note(f"Not answered: {printable(str(error))}")
            continue
        with _deferring_ctrl_c() if is_typed else contextlib.nullcontext(lambda: False) as is_stopped:
            reply = replier.reply(tokens, cache, is_stopped)
            if is_stopped():
                note("The reply was stopped.")
            if replier.uses_template:
                history += [{"role": "user", "content": line}, {"role": "assistant", "content": _text(replier, reply)}]


def _fit(replier: Replier, history: list[Message], line: str) -> tuple[list[Message], list[int]]:
    """The latest turns that leave room for a reply to `line`, and the tokens of it all."""
    kept, tokens, context = history, replier.encode(line, history), replier.context
    while kept and context is not None and len(tokens) + min(replier.max_tokens, context // REPLY_SHARE) > context:
        kept = kept[2:]
        tokens = replier.encode(line, kept)
    replier.room_after(tokens)  # A line that is too long by itself is refused here, and so costs no history.
    if dropped := (len(history) - len(kept)) // 2:
        turns = "turn" if dropped == 1 else f"{dropped} turns"
        note(f"The context of {context} tokens is full: forgetting the oldest {turns}.")
    return kept, tokens


def _text(replier: Replier, reply: list[int]) -> str:
    """The reply as the template takes it, which adds its own marks around a turn."""
    if reply[-1] in replier.end_tokens:
        reply = reply[:-1]
    if replier.tokenizer.get_added_vocab().get(CHANNEL) in reply:
        mark = replier.tokenizer(FINAL_CHANNEL, add_special_tokens=False).input_ids
        starts = (i + len(mark) for i in range(len(reply)) if reply[i : i + len(mark)] == mark)
        reply = reply[max(starts, default=len(reply)) :]  # A reply that is cut short may hold only reasoning.
    return str(replier.tokenizer.decode(reply, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _piped_lines() -> Iterator[str]:
    """Each is shown after the prompt, so that both streams together read like a typed chat."""
    try:
        for line in sys.stdin:
            line = line.removeprefix("\ufeff").rstrip("\n")
            if line.strip():
                note(PROMPT + printable(line))
            yield line
    except UnicodeDecodeError as error:
        raise CommandError("the input is not valid UTF-8; save it as UTF-8") from error


def _typed_lines() -> Iterator[str]:
    # readline edits a line and recalls earlier ones, but draws on stdout, which must be the terminal for that.
    edits = sys.stdout.isatty()
    if edits:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")
    while True:
        try:
            if not edits:
                print(PROMPT, end="", file=sys.stderr, flush=True)
            line = input(PROMPT if edits else "")
        except KeyboardInterrupt:
            note("\nCtrl-D ends the chat.")
        except EOFError:
            note("")
            return
        else:
            if edits or len(line.encode()) < TERMINAL_LINE_BYTES:
                yield line
            else:
                note(f"Not answered: with stdout redirected, the terminal cuts a line at {TERMINAL_LINE_BYTES} bytes.")


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether Ctrl-C was pressed. A second press ends the command.

    An exception in the middle of a step could leave a layer half prepared, or only some layers' caches advanced.
    """
    pressed = False

    def press(*_: object) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True

    previous = signal.signal(signal.SIGINT, press)
    try:
        yield lambda: pressed
    finally:
        signal.signal(signal.SIGINT, previous)
