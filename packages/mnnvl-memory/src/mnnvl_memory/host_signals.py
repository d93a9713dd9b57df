"""How CPU ranks wait for each other: one process-shared semaphore for each ordered pair.

A post publishes everything the sender wrote before it. Posts are counted, so a fast rank cannot
overwrite one, and a waiting rank sleeps in the OS.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Iterable
from typing import Any

import torch

from .faults import FaultMonitor

__all__ = ["HostSignals"]

_SEMAPHORE_BYTES = 32  # sizeof(sem_t) on x86-64 and aarch64
# Semaphores time out by the wall clock, which can jump; short naps keep the deadline monotonic.
_NAP_NS = 100_000_000


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.sem_init.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_uint]
    libc.sem_post.argtypes = [ctypes.c_void_p]
    libc.sem_trywait.argtypes = [ctypes.c_void_p]
    libc.sem_timedwait.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    return libc


class HostSignals:
    """Signals over `table`: uint8 `[world_size, bytes_per_rank(world_size)]`, 8-byte aligned.

    Every rank calls `reset`, and all meet at a barrier, before the first post.
    """

    def __init__(self, table: torch.Tensor, rank: int, monitor: FaultMonitor) -> None:
        self._table = table
        self._monitor = monitor
        base, stride, peers = table.data_ptr(), table.stride(0), range(table.shape[0])
        self._outgoing = [base + peer * stride + rank * _SEMAPHORE_BYTES for peer in peers]
        self._incoming = [base + rank * stride + peer * _SEMAPHORE_BYTES for peer in peers]

    @staticmethod
    def bytes_per_rank(world_size: int) -> int:
        return world_size * _SEMAPHORE_BYTES

    def reset(self) -> None:
        """Forget the posts this rank has not consumed."""
        for semaphore in self._incoming:
            _libc().sem_init(semaphore, 1, 0)

    def post(self, peers: Iterable[int]) -> None:
        for peer in peers:
            _libc().sem_post(self._outgoing[peer])

    def poll(self, peer: int) -> bool:
        """Consume one post from `peer`, if there is one."""
        return bool(_libc().sem_trywait(self._incoming[peer]) == 0)

    def wait(self, peers: Iterable[int], phase: int, round: int) -> None:
        """Consume one post from each of `peers`, or raise `PeerTimeoutError`.

        The time is counted for the first of them that is still missing.
        """
        started = time.monotonic()
        with self._monitor.all_or_failed(phase, round):
            for peer in peers:
                if self.poll(peer):
                    continue
                with self._monitor.tally.waiting_for([peer]):
                    while not self._nap_until_posted(peer):
                        self._monitor.note_wait(time.monotonic() - started, peer, phase, round)

    def _nap_until_posted(self, peer: int) -> bool:
        wake_up = (ctypes.c_long * 2)(*divmod(time.time_ns() + _NAP_NS, 10**9))
        return bool(_libc().sem_timedwait(self._incoming[peer], wake_up) == 0)
