"""Communicators: how ranks exchange small Python objects during set-up.

The stack itself calls only `Get_rank`, `Get_size` and `allgather`, because the engines' adapters
do not implement `bcast` and `Split` faithfully.
"""

from __future__ import annotations

import pickle
import sys
import threading
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

__all__ = [
    "CommBackend",
    "MPIBackend",
    "MpiComm",
    "ThreadBackend",
    "TorchDistBackend",
    "as_comm",
    "process_group_of",
    "resolve_comm",
]


@runtime_checkable
class CommBackend(Protocol):
    """A group of ranks that can exchange picklable objects."""

    def Get_rank(self) -> int:
        """This rank's index in the group."""

    def Get_size(self) -> int:
        """The number of ranks in the group."""

    def allgather(self, data: Any) -> list[Any]:
        """Every rank's `data`, indexed by rank."""

    def bcast(self, data: Any, root: int) -> Any:
        """The `data` of the group's rank `root`."""

    def barrier(self) -> None:
        """Return once every rank has called."""

    def Split(self, color: int, key: int) -> CommBackend:
        """The ranks that pass this `color`, ordered by `key`."""


def _split_members(comm: CommBackend, color: int, key: int) -> list[int]:
    choices = comm.allgather((color, key))
    members = [rank for rank, choice in enumerate(choices) if choice[0] == color]
    return sorted(members, key=lambda rank: choices[rank][1])


class TorchDistBackend:
    """A communicator over a `torch.distributed` process group (default: the world)."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if group is None and not dist.is_initialized():
            raise RuntimeError(
                "torch.distributed is not initialised: call init_process_group first, or pass "
                "a communicator"
            )
        self.group = group

    def Get_rank(self) -> int:
        return dist.get_rank(self.group)

    def Get_size(self) -> int:
        return dist.get_world_size(self.group)

    def allgather(self, data: Any) -> list[Any]:
        gathered: list[Any] = [None] * self.Get_size()
        # Gloo's worker threads cannot write to inference tensors or to a CUDA default device.
        with torch.inference_mode(False), torch.device("cpu"):
            dist.all_gather_object(gathered, data, group=self.group)
        return gathered

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data if self.Get_rank() == root else None)[root]

    def barrier(self) -> None:
        # Unlike dist.barrier, this blocks the host with every backend and guesses no device.
        self.allgather(None)

    def Split(self, color: int, key: int) -> TorchDistBackend:
        world_ranks = self.allgather(dist.get_rank())
        members = [world_ranks[rank] for rank in _split_members(self, color, key)]
        if any(self.allgather(members != sorted(members))):
            raise ValueError("a process group cannot reorder its ranks: keys must rise with rank")
        group = dist.new_group(
            members, backend=dist.get_backend(self.group), use_local_synchronization=True
        )
        return TorchDistBackend(group)


class MpiComm:
    """Has the attributes of the process's mpi4py communicator: `COMM_WORLD`, unless one is set."""

    _chosen: ClassVar[Any] = None

    @classmethod
    def set_mpi_comm(cls, new_comm: Any) -> None:
        """Make `new_comm` the default of every later `MPIBackend` too."""
        MpiComm._chosen = new_comm

    def __getattr__(self, name: str) -> Any:
        return getattr(_process_mpi_comm(), name)


def _process_mpi_comm() -> Any:
    if MpiComm._chosen is not None:
        return MpiComm._chosen
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "MPIBackend needs mpi4py: install mnnvl-memory[mpi], or pass a TorchDistBackend"
        ) from error
    return MPI.COMM_WORLD


