"""Ranks as processes in a gloo group."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..comm import TorchDistBackend
from ..devices import DeviceLike, resolve_device
from ._context import RANK_NAME, RankContext, next_nap

T = TypeVar("T")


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


def run_processes(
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
                target=_process_main, args=arguments, name=f"{RANK_NAME}{rank}"
            )
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        results: dict[int, Any] = {}
        while waiting:
            nap = next_nap(deadline, world_size, results)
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
