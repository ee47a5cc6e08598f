"""Modules whose weights stay packed. Only the names in `__all__` are public."""

from fp4kit.nn.experts import Experts
from fp4kit.nn.linear import Linear

__all__ = ["Experts", "Linear"]
