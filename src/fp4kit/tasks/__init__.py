"""Entry points for two GPU MODE leaderboard problems. Each takes the problem's `data` tuple, on any device."""

from fp4kit.tasks.leaderboard import mxfp4_mm, nvfp4_gemv

__all__ = ["mxfp4_mm", "nvfp4_gemv"]
