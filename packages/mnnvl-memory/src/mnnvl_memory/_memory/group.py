"""A group of ranks that has proved it can share memory."""

from __future__ import annotations

import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

from .._errors import SetupError
from ..comm import CommBackend, as_comm
from ..devices import DeviceLike, resolve_device
from ..votes import allgather, require_equal, vote
from . import handles
from .handles import HandleType

logger = logging.getLogger(__name__)


class NoSharedMemoryError(SetupError):
    """The ranks share no NVLink domain (or, on the CPU, no host)."""


def _host_identity() -> str:
    """Equal for ranks that can reach each other's Unix sockets."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def spans_hosts(comm: CommBackend) -> bool:
    """Whether the ranks run on several hosts. Collective.

    Containers with separate network namespaces count as separate hosts.
    """
    return len(set(allgather(comm, "finding the ranks' hosts", _host_identity()))) > 1


class PeerGroup:
    """Ranks, their devices, and the one way they share every kind of memory. Collective.

    The handle type is chosen by sharing a real allocation: FABRIC where every rank can, else
    POSIX descriptors on one host. Otherwise every rank raises `NoSharedMemoryError`.
    """

    def __init__(self, comm: CommBackend, *, device: DeviceLike = None) -> None:
        self.comm = comm = as_comm(comm)
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()
        self.device = vote(comm, "choosing a device", lambda: resolve_device(device))
        require_equal(comm, "where they run", {"device type": self.device.type})
        self.spans_hosts = spans_hosts(comm)
        self.handle_type = self._choose_handle_type()

    def _choose_handle_type(self) -> HandleType:
        if self.device.type == "cpu":
            if self.spans_hosts:
                raise NoSharedMemoryError("CPU ranks on different hosts cannot share memory")
            return HandleType.POSIX_FD
        try:
            handles.prove(self.comm, self.device, HandleType.FABRIC)
            return HandleType.FABRIC
        except SetupError as refusal:
            if refusal.rank_lost:
                raise
            if self.spans_hosts:
                raise NoSharedMemoryError(
                    f"the ranks span hosts and share no NVLink fabric: {refusal.reason}",
                    "Every host needs the IMEX daemon and a channel in "
                    "/dev/nvidia-caps-imex-channels; `mnnvl-memory doctor` shows what is missing.",
                ) from refusal
            logger.debug("sharing memory by POSIX descriptor, because %s", refusal)
        try:
            handles.prove(self.comm, self.device, HandleType.POSIX_FD)
        except SetupError as refusal:
            if refusal.rank_lost:
                raise
            raise NoSharedMemoryError(
                f"the ranks cannot map each other's memory: {refusal.reason}",
                refusal.remedy
                or "Their GPUs need peer access; `mnnvl-memory doctor` shows what is missing.",
            ) from refusal
        return HandleType.POSIX_FD
