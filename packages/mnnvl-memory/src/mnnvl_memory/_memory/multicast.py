"""Peer memory with one more address, at which a store reaches every rank.

This has run against a fake driver only: it needs GPUs on an NVSwitch.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from .._errors import SetupError
from ..votes import gather, require_equal, vote
from . import driver, handles
from .driver import call, cu
from .group import PeerGroup
from .peer_memory import PeerMemory
from .probes import gpu_uuid

_REMEDY = (
    "Multicast needs one GPU per rank, all on one NVSwitch fabric with its fabric manager running; "
    "`mnnvl-memory doctor` shows what is missing."
)


def _properties(group: PeerGroup, size: int) -> Any:
    properties = cu.CUmulticastObjectProp()
    properties.numDevices = group.size
    properties.size = size
    properties.handleTypes = group.handle_type.value
    return properties


def _granularity(group: PeerGroup, size: int) -> int:
    """The multicast granularity, if every rank may try multicast. Collective."""

    def probe() -> tuple[int, object]:
        if group.device.type != "cuda":
            raise RuntimeError("CPU ranks have no multicast")
        if not driver.attribute("MULTICAST_SUPPORTED", group.device.index):
            raise RuntimeError("the driver offers no multicast on this GPU")
        # The recommended granularity can be 512 MiB.
        minimum = cu.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_MINIMUM
        with driver.context_of(group.device):
            granule = int(call("cuMulticastGetGranularity", _properties(group, size), minimum))
        return granule, gpu_uuid(group.device.index)

    answers = gather(group.comm, "asking for multicast", probe, remedy=_REMEDY)
    # Binding would wait for ever for as many devices as there are ranks.
    if len({gpu for _, gpu in answers}) < group.size:
        raise SetupError("several ranks share a GPU", _REMEDY)
    return max(granule for granule, _ in answers)


class _MulticastMapping:
    """A multicast object over all ranks' memory, mapped at a fixed address."""

    def __init__(self, address: int, size: int) -> None:
        self._address = address
        self._size = size

    def bind(self, group: PeerGroup, slots: Sequence[int], handle: Any, cleanup: ExitStack) -> None:
        comm, index, size = group.comm, group.device.index, self._size

        def create() -> Any:
            if group.rank != 0:
                return None
            created = call("cuMulticastCreate", _properties(group, size))
            cleanup.callback(call, "cuMemRelease", created)
            return created

        created = vote(comm, "creating a multicast object", create, remedy=_REMEDY)
        team = handles.share(comm, group.handle_type, created, cleanup)[0]

        def join() -> None:
            call("cuMulticastAddDevice", team, driver.device_handle(index))

        def bind_and_map() -> None:
            device = driver.device_handle(index)
            call("cuMulticastBindMem", team, 0, handle, 0, size, 0)
            cleanup.callback(call, "cuMulticastUnbind", team, device, 0, size)
            handles.map_read_write(self._address, size, team, index, cleanup)

        # Binding and mapping block until every device has joined, so joining is voted on first.
        vote(comm, "joining the multicast object", join, remedy=_REMEDY)
        vote(comm, "binding memory to the multicast object", bind_and_map, remedy=_REMEDY)


class MulticastMemory(PeerMemory):
    """`PeerMemory` that is also mapped at `multicast_ptr`. Collective.

    Only `multimem` instructions may use that address. It stays the same over a checkpoint, which
    frees the switch's multicast slot. Without multicast, every rank raises `SetupError`.
    """

    def __init__(self, group: PeerGroup, size: int) -> None:
        require_equal(group.comm, "the memory", {"size": size})
        if size <= 0:
            raise ValueError(f"size must be positive, not {size}")
        granule = _granularity(group, size)
        super().__init__(group, size, alignment=granule)

        def reserve() -> int:
            with driver.context_of(self.device):
                address = int(call("cuMemAddressReserve", self.rank_stride, granule, 0, 0))
            self._holdings.reserved.callback(call, "cuMemAddressFree", address, self.rank_stride)
            return address

        try:
            self.multicast_ptr = vote(group.comm, "reserving a multicast address", reserve)
            self._attach(_MulticastMapping(self.multicast_ptr, self.rank_stride))
        except BaseException:
            self.close()
            raise
