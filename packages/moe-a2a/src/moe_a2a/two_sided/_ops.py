"""The two-sided all-to-all as functions over a workspace tensor."""

from __future__ import annotations

import torch

from mnnvl_memory.operators import inference_only

from ._layout import COMM_FIFOS, PREPARE_FIFOS, Layout
from ._workspace import FifoWorkspace


def get_moe_commworkspace_size_per_rank(ep_size: int) -> int:
    """The bytes a rank needs for `moe_comm`, whatever the token count and the row width."""
    return Layout.with_fifos(ep_size, COMM_FIFOS).size


def get_moe_prepare_workspace_size_per_rank(ep_size: int) -> int:
    """The bytes a rank needs for `moe_prepare`, which can also use `moe_comm`'s workspace."""
    return Layout.with_fifos(ep_size, PREPARE_FIFOS).size


def _ends_of(workspace: torch.Tensor, ep_size: int) -> dict[int, FifoWorkspace]:
    """The initialised ends by rank, since ranks that are threads may share one tensor."""
    if not isinstance(workspace, torch.Tensor):
        raise TypeError(f"the workspace must be a tensor, not {type(workspace).__name__}")
    if workspace.dim() != 2 or len(workspace) != ep_size:
        raise ValueError(f"the workspace must be [{ep_size}, words], not {list(workspace.shape)}")
    ends: dict[int, FifoWorkspace] = vars(workspace).setdefault("_two_sided_ends", {})
    return ends


def _initialised(workspace: torch.Tensor, ep_rank: int, ep_size: int) -> FifoWorkspace:
    if (end := _ends_of(workspace, ep_size).get(ep_rank)) is None:
        raise RuntimeError(
            f"this workspace tensor is not initialised for rank {ep_rank}: pass it to "
            "moe_initialize_workspace on every rank, then meet at a barrier"
        )
    return end


def moe_initialize_workspace(
    workspace: torch.Tensor,
    ep_rank: int,
    ep_size: int,
    *,
    timeout_sec: float | None = None,
) -> FifoWorkspace:
    """Ready `workspace`, `[ep_size, words]` of peer memory, for `moe_prepare` and `moe_comm`.

    Every rank calls this once, and all meet at a barrier before the first use. Later calls must
    pass this very tensor. The result offers `check()`, and `reset()` after a fault or a remap.
    """
    ends = _ends_of(workspace, ep_size)
    if ep_rank in ends:
        # Replacing the state would free what captured graphs still point to.
        raise RuntimeError("the workspace is already initialised: call reset() on the first result")
    ends[ep_rank] = FifoWorkspace(workspace, ep_rank, timeout_sec=timeout_sec)
    return ends[ep_rank]


def moe_prepare(
    experts_ids: torch.Tensor,
    scales: torch.Tensor | None,
    experts_statics: torch.Tensor | None,
    workspace: torch.Tensor,
    max_token_count_per_rank: int,
    ep_rank: int,
    ep_size: int,
    expert_count: int,
    slot_count: int,
    top_k: int,
) -> tuple[
    torch.Tensor,
    torch.Tensor | None,
    torch.Tensor,
    torch.Tensor,
    torch.Tensor,
    torch.Tensor,
    torch.Tensor,
    torch.Tensor | None,
]:
    """Exchange the routing, and make the index lists that `moe_comm` takes. Collective.

    `experts_ids` is int32 `[tokens, top_k]` and names `slot_count` expert slots; other ids are not
    routed. `scales` are FP32 router weights, and `experts_statics` is int32 `[expert_count]`.

    Returns the received ids (padded with `slot_count`) and weights, the send cumsum and indices,
    the recv cumsum and indices, the backward indices, and the statistics of all ranks. Backward
    indices address `[tokens * top_k]` rows: what a rank returns for a token goes to the place of
    the token's first pick of that rank.
    """
    end = _initialised(workspace, ep_rank, ep_size)
    if experts_ids.shape[1:] != (top_k,):
        raise ValueError(f"experts_ids must be [tokens, {top_k}], not {list(experts_ids.shape)}")
    if experts_statics is not None and experts_statics.shape != (expert_count,):
        raise ValueError(
            f"experts_statics must be [{expert_count}], not {list(experts_statics.shape)}"
        )
    routing, ids, weights, _, stats = end.dispatch(
        experts_ids,
        scales,
        [],
        num_experts=slot_count,
        max_tokens=max_token_count_per_rank,
        invalid_expert_id=slot_count,
        local_stats=experts_statics,
        by_pick=True,
    )
    return (
        ids,
        None if weights is None else inference_only(weights, scales),
        routing.send_cumsum,
        routing.send_indices,
        routing.recv_cumsum,
        routing.recv_indices,
        routing.backward_indices,
        stats,
    )


def moe_comm(
    input: torch.Tensor,
    send_rank_cum_sum: torch.Tensor,
    send_indices: torch.Tensor,
    output: torch.Tensor,
    recv_rank_cum_sum: torch.Tensor,
    recv_indices: torch.Tensor,
    all_workspaces: torch.Tensor,
    ep_rank: int,
    ep_size: int,
) -> None:
    """Send rows of `input` to rows of the peers' `output`, bit for bit. Collective.

    Rank p is sent the rows `send_indices[cumsum[p - 1] : cumsum[p]]`, and what it sends lands in
    the same span of `recv_indices`. Other rows of `output` are left alone. An index outside its
    tensor is never followed: such a row is sent as 0xFF bytes, or dropped on arrival.
    """
    _initialised(all_workspaces, ep_rank, ep_size).transfer(
        input, send_rank_cum_sum, send_indices, output, recv_rank_cum_sum, recv_indices
    )
    inference_only(output, input)
