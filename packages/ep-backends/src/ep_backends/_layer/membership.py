"""One rank's part in the collective steps that change a layer's ranks, placement or weights.

Weights change only while the layer is marked as failed, on the host and on the device, and the
mark goes only after a vote that every rank has finished. So a rank that computes anything but NaN
knows that all ranks have one placement and one version of the weights.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from mnnvl_memory import CommBackend
from mnnvl_memory.counters import ExpertLoad
from mnnvl_memory.domains import TieredWorkspace
from mnnvl_memory.votes import bounded, gather, require_equal, vote
from moe_a2a.experts import MoEWeightPack

from .._backends.owner import WorkspaceOwner
from .local import LocalExperts
from .meeting import Meeting, Member, require_one_layer
from .placement import EMPTY, SlotPlacement, place_experts
from .slots import delivered, finish_stream, moves_between
from .update import ExpertLoader, StagedUpdate, WeightsVersion, load_one, staged_parts

T = TypeVar("T")

# The layers that share each workspace. A recovery of one changes the ranks of all.
_sharing: weakref.WeakKeyDictionary[object, weakref.WeakSet[Membership]]
_sharing = weakref.WeakKeyDictionary()


def newcomer(local: LocalExperts, obstacle: str) -> Member:
    """What a rank that creates the layer brings to its meeting."""
    held = tuple(local.slots.held)
    shares = tuple(float(it != EMPTY) for it in held)
    return Member(local.rank, uuid.uuid4().hex, True, held, shares, obstacle)


class Membership:
    """Begins with the `meeting` at which this rank was new. Collective."""

    def __init__(self, local: LocalExperts, owner: WorkspaceOwner[Any], meeting: Meeting) -> None:
        self._local, self._owner = local, owner
        self._name, self.placement, self._version = meeting.name, meeting.placement, meeting.version
        #: Why the layer cannot run until a recovery; empty if it can.
        self.failure = ""
        self._is_half_written = False
        self._interrupted_update: StagedUpdate | None = None
        self._siblings = _sharing.setdefault(owner.workspace, weakref.WeakSet())
        self._siblings.add(self)
        counts, experts = local.experts.counts, self.placement.experts[local.rank]
        self._load = ExpertLoad(meeting.comm, local.rank, counts, experts)
        if not all(it.is_new for it in meeting.members):
            self.resume(meeting, None)
        elif local.routes is not None:
            self.rebalance()

    def check(self) -> None:
        self._owner.check()
        if self.failure:
            raise RuntimeError(f"{self.failure}: all ranks must call recover on this layer")

    def fail(self, cause: str) -> None:
        """Refuse calls, and give NaN in captured graphs, until a recovery."""
        self.failure = self.failure or cause
        self._local.set_trusted(False)

    def leave(self) -> None:
        """Let go of the weights, and hear no more of the layers that share the workspace."""
        self._siblings.discard(self)
        self.failure, self._interrupted_update = "", None
        for held in ("_local", "_load"):
            vars(self).pop(held, None)

    def survivor(
        self, obstacle: str, active_ranks: Iterable[int], can_load: bool, allows_missing: bool
    ) -> Member:
        """What this rank brings to the meeting of a recovery."""
        rank, held = self._local.rank, tuple(self._local.slots.held)
        served = dict(zip(*(it[rank] for it in self.placement), strict=True))
        shares = tuple(served.get(it, 0.0) for it in held)
        whole: tuple[WeightsVersion, ...] = () if self._is_half_written else (self._version,)
        if self._interrupted_update is not None:
            whole += (self._interrupted_update.version,)
        ranks = tuple(sorted({int(it) for it in active_ranks}))
        wishes = ranks, can_load, allows_missing
        return Member(
            rank, self._name, False, held, shares, obstacle, self._version, whole, *wishes
        )

    def resume(self, meeting: Meeting, load_expert: ExpertLoader | None) -> None:
        """Start afresh as the meeting has agreed."""
        local, ranks = self._local, tuple(sorted(it.rank for it in meeting.members))
        workspace = self._owner.workspace
        if any(it.is_new for it in meeting.members):  # Each must be where the lost one was.
            tiers = str(workspace.domains) if isinstance(workspace, TieredWorkspace) else None
            require_equal(meeting.comm, "the layer's NVLink domains", {"tiers": tiers})
        self.fail("a recovery was left unfinished")
        if ranks != workspace.connected_ranks:
            for layer in self._siblings:
                layer.fail("a layer that shares the workspace has recovered with other ranks")
        self._owner.recover(ranks, meeting.comm)

        def fill_slots() -> None:
            update = self._interrupted_update
            if update is not None and update.version == meeting.version:
                self._write(update)
            self._interrupted_update = None
            for slot, expert in enumerate(meeting.placement.experts[local.rank]):
                if expert != local.slots.held[slot]:
                    assert load_expert is not None
                    local.slots.write(slot, expert, load_one(local, load_expert, expert))

        self._switch_to(meeting.comm, meeting.placement, fill_slots)

    def gather_load(self, step: str) -> tuple[Tensor, list[int]]:
        """The picks of each slot, and the communicator's ranks as the layer numbers them."""
        members, loads = self._pause(step, lambda: self._local.experts.load.tolist())
        shape = self._local.ranks, len(self._local.slot_ids.experts_of(0))
        table = torch.zeros(shape, dtype=torch.int64, device="cpu")
        for rank, load in zip(members, loads, strict=True):
            table[rank, : len(load)] = table.new_tensor(load)
        return table, members

    def rebalance(self) -> SlotPlacement:
        by_slot, members = self.gather_load("rebalancing")
        comm, local, old = self._owner.workspace.comm, self._local, self.placement
        load = [0] * local.params.num_experts
        for held, picks in zip(old.experts, by_slot.tolist(), strict=True):
            for expert, count in zip(held, picks, strict=False):
                load[expert] += count * (expert != EMPTY)
        # One rank's result serves all, whose Pythons may round sums differently.
        is_first = comm.Get_rank() == 0
        new = gather(comm, "planning", lambda: place_experts(load, old) if is_first else old)[0]
        moves = moves_between(old, new)

        with delivered(comm, members, local.slots, moves, local.slots.read) as inbox:

            def take_weights() -> None:
                for move in moves:
                    if move.target == local.rank:
                        local.slots.write(move.slot, move.expert, inbox.parts(move.turn))
                inbox.close()

            self._stop(comm, "a rebalance was left unfinished")
            self._switch_to(comm, new, take_weights)
        return new

    def update_weights(
        self,
        weights: MoEWeightPack,
        shared_expert: MoEWeightPack | None,
        load_expert: ExpertLoader | None,
    ) -> None:
        step = "updating the weights" + " with the shared expert" * (shared_expert is not None)
        members, names = self._pause(step, lambda: uuid.uuid4().hex)
        comm, version = self._owner.workspace.comm, WeightsVersion(self._version[0] + 1, names[0])
        sources = self._local, self.placement, weights, shared_expert, load_expert
        with staged_parts(comm, members, *sources) as parts:
            update = StagedUpdate(version, parts)
            try:
                self._stop(comm, "an update of the weights was left unfinished")
                vote(comm, "writing the weights", lambda: self._write(update))
            except BaseException:
                if self._is_half_written or self._version != version:
                    self._interrupted_update = update.kept()
                raise
        self._trust()

    def _pause(self, step: str, read: Callable[[], T]) -> tuple[list[int], list[T]]:
        """Once all rounds have ended well: the communicator's ranks, and what each has `read`."""

        def report() -> tuple[str, int, str, T]:
            device = self._local.device
            if device.type == "cuda":  # Rounds may be queued on any stream.
                bounded("finishing queued work", lambda: torch.cuda.synchronize(device))
            self.check()
            return self._name, self._local.rank, step, read()

        reports = gather(self._owner.workspace.comm, step, report)
        names, members, steps, values = zip(*reports, strict=True)
        require_one_layer(names)
        if len(set(steps)) > 1:
            raise ValueError(
                f"the ranks are in different steps: {' and '.join(sorted(set(steps)))}"
            )
        return list(members), list(values)

    def _stop(self, comm: CommBackend, cause: str) -> None:
        self.fail(cause)
        vote(comm, "stopping the layer", lambda: finish_stream(self._local.device))

    def _write(self, update: StagedUpdate) -> None:
        self._is_half_written, self._version = True, update.version
        self._local.overwrite(update.parts)
        self._is_half_written = False

    def _switch_to(
        self, comm: CommBackend, placement: SlotPlacement, fill_slots: Callable[[], None]
    ) -> None:
        """End the failure, if `fill_slots` succeeds on every rank."""

        def switch() -> None:
            fill_slots()
            self.placement = placement
            self._local.route_by(placement)
            self._load.restart(placement.experts[self._local.rank])
            finish_stream(self._local.device)

        vote(comm, "placing the experts", switch)
        self._trust()

    def _trust(self) -> None:
        self._local.set_trusted(True)
        finish_stream(self._local.device)  # The next round may be on another stream.
        self.failure = ""
