"""What the grouped calls of every backend have in common, ours and others'."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnnvl_memory.modes import own_arithmetic
from moe_a2a import grouping
from moe_a2a.grouping import GroupLayout, Groups
from moe_a2a.tensors import check_output, check_rows

from ._checks import check_grouped_output, check_weights, quantization_for
from ._params import MoEEpDispatchResult, MoEEpGroupedResult

#: A `MoEEpCommunication`, which is built on this module.
Communication = Any


class GroupedRound(NamedTuple):
    """What `combine_grouped` needs to know of its dispatch."""

    picks: Tensor
    #: Of the grouped rows, less their last dimension.
    shape: torch.Size
    ids: Tensor
    rows: int
    has_weights: bool


def checked_layout(
    layout: GroupLayout, x: Tensor, scale: Tensor | None, quantize: Any, device: torch.device
) -> GroupLayout:
    """`layout` with plain numbers. It raises unless these rows can be grouped so."""
    check_rows("hidden_states", x, len(x), device)
    layout = layout.checked()
    if scale is not None and quantize is None:
        check_rows("hidden_states_scale", scale, len(x), device)
        grouping.scale_matrix(scale, 0, layout.sf_layout)
    else:
        quantization_for(x, scale, quantize, layout.sf_layout)
    return layout


def room_for_groups(
    layout: GroupLayout, received: MoEEpDispatchResult, ids: Tensor, has_weights: bool
) -> tuple[Groups, GroupedRound]:
    """The groups of a dispatch, still to be filled, and what its combine will need."""
    payloads = received.hidden_states, received.hidden_states_scale, received.topk_ids
    groups = Groups(layout, *payloads, received.topk_weights)
    picks, shape = groups.result.picks, groups.result.rows.shape[:-1]
    return groups, GroupedRound(picks, shape, ids, received.tokens_per_rank, has_weights)


def grouped_result(groups: Groups, received: MoEEpDispatchResult) -> MoEEpGroupedResult:
    rows, scales, offsets, counts, _ = groups.result
    return MoEEpGroupedResult(rows, offsets, counts, scales, received.eplb_gathered_stats)


def checked_late_weights(
    backend: Communication, round: GroupedRound, expert_output: Tensor, weights: Tensor | None
) -> Tensor | None:
    """`weights` as contiguous FP32. It raises unless the arguments can close `round`."""
    check_grouped_output(backend.params, backend.device, expert_output, round.shape)
    if weights is None:
        return None
    if round.has_weights:
        raise ValueError("pass topk_weights to dispatch_grouped or here, not to both")
    check_weights(weights, len(round.ids), round.ids.shape[1], backend.device)
    return weights.float().contiguous()


def sum_picks_by_torch(
    backend: Communication,
    round: GroupedRound,
    rows: Tensor,
    weights: Tensor | None,
    output: Tensor | None,
) -> Tensor:
    """What a plain `combine` takes, for grouped `rows`. With `weights` it is collective."""
    if weights is not None:  # They travel in a second dispatch, which is routed as the first.
        if output is not None:
            shape = len(weights), rows.shape[1]
            check_output("output", output, shape, rows.dtype, backend.device)
        backend.combine(rows.new_zeros(len(round.picks), 1))
        nothing = weights.new_zeros(len(weights), 1, dtype=torch.uint8)
        weights = backend.dispatch(
            nothing, round.ids, weights, runtime_max_tokens_per_rank=round.rows
        ).topk_weights
    with own_arithmetic(backend.device):
        return grouping.sum_picks(rows, round.picks, weights)


def without_grouped_dispatch() -> RuntimeError:
    return RuntimeError("combine_grouped is out of order: it follows dispatch_grouped")
