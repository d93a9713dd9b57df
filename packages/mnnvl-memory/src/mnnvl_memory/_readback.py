"""Brings counts from a GPU to the host, by a thread and a stream of their own.

The counts of a process lie together in a few pages, so that one copy a second serves all of them.
During a hang the driver may hold that thread up, behind another thread's call or another stream's
copy. Nobody waits long for it, and readers then get its last copy.
"""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import threading
import time
import weakref
from collections import defaultdict, deque

import numpy as np
import torch
from numpy.typing import NDArray

from ._memory.driver import DriverError, call, context_of, cu
from .devices import bytes_at
from .sizes import round_up

logger = logging.getLogger(__name__)

COPY_SEC = 1.0
_PATIENCE_SEC = 2.0
_COUNT_BYTES, _LINE_COUNTS, _PAGE_COUNTS = 8, 16, 8192


class _Page:
    """It comes from the driver, since an engine's sleep mode takes back what torch allocates."""

    def __init__(self, device: torch.device, length: int) -> None:
        self.length, self.used = length, 0
        with context_of(device):
            self.address = int(call("cuMemAlloc", length * _COUNT_BYTES))
            self._context = call("cuCtxGetCurrent")
            # One of torch's pool could be the very stream that hangs.
            self._stream = call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._landing = int(call("cuMemAllocHost", length * _COUNT_BYTES))
        self._landed = np.ctypeslib.as_array((ctypes.c_int64 * length).from_address(self._landing))
        #: When the latest copy was begun, and what it found.
        self.latest = 0.0, np.zeros(length, np.int64)

    def copy(self) -> None:
        began = time.monotonic()
        call("cuCtxSetCurrent", self._context)
        # Otherwise the wait below would spoil a graph that another thread is capturing.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call("cuThreadExchangeStreamCaptureMode", relaxed)
        call("cuMemcpyDtoHAsync", self._landing, self.address, self._landed.nbytes, self._stream)
        call("cuStreamSynchronize", self._stream)
        self.latest = began, self._landed.copy()


class _Lease:
    """A part of a page, which is used again once no tensor over it is left.

    A kernel that outlives its owner may add to the next one's counts, and does no other harm.
    """

    def __init__(self, page: _Page, first: int) -> None:
        self.page, self.first = page, first


class _Copier:
    """The pages of the process, and one thread that ends with their last lease."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._copied = threading.Condition()
        self._wanted = threading.Event()
        self._newest: dict[torch.device, _Page] = {}
        self._spare = defaultdict[tuple[torch.device, int], deque[tuple[_Page, int]]](deque)
        self._leases: weakref.WeakSet[_Lease] = weakref.WeakSet()
        self._thread: threading.Thread | None = None

    def lease(self, device: torch.device, length: int) -> _Lease:
        length = round_up(length, _LINE_COUNTS)
        with self._copied:
            spare = self._spare[device, length]
            place = spare.popleft() if spare else self._carve(device, length)
            self._leases.add(lease := _Lease(*place))
            weakref.finalize(lease, spare.append, place)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="mnnvl-counts", daemon=True)
                self._thread.start()
        return lease

    def await_copy(self, lease: _Lease) -> None:
        asked = time.monotonic()
        with self._copied:
            if lease in self._leases:
                self._wanted.set()
                self._copied.wait_for(lambda: lease.page.latest[0] >= asked, _PATIENCE_SEC)

    def stop(self) -> None:
        """The driver must not be called while it is being unloaded."""
        with self._copied:
            self._leases.clear()
            thread = self._thread
        if thread is not None:
            self._wanted.set()
            thread.join(_PATIENCE_SEC)

    def _carve(self, device: torch.device, length: int) -> tuple[_Page, int]:
        page = self._newest.get(device)
        if page is None or page.used + length > page.length:
            page = self._newest[device] = _Page(device, max(length, _PAGE_COUNTS))
        page.used += length
        return page, page.used - length

    def _run(self) -> None:
        while True:
            self._wanted.wait(COPY_SEC)
            self._wanted.clear()
            with self._copied:
                if not (pages := {it.page for it in self._leases}):
                    self._thread = None
                    return
            for page in pages:
                try:
                    page.copy()
                except DriverError as error:  # The GPU's own users will hear of it.
                    logger.debug("the counters cannot be read: %s", error)
            with self._copied:
                self._copied.notify_all()


_copier = _Copier()
atexit.register(_copier.stop)
os.register_at_fork(after_in_child=_copier.start_afresh)


class DeviceCounts:
    """`tensor` has `length` int64 zeros on `device`, for kernels or torch to add to."""

    def __init__(self, device: torch.device, length: int) -> None:
        self._lease = None
        self._on_host: NDArray[np.int64] = np.zeros(length, np.int64)
        with torch.inference_mode(False):
            if device.type == "cuda" and length:
                self._lease = lease = _copier.lease(device, length)
                address = lease.page.address + lease.first * _COUNT_BYTES
                memory = bytes_at(address, length * _COUNT_BYTES, device, lease)
                self.tensor = memory.view(torch.int64)
            else:
                self.tensor = torch.from_numpy(self._on_host).to(device)
        self.zero()

    @property
    def copied_at(self) -> float:
        """When the latest copy from the GPU was begun, by `time.monotonic()`."""
        return time.monotonic() if self._lease is None else self._lease.page.latest[0]

    def zero(self) -> None:
        """On a GPU this is queued on the current stream."""
        self.tensor.zero_()
        self._zeroed_at = time.monotonic()

    def read(self, fresh: bool = False) -> NDArray[np.int64]:
        """The counts of a second ago or, if `fresh` and the GPU answers soon, those of now."""
        if (lease := self._lease) is not None:
            if fresh:
                _copier.await_copy(lease)
            copied_at, page = lease.page.latest
            if copied_at >= self._zeroed_at:
                return page[lease.first :][: len(self._on_host)].copy()
        return self._on_host.copy()
