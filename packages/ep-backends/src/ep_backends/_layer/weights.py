"""The weights of a layer's experts, and their checks."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mnnvl_memory.formats import BLOCK_FP8_SIZE

_FP8 = torch.float8_e4m3fn


class MoEWeightPack(NamedTuple):
    """Some experts' weights: BF16, or float8_e4m3fn with an FP32 multiplier for each 128 × 128.

    Attributes:
        w13: `[experts, 2 * intermediate, hidden]`, gate rows first.
        w2: `[experts, hidden, intermediate]`.
        w13_scale: `[experts, 2 * intermediate / 128, hidden / 128]`.
        w2_scale: `[experts, hidden / 128, intermediate / 128]`.
    """

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None


class ExpertShape(NamedTuple):
    """What all experts of a layer have in common."""

    hidden: int
    intermediate: int
    dtype: torch.dtype

    @classmethod
    def of(cls, weights: MoEWeightPack, hidden: int) -> ExpertShape:
        """As `w2` has it. `check` compares the rest."""
        w2 = getattr(weights, "w2", None)
        if not isinstance(w2, Tensor):
            raise TypeError(f"weights must be an MoEWeightPack of tensors, not {type(weights)}")
        if w2.dtype not in (torch.bfloat16, _FP8):
            raise TypeError(f"the weights must be bfloat16 or float8_e4m3fn, not {w2.dtype}")
        if w2.dim() != 3 or not w2.shape[2]:
            raise ValueError(f"w2 must be [experts, hidden, intermediate], not {list(w2.shape)}")
        if w2.dtype == _FP8 and (hidden % BLOCK_FP8_SIZE or w2.shape[2] % BLOCK_FP8_SIZE):
            raise ValueError(
                f"block FP8 needs hidden and intermediate sizes that divide by {BLOCK_FP8_SIZE}, "
                f"not {hidden} and {w2.shape[2]}"
            )
        return cls(hidden, w2.shape[2], w2.dtype)

    @property
    def is_fp8(self) -> bool:
        return self.dtype == _FP8

    def check(self, weights: MoEWeightPack, experts: int) -> list[Tensor]:
        """The tensors of `weights`, detached, if they are so many experts of this shape."""
        hidden, inner, dtype = self
        wanted = {"w13": (dtype, 2 * inner, hidden), "w2": (dtype, hidden, inner)}
        for name, (_, rows, columns) in list(wanted.items()):
            if self.is_fp8:
                blocks = rows // BLOCK_FP8_SIZE, columns // BLOCK_FP8_SIZE
                wanted[f"{name}_scale"] = (torch.float32, *blocks)
            elif getattr(weights, f"{name}_scale", None) is not None:
                raise ValueError(f"bfloat16 weights take no {name}_scale")
        tensors = []
        for name, (kind, *matrix) in wanted.items():
            tensor, shape = getattr(weights, name, None), [experts, *matrix]
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a {kind} tensor {shape}, not {tensor!r}")
            if (tensor.dtype, list(tensor.shape)) != (kind, shape):
                raise ValueError(
                    f"{name} must be {kind} {shape}, not {tensor.dtype} {list(tensor.shape)}"
                )
            tensors.append(tensor.detach())
        return tensors
