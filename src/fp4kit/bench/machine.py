"""What a run was measured on."""

from __future__ import annotations

import importlib.metadata
import platform

import torch

import fp4kit

PACKAGES = ("triton", "cuda-bindings", "humming-kernels")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU ({platform.machine()}, {threads} thread{'s' if threads > 1 else ''})"


def versions() -> dict[str, str | None]:
    """None stands for something that is not installed."""
    found = {
        "fp4kit": fp4kit.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    return found | {package: _installed_version(package) for package in PACKAGES}


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
