"""An instance's hold on a workspace.

Instances with equal workspaces on the same ranks share one, which the last to leave closes. Each
has a label that its rounds carry, so ranks that are in different instances notice it.
"""

from __future__ import annotations

import threading
import uuid
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, MutableMapping
from typing import Any, Generic, NoReturn, Self, TypeVar

import torch

from mnnvl_memory import CommBackend
from mnnvl_memory.operators import new_handle
from mnnvl_memory.votes import allgather, bounded, gather, vote
from mnnvl_memory.workspace import Rounds, Workspace

R = TypeVar("R", bound=Rounds)


def label_of(name: str) -> int:
    """The 32 bits by which a round says that it belongs to `name`."""
    return zlib.crc32(name.encode())


class _Shared(Generic[R]):
    def __init__(self, workspace: Workspace[R]) -> None:
        self.workspace = workspace
        self.owners = self.numbered_calls = 0
        self.name = ""
        self._listed_in: MutableMapping[str, Any] = {}

    def list_in(self, named: MutableMapping[str, Any], name: str) -> None:
        self._listed_in, self.name, named[name] = named, name, self

    def rename(self, name: str) -> None:
        self._listed_in.pop(self.name, None)
        self.list_in(self._listed_in, name)


class _Rank(threading.local):
    """Ranks can be threads. A workspace has one name on all its ranks, by which they find it again:
    engines wrap one group in a new communicator for each instance."""

    def __init__(self) -> None:
        self.named: defaultdict[Hashable, weakref.WeakValueDictionary[str, _Shared[Any]]]
        self.named = defaultdict(weakref.WeakValueDictionary)


_rank = _Rank()


def _refuse_use() -> NoReturn:
    raise RuntimeError("the workspace is destroyed")


class WorkspaceOwner(Generic[R]):
    """The life of a workspace, as a backend or a layer sees it. `join` and `alone` make one."""

    def __init__(self, shared: _Shared[R], name: str) -> None:
        shared.owners += 1
        self._shared: _Shared[R] | None = shared
        #: What the next round carries. All ranks start with the same, and may change it alike.
        self.label = label_of(name)
        #: Gives the rounds if one can run, and otherwise raises the reason.
        self.ready: Callable[[], R] = shared.workspace.ready
        #: Stands for this owner in compiled code.
        self.handle = new_handle(self)

    @classmethod
    def join(
        cls,
        comm: CommBackend,
        device: torch.device,
        kind: Hashable,
        create: Callable[[], Workspace[R]],
    ) -> Self:
        """Own a workspace of this `kind` that is as good as new on every rank, or a new one.

        Collective.
        """
        for unused in [key for key, named in _rank.named.items() if not named]:
            del _rank.named[unused]
        key = comm.Get_rank(), comm.Get_size(), device, kind
        held = dict(_rank.named.get(key, {}))

        def offer() -> tuple[str, set[str]]:
            if held and device.type == "cuda":  # A round that is still queued may yet fail.
                bounded("finishing queued work", torch.cuda.current_stream(device).synchronize)
            return uuid.uuid4().hex, {name for name, it in held.items() if it.workspace.is_intact()}

        names, intact = zip(*gather(comm, "looking for a workspace to share", offer), strict=True)
        if common := set.intersection(*intact):
            return cls(held[min(common)], names[0])
        shared = _Shared(create())
        shared.list_in(_rank.named[key], names[0])
        return cls(shared, names[0])

    @classmethod
    def alone(cls, comm: CommBackend, create: Callable[[], Workspace[R]]) -> Self:
        """Own a new workspace that no other instance can join. Collective."""
        name = allgather(comm, "naming the workspace", uuid.uuid4().hex)[0]
        return cls(_Shared(create()), name)

    @property
    def is_destroyed(self) -> bool:
        return self._shared is None

    @property
    def workspace(self) -> Workspace[R]:
        """The workspace, in any state but destroyed."""
        return (self._shared or _refuse_use()).workspace

    @property
    def has_all_ranks(self) -> bool:
        """Whether the next round leaves out none of the ranks that created the workspace."""
        return len(self.workspace.active_ranks) == self.workspace.world_size

    def number_call(self) -> int:
        """A number by which all ranks know a call that needs a gradient; 0 if some are left out."""
        shared = self._shared or _refuse_use()
        if not self.has_all_ranks:
            return 0
        shared.numbered_calls += 1
        return shared.numbered_calls

    def check(self) -> None:
        """Raise the first fault, without waiting for the stream. A destroyed owner has none."""
        if self._shared is not None:
            self._shared.workspace.check()

    def fail(self, cause: str) -> None:
        """Refuse all rounds until a recovery, because a call has half happened."""
        self.workspace.fail(cause)

    def recover(self, active_ranks: Iterable[int], comm: CommBackend) -> None:
        """Start afresh with `active_ranks`. Collective over `comm`, which holds exactly those."""
        shared = vote(comm, "recovering", lambda: self._shared or _refuse_use())
        shared.workspace.recover(active_ranks, comm)
        shared.numbered_calls = 0
        # A rank that replaces a lost one has made its workspace under another name.
        shared.rename(min(allgather(comm, "naming the workspace", shared.name)))

    def checkpoint_prepare(self) -> None:
        self.workspace.suspend()

    def checkpoint_restore(self, comm: CommBackend) -> None:
        self.workspace.resume(comm)

    def destroy(self) -> None:
        """Local and repeatable: it never waits for another rank."""
        shared, self._shared, self.ready = self._shared, None, _refuse_use
        if shared is not None:
            shared.owners -= 1
            if shared.owners == 0:
                shared.workspace.close()
