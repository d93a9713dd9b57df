"""What all channels have in common."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from mnnvl_memory import CommBackend
from mnnvl_memory.faults import FaultMonitor

from .._round.abi import DTYPES, Plan, Transport
from .._round.epilogues import Epilogue
from .._round.maths import sum_in_order
from .._round.plan import ChannelSpec, share_of, share_size
from .._round.sources import Source

FIRST_ROUND = 1
HANDSHAKE = 0


class Channel(abc.ABC):
    """One rank's end. It is the `Rounds` of a `mnnvl_memory.workspace.Workspace`."""

    multicast_ptr = 0

    def __init__(self, spec: ChannelSpec, monitor: FaultMonitor) -> None:
        self.spec = spec
        self.monitor = monitor
        self.active_ranks = range(spec.ranks)

    @property
    def backend(self) -> str:
        return "mnnvl" if self.multicast_ptr else "trtllm"

    @property
    def in_domain(self) -> Channel:
        """What carries the rows within this rank's NVLink domain."""
        return self

    @property
    def can_be_captured(self) -> bool:
        """False if a GPU's round would wait for the host."""
        return True

    @abc.abstractmethod
    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        """If it raises, nothing has happened or the monitor holds a fault."""

    @abc.abstractmethod
    def reset(self, active_ranks: Sequence[int]) -> None: ...

    def check(self) -> None:
        self.monitor.check()

    def require_idle(self, action: str) -> None:  # noqa: B027
        """A round is one call, so none is ever open."""

    def follow(self, comm: CommBackend) -> None:  # noqa: B027
        """The workspace has started afresh over `comm`. Collective."""


def finish_in_torch(plan: Plan, rank: int, parts: Sequence[Tensor], epilogue: Epilogue) -> None:
    """`parts` has what each rank's source gave."""
    ranks = len(parts)
    if plan.transport == Transport.GATHER_ROWS:
        shares = [part[: share_size(plan.tokens, ranks, owner)] for owner, part in enumerate(parts)]
        epilogue.apply(torch.cat(shares))
        return
    if plan.transport == Transport.SCATTER_ROWS:
        parts = [part[share_of(plan.tokens, ranks, rank)] for part in parts]
    elif plan.transport == Transport.ALL_GATHER:
        parts = [torch.cat(list(parts), dim=1)]
    epilogue.apply(sum_in_order(parts).to(DTYPES[plan.dtype]))
