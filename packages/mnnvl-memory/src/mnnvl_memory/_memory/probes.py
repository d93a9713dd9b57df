"""What a GPU says it can do. Only a real allocation proves it; see `PeerGroup`."""

from __future__ import annotations

import ctypes
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ..comm import CommBackend, resolve_comm
from ..devices import resolve_device
from ..votes import all_ranks_agree
from .driver import attribute, call, device_handle

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Clique(NamedTuple):
    """GPUs reach each other across hosts only if these are equal."""

    cluster: uuid.UUID
    id: int


def gpu_uuid(device_index: int) -> uuid.UUID:
    """Names a GPU in every process, which its index does not."""
    return uuid.UUID(bytes=bytes(call("cuDeviceGetUuid", device_handle(device_index)).bytes))


@contextmanager
def _nvml(device_index: int) -> Iterator[tuple[Any, Any]]:
    import pynvml

    pynvml.nvmlInit()
    try:
        # NVML ignores CUDA_VISIBLE_DEVICES, so its indices are not CUDA's.
        yield pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu_uuid(device_index)}")
    finally:
        pynvml.nvmlShutdown()


def fabric_clique(device_index: int) -> Clique:
    """The GPU's place in a multi-host NVLink fabric. Raises, with the reason, if it has none."""
    with _nvml(device_index) as (nvml, gpu):
        info = nvml.c_nvmlGpuFabricInfo_v2_t()  # The oldest version, which every driver takes.
        nvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(info))
        if info.state != nvml.NVML_GPU_FABRIC_STATE_COMPLETED or info.status != nvml.NVML_SUCCESS:
            raise RuntimeError(
                f"the GPU is not registered with a fabric (state {info.state}, "
                f"status {info.status})"
            )
        cluster = uuid.UUID(bytes=bytes(info.clusterUuid))
    if not cluster.int:
        raise RuntimeError("the GPU's fabric has no cluster UUID, so it ends at this host")
    return Clique(cluster, int(info.cliqueId))


def nvlink_states(device_index: int) -> list[bool]:
    """For each NVLink of the GPU that can carry peer traffic, whether it is up."""
    states = []
    with _nvml(device_index) as (nvml, gpu):
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            try:
                if nvml.nvmlDeviceGetNvLinkCapability(
                    gpu, link, nvml.NVML_NVLINK_CAP_P2P_SUPPORTED
                ):
                    states.append(bool(nvml.nvmlDeviceGetNvLinkState(gpu, link)))
            except (nvml.NVMLError_NotSupported, nvml.NVMLError_InvalidArgument):
                continue  # The GPU has no such link.
    return states


def nvlink_joins(device_index: int, peer: uuid.UUID) -> bool:
    """Whether this GPU reaches `peer`, a GPU of the same machine, over NVLink."""
    with _nvml(device_index) as (nvml, gpu):
        other = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{peer}")
        status = nvml.nvmlDeviceGetP2PStatus(gpu, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == nvml.NVML_P2P_STATUS_OK)


def answer(what: str, probe: Callable[[], T]) -> T | None:
    """`probe()`, or None if the driver or NVML has no answer."""
    try:
        return probe()
    except Exception as error:
        logger.debug("no %s: %s: %s", what, type(error).__name__, error)
        return None


def _holds(what: str, probe: Callable[[], object]) -> bool:
    return bool(answer(what, probe))


def is_multicast_supported(device_idx: int) -> bool:
    """Whether the driver offers multicast on this GPU. Never raises."""
    return _holds("multicast", lambda: attribute("MULTICAST_SUPPORTED", device_idx))


def is_mnnvl_fabric_supported(device_idx: int) -> bool:
    """Whether this GPU offers FABRIC handles and has joined a multi-host fabric. Never raises."""
    return _holds(
        "fabric",
        lambda: attribute("HANDLE_TYPE_FABRIC_SUPPORTED", device_idx) and fabric_clique(device_idx),
    )


def has_working_nvlinks(need_all_up: bool = True) -> bool:
    def probe() -> bool:
        states = nvlink_states(resolve_device("cuda").index)
        return bool(states) and (all(states) or not need_all_up)

    return _holds("NVLink", probe)


def all_ranks_support_mnnvl(
    local_supported: bool,
    world_size: int,
    comm_backend: CommBackend | None = None,
    group: dist.ProcessGroup | None = None,
) -> bool:
    """Whether `local_supported` is true on all `world_size` ranks. Collective; never raises."""
    try:
        comm = resolve_comm(world_size, comm_backend, group)
        if comm.Get_size() != world_size:
            raise ValueError(f"the communicator holds {comm.Get_size()} ranks, not {world_size}")
        return all_ranks_agree(comm, local_supported)
    except Exception as error:
        logger.warning("the ranks could not vote on MNNVL, so it counts as unsupported: %s", error)
        return False
