"""Loading one model with fp4kit's methods in place of vLLM's, wherever nothing speaks against it."""

from __future__ import annotations

import functools
import hashlib
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import is_global_first_rank
from vllm.model_executor.layers import linear as vllm_linear
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from fp4kit.integrations.vllm import engine, experts, linear
from fp4kit.integrations.vllm.gated_mlps import fuse_gates
from fp4kit.integrations.vllm.method import Method
from fp4kit.integrations.vllm.plugin import logger
from fp4kit.nn import Experts, Linear
from fp4kit.nn.warm_up import warm_up

# Each module asks `resolve_quant_method` for its layers' methods, and has its own binding of that name.
_KINDS = {vllm_linear: linear, routed_experts: experts}


class Takeover:
    """It stays on the model as `fp4kit_takeover`, and says what happened."""

    def __init__(self, vllm_config: Any, model_config: Any) -> None:
        self._config, self._dtype = vllm_config, model_config.dtype
        self._refusal = engine.refusal(vllm_config, model_config)
        self._originals = {module: module.resolve_quant_method for module in _KINDS}
        self._refusals: dict[int, str] = {}  # By the layer's id.
        self._has_fp4: dict[int, bool] = {}  # By the quantization config's id.
        self.taken: list[Method] = []
        self.left: Counter[str] = Counter()
        self.warm_up_seconds = 0.0

    def load(self, load: Callable[[], torch.nn.Module]) -> torch.nn.Module:
        """Runs vLLM's own `load`, which builds the model, fills it, and has each method process its weights."""
        for module, original in self._originals.items():
            module.resolve_quant_method = functools.partial(self._resolve, _KINDS[module], original)
        try:
            model = load()
        except Exception:
            # vLLM may have no kernel for what was left to it, and its error will not say that fp4kit has one.
            reasons = [self._refusal] if self._refusal else sorted(set(self._refusals.values()))
            if reasons and any(self._has_fp4.values()):
                logger.warning("Loading failed, and fp4kit had left FP4 layers to vLLM (%s)", ", ".join(reasons))
            raise
        finally:
            for module, original in self._originals.items():
                module.resolve_quant_method = original
        if not any(self._has_fp4.values()):
            return model
        self._count(model)
        if self.taken:
            fuse_gates(model, self._config)
            self._key_compile_cache()
            self._warm_up()
        if is_global_first_rank():
            logger.info("%s", self.summary())
        model.__dict__["fp4kit_takeover"] = self
        return model

    def summary(self) -> str:
        kinds = Counter(type(method.packed) for method in self.taken)
        took = "nothing"
        if self.taken:
            modes = " and ".join(sorted({method.mode for method in self.taken}))
            layers = f"{kinds[Linear]} linear and {kinds[Experts]} expert layers"
            took = f"{layers} ({modes}; warmed up in {self.warm_up_seconds:.1f} s)"
        left = ", ".join(f"{count} ({reason})" for reason, count in self.left.items())
        return f"fp4kit took {took}, and left vLLM {left or 'no quantized layer'}"

    def _resolve(self, kind: Any, original: Callable[..., Any], quant_config: Any, layer: Any, prefix: str) -> Any:
        if id(quant_config) not in self._has_fp4:
            self._has_fp4[id(quant_config)] = "fp4" in f"{quant_config.get_name()} {vars(quant_config)}".lower()
        if self._refusal is None and self._has_fp4[id(quant_config)]:
            # vLLM reads the checkpoint's scheme as always, but does not look for a kernel of its own.
            with skip_checkpoint_backend_selection():
                method = original(quant_config, layer, prefix)
            if (format := kind.format_of(method, layer)) is not None:
                refusal = kind.refusal(method, layer, format, self._config)
                if refusal is None:
                    return kind.METHODS[type(method)].replacing(method, format, prefix)
                self._refusals[id(layer)] = refusal
        return original(quant_config, layer, prefix)

    def _count(self, model: torch.nn.Module) -> None:
        for layer in model.modules():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, Method):
                self.taken.append(method)
            elif method and not isinstance(method, BaseKVCacheMethod) and "Unquantized" not in type(method).__name__:
                scheme = getattr(layer, "scheme", method)
                unknown = f"{type(layer).__name__} with {type(scheme).__name__}"
                self.left[self._refusal or self._refusals.get(id(layer), unknown)] += 1

    def _key_compile_cache(self) -> None:
        """vLLM's key knows nothing of plug-ins, and its compiled graphs check nothing about the weights.

        A graph names each weight's layout, which depends on its values, so the key has to change with those too.
        """
        factors = self._config.additional_config
        graphs = factors.get("fp4kit"), [method.traced_facts() for method in self.taken]  # A draft model comes second.
        factors["fp4kit"] = hashlib.sha256(repr(graphs).encode()).hexdigest()

    def _warm_up(self) -> None:
        start = time.perf_counter()
        modules = torch.nn.ModuleList(method.packed for method in self.taken)
        warm_up(modules, max_tokens=self._config.scheduler_config.max_num_batched_tokens, dtype=self._dtype)
        self.warm_up_seconds = time.perf_counter() - start
