"""Evens out the ranks' load, one change at a time.

A change looks at a bounded number of ranks and experts, and is undone in place if it gains too
little, so the work grows with the number of changes and not with its square.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

# Each copy that serves is one more matrix to read, so balancing stops at this times the mean.
_GOOD_ENOUGH = 1.05
# In squares of the mean load: a change that gains less is not worth its move.
_LEAST_GAIN = 1e-4
# In units of the mean load: a rank whose load moves less does not unsettle its other experts.
_LEAST_SHIFT = 1e-4
_TARGETS_TRIED = 20
_EXPERTS_TRIED = 32
_CHANGES_TRIED = 8
_LEVELLING_SWEEPS = 8
_SPREADS_PER_CHANGE = 48
_MOST_PASSES = 8

#: By rank.
Loads = dict[int, float]


class _Change(NamedTuple):
    """`target` starts to serve `expert`, beside `source`, or in its place in exchange for one."""

    promise: float
    expert: int
    source: int
    target: int
    in_exchange: int = -1


def balanced(served: Mapping[int, Loads], slots: Sequence[Sequence[int]]) -> dict[int, Loads]:
    """What each rank should serve of each expert, when `slots` says what it holds now.

    Loads are in units of a rank's mean load, and above zero.
    """
    plan = _Plan(served, slots)
    for _ in range(_MOST_PASSES):
        plan.level()
        if not plan.improve():
            break
    plan.simplify()
    return plan.served


class _Plan:
    def __init__(self, served: Mapping[int, Loads], slots: Sequence[Sequence[int]]) -> None:
        self.slots, self.held = slots, [set(it) for it in slots]
        ranks = [rank for rank, held in enumerate(slots) if held]
        self.served: dict[int, Loads] = {expert: {} for expert in served}
        self.totals = dict.fromkeys(ranks, 0.0)
        #: Each rank's loads with their experts, in rising order, and the experts that it shares.
        self.on: dict[int, list[tuple[float, int]]] = {rank: [] for rank in ranks}
        self.shared: dict[int, set[int]] = {rank: set() for rank in ranks}
        #: What has changed since `_begin`, as it was then.
        self._old_loads: dict[int, Loads] = {}
        self._old_totals: Loads = {}
        for expert, loads in served.items():
            self._serve(expert, loads)
        self._first_peak = max(self.totals.values()) + 1e-9

    def level(self) -> None:
        shared = [expert for expert, ranks in self.served.items() if len(ranks) > 1]
        for expert in shared * _LEVELLING_SWEEPS:
            self._spread(expert, self.served[expert])

    def improve(self) -> bool:
        """Keeps relieving the busiest rank that a change can help. True if there was one."""
        open_ranks, has_improved = set(self.totals), False
        while open_ranks:
            source = max(open_ranks, key=self.totals.__getitem__)
            if self.totals[source] <= _GOOD_ENOUGH:
                break
            # Only the rank that sets a layer's time is worth a look at all the others.
            is_busiest = self.totals[source] == max(self.totals.values())
            if self._relieve(source, _TARGETS_TRIED) or (
                is_busiest and self._relieve(source, len(self.totals))
            ):
                has_improved = True
            else:
                open_ranks.remove(source)
        return has_improved

    def simplify(self) -> None:
        """Drops the copies that the balance does not need, smallest first."""
        limit = max(_GOOD_ENOUGH, *self.totals.values())
        parts = [(load, it, rank) for it, by in self.served.items() for rank, load in by.items()]
        for _, expert, rank in sorted(parts):
            if rank in self.served[expert] and len(self.served[expert]) > 1:
                self._begin()
                self._spread(expert, self.served[expert].keys() - {rank})
                self._settle()
                if self._new_peak() > limit:
                    self._undo()

    def _relieve(self, source: int, targets: int) -> bool:
        return any(map(self._try, heapq.nlargest(_CHANGES_TRIED, self._changes(source, targets))))

    def _changes(self, source: int, targets: int) -> Iterator[_Change]:
        """Each promises its gain, less for every expert that it has to move."""
        own = self.on[source]
        spaced = own[:: -(len(own) // _EXPERTS_TRIED + 1)]
        by_load = sorted(self.totals, key=self.totals.__getitem__)
        lighter = by_load[: by_load.index(source)]
        with_room = (it for it in lighter if self._has_room(it) or self.shared[it])
        for target in {*lighter[:targets], *itertools.islice(with_room, targets)}:
            gap, theirs = self.totals[source] - self.totals[target], self.on[target]
            has_room = self._has_room(target)
            for load, expert in spaced:
                if target in self.served[expert]:
                    continue
                if has_room or self.shared[target]:
                    part = min(load, gap / 2)
                    cost = 1 + (expert not in self.held[target]) + (not has_room)
                    yield _Change(part * (gap - part) / cost, expert, source, target)
                best = bisect.bisect(theirs, (load - gap / 2,))
                for its_load, other in theirs[max(best - 1, 0) : best + 1]:
                    if 0 < (part := load - its_load) < gap and source not in self.served[other]:
                        yield _Change(part * (gap - part) / 3, expert, source, target, other)

    def _try(self, change: _Change) -> bool:
        _, expert, source, target, other = change
        ranks = self.served[expert].keys() | {target}
        self._begin()
        if other >= 0:
            ranks.remove(source)
            self._spread(other, self.served[other].keys() - {target} | {source})
        elif not self._has_room(target):
            other = min(self.shared[target], key=lambda it: self.served[it][target])
            self._spread(other, self.served[other].keys() - {target})
        self._spread(expert, ranks)
        self._settle()
        gain = sum(old**2 - self.totals[rank] ** 2 for rank, old in self._old_totals.items())
        if gain > _LEAST_GAIN and self._new_peak() <= self._first_peak:
            return True
        self._undo()
        return False

    def _settle(self) -> None:
        """Levels the shared experts around the ranks whose load has changed."""
        unsettled, left = deque(self._old_totals), _SPREADS_PER_CHANGE
        while unsettled and left > 0:
            for expert in list(itertools.islice(self.shared[unsettled.popleft()], left)):
                before, left = self.served[expert], left - 1
                self._spread(expert, before)
                for rank, load in before.items():
                    has_moved = abs(self.served[expert].get(rank, 0) - load) > _LEAST_SHIFT
                    if has_moved and rank not in unsettled:
                        unsettled.append(rank)

    def _spread(self, expert: int, among: Collection[int]) -> None:
        """Serves `expert` on the least loaded of those ranks, so that they end level."""
        now = self.served[expert]
        whole = sum(now.values())
        others = sorted((self.totals[it] - now.get(it, 0), it) for it in among)
        filled = whole + sum(load for load, _ in others)
        while len(others) > 1 and filled / len(others) <= others[-1][0]:
            filled -= others.pop()[0]
        parts = {rank: filled / len(others) - load for load, rank in others}
        self._serve(expert, parts if len(parts) > 1 else dict.fromkeys(parts, whole))

    def _serve(self, expert: int, loads: Loads) -> None:
        old, self.served[expert] = self.served[expert], loads
        self._old_loads.setdefault(expert, old)
        for rank, load in old.items():
            self._old_totals.setdefault(rank, self.totals[rank])
            self.totals[rank] -= load
            del self.on[rank][bisect.bisect_left(self.on[rank], (load, expert))]
            self.shared[rank].discard(expert)
        for rank, load in loads.items():
            self._old_totals.setdefault(rank, self.totals[rank])
            self.totals[rank] += load
            bisect.insort(self.on[rank], (load, expert))
            if len(loads) > 1:
                self.shared[rank].add(expert)

    def _has_room(self, rank: int) -> bool:
        return len(self.on[rank]) < len(self.slots[rank])

    def _begin(self) -> None:
        self._old_loads, self._old_totals = {}, {}

    def _new_peak(self) -> float:
        return max(self.totals[rank] for rank in self._old_totals)

    def _undo(self) -> None:
        for expert, loads in self._old_loads.items():
            self._serve(expert, loads)
        self.totals.update(self._old_totals)
