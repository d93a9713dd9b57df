"""Instances with equal workspaces on the same ranks share one, which the last to leave closes."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, MutableMapping
from typing import Any, Generic, TypeVar

import torch

from mnnvl_memory import CommBackend
from mnnvl_memory.votes import allgather, bounded, gather
from mnnvl_memory.workspace import Rounds, Workspace

R = TypeVar("R", bound=Rounds)


class Shared(Generic[R]):
    def __init__(self, workspace: Workspace[R]) -> None:
        self.workspace = workspace
        self.users = 1
        self.name = ""
        self._listed_in: MutableMapping[str, Any] = {}

    def list_in(self, named: MutableMapping[str, Any], name: str) -> None:
        self._listed_in, self.name, named[name] = named, name, self

    def recover(self, ranks: Iterable[int], comm: CommBackend) -> None:
        self.workspace.recover(ranks, comm)
        # A rank that replaces a lost one has made its workspace under another name.
        name = min(allgather(comm, "naming the workspace", self.name))
        self._listed_in.pop(self.name, None)
        self.list_in(self._listed_in, name)

    def leave(self) -> None:
        """Local: it never waits for another rank."""
        self.users -= 1
        if self.users == 0:
            self.workspace.close()


class _Rank(threading.local):
    """Ranks can be threads. A workspace has one name on all its ranks, by which they find it again:
    engines wrap one group in a new communicator for each instance."""

    def __init__(self) -> None:
        self.named: defaultdict[Hashable, weakref.WeakValueDictionary[str, Shared[Rounds]]]
        self.named = defaultdict(weakref.WeakValueDictionary)


_rank = _Rank()


def join(
    comm: CommBackend, device: torch.device, kind: Hashable, create: Callable[[], Workspace[R]]
) -> Shared[R]:
    """A workspace of this `kind` that is as good as new on every rank, or a new one. Collective."""
    named = _rank.named[comm.Get_rank(), comm.Get_size(), device, kind]
    held = dict(named)

    def offer() -> tuple[str, set[str]]:
        if held and device.type == "cuda":  # A round that is still queued may yet fail.
            bounded("finishing queued work", torch.cuda.current_stream(device).synchronize)
        return uuid.uuid4().hex, {name for name, it in held.items() if it.workspace.is_intact()}

    new_names, intact = zip(*gather(comm, "looking for a workspace to share", offer), strict=True)
    if common := set.intersection(*intact):
        shared = held[min(common)]
        shared.users += 1
    else:
        shared = Shared(create())  # type: ignore[arg-type]
        shared.list_in(named, new_names[0])
    return shared  # type: ignore[return-value]
