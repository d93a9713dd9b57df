"""Workspaces: what a group of ranks holds between rounds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from mnnvl_memory import CommBackend, all_ranks_agree
from mnnvl_memory.comm import resolve_comm
from mnnvl_memory.devices import DeviceLike, resolve_device
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.operators import new_handle
from mnnvl_memory.settings import NUM_SMS, choice, flag, whole_number
from mnnvl_memory.votes import require_equal, require_same_layout, vote
from mnnvl_memory.workspace import State

from ._channels.base import Channel
from ._channels.choose import BACKENDS, ChannelRequest, open_channel
from ._ops.patterns import MNNVLAllreduceFusionStrategy, as_use_oneshot, read_use_oneshot
from ._round import plan
from ._round.abi import Transport
from ._round.plan import MAX_RANKS, MAX_ROWS, ChannelSpec, choose_transport, row_vectors

W = TypeVar("W", bound="CollectiveWorkspace")


class WorkspaceArguments(NamedTuple):
    """The arguments that every kind of workspace takes, as its caller gave them."""

    world_size: int | None
    rank: int | None
    group: dist.ProcessGroup | None
    comm_backend: CommBackend | None
    backend: str
    device: DeviceLike
    timeout_sec: float | None
    num_sms: int | None
    in_switch_reduction: bool = False

    def checked(
        self, comm: CommBackend, size_buffer: Callable[[int], int], sums: int
    ) -> ChannelRequest:
        ranks, rank = comm.Get_size(), comm.Get_rank()
        if self.world_size not in (None, ranks) or self.rank not in (None, rank):
            raise ValueError(
                f"this is rank {rank} of {ranks} in the communicator, not rank {self.rank} of "
                f"{self.world_size}"
            )
        whole_number("the number of ranks", ranks, 1, MAX_RANKS)
        backend = choice("backend", self.backend, BACKENDS)
        in_switch = flag("in_switch_reduction", self.in_switch_reduction)
        if in_switch and backend not in ("auto", "mnnvl"):
            raise ValueError(f"in_switch_reduction needs multicast, which {backend!r} lacks")
        sms = self.num_sms
        sms = NUM_SMS.read() if sms is None else whole_number("num_sms", sms, 1, 1 << 16)
        timeout_sec = resolve_timeout(self.timeout_sec)
        spec = ChannelSpec(ranks, size_buffer(ranks), in_switch=in_switch, tables=sums)
        device = resolve_device(self.device)
        return ChannelRequest(comm, self.group, backend, device, spec, timeout_sec, sms)


class CollectiveWorkspace:
    """What all workspaces share. Creation is collective, and succeeds on all ranks or on none.

    Every rank makes the same calls on a workspace in the same order, from one thread at a time.
    """

    def __init__(
        self,
        settings: WorkspaceArguments,
        shape: Mapping[str, object],
        size_buffer: Callable[[int], int],
        *,
        sums_per_row: int = 2,
    ) -> None:
        """`size_buffer(ranks)` checks the subclass's `shape` and gives a buffer's bytes."""
        comm = resolve_comm(settings.world_size or 0, settings.comm_backend, settings.group)
        self.world_size, self.rank = comm.Get_size(), comm.Get_rank()
        require_same_layout(comm, "allreduce-fusion", plan.LAYOUT_VERSION)
        request = vote(
            comm,
            "checking the arguments",
            lambda: settings.checked(comm, size_buffer, sums_per_row),
        )
        common = {
            "kind": type(self).__name__,
            "backend": request.backend,
            "device type": request.device.type,
            "num_sms": request.num_sms,
            "in_switch_reduction": request.spec.in_switch,
        }
        # 4 and numpy's 4 are equal, and their texts are not.
        plain = {name: int(it) if isinstance(it, np.integer) else it for name, it in shape.items()}
        require_equal(comm, "the workspace", {**common, **plain})
        self._life = open_channel(request)
        channel = self._life.rounds
        self._spec = channel.spec
        self._asked_backend = request.backend
        self._backend, self._multicast_ptr = channel.backend, channel.multicast_ptr
        #: Whether a CUDA graph can hold its calls. False if they wait for the host.
        self.supports_cuda_graph = channel.can_be_captured
        self._handle = new_handle(self)
        #: Calls that have been checked and planned, by signature.
        self._calls: dict[Hashable, Any] = {}
        #: How many calls have needed a gradient.
        self._numbered_calls = 0
        self.device = request.device
        self.timeout_sec = request.timeout_sec

    @property
    def backend(self) -> str:
        """One of "mnnvl" (multicast), "trtllm" (peer memory), "two_tier", "torch_distributed"."""
        return self._backend

    @property
    def mc_ptr(self) -> int:
        """The multicast address, or 0 without multicast."""
        return self._multicast_ptr

    def check(self) -> None:
        """Raise the error of a round that has failed. Synchronise first to cover queued rounds."""
        self._life.check()

    def check_support(self, local_supported: bool) -> bool:
        """Whether `local_supported` is true on every rank. Collective."""
        return all_ranks_agree(self._life.comm, local_supported)

    def recover(self, comm_backend: CommBackend | None = None) -> None:
        """Make the workspace usable again after a fault. Collective; captured graphs stay valid.

        `comm_backend` replaces the communicator, and holds the same ranks. After a timeout, the
        "torch_distributed" backend needs a new process group as that. "two_tier" connects its
        domains anew, and is the one whose graphs must be captured again.
        """
        self._life.recover(comm=comm_backend)
        self._start_afresh()

    def checkpoint_prepare(self) -> None:
        """Free the shared memory, keeping its addresses. Collective and repeatable."""
        self._life.suspend()

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        """Undo `checkpoint_prepare`; captured graphs stay valid. Collective and repeatable."""
        was_suspended = self._life.state is State.SUSPENDED
        self._life.resume(comm_backend)
        if was_suspended:
            self._start_afresh()

    def destroy(self) -> None:
        """Free this rank's part once its queued work is done. Local and repeatable."""
        self._life.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def _start_afresh(self) -> None:
        self._numbered_calls = 0
        try:
            self._life.rounds.follow(self._life.comm)
        except BaseException:
            self._life.fail("the process group could not be used")
            raise


