"""Hands file descriptors to the other ranks of one host.

Each rank listens on a Unix socket and publishes its name and a secret through the group's
communicator. The socket is abstract, or a file in the temporary folder where the ranks have
separate network namespaces. Ranks then push descriptors to each other. A listener never sends
anything and drops a caller that lacks the secret, so other processes can neither take memory nor
plant it. No privilege is needed, unlike with `pidfd_getfd`.
"""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from ..comm import CommBackend
from ..votes import gather, vote
from .hosts import spans_hosts

_SECRET_BYTES = 32
_RANK_BYTES = 4
_CONNECT_TIMEOUT_SEC = 10.0
# Descriptors in flight count against RLIMIT_NOFILE, so only this many per rank are.
_PEERS_PER_BATCH = 8
_REMEDY = (
    "Ranks on one host need spare file descriptors, and must share either a network namespace or "
    "the folder that TMPDIR names."
)


class _Address(NamedTuple):
    name: str
    secret: bytes


class _Mailbox:
    def __init__(self, cleanup: ExitStack) -> None:
        self.received: dict[int, int] = {}
        self._cleanup = cleanup

    def open(self, as_file: bool) -> _Address:
        name = f"mnnvl-{secrets.token_hex(16)}"
        name = os.path.join(tempfile.gettempdir(), name) if as_file else f"\0{name}"
        self._address = _Address(name, secrets.token_bytes(_SECRET_BYTES))
        self._listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(name)
        if as_file:
            self._cleanup.callback(os.unlink, name)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        return self._address

    def collect(self, senders: list[int]) -> None:
        """Take what has been sent. Senders have finished, so nothing here blocks."""
        while missing := [rank for rank in senders if rank not in self.received]:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                raise ConnectionError(f"no descriptor came from ranks {missing}") from None
            with connection:
                self._admit(connection)

    def _admit(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        try:
            message, descriptors, _, _ = socket.recv_fds(connection, _SECRET_BYTES + _RANK_BYTES, 1)
        except OSError:
            return
        from_a_peer = hmac.compare_digest(message[:_SECRET_BYTES], self._address.secret)
        for descriptor in descriptors:
            if from_a_peer:
                self._cleanup.callback(os.close, descriptor)
                self.received[int.from_bytes(message[_SECRET_BYTES:])] = descriptor
            else:
                os.close(descriptor)


def _send(descriptor: int | None, rank: int, addresses: list[_Address]) -> None:
    if descriptor is None:
        return
    for address in addresses:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_CONNECT_TIMEOUT_SEC)
            connection.connect(address.name)
            socket.send_fds(connection, [address.secret + rank.to_bytes(_RANK_BYTES)], [descriptor])


@contextmanager
def share_descriptors(comm: CommBackend, descriptor: int | None) -> Iterator[dict[int, int]]:
    """Offer `descriptor` (None: nothing) and yield the other ranks' offers by rank. Collective.

    The received descriptors are closed on exit; the caller's own stays open.
    """
    rank, size = comm.Get_rank(), comm.Get_size()
    as_file = spans_hosts(comm)
    with ExitStack() as cleanup:
        mailbox = _Mailbox(cleanup)
        offers = gather(
            comm,
            "opening a Unix socket",
            lambda: (mailbox.open(as_file), descriptor is not None),
            remedy=_REMEDY,
        )
        for first in range(1, size, _PEERS_PER_BATCH):
            distances = range(first, min(first + _PEERS_PER_BATCH, size))
            receivers = [offers[(rank + distance) % size][0] for distance in distances]
            behind = [(rank - distance) % size for distance in distances]
            senders = [peer for peer in behind if offers[peer][1]]
            send = partial(_send, descriptor, rank, receivers)
            vote(comm, "sending descriptors", send, remedy=_REMEDY)
            vote(comm, "receiving descriptors", partial(mailbox.collect, senders), remedy=_REMEDY)
        yield mailbox.received


def prove(comm: CommBackend) -> None:
    """Pass a descriptor between all ranks, or raise `SetupError` on every rank."""
    with open(os.devnull, "rb") as file, share_descriptors(comm, file.fileno()):
        pass
