"""`fp4kit.nn.Linear`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from fp4kit.backends.gates import Gate
from fp4kit.formats.checks import FLOAT_DTYPES, check_choice, check_shape, check_tensor, row_scale
from fp4kit.formats.spec import FORMATS, NVFP4, check_whole_blocks, format_named
from fp4kit.nn.fusion import Fusion
from fp4kit.nn.handover import WeightBuffer
from fp4kit.nn.packed import PackedModule, as_parameter
from fp4kit.ops.linear import linear
from fp4kit.ops.linear.checks import ACTIVATIONS
from fp4kit.ops.quantize import quantize
from fp4kit.ops.tensor import FP4Tensor

AWQ_FACTOR = "pre_quant_scale"  # This is ModelOpt's name. A layer without a factor has no such buffer.


class Linear(PackedModule):
    """`x @ weight.T + bias` with a frozen FP4 weight, prepared for whichever device the module is on.

    Args:
        weight: an `FP4Tensor`, `[out_features, in_features]`.
        bias: `[out_features]`. It becomes a parameter, unless it is one.
        activations: how `x` is quantized first, as in `fp4kit.linear`.
        input_scale: one positive number: the tensor scale for `activations="nvfp4"`. With other activations it is
            kept, and not used.
    """

    _OPERANDS: ClassVar[dict[str, str]] = {"weight": "input_scale"}
    bias: torch.nn.Parameter | None
    # These two tell `warm_up` of an owner that multiplies by the weight itself.
    _out_dtype: torch.dtype | None = None
    _gate: Gate | None = None

    def __init__(
        self,
        weight: FP4Tensor,
        bias: torch.Tensor | None = None,
        *,
        activations: str | None = None,
        input_scale: torch.Tensor | float | None = None,
    ) -> None:
        self._set_up(weight, bias, activations, input_scale)
        self._finalize()

    @classmethod
    def _filled(
        cls, weight: FP4Tensor, bias: torch.Tensor | None, activations: str | None, input_scale: torch.Tensor | None
    ) -> Linear:
        """A layer that is yet to be finalized, perhaps with its siblings."""
        layer = cls.__new__(cls)
        layer._set_up(weight, bias, activations, input_scale)
        return layer

    def _set_up(
        self,
        weight: FP4Tensor,
        bias: torch.Tensor | None,
        activations: str | None,
        input_scale: torch.Tensor | float | None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, FP4Tensor):
            raise TypeError(f"weight is a {type(weight).__name__}; expected an FP4Tensor, or use Linear.from_dense")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; expected [N, K]")
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            check_tensor("bias", bias, FLOAT_DTYPES, weight.device)
            check_shape("bias", bias.shape, (self.out_features,))
        if activations is not None:
            check_choice("activations", activations, ACTIVATIONS)
        if activations in FORMATS:
            check_whole_blocks("weight", self.in_features, FORMATS[activations])
        self.register_parameter("bias", as_parameter(bias))
        self._activations = activations
        self._is_w4a4 = activations == weight.format
        self._format = weight.format
        self._fusion: Fusion | None = None
        self._index = 0
        self._fill("weight", weight, input_scale)

    @classmethod
    def from_dense(
        cls,
        linear: torch.nn.Linear,
        format: str,
        *,
        recipe: str | None = None,
        tensor_scale: torch.Tensor | float | None = None,
        activations: str | None = None,
        input_scale: torch.Tensor | float | None = None,
    ) -> Linear:
        """Quantizes the weight of `linear` as `fp4kit.quantize` does, and copies its bias."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; expected a torch.nn.Linear")
        if linear.weight.is_meta:
            check_whole_blocks("linear.weight", linear.in_features, format_named(format))
            weight = WeightBuffer(linear.weight.shape, format, "meta").weight()
        else:
            weight = quantize(linear.weight, format, recipe=recipe, tensor_scale=tensor_scale)
        bias = linear.bias
        bias = None if bias is None else torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls(weight, bias, activations=activations, input_scale=input_scale).train(linear.training)

    @property
    def weight(self) -> FP4Tensor:
        return self._weight("weight")

    @property
    def activations(self) -> str | None:
        return self._activations

    @property
    def input_scale(self) -> torch.Tensor | None:
        return self._buffers["input_scale"]

    @property
    def _used_scale(self) -> torch.Tensor | None:
        return self._buffers["input_scale"] if self._activations == NVFP4.name else None

    @property
    def _bias(self) -> torch.Tensor | None:
        """`self.bias`, without the microsecond that `Module.__getattr__` takes. A parametrization moves it away."""
        parameters = self._parameters
        return parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401 (`get` would look both up)

    @property
    def _awq_factor(self) -> torch.Tensor | None:
        return self._buffers.get(AWQ_FACTOR)

    def _set_awq_factor(self, factor: torch.Tensor | None) -> Linear:
        """AWQ has divided each column of the weight by a factor, which the layer must give back to its input."""
        if factor is not None:
            check_tensor(AWQ_FACTOR, factor, FLOAT_DTYPES)
            check_shape(AWQ_FACTOR, factor.shape, (self.in_features,))
            # torch.export miscounts the buffers that come after a None.
            self._buffers = (
                {AWQ_FACTOR: None} | self._buffers | {AWQ_FACTOR: factor.detach().to(self._device, copy=True)}
            )
        return self

    def _scaled(self, x: torch.Tensor) -> torch.Tensor:
        factor = self._awq_factor
        if factor is None:
            return x
        check_tensor("x", x, FLOAT_DTYPES, factor.device)
        check_shape("x", x.shape, (*x.shape[:-1], self.in_features))  # A single column would broadcast.
        return (x * factor).to(x.dtype)

    def _dense_weight(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight of a `torch.nn.Linear` that computes the same."""
        factor = self._awq_factor
        return self.weight.dequantize(dtype) if factor is None else self.weight.dequantize().mul_(factor).to(dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if AWQ_FACTOR in self._buffers:
            x = self._scaled(x)  # It is a new tensor, so no result that siblings share can be taken for it.
        if self._fusion is not None and (result := self._fusion.take(self._index, x)) is not None:
            return result
        if self._activations is None:  # Keywords cost host time.
            return linear(x, self._weight("weight"), self._bias)
        weight = self._weight("weight")
        return linear(x, weight, self._bias, activations=self._activations, input_scale=self._used_scale)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"format={self._format!r}, activations={self._activations!r}"
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        result = super().load_state_dict(state_dict, strict, assign)
        if self._fusion is not None:
            self._fusion.finalize()  # The load was for this layer alone, so no sibling's turn is to come.
        return result

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A factor is taken even if the layer had none: the codes mean nothing without it."""
        factor = state_dict.get(prefix + AWQ_FACTOR)
        if isinstance(factor, torch.Tensor) and factor.dtype in FLOAT_DTYPES and self._awq_factor is None:
            self._set_awq_factor(factor.new_ones(self.in_features))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the parent's hook takes up its siblings again. A layer that is copied alone stays alone."""
        return super().__getstate__() | {"_fusion": None}

    def _checked_input_scale(self, name: str, scale: torch.Tensor | float, device: torch.device) -> torch.Tensor:
        return row_scale("input_scale", scale, (1, 1), device).detach().reshape(())

    def _fill(self, name: str, weight: FP4Tensor, input_scale: torch.Tensor | float | None) -> None:
        super()._fill(name, weight, input_scale)
        if self._fusion is not None:
            self._fusion.release()

    def _finalize(self) -> None:
        if self._fusion is None:
            super()._finalize()
        else:
            self._fusion.finalize_after(self)


Linear.__module__ = "fp4kit.nn"
