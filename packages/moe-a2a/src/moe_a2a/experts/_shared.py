"""The expert that every rank holds and every token passes."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from mnnvl_memory import formats
from mnnvl_memory.devices import available_sms
from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.sizes import ceil_div

from ._experts import Experts
from ._kernels import BLOCKS_PER_SM, EXPERTS, THREADS, VECTOR_VALUES, AddArgs, StageArgs
from ._spec import ExpertSpec


class SharedExpert:
    """One expert for a rank's own tokens, up to `most_tokens` a call. See `Experts`."""

    def __init__(self, spec: ExpertSpec, tensors: Mapping[str, Tensor], most_tokens: int) -> None:
        self._expert = Experts(spec, tensors, most_tokens)
        self.spec, self.tensors = spec, self._expert.tensors
        self.gain = self._expert.gain

    def load_kernels(self) -> None:
        """Call this before the first `add_to`."""
        self._expert.load_kernels()
        if (device := self._expert.device).type == "cuda":
            self._kernels = LoadedKernels(EXPERTS, device)
            self._most_blocks = BLOCKS_PER_SM * available_sms(device)

    def set_trusted(self, trusted: bool) -> None:
        self._expert.set_trusted(trusted)

    def add_to(self, output: Tensor, x: Tensor, weights: Tensor | None) -> None:
        """Add the expert's rows for `x` to `output`, each times its FP32 weight if there are any.

        All three are contiguous, and `x` is aligned to 16 bytes.
        """
        if not len(x):
            return
        if not x.is_cuda:
            with own_arithmetic(x.device):
                self._add_on_host(output, x, weights)
            return
        rows, scales = self._expert.empty_rows(*x.shape) if self.spec.row_format else (x, None)
        offsets = x.new_empty(1, dtype=torch.int32)
        stage = StageArgs(x.data_ptr(), None, None, offsets.data_ptr(), len(x), x.shape[1])
        if scales is not None:
            stage.rows, stage.scales = rows.data_ptr(), scales.data_ptr()
        blocks = min(ceil_div(x.numel(), THREADS * VECTOR_VALUES), self._most_blocks)
        self._kernels.launch("stage_shared", stage, 1 if scales is None else blocks, THREADS)
        result = self._expert(rows, scales, offsets)
        by_token = None if weights is None else weights.data_ptr()
        add = AddArgs(output.data_ptr(), result.data_ptr(), by_token, len(x), x.shape[1])
        self._kernels.launch("add_shared", add, blocks, THREADS)

    def _add_on_host(self, output: Tensor, x: Tensor, weights: Tensor | None) -> None:
        rows, scales = formats.quantize_block_fp8(x) if self.spec.row_format else (x, None)
        result = self._expert(rows, scales, x.new_full((1,), len(x), dtype=torch.int32)).float()
        if weights is not None:
            result *= weights.view(-1, 1)
        output.copy_(result.add_(output))
