"""CUDA allocation handles: creating them and passing them between ranks."""

from __future__ import annotations

import ctypes
import enum
import os
from contextlib import ExitStack
from typing import Any

import torch

from ..comm import CommBackend
from ..votes import bounded, gather, vote
from .descriptors import share_descriptors
from .driver import call, context_of, cu


class HandleType(enum.Enum):
    """How a GPU allocation reaches other ranks. The values are the driver's."""

    POSIX_FD = 1
    FABRIC = 8

    @property
    def driver_value(self) -> Any:
        return cu.CUmemAllocationHandleType(self.value)


def device_location(device_index: int) -> Any:
    location = cu.CUmemLocation()
    location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device_index
    return location


def _properties(device_index: int, handle_type: HandleType) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = handle_type.driver_value
    properties.location = device_location(device_index)
    return properties


def granularity(device_index: int, handle_type: HandleType) -> int:
    recommended = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    properties = _properties(device_index, handle_type)
    return int(call("cuMemGetAllocationGranularity", properties, recommended))


def allocate(device_index: int, handle_type: HandleType, size: int, cleanup: ExitStack) -> Any:
    """A new physical allocation, released by `cleanup`."""
    handle = call("cuMemCreate", size, _properties(device_index, handle_type), 0)
    cleanup.callback(call, "cuMemRelease", handle)
    return handle


def share(
    comm: CommBackend, handle_type: HandleType, handle: Any | None, cleanup: ExitStack
) -> dict[int, Any]:
    """Offer `handle` (None: nothing) and return all ranks' offers by rank. Collective.

    `cleanup` releases the imported handles.
    """
    rank = comm.Get_rank()
    handles = {} if handle is None else {rank: handle}
    with ExitStack() as descriptors:

        def export() -> int | bytes | None:
            if handle is None:
                return None
            exported = call("cuMemExportToShareableHandle", handle, handle_type.driver_value, 0)
            if handle_type is HandleType.FABRIC:
                return bytes(exported.data)
            descriptors.callback(os.close, int(exported))
            return int(exported)

        exports: list[Any] = gather(comm, f"exporting a {handle_type.name} handle", export)
        if handle_type is HandleType.FABRIC:
            offers = {peer: it for peer, it in enumerate(exports) if peer != rank and it}
        else:
            offers = descriptors.enter_context(share_descriptors(comm, exports[rank]))

        def import_offers() -> None:
            for peer, offer in offers.items():
                imported = call("cuMemImportFromShareableHandle", offer, handle_type.driver_value)
                cleanup.callback(call, "cuMemRelease", imported)
                handles[peer] = imported

        vote(comm, f"importing {handle_type.name} handles", import_offers)
    return handles


def map_read_write(
    address: int, size: int, handle: Any, device_index: int, cleanup: ExitStack
) -> None:
    """Map `handle` at a reserved `address` for this device, until `cleanup` runs."""
    call("cuMemMap", address, size, 0, handle, 0)
    cleanup.callback(call, "cuMemUnmap", address, size)
    access = cu.CUmemAccessDesc()
    access.location = device_location(device_index)
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    call("cuMemSetAccess", address, size, [access], 1)


def prove(comm: CommBackend, device: torch.device, handle_type: HandleType) -> None:
    """Create, export, import, map and write one granule, or raise `SetupError` on every rank.

    Capability flags are not trusted, and nor is a mapping: an IOMMU or a PCIe switch can drop what
    is written through it.
    """
    with ExitStack() as cleanup:

        def allocate_granule() -> tuple[int, object]:
            call("cuInit", 0)
            cleanup.enter_context(context_of(device))
            size = granularity(device.index, handle_type)
            return size, allocate(device.index, handle_type, size, cleanup)

        size, own = vote(comm, f"allocating {handle_type.name} memory", allocate_granule)
        handles = share(comm, handle_type, own, cleanup)

        def map_all() -> list[int]:
            base = int(call("cuMemAddressReserve", size * len(handles), size, 0, 0))
            cleanup.callback(call, "cuMemAddressFree", base, size * len(handles))
            for peer, handle in handles.items():
                map_read_write(base + peer * size, size, handle, device.index, cleanup)
            return [base + peer * size for peer in range(len(handles))]

        addresses = vote(comm, f"mapping {handle_type.name} memory", map_all)
        _prove_writes_arrive(comm, device, addresses)
        vote(comm, f"releasing {handle_type.name} memory", cleanup.close)


def _prove_writes_arrive(comm: CommBackend, device: torch.device, addresses: list[int]) -> None:
    """Each GPU writes a fresh word to every rank's memory, and each rank reads what it got."""
    rank, words = comm.Get_rank(), (ctypes.c_uint32 * len(addresses))()
    writing, reading = "writing a word to each rank", "reading the ranks' words"

    def write() -> int:
        mark = int.from_bytes(os.urandom(4))
        with context_of(device):
            for address in addresses:
                call("cuMemsetD32", address + rank * 4, mark, 1)
            call("cuStreamSynchronize", 0)
        return mark

    marks = gather(comm, writing, lambda: bounded(writing, write))

    def read() -> None:
        call("cuMemcpyDtoH", ctypes.addressof(words), addresses[rank], ctypes.sizeof(words))
        if lost := [peer for peer, mark in enumerate(marks) if words[peer] != mark]:
            raise RuntimeError(f"the writes of ranks {lost} did not arrive")

    remedy = "Turn off PCIe ACS and the IOMMU, or keep the group within GPUs that NVLink joins."
    vote(comm, reading, read, remedy=remedy)
