"""Humming (PyPI's `humming-kernels`), the fastest other FP4 library on Hopper. It is timed where it is installed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import json
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from fp4kit import FP4Tensor
from fp4kit.bench.measure import each_row_within, measure, progress
from fp4kit.bench.results import Timing
from fp4kit.bench.timing import cold_copies, synchronize

# Only wide enough to tell a product from garbage: Humming makes no promise like our contract.
BOUND = 0.03
FP8_BOUND = 0.1

WEIGHT_CONFIGS = {"mxfp4": {"quant_method": "mxfp4"}, "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"}}
PAD_N = 256
PAD_K = 128


def available(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("humming") is not None


@dataclass(frozen=True)
class Setting:
    tuning: str  # Humming's JSON description of a kernel.
    input_pdl: bool  # Whether its kernel that rounds the activations is a programmatic dependent launch.


class Humming:
    """One plain `[N, K]` weight in Humming's layout. It is repacked on first use, where a failure can be reported."""

    def __init__(self, weight: FP4Tensor, dtype: torch.dtype, *, fp8: bool = False) -> None:
        self.weight = weight
        self.dtype = dtype
        self.fp8 = fp8
        self._layer: Any = None
        self._copies: list[dict[str, torch.Tensor]] = []

    def time(self, x: torch.Tensor, expected: torch.Tensor) -> Timing:
        """The better of its default and its PDL setting. `expected` is the product with unrounded activations."""
        check = each_row_within(expected, FP8_BOUND if self.fp8 else BOUND)
        timings = [measure(functools.partial(self._calls, x, pdl), x.device, check) for pdl in (False, True)]
        return min(timings, key=lambda timing: (timing.problem is not None, timing.us or 0.0))

    def release(self) -> None:
        """Frees the copies that keep the weight cold."""
        self._copies = []

    def setting(self, m: int, pdl: bool) -> Setting:
        """The kernel that Humming's own heuristic picks for `m` rows."""
        from humming.tune import get_heuristics_config

        ranges = get_heuristics_config(self._repacked().humming_config)
        tuning = next(tuning for above, up_to, tuning in ranges if above < m <= up_to)
        return Setting(json.dumps({**tuning, "use_pdl": True} if pdl else tuning), pdl and self.fp8)

    def run_once(self, m: int, setting: Setting) -> None:
        x = torch.zeros(m, self.weight.shape[1], dtype=self.dtype, device=self.weight.device)
        self._bind(x, setting, dict(self._repacked().named_parameters()))()

    def _calls(self, x: torch.Tensor, pdl: bool) -> list[Callable[[], torch.Tensor]]:
        if not self._copies:
            tensors = dict(self._repacked().named_parameters())
            count = cold_copies(self.weight.nbytes, x.device)
            self._copies = [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(count)]
        setting = self.setting(len(x), pdl)
        return [self._bind(x, setting, tensors) for tensors in self._copies]

    def _bind(self, x: torch.Tensor, setting: Setting, tensors: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
        """What `HummingLayer.forward` calls, with any copy of the layer's tensors."""
        from humming.forward import humming_forward

        layer = self._repacked()
        return functools.partial(
            humming_forward,
            layer.humming_config,
            inputs=x,
            locks=layer.locks,
            tuning_config=setting.tuning,
            use_pdl=setting.input_pdl or None,
            **tensors,
        )

    def _repacked(self) -> Any:
        if self._layer is not None:
            return self._layer
        from humming.layer import HummingLayer

        codes, scales = self.weight.to_packed()
        tensors = {"weight": codes, "weight_scale": scales}
        if self.weight.format == "nvfp4":
            tensor_scale = self.weight.tensor_scale
            tensors["weight_scale"] = scales.view(torch.float8_e4m3fn)
            tensors["weight_scale_2"] = torch.ones(1) if tensor_scale is None else tensor_scale.reshape(1)
        layer = HummingLayer(
            shape_n=self.weight.shape[0],
            shape_k=self.weight.shape[1],
            weight_config=dict(WEIGHT_CONFIGS[self.weight.format]),
            input_config={"dtype": "float8e4m3"} if self.fp8 else None,
            pad_n_to_multiple=PAD_N,
            pad_k_to_multiple=PAD_K,
            torch_dtype=self.dtype,
        ).to(self.weight.device)
        layer.load_from_tensors(tensors)
        layer.transform()
        self._layer = layer
        return layer


def precompile(uses: Sequence[tuple[Humming, Iterable[int]]]) -> None:
    """Compiles each peer's kernels for its numbers of rows, on all cores, before anything is timed.

    A kernel takes seconds. Threads are enough, because Humming hands each to a compiler process. Failures are
    ignored here: the same call fails again when it is timed, and is reported then.
    """
    if not uses:
        return
    progress.info("Compiling Humming's kernels")
    device = uses[0][0].weight.device
    with contextlib.suppress(Exception):
        # It loads its native modules on first use, which is not safe from several threads.
        importlib.import_module("humming.ops").get_stream_k_locks_numel(device)

    def kernels_of(peer: Humming, sizes: Iterable[int]) -> dict[Setting, int]:
        with contextlib.suppress(Exception), torch.cuda.device(device):
            return {peer.setting(m, pdl): m for m in sizes for pdl in (False, True)}
        return {}

    def compile_one(peer: Humming, m: int, setting: Setting) -> None:
        with contextlib.suppress(Exception), torch.cuda.device(device):
            peer.run_once(m, setting)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        planned = [(peer, pool.submit(kernels_of, peer, sizes)) for peer, sizes in uses]
        for peer, kernels in planned:
            for setting, m in kernels.result().items():
                pool.submit(compile_one, peer, m, setting)
    synchronize(device)
