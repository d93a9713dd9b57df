"""DeepGEMM's Mega MoE. It takes quantised rows, so one more kernel stages its input."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import deep_gemm
import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_backends import MoEWeightPack
from mnnvl_memory.devices import available_sms

from ..workload import Shape, Workload

Step = Callable[[], Tensor]


@triton.jit
def _stage(
    x, ids, weights, rows, scales, their_ids, their_weights, scale_row, scale_column,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr,
):  # fmt: skip
    token, blocks = tl.program_id(0), tl.program_id(1) * 8 + tl.arange(0, 8)
    places = token * HIDDEN + blocks[:, None] * 128 + tl.arange(0, 128)
    values = tl.load(x + places).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(rows + places, (values * (1 / scale)[:, None]).to(rows.dtype.element_ty))
    tl.store(scales + token * scale_row + blocks * scale_column, scale)
    if tl.program_id(1) == 0:
        picks, exists = token * TOP_K + tl.arange(0, 32), tl.arange(0, 32) < TOP_K
        tl.store(their_ids + picks, tl.load(ids + picks, exists), exists)
        tl.store(their_weights + picks, tl.load(weights + picks, exists), exists)


def _operand(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """It takes MXFP4's exponents four to a word, with the rows varying fastest."""
    if values.dtype != torch.uint8:
        return values, scales
    return values.view(torch.int8), scales.view(torch.int32).mT.contiguous().mT


class MegaMoE:
    """All ranks' block-FP8 or MXFP4 weights, and their buffers."""

    def __init__(self, shape: Shape, packs: Sequence[MoEWeightPack]) -> None:
        self.shape, self.expert_size = shape, packs[0].w13.shape[1] // 2
        self.mma_type = "fp8xfp4" if packs[0].format == "mxfp4" else "fp8xfp8"
        self.weights = [
            deep_gemm.transform_weights_for_mega_moe(
                _operand(it.w13, it.w13_scale), _operand(it.w2, it.w2_scale)
            )
            for it in packs
        ]

    def make_room(self, tokens: int) -> None:
        """Call this before the ranks start."""
        shape = self.shape
        self.capacity = deep_gemm.align(tokens, deep_gemm._C.get_token_alignment_for_mega_moe())
        sizes = shape.ranks, shape.experts, self.capacity, shape.top_k, shape.hidden
        size, self.views_of = deep_gemm._C.get_symm_buffer_size_for_mega_moe(
            *sizes, self.expert_size, self.mma_type, "swiglu", 0
        )
        self.buffers = [torch.zeros(size, dtype=torch.int8, device="cuda") for _ in self.weights]

    def steps(self, work: Workload) -> tuple[Step, Step]:
        """The layer with its staging, and the layer alone on what was staged last."""
        shape, rank = self.shape, work.context.rank
        if os.environ.get("LANE_SMS") != str(sms := available_sms(work.context.device)):
            raise ValueError(f"a lane has {sms} SMs: set LANE_SMS to that")
        inputs = self.views_of(self.buffers[rank])[:4]
        space = SimpleNamespace(
            buffer=self.buffers[rank],
            handle=SimpleNamespace(buffer_ptrs=[it.data_ptr() for it in self.buffers]),
            group=SimpleNamespace(rank=lambda: rank),
            num_max_tokens_per_rank=self.capacity,
            num_experts=shape.experts,
            num_topk=shape.top_k,
        )

        def layer() -> Tensor:
            deep_gemm.fp8_fp4_mega_moe(work.output, *self.weights[rank], space)
            return work.output

        def staged_layer() -> Tensor:
            arguments = *work.batch, *inputs, *inputs[1].stride(), shape.hidden, shape.top_k
            _stage[work.tokens, shape.hidden // 1024](*arguments)
            return layer()

        return staged_layer, layer
