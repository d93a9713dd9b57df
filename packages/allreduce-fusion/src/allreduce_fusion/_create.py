"""`create_allreduce_fusion_workspace`."""

from __future__ import annotations

import torch
import torch.distributed as dist

from mnnvl_memory import CommBackend
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.settings import whole_number

from ._flashinfer.workspaces import MNNVLAllReduceFusionWorkspace, TRTLLMAllReduceFusionWorkspace
from ._workspace import (
    AllReduceFusionWorkspace,
    WorkspaceArguments,
    all_reduce_shape,
    buffer_bytes_for,
)

_CLASS_OF_BACKEND: dict[str, type[AllReduceFusionWorkspace]] = {
    "trtllm": TRTLLMAllReduceFusionWorkspace,
    "mnnvl": MNNVLAllReduceFusionWorkspace,
}


def create_allreduce_fusion_workspace(
    backend: str = "auto",
    world_size: int | None = None,
    rank: int | None = None,
    max_token_num: int | None = None,
    hidden_dim: int | None = None,
    dtype: torch.dtype | None = None,
    gpus_per_node: int | None = None,
    comm_backend: CommBackend | None = None,
    force_oneshot_support: bool = False,
    group: dist.ProcessGroup | None = None,
    *,
    topology: str | None = None,
    process_group: dist.ProcessGroup | None = None,
    use_fp32_lamport: bool = False,
    device: DeviceLike = None,
    timeout_sec: float | None = None,
    num_sms: int | None = None,
    in_switch_reduction: bool = False,
) -> AllReduceFusionWorkspace:
    """A workspace for up to `max_token_num` rows of `hidden_dim` × `dtype`. Collective.

    `backend` is "trtllm" (peer memory), "mnnvl" (multicast, else peer memory), "two_tier" (those
    in each NVLink domain, and NCCL between the domains), "torch_distributed", or "auto": two tiers
    for several domains, or else the first of multicast, peer memory and torch.distributed that
    works on every rank. `workspace.backend` says which runs. The ranks are those of
    `comm_backend`, else of `group`, else of the launcher.

    `force_oneshot_support` makes room for one-shot at every size, and `use_fp32_lamport` for FP32
    rows. `gpus_per_node` and `topology` are only checked: set-up finds out both by itself.
    `in_switch_reduction` lets the switch add two-shot rounds, and gives up batch invariance.
    """
    shape = all_reduce_shape(
        max_token_num, hidden_dim, dtype, force_oneshot_support, use_fp32_lamport
    )

    def size_buffer(ranks: int) -> int:
        if group is not None and process_group is not None and group is not process_group:
            raise ValueError("pass group or process_group, not both")
        if topology not in (None, "single_node", "multi_node"):
            raise ValueError(f"topology must be 'single_node' or 'multi_node', not {topology!r}")
        if gpus_per_node is not None:
            whole_number("gpus_per_node", gpus_per_node, 1, 1 << 16)
        return buffer_bytes_for(ranks, shape)

    ranks = (world_size, rank, process_group if group is None else group, comm_backend)
    settings = WorkspaceArguments(
        *ranks, backend, device, timeout_sec, num_sms, in_switch_reduction
    )
    workspace = AllReduceFusionWorkspace(settings, shape, size_buffer)
    # FlashInfer's callers expect their backend's class, and which that is may be known only now.
    name = workspace.backend if workspace._asked_backend == "auto" else workspace._asked_backend
    workspace.__class__ = _CLASS_OF_BACKEND.get(name, AllReduceFusionWorkspace)
    return workspace
