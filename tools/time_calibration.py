"""Times `fp4kit quantize --calibrate` on a random model with the shapes of Llama-3-8B, or some of its 32 layers.

    python tools/time_calibration.py FOLDER TOKENIZER LAYERS [options of fp4kit quantize]

TOKENIZER is the folder of any checkpoint that has one.
"""

import argparse
import time
from pathlib import Path

import torch
import transformers
from peak_memory import meta_tensors

from fp4kit.bench.harness.timing import default_device
from fp4kit.bench.suites.vllm_models import MODELS
from fp4kit.checkpoint.tokenizer_files import copy_tokenizer
from fp4kit.checkpoint.weight_files import write_weights
from fp4kit.cli.main import main as command


def random_like(tensor):
    values = torch.ones_like(tensor, device=default_device())
    return values.normal_(std=0.02) if values.ndim > 1 else values


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("layers", type=int)
    arguments, options = parser.parse_known_args()

    settings = MODELS["llama-3-8b-nvfp4"].config | {"num_hidden_layers": arguments.layers}
    del settings["quantization_config"]
    config, dense = transformers.AutoConfig.for_model(**settings), arguments.folder / "dense"
    config.save_pretrained(dense)
    copy_tokenizer(arguments.tokenizer, dense)
    torch.manual_seed(0)
    like = meta_tensors(config)
    write_weights(dense, like, ((name, random_like(each)) for name, each in like.items()))

    start = time.perf_counter()
    if status := command(["quantize", str(dense), str(arguments.folder / "packed"), "--calibrate", *options]):
        raise SystemExit(status)
    print(f"{arguments.layers} layers in {time.perf_counter() - start:.0f} s")
    if torch.cuda.is_available():
        print(f"Peak of GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
