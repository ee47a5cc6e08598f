from __future__ import annotations
from fp4kit.backends.cuda.plans import *
from fp4kit.backends.interface import *
def choose_plan(p, chip):
    if p.m <= 16:
        if p.m == 1 and isinstance(p.x, Packed) and p.x.format == p.weight.format and p.weight.code_layout.key != "tiled" and p.x.code_layout.key != "tiled":
            return GemvPlan(64, 2, 4)
        return SkinnyPlan(2, (p.m + 7) // 8, 1, 4, 2 if p.k > 1024 else 1, 1, 1, p.activations in ("fp8", "nvfp4"))
    fp8 = p.weight.scale_layout.spread <= 11 and (p.activations in ("fp8", "mxfp4")) and p.out.dtype == torch.bfloat16
    return GemmPlan(FP8 if fp8 else exact_arithmetic(p), 2, 1, 64, 4, split=2 if p.k > 1024 and p.m < 100 else 1, sharing=2 if p.m > 200 else 1)
