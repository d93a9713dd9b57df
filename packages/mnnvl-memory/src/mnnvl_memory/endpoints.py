"""Logical endpoints: how CFT kernels name a peer's memory, as (endpoint ID, offset).

This has run against a fake driver only: it needs Blackwell GPUs on a fabric and a CUDA 13.4 driver.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from ._errors import SetupError
from ._memory import driver
from ._memory.driver import call, cu
from ._memory.group import PeerGroup
from ._memory.handles import HandleType
from ._memory.peer_memory import PeerMemory
from .sizes import round_up
from .votes import gather, vote

__all__ = ["Endpoints", "create_endpoints"]

logger = logging.getLogger(__name__)

_READY_TIMEOUT_SEC = 30.0
_POLL_SEC = 0.001
_REMEDY = (
    "CFT needs SM100 GPUs in one fabric clique, IMEX, and a driver and cuda-bindings for CUDA 13.4 "
    "or later."
)


def _fabric_handles() -> Any:
    return cu.CUlogicalEndpointIpcHandleType.CU_LOGICAL_ENDPOINT_IPC_HANDLE_TYPE_FABRIC


def _clique(group: PeerGroup) -> tuple[bytes, int]:
    """Equal on GPUs that can reach each other's endpoints. Raises if this one can have none."""
    if group.device.type != "cuda":
        raise RuntimeError("CPU ranks have no endpoints")
    if group.handle_type is not HandleType.FABRIC:
        raise RuntimeError("the memory is not shared by FABRIC handles")
    # The first two are flags; the third is a mask in which FABRIC is bit 0.
    for feature in ("UNICAST_SUPPORTED", "COUNTED_OPS_SUPPORTED", "SUPPORTED_HANDLE_TYPES"):
        if not driver.attribute(f"LOGICAL_ENDPOINT_{feature}", group.device.index) & 1:
            raise RuntimeError(f"the GPU lacks LOGICAL_ENDPOINT_{feature}")
    device = driver.device_handle(group.device.index)
    cluster = bytes(call("cuDeviceGetFabricClusterUuid", device).bytes)
    cliques, count = call("cuDeviceGetCliqueInfo", call("cuDeviceGetCliqueCount", device), device)
    for clique in cliques[:count]:
        if any(cluster) and clique.type == cu.CUcliqueType.CU_CLIQUE_TYPE_UNICAST_LOGICAL_ENDPOINT:
            return cluster, int(clique.id)
    raise RuntimeError("the GPU is in no fabric clique for endpoints")


def _wait_until_ready(ids: Iterable[int]) -> None:
    deadline = time.monotonic() + _READY_TIMEOUT_SEC
    for id in ids:
        while not call("cuLogicalEndpointQuery", id, 1):
            if time.monotonic() > deadline:
                raise TimeoutError(f"endpoint {id} was not ready within {_READY_TIMEOUT_SEC:g} s")
            time.sleep(_POLL_SEC)


