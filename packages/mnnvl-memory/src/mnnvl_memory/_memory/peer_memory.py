"""Memory that every rank of a group can address, at addresses that never change."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from ..comm import CommBackend, as_comm
from ..votes import allgather, create_on_all_ranks, require_equal, vote
from . import driver, release
from .address_ranges import AddressRange, DeviceRange, HostRange
from .group import PeerGroup


class Attachment(Protocol):
    """Another way to reach the same physical memory. It must not refer to the `PeerMemory`."""

    def bind(self, group: PeerGroup, slots: Sequence[int], handle: Any, cleanup: ExitStack) -> None:
        """Attach to this rank's allocation `handle` until `cleanup` runs. Collective."""


class PeerMemory:
    """`size` uninitialised bytes on each rank of `group`, mapped by all of them. Collective.

    Rank i's bytes start at `ptr + i * rank_stride`. The stride is `size` rounded up to the
    driver's granularity and to `alignment`.

    GPU memory that is dropped without `close` is freed when the process next creates, unmaps or
    closes any.
    """

    def __init__(self, group: PeerGroup, size: int, *, alignment: int = 1) -> None:
        require_equal(group.comm, "the memory", {"size": size, "alignment": alignment})
        if size <= 0 or alignment <= 0:
            raise ValueError(f"size and alignment must be positive, not {size} and {alignment}")
        self.group = group
        self.size = size
        self.rank = group.rank
        self.world_size = group.size
        self.device = group.device
        #: The ranks whose memory is mapped: all of them, unless `reconnect` left some out.
        self.connected_ranks: tuple[int, ...] = tuple(range(group.size))
        self._mapped = False
        self._attachments: list[Attachment] = []
        self._holdings = release.Holdings(self.device)
        release.release_abandoned()
        kind = DeviceRange if group.device.type == "cuda" else HostRange
        self._addresses: AddressRange = create_on_all_ranks(
            group.comm,
            lambda: kind(group, size, alignment),
            lambda addresses: addresses.free(),
            step="reserving addresses",
        )
        self.ptr = self._addresses.base
        self.rank_stride = self._addresses.stride
        self._holdings.reserved.callback(self._addresses.free)
        self._finalizer = weakref.finalize(self, release.abandon, self._holdings)
        self._finalizer.atexit = False  # The driver may be gone by then, and exit frees it all.
        try:
            self._map(group, self.connected_ranks)
        except BaseException:
            self.close()
            raise

    @property
    def mapped(self) -> bool:
        """Whether physical memory stands behind the addresses."""
        return self._mapped

    def as_torch_strided_tensor(self, dtype: torch.dtype) -> torch.Tensor:
        """A `[world_size, size / itemsize]` view; row i is rank i's memory."""
        self._require_mapped()
        with torch.inference_mode(False):
            rows = self._addresses.tensor(self).view(dtype).view(self.world_size, -1)
            return rows[:, : self.size // dtype.itemsize]

    def reconnect(self, ranks: Sequence[int], comm_backend: CommBackend) -> None:
        """Swap in new, uninitialised memory that only `ranks` share. Collective over them.

        `comm_backend` holds exactly those ranks, in any order. A rank that is left out keeps
        the old memory, so nothing it writes later can reach the others.
        """
        self._require_own()
        comm_backend = as_comm(comm_backend)
        members = allgather(comm_backend, "reconnecting", self.rank)
        require_equal(comm_backend, "who takes part", {"ranks": sorted(set(ranks))})
        attached = [type(it).__name__ for it in self._attachments]
        require_equal(comm_backend, "what is bound to the memory", {"attached": attached})
        if sorted(members) != sorted(set(ranks)):
            raise ValueError(
                f"the communicator holds ranks {sorted(members)}, not {sorted(set(ranks))}"
            )
        vote(comm_backend, "reconnecting", self._require_open)
        vote(comm_backend, release.FINISHING, lambda: release.finish_work(self.device))
        group = PeerGroup(comm_backend, device=self.device)
        vote(comm_backend, "releasing memory", self._unmap)
        self._map(group, members)

    def close(self) -> None:
        """Free this rank's mappings once its queued work is done. Local and repeatable."""
        self._mapped = False
        self._attachments.clear()
        if self._finalizer.detach():
            self._holdings.release()
            release.release_abandoned()

    def _require_own(self) -> None:
        if self._holdings.are_inherited:
            raise RuntimeError("the memory belongs to the process that this one was forked from")

    def _require_open(self) -> None:
        self._require_own()
        if not self._finalizer.alive:
            raise RuntimeError("the memory is closed")

    def _require_mapped(self) -> None:
        self._require_open()
        if not self._mapped:
            raise RuntimeError("the memory is suspended: remap it first")

    def _attach(self, attachment: Attachment) -> None:
        """Bind `attachment` now, and again whenever the physical memory is replaced."""
        with driver.context_of(self.device), ExitStack() as cleanup:
            attachment.bind(self.group, self._slots, self._handle, cleanup)
            self._holdings.physical.push(cleanup.pop_all())
        self._attachments.append(attachment)

    def _map(self, group: PeerGroup, slots: Sequence[int]) -> None:
        with driver.context_of(self.device), ExitStack() as cleanup:
            self._handle = self._addresses.back(group, slots, cleanup)
            for attachment in self._attachments:
                attachment.bind(group, slots, self._handle, cleanup)
            self._holdings.physical.push(cleanup.pop_all())
        self.group = group
        self._slots = tuple(slots)
        self.connected_ranks = tuple(sorted(slots))
        self._mapped = True

    def _unmap(self) -> None:
        self._mapped = False
        with driver.context_of(self.device):
            self._holdings.physical.close()
        release.release_abandoned()


def unmap_mnnvl_memory(
    memory: PeerMemory, before_release: Callable[[], object] | None = None
) -> bool:
    """Free the physical memory and keep the addresses. Collective.

    `before_release` runs once every rank is idle. Returns False, without communicating, if the
    memory is already unmapped.
    """
    if not memory.mapped:
        return False
    memory._require_own()
    comm = memory.group.comm
    vote(comm, release.FINISHING, lambda: release.finish_work(memory.device))
    if before_release is not None:
        vote(comm, "preparing to release memory", before_release)
    vote(comm, "releasing memory", memory._unmap)
    return True


def remap_mnnvl_memory(memory: PeerMemory, comm_backend: CommBackend) -> bool:
    """Put new, uninitialised memory at the old addresses. Collective.

    Returns False, without communicating, if the memory is mapped.
    """
    if memory.mapped:
        return False
    memory._require_own()
    comm_backend = as_comm(comm_backend)

    def require_same_place() -> None:
        memory._require_open()
        before = (memory.group.rank, memory.group.size)
        now = (comm_backend.Get_rank(), comm_backend.Get_size())
        if now != before:
            raise RuntimeError(f"(rank, size) was {before} and is now {now}")

    vote(comm_backend, "remapping", require_same_place)
    memory.reconnect(memory.connected_ranks, comm_backend)
    return True
