"""Where the ranks of a group run."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path

from ..comm import CommBackend
from ..votes import allgather


def _host_identity() -> str:
    """The machine, and after a slash its network namespace."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def identity() -> str:
    """Equal for ranks of one container."""
    return _host_identity()


def machine() -> str:
    """Names this machine until it restarts. Its containers give the same name."""
    return _host_identity().partition("/")[0]


def _identities(comm: CommBackend) -> set[str]:
    return set(allgather(comm, "finding the ranks' hosts", _host_identity()))


def spans_hosts(comm: CommBackend) -> bool:
    """Whether the ranks run on several hosts. Collective.

    Containers with separate network namespaces count as separate hosts.
    """
    return len(_identities(comm)) > 1


def spans_machines(comm: CommBackend) -> bool:
    """Whether the ranks run on several kernels, between which no descriptor passes. Collective."""
    return len({identity.partition("/")[0] for identity in _identities(comm)}) > 1
