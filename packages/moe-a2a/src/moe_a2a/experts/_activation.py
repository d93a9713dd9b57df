"""What stands between an expert's two GEMMs. `csrc/activation.cuh` is the same for kernels."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mnnvl_memory.settings import choice

from . import _kernels

#: Values, and the derivatives there.
Sloped = tuple[Tensor, Tensor]


class Activation(NamedTuple):
    """A function of the gate, times a function of the up value.

    - "swiglu": `gate · sigmoid(alpha · gate) · (up + beta)`, with `gate` and `|up|` cut at `clamp`.
    - "geglu": `gelu(gate) · up`, with GELU in its tanh form.
    - "situ": `alpha · tanh(gate / alpha) · sigmoid(gate) · beta · tanh(up / beta)`.
    - "relu2": `max(up, 0)²`, with no gate.
    """

    kind: str = "swiglu"
    clamp: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0

    @classmethod
    def of(
        cls, kind: str = "swiglu", clamp: float | None = None, alpha: float = 1.0, beta: float = 0.0
    ) -> Activation:
        """From a layer's arguments, which it checks."""
        kind = choice("activation", kind, _kernels.ACTIVATIONS)
        it = cls(kind, math.inf if clamp is None else float(clamp), float(alpha), float(beta))
        if not it.clamp > 0:
            raise ValueError(f"activation_clamp must be positive or None, not {clamp}")
        if not math.isfinite(it.alpha + it.beta):
            raise ValueError(
                f"activation_alpha and activation_beta must be finite: {alpha}, {beta}"
            )
        if kind == "situ" and min(it.alpha, it.beta) <= 0:
            raise ValueError(
                "situ needs a positive activation_alpha and activation_beta, the bounds of gate "
                f"and up, not {alpha} and {beta}"
            )
        unused = {"swiglu": (), "situ": ("clamp",)}.get(kind, ("clamp", "alpha", "beta"))
        for name in unused:
            if getattr(it, name) != cls._field_defaults[name]:
                raise ValueError(f"the activation {kind} takes no activation_{name}")
        return it

    @property
    def is_gated(self) -> bool:
        return self.kind != "relu2"

    @property
    def code(self) -> int:
        """The kernels' `ActivationKind`."""
        return _kernels.ACTIVATIONS.index(self.kind)

    def mirror(self) -> _kernels.Activation:
        return _kernels.Activation(self.clamp, self.alpha, self.beta)

    def on_host(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """FP32 values for BF16 ones.

        Torch's functions give other last bits in a vector than in a loop's tail, so a value would
        depend on its place in the batch. BF16 has few enough values to look each of them up.
        """
        of_gate, of_up = _tables(self)
        values = _look_up(of_up, up)
        return values if gate is None else values.mul_(_look_up(of_gate, gate))

    def slopes_on_host(self, gate: Tensor, up: Tensor) -> tuple[Sloped, Sloped]:
        """Both functions and their derivatives, in FP32, at BF16 values."""
        of_gate, of_up = _tables(self)
        gate_slopes, up_slopes = _slope_tables(self)
        second = _look_up(of_up, up), _look_up(up_slopes, up)
        if not self.is_gated:
            return (up.new_ones(()), up.new_zeros(())), second
        return (_look_up(of_gate, gate), _look_up(gate_slopes, gate)), second


def _look_up(table: Tensor, values: Tensor) -> Tensor:
    return table.index_select(0, values.view(torch.uint16).int().flatten()).view(values.shape)


def _every_bfloat16() -> Tensor:
    return torch.arange(1 << 16, device="cpu").to(torch.uint16).view(torch.bfloat16).double()


@functools.lru_cache(maxsize=16)
def _tables(activation: Activation) -> tuple[Tensor, Tensor]:
    kind, clamp, alpha, beta = activation
    gate = up = _every_bfloat16()
    if kind == "swiglu":
        gate = gate.clamp(max=clamp)
        gate, up = gate * torch.sigmoid(alpha * gate), up.clamp(-clamp, clamp) + beta
    elif kind == "geglu":
        gate = functional.gelu(gate, approximate="tanh")
    elif kind == "situ":
        gate, up = alpha * torch.tanh(gate / alpha) * gate.sigmoid(), beta * torch.tanh(up / beta)
    else:
        up = up.clamp(min=0).square()
    return gate.float(), up.float()


@functools.lru_cache(maxsize=16)
def _slope_tables(activation: Activation) -> tuple[Tensor, Tensor]:
    kind, clamp, alpha, beta = activation
    value = _every_bfloat16()

    def gated(
        first: Tensor, first_slope: Tensor | int, z: Tensor, z_slope: Tensor | float
    ) -> Tensor:
        """The derivative of `first · sigmoid(z)`."""
        return z.sigmoid() * (first_slope + first * (-z).sigmoid() * z_slope)

    if kind == "swiglu":
        gate = gated(value, 1, alpha * value, alpha) * (value <= clamp)
        up = value.abs() <= clamp
    elif kind == "geglu":
        slope, square = 2 * math.sqrt(2 / math.pi), 0.044715 * value.square()
        gate = gated(value, 1, slope * value * (1 + square), slope * (1 + 3 * square))
        up = torch.ones_like(value)
    elif kind == "situ":
        gate_part, up_part = torch.tanh(value / alpha), torch.tanh(value / beta)
        gate, up = gated(alpha * gate_part, 1 - gate_part.square(), value, 1), 1 - up_part.square()
    else:
        gate, up = torch.zeros_like(value), 2 * value.clamp(min=0)
    return gate.float(), up.float()
