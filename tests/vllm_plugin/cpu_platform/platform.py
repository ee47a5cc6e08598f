"""vLLM's CPU platform, without its compiled library and without Triton."""

import os
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

# On a processor with AMX, vLLM would choose kernels of that library.
torch.cpu._is_amx_tile_supported = lambda: False


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True  # The other runner is written in Triton.

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        # vLLM inspects each architecture in a new interpreter, lest it start CUDA. That takes longer than a test.
        registry._run_in_subprocess = lambda inspect: inspect()

    @classmethod
    def check_and_update_config(cls, config):
        compilation = config.compilation_config
        mode, backend = compilation.mode, compilation.backend
        config.parallel_config.worker_cls = f"{__package__}.worker.Worker"
        config.kernel_config.enable_jit_warmup = False  # It tries every kind of sampling.
        compilation.custom_ops = ["none"]
        # These passes rewrite calls of CUDA operators.
        compilation.pass_config.fuse_act_quant = compilation.pass_config.fuse_norm_quant = False
        with mock.patch("vllm.triton_utils.HAS_TRITON", True), mock.patch.dict(os.environ):
            super().check_and_update_config(config)
        # A GPU splits the graph at each attention, and caches the pieces. vLLM's CPU platform would do neither.
        compilation.mode, compilation.backend, compilation.compile_sizes = mode, backend, []
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
