"""FlashInfer's one-sided all-to-all, alone and with the steps around it under torch.compile."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from mnnvl_memory.timing import capture_graph

from ..harness import TIMEOUT_SEC, one_compilation_at_a_time
from ..workload import BF16, Workload

_FORMATS = {"BF16": "BF16", "DeepSeekFp8": "FP8_BLOCK128", "NVFP4": "NVFP4"}
_SENTINEL_TOKENS = 128


@functools.cache
def _module(folder: Path) -> tuple[Any, dict[str, int]]:
    module = tvm_ffi.load_module(str((folder / "a2a.so").resolve()))
    names, values = module.moe_a2a_get_metainfo_index_pairs()
    pairs = zip(names, values, strict=True)
    return module, {str(name).removeprefix("MOE_A2A_"): int(value) for name, value in pairs}


class FlashInferAlltoAll:
    """FlashInfer's kernels, launched as its class launches them. Collective."""

    _workspace: Tensor  # Rank 0 allocates it for all.

    def __init__(self, work: Workload, folder: Path, sentinel: bool) -> None:
        self.work, self.sentinel, shape = work, sentinel, work.shape
        self.ops, index = _module(folder)
        self.rank, self.all_rows = work.context.rank, shape.ranks * work.tokens
        self.meta = torch.empty(index["NUM_METAINFO_FIELDS"], dtype=torch.int64)
        token_bytes = work.params().dispatch_bytes_per_token + 8 * shape.top_k
        regions = (
            self.all_rows * token_bytes + index["MAX_PAYLOADS"] * 256,
            self.all_rows * shape.hidden * 2,
        )
        self.ops.moe_a2a_get_workspace_layout(
            shape.ranks, work.tokens, shape.top_k, *regions, 0, 0, False, self.meta
        )
        if sentinel:
            wire = index[f"SENTINEL_FORMAT_{_FORMATS[shape.format]}"]
            self.ops.moe_a2a_sentinel_extend_workspace_layout(
                self.meta, work.tokens, wire, shape.hidden
            )
        self.size = int(self.meta[index["WORKSPACE_SIZE_INDEX"]])
        work.context.synchronize()
        if self.rank == 0:
            padded = -(-self.size // 4096) * 4096
            FlashInferAlltoAll._workspace = torch.zeros(
                shape.ranks, padded, dtype=torch.uint8, device=work.context.device
            )
        work.context.synchronize()
        self.space = FlashInferAlltoAll._workspace
        self.ops.moe_a2a_initialize(self.space, self.meta, self.rank, shape.ranks)
        work.context.synchronize()

    @classmethod
    def protocols(cls, work: Workload, folder: Path) -> dict[str, bool]:
        """Its protocols that take this workload, and whether each is the sentinel."""
        ops, index = _module(folder)
        wire = index[f"SENTINEL_FORMAT_{_FORMATS[work.shape.format]}"]
        try:
            ops.moe_a2a_sentinel_row_bytes(wire, work.shape.hidden, work.shape.top_k)
        except (RuntimeError, ValueError):
            return {"fence": False}
        small = work.tokens <= _SENTINEL_TOKENS
        return {"fence": False, "sentinel": True} if small else {"fence": False}

    def _view(self, offset: int, dtype: torch.dtype, columns: int) -> Tensor:
        end = offset + self.all_rows * columns * dtype.itemsize
        return self.space[self.rank, offset:end].view(dtype).view(self.all_rows, columns)

    def dispatch(self, rows: Tensor, scales: Tensor | None) -> list[Tensor]:
        """The received rows, scales if any, ids and weights."""
        work, shape = self.work, self.work.shape
        payloads = [it for it in (rows, scales, work.ids, work.weights) if it is not None]
        offsets, self.combine_offset, _ = self.ops.moe_a2a_dispatch(
            *(work.ids, payloads, self.space, self.meta, work.tokens, self.rank, shape.ranks),
            *(shape.top_k, shape.experts, None, False, len(payloads) - 2 if self.sentinel else -1),
            *(-1, self.sentinel, False, None, TIMEOUT_SEC, True),
        )
        views = [
            self._view(at, it.dtype, it.shape[1]) for at, it in zip(offsets, payloads, strict=True)
        ]
        if not self.sentinel:
            ids = views[-2].view(shape.ranks, work.tokens, -1)
            self.ops.moe_a2a_sanitize_expert_ids(ids, self.space, self.meta, self.rank, -1, True)
        return views

    def buffer(self) -> Tensor:
        return self._view(self.combine_offset, BF16, self.work.shape.hidden)

    def combine(self, partials: Tensor) -> None:
        work, shape = self.work, self.work.shape
        self.ops.moe_a2a_combine(
            *(partials.view(shape.ranks, work.tokens, -1), work.tokens, self.space, self.meta),
            *(work.tokens, self.rank, shape.ranks, shape.top_k, self.combine_offset, False, False),
            *(False, False, None, work.output, TIMEOUT_SEC, True, self.sentinel),
        )

    def time(self, in_place: bool) -> float:
        work, seen = self.work, []
        elsewhere = None if in_place else work.expert_output()

        def step() -> None:
            seen[:] = self.dispatch(work.rows, work.scales)
            self.combine(work.run_expert(seen[0], self.buffer() if in_place else elsewhere))

        # A graph loads the kernels without running them beside a rank that waits.
        capture_graph(work.context, step)
        self.buffer().copy_(work.vectors[self.rank])
        if not in_place:
            self.buffer().fill_(torch.nan)
        microseconds = work.time(step, 9 if self.sentinel else 15)
        work.check_output()
        if not self.sentinel:  # Its sentinel combine clears the received rows.
            work.check_received(seen[0], seen[-2])
        return microseconds


@torch.compile(fullgraph=True, dynamic=False)
def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    blocks = rows.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-12) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).flatten(1), scales.squeeze(2)