class _EndpointSet:
    """The endpoints under one range of IDs. They are made anew for each physical memory."""

    def __init__(self, memory: PeerMemory) -> None:
        self._size = memory.size
        self._allocated = memory.rank_stride
        self._live = ExitStack()
        self._ids = ExitStack()
        with driver.context_of(memory.device):
            self.base_id = int(call("cuLogicalEndpointIdReserve", memory.world_size))
        self._ids.callback(call, "cuLogicalEndpointIdRelease", self.base_id, memory.world_size)

    def bind(self, group: PeerGroup, slots: Sequence[int], handle: Any, cleanup: ExitStack) -> None:
        comm, own_id = group.comm, self.base_id + slots[group.rank]
        cliques = gather(comm, "asking for endpoints", lambda: _clique(group), remedy=_REMEDY)
        if strangers := [slots[peer] for peer, it in enumerate(cliques) if it != cliques[0]]:
            raise SetupError(
                f"ranks {strangers} are not in the fabric clique of rank {slots[0]}", _REMEDY
            )
        cleanup.callback(self._live.close)
        exports = gather(
            comm,
            "creating endpoints",
            lambda: self._create(own_id, group.device.index, handle),
            remedy=_REMEDY,
        )
        offers = {self.base_id + slot: it for slot, it in zip(slots, exports, strict=True)}
        del offers[own_id]
        vote(comm, "importing endpoints", lambda: self._import(offers), remedy=_REMEDY)

    def release(self) -> None:
        with self._ids:
            self._live.close()

    def _create(self, id: int, device_index: int, handle: Any) -> bytes:
        device = driver.device_handle(device_index)
        properties = cu.CUlogicalEndpointProp()
        properties.type = cu.CUlogicalEndpointType.CU_LOGICAL_ENDPOINT_TYPE_UNICAST
        properties.unicast.device = device
        properties.size = self._allocated
        properties.ipcHandleTypes = int(_fabric_handles())
        properties.flags = int(cu.CUlogicalEndpointFlag.CU_LOGICAL_ENDPOINT_FLAG_COUNTED_OPS)
        alignment, largest = map(int, call("cuLogicalEndpointGetLimits", properties))
        properties.size = size = round_up(self._size, alignment)
        if size > min(largest, self._allocated):
            raise RuntimeError(
                f"an endpoint binds multiples of {alignment} bytes, up to {largest}, which does "
                f"not fit {self._size} bytes in an allocation of {self._allocated}"
            )
        call("cuLogicalEndpointCreate", id, properties)
        self._live.callback(call, "cuLogicalEndpointDestroy", id)
        _wait_until_ready([id])
        call("cuLogicalEndpointBindMem", id, device, 0, handle, 0, size, 0)
        self._live.callback(call, "cuLogicalEndpointUnbind", id, device, 0, size)
        return bytes(call("cuLogicalEndpointExport", id, _fabric_handles()).data)

    def _import(self, offers: dict[int, bytes]) -> None:
        for id, offer in offers.items():
            call("cuLogicalEndpointImport", id, offer, _fabric_handles())
            self._live.callback(call, "cuLogicalEndpointDestroy", id)
        _wait_until_ready(offers)


class Endpoints:
    """An endpoint for each rank of `memory`, bound at offset 0 to that rank's bytes. Collective.

    Rank r's endpoint has the ID `base_id + r`; 0 is a valid ID, and `base_id` differs between
    processes. If any step fails anywhere, every rank raises a `SetupError` with the reason.

    The endpoints are suspended, restored, reconnected and closed with the memory, under the same
    IDs. If they cannot be restored the remap raises, because captured graphs may use them.
    """

    def __init__(self, memory: PeerMemory) -> None:
        group = memory.group
        self._memory = memory
        with ExitStack() as undo:

            def reserve() -> _EndpointSet:
                memory._require_mapped()
                _clique(group)  # Its reasons are clearer than those of an old driver.
                reserved = _EndpointSet(memory)
                undo.callback(reserved.release)
                return reserved

            self._set = vote(group.comm, "reserving endpoints", reserve, remedy=_REMEDY)
            memory._attach(self._set)
            memory._holdings.reserved.push(undo.pop_all())
        self.base_id = self._set.base_id

    def close(self) -> None:
        """Release the endpoints and keep the memory. Local and repeatable.

        A put to a released endpoint is undefined, so peers must have finished theirs.
        """
        memory = self._memory
        if self._set in memory._attachments:
            memory._attachments.remove(self._set)
            with driver.context_of(memory.device):
                driver.synchronize(memory.device)
                self._set.release()


def create_endpoints(memory: PeerMemory) -> Endpoints | None:
    """`Endpoints(memory)`, or None on every rank, with the reason logged. Collective."""
    try:
        return Endpoints(memory)
    except SetupError as refusal:
        if refusal.rank_lost:
            raise
        logger.info("CFT is off, because %s", refusal)
        return None
