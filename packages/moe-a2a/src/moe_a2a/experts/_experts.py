"""One rank's experts, over rows that are grouped by expert."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from mnnvl_memory import formats
from mnnvl_memory.counters import DeviceCounts
from mnnvl_memory.devices import available_sms, lasting_word
from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.sizes import ceil_div

from ._gemm import gemm_for
from ._kernels import BLOCKS_PER_SM, EXPERTS, MOST_VALUES, THREADS, VECTOR_VALUES, ActivateArgs
from ._spec import ExpertSpec

# Torch has one kernel for groups of up to 128 rows on average, and one for larger ones.
_LARGE_GROUP = 256


class Experts:
    """Two grouped GEMMs with the activation between them, for up to `most_rows` rows a call.

    `tensors` are contiguous, and as `spec.check` gives them. They are read anew in every call, so
    they may be changed in place. No call loads a kernel or waits for the device.
    """

    def __init__(self, spec: ExpertSpec, tensors: Mapping[str, Tensor], most_rows: int) -> None:
        self._hidden, self._width = spec.hidden, spec.intermediate
        if most_rows * self._width > MOST_VALUES:
            raise ValueError(f"{most_rows} rows of {self._width} values are too many for one call")
        self.spec, self.tensors, self.device = spec, dict(tensors), tensors["w13"].device
        self._run, self._most_rows = spec.gate_run or self._width, most_rows
        #: The rows that each expert has computed, and their tensor. Its owner may zero them.
        self.counts = DeviceCounts(self.device, len(tensors["w13"]))
        self.load = self.counts.tensor
        with torch.inference_mode(False):
            #: What the activation is multiplied by: see `set_trusted`.
            self.gain = lasting_word(self.device).view(torch.float32).fill_(1)

    def load_kernels(self) -> None:
        """Call this before the first call. A kernel that only reads the attributes needs none."""
        spec, groups = self.spec, len(self.load)
        if not groups:
            return
        rows = torch.float8_e4m3fn if spec.row_format else torch.bfloat16
        self._first, self._second = (gemm_for(it, rows) for it in spec.matrices(self.tensors))
        if self.device.type != "cuda":
            return
        self._kernels = LoadedKernels(EXPERTS, self.device)
        self._most_blocks = BLOCKS_PER_SM * available_sms(self.device)
        ending = "_to_fp8" if spec.row_format else "_singly" if self._run % VECTOR_VALUES else ""
        self._values_per_task = 1 if ending == "_singly" else VECTOR_VALUES
        self._kernel, self._activation = spec.activation.kind + ending, spec.activation.mirror()
        no_rows = self.load.new_zeros(groups, dtype=torch.int32)
        for count in (1, min(_LARGE_GROUP * groups, self._most_rows)):
            self(*self.empty_rows(count, self._hidden), no_rows)

    def set_trusted(self, trusted: bool) -> None:
        """Experts that are not trusted give NaN, in captured graphs too."""
        self.gain.fill_(1.0 if trusted else math.nan)

    def empty_rows(self, count: int, width: int) -> tuple[Tensor, Tensor | None]:
        """Room for a GEMM's input, and for its scales if it has any."""
        if self.spec.row_format is None:
            return self.gain.new_empty(count, width, dtype=torch.bfloat16), None
        rows = self.gain.new_empty(count, width, dtype=torch.float8_e4m3fn)
        return rows, self.gain.new_empty(count, width // formats.BLOCK_FP8_SIZE)

    def __call__(self, rows: Tensor, scales: Tensor | None, offsets: Tensor) -> Tensor:
        """A BF16 row for each of `rows`. Only those before the last offset are computed."""
        if not len(offsets):
            return rows.new_empty(len(rows), self._hidden, dtype=torch.bfloat16)
        inner, inner_scales = self.empty_rows(len(rows), self._width)
        if rows.is_cuda:
            self._activate(self._first(rows, scales, offsets), offsets, inner, inner_scales)
            return self._second(inner, inner_scales, offsets)
        with own_arithmetic(self.device):
            self._activate_on_host(self._first(rows, scales, offsets), offsets, inner, inner_scales)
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
            activation=self._activation,
        )
        tasks = output.numel() // self._values_per_task
        blocks = min(ceil_div(tasks, THREADS), self._most_blocks)
        self._kernels.launch(self._kernel, args, blocks, THREADS)

    def _activate_on_host(
        self, gate_and_up: Tensor, offsets: Tensor, output: Tensor, scales: Tensor | None
    ) -> None:
        activation, used = self.spec.activation, int(offsets[-1])
        runs = gate_and_up[:used].view(-1, self.spec.projections, self._run)
        values = activation.on_host(runs[:, 0] if activation.is_gated else None, runs[:, -1])
        values = values.mul_(self.gain).view(used, self._width)
        if scales is None:
            output[:used] = values
        else:
            output[:used], scales[:used] = formats.quantize_block_fp8(values)
        self.load += offsets.diff(prepend=offsets.new_zeros(1))
