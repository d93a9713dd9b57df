"""One workspace over several NVLink domains: a workspace in each, and rails between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from .._groups import split
from .._memory import release
from .._memory.group import NoSharedMemoryError
from ..comm import CommBackend, as_comm
from ..faults import FaultMonitor
from ..votes import allgather, create_on_all_ranks, gather, require_equal, vote
from ..workspace import Rounds, State, Workspace
from ._find import Domains
from ._rail import PHASES, STEPS, Rail

R = TypeVar("R", bound=Rounds)

_MUST_MATCH = "the layer or instance that is called, and the sizes and dtypes of the call,"
_OLD_GRAPH = "a CUDA graph from before a recovery was replayed, and must be captured again"


class TieredWorkspace(Workspace[R]):
    """Its rounds are those of the workspace that `create` makes for this rank's domain. Collective.

    They number the ranks within the domain. All else here, errors included, numbers them as `comm`
    does. `group` is a process group that all ranks are in, if torch.distributed has no default one.

    A recovery makes new rails, so graphs must be captured again. A checkpoint keeps the rails.
    """

    def __init__(
        self,
        comm: CommBackend,
        domains: Domains,
        device: torch.device,
        create: Callable[[CommBackend], Workspace[R]],
        *,
        timeout_sec: float | None = None,
        name: str = "",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if domains.obstacle:
            raise NoSharedMemoryError(domains.obstacle)
        self.domains, self._device, self._group = domains, device, group
        # Old graphs still write to their memory.
        self._retired: list[Rail] = []

        def watch() -> FaultMonitor:
            return FaultMonitor(
                device,
                timeout_sec,
                PHASES,
                must_match=_MUST_MATCH,
                misuse=_OLD_GRAPH,
                rank=domains.rank,
                name="network between NVLink domains",
                steps=STEPS,
            )

        #: Has the faults of the rails.
        self.monitor = vote(comm, "watching for faults", watch)
        part, step = split(comm, domains.own, group), "creating the workspace of each domain"
        #: The workspace of this rank's domain. Leave its life to this one.
        self.inner = create_on_all_ranks(comm, lambda: create(part), Workspace.close, step=step)
        for monitor in self.inner._monitors:
            monitor.numbers = domains.own
        try:
            self.rail = self._open_rail(comm, range(comm.Get_size()))
            super().__init__(comm, None, lambda: self.inner.rounds, name=name)
        except BaseException:
            self.inner.close()
            raise

    @property
    def active_ranks(self) -> Sequence[int]:
        return self.connected_ranks

    @property
    def has_memory(self) -> bool:
        return self.inner.has_memory

    def ready(self) -> R:
        rounds = super().ready()
        self.monitor.check()
        return rounds

    def check(self) -> None:
        if self._rounds is not None:
            self._rounds.check()
            self.monitor.check()
        super().check()

    def reset(self) -> None:
        vote(self.comm, "starting afresh", self.inner.reset)

    def suspend(self) -> None:
        if self.state is State.SUSPENDED:
            return
        self.require_own()

        def require_idle() -> None:
            release.finish_work(self._device)
            self.ready().require_idle("a checkpoint")

        vote(self.comm, "preparing a checkpoint", require_idle)
        self.fail("a checkpoint was left unfinished")
        vote(self.comm, "releasing memory", self.inner.suspend)
        self._enter(State.SUSPENDED)

    def recover(
        self,
        ranks: Iterable[int] | None = None,
        comm: CommBackend | dist.ProcessGroup | None = None,
    ) -> None:
        self.require_own()
        comm = self.comm if comm is None else as_comm(comm)
        given = self.connected_ranks if ranks is None else ranks
        wishes = gather(comm, "recovering", lambda: (self.rank, sorted(set(map(int, given)))))
        came = sorted(rank for rank, _ in wishes)
        for wanted in (it for _, it in wishes if it != came):
            raise ValueError(f"the communicator holds ranks {came}, not {wanted}")
        require_equal(comm, "the NVLink domains", {"the ranks of each": self.domains.members})
        super().recover(came, comm)

    def close(self) -> None:
        if self.state in (State.INHERITED, State.CLOSED):
            return
        super().close()
        self.monitor.retire()
        self.inner.close()
        self.inner.comm = self.comm  # The domain's own would keep its threads and sockets.
        # A rail that is dropped closes by itself, so queued work keeps its guard until it ends.
        held: list[object] = [self.rail, self._retired]
        release.drop_when_idle(self._device, held)
        if not held:
            self.rail.close()
        del self.rail, self._retired

    def _open_rail(self, comm: CommBackend, ranks: Sequence[int]) -> Rail:
        monitors = self.monitor, self.inner._monitors[0]
        return Rail(comm, ranks, self.domains, self._device, monitors, self._group)

    def _reconnect(self, ranks: tuple[int, ...], comm: CommBackend) -> None:
        members, own = allgather(comm, "reconnecting", self.rank), self.domains.own
        part = split(comm, [at for at, it in enumerate(members) if it in own], self._group)
        if self.state is State.SUSPENDED:
            vote(comm, "remapping", lambda: self.inner.resume(part))
        else:
            self.rail.abort()
            survivors = [at for at, it in enumerate(own) if it in ranks]
            vote(comm, "recovering in each domain", lambda: self.inner.recover(survivors, part))
            self.rail.retire()
            self._retired.append(self.rail)
            self.monitor.reset()
            self.rail = self._open_rail(comm, members)
        super()._reconnect(ranks, comm)

    def _start(self, active_ranks: Sequence[int]) -> None:
        """The domain's workspace has started its rounds. The rail's words must be zeroed too."""
        vote(self.comm, release.FINISHING, lambda: release.finish_work(self._device))
        self._enter(State.READY)
