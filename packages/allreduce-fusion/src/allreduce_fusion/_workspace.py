"""Workspaces: what a group of ranks holds between rounds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from mnnvl_memory import CommBackend, all_ranks_agree
from mnnvl_memory.comm import resolve_comm
from mnnvl_memory.devices import DeviceLike, resolve_device
from mnnvl_memory.faults import DEFAULT_TIMEOUT_SEC, check_timeout
from mnnvl_memory.operators import new_handle
from mnnvl_memory.votes import require_equal, require_same_layout, vote

from ._channels.base import Channel, DistributedChannel
from ._channels.choose import BACKENDS, Request, open_channel
from ._ops.patterns import MNNVLAllreduceFusionStrategy, as_use_oneshot
from ._round import plan
from ._round.abi import Transport
from ._round.plan import MAX_RANKS, MAX_ROWS, Geometry, choose_transport, row_vectors

W = TypeVar("W", bound="Workspace")


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if not hasattr(value, "__index__") or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return operator.index(value)


class Workspace:
    """What all workspaces share. Creation is collective, and succeeds on all ranks or on none.

    Every rank makes the same calls on a workspace in the same order, from one thread at a time.
    """

    def __init__(
        self,
        world_size: int | None,
        rank: int | None,
        settings: Mapping[str, object],
        size_buffer: Callable[[int], int],
        *,
        group: dist.ProcessGroup | None,
        comm_backend: CommBackend | None,
        backend: str,
        device: DeviceLike,
        timeout_sec: float,
        num_sms: int | None,
        in_switch_reduction: bool = False,
        sums_per_row: int = 2,
    ) -> None:
        """`size_buffer(ranks)` checks the subclass's `settings` and gives a buffer's bytes."""
        comm = resolve_comm(world_size or 0, comm_backend, group)
        self.world_size, self.rank = comm.Get_size(), comm.Get_rank()
        require_same_layout(comm, "allreduce-fusion", plan.LAYOUT_VERSION)

        def check_arguments() -> Request:
            if world_size not in (None, self.world_size) or rank not in (None, self.rank):
                raise ValueError(
                    f"this is rank {self.rank} of {self.world_size} in the communicator, not rank "
                    f"{rank} of {world_size}"
                )
            whole_number("the number of ranks", self.world_size, 1, MAX_RANKS)
            if backend not in BACKENDS:
                raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
            if in_switch_reduction and backend not in ("auto", "mnnvl"):
                raise ValueError(f"in_switch_reduction needs multicast, which {backend!r} lacks")
            if num_sms is not None:
                whole_number("num_sms", num_sms, 1, 1 << 16)
            check_timeout(timeout_sec)
            size, in_switch = size_buffer(self.world_size), bool(in_switch_reduction)
            geometry = Geometry(self.world_size, size, in_switch=in_switch, tables=sums_per_row)
            place = resolve_device(device)
            return Request(comm, group, backend, place, geometry, timeout_sec, num_sms)

        request = vote(comm, "checking the arguments", check_arguments)
        common = {
            "kind": type(self).__name__,
            "backend": backend,
            "device type": request.device.type,
            "num_sms": num_sms,
            "in_switch_reduction": request.geometry.in_switch,
        }
        require_equal(comm, "the workspace", {**common, **settings})
        self._channel = open_channel(request)
        self._unusable = ""
        self._destroyed = False
        self._handle = new_handle(self)
        self.device = request.device
        self.timeout_sec = timeout_sec

    @property
    def backend(self) -> str:
        """What runs: "mnnvl" (multicast), "trtllm" (peer memory) or "torch_distributed"."""
        if isinstance(self._channel, DistributedChannel):
            return "torch_distributed"
        return "mnnvl" if self.mc_ptr else "trtllm"

    @property
    def mc_ptr(self) -> int:
        """The multicast address, or 0 without multicast."""
        return self._channel.multicast_ptr

    def check(self) -> None:
        """Raise the error of a round that has failed. Synchronise first to cover queued rounds."""
        self._channel.monitor.check()

    def check_support(self, local_supported: bool) -> bool:
        """Whether `local_supported` is true on every rank. Collective."""
        return all_ranks_agree(self._channel.comm, local_supported)

    def recover(self) -> None:
        """Make the workspace usable again after a timeout or a mismatch. Collective."""
        vote(self._channel.comm, "recovering", self._require_usable)
        self._channel.reset()

    def checkpoint_prepare(self) -> None:
        """Free the shared memory, keeping its addresses. Collective and repeatable."""
        self._require_not_destroyed()
        if not self._unusable:
            self._unusable = "the workspace is suspended: call checkpoint_restore first"
            self._channel.prepare()

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        """Undo `checkpoint_prepare`; captured graphs stay valid. Collective and repeatable."""
        self._require_not_destroyed()
        if self._unusable:
            self._channel.restore(comm_backend)
            self._unusable = ""

    def destroy(self) -> None:
        """Free this rank's part once its queued work is done. Local and repeatable."""
        self._destroyed = True
        self._unusable = "the workspace is destroyed"
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def _require_not_destroyed(self) -> None:
        if self._destroyed:
            raise RuntimeError(self._unusable)

    def _require_usable(self) -> None:
        if self._unusable:
            raise RuntimeError(self._unusable)


