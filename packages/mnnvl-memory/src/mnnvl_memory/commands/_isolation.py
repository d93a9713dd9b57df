"""Runs code that may crash or wait for ever in a child process of each rank.

The children form a torch.distributed job of their own on their parents' GPUs. The parents only
watch: they compare what they hear, and so stop together, with one reason.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from .._memory.hosts import spans_hosts
from ..local import RankContext
from ..local._launchers import Launcher, join
from ..votes import _ranks_by_value, gather, vote

T = TypeVar("T")

_NAP_SEC = 1.0  # Long, so that the parents hardly disturb a timing.
_PR_SET_PDEATHSIG = 1


class ChildFailedError(RuntimeError):
    """The children stopped early. Every rank raises it, with the same text."""


class _News(NamedTuple):
    kind: Literal["item", "end", "failure"]
    value: Any = None


def _join_host(host: str, port: int) -> Store:
    return TCPStore(host, port)


def _join_file(path: str) -> Store:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return FileStore(path, -1)


def _meeting_place(context: RankContext, cleanup: ExitStack) -> Callable[[], Store]:
    """How a child opens the store that rank 0 keeps until `cleanup`. Collective."""
    over_the_network = spans_hosts(context.comm)

    def host() -> Callable[[], Store] | None:
        if context.rank:
            return None
        if not over_the_network:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            return partial(_join_file, os.path.join(folder, "store"))
        server = TCPStore(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
        cleanup.callback(lambda: server)  # It serves for as long as it is referred to.
        return partial(_join_host, server.host, server.port)

    open_store = gather(context.comm, "opening a store", host)[0]
    assert open_store is not None
    return open_store


def _child_main(
    steps: Callable[[RankContext], Iterator[Any]],
    open_store: Callable[[], Store],
    rank: int,
    world_size: int,
    device: torch.device,
    threads: int,
    parent: Connection,
) -> None:
    # The kernel's signal also ends a child that is stuck with the interpreter's lock held.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent.poll():  # It died before that call.
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on.
    os.dup2(2, 1)  # Standard output may be a JSON document.
    torch.set_num_threads(threads)
    try:
        dist.init_process_group("gloo", store=open_store(), rank=rank, world_size=world_size)
        for item in steps(join(Launcher("torchrun", rank), device, needs_process_group=True)):
            parent.send(_News("item", item))
        parent.send(_News("end"))
    except Exception as error:
        parent.send(_News("failure", f"{type(error).__name__}: {error}"))
    parent.poll(None)  # Leaving now would give the others errors that hide the cause.


def _listen(child: BaseProcess, pipe: Connection) -> _News | None:
    try:
        return pipe.recv() if pipe.poll(_NAP_SEC) else None
    except (EOFError, ConnectionError):
        child.join(_NAP_SEC)
        return _News("failure", f"its process died with status {child.exitcode}")


def _describe(failures: Mapping[int, str], world_size: int) -> str:
    causes = _ranks_by_value(failures)
    if len(causes) == 1 and len(failures) == world_size:
        return failures[0]
    return "; ".join(f"{cause} ({ranks})" for cause, ranks in causes.items())


def _next_news(
    context: RankContext, child: BaseProcess, pipe: Connection, timeout_sec: float
) -> _News:
    """Rank 0's next news, once every child has as much to tell. Collective."""
    deadline = time.monotonic() + timeout_sec
    own: _News | None = None
    has_failed = False
    while True:
        own = own or _listen(child, pipe)
        news, late = zip(*context.comm.allgather((own, time.monotonic() > deadline)), strict=True)
        failures = {rank: it.value for rank, it in enumerate(news) if it and it.kind == "failure"}
        if all(news) and not failures:
            first: _News = news[0]
            return first
        if not failures and any(late):
            silence = f"no progress within {timeout_sec:g} s"
            failures = {rank: silence for rank, it in enumerate(news) if it is None}
        if has_failed or (failures and any(late)):
            raise ChildFailedError(_describe(failures, context.world_size))
        has_failed = bool(failures)  # One more nap, in which others may report the same.


def run_isolated(
    context: RankContext, steps: Callable[[RankContext], Iterator[T]], timeout_sec: float
) -> Iterator[T]:
    """Yield what `steps` yields in rank 0's child; each gets `timeout_sec`. Collective.

    A child is a new interpreter, so it has none of the patches that this one has applied.
    """
    with ExitStack() as cleanup:
        starter = multiprocessing.get_context("spawn")
        ours, theirs = map(cleanup.enter_context, starter.Pipe())
        place = (context.rank, context.world_size, context.device, torch.get_num_threads())
        arguments = (steps, _meeting_place(context, cleanup), *place, theirs)
        child = starter.Process(target=_child_main, args=arguments)

        def start() -> None:
            child.start()
            theirs.close()
            cleanup.callback(child.join, timeout_sec)
            cleanup.callback(child.kill)

        vote(context.comm, "starting a process", start)
        while (news := _next_news(context, child, ours, timeout_sec)).kind == "item":
            yield news.value
