"""Runs several ranks on this machine, for demos, tests and benchmarks."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from typing import Any, Literal, TypeVar

from ..devices import DeviceLike, resolve_device
from ._context import RankContext
from ._lanes import reserve_hardware_queues
from ._processes import run_processes
from ._threads import run_threads

__all__ = ["RankContext", "run_ranks"]

T = TypeVar("T")


def run_ranks(
    function: Callable[..., T],
    world_size: int,
    *args: Any,
    mode: Literal["threads", "processes"] = "threads",
    device: DeviceLike = None,
    timeout_sec: float = 600,
    may_die: Collection[int] = (),
) -> list[T]:
    """Call `function(context, *args)` on `world_size` ranks and return the results by rank.

    The first exception of any rank is raised here, with a note that names the rank.

    Threads share one GPU, each with a lane as its current stream. There a device-wide
    synchronisation, a `cudaFree` or a kernel's first launch can block behind a peer's waiting
    kernel, so do those between two `context.synchronize()` calls. A thread cannot be killed: after
    an error or Ctrl-C, each runs on until it next uses `context.comm`.

    Processes form a gloo group and take the GPUs in turn; what they are given and what they return
    must be picklable. A process in `may_die` may exit early, and then yields None. They end with
    this call, or with the caller's process.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be positive, not {world_size}")
    reserve_hardware_queues()
    deadline = time.monotonic() + timeout_sec
    if mode == "threads":
        return run_threads(function, world_size, args, resolve_device(device), deadline)
    if mode == "processes":
        return run_processes(function, world_size, args, device, deadline, may_die)
    raise ValueError(f"mode must be 'threads' or 'processes', not {mode!r}")
