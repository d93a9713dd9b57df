"""One rank's SwiGLU experts, over rows that are grouped by expert."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mnnvl_memory import formats
from mnnvl_memory.devices import available_sms, lasting_word
from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.sizes import ceil_div

from ._gemm import gemm_for
from ._kernels import EXPERTS, THREADS, VECTOR_VALUES, ActivateArgs, Activation

_BLOCKS_PER_SM = 8
_MOST_OUTPUTS = 2**31 - 1
# Torch has one kernel for groups of up to 128 rows on average, and one for larger ones.
_LARGE_GROUP = 256


class SwiGlu(NamedTuple):
    """`gate · sigmoid(alpha · gate) · (up + beta)`, with `gate` and `|up|` cut at `clamp`."""

    clamp: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0
    #: The rows of `w13` alternate so many gate rows and up rows. None puts all gate rows first.
    run: int | None = None


class Experts:
    """Two grouped GEMMs with the activation between them, for up to `most_rows` rows a call.

    The weights are contiguous, and BF16 or block FP8 with scales. They are read anew in every call,
    so they may be changed in place. No call loads a kernel or waits for the device.
    """

    def __init__(
        self,
        w13: Tensor,
        w2: Tensor,
        w13_scale: Tensor | None,
        w2_scale: Tensor | None,
        activation: SwiGlu,
        most_rows: int,
    ) -> None:
        groups, self._hidden, self._width = w2.shape
        if most_rows * self._width > _MOST_OUTPUTS:
            raise ValueError(f"{most_rows} rows of {self._width} values are too many for one call")
        self.weights, self.activation = (w13, w2, w13_scale, w2_scale), activation
        self._run, self._most_rows = activation.run or self._width, most_rows
        with torch.inference_mode(False):
            #: The rows that each expert has computed. Its owner may zero it.
            self.load = w13.new_zeros(groups, dtype=torch.int64)
            #: What the activation is multiplied by: see `set_trusted`.
            self.gain = lasting_word(w13.device).view(torch.float32).fill_(1)

    def load_kernels(self) -> None:
        """Call this before the first call. A kernel that only reads the attributes needs none."""
        w13, w2, w13_scale, w2_scale = self.weights
        if not len(w13):
            return
        self._first, self._second = gemm_for(w13, w13_scale), gemm_for(w2, w2_scale)
        if w13.is_cuda:
            self._kernels = LoadedKernels(EXPERTS, w13.device)
            self._most_blocks = _BLOCKS_PER_SM * available_sms(w13.device)
            no_rows = w13.new_zeros(len(w13), dtype=torch.int32)
            for count in (1, min(_LARGE_GROUP * len(w13), self._most_rows)):
                shape = count, self._hidden // formats.BLOCK_FP8_SIZE
                scales = None if w13_scale is None else w13_scale.new_empty(shape)
                self(w13.new_empty(count, self._hidden), scales, no_rows)

    def set_trusted(self, trusted: bool) -> None:
        """Experts that are not trusted give NaN, in captured graphs too."""
        self.gain.fill_(1.0 if trusted else math.nan)

    def __call__(self, rows: Tensor, scales: Tensor | None, offsets: Tensor) -> Tensor:
        """A BF16 row for each of `rows`. Only those before the last offset are computed."""
        if not len(offsets):
            return rows.new_empty(len(rows), self._hidden, dtype=torch.bfloat16)
        inner = rows.new_empty(len(rows), self._width)
        inner_scales = None
        if scales is not None:
            inner_scales = scales.new_empty(len(rows), self._width // formats.BLOCK_FP8_SIZE)
        activate = self._activate if rows.is_cuda else self._activate_on_host
        activate(self._first(rows, scales, offsets), offsets, inner, inner_scales)
        return self._second(inner, inner_scales, offsets)

    def _activate(
        self, gate_and_up: Tensor, offsets: Tensor, output: Tensor, scales: Tensor | None
    ) -> None:
        args = ActivateArgs(
            gate_and_up=gate_and_up.data_ptr(),
            output=output.data_ptr(),
            output_scales=None if scales is None else scales.data_ptr(),
            offsets=offsets.data_ptr(),
            load=self.load.data_ptr(),
            gain=self.gain.data_ptr(),
            groups=len(offsets),
            width=self._width,
            run=self._run,
            activation=Activation(*self.activation[:3]),
        )
        if self._run % VECTOR_VALUES:
            kernel, tasks = "activate_singly", output.numel()
        else:
            kernel = "activate" if scales is None else "activate_to_fp8"
            tasks = output.numel() // VECTOR_VALUES
        blocks = min(ceil_div(tasks, THREADS), self._most_blocks)
        self._kernels.launch(kernel, args, blocks, THREADS)

    def _activate_on_host(
        self, gate_and_up: Tensor, offsets: Tensor, output: Tensor, scales: Tensor | None
    ) -> None:
        clamp, alpha, beta, _ = self.activation
        used = int(offsets[-1])
        gate, up = gate_and_up[:used].float().view(-1, 2, self._run).unbind(1)
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        values = self.gain * gate * torch.sigmoid(alpha * gate) * (up + beta)
        values = values.reshape(used, self._width)
        if scales is None:
            output[:used] = values
        else:
            output[:used], scales[:used] = formats.quantize_block_fp8(values)
        self.load += offsets.diff(prepend=offsets.new_zeros(1))
