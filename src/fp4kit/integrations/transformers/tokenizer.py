"""Loading a checkpoint's tokenizer from a clean copy of its files."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from fp4kit.checkpoint.documents import FileError, read_json
from fp4kit.checkpoint.tokenizer_files import copy_tokenizer, tokenizer_files
from fp4kit.integrations.transformers.extras import import_transformers

_WHOLE_VOCABULARIES = ("tokenizer.json", "tekken.json", ".model")  # Unlike vocab.json, these need no other file.


def load_tokenizer(folder: Path, config: Any) -> Any:
    files = tokenizer_files(folder)
    if not files:
        raise FileNotFoundError(f"{folder}: it has no tokenizer; expected tokenizer.json or the like")
    transformers = import_transformers()
    with tempfile.TemporaryDirectory() as clean:
        copy_tokenizer(folder, Path(clean))
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
            tokenizer("")  # Some settings are first read here.
        except Exception as error:  # The tokenizers library raises plain Exception.
            for path in files:
                if path.suffix == ".json":
                    read_json(path)  # Its error names the file, which transformers' does not.
            reason = str(error).replace(clean, str(folder))
            names = ", ".join(path.name for path in files)
            problem = f"its tokenizer cannot be loaded from {names}: {type(error).__name__}: {reason}"
            raise FileError(folder, problem) from error
    _require_vocabulary(tokenizer, folder, {path.name for path in files})
    return tokenizer


def _require_vocabulary(tokenizer: Any, folder: Path, names: set[str]) -> None:
    """Without these files, transformers builds a tokenizer that drops the text or splits it into letters."""
    parts = (tokenizer.vocab_files_names.get(kind) for kind in ("vocab_file", "merges_file"))
    missing = " and ".join(name for name in parts if name and name not in names)
    if missing and not any(name.endswith(_WHOLE_VOCABULARIES) for name in names):
        raise FileNotFoundError(f"{folder}: its tokenizer is incomplete; expected tokenizer.json or {missing}")


def chat_tokens(tokenizer: Any, messages: list[Any], *, awaits_answer: bool = False) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=awaits_answer, tokenize=False)
    except Exception as error:  # A template is a program, which can fail in any way.
        raise ValueError(f"the chat template failed ({error})") from error
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
