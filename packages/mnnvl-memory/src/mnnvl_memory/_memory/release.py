"""When memory is given back: never under queued work, and never by waiting in a finaliser."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TypeVar

import torch

from ..votes import bounded
from . import driver

logger = logging.getLogger(__name__)

T = TypeVar("T")

FINISHING = "finishing queued work"
_DRAIN_SEC = 1.0
_POLL_SEC = 0.001


class Holdings:
    """Everything that one `PeerMemory` has to give back."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.physical = ExitStack()  # What a checkpoint frees.
        self.reserved = ExitStack()  # What outlives a checkpoint: addresses and endpoint IDs.
        self._owner = os.getpid()

    @property
    def are_inherited(self) -> bool:
        """Whether this process was forked from their owner. It must not call the driver then."""
        return self._owner != os.getpid()

    def release(self) -> None:
        if self.are_inherited:
            return
        with driver.context_of(self.device), self.reserved, self.physical:
            driver.synchronize(self.device)


# Freeing GPU memory waits for the device, which a finaliser must not do: it can run inside a graph
# capture, or while a kernel waits for a launch of this very thread.
_abandoned: deque[Holdings] = deque()
# What queued work still uses, and the event that follows that work.
_busy: deque[tuple[torch.cuda.Event, list[object]]] = deque()


def _forget_pending() -> None:
    """A forked child can neither ask the parent's events nor destroy them."""
    _inherited.extend(_busy)
    _busy.clear()


_inherited: list[object] = []
os.register_at_fork(after_in_child=_forget_pending)


def finish_work(device: torch.device) -> None:
    """Wait for the device, as a step of set-up: its kernels may be waiting for a lost rank."""
    if device.type == "cuda":
        bounded(FINISHING, lambda: driver.synchronize(device))


def abandon(holdings: Holdings) -> None:
    if holdings.device.type == "cuda":
        _abandoned.append(holdings)
    else:
        holdings.release()


def drop_when_idle(device: torch.device, held: list[object]) -> None:
    """Empty `held` once the current stream's work has ended, and free the memory that this drops.

    Work that does not end soon may be waiting for a lost rank. It is not cut short, since peers may
    need it: `held` then stays until a later `release_abandoned` finds it done.
    """
    if device.type == "cuda":
        done = torch.cuda.Event()
        done.record(torch.cuda.current_stream(device))
        deadline = time.monotonic() + _DRAIN_SEC
        while not done.query():
            if time.monotonic() > deadline:
                _busy.append((done, held))
                return
            time.sleep(_POLL_SEC)
    held.clear()
    release_abandoned()


def release_abandoned() -> None:
    """Free the GPU memory that was dropped without being closed."""
    for done, held in _take_all(_busy):
        if done.query():
            held.clear()
        else:
            _busy.append((done, held))
    if _busy:  # Freeing would wait for that work.
        return
    for holdings in _take_all(_abandoned):
        try:
            holdings.release()
        except Exception:
            logger.warning("freeing memory that was never closed failed", exc_info=True)


def _take_all(items: deque[T]) -> Iterator[T]:
    """Each item that is there now. Ranks that are threads may take some at the same time."""
    for _ in range(len(items)):
        try:
            yield items.popleft()
        except IndexError:
            return
