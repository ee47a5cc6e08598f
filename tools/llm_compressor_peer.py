"""Quantizes a model with llm-compressor, on the tokens that `fp4kit quantize --calibrate` uses by default.

    python tools/llm_compressor_peer.py MODEL FOLDER nvfp4:gptq nvfp4:gptq-imatrix nvfp4:autoround mxfp4:gptq

Each checkpoint goes to a subfolder that is named after its recipe, for `fp4kit eval`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier

from fp4kit.bench.harness.timing import default_device
from fp4kit.checkpoint.sources import find_folder
from fp4kit.cli.calibration_text import calibration_text
from fp4kit.integrations.transformers.checkpoint import open_checkpoint

METHODS = ("gptq", "gptq-imatrix", "autoround")
RECIPES = [f"{format}:{method}" for format in ("nvfp4", "mxfp4") for method in METHODS]


def modifier(format: str, method: str) -> Any:
    if method == "autoround":
        # It has no weight-only FP4 scheme. `fp4kit eval` leaves the activations unquantized all the same.
        return AutoRoundModifier(
            targets="Linear", scheme=format.upper(), ignore=["lm_head"], enable_torch_compile=False
        )
    scheme = preset_name_to_scheme(f"{format.upper()}A16", ["Linear"])
    if method == "gptq-imatrix":
        scheme.weights.observer = "nvfp4_expanded_imatrix"  # It has defaults for MXFP4 too.
    return GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("recipes", nargs="+", choices=RECIPES)
    arguments = parser.parse_args()

    source = find_folder(arguments.model)
    rows = calibration_text(open_checkpoint(source), [], None, 0, default_device()).rows
    dataset = Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for recipe in arguments.recipes:
        model, start = transformers.AutoModelForCausalLM.from_pretrained(source), time.perf_counter()
        oneshot(
            model=model,
            processor=tokenizer,
            dataset=dataset,
            recipe=modifier(*recipe.split(":")),
            num_calibration_samples=len(rows),
            max_seq_length=rows.shape[1],
            shuffle_calibration_samples=False,
        )
        out = arguments.folder / recipe.replace(":", "-")
        model.save_pretrained(out, save_compressed=True)
        tokenizer.save_pretrained(out)
        print(f"Wrote {out} in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
