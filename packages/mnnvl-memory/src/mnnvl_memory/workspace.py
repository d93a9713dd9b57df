"""The life of a workspace, for every collective: creation, checkpoints, recovery and closing."""

from __future__ import annotations

import enum
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch.distributed as dist

from ._identity import Identity, identify
from ._memory import release
from ._memory.peer_memory import PeerMemory, unmap_mnnvl_memory
from .comm import CommBackend, as_comm, process_group_of
from .faults import FORKED, collect_monitors
from .votes import forbid, gather, vote

__all__ = ["Rounds", "State", "Workspace"]


class State(enum.Enum):
    """Where a workspace is in its life. Each value says why no round can run in that state.

    A fault in a round changes no state: the rounds keep it, and raise it from their `check`.
    """

    READY = ""
    SUSPENDED = "the workspace is suspended until checkpoint_restore"
    OUT_OF_STEP = "all ranks must call recover"
    HALF_RECOVERED = "a recovery has failed and must be repeated: all ranks must call recover"
    CLOSED = "the workspace is destroyed"
    INHERITED = FORKED


class Rounds(Protocol):
    """What lives in a workspace: one rank's end of a protocol. None of this communicates."""

    @property
    def active_ranks(self) -> Sequence[int]:
        """The ranks that take part in the next round."""

    def reset(self, active_ranks: Sequence[int], /) -> None:
        """Initialise this rank's memory and forget all rounds and faults. Returns when done."""

    def check(self) -> None:
        """Raise the first fault, if there is one."""

    def require_idle(self, action: str, /) -> None:
        """Raise if `action` would fall in the middle of a round."""


R = TypeVar("R", bound=Rounds)


