"""Instances with equal workspaces on the same ranks share one, which the last to leave closes."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

import torch

from mnnvl_memory import CommBackend, PeerMemory

_DRAIN_SEC = 1.0


class _Workspace(Protocol):
    def close(self) -> None: ...


W = TypeVar("W", bound=_Workspace)


def close_unless_busy(memory: PeerMemory, owner: object) -> None:
    """Close `memory` if the stream's work ends soon. Otherwise it may be waiting for a lost rank.

    That work is not cut short, since peers may need it. A thread holds `owner` until it ends, and
    the memory is then freed like any that is dropped.
    """
    if memory.device.type == "cuda":
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(memory.device))
        holder = threading.Thread(target=lambda _: done.synchronize(), args=(owner,), daemon=True)
        holder.start()
        holder.join(_DRAIN_SEC)
        if holder.is_alive():
            return
    memory.close()


class Shared(Generic[W]):
    def __init__(self, workspace: W, identity: str) -> None:
        self.workspace = workspace
        self.identity = identity
        self.users = 0

    def leave(self) -> None:
        """Local: it never waits for another rank."""
        self.users -= 1
        if self.users == 0:
            self.workspace.close()


class _Rank(threading.local):
    """Ranks can be threads. Engines wrap one group in a new communicator for each instance, so a
    group is known by its members."""

    def __init__(self) -> None:
        self.identity = uuid.uuid4().hex
        self.workspaces: weakref.WeakValueDictionary[Hashable, Shared[_Workspace]]
        self.workspaces = weakref.WeakValueDictionary()


_rank = _Rank()


def join(comm: CommBackend, kind: Hashable, create: Callable[[], W]) -> Shared[W]:
    """The workspace of this `kind` that every rank still has, else a new one. Collective."""
    members, offers = zip(*comm.allgather((_rank.identity, uuid.uuid4().hex)), strict=True)
    shared = _rank.workspaces.get((members, kind))
    held = set(comm.allgather(shared.identity if shared and shared.users else None))
    if shared is None or held != {shared.identity}:
        shared = _rank.workspaces[members, kind] = Shared(create(), offers[0])
    shared.users += 1
    return shared  # type: ignore[return-value]
