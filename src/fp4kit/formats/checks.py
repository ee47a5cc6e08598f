"""Argument checks. Each error names the argument, what came and what was expected."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FLOAT32_LEAST = 2.0**-149
_FLOAT32_GREATEST = torch.finfo(torch.float32).max


def _listed(options: Collection[object]) -> str:
    return " or ".join(repr(option) for option in options)


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} is {value!r}; expected {_listed(choices)}")


def check_float_dtype(argument: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{argument} is {dtype!r}; expected {_listed(FLOAT_DTYPES)}")


def check_device(argument: str, device: torch.device, expected: torch.device) -> None:
    if device != expected:
        raise ValueError(f"{argument} is on device {device}; expected {expected}, like the other operands")


def check_tensor(
    argument: str, value: object, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{argument} is a {type(value).__name__}; expected a torch.Tensor")
    if value.layout != torch.strided:
        raise TypeError(f"{argument} has layout {value.layout}; expected a dense tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{argument} has dtype {value.dtype}; expected {_listed(dtypes)}")
    if device is not None:
        check_device(argument, value.device, device)


def check_shape(argument: str, shape: Sequence[int], *expected: tuple[int, ...]) -> None:
    for option in expected:
        if len(shape) == len(option) and tuple(shape) == option:
            return
    raise ValueError(f"{argument} has shape {tuple(shape)}; expected {_listed(dict.fromkeys(expected))}")


def check_has_axes(argument: str, shape: Sequence[int]) -> None:
    if len(shape) == 0:
        raise ValueError(f"{argument} has shape (); expected at least one axis")


def check_row_scale(argument: str, value: torch.Tensor | float, shape: Sequence[int], device: torch.device) -> None:
    """`value` is a positive number, or a float32 tensor that broadcasts against the rows of an operand of `shape`."""
    if isinstance(value, torch.Tensor):
        check_tensor(argument, value, (torch.float32,), device)
        rows = (*shape[:-1], 1)
        if value.ndim > len(rows) or any(value.shape[i] not in (1, rows[i]) for i in range(-value.ndim, 0)):
            raise ValueError(f"{argument} has shape {tuple(value.shape)}; expected one that broadcasts to {rows}")
    elif not isinstance(value, (int, float)) or isinstance(value, bool):
        raise TypeError(f"{argument} is a {type(value).__name__}; expected a float32 tensor or a number")
    elif not _FLOAT32_LEAST <= value <= _FLOAT32_GREATEST:
        raise ValueError(f"{argument} is {value}; expected a positive number that float32 can hold")


def row_scale(argument: str, value: torch.Tensor | float, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """`value` checked, and as a tensor."""
    check_row_scale(argument, value, shape, device)
    if isinstance(value, torch.Tensor):
        return value
    # A fill, unlike a copy from the host, neither synchronises nor breaks graph capture.
    return torch.full((), value, dtype=torch.float32, device=device)
