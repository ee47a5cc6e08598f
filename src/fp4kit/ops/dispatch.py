"""Choosing a back end."""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import cast

import torch

from fp4kit.backends.interface import Backend, LinearProblem
from fp4kit.formats.checks import check_choice

OPERATIONS = ("quantize", "dequantize", "linear", "moe")
REFERENCE = "reference"
# Fastest first, each with the device type that it needs. That is known here, so that other devices never import it.
BACKENDS: dict[str, str | None] = {"cuda": "cuda", "triton": "cuda", "cpu": "cpu", REFERENCE: None}

_NATIVE_CAPABILITIES = (100, 120)  # The Blackwell chips that the triton back end multiplies natively on.

_warned: set[torch.device] = set()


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
def _fastest(device: torch.device) -> str:
    return next((name for name in BACKENDS if _refusal(name, device) is None), REFERENCE)


def backend_name(operation: str, device: torch.device | str) -> str:
    """The back end that `operation` uses on `device` by default."""
    check_choice("operation", operation, OPERATIONS)
    return _fastest(torch.device(device))


def _warn_of_fallback(device: torch.device) -> None:
    if device.type == "cuda" and device not in _warned:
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


def choose_for_quantize(device: torch.device, recipe: str) -> Backend:
    """The GPU back ends have no kernel for "search"."""
    return choose(device, REFERENCE if recipe == "search" and _fastest(device) != "cpu" else None)


def triton_takes_over(problem: LinearProblem, capability: int) -> bool:
    """From the cuda back end, which does not use Blackwell's FP4 tensor cores. One token has no need of them."""
    return capability in _NATIVE_CAPABILITIES and problem.m > 1 and problem.activation_format == problem.weight.format


def choose_for_linear(problem: LinearProblem, name: str | None = None) -> Backend:
    device = problem.device
    if name is None and _fastest(device) == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if triton_takes_over(problem, 10 * major + minor) and _refusal("triton", device) is None:
            name = "triton"
    return choose(device, name)
