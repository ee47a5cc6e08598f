"""Running a checkpoint for calibration, without holding more of it than that needs."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fp4kit.backends.torch_private import cpu_multiplies_bfloat16
from fp4kit.checkpoint.memory import device_memory
from fp4kit.formats.spec import Format
from fp4kit.integrations.transformers.checkpoint import Checkpoint, open_checkpoint, without_notes_on_running
from fp4kit.integrations.transformers.load import load, read_tied, tied_keys
from fp4kit.integrations.transformers.placement import Placement
from fp4kit.integrations.transformers.sampled_text import sample_text
from fp4kit.integrations.transformers.skeleton import compute_buffers, require_language_model
from fp4kit.quantization.calibration.passes import replacing
from fp4kit.quantization.calibration.walk import Calibration
from fp4kit.quantization.layers import is_plain_linear
from fp4kit.quantization.stacks import stacks_in

_HOST = torch.device("cpu")
# These are shares of a device's memory, while the model writes its text.
_WEIGHTS_SHARE, _CACHE_SHARE = 0.6, 0.25
_MOST_ROWS_AT_ONCE = 320


def _running_dtype(source: Checkpoint, device: torch.device) -> torch.dtype:
    """Most CPUs multiply 16-bit floats many times more slowly than float32."""
    stored: torch.dtype = source.skeleton.dtype
    return stored if device != _HOST or (stored == torch.bfloat16 and cpu_multiplies_bfloat16()) else torch.float32


def _cache_bytes(model: Any, length: int) -> int:
    """Those of one row's keys and values, if every layer has plain attention."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or model.get_input_embeddings().weight.shape[1] // heads
    width = head_dim * (getattr(config, "num_key_value_heads", None) or heads)
    return int(2 * config.num_hidden_layers * length * width * model.dtype.itemsize)


def own_text(
    source: Checkpoint,
    tokenizer: Any,
    shape: tuple[int, int],
    seed: int,
    device: torch.device,
    advance: Callable[[float], None],
) -> torch.Tensor:
    """This alone holds the whole dense model. What does not fit on a GPU waits on the host."""
    folder, dtype, memory = source.config.path.parent, _running_dtype(source, device), device_memory(device)
    room = int(_WEIGHTS_SHARE * memory)
    place: dict[str, Any] = {"device": device}
    if source.skeleton.num_parameters() * dtype.itemsize > room:
        dtype = source.skeleton.dtype
        if device.type == "cuda":
            place = {"device_map": "auto", "max_memory": {device.index: room, "cpu": device_memory(_HOST)}}
    with without_notes_on_running():
        model = load(folder, dtype=dtype, **place)
    require_language_model(model, folder)
    batch_rows = min(_MOST_ROWS_AT_ONCE, max(1, int(_CACHE_SHARE * memory) // _cache_bytes(model, shape[1])))
    if device != _HOST and stacks_in(model):
        # Some releases of `generate` would otherwise copy an expert's weights for each token that is routed to it.
        model.set_experts_implementation("eager")
    rows = sample_text(model, tokenizer, shape, batch_rows, seed, device, advance)
    del model
    gc.collect()  # accelerate's hooks and their modules refer to each other.
    return rows


def layerwise_calibration(
    source: Checkpoint, siblings: Sequence[Sequence[str]], format: Format, recipe: str, device: torch.device
) -> Calibration:
    """The host holds what lies outside the model's layers. Each layer is read when its turn comes, and then dropped."""
    folder = source.config.path.parent
    with without_notes_on_running():
        checkpoint = open_checkpoint(folder, _running_dtype(source, device))
    model, on_host = checkpoint.skeleton, Placement({"": _HOST})
    require_language_model(model, folder)
    compute_buffers(model, checkpoint.config, _HOST)
    ties = tied_keys(checkpoint)
    ties_of: dict[torch.nn.Module, list[list[str]]] = {}

    @contextlib.contextmanager
    def holding(layer: torch.nn.Module) -> Iterator[None]:
        tables: list[Any] = [table for each in layer.modules() for table in (each._parameters, each._buffers)]
        entries = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
        with replacing(entries):
            for keys in ties_of.get(layer, ()):
                read_tied(checkpoint, keys, on_host)
            for table, name, like in entries:
                moved = table[name].to(device)
                table[name] = torch.nn.Parameter(moved, False) if isinstance(like, torch.nn.Parameter) else moved
            yield

    calibration = Calibration(model, siblings, format, recipe, device, holding, model.get_output_embeddings())
    # A linear layer that stands alone stays on the host, since the model may look at its weight.
    layers = {layer for layer in calibration.layers if not is_plain_linear(layer)}
    owners = {
        f"{name}.{key}": layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if layer in layers
        for key in layer.state_dict()
    }
    for keys in ties:
        if keys[0] in owners and all(owners.get(key) is owners[keys[0]] for key in keys):
            ties_of.setdefault(owners[keys[0]], []).append(keys)
        else:
            read_tied(checkpoint, keys, on_host)
    return calibration
