"""Linear layers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW4A4Fp4,
    CompressedTensorsW4A4Mxfp4,
)
from vllm.model_executor.layers.quantization.quark import quark
from vllm.model_executor.layers.quantization.quark.schemes import QuarkNVFP4, QuarkOCP_MX
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static, kNvfp4Static

from fp4kit.formats.spec import NVFP4
from fp4kit.integrations.vllm import settings
from fp4kit.integrations.vllm.method import Method
from fp4kit.nn import Linear
from fp4kit.ops.linear import linear

_SCHEMES = {CompressedTensorsW4A4Fp4: "nvfp4", CompressedTensorsW4A4Mxfp4: "mxfp4", QuarkNVFP4: "nvfp4"}
# The keys of vLLM's `linear_backend_per_quant`.
_BACKEND_KEYS = {"nvfp4": ("nvfp4_w4a16", "nvfp4_w4a4"), "mxfp4": ("mxfp4",)}
_PLAIN_MODELOPT_FORMATS = (modelopt.FormatScheme, modelopt._DropInputScale)


class _LinearMethod(Method):
    WEIGHTS: ClassVar[Mapping[str, str]] = {"weight": "weight"}

    def _pack(self, layer: Any) -> Linear:
        layer.scheme = self.kernel = None  # vLLM's table of back ends would name their placeholder kernel.
        weight = self._plain(layer, "weight", layer.logical_widths)
        return Linear(weight, getattr(layer, "bias", None), activations=settings.activations(self.format))

    def traced_facts(self) -> Hashable:
        return super().traced_facts(), self.packed._gate

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """The bias is vLLM's to give: it leaves it out on all ranks but one of a row-parallel layer."""
        rows = x.reshape(-1, x.shape[-1]).contiguous()  # The warm-up covers no other strides.
        result = linear(rows, self.packed.weight, bias, gate=self.packed._gate, activations=self.packed.activations)
        return result.view(*x.shape[:-1], result.shape[-1])


class CompressedTensorsLinearMethod(_LinearMethod, compressed_tensors.CompressedTensorsLinearMethod):
    IS_COMPRESSED_TENSORS = True


class ModelOptLinearMethod(_LinearMethod, modelopt.ModelOptLinearMethod):
    pass


class QuarkLinearMethod(_LinearMethod, quark.QuarkLinearMethod):
    pass


# By exact class: a subclass, or a wrapper that rotates the input, may compute something else.
METHODS = {cls.__bases__[1]: cls for cls in _LinearMethod.__subclasses__()}


def format_of(method: Any, layer: Any) -> str | None:
    """None unless the layer is a plain GEMM with FP4 weights."""
    if type(method) not in METHODS:
        return None
    if isinstance(method, modelopt.ModelOptLinearMethod):
        is_nvfp4 = method.spec.weight == kNvfp4Static and method.ctx.group_size == NVFP4.block
        return "nvfp4" if is_nvfp4 and type(method.fmt) in _PLAIN_MODELOPT_FORMATS else None
    if type(layer.scheme) is QuarkOCP_MX:
        return "mxfp4" if layer.scheme.weight_quant_key == kMxfp4Static else None
    return _SCHEMES.get(type(layer.scheme))


def refusal(method: Any, layer: Any, format: str, config: Any) -> str | None:
    kernels = config.kernel_config
    overrides = kernels.linear_backend_per_quant or {}
    if any(overrides.get(key, kernels.linear_backend) != "auto" for key in _BACKEND_KEYS[format]):
        return "a named linear back end"
    if layer.prefix.endswith("kv_b_proj"):
        return "kv_b_proj, whose weight MLA reads itself"
    return None
