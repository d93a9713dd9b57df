"""Ranks as threads, which on a GPU each have a lane."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..comm import ThreadBackend
from ._context import RANK_NAME, RankContext, next_nap
from ._lanes import lanes

T = TypeVar("T")

# How long threads get to unwind. One that is still inside torch when Python exits aborts it.
_THREAD_GRACE_SEC = 2.0


def run_threads(
    function: Callable[..., T],
    world_size: int,
    args: tuple[Any, ...],
    device: torch.device,
    deadline: float,
) -> list[T]:
    comms = ThreadBackend.create(world_size)
    streams = lanes(device, world_size) if device.type == "cuda" else None
    outcomes: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
    results: dict[int, T] = {}

    def run_rank(rank: int) -> None:
        try:
            if streams:
                torch.cuda.set_device(device)
                torch.cuda.set_stream(streams[rank])
            result = function(RankContext(comms[rank], device), *args)
            if streams:
                streams[rank].synchronize()
            outcomes.put((rank, result, None))
        except BaseException as error:
            error.add_note(f"raised on rank {rank}")
            outcomes.put((rank, None, error))

    threads = [
        threading.Thread(target=run_rank, args=(rank,), name=f"{RANK_NAME}{rank}", daemon=True)
        for rank in range(world_size)
    ]
    try:
        for thread in threads:
            thread.start()
        while len(results) < world_size:
            try:
                rank, result, error = outcomes.get(timeout=next_nap(deadline, world_size, results))
            except queue.Empty:
                continue
            if error is not None:
                raise error
            results[rank] = result
    except BaseException:
        comms[0].abort()
        raise
    finally:
        deadline = time.monotonic() + _THREAD_GRACE_SEC
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - time.monotonic(), 0))
    return [results[rank] for rank in range(world_size)]


def running_rank_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if thread.name.startswith(RANK_NAME)}
