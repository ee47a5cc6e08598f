"""The C sources of the library. The build runs this file by itself, so it imports nothing of the package."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).with_name("kernels")
LIBRARY_NAME = "libkernels"


def files() -> list[Path]:
    return sorted(FOLDER.glob("*.[ch]"))


def digest() -> int:
    """64 bits that the library carries, so that one left over from other sources is never called."""
    contents = b"".join(path.read_bytes() for path in files())
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little")
