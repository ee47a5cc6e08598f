"""`load`.

It reads the files itself, and not through `from_pretrained`. That lets missing, mistyped and stray tensors pass,
and holds a layer's experts twice while it stacks them.
"""

from __future__ import annotations

import collections
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fp4kit.checkpoint.documents import FileError
from fp4kit.checkpoint.memory import require_memory
from fp4kit.checkpoint.sources import find_folder
from fp4kit.checkpoint.stored_layers import StoredLinear, StoredRows
from fp4kit.formats.checks import check_choice, check_float_dtype
from fp4kit.integrations.transformers.checkpoint import Checkpoint, open_checkpoint
from fp4kit.integrations.transformers.origin import remember_origin
from fp4kit.integrations.transformers.placement import Placement, resolve_device_map
from fp4kit.integrations.transformers.shard import Sharding, column_multiple
from fp4kit.integrations.transformers.skeleton import compute_buffers, computed_buffers, put, read_generation_config
from fp4kit.integrations.transformers.stored_names import module_of
from fp4kit.nn.embedding import Embedding
from fp4kit.nn.linear import Linear
from fp4kit.nn.packed import PackedModule
from fp4kit.ops.linear.checks import ACTIVATIONS
from fp4kit.quantization.layers import weights_of
from fp4kit.quantization.model import packed_layer
from fp4kit.quantization.siblings import finalize_siblings, sibling_groups

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    attn_implementation: str | dict[str, str] | None = None,
    device_map: dict[str, Any] | torch.device | str | int | None = None,
    max_memory: dict[int | str, int | str] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    device_mesh: DeviceMesh | None = None,
) -> Any:
    """A transformers model, in evaluation mode, whose FP4 layers are modules of `fp4kit.nn` and were never widened.

    Args:
        folder_or_hub_id: a compressed-tensors, ModelOpt, Quark, gpt-oss or dense checkpoint, in safetensors files.
        device: by default torch's default device.
        dtype: of everything that is not packed. By default the checkpoint's.
        activations: how the FP4 layers quantize their input, as in `fp4kit.linear`. By default not at all, even in a
            W4A4 checkpoint. "nvfp4" uses the checkpoint's input scales, if it has them.
        revision, subfolder, token, attn_implementation: as in transformers' `from_pretrained`.
        device_map, max_memory, offload_folder: likewise, in place of `device`. The disk needs an `offload_folder`.
        device_mesh: in place of `device`. The result is that of `fp4kit.shard`, and no rank holds the whole model.
    """
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    if activations is not None:
        check_choice("activations", activations, ACTIVATIONS)
    places = {"device": device, "device_map": device_map, "device_mesh": device_mesh}
    if len(given := [name for name, value in places.items() if value is not None]) > 1:
        raise ValueError(f"{' and '.join(given)} are given; expected only one of them")
    if max_memory is not None and device_map is None:
        raise ValueError('max_memory is given; expected a device_map such as "auto" with it')
    device = torch.empty(0, device=device).device  # With its index, and known to exist.
    folder = find_folder(folder_or_hub_id, revision=revision, subfolder=subfolder, token=token)
    checkpoint = open_checkpoint(folder, dtype, attn_implementation)
    model = checkpoint.skeleton
    _check_scales(checkpoint, activations)
    remember_origin(model, checkpoint)

    formats = {key: stored.scheme.format for key, stored in checkpoint.packed.items()}
    sharding = None
    if device_mesh is not None:
        blocks = {module_of(key): column_multiple(format.name, activations) for key, format in formats.items()}
        sharding = Sharding(model, device_mesh, blocks)
        # A layer is split on the CPU, so that only its share reaches the device.
        placement = Placement({"": sharding.device} | dict.fromkeys(sharding.names, "cpu"))
    elif device_map is not None:
        placement = Placement(resolve_device_map(model, device_map, max_memory, formats), offload_folder)
    else:
        placement = Placement({"": device})
    _check_memory(checkpoint, folder, placement, sharding)

    read_generation_config(model, checkpoint.config)
    compute_buffers(model, checkpoint.config, torch.device("cpu"))
    for name in computed_buffers(model):
        put(model, name, model.get_buffer(name).to(placement.device_of(name)))
    _read_weights(checkpoint, placement, sharding, activations)
    _forget_broken_ties(model)
    if sharding is None:
        placement.dispatch(model)
    else:
        sharding.finish()
    # Whatever later looks the checkpoint up by this name knows of no revision or subfolder.
    model.name_or_path = model.config.name_or_path = os.fspath(folder if revision or subfolder else folder_or_hub_id)
    return model.eval()


def _check_scales(checkpoint: Checkpoint, activations: str | None) -> None:
    if activations is not None and not checkpoint.packed:
        raise FileError(checkpoint.config.path, f"no layer is quantized, so none can use {activations} activations")
    for layer in checkpoint.packed.values():
        layer.check_scales(activations)


