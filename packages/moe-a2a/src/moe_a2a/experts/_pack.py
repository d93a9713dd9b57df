"""Experts' weights as a caller hands them over."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class MoEWeightPack:
    """Some experts' weights, as a checkpoint stores them. Every tensor is `[experts, ...]`.

    BF16 and block FP8 need no `format`. The others are "channel_fp8", "tensor_fp8", "mxfp4",
    "int4" and "nvfp4". A 4-bit matrix is uint8 and half as deep, with the earlier value in the low
    half of each byte.

    Attributes:
        w13: `[experts, 2 * intermediate, hidden]`, gate rows first; without a gate, the up rows.
        w2: `[experts, hidden, intermediate]`.
        w13_scale: Multipliers for `w13`, in the format's shape. `w2_scale` is the same for `w2`.
        w13_bias: BF16, one value per row of `w13`. `w2_bias` is the same for `w2`.
        w13_global_scale: NVFP4's FP32 multipliers for gate and up, `[experts, 2]`.
        w2_global_scale: The same for `w2`, `[experts]`.
        gate_run: The rows of `w13`, with their scales and bias, alternate so many gate rows and
            up rows. None puts all gate rows first.
    """

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    _: dataclasses.KW_ONLY
    format: str | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    w13_global_scale: Tensor | None = None
    w2_global_scale: Tensor | None = None
    gate_run: int | None = None

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that were given, by name."""
        return {name: it for name, it in vars(self).items() if name[0] == "w" and it is not None}

    def select(self, experts: slice) -> MoEWeightPack:
        """A pack of views of some of the experts."""
        return self._map(lambda it: it[experts])

    def to(self, device: torch.device | str, *, copy: bool = False) -> MoEWeightPack:
        return self._map(lambda it: it.to(device, copy=copy))

    def __getitem__(self, index: int | slice) -> Any:
        """A pack unpacks as `w13, w2, w13_scale, w2_scale`, if those are all that it holds."""
        first = {name: getattr(self, name) for name in self.__match_args__}
        given = {name for name, it in vars(self).items() if it is not None}
        if others := sorted(given - {"format", *first}):
            raise TypeError(f"four tensors would leave out this pack's {', '.join(others)}")
        return tuple(first.values())[index]

    def _replace(self, **changes: Any) -> MoEWeightPack:
        return dataclasses.replace(self, **changes)

    def _map(self, change: Callable[[Tensor], Tensor]) -> MoEWeightPack:
        return self._replace(**{name: change(it) for name, it in self.tensors().items()})