@torch.compile(fullgraph=True, dynamic=False)
def _group(
    words: Tensor, scales: Tensor, ids: Tensor, experts: Tensor, capacity: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    local = ids.flatten() - experts[0]
    is_local = (local >= 0) & (local < len(experts))
    groups, order = torch.where(is_local, local, len(experts)).to(torch.int16).sort(stable=True)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    origins = order[:capacity] // ids.shape[1]
    offsets = (groups[:capacity] <= (experts - experts[0])[:, None]).sum(1)
    return words[origins], scales[origins], offsets, torch.where(is_local, slots, -1).view_as(ids)


@torch.compile(fullgraph=True, dynamic=False)
def _weigh(buffer: Tensor, grouped: Tensor, slots: Tensor, weights: Tensor) -> None:
    total = sum(
        torch.where(slot >= 0, grouped[slot[:, 0].clamp(min=0)].float() * weight, 0)
        for slot, weight in zip(slots.split(1, 1), weights.split(1, 1), strict=True)
    )
    buffer.copy_(total)


def time_unfused(work: Workload, folder: Path, sentinel: bool) -> float:
    """The baseline is told the busiest rank's exact number of picks, and writes in place."""
    shape, baseline = work.shape, FlashInferAlltoAll(work, folder, sentinel)
    each, device = shape.experts // shape.ranks, work.rows.device
    capacity = int((work.all_ids.flatten() // each).bincount().max())
    experts = torch.arange(each, dtype=torch.int32, device=device) + baseline.rank * each
    expert_output = work.expert_output(capacity)

    def local_steps(received: list[Tensor], buffer: Tensor) -> None:
        rows, scales, ids, weights = received
        *_, slots = _group(rows.view(torch.int32), scales, ids, experts, capacity)
        _weigh(buffer, expert_output, slots, weights)

    def step() -> None:
        local_steps(baseline.dispatch(*_quantize(work.unquantized)), baseline.buffer())
        baseline.combine(baseline.buffer())

    with one_compilation_at_a_time:
        rows, scales = _quantize(work.unquantized)
        received = [
            it.repeat(shape.ranks, 1)
            for it in (rows.view(torch.uint8), scales, work.ids, work.weights)
        ]
        received[2][work.tokens :] = -1
        received[2][: work.tokens, 1:] = -1
        local_steps(received, work.expert_output())
    microseconds = work.time(step)
    work.check_output(work.shares)
    return microseconds