def _check_memory(checkpoint: Checkpoint, folder: Path, placement: Placement, sharding: Sharding | None) -> None:
    model = checkpoint.skeleton
    tensors = model.state_dict()
    sizes = {key: tensors[key].nbytes for key in checkpoint.dense}
    sizes |= {name: model.get_buffer(name).nbytes for name in computed_buffers(model)}
    sizes |= {key: sum(tensor.nbytes for tensor in layer.tensors) for key, layer in checkpoint.packed.items()}
    held: collections.Counter[torch.device] = collections.Counter()
    for key, nbytes in sizes.items():
        if sharding is not None:
            held[sharding.device] += nbytes // (sharding.ranks if module_of(key) in sharding.names else 1)
        elif not placement.is_on_disk(key):
            held[placement.device_of(key)] += nbytes
    what = "the model" if held.total() == sum(sizes.values()) and len(held) == 1 else "a part of the model"
    for device, nbytes in held.items():
        require_memory(folder, what, nbytes, device)


def _read_weights(
    checkpoint: Checkpoint, placement: Placement, sharding: Sharding | None, activations: str | None
) -> None:
    """Layers that are packed or split come last, a group of siblings at a time, and are then split or offloaded."""
    model = checkpoint.skeleton
    packed = dict.fromkeys(map(module_of, checkpoint.packed))
    split = sharding.names if sharding else {}
    later: dict[str, list[list[str]]] = {name: [] for name in (*packed, *split)}
    for keys in tied_keys(checkpoint):
        if len(keys) == 1 and module_of(keys[0]) in later:
            later[module_of(keys[0])].append(keys)
        else:
            read_tied(checkpoint, keys, placement)
    for group in sibling_groups(model, later):
        for name in group:
            for keys in later[name]:
                read_tied(checkpoint, keys, placement, may_offload=name not in packed)
            if name in packed:
                put(model, name, _read_packed(checkpoint, name, placement.device_of(name), activations))
        if names := [name for name in group if name in packed]:
            finalize_siblings(model, {name: model.get_submodule(name) for name in names})
        for name in names:
            placement.offload(name, model.get_submodule(name))
        if sharding is not None:
            sharding.split([name for name in group if name in split])


def tied_keys(checkpoint: Checkpoint) -> list[list[str]]:
    """Lists the keys of each dense tensor."""
    ties: dict[int, list[str]] = {}
    for key, like in checkpoint.skeleton.state_dict(keep_vars=True).items():
        if key not in checkpoint.packed:
            ties.setdefault(id(like), []).append(key)
    return list(ties.values())


def read_tied(checkpoint: Checkpoint, keys: list[str], placement: Placement, *, may_offload: bool = True) -> None:
    """Reads the one dense tensor that the config gives all of `keys`."""
    model = checkpoint.skeleton
    like = model.get_parameter_or_buffer(keys[0])
    in_float32 = model._get_dtype_plan(model.config.dtype)
    copies: list[tuple[torch.Tensor, list[str]]] = []
    for key in filter(checkpoint.dense.__contains__, keys):
        is_kept_wide = like.is_floating_point() and any(part in key for part in in_float32)
        tensor = checkpoint.dense[key].read().to(torch.float32 if is_kept_wide else like.dtype)
        # Where the files store tied tensors with different values, the files are right.
        if not copies or not torch.equal(copies[0][0], tensor):
            copies.append((tensor, [key]))
    apart = [key for _, (key,) in copies[1:]]
    copies[0] = copies[0][0], [key for key in keys if key not in apart]
    for tensor, names in copies:
        if isinstance(like, torch.nn.Parameter):
            placed = placement.place(names, tensor) if may_offload else tensor.to(placement.device_of(names[0]))
            tensor = torch.nn.Parameter(placed, like.requires_grad)
        else:
            tensor = tensor.to(placement.device_of(names[0]))
        for name in names:
            put(model, name, tensor)


def _read_packed(checkpoint: Checkpoint, name: str, device: torch.device, activations: str | None) -> PackedModule:
    """The module to stand in for the dense one, whose biases are loaded already."""
    dense = checkpoint.skeleton.get_submodule(name)
    stored = {own: checkpoint.packed[f"{name}.{own}"] for own in weights_of(dense)}
    weights = {own: each.read_weight().to(device) for own, each in stored.items()}
    if isinstance(dense, torch.nn.Embedding):
        return Embedding(weights["weight"], dense)
    scales = {own: each.read_input_scale(activations) for own, each in stored.items()}
    layer = packed_layer(dense, weights, {own: s.to(device) for own, s in scales.items() if s is not None}, activations)
    if isinstance(layer, Linear) and isinstance(stored["weight"], (StoredLinear, StoredRows)):
        layer._set_awq_factor(stored["weight"].read_awq_factor())
    layer._is_w4a4 |= all(each.scheme.is_w4a4 for each in stored.values())
    return layer


def _forget_broken_ties(model: Any) -> None:
    """Otherwise a later `tie_weights` would overwrite a head that was stored by itself."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ties = model.all_tied_weights_keys
    broken = [target for target, source in ties.items() if parameters.get(target) is not parameters.get(source)]
    for target in broken:
        del ties[target]
    if broken and not ties:
        model.config.tie_word_embeddings = False
