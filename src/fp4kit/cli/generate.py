"""`fp4kit generate`"""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

from fp4kit.checkpoint.sources import CONFIG, GENERATION_CONFIG, find_folder
from fp4kit.cli import model_options as options
from fp4kit.cli.chat import chat
from fp4kit.cli.output import note
from fp4kit.cli.replies import Replier, decoder_for
from fp4kit.integrations.transformers.tokenizer import load_tokenizer


def generate(
    model: options.ModelArgument,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="A message to answer, or a text to continue. Leave it out to chat."),
    ] = None,
    max_tokens: Annotated[int, typer.Option("--max-tokens", min=1, help="The most tokens in a reply.")] = 256,
    temperature: Annotated[float, typer.Option("--temperature", min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option("--seed", min=0, max=2**32 - 1, help="For a temperature above 0.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    activations: options.ActivationsOption = None,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Answer a prompt, or else chat, printing tokens as they come. Under torchrun, the ranks share the model."""
    if prompt == "":
        raise typer.BadParameter("it is empty", param_hint="PROMPT")
    if prompt is None and _is_under_torchrun():
        # torchrun ends all ranks on Ctrl-C, and those that wait for a slow typist would time out.
        raise typer.BadParameter("it is needed under torchrun, as a chat runs in one process", param_hint="PROMPT")
    if not math.isfinite(temperature):
        raise typer.BadParameter(f"expected a finite number, got {temperature}", param_hint="--temperature")
    where = options.parse_device(device)
    with options.reporting_problems(), _ranks(where) as mesh:
        folder = find_folder(model)
        loaded = options.load_model(folder, where, dtype, activations, mesh)
        speaks = mesh is None or mesh.get_local_rank() == 0
        tokenizer = load_tokenizer(folder, loaded.config)
        with options.running([folder], CONFIG, GENERATION_CONFIG):
            decoder = decoder_for(loaded, speaks)
        replier = Replier(loaded, tokenizer, folder, max_tokens, temperature, raw, speaks, decoder)
        torch.manual_seed(seed)
        if prompt is None:
            chat(replier)
        else:
            _answer(replier, prompt)


def _answer(replier: Replier, prompt: str) -> None:
    text = prompt.encode(errors="replace").decode()  # Bytes of another encoding reach Python as lone surrogates.
    tokens = replier.encode(text)
    if replier.speaks and text != prompt:
        note("warning: the prompt is not valid UTF-8, so some of its characters became '?'")
    if replier.speaks and not (replier.raw or replier.uses_template):
        note("The model has no chat template, so the prompt is continued.")
    replier.reply(tokens)


def _is_under_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


@contextlib.contextmanager
def _ranks(device: torch.device) -> Iterator[Any]:
    """Gives the mesh of the processes that torchrun started, or None for a process by itself."""
    if not _is_under_torchrun():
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
