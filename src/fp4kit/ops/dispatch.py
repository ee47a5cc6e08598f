"""Choosing a back end."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from typing import cast

import torch

from fp4kit.backends.interface import Backend, LinearProblem
from fp4kit.formats.repack import repack

FORCING_VARIABLE = "FP4KIT_BACKEND"
REFERENCE = "reference"
# Fastest first, each with the device type that it needs. That is known here, so that other devices never import it.
BACKENDS: dict[str, str | None] = {"cuda": "cuda", "triton": "cuda", "cpu": "cpu", REFERENCE: None}

_OLDEST_BLACKWELL = 100

_warned: set[torch.device] = set()


class ForcedBackendError(ValueError):
    """The environment names a back end that does not exist, or cannot run."""


@functools.cache
def _module(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"fp4kit.backends.{name}"))


def _refusal(name: str, device: torch.device) -> str | None:
    if BACKENDS[name] not in (None, device.type):
        return f"it needs tensors on a {BACKENDS[name]} device"
    try:
        module = _module(name)
    except ImportError as error:
        return f"it cannot be imported ({error})"
    return module.refusal(device)


@functools.cache
def _forced(device: torch.device) -> str | None:
    """The back end that the environment names, if it is one for this type of device."""
    name = os.environ.get(FORCING_VARIABLE)
    if not name:
        return None
    if name not in BACKENDS:
        raise ForcedBackendError(f"{FORCING_VARIABLE} is {name!r}; expected {' or '.join(map(repr, BACKENDS))}")
    if BACKENDS[name] not in (None, device.type):
        return None
    if reason := _refusal(name, device):
        raise ForcedBackendError(f"{FORCING_VARIABLE} is {name!r}, which cannot run on device {device}: {reason}")
    return name


@functools.cache
def _fastest(device: torch.device) -> str:
    return _forced(device) or next((name for name in BACKENDS if _refusal(name, device) is None), REFERENCE)


def _name_for_quantize(device: torch.device, recipe: str) -> str:
    """The triton back end has no kernel for "search"."""
    return REFERENCE if recipe == "search" and _fastest(device) == "triton" else _fastest(device)


def _triton_is_native(capability: int) -> bool:
    """That depends on Triton's version, which older chips should not pay an import to learn."""
    if capability < _OLDEST_BLACKWELL:
        return False
    try:
        from fp4kit.backends.triton.targets import has_native_fp4
    except ImportError:
        return False
    return has_native_fp4(capability)


def _name_for_w4a4(device: torch.device) -> str:
    """For several tokens. The cuda back end does not use Blackwell's FP4 tensor cores, and the triton one does."""
    if _fastest(device) == "cuda" and not _forced(device):
        major, minor = torch.cuda.get_device_capability(device)
        if _triton_is_native(10 * major + minor) and _refusal("triton", device) is None:
            return "triton"
    return _fastest(device)


def backend_names(device: torch.device) -> dict[str, str]:
    """The back end that each operation uses on `device` when its call names none."""
    usual = _fastest(device)
    return {
        "quantize": usual,
        "quantize_search": _name_for_quantize(device, "search"),
        "dequantize": usual,
        "linear": usual,
        "linear_w4a4": _name_for_w4a4(device),
        "moe": usual,
        "gradients": REFERENCE,
    }


def _warn_of_fallback(device: torch.device) -> None:
    if device.type == "cuda" and device not in _warned and not _forced(device):
        _warned.add(device)
        warnings.warn(
            f"fp4kit is using its slow reference back end on {device}. "
            f"The cuda back end cannot run there: {_refusal('cuda', device)}. "
            f"Nor can the triton one: {_refusal('triton', device)}",
            RuntimeWarning,
            stacklevel=2,
        )


def choose(device: torch.device, name: str | None = None) -> Backend:
    """The back end called `name`, or else the fastest that can run on `device`."""
    if name is None:
        name = _fastest(device)
        if name != REFERENCE:
            return _module(name)
        _warn_of_fallback(device)
    reason = _refusal(name, device)
    if reason is not None:
        raise ValueError(f"backend {name!r} cannot run on device {device}: {reason}")
    return _module(name)


def repacks(device: torch.device) -> bool:
    """Whether `prepare` gives the tiled layouts on `device`."""
    return device.type != "meta" and _module(_fastest(device)).prepare is repack


def choose_for_quantize(device: torch.device, recipe: str) -> Backend:
    return choose(device, _name_for_quantize(device, recipe) if recipe == "search" else None)


def _suits_fp4_tensor_cores(problem: LinearProblem) -> bool:
    """One token has no need of them."""
    return problem.m > 1 and problem.activation_format == problem.weight.format


def triton_takes_over(problem: LinearProblem, capability: int) -> bool:
    """Whether `problem` goes to the triton back end on an NVIDIA chip of this capability."""
    return _suits_fp4_tensor_cores(problem) and _triton_is_native(capability)


def choose_for_linear(problem: LinearProblem, name: str | None = None) -> Backend:
    if name is None and _suits_fp4_tensor_cores(problem) and _name_for_w4a4(problem.device) == "triton":
        name = "triton"
    return choose(problem.device, name)