class MPIBackend:
    """A communicator over an mpi4py communicator (default: `MpiComm`'s)."""

    def __init__(self, *, comm: Any = None) -> None:
        self._comm = _process_mpi_comm() if comm is None else comm

    @property
    def world_rank(self) -> int:
        """This process's rank in `COMM_WORLD`."""
        mpi = sys.modules.get("mpi4py.MPI")  # Importing it would start MPI.
        return self.Get_rank() if mpi is None else int(mpi.COMM_WORLD.Get_rank())

    def Get_rank(self) -> int:
        return int(self._comm.Get_rank())

    def Get_size(self) -> int:
        return int(self._comm.Get_size())

    def allgather(self, data: Any) -> list[Any]:
        return list(self._comm.allgather(data))

    def bcast(self, data: Any, root: int) -> Any:
        return self._comm.bcast(data, root)

    def barrier(self) -> None:
        self._comm.Barrier()

    def Split(self, color: int, key: int) -> MPIBackend:
        return MPIBackend(comm=self._comm.Split(color, key))


class _MeetingRoom:
    """What the threads of one group share."""

    def __init__(self, size: int) -> None:
        self.letters = [b""] * size
        self.delivered: list[bytes] = []
        self.barrier = threading.Barrier(size, action=self._deliver)
        self.subgroups: dict[int, _MeetingRoom] = {}
        self.descendants: list[_MeetingRoom] = []
        self.store = c10d.HashStore()

    def _deliver(self) -> None:
        self.delivered = list(self.letters)

    def abort(self) -> None:
        self.barrier.abort()
        for room in self.descendants:
            room.abort()


class ThreadBackend:
    """A communicator between threads of one process. `ThreadBackend.create` makes a group."""

    def __init__(self, room: _MeetingRoom, rank: int) -> None:
        self._room = room
        self._rank = rank
        #: Its rank before any `Split`; None for a thread that was alone from the start.
        self.world_rank = rank if room.barrier.parties > 1 else None
        #: Where its threads can meet to make a process group.
        self.store = room.store

    @classmethod
    def create(cls, size: int) -> list[ThreadBackend]:
        """One communicator for each of `size` threads."""
        room = _MeetingRoom(size)
        return [cls(room, rank) for rank in range(size)]

    def Get_rank(self) -> int:
        return self._rank

    def Get_size(self) -> int:
        return self._room.barrier.parties

    def allgather(self, data: Any) -> list[Any]:
        # Pickled, so that threads share no more than processes would.
        self._room.letters[self._rank] = pickle.dumps(data)
        self._room.barrier.wait()
        return [pickle.loads(letter) for letter in self._room.delivered]

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data if self._rank == root else None)[root]

    def barrier(self) -> None:
        self._room.barrier.wait()

    def Split(self, color: int, key: int) -> ThreadBackend:
        members = _split_members(self, color, key)
        if self._rank == members[0]:
            self._room.subgroups[color] = _MeetingRoom(len(members))
            self._room.descendants.append(self._room.subgroups[color])
        self.barrier()
        part = ThreadBackend(self._room.subgroups[color], members.index(self._rank))
        part.world_rank = self.world_rank
        return part

    def abort(self) -> None:
        """Make every present and future collective of the group raise `BrokenBarrierError`."""
        self._room.abort()


def as_comm(given: CommBackend | dist.ProcessGroup) -> CommBackend:
    """`given` as a communicator. A process group is wrapped."""
    if isinstance(given, dist.ProcessGroup):
        return TorchDistBackend(given)
    if not all(hasattr(given, name) for name in ("Get_rank", "Get_size", "allgather")):
        raise TypeError(f"expected a communicator or a process group, not {given!r}")
    return given


def process_group_of(comm: CommBackend) -> dist.ProcessGroup | None:
    """The process group that `comm` wraps, if it wraps one."""
    if not isinstance(comm, TorchDistBackend):
        return None
    return dist.group.WORLD if comm.group is None else comm.group


def resolve_comm(
    world_size: int,
    comm_backend: CommBackend | None = None,
    group: dist.ProcessGroup | None = None,
) -> CommBackend:
    """The communicator a caller means: its own, its process group, or the launcher's."""
    if comm_backend is not None:
        return as_comm(comm_backend)
    if group is not None:
        return TorchDistBackend(group)
    if world_size == 1:
        return ThreadBackend.create(1)[0]
    return TorchDistBackend() if dist.is_initialized() else MPIBackend()
