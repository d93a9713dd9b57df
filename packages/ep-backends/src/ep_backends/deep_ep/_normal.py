"""The normal mode's settings, exchange and handle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import torch

from mnnvl_memory.settings import whole_number
from moe_a2a.one_sided import CompactExchange, CompactRoutes, PickCounts

from ._normal_tiers import TieredCompact
from ._ranks import Held, Ranks
from ._tiers import Tiers

#: CPU ranks get the inbox that this many SMs would.
_FEWEST_SIZED_SMS = 16


@dataclass
class Config:
    """How many SMs the normal mode may use. The other fields tune DeepEP, and have no effect."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        self.num_sms = whole_number("num_sms", self.num_sms, 1, 1 << 31)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The `num_nvl_bytes` with which `num_sms` run at full speed, whatever the rows."""
        return CompactExchange.size_for(num_ranks, self.num_sms)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Zero: what crosses the network lies in torch's memory."""
        return 0


class HeldCompact(Held[CompactExchange]):
    """It takes as much of `most_bytes` as its SMs can use."""

    def __init__(
        self, ranks: Ranks, most_bytes: int, timeout_sec: float | None = None, sorts: bool = True
    ) -> None:
        domains, sms = ranks.domains, ranks.sms
        super().__init__(
            ranks, lambda it: CompactExchange(it, domains.local, sms, timeout_sec), timeout_sec
        )
        self._size = CompactExchange.size_for(domains.size, max(sms, _FEWEST_SIZED_SMS), most_bytes)
        self.tiers, self._sorts = Tiers(ranks) if ranks.spans_domains else None, sorts
        if most_bytes:
            self.exchange()

    def exchange(self) -> CompactExchange | TieredCompact:
        in_domain = self.ready(lambda: self._size)
        if self.tiers is None:
            return in_domain
        return TieredCompact(self.tiers, in_domain, self.rail, self._sorts)


class Handle(tuple[Any, ...]):
    """DeepEP's fields, as with one channel, and the routes that later calls use."""

    routes: CompactRoutes

    @classmethod
    def of(cls, routes: CompactRoutes, counts: PickCounts, channel_starts: torch.Tensor) -> Self:
        handle = cls(
            (
                routes.prefix_matrix,
                counts.per_rank[:, None],
                channel_starts,
                routes.origins[:, 0],
                counts.goes_to,
                routes.positions,
            )
        )
        handle.routes = routes
        return handle

    @classmethod
    def across(
        cls, routes: CompactRoutes, counts: PickCounts, per_domain: torch.Tensor | None
    ) -> Self:
        """Across domains it has ten. Those that describe DeepEP's queues are None."""
        by_channel = None if per_domain is None else per_domain[:, None]
        sent = counts.goes_to, by_channel, counts.per_rank[:, None]
        handle = cls((*sent, None, None, None, routes.source_ends, None, None, None))
        handle.routes = routes
        return handle


def routes_of(handle: object) -> CompactRoutes:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle must come from dispatch, not be a {type(handle).__name__}")
    return handle.routes
