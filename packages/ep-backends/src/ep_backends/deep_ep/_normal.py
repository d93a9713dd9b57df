"""The normal mode's settings and handle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import torch

from mnnvl_memory.settings import whole_number
from moe_a2a.one_sided import CompactExchange, CompactRoutes, PickCounts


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
        """Zero: nothing travels by RDMA."""
        return 0


class Handle(tuple[torch.Tensor, ...]):
    """DeepEP's six tensors, as with one channel, and the routes that later calls use."""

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


def routes_of(handle: object) -> CompactRoutes:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle must come from dispatch, not be a {type(handle).__name__}")
    return handle.routes
