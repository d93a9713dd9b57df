"""A fixed range of addresses with one slot per rank, and the physical memory behind it."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from ..devices import bytes_at
from ..sizes import round_up
from ..votes import vote
from . import driver, handles
from .descriptors import share_descriptors
from .driver import call
from .group import PeerGroup

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_BLANK_PAGES = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE


class AddressRange(Protocol):
    base: int
    stride: int

    def back(self, group: PeerGroup, slots: Sequence[int], cleanup: ExitStack) -> Any:
        """Put new memory of the group's rank i in `slots[i]` until `cleanup` runs. Collective.

        Returns the driver's handle of this rank's memory, if there is one.
        """

    def tensor(self, owner: object) -> torch.Tensor:
        """The whole range as flat uint8. It keeps `owner` alive."""

    def free(self) -> None:
        """Give the addresses back."""


class DeviceRange:
    """CUDA virtual memory."""

    def __init__(self, group: PeerGroup, size: int, alignment: int) -> None:
        self._device = group.device
        with driver.context_of(group.device):
            granule = handles.granularity(group.device.index, group.handle_type)
            self.stride = round_up(size, math.lcm(granule, alignment))
            self._size = self.stride * group.size
            base_alignment = max(granule, alignment & -alignment)
            self.base = int(call("cuMemAddressReserve", self._size, base_alignment, 0, 0))

    def back(self, group: PeerGroup, slots: Sequence[int], cleanup: ExitStack) -> Any:
        index = self._device.index
        own = vote(
            group.comm,
            f"allocating {self.stride} bytes of GPU memory",
            lambda: handles.allocate(index, group.handle_type, self.stride, cleanup),
            remedy="Free GPU memory, or lower the capacity.",
        )
        shared = handles.share(group.comm, group.handle_type, own, cleanup)

        def map_all() -> None:
            for peer, handle in shared.items():
                address = self.base + slots[peer] * self.stride
                handles.map_read_write(address, self.stride, handle, index, cleanup)

        vote(group.comm, "mapping the peers' memory", map_all)
        return own

    def tensor(self, owner: object) -> torch.Tensor:
        return bytes_at(self.base, self._size, self._device, owner)

    def free(self) -> None:
        call("cuMemAddressFree", self.base, self._size)


@functools.cache
def _libc_mmap() -> Any:
    # Python's mmap cannot map at a chosen address.
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_ssize_t
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


class HostRange:
    """Shared memory of one host. A slot without memory reads as zeros instead of faulting."""

    def __init__(self, group: PeerGroup, size: int, alignment: int) -> None:
        self.stride = round_up(size, math.lcm(mmap.PAGESIZE, alignment))
        self._size = self.stride * group.size
        self._reservation = mmap.mmap(-1, self._size, flags=_BLANK_PAGES)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self._reservation))

    def _replace(self, slot: int, flags: int, descriptor: int) -> None:
        address, access = self.base + slot * self.stride, mmap.PROT_READ | mmap.PROT_WRITE
        if _libc_mmap()(address, self.stride, access, flags | _MAP_FIXED, descriptor, 0) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def back(self, group: PeerGroup, slots: Sequence[int], cleanup: ExitStack) -> None:
        with ExitStack() as descriptors:

            def allocate() -> int:
                descriptor = os.memfd_create("mnnvl-memory")
                descriptors.callback(os.close, descriptor)
                os.ftruncate(descriptor, self.stride)
                return descriptor

            own = vote(group.comm, f"allocating {self.stride} bytes of shared memory", allocate)
            offers = descriptors.enter_context(share_descriptors(group.comm, own))

            def map_all() -> None:
                for peer, descriptor in {**offers, group.rank: own}.items():
                    self._replace(slots[peer], mmap.MAP_SHARED, descriptor)
                    cleanup.callback(self._replace, slots[peer], _BLANK_PAGES, -1)

            vote(group.comm, "mapping the peers' memory", map_all)

    def tensor(self, owner: object) -> torch.Tensor:
        return bytes_at(self.base, self._size, torch.device("cpu"), (owner, self._reservation))

    def free(self) -> None:
        # Tensors hold the reservation too, so one that outlives the memory cannot crash.
        del self._reservation
