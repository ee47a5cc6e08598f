"""One GEMM for sibling layers that read the same input, such as q, k and v.

At one token a launch costs as much as a small GEMM, and on the host much more. So the siblings' weights are repacked as
one matrix, of which each sibling holds its own rows. Each is still a whole layer that can run alone.

When the parent is called, and nothing could tell the difference, a hook multiplies the input by the whole matrix. The
parent then gets an alias of the input that exists nowhere else, and a sibling that is called with this alias takes its
part of the result, once. Every other call multiplies by the sibling's own rows.

In a gated MLP that GEMM also applies the gate. Gate and up are then never stored, and both siblings return a `_Gated`,
which passes through the parent's `act_fn(gate) * up` and becomes the result there.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from fp4kit.backends import torch_private
from fp4kit.backends.gates import Gate, GeGLU, SwiGLU
from fp4kit.formats.layouts import TILE_ROWS
from fp4kit.formats.repack import rows_of
from fp4kit.nn.packed import PackedModule
from fp4kit.ops import dispatch
from fp4kit.ops.linear import linear
from fp4kit.ops.tensor import FP4Tensor

if TYPE_CHECKING:
    from fp4kit.nn.linear import Linear

_INPUT_KEYWORD = "hidden_states"
_ACTIVATION = "act_fn"
_GATED_SIBLINGS = (("gate_proj",), ("up_proj",))
_SWIGLU = SwiGLU()


def fuse(parent: torch.nn.Module, siblings: Mapping[str, Linear]) -> None:
    """Finalizes `siblings`, which are named by their paths from `parent`, in the order in which it holds them.

    The caller vouches for the parent's forward: it gives each sibling its own first argument, unchanged, and takes
    results with any stride between rows. If it has an `act_fn`, all that it does with siblings named `gate_proj` and
    `up_proj` is `act_fn(gate_proj(x)) * up_proj(x)`.
    """
    fusion = Fusion(type(parent).forward, siblings, parent._modules.get(_ACTIVATION))
    torch_private.set_forward_pre_hook(parent, fusion)
    fusion.finalize()


def unfuse(parent: torch.nn.Module) -> None:
    """Takes away the hook that `fuse` gave `parent`, if it has one. Its siblings then run alone."""
    torch_private.remove_forward_pre_hook(parent)


def _can_join(layers: Sequence[Linear], weights: Sequence[FP4Tensor]) -> bool:
    kinds = {(w.format, w.shape[1], w.device, layer.activations) for layer, w in zip(layers, weights, strict=True)}
    return (
        len(kinds) == 1
        and all(weight.shape.numel() for weight in weights)
        and all(weight.shape[0] % TILE_ROWS == 0 for weight in weights[:-1])
        and dispatch.repacks(weights[0].device)
        # Nothing keeps static input scales equal, and comparing them would wait for the device.
        and all(layer._used_scale is None and layer._awq_factor is None for layer in layers)
    )


def _joined_bias(layers: Sequence[Linear], biases: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """The kernel adds it before rounding, as it would each layer's own."""
    present = [bias for bias in biases if bias is not None]
    if not present:
        return None
    pairs = zip(layers, biases, strict=True)
    return torch.cat([present[0].new_zeros(layer.out_features) if bias is None else bias for layer, bias in pairs])


def _input_state(x: torch.Tensor) -> tuple[int, bool]:
    # torch.compile cannot read a version. There, the known forward and the absence of hooks are the whole proof.
    return 0 if is_compiling() else torch_private.version(x), torch.is_grad_enabled()


class _Gated:
    """Stands for gate and for up, once their GEMM has applied the gate."""

    def __init__(self, result: torch.Tensor) -> None:
        self.result = result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return args[0] if function in (torch.nn.functional.silu, torch.nn.functional.gelu) else NotImplemented

    def __mul__(self, up: object) -> torch.Tensor:
        return self.result


def defined_name(function: object) -> str:
    """With its module, which is read from its globals: a wrapper takes over the names, but not those."""
    return f"{getattr(function, '__globals__', {}).get('__name__')}.{getattr(function, '__qualname__', '')}"


def _gate_of(activation: Any) -> Gate | None:
    """The gate that computes `activation(gate) * up`, if the module is known to call nothing but torch's function."""
    name = defined_name(getattr(type(activation), "forward", None))
    if name in ("torch.nn.modules.activation.SiLU.forward", "transformers.activations.SiLUActivation.forward"):
        return _SWIGLU
    if name in ("transformers.activations.GELUActivation.forward", "transformers.activations.GELUTanh.forward"):
        function = activation.act
        if getattr(function, "func", function) is torch.nn.functional.gelu:
            return GeGLU(getattr(function, "keywords", {}).get("approximate", "none"))
    return None


