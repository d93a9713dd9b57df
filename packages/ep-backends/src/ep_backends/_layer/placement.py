"""Which slot holds which expert, and how to choose that from the load. All of it is pure."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

EMPTY = -1
# Each copy that serves is one more matrix to read, so balancing stops at this times the mean.
_GOOD_ENOUGH = 1.05
# In squares of the mean load: a change that gains less is not worth its move.
_LEAST_GAIN = 1e-4
_CHANGES_TRIED = 8
_LEVELLING_SWEEPS = 8


class SlotPlacement(NamedTuple):
    """Both fields are indexed by rank, then by slot. A rank that is lost has no slots.

    Attributes:
        experts: The expert whose weights a slot holds, or -1. No rank holds one twice.
        shares: The part of that expert's picks that the slot serves. A copy with 0 stands by.
    """

    experts: tuple[tuple[int, ...], ...]
    shares: tuple[tuple[float, ...], ...]


def shares_by_expert(placement: SlotPlacement) -> dict[int, dict[int, float]]:
    """For each expert that has a copy, the share of each rank that serves it. They add up to 1."""
    copies: dict[int, dict[int, float]] = {}
    for rank, slots in enumerate(zip(*placement, strict=True)):
        for expert, share in zip(*slots, strict=True):
            if expert == EMPTY:
                continue
            if rank in copies.setdefault(expert, {}):
                raise ValueError(f"rank {rank} holds expert {expert} twice")
            copies[expert][rank] = share
    for expert, shares in copies.items():
        whole = sum(shares.values())
        serving = {rank: share / whole for rank, share in shares.items() if share > 0}
        copies[expert] = serving or {min(shares): 1.0}
    return copies


def _placement(
    slots: Sequence[Sequence[int]], shares: dict[int, dict[int, float]]
) -> SlotPlacement:
    return SlotPlacement(
        tuple(map(tuple, slots)),
        tuple(
            tuple(shares.get(expert, {}).get(rank, 0.0) for expert in held)
            for rank, held in enumerate(slots)
        ),
    )


def _copy_counts(slots: Sequence[Sequence[int]]) -> Counter[int]:
    return Counter(expert for held in slots for expert in held if expert != EMPTY)


class _Change(NamedTuple):
    """`target` starts to serve `expert`, beside `source`, or in its place in exchange for one."""

    promise: float
    expert: int
    source: int
    target: int
    in_exchange: int = EMPTY


class _Plan:
    """The load that each rank serves of each expert. Copies that stand by are no part of it."""

    def __init__(self, load: Sequence[float], current: SlotPlacement) -> None:
        self.held = current.experts
        shares = shares_by_expert(current)
        ranks = [rank for rank, slots in enumerate(self.held) if slots]
        mean = sum(load[expert] for expert in shares) / len(ranks)
        # In units of the mean. An expert that nobody picked must still be served somewhere.
        self.served = {
            expert: {rank: share * (load[expert] / mean + 1e-9) for rank, share in by_rank.items()}
            for expert, by_rank in shares.items()
        }
        self.totals = {rank: sum(self.on(rank).values()) for rank in ranks}

    def on(self, rank: int) -> dict[int, float]:
        return {expert: it[rank] for expert, it in self.served.items() if rank in it}

    def spread(self, expert: int, ranks: Collection[int]) -> None:
        """Serve `expert` on the least loaded of `ranks`, so that they end level."""
        for rank, load in self.served[expert].items():
            self.totals[rank] -= load
        whole, ranks = sum(self.served[expert].values()), sorted(ranks, key=self.totals.__getitem__)
        while len(ranks) > 1 and self._level(whole, ranks) <= self.totals[ranks[-1]]:
            ranks.pop()
        level = self._level(whole, ranks)
        parts = {rank: level - self.totals[rank] for rank in ranks}
        self.served[expert] = parts if len(ranks) > 1 else {ranks[0]: whole}
        for rank, load in self.served[expert].items():
            self.totals[rank] += load

    def _level(self, load: float, ranks: Sequence[int]) -> float:
        return (load + sum(self.totals[rank] for rank in ranks)) / len(ranks)

    def level(self) -> None:
        shared = [expert for expert, ranks in self.served.items() if len(ranks) > 1]
        for expert in shared * _LEVELLING_SWEEPS:
            self.spread(expert, self.served[expert])

    def clone(self) -> _Plan:
        plan = copy.copy(self)
        plan.served, plan.totals = dict(self.served), dict(self.totals)
        return plan

    def unevenness(self) -> float:
        return sum(total * total for total in self.totals.values())

    def improved(self) -> _Plan | None:
        """A plan that relieves a rank with too much load, if one change can."""
        serving = {rank: self.on(rank) for rank in self.totals}
        for source in sorted(self.totals, key=self.totals.__getitem__, reverse=True):
            if self.totals[source] <= _GOOD_ENOUGH:
                break
            for change in sorted(self._changes(source, serving), reverse=True)[:_CHANGES_TRIED]:
                plan = self._after(change, serving[change.target])
                if plan.unevenness() < self.unevenness() - _LEAST_GAIN:
                    return plan
        return None

    def _changes(self, source: int, serving: dict[int, dict[int, float]]) -> Iterator[_Change]:
        """Each promises its gain, less for every expert that it has to move."""
        for target, theirs in serving.items():
            gap = self.totals[source] - self.totals[target]
            has_room = len(theirs) < len(self.held[target])
            can_make_room = any(len(self.served[it]) > 1 for it in theirs)
            for expert, load in serving[source].items() if gap > 0 else ():
                if expert in theirs:
                    continue
                if has_room or can_make_room:
                    part = min(load, gap / 2)
                    cost = 1 + (expert not in self.held[target]) + (not has_room)
                    yield _Change(part * (gap - part) / cost, expert, source, target)
                for other, its_load in theirs.items():
                    if 0 < (part := load - its_load) < gap and other not in serving[source]:
                        yield _Change(part * (gap - part) / 3, expert, source, target, other)

    def _after(self, change: _Change, theirs: dict[int, float]) -> _Plan:
        plan, (_, expert, source, target, other) = self.clone(), change
        ranks = self.served[expert].keys() | {target}
        if other != EMPTY:
            ranks.remove(source)
            plan.spread(other, self.served[other].keys() - {target} | {source})
        elif len(theirs) == len(self.held[target]):
            other = min((it for it in theirs if len(self.served[it]) > 1), key=theirs.__getitem__)
            plan.spread(other, self.served[other].keys() - {target})
        plan.spread(expert, ranks)
        plan.level()
        return plan

    def simplified(self) -> _Plan:
        """Without the copies that the balance does not need, smallest first."""
        plan, limit = self, max(_GOOD_ENOUGH, *self.totals.values())
        parts = [(load, it, rank) for it, by in self.served.items() for rank, load in by.items()]
        for _, expert, rank in sorted(parts):
            if rank in plan.served[expert] and len(plan.served[expert]) > 1:
                simpler = plan.clone()
                simpler.spread(expert, plan.served[expert].keys() - {rank})
                simpler.level()
                if max(simpler.totals.values()) <= limit:
                    plan = simpler
        return plan

    def placement(self) -> SlotPlacement:
        """An expert that stays on a rank keeps its slot, even if it now only stands by."""
        slots, copies = [list(held) for held in self.held], _copy_counts(self.held)
        for rank in self.totals:
            serving, held = self.on(rank), slots[rank]
            for expert in sorted(serving.keys() - held):
                idle = [it for it in held if it not in serving]
                evicted = EMPTY if EMPTY in idle else max(idle, key=copies.__getitem__)
                held[held.index(evicted)] = expert
                copies.update({expert: 1, evicted: -1})
        shares = {
            expert: {rank: load / sum(by_rank.values()) for rank, load in by_rank.items()}
            for expert, by_rank in self.served.items()
        }
        return _placement(slots, shares)


def _with_standby_copies(placement: SlotPlacement) -> SlotPlacement:
    """Empty slots take the experts with the fewest copies, those of the next rank first."""
    slots, shares = [list(held) for held in placement.experts], shares_by_expert(placement)
    copies = _copy_counts(slots)
    for rank, held in enumerate(slots):
        while EMPTY in held and (absent := sorted(shares.keys() - held)):
            expert = min(absent, key=lambda it: (copies[it], (min(shares[it]) - rank) % len(slots)))
            held[held.index(EMPTY)] = expert
            copies[expert] += 1
    return _placement(slots, shares)


def place_experts(load: Sequence[float], current: SlotPlacement) -> SlotPlacement:
    """A placement of the experts in `current` that evens out `load`, their picks by expert.

    It shares hot experts out over copies, and swaps experts between ranks, until no rank has over
    1.05 times the mean or no such step helps. Other slots keep their experts, and those that are
    still empty get copies that stand by. Equal arguments give an equal result.
    """
    load = [float(it) for it in load]
    held = shares_by_expert(current)
    if not all(0 <= it < math.inf for it in load):
        raise ValueError("the load must be finite and not negative")
    if unknown := sorted(it for it in held if not 0 <= it < len(load)):
        raise ValueError(f"the load has {len(load)} entries, and none for experts {unknown}")
    if any(load[expert] for expert in held):
        plan = _Plan(load, current)
        plan.level()
        while better := plan.improved():
            plan = better
        current = plan.simplified().placement()
    return _with_standby_copies(current)


def with_room_for(
    experts: Sequence[int], current: SlotPlacement, ranks: Collection[int]
) -> SlotPlacement:
    """`current`, with as many of `experts` as the empty slots and the copies of `ranks` allow."""
    slots, shares = [list(held) for held in current.experts], shares_by_expert(current)
    copies = _copy_counts(slots)
    for expert in experts:
        busy = Counter(rank for by_rank in shares.values() for rank in by_rank)
        spare = [
            (rank in shares.get(other, ()), busy[rank], other != EMPTY, rank, slot)
            for rank in ranks
            for slot, other in enumerate(slots[rank])
            if other == EMPTY or copies[other] > 1
        ]
        if not spare:
            break
        *_, rank, slot = min(spare)
        copies[slots[rank][slot]] -= 1
        slots[rank][slot], shares[expert] = expert, {rank: 1.0}
    # What a dropped copy served goes to the others.
    return _placement(slots, shares_by_expert(_placement(slots, shares)))
