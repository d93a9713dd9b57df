"""The protocols, one module each, and which one a step uses: pure functions of what ranks share."""

from __future__ import annotations

import typing
from typing import Literal, TypeAlias

from .._capacity import Capacity
from .._shapes import CombineShape, DispatchShape
from . import cft, fence, sentinel
from ._grid import CombineCut, DispatchCut
from ._options import Options, Thresholds

Protocol: TypeAlias = Literal["fence", "sentinel", "cft"]


class Planner(typing.Protocol):
    """What each protocol's module says about it."""

    #: What its inboxes must be filled with before the first round, if anything.
    RESTING_BYTE: int | None

    def inbox_bytes(self, capacity: Capacity) -> dict[str, int]:
        """For each phase in which it has an inbox."""

    def takes_dispatch(
        self, shape: DispatchShape, capacity: Capacity, limits: Thresholds, sms: int
    ) -> bool: ...

    def takes_combine(
        self, shape: CombineShape, rows: int, capacity: Capacity, limits: Thresholds, sms: int
    ) -> bool: ...

    def cut_dispatch(self, shape: DispatchShape, ranks: int, options: Options) -> DispatchCut: ...

    def cut_combine(
        self, shape: CombineShape, dispatched: DispatchShape, ranks: int, options: Options
    ) -> CombineCut: ...


#: A step goes to the first that takes it.
PLANNERS: dict[Protocol, Planner] = {"cft": cft, "sentinel": sentinel, "fence": fence}


def dispatch_protocol(
    shape: DispatchShape, layout: Capacity, thresholds: Thresholds, sms: int
) -> Protocol:
    step = shape, layout, thresholds, sms
    return next(name for name, it in PLANNERS.items() if it.takes_dispatch(*step))


def combine_protocol(
    shape: CombineShape, rows: int, layout: Capacity, thresholds: Thresholds, sms: int
) -> Protocol:
    step = shape, rows, layout, thresholds, sms
    return next(name for name, it in PLANNERS.items() if it.takes_combine(*step))
