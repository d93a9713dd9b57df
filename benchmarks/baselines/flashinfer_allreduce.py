"""FlashInfer's fused all-reduce, with the buffers that its "trtllm" workspace would have."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import torch
import tvm_ffi
from torch import Tensor

from allreduce_fusion import AllReduceFusionPattern
from mnnvl_memory.devices import available_sms
from mnnvl_memory.local import RankContext

_PATTERN = AllReduceFusionPattern.kARResidualRMSNorm


class FlashInferAllReduce:
    """For all ranks, whose rows `x` holds as `[ranks, tokens, hidden]`."""

    def __init__(self, folder: Path, x: Tensor, one_shot: bool) -> None:
        self.module = tvm_ffi.load_module(str((folder / "allreduce.so").resolve()))
        self.x, self.one_shot = x, one_shot
        ranks, size = len(x), x.nbytes
        self.buffers = (
            *x.new_zeros(ranks, size, dtype=torch.uint8),
            *x.new_zeros(ranks, ranks * 1024, dtype=torch.int32),
            *x.new_full((ranks, 3 * size // 2), -0.0),
        )
        self.controls = [torch.tensor([0, 0, 0, size, 0]).int().cuda() for _ in range(ranks)]
        self.tables = [
            torch.tensor([it.data_ptr() for it in (*self.buffers, own)]).cuda()
            for own in self.controls
        ]

    def step(
        self,
        context: RankContext,
        residual_in: Tensor,
        residual_out: Tensor,
        norm_out: Tensor,
        rms_gamma: Tensor,
        rms_eps: float,
    ) -> Callable[[], object]:
        (ranks, tokens, hidden), rank = self.x.shape, context.rank
        os.environ["LANE_SMS"] = str(available_sms(context.device))
        # PDL on, completion triggered at the end and FP32 sums, like ours.
        arguments = (
            *(self.x[rank], ranks, rank, tokens, hidden, self.tables[rank]),
            *(True, self.one_shot, True, True, _PATTERN, None),
            *(residual_in, residual_out, norm_out, None, None),
            *(rms_gamma, rms_eps, None, None, None, None),
        )
        return lambda: self.module.trtllm_allreduce_fusion(*arguments)
