"""Kernel sources to machine code, by NVRTC, through a disk cache.

Nothing here needs a GPU, and any number of threads and processes may build at once.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fp4kit.backends.cuda.jit.config import KERNELS

_OPTIONS = ("-std=c++17",)
_RENAMED_CAPABILITY = 101  # CUDA 13 calls it 110, so its PTX is no safe choice for sm_103.
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Source:
    """A file that defines one kernel of the same name, and the generated code on either side of it."""

    path: Path
    config: str = ""
    checks: str = ""

    @property
    def name(self) -> str:
        return self.path.stem

    def text(self) -> str:
        return f'{self.config}\n#line 1\n{_read(self.path)}\n#line 1 "generated checks"\n{self.checks}'


@functools.cache
def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


@functools.cache
def _headers() -> dict[str, str]:
    return {path.relative_to(KERNELS).as_posix(): _read(path) for path in sorted(KERNELS.rglob("*.cuh"))}


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return values[0] if values else None


def compile_source(source: Source, target: str, *options: str) -> tuple[bytes, str]:
    """The cubin for a target like "sm_90a", or the PTX for one like "compute_80", and the compiler's messages."""
    from cuda.bindings import nvrtc  # Loading the compiler costs more than a whole call from the cache.

    def fetch(size_of: Any, get: Any) -> bytes:
        buffer = bytearray(_checked(size_of(program)))
        _checked(get(program, buffer))
        return bytes(buffer)

    names, texts = [name.encode() for name in _headers()], [text.encode() for text in _headers().values()]
    arguments = [option.encode() for option in (f"-arch={target}", *_OPTIONS, *options)]
    text, file_name = source.text().encode(), source.path.name.encode()
    program = _checked(nvrtc.nvrtcCreateProgram(text, file_name, len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"{source.path.name} does not compile for {target}:\n{log}\n{source.config}")
        if target.startswith("compute_"):
            return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _known_capabilities() -> list[int]:
    from cuda.bindings import nvrtc

    return list(_checked(nvrtc.nvrtcGetSupportedArchs()))


def _usable_target(target: str) -> str:
    """`target`, or for a chip that is newer than NVRTC, the newest PTX that it writes and the driver can finish.

    That PTX never has the suffix "a", since such code runs on no other chip.
    """
    capability, known = int(target.partition("_")[2].removesuffix("a")), _known_capabilities()
    older = [each for each in known if each < capability and each != _RENAMED_CAPABILITY]
    if capability in known or not older:
        return target
    return f"compute_{max(older)}"


def cache_folder() -> Path:
    if folder := os.environ.get("FP4KIT_CACHE_DIR"):
        return Path(folder)
    home_cache = os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's own raises where there is no home)
    return Path(os.environ.get("XDG_CACHE_HOME") or home_cache) / "fp4kit"


def _cache_file(source: Source, target: str) -> Path:
    # Torch's CUDA version stands for NVRTC's, which comes with it.
    inputs = (source.text(), *_headers().values(), target, *_OPTIONS, str(torch.version.cuda))
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()
    return cache_folder() / f"{source.name}-{target}-{key[:32]}.bin"


def _load(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, image = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return image if hashlib.sha256(image).digest() == digest else None


def _store(path: Path, image: bytes) -> None:
    """Readers see a whole file or none. A cache that cannot be written costs time and nothing else."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(image).digest() + image)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def build(source: Source, target: str) -> bytes:
    """The image that the driver loads, which is a cubin or PTX."""
    path = _cache_file(source, target)
    image = _load(path)
    if image is None:
        if (usable := _usable_target(target)) != target:
            return build(source, usable)  # It is cached as PTX, so a newer NVRTC will still build a cubin.
        image, _ = compile_source(source, target)
        _store(path, image)
    return image
