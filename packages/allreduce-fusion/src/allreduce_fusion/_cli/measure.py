"""Times a case in one way, whoever runs it."""

from __future__ import annotations

from collections.abc import Callable

from mnnvl_memory.commands import ranks_take_turns
from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import time_step

from .cases import Case


def time_case(
    context: RankContext, case: Case, step: Callable[[], object], *, eager: bool = False
) -> float:
    """Microseconds per `step`. Collective."""
    is_slow = eager or ranks_take_turns(context) or context.device.type == "cpu"
    repeats = 2 if is_slow else max(12, 2400 // (1 + case.tokens // 6))
    return time_step(context, step, repeats, eager=eager)
