"""What calibration remembers of the tokens that a matrix multiplies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

_FEWEST_TOKENS = 64
_SHRINKAGE = 0.1
_DAMPING = 0.01


class NotCalibratedError(Exception):
    """The statistics cannot be used. The message says why."""


@contextlib.contextmanager
def _bfloat16_products() -> Iterator[None]:
    """A CPU that can multiply bfloat16 then does so, several times as fast, and still sums in float32."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


def relative_to(states: torch.Tensor) -> torch.Tensor:
    """A factor for each token, under which its error counts relative to its `states`, as it does after a norm.

    Without it, the few tokens with massive activations would decide the fit. The floor keeps tiny ones from doing so.
    """
    norms: torch.Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return norms.maximum(norms.median() / 2).reciprocal().masked_fill_(norms == 0, 0)


class Statistics:
    """Sums over the inputs x of a matrix, in a model whose earlier matrices are quantized: x x^T, and x drift^T."""

    def __init__(self, k: int, device: torch.device) -> None:
        self._tokens = 0
        self._hessian = torch.zeros((k, k), device=device, dtype=torch.float32)
        # One sum for each half of the tokens. What the two disagree on is the sample's noise.
        self.drifts: torch.Tensor | None = None
        self.amax = self._hessian.new_zeros(())

    def add(self, x: torch.Tensor, drift: torch.Tensor | None, factors: torch.Tensor | None = None) -> None:
        """`drift` is what the dense model has at each of the tokens `x`, less what this one has."""
        if not len(x):
            return
        x = x.to(self._hessian)
        self._tokens += len(x)
        self.amax = self.amax.maximum(x.abs().amax())
        if factors is not None:
            x, drift = x * factors.to(x), None if drift is None else drift * factors.to(drift)
        with _bfloat16_products() if x.is_cpu else contextlib.nullcontext():
            self._hessian.addmm_(x.T, x)
            if drift is not None:
                self._add_drift(x, drift.to(x))

    def _add_drift(self, x: torch.Tensor, drift: torch.Tensor) -> None:
        """A half is consecutive tokens, since neighbours in a text are too alike to check each other."""
        if self.drifts is None:
            self.drifts = x.new_zeros((2, x.shape[1], drift.shape[1]))
        middle = (len(x) + self._tokens % 2) // 2  # The halves take turns to get an odd token.
        self.drifts[0].addmm_(x[:middle].T, drift[:middle])
        self.drifts[1].addmm_(x[middle:].T, drift[middle:])

    def energy(self, change: torch.Tensor) -> torch.Tensor:
        """The sum over the tokens of the squares of `x @ change`."""
        return (change * (self._hessian @ change)).sum()

    def shrunk_hessian(self) -> torch.Tensor:
        """Other text has other correlations, so the sample's are discounted, and the more so the fewer its tokens."""
        if self._tokens < _FEWEST_TOKENS:
            raise NotCalibratedError(f"fewer than {_FEWEST_TOKENS} tokens reached it")
        if not all(each.isfinite().all() for each in (self._hessian, self.drifts) if each is not None):
            raise NotCalibratedError("its activations hold NaN or Inf")
        hessian = self._hessian.clone()
        diagonal = hessian.diagonal()
        diagonal += (_SHRINKAGE + len(hessian) / self._tokens) * diagonal + _DAMPING * diagonal.mean()
        return hessian