class Workspace(Generic[R]):
    """The rounds that `load` makes over `memory`, which this takes over. Collective.

    `memory` is None for rounds that go through the communicator's own transport. A fault stays
    until `recover`, and a step that fails half way leaves the workspace unusable until it is
    repeated. The fault monitors that `load` creates are told who the ranks are, and the `name`
    that the user gave the workspace.
    """

    def __init__(
        self, comm: CommBackend, memory: PeerMemory | None, load: Callable[[], R], *, name: str = ""
    ) -> None:
        #: The communicator of the latest creation, restoration or recovery.
        self.comm = comm
        self.rank, self.world_size = comm.Get_rank(), comm.Get_size()
        #: The ranks that share the memory: all, unless a recovery left some out.
        self.connected_ranks = tuple(range(self.world_size))
        self._state, self._cause = State.READY, ""
        # The rounds while the state is READY, so that a call tests one attribute.
        self._runnable: R | None = None
        self._memory = memory
        self._place = (self.rank, self.world_size)
        self._name = name
        try:
            with collect_monitors() as self._monitors:
                self._rounds: R | None = vote(comm, "loading the kernels", load)
            self._start(self.connected_ranks)
        except BaseException:
            if memory is not None:
                memory.close()
            raise
        _workspaces.add(self)

    @property
    def state(self) -> State:
        """Its state on this rank. A fault in a round is not noted here: see `check`."""
        return self._state

    @property
    def unusable(self) -> str:
        """Why no round can run in this state, for an error; empty while one can."""
        return f"{self._cause}: {self._state.value}" if self._cause else self._state.value

    @property
    def rounds(self) -> R:
        """The rounds, in any state but closed."""
        if self._rounds is None:
            raise RuntimeError(self.unusable)
        return self._rounds

    @property
    def active_ranks(self) -> Sequence[int]:
        """The ranks that take part in the next round."""
        return self.rounds.active_ranks

    @property
    def has_memory(self) -> bool:
        """Whether its memory can be touched, although no round may be able to run."""
        is_own = self._state is not State.INHERITED
        return is_own and self._memory is not None and self._memory.mapped

    def ready(self) -> R:
        """The rounds, if one can run. Otherwise this raises the reason."""
        rounds = self._runnable
        if rounds is None:
            self.check()
            raise RuntimeError(self.unusable)
        rounds.check()
        return rounds

    def check(self) -> None:
        """Raise the first fault, without waiting for the stream. A closed workspace has none."""
        if self._rounds is not None:
            self._rounds.check()
        if self._state in (State.OUT_OF_STEP, State.HALF_RECOVERED, State.INHERITED):
            raise RuntimeError(self.unusable)

    def require_own(self) -> None:
        """Raise in a process that was forked from the one that created it."""
        if self._state is State.INHERITED:
            raise RuntimeError(self.unusable)

    def fail(self, cause: str) -> None:
        """Refuse all rounds until `recover`, since this rank may be out of step."""
        if self._state is State.READY:
            self._enter(State.OUT_OF_STEP, cause)

    def is_intact(self) -> bool:
        """Whether it is as good as new on this rank: ready, between rounds and with all ranks."""
        try:
            self.ready().require_idle("sharing")
        except RuntimeError:
            return False
        return len(self.active_ranks) == self.world_size

    def reset(self) -> None:
        """Start afresh in the same memory, as after a known-answer round. Collective."""
        if (memory := self._memory) is not None:
            vote(self.comm, release.FINISHING, lambda: release.finish_work(memory.device))
        self._start(self.connected_ranks)

    def restart_alone(self, restart: Callable[[], None]) -> None:
        """Start afresh on this rank, by a `restart` that needs no other. It ends a failure too."""
        if self._memory is None or not self.has_memory or self._state is State.HALF_RECOVERED:
            raise RuntimeError(self.unusable)
        release.finish_work(self._memory.device)
        restart()
        self._enter(State.READY)

    def suspend(self) -> None:
        """Free the physical memory and keep the addresses. Collective and repeatable."""
        if self._state is State.SUSPENDED:
            return
        self.require_own()
        rounds, memory = self.rounds, self._memory
        vote(self.comm, "preparing a checkpoint", lambda: self.ready().require_idle("a checkpoint"))
        try:
            if memory is not None:
                # Resuming forgets faults, so one in a round that is still queued is raised first.
                unmap_mnnvl_memory(memory, rounds.check)
        finally:
            if memory is None or not memory.mapped:
                self._enter(State.SUSPENDED)

    def resume(self, comm: CommBackend | dist.ProcessGroup) -> None:
        """Undo `suspend`, with the ranks that were active. Collective and repeatable."""
        if self._state is State.READY:
            return
        if self._state is not State.SUSPENDED:
            raise RuntimeError(self.unusable)
        comm = as_comm(comm)

        def require_same_place() -> None:
            if (now := (comm.Get_rank(), comm.Get_size())) != self._place:
                raise RuntimeError(f"(rank, size) was {self._place} and is now {now}")

        vote(comm, "remapping", require_same_place)
        self._reconnect(self.connected_ranks, comm)
        self._start(self.rounds.active_ranks)

    def recover(
        self,
        ranks: Iterable[int] | None = None,
        comm: CommBackend | dist.ProcessGroup | None = None,
    ) -> None:
        """Start afresh with `ranks`, whatever state their rounds are in. Collective over them.

        `comm` holds exactly those ranks; by default, they and it are the present ones. They get new
        memory at the old addresses, so graphs stay valid and no other rank can write to it.
        """
        self.require_own()
        comm = self.comm if comm is None else as_comm(comm)
        given = self.connected_ranks if ranks is None else ranks

        def list_survivors() -> tuple[int, ...]:
            if self._state is State.CLOSED:
                raise RuntimeError(self.unusable)
            return tuple(sorted({int(rank) for rank in given}))

        survivors = vote(comm, "recovering", list_survivors)
        before = self._state, self._cause
        self._enter(State.HALF_RECOVERED)
        try:
            self._reconnect(survivors, comm)
        except Exception:
            if self._memory is not None and self._memory.mapped:  # It was refused at the start.
                self._enter(*before)
            raise
        self._start(survivors)

    def close(self) -> None:
        """Let go of the memory. Local and repeatable, and never waits for a lost rank.

        The memory is freed once queued work has ended and no tensor over it is left, so the owner
        drops its own references to the rounds first.
        """
        if self._state is State.INHERITED:  # It is the parent's to free.
            return
        held: list[object] = [self._memory, self._rounds]
        device = None if self._memory is None else self._memory.device
        self._memory = self._rounds = None
        while self._monitors:
            self._monitors.pop().retire()
        self._enter(State.CLOSED)
        if device is not None:
            release.drop_when_idle(device, held)

    def _enter(self, state: State, cause: str = "") -> None:
        self._state, self._cause = state, cause
        self._runnable = self._rounds if state is State.READY else None

    def _reconnect(self, ranks: tuple[int, ...], comm: CommBackend) -> None:
        if self._memory is not None:
            self._memory.reconnect(ranks, comm)
        self.comm, self.connected_ranks = comm, ranks
        self._place = (comm.Get_rank(), comm.Get_size())

    def _start(self, active_ranks: Sequence[int]) -> None:
        def initialise() -> tuple[int, Identity]:
            self.rounds.reset(active_ranks)
            return self.rank, identify(self.comm, self.rank)

        # This is also the barrier that keeps peers out until every rank is initialised.
        members = dict(gather(self.comm, "initialising the workspace", initialise))
        for monitor in self._monitors:
            monitor.introduce(self.rank, members, self._name)
        self._enter(State.READY)


_workspaces: weakref.WeakSet[Workspace[Any]] = weakref.WeakSet()


def _disown_all() -> None:
    """A child's rounds would pass for its parent's, and so would its words on a communicator."""
    for workspace in list(_workspaces):
        if workspace.state is not State.CLOSED:
            workspace._enter(State.INHERITED)
            forbid(workspace.comm, FORKED)
            if (group := process_group_of(workspace.comm)) is not None:
                forbid(group, FORKED)


os.register_at_fork(after_in_child=_disown_all)
