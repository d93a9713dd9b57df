"""Instances with equal workspaces on the same ranks share one, which the last to leave closes."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from mnnvl_memory import CommBackend


class _Workspace(Protocol):
    def close(self) -> None: ...


W = TypeVar("W", bound=_Workspace)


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
