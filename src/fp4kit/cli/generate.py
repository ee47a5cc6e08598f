"""`fp4kit generate`"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

from fp4kit.checkpoint.sources import CONFIG, GENERATION_CONFIG, find_folder
from fp4kit.cli import model_options as options
from fp4kit.cli.output import CommandError, note
from fp4kit.integrations.transformers.extras import import_transformers
from fp4kit.integrations.transformers.tokenizer import chat_tokens, load_tokenizer

LEAST_TEMPERATURE = 1e-4  # Dividing logits by less could overflow, and would pick the likeliest token anyway.
# These choose other searches, which need code from the Hub or more of a model, or which rewrite the prompt.
OTHER_SEARCHES = (
    "assistant_early_exit",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "is_assistant",
    "num_beam_groups",
    "penalty_alpha",
    "speculation_type",
    "token_healing",
    "use_mtp",
)
# These caches need a GPU, another package or a server's scheduler.
OTHER_CACHES = ("offloaded", "quantized", "paged")


def generate(
    model: options.ModelArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A message to answer, or a text to continue.")],
    max_tokens: Annotated[int, typer.Option("--max-tokens", min=1, help="The most new tokens.")] = 256,
    temperature: Annotated[float, typer.Option("--temperature", min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option("--seed", min=0, max=2**32 - 1, help="For a temperature above 0.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    activations: options.ActivationsOption = None,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Answer a prompt, printing tokens as they come. Under torchrun, the ranks share the model."""
    if not prompt:
        raise typer.BadParameter("it is empty", param_hint="PROMPT")
    if not math.isfinite(temperature):
        raise typer.BadParameter(f"expected a finite number, got {temperature}", param_hint="--temperature")
    where = options.parse_device(device)
    with options.reporting_problems(), _ranks(where) as mesh:
        folder = find_folder(model)
        loaded = options.load_model(folder, where, dtype, activations, mesh)
        tokenizer = load_tokenizer(folder, loaded.config)
        tokens = _encode(tokenizer, prompt, raw).to(loaded.device)
        options.require_known_tokens(loaded, tokens, folder)
        length, limit = tokens.shape[1], options.context_limit(loaded)
        if limit is not None and length >= limit:
            raise CommandError(f"the prompt has {length} tokens, and the model's context holds {limit}")

        speaks = mesh is None or mesh.get_local_rank() == 0
        streamer = import_transformers().TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        sampling = {"do_sample": True, "temperature": temperature} if temperature >= LEAST_TEMPERATURE else {}
        torch.manual_seed(seed)
        start = time.perf_counter()
        with options.running([folder], CONFIG, GENERATION_CONFIG):
            _keep_to_plain_decoding(loaded.generation_config)
            output = loaded.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=max_tokens if limit is None else min(max_tokens, limit - length),
                tokenizer=tokenizer,  # It finds the checkpoint's stop strings.
                streamer=streamer if speaks else None,
                return_dict_in_generate=False,
                **({"do_sample": False, "num_beams": 1, "num_return_sequences": 1} | sampling),
            )
        count, seconds = output.shape[1] - length, time.perf_counter() - start
        if speaks:
            note(f"{count} tokens in {seconds:.1f} s, {count / seconds:.1f} a second")


def _keep_to_plain_decoding(settings: Any) -> None:
    """The command decodes one sequence, a token at a time. The checkpoint still says when to stop and what to avoid."""
    for name in OTHER_SEARCHES:
        if hasattr(settings, name):
            setattr(settings, name, None)
    if str(settings.cache_implementation).startswith(OTHER_CACHES):
        settings.cache_implementation = settings.cache_config = None


def _encode(tokenizer: Any, prompt: str, raw: bool) -> torch.Tensor:
    prompt = prompt.encode(errors="replace").decode()  # Bytes of another encoding reach Python as lone surrogates.
    is_chat = not raw and tokenizer.chat_template is not None
    if is_chat:
        try:
            tokens = chat_tokens(tokenizer, [{"role": "user", "content": prompt}], awaits_answer=True)
        except ValueError as error:
            raise CommandError(f"{error}; --raw goes without it") from error
    else:
        tokens = tokenizer(prompt).input_ids
    if not tokens:
        raise CommandError(
            "the chat template gave no tokens; --raw goes without it" if is_chat else "the prompt has no tokens"
        )
    return torch.tensor([tokens])


@contextlib.contextmanager
def _ranks(device: torch.device) -> Iterator[Any]:
    """Gives the mesh of the processes that torchrun started, or None for a process by itself."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield None
        return
    from torch.distributed.device_mesh import init_device_mesh

    if device.type == "cuda":
        torch.cuda.set_device(options.parse_device(f"cuda:{os.environ['LOCAL_RANK']}"))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield init_device_mesh(device.type, (dist.get_world_size(),))
    finally:
        dist.destroy_process_group()
