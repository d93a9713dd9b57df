"""A group of ranks that has proved it can share memory."""

from __future__ import annotations

import logging
from functools import cache

from .._errors import SetupError
from ..comm import CommBackend, as_comm
from ..devices import DeviceLike, resolve_device
from ..votes import require_equal, vote
from . import descriptors, handles
from .handles import HandleType
from .hosts import spans_hosts, spans_machines
from .links import Link, find_links, pairs_joined_by

logger = logging.getLogger(__name__)


class NoSharedMemoryError(SetupError):
    """The ranks share no NVLink domain (or, on the CPU, no host)."""


class PeerGroup:
    """Ranks, their devices, and the one way they share every kind of memory. Collective.

    The handle type is chosen by sending data through a real allocation: FABRIC where every rank
    can, else POSIX descriptors on one host. Otherwise every rank raises `NoSharedMemoryError`.
    """

    def __init__(self, comm: CommBackend, *, device: DeviceLike = None) -> None:
        self.comm = comm = as_comm(comm)
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()
        self.device = vote(comm, "choosing a device", lambda: resolve_device(device))
        require_equal(comm, "where they run", {"device type": self.device.type})
        self.spans_hosts = spans_hosts(comm)
        self._spans_machines = self.spans_hosts and spans_machines(comm)
        self.handle_type = self._choose_handle_type()
        #: `links[a][b]` says what joins ranks a and b.
        self.links = find_links(comm, self.device)
        if self.rank == 0 and (pairs := pairs_joined_by(self.links, Link.PCIE)):
            _warn_once_of_pcie(pairs)

    def _choose_handle_type(self) -> HandleType:
        if self.device.type == "cpu":
            if self._spans_machines:
                raise NoSharedMemoryError("CPU ranks on different hosts cannot share memory")
        elif self._has_fabric():
            return HandleType.FABRIC
        try:
            if self.device.type == "cuda":
                handles.prove(self.comm, self.device, HandleType.POSIX_FD)
            elif self.spans_hosts:
                descriptors.prove(self.comm)
        except SetupError as refusal:
            if refusal.rank_lost:
                raise
            raise NoSharedMemoryError(
                f"the ranks cannot map each other's memory: {refusal.reason}",
                refusal.remedy
                or "Their GPUs need peer access; `mnnvl-memory doctor` shows what is missing.",
            ) from refusal
        return HandleType.POSIX_FD

    def _has_fabric(self) -> bool:
        try:
            handles.prove(self.comm, self.device, HandleType.FABRIC)
        except SetupError as refusal:
            if refusal.rank_lost:
                raise
            if self._spans_machines:
                raise NoSharedMemoryError(
                    f"the ranks span hosts and share no NVLink fabric: {refusal.reason}",
                    'If only a network joins the hosts, use the "auto" backend. If NVLink does, '
                    "each needs the IMEX daemon and a channel; `mnnvl-memory doctor` says which.",
                ) from refusal
            logger.debug("sharing memory by POSIX descriptor, because %s", refusal)
            return False
        return True


@cache
def _warn_once_of_pcie(pairs: str) -> None:
    logger.warning(
        "no NVLink joins %s, so their rows cross PCIe. That is far slower and untested. Keep a "
        "group within GPUs that NVLink joins; `mnnvl-memory doctor` shows the links",
        pairs,
    )