def channel_of(workspace: W, kind: type[W]) -> Channel:
    """The channel of a workspace that is of the right kind and ready for a round."""
    if not isinstance(workspace, kind):
        found = f"{type(workspace).__module__}.{type(workspace).__qualname__}"
        raise TypeError(f"workspace must be an allreduce_fusion.{kind.__name__}, not {found}")
    return workspace._life.ready()


class AllReduceFusionWorkspace(CollectiveWorkspace):
    """The workspace of `allreduce_fusion`, `reduce_scatter` and `all_gather`.

    `create_allreduce_fusion_workspace` makes one.
    """

    def __init__(
        self,
        settings: WorkspaceArguments,
        shape: Mapping[str, object],
        size_buffer: Callable[[int], int],
        *,
        sums_per_row: int = 2,
    ) -> None:
        super().__init__(settings, shape, size_buffer, sums_per_row=sums_per_row)
        place = {"backend": self._asked_backend, "tp_size": self.world_size, "tp_rank": self.rank}
        #: The settings it was created with.
        self.metadata: dict[str, Any] = {**shape, **place}

    @property
    def tp_size(self) -> int:
        """`world_size`."""
        return self.world_size

    @property
    def batch_invariant(self) -> bool:
        """False only if in-switch reduction is in use."""
        return not self._spec.in_switch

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
        use_oneshot = read_use_oneshot(use_oneshot)
        try:
            vectors = row_vectors(hidden_dim, dtype)
            choose_transport(self._spec, num_tokens, vectors, use_oneshot)
        except ValueError:
            return False
        return tp_size == self.world_size

    def strategy_for(
        self, num_tokens: int, hidden_dim: int, dtype: torch.dtype
    ) -> MNNVLAllreduceFusionStrategy:
        """The strategy that a call of this shape takes by default."""
        vectors = row_vectors(hidden_dim, dtype)
        if choose_transport(self._spec, num_tokens, vectors, None) == Transport.ONE_SHOT:
            return MNNVLAllreduceFusionStrategy.ONESHOT
        return MNNVLAllreduceFusionStrategy.TWOSHOT


def all_reduce_shape(
    max_token_num: int | None,
    hidden_dim: int | None,
    dtype: torch.dtype | None,
    force_oneshot_support: bool = False,
    use_fp32_lamport: bool = False,
) -> dict[str, Any]:
    return {
        "max_token_num": max_token_num,
        "hidden_dim": hidden_dim,
        "dtype": dtype,
        "force_oneshot_support": bool(force_oneshot_support),
        "use_fp32_lamport": bool(use_fp32_lamport) or dtype == torch.float32,
    }


def buffer_bytes_for(ranks: int, shape: Mapping[str, Any]) -> int:
    rows = whole_number("max_token_num", shape["max_token_num"], 1, MAX_ROWS)
    hidden = whole_number("hidden_dim", shape["hidden_dim"], 1, 1 << 31)
    vectors = row_vectors(hidden, shape["dtype"])
    if shape["use_fp32_lamport"]:
        vectors = row_vectors(hidden, torch.float32)
    return plan.all_reduce_buffer_bytes(ranks, rows, vectors, shape["force_oneshot_support"])
