"""Which slot holds which expert, and how to choose that from the load. All of it is pure."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .balance import Loads, balanced

EMPTY = -1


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


def _serving(served: dict[int, Loads], current: SlotPlacement) -> SlotPlacement:
    """An expert that stays on a rank keeps its slot, even if it now only stands by."""
    slots, copies = [list(held) for held in current.experts], _copy_counts(current.experts)
    wanted: list[set[int]] = [set() for _ in slots]
    shares = {}
    for expert, loads in served.items():
        whole = sum(loads.values())
        shares[expert] = {rank: load / whole for rank, load in loads.items()}
        for rank in loads:
            wanted[rank].add(expert)
    for held, serving in zip(slots, wanted, strict=True):
        idle = sorted(
            (it != EMPTY, -copies[it], slot) for slot, it in enumerate(held) if it not in serving
        )
        for expert, (*_, slot) in zip(sorted(serving.difference(held)), idle, strict=False):
            copies.update({expert: 1, held[slot]: -1})
            held[slot] = expert
    return _placement(slots, shares)


def _with_standby_copies(placement: SlotPlacement) -> SlotPlacement:
    """Empty slots take the experts with the fewest copies, those of the next rank first."""
    slots, shares = [list(held) for held in placement.experts], shares_by_expert(placement)
    # For each rank, a heap of the experts that it is the first to serve.
    heaps: list[list[tuple[int, int]]] = [[] for _ in slots]
    for expert, copies in _copy_counts(slots).items():
        heapq.heappush(heaps[min(shares[expert])], (copies, expert))
    for rank, held in enumerate(slots):
        present, empty = set(held), [slot for slot, it in enumerate(held) if it == EMPTY][::-1]
        in_turn, seen = heaps[rank:] + heaps[:rank], []
        tops = sorted((it[0][0], turn) for turn, it in enumerate(in_turn) if it and empty)
        while empty and tops:
            turn = heapq.heappop(tops)[1]
            copies, expert = heapq.heappop(heap := in_turn[turn])
            if heap:
                heapq.heappush(tops, (heap[0][0], turn))
            if expert not in present:
                held[empty.pop()], copies = expert, copies + 1
            seen.append((heap, (copies, expert)))
        for heap, entry in seen:
            heapq.heappush(heap, entry)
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
        mean = sum(load[expert] for expert in held) / sum(map(bool, current.experts))
        # An expert that nobody picked must still be served somewhere.
        served = {
            expert: {rank: share * (load[expert] / mean + 1e-9) for rank, share in shares.items()}
            for expert, shares in held.items()
        }
        current = _serving(balanced(served, current.experts), current)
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
