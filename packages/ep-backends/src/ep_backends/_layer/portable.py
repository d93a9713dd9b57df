"""A layer's forward pass for every device and shape: grouped dispatch, experts, grouped combine."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from moe_a2a.experts import Experts, ExpertSpec, Routes

from .._backends.front import Front
from .._params import MoEEpCommParams, QuantFormat

# A round's buffers have room for every pick of every rank. A batch that would need more than this
# goes in several rounds, each of which still gives the experts some 100,000 rows to share.
_SCRATCH_BYTES = 4 << 30


def exchange_params(
    params: MoEEpCommParams, spec: ExpertSpec, slots: int, ranks: int
) -> MoEEpCommParams:
    """What one round of the layer needs of its exchange, whose experts are the `slots`."""
    row_bytes = spec.scratch_bytes_per_row
    most_tokens = max(_SCRATCH_BYTES // (row_bytes * ranks * params.top_k), 1)
    return dataclasses.replace(
        params,
        num_experts=slots,
        max_tokens_per_rank=min(params.max_tokens_per_rank, most_tokens),
        dtype=torch.bfloat16,
        dispatch_format=QuantFormat.DeepSeekFp8 if spec.row_format else None,
        invalid_expert_id=-1,
    )


def forward(
    exchange: Front[Any],
    experts: Experts,
    routes: Routes | None,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    most_tokens: int,
) -> Tensor:
    """The output for checked arguments, when no rank has more than `most_tokens`."""
    capacity, output = exchange.params.max_tokens_per_rank, x.new_empty(x.shape)
    slots, weights = ids if routes is None else routes(ids), weights.float()
    for start in range(0, most_tokens, capacity):
        part = slice(start, start + capacity)
        grouped = exchange.dispatch_grouped(
            x[part],
            slots[part],
            weights[part],
            runtime_max_tokens_per_rank=min(capacity, most_tokens - start),
            quantize=exchange.params.dispatch_format,
        )
        rows = experts(grouped.hidden_states, grouped.hidden_states_scale, grouped.expert_offsets)
        exchange.combine_grouped(rows, output=output[part])
        del grouped, rows  # The next round takes their memory.
    return output
