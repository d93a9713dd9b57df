"""Memory that every rank of a group can address, at addresses that never change."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from . import _driver
from ._address_ranges import AddressRange, DeviceRange, HostRange
from .comm import CommBackend
from .group import PeerGroup
from .votes import create_on_all_ranks, require_equal, vote


def _release(device: torch.device, physical: ExitStack, addresses: AddressRange) -> None:
    with ExitStack() as steps:
        steps.callback(addresses.free)
        steps.callback(physical.close)
        _driver.synchronize(device)


class PeerMemory:
    """`size` uninitialised bytes on each rank of `group`, mapped by all of them. Collective.

    Rank i's bytes start at `ptr + i * rank_stride`. The stride is `size` rounded up to the
    driver's granularity and to `alignment`.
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
        self._physical = ExitStack()
        kind = DeviceRange if group.device.type == "cuda" else HostRange
        self._addresses: AddressRange = create_on_all_ranks(
            group.comm,
            lambda: kind(group, size, alignment),
            lambda addresses: addresses.free(),
            step="reserving addresses",
        )
        self.ptr = self._addresses.base
        self.rank_stride = self._addresses.stride
        self._finalizer = weakref.finalize(
            self, _release, self.device, self._physical, self._addresses
        )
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
        self._require_open()
        if not self._mapped:
            raise RuntimeError("the memory is suspended: remap it first")
        with torch.inference_mode(False):
            rows = self._addresses.tensor(self).view(dtype).view(self.world_size, -1)
            return rows[:, : self.size // dtype.itemsize]

    def reconnect(self, ranks: Sequence[int], comm_backend: CommBackend) -> None:
        """Swap in new, uninitialised memory that only `ranks` share. Collective over them.

        `comm_backend` holds exactly those ranks, in any order. A rank that is left out keeps
        the old memory, so nothing it writes later can reach the others.
        """
        members = comm_backend.allgather(self.rank)
        require_equal(comm_backend, "who takes part", {"ranks": sorted(set(ranks))})
        if sorted(members) != sorted(set(ranks)):
            raise ValueError(
                f"the communicator holds ranks {sorted(members)}, not {sorted(set(ranks))}"
            )
        vote(comm_backend, "reconnecting", self._require_open)
        vote(comm_backend, "finishing queued work", lambda: _driver.synchronize(self.device))
        group = PeerGroup(comm_backend, device=self.device)
        vote(comm_backend, "releasing memory", self._unmap)
        self._map(group, members)

    def close(self) -> None:
        """Free this rank's mappings once its queued work is done. Local and repeatable."""
        self._mapped = False
        self._finalizer()

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("the memory is closed")

    def _map(self, group: PeerGroup, slots: Sequence[int]) -> None:
        with ExitStack() as cleanup:
            self._addresses.back(group, slots, cleanup)
            self._physical.push(cleanup.pop_all())
        self.group = group
        self.connected_ranks = tuple(sorted(slots))
        self._mapped = True

    def _unmap(self) -> None:
        self._mapped = False
        self._physical.close()


def unmap_mnnvl_memory(
    memory: PeerMemory, before_release: Callable[[], object] | None = None
) -> bool:
    """Free the physical memory and keep the addresses. Collective.

    `before_release` runs once every rank is idle. Returns False, without communicating, if the
    memory is already unmapped.
    """
    if not memory.mapped:
        return False
    comm = memory.group.comm
    vote(comm, "finishing queued work", lambda: _driver.synchronize(memory.device))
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

    def require_same_place() -> None:
        memory._require_open()
        before = (memory.group.rank, memory.group.size)
        now = (comm_backend.Get_rank(), comm_backend.Get_size())
        if now != before:
            raise RuntimeError(f"(rank, size) was {before} and is now {now}")

    vote(comm_backend, "remapping", require_same_place)
    memory.reconnect(memory.connected_ranks, comm_backend)
    return True
