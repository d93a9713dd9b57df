"""Real expert maths on seeded weights: SwiGLU feed-forward networks."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .. import MoEWeightPack, quantize_experts

#: The relative error that rounding each step to BF16 explains, with room to spare.
BF16_TOLERANCE = 0.02
#: Likewise, where the operands of both GEMMs are block FP8.
FP8_TOLERANCE = 0.1


def _swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


@dataclass(frozen=True)
class SeededExperts:
    """All experts of a layer. Any rank can make the weights of any expert."""

    hidden_size: int
    expert_size: int
    dtype: torch.dtype
    device: torch.device
    #: Whether `pack` quantises the weights. The reference never does.
    block_fp8: bool = False

    @property
    def tolerance(self) -> float:
        return FP8_TOLERANCE if self.block_fp8 else BF16_TOLERANCE

    def weights(self, expert: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator(self.device).manual_seed(expert)
        hidden, inner = self.hidden_size, self.expert_size
        up = torch.randn(2 * inner, hidden, generator=generator, device=self.device) / hidden**0.5
        down = torch.randn(hidden, inner, generator=generator, device=self.device) / inner**0.5
        return up.to(self.dtype), down.to(self.dtype)

    def pack(self, ids: range) -> MoEWeightPack:
        hidden, inner = self.hidden_size, self.expert_size
        w13 = torch.empty(len(ids), 2 * inner, hidden, dtype=self.dtype, device=self.device)
        w2 = w13.new_empty(len(ids), hidden, inner)
        for index, expert in enumerate(ids):
            w13[index], w2[index] = self.weights(expert)
        pack = MoEWeightPack(w13, w2)
        return quantize_experts(pack, "block_fp8") if self.block_fp8 else pack

    def reference(self, rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The whole layer in one process, in FP32."""
        output = torch.zeros_like(rows, dtype=torch.float32)
        for expert in ids.unique().tolist():
            token, pick = (ids == expert).nonzero(as_tuple=True)
            up, down = (it.float() for it in self.weights(expert))
            output[token] += (
                _swiglu(rows[token].float() @ up.T) @ down.T * weights[token, pick, None]
            )
        return output


class GroupedMmExperts:
    """One rank's experts, as two grouped GEMMs."""

    def __init__(self, experts: SeededExperts, ids: range) -> None:
        if experts.hidden_size % 8 or experts.expert_size % 8:
            raise ValueError("torch's grouped GEMM needs hidden and expert sizes that divide by 8")
        weights = experts.pack(ids)
        self._up, self._down = weights.w13.mT, weights.w2.mT

    def __call__(self, rows: Tensor, offsets: Tensor) -> Tensor:
        inner = _swiglu(functional.grouped_mm(rows, self._up, offs=offsets))
        return functional.grouped_mm(inner, self._down, offs=offsets)


def relative_error(got: Tensor, wanted: Tensor) -> float:
    """The largest error of any token, relative to that token's norm."""
    return float(((got.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
