"""Rounds through DeepEP's interface, with the int64 ids that its callers pass."""

from __future__ import annotations

import statistics
import time
from typing import Any

from ep_backends.deep_ep import Buffer

from .harness import Row
from .workload import Shape, Workload

#: Engines give the low-latency mode one token maximum, whatever the batch.
CAPACITY = 128
SHAPES = (Shape(ranks=8, experts=128), Shape(ranks=4, experts=128), Shape(ranks=2, experts=64))
#: Roughly a round of one token, with quantising and grouping.
LEAST_US = 20
_EAGER_SAMPLES = 9


def time_low_latency(work: Workload, hooks: bool) -> float:
    shape, context, ids = work.shape, work.context, work.ids.long()
    size = Buffer.get_low_latency_rdma_size_hint(CAPACITY, shape.hidden, shape.ranks, shape.experts)
    buffer = Buffer(context.comm, 0, size, low_latency_mode=True, device=context.device)
    expert_output = work.expert_output(shape.experts * CAPACITY).view(
        shape.experts // shape.ranks, -1, shape.hidden
    )

    def step() -> None:
        _, _, handle, _, hook = buffer.low_latency_dispatch(
            work.unquantized, ids, CAPACITY, shape.experts, return_recv_hook=hooks
        )
        if hook:
            hook()
        _, _, hook = buffer.low_latency_combine(
            expert_output, ids, work.weights, handle, return_recv_hook=hooks, out=work.output
        )
        if hook:
            hook()

    microseconds = work.time(step, LEAST_US)
    buffer.destroy()
    work.check_output(work.shares)
    return microseconds


def time_normal(work: Workload) -> Row:
    """A round with a cached handle, in a graph; and a first dispatch with its layout, eagerly.

    Ranks are threads that take turns in one interpreter, so the latter has all their host time.
    """
    shape, context, ids = work.shape, work.context, work.ids.long()
    config = Buffer.get_dispatch_config(shape.ranks)
    size = config.get_nvl_buffer_size_hint(2 * shape.hidden, shape.ranks)
    buffer = Buffer(context.comm, size, device=context.device)
    x: Any = work.rows if work.scales is None else (work.rows, work.scales)
    samples = []
    for _ in range(_EAGER_SAMPLES):
        context.synchronize()
        start = time.perf_counter()
        per_rank, _, per_expert, goes_to, _ = buffer.get_dispatch_layout(ids, shape.experts)
        layout = per_rank, None, goes_to, per_expert
        _, got_ids, _, _, handle, _ = buffer.dispatch(x, None, *layout, ids, work.weights)
        context.synchronize()
        samples.append((time.perf_counter() - start) * 1e6)
    assert got_ids is not None
    expert_output, seen = work.expert_output(len(got_ids)), {}

    def step() -> None:
        seen.clear()
        seen["rows"] = buffer.dispatch(x, handle)[0]
        seen["sums"] = buffer.combine(expert_output, handle)[0]

    cached = work.time(step)
    buffer.destroy()
    work.output.copy_(seen["sums"])
    work.check_output()
    rows = seen["rows"] if work.scales is None else seen["rows"][0]
    work.check_received(rows, got_ids.amax(1, keepdim=True))
    return {"cached": round(cached, 2), "first_dispatch": round(statistics.median(samples), 2)}