class Fusion:
    """The parent's hook. It refers to the siblings weakly, so a sibling that is dropped is freed at once."""

    def __init__(self, forward: object, siblings: Mapping[str, Linear], activation: Any = None) -> None:
        self._forward = forward
        self._paths = tuple(tuple(path.split(".")) for path in siblings)
        self._references = [weakref.ref(layer) for layer in siblings.values()]
        self._rows = [layer.out_features for layer in siblings.values()]
        # A gated GEMM cannot use the FP8 tensor cores, which quantized activations may be for.
        may_gate = self._paths == _GATED_SIBLINGS and all(layer.activations is None for layer in siblings.values())
        self.gate = _gate_of(activation) if may_gate else None
        self._activation = None if self.gate is None else activation
        self._activation_forward = getattr(type(activation), "forward", None)
        self.release()
        for index, layer in enumerate(siblings.values()):
            layer._fusion, layer._index = self, index
            weakref.finalize(layer, self.release)

    def __reduce__(self) -> tuple[Any, ...]:
        alive = zip(self._paths, (reference() for reference in self._references), strict=True)
        siblings = {".".join(path): layer for path, layer in alive if layer is not None}
        return _restored, (self._forward, siblings, self._activation)

    @property
    def is_joined(self) -> bool:
        return self._whole is not None

    def release(self) -> None:
        """Forgets the joined weight, as a sibling has been dropped or given another."""
        self._whole: FP4Tensor | None = None
        self._buffers: list[torch.Tensor | None] = []
        self._marks: list[tuple[int, int]] = []
        # One tuple, so that another thread sees all of it or none, and at worst multiplies by its own rows.
        self._pending: tuple[torch.Tensor, tuple[int, bool], list[Any]] | None = None

    def _alive(self) -> list[Linear]:
        return [layer for reference in self._references if (layer := reference()) is not None]

    def finalize_after(self, layer: Linear) -> None:
        """A move or a load reaches the siblings in turn, so waiting for the last makes one repack serve them all."""
        if layer is self._alive()[-1]:
            self.finalize()

    # Inference tensors would hide a later change in place.
    @torch.inference_mode(False)
    def finalize(self) -> None:
        if self.is_joined:
            return
        layers = self._alive()
        weights = [layer.weight for layer in layers]
        if len(layers) < max(2, len(self._paths)) or not _can_join(layers, weights):
            for layer in layers:
                PackedModule._finalize(layer)
            return
        whole = FP4Tensor.cat(weights).prepare()
        starts = itertools.accumulate(self._rows, initial=0)
        for layer, weight, (start, stop) in zip(layers, weights, itertools.pairwise(starts), strict=True):
            scale = None if weight.tensor_scale is None else weight.tensor_scale.clone()
            layer._hold("weight", rows_of(whole, start, stop, scale))
        self._whole, self._buffers = whole, self._buffers_of(layers)
        self._marks = self._current_marks()

    @staticmethod
    def _buffers_of(layers: Sequence[Linear]) -> list[torch.Tensor | None]:
        return [layer._buffers[key] for layer in layers for key in layer._held["weight"].buffer_names]

    def _current_marks(self) -> list[tuple[int, int]]:
        return [(each.data_ptr(), torch_private.version(each)) for each in self._buffers if each is not None]

    def _unobserved_siblings(self, parent: torch.nn.Module) -> list[Linear] | None:
        """None if the parent could call anything but these layers as they were joined, or a hook could watch."""
        if type(parent).forward is not self._forward or torch_private.has_other_pre_hooks(parent):
            return None
        for child in parent._modules.values():
            if child is not None and torch_private.has_forward_hooks(child):
                return None
        layers: list[Any] = []
        for path in self._paths:
            layer: Any = parent
            for name in path:
                layer = layer._modules.get(name)
                if layer is None:
                    return None
            # An adapter that wraps a sibling may pass on its attributes.
            if not isinstance(layer, PackedModule) or getattr(layer, "_fusion", None) is not self:
                return None
            if layer._used_scale is not None or torch_private.has_forward_hooks(layer):
                return None
            layers.append(layer)
        for now, then in zip(self._buffers_of(layers), self._buffers, strict=True):
            if now is not then:
                return None
        return layers if is_compiling() or self._current_marks() == self._marks else None

    def __call__(
        self, parent: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._whole is None:
            return None
        self._pending = None
        x = arguments[0] if arguments else keywords.get(_INPUT_KEYWORD)
        # Autograd gets separate layers. An inference tensor keeps no count of its changes.
        if not isinstance(x, torch.Tensor) or x.requires_grad or (not is_compiling() and x.is_inference()):
            return None
        layers = self._unobserved_siblings(parent)
        if layers is None:
            return None
        biases = [layer._bias for layer in layers]
        if torch.is_grad_enabled() and any(bias is not None and bias.requires_grad for bias in biases):
            return None
        activation = parent._modules.get(_ACTIVATION)
        is_same = activation is self._activation and getattr(type(activation), "forward", 0) is self._activation_forward
        gate = self.gate if is_same else None
        whole = linear(x, self._whole, _joined_bias(layers, biases), gate=gate, activations=layers[0].activations)
        # Ordinary views would share a version counter, and a change to one would trip autograd's checks on another.
        parts = whole.unsafe_split_with_sizes(self._rows, -1) if gate is None else [_Gated(whole) for _ in layers]
        alias = x.view_as(x)
        self._pending = alias, _input_state(alias), list(parts)
        return ((alias, *arguments[1:]), keywords) if arguments else (arguments, {**keywords, _INPUT_KEYWORD: alias})

    def take(self, index: int, x: torch.Tensor) -> torch.Tensor | None:
        """A sibling's result, if it was computed for this very call."""
        pending = self._pending
        if pending is None or x is not pending[0] or _input_state(x) != pending[1]:
            return None
        parts: list[torch.Tensor | None] = pending[2]
        part, parts[index] = parts[index], None
        if all(each is None for each in parts):
            self._pending = None
        return part


def _restored(forward: object, siblings: Mapping[str, Linear], activation: Any = None) -> Fusion:
    fusion = Fusion(forward, siblings, activation)
    fusion.finalize()
    return fusion
