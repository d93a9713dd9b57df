"""Runs several ranks on this machine, for demos, tests and benchmarks."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from ..comm import CommBackend, ThreadBackend, TorchDistBackend
from ..devices import DeviceLike, resolve_device
from ._lanes import lanes, reserve_hardware_queues

T = TypeVar("T")

# How long threads get to unwind. One that is still inside torch when Python exits aborts it.
_THREAD_GRACE_SEC = 2.0
# A Ctrl-C that arrives just before a wait is not seen until that wait ends.
_NAP_SEC = 0.25
_RANK_NAME = "rank-"


@dataclass(frozen=True)
class RankContext:
    """What a rank is given. `process_group` is None unless ranks are processes."""

    comm: CommBackend
    device: torch.device
    process_group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return self.comm.Get_rank()

    @property
    def world_size(self) -> int:
        return self.comm.Get_size()

    def synchronize(self) -> None:
        """Wait until every rank's stream is idle. Collective."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        self.comm.barrier()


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
        return _run_threads(function, world_size, args, resolve_device(device), deadline)
    if mode == "processes":
        return _run_processes(function, world_size, args, device, deadline, may_die)
    raise ValueError(f"mode must be 'threads' or 'processes', not {mode!r}")


def _next_nap(deadline: float, world_size: int, finished: Collection[int]) -> float:
    """How long to wait for the next result. Raises TimeoutError after the deadline."""
    if (left := deadline - time.monotonic()) <= 0:
        late = [rank for rank in range(world_size) if rank not in finished]
        raise TimeoutError(f"ranks {late} did not finish in time")
    return min(left, _NAP_SEC)


def _run_threads(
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
        threading.Thread(target=run_rank, args=(rank,), name=f"{_RANK_NAME}{rank}", daemon=True)
        for rank in range(world_size)
    ]
    try:
        for thread in threads:
            thread.start()
        while len(results) < world_size:
            try:
                rank, result, error = outcomes.get(timeout=_next_nap(deadline, world_size, results))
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


def _running_rank_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if thread.name.startswith(_RANK_NAME)}


def _pickled_failure(error: BaseException, rank: int) -> bytes:
    note = f"raised on rank {rank}:\n{traceback.format_exc()}"
    try:
        portable = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note(note)
    return pickle.dumps((None, portable))


def _process_main(
    job: bytes,
    rank: int,
    world_size: int,
    wanted: DeviceLike,
    store: str,
    environment: dict[str, str],
    parent: multiprocessing.connection.Connection,
) -> None:
    def exit_on_hang_up() -> None:
        parent.poll(None)
        os._exit(0)

    # Until the parent hangs up or dies, peers may need this rank's memory and sockets.
    lifeline = threading.Thread(target=exit_on_hang_up, daemon=True)
    lifeline.start()
    try:
        os.environ.clear()  # The fork server's environment may be an old one.
        os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **environment})
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // world_size, 1))
        device = resolve_device(wanted)
        if device.type == "cuda":
            if wanted is None or str(wanted) == "cuda":
                device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
        function, args = pickle.loads(job)
        result = function(RankContext(TorchDistBackend(), device, dist.group.WORLD), *args)
        parent.send_bytes(pickle.dumps((result, None)))
    except BaseException as error:
        parent.send_bytes(_pickled_failure(error, rank))
    lifeline.join()


def _run_processes(
    function: Callable[..., T],
    world_size: int,
    args: tuple[Any, ...],
    device: DeviceLike,
    deadline: float,
    may_die: Collection[int],
) -> list[T]:
    # A fork server imports torch once for all ranks, and has never started CUDA.
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload([__name__])
    job = pickle.dumps((function, args))
    with ExitStack() as cleanup:
        store = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "store")
        waiting: dict[Any, int] = {}
        for rank in range(world_size):
            ours, theirs = starter.Pipe()
            waiting[cleanup.enter_context(ours)] = rank
            arguments = (job, rank, world_size, device, store, dict(os.environ), theirs)
            process = starter.Process(
                target=_process_main, args=arguments, name=f"{_RANK_NAME}{rank}"
            )
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        results: dict[int, Any] = {}
        while waiting:
            nap = _next_nap(deadline, world_size, results)
            for pipe in multiprocessing.connection.wait(waiting, nap):
                rank = waiting.pop(pipe)
                results[rank] = _receive_result(pipe, rank, rank in may_die)
    return [results[rank] for rank in range(world_size)]


def _receive_result(pipe: Any, rank: int, may_die: bool) -> Any:
    try:
        result, error = pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        if may_die:
            return None
        raise RuntimeError(f"the process of rank {rank} died") from None
    if error is not None:
        raise error
    return result
