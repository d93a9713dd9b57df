"""Quantise, dispatch, group by expert and weighted combine: fused, and from separate kernels."""

from __future__ import annotations

import threading
from pathlib import Path

import torch
from a2a_workload import Peer, Workload, create_ours
from torch import Tensor

from ep_backends import QuantFormat
from ep_backends.deep_ep import Buffer

_one_compilation_at_a_time = threading.Lock()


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


def _shares(work: Workload) -> Tensor:
    return torch.zeros_like(work.goes_to).scatter_add_(1, work.owners, work.weights)


def time_fused(work: Workload) -> float:
    expert_output = work.expert_output(work.shape.ranks * work.tokens * work.shape.top_k)
    with create_ours(work) as backend:

        def step() -> None:
            backend.dispatch_grouped(
                work.unquantized, work.ids, work.weights, quantize=QuantFormat.DeepSeekFp8
            )
            backend.combine_grouped(expert_output, output=work.output)

        microseconds = work.time(step)
        backend.check()
    work.check_output(_shares(work))
    return microseconds


def time_low_latency(work: Workload) -> float:
    """The same round through DeepEP's interface, with the int64 ids that its callers pass."""
    shape, context, ids = work.shape, work.context, work.ids.long()
    size = Buffer.get_low_latency_rdma_size_hint(
        work.tokens, shape.hidden, shape.ranks, shape.experts
    )
    buffer = Buffer(context.comm, 0, size, low_latency_mode=True, device=context.device)
    expert_output = work.expert_output(shape.experts * work.tokens).view(
        shape.experts // shape.ranks, -1, shape.hidden
    )

    def step() -> None:
        handle = buffer.low_latency_dispatch(work.unquantized, ids, work.tokens, shape.experts)[2]
        buffer.low_latency_combine(expert_output, ids, work.weights, handle, out=work.output)

    microseconds = work.time(step)
    buffer.destroy()
    work.check_output(_shares(work))
    return microseconds


def time_unfused(work: Workload, folder: Path, sentinel: bool) -> float:
    """The baseline is told the busiest rank's exact number of picks, and writes in place."""
    shape, peer = work.shape, Peer(work, folder, sentinel)
    each, device = shape.experts // shape.ranks, work.rows.device
    capacity = int((work.all_ids.flatten() // each).bincount().max())
    experts = torch.arange(each, dtype=torch.int32, device=device) + peer.rank * each
    expert_output = work.expert_output(capacity)

    def local_steps(received: list[Tensor], buffer: Tensor) -> None:
        rows, scales, ids, weights = received
        *_, slots = _group(rows.view(torch.int32), scales, ids, experts, capacity)
        _weigh(buffer, expert_output, slots, weights)

    def step() -> None:
        local_steps(peer.dispatch(*_quantize(work.unquantized)), peer.buffer())
        peer.combine(peer.buffer())

    with _one_compilation_at_a_time:
        rows, scales = _quantize(work.unquantized)
        received = [
            it.repeat(shape.ranks, 1)
            for it in (rows.view(torch.uint8), scales, work.ids, work.weights)
        ]
        received[2][work.tokens :] = -1
        received[2][: work.tokens, 1:] = -1
        local_steps(received, work.expert_output())
    microseconds = work.time(step)
    work.check_output(_shares(work))
    return microseconds
