"""How the ranks of a layer meet, to create it or to recover it, and what follows from who came."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mnnvl_memory import CommBackend, SetupError
from mnnvl_memory.votes import gather, require_equal

from .local import LocalExperts
from .placement import SlotPlacement, with_room_for
from .update import WeightsVersion


class Member(NamedTuple):
    """What a rank tells the others."""

    rank: int
    #: The layer's name on all ranks, or a proposal from a rank that is new.
    name: str
    is_new: bool
    held: tuple[int, ...]
    shares: tuple[float, ...]
    #: Why it does not run the one-launch kernel; empty if it does, or can.
    obstacle: str
    #: The weights that it has last begun to write, and those that it can hold whole.
    version: WeightsVersion = WeightsVersion()
    whole_versions: tuple[WeightsVersion, ...] = ()
    #: None from a rank that is new.
    active_ranks: tuple[int, ...] | None = None
    can_load: bool = False
    allows_missing: bool = True


class Meeting(NamedTuple):
    """What all ranks have agreed on. Nothing has changed yet."""

    comm: CommBackend
    members: list[Member]
    name: str
    placement: SlotPlacement
    version: WeightsVersion


def meet(
    comm: CommBackend,
    step: str,
    describe: Callable[[], Member],
    state: Callable[[], tuple[LocalExperts, Mapping[str, object]]],
) -> Meeting:
    """The first steps of a creation and of a recovery, which can thus meet each other. Collective.

    Once `describe` has run, `state` gives this rank's part and the settings that must be equal.
    It raises on all ranks, or on none.
    """
    members = gather(comm, step, describe)
    local, settings = state()
    require_equal(comm, "the MoE layer", settings)
    old = [it for it in members if not it.is_new]
    require_one_layer(it.name for it in old)
    _check_attendance(members, local.ranks)
    if any(not it.obstacle for it in old):
        for it in (it for it in members if it.obstacle):
            raise ValueError(f"rank {it.rank} cannot join a one-launch layer: {it.obstacle}")
    name = (old or members)[0].name
    return Meeting(comm, members, name, _placement_among(members, local), _common_version(old))


def require_one_layer(names: Iterable[str]) -> None:
    if len(set(names)) > 1:
        raise ValueError("the ranks called different layers: all must take them in one order")


def _check_attendance(members: Sequence[Member], world_size: int) -> None:
    came, everyone = [it.rank for it in members], list(range(world_size))
    asked = {it.active_ranks for it in members if it.active_ranks is not None}
    for wanted in asked - {tuple(sorted(came))}:
        raise ValueError(f"the communicator holds ranks {sorted(came)}, not {list(wanted)}")
    if any(it.is_new for it in members) and came != everyone:
        raise ValueError(
            f"a layer is created with all of ranks {everyone} in order, but the communicator "
            f"holds {came}"
        )


def _common_version(members: Sequence[Member]) -> WeightsVersion:
    newest = max((it.version for it in members), default=WeightsVersion())
    if behind := [it.rank for it in members if newest not in it.whole_versions]:
        raise SetupError(
            f"ranks {behind} have missed an update of the weights",
            "Let them create the layer anew with the present weights, as a replacement does.",
        )
    return newest


def _placement_among(members: Sequence[Member], local: LocalExperts) -> SlotPlacement:
    """What the members hold, and what they can load."""

    def missing_in(placement: SlotPlacement) -> list[int]:
        return sorted(set(range(local.params.num_experts)).difference(*placement.experts))

    by_rank = {it.rank: it for it in members}
    everyone = [by_rank.get(rank) for rank in range(local.ranks)]
    found = SlotPlacement(
        tuple(it.held if it else () for it in everyone),
        tuple(it.shares if it else () for it in everyone),
    )
    loaders = [it.rank for it in members if it.can_load and local.routes is not None]
    placement = with_room_for(missing_in(found), found, loaders)
    if (missing := missing_in(placement)) and not all(it.allows_missing for it in members):
        can_load = any(it.can_load for it in members)
        raise SetupError(
            f"experts {missing} have no copy on ranks {sorted(by_rank)}"
            + ", and there are too few spare slots to load them" * can_load,
            ("Bring a replacement rank" if can_load else "Pass load_expert")
            + ", or go on without them by allow_missing=True.",
        )
    return placement
