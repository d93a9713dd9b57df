"""The ranks of a buffer and their workspaces, and what both of its classes check."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import torch

from mnnvl_memory import MPIBackend, PeerGroup, PeerMemory, settings
from mnnvl_memory.comm import as_comm
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.votes import gather, require_same_layout
from mnnvl_memory.workspace import Rounds, Workspace
from moe_a2a.one_sided import ROUTED_LAYOUT_VERSION, CompactExchange, usable_sms

from .._backends.owner import WorkspaceOwner

R = TypeVar("R", bound=Rounds)
#: Rows, or quantised rows and their scales.
Rows: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Bias: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None
#: CPU ranks get the inbox that this many SMs would.
_FEWEST_SIZED_SMS = 16


class Ranks:
    """Collective. Every rank raises `NoSharedMemoryError` unless all lie in one NVLink domain."""

    def __init__(self, group: Any, mpi_comm: Any, device: DeviceLike) -> None:
        if group is None and mpi_comm is None:
            raise ValueError("pass a process group as group, or an MPI communicator as comm")
        self.comm = MPIBackend(comm=mpi_comm) if group is None else as_comm(group)
        self.peers = peers = PeerGroup(self.comm, device=device)
        self.rank, self.size, self.device = peers.rank, peers.size, peers.device
        require_same_layout(self.comm, "moe-a2a", ROUTED_LAYOUT_VERSION)
        #: The most that every rank has.
        self.sms: int = min(
            gather(
                self.comm, "counting SMs", lambda: usable_sms(self.device, settings.NUM_SMS.read())
            )
        )


class Held(Generic[R]):
    """One exchange in a workspace of its own, which `load(memory)` makes. It never grows."""

    def __init__(self, ranks: Ranks, load: Callable[[torch.Tensor], R]) -> None:
        self._ranks, self._load = ranks, load
        self.owner: WorkspaceOwner[R] | None = None
        self._is_destroyed = False

    def ready(self, size: Callable[[], int]) -> R:
        """The exchange, if a step can run. The first call allocates `size()`, and is collective."""
        if self._is_destroyed:
            raise RuntimeError("the buffer is destroyed")
        if self.owner is None:
            if self._ranks.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a buffer that was given no size cannot allocate while a graph is being "
                    "captured: pass the size hint, or run one round first"
                )
            self.owner = WorkspaceOwner.alone(self._ranks.comm, lambda: self._create(size()))
        return self.owner.ready()

    def destroy(self) -> None:
        self._is_destroyed = True
        if self.owner is not None:
            self.owner.destroy()

    def _create(self, size: int) -> Workspace[R]:
        memory = PeerMemory(self._ranks.peers, size)
        return Workspace(
            self._ranks.comm,
            memory,
            lambda: self._load(memory.as_torch_strided_tensor(torch.uint8)),
        )


class HeldCompact(Held[CompactExchange]):
    """It takes as much of `most_bytes` as its SMs can use."""

    def __init__(self, ranks: Ranks, most_bytes: int, timeout_sec: float | None = None) -> None:
        super().__init__(
            ranks, lambda memory: CompactExchange(memory, ranks.rank, ranks.sms, timeout_sec)
        )
        self._size = CompactExchange.size_for(
            ranks.size, max(ranks.sms, _FEWEST_SIZED_SMS), most_bytes
        )
        if most_bytes:
            self.exchange()

    def exchange(self) -> CompactExchange:
        return self.ready(lambda: self._size)


def refuse(**options: object) -> None:
    """Raise if one of `options`, which we do not implement, is given."""
    for name, value in options.items():
        if isinstance(value, torch.Tensor) or value:
            raise NotImplementedError(f"{name} is not implemented: see docs/deep-ep.md")


def split_rows(x: Rows) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (x, None) if isinstance(x, torch.Tensor) else (x[0], x[1])


def joined(rows: torch.Tensor, scales: torch.Tensor | None) -> Rows:
    return rows if scales is None else (rows, scales)


def biases(bias: Bias) -> list[torch.Tensor]:
    return [it for it in (bias if isinstance(bias, tuple) else (bias,)) if it is not None]