def channel_of(workspace: W, kind: type[W]) -> Channel:
    """The channel of a workspace that is of the right kind and ready for a round."""
    if not isinstance(workspace, kind):
        found = f"{type(workspace).__module__}.{type(workspace).__qualname__}"
        raise TypeError(f"workspace must be an allreduce_fusion.{kind.__name__}, not {found}")
    workspace._require_usable()
    channel = workspace._channel
    channel.monitor.check()
    return channel


class AllReduceFusionWorkspace(Workspace):
    """The workspace of `allreduce_fusion`. `create_allreduce_fusion_workspace` makes one."""

    #: The settings it was created with.
    metadata: dict[str, Any]

    @property
    def batch_invariant(self) -> bool:
        """False only if in-switch reduction is in use."""
        return not self._channel.geometry.in_switch

    def is_buffer_size_sufficient(
        self,
        tp_size: int,
        num_tokens: int,
        hidden_dim: int,
        dtype: torch.dtype,
        strategy: MNNVLAllreduceFusionStrategy | bool | None = MNNVLAllreduceFusionStrategy.AUTO,
        *,
        use_oneshot: bool | None = None,
    ) -> bool:
        """Whether a call of this shape is accepted. `strategy` may also be a `use_oneshot`."""
        if use_oneshot is None and strategy is not None:
            use_oneshot = strategy if isinstance(strategy, bool) else as_use_oneshot(strategy)
        try:
            vectors = row_vectors(hidden_dim, dtype)
            choose_transport(self._channel.geometry, num_tokens, vectors, use_oneshot)
        except ValueError:
            return False
        return tp_size == self.world_size

    def strategy_for(
        self, num_tokens: int, hidden_dim: int, dtype: torch.dtype
    ) -> MNNVLAllreduceFusionStrategy:
        """The strategy that a call of this shape takes by default."""
        vectors = row_vectors(hidden_dim, dtype)
        if (
            choose_transport(self._channel.geometry, num_tokens, vectors, None)
            == Transport.ONE_SHOT
        ):
            return MNNVLAllreduceFusionStrategy.ONESHOT
        return MNNVLAllreduceFusionStrategy.TWOSHOT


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
    timeout_sec: float = DEFAULT_TIMEOUT_SEC,
    num_sms: int | None = None,
    in_switch_reduction: bool = False,
) -> AllReduceFusionWorkspace:
    """A workspace for up to `max_token_num` rows of `hidden_dim` × `dtype`. Collective.

    `backend` is "trtllm" (peer memory), "mnnvl" (multicast, else peer memory), "torch_distributed",
    or "auto": the first of multicast, peer memory and torch.distributed that works on every rank.
    `workspace.backend` says which runs. The ranks are those of `comm_backend`, else of `group`,
    else of the launcher.

    `force_oneshot_support` makes room for one-shot at every size, and `use_fp32_lamport` for FP32
    rows. `gpus_per_node` and `topology` are only checked: set-up finds out both by itself.
    `in_switch_reduction` lets the switch add two-shot rounds, and gives up batch invariance.
    """
    metadata: dict[str, Any] = {
        "max_token_num": max_token_num,
        "hidden_dim": hidden_dim,
        "dtype": dtype,
        "force_oneshot_support": bool(force_oneshot_support),
        "use_fp32_lamport": bool(use_fp32_lamport) or dtype == torch.float32,
    }

    def size_buffer(ranks: int) -> int:
        if group is not None and process_group is not None and group is not process_group:
            raise ValueError("pass group or process_group, not both")
        if topology not in (None, "single_node", "multi_node"):
            raise ValueError(f"topology must be 'single_node' or 'multi_node', not {topology!r}")
        if gpus_per_node is not None:
            whole_number("gpus_per_node", gpus_per_node, 1, 1 << 16)
        rows = whole_number("max_token_num", max_token_num, 1, MAX_ROWS)
        hidden = whole_number("hidden_dim", hidden_dim, 1, 1 << 31)
        vectors = row_vectors(hidden, metadata["dtype"])
        if use_fp32_lamport:
            vectors = row_vectors(hidden, torch.float32)
        return plan.all_reduce_buffer_bytes(ranks, rows, vectors, force_oneshot_support)

    workspace = AllReduceFusionWorkspace(
        world_size,
        rank,
        metadata,
        size_buffer,
        group=process_group if group is None else group,
        comm_backend=comm_backend,
        backend=backend,
        device=device,
        timeout_sec=timeout_sec,
        num_sms=num_sms,
        in_switch_reduction=in_switch_reduction,
    )
    workspace.metadata = {**metadata, "backend": backend}
    return workspace
