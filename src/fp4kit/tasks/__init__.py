"""Entry points for GPU MODE leaderboard problems. Each takes the problem's `data` tuple, on any device.

They are thin adapters from a problem's operands to `linear`, which copy nothing and keep nothing between calls.
"""

from fp4kit.tasks.dual_gemm import nvfp4_dual_gemm
from fp4kit.tasks.gemm import nvfp4_gemm
from fp4kit.tasks.gemv import nvfp4_gemv
from fp4kit.tasks.group_gemm import nvfp4_group_gemm
from fp4kit.tasks.mm import mxfp4_mm

__all__ = ["mxfp4_mm", "nvfp4_dual_gemm", "nvfp4_gemm", "nvfp4_gemv", "nvfp4_group_gemm"]
