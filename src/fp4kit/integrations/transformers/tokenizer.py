"""Loading a checkpoint's tokenizer from a clean copy of its files."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from fp4kit.checkpoint.documents import FileError
from fp4kit.checkpoint.tokenizer_files import copy_tokenizer, tokenizer_files
from fp4kit.integrations.transformers.extras import import_transformers


def load_tokenizer(folder: Path, config: Any) -> Any:
    if not tokenizer_files(folder):
        raise FileNotFoundError(f"{folder}: it has no tokenizer; expected tokenizer.json or the like")
    transformers = import_transformers()
    with tempfile.TemporaryDirectory() as clean:
        copy_tokenizer(folder, Path(clean))
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
            tokenizer("")  # Some settings are first read here.
        except Exception as error:  # The tokenizers library raises plain Exception.
            reason = str(error).replace(clean, str(folder))
            names = ", ".join(path.name for path in tokenizer_files(folder))
            problem = f"its tokenizer cannot be loaded from {names}: {type(error).__name__}: {reason}"
            raise FileError(folder, problem) from error
    return tokenizer


def chat_tokens(tokenizer: Any, messages: list[Any], *, awaits_answer: bool = False) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=awaits_answer, tokenize=False)
    except Exception as error:  # A template is a program, which can fail in any way.
        raise ValueError(f"the chat template failed ({error})") from error
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
