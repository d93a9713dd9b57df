"""The low-latency mode's exchange, handle and formats."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeAlias

from torch import Tensor

from mnnvl_memory.sizes import ceil_div
from moe_a2a import SfLayout
from moe_a2a.one_sided import ByExpertExchange, ExpertRoutes, ExpertRows

from ._ranks import Held, Ranks

Hook: TypeAlias = Callable[[], None] | None
#: The token maximum, the hidden size and the number of experts.
Shape: TypeAlias = tuple[int, int, int]


class Handle(tuple[Any, ...]):
    """DeepEP's `(src_info, layout_range, max tokens, hidden, num_experts)`, and the routes."""

    routes: ExpertRoutes
    shape: Shape
    tokens: int
    combine_buffer: Tensor | None = None

    @classmethod
    def of(cls, routes: ExpertRoutes, shape: Shape, tokens: int) -> Self:
        handle = cls((routes.origins, routes.ranges, *shape))
        handle.routes, handle.shape, handle.tokens = routes, shape, tokens
        return handle


class HeldByExpert(Held[ByExpertExchange]):
    """It takes `size` bytes at once. With zero, the first call allocates for its own shape."""

    def __init__(self, ranks: Ranks, size: int, shrinks: bool) -> None:
        rank, sms = ranks.domains.local, ranks.sms
        super().__init__(
            ranks, partial(ByExpertExchange, rank=rank, sms=sms, drops_late_ranks=shrinks)
        )
        if size:
            self.ready(lambda: max(size, ByExpertExchange.size_for(ranks.size, 1, 1, ranks.size)))

    def exchange(self, shape: Shape) -> ByExpertExchange:
        return self.ready(lambda: ByExpertExchange.size_for(self._ranks.size, *shape))

    def dispatch(
        self, x: Tensor, ids: Tensor, shape: Shape, wait: bool, **options: Any
    ) -> tuple[ExpertRows, Handle, Hook]:
        got, hook = self.exchange(shape).dispatch(x, ids, shape[0], shape[2], wait=wait, **options)
        return got, Handle.of(got.routes, shape, len(x)), hook

    def combine(
        self,
        handle: Handle,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        output: Tensor | None,
        wait: bool,
        waited_ns: Tensor | None,
    ) -> tuple[Tensor, Hook]:
        exchange = self.exchange(handle.shape)
        return exchange.combine(handle.routes, x, ids, weights, output, wait, waited_ns)


def checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise TypeError("handle must come from low_latency_dispatch")
    return handle


def format_options(
    use_fp8: bool, round_scale: bool, use_ue8m0: bool, use_nvfp4: bool, global_scale: Any
) -> dict[str, Any]:
    """What DeepEP's flags mean to the exchange."""
    if use_nvfp4:
        if not isinstance(global_scale, Tensor):
            raise ValueError("use_nvfp4 needs x_global_scale, as a tensor")
        return {
            "quantize": "nvfp4",
            "sf_layout": SfLayout.layout_128x4,
            "global_scales": global_scale,
        }
    if not use_fp8:
        return {}
    if use_ue8m0 and not round_scale:
        raise ValueError("use_ue8m0 needs round_scale")
    wanted = "ue8m0" if use_ue8m0 else "block_fp8_pow2" if round_scale else "block_fp8"
    return {"quantize": wanted, "sf_layout": SfLayout.layout_column_major}


def as_tiles(scales: Tensor, rows: int) -> Tensor:
    """Swizzled scales `[experts, bytes]` as `[32, 4, row tiles, 4, column tiles, experts]`."""
    row_tiles = ceil_div(rows, 128)
    tiles = scales.view(len(scales), row_tiles, scales.shape[1] // (512 * row_tiles), 32, 4, 4)
    return tiles.permute(3, 4, 1, 5, 2, 0)
