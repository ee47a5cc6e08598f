"""The methods of `FP4Tensor` that need a back end. Imports only point downwards, so `ops` installs them here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from fp4kit.formats.tensor import FP4Tensor

dequantize: Callable[[FP4Tensor, torch.dtype], torch.Tensor]
prepare: Callable[[FP4Tensor], FP4Tensor]
