"""The low-latency mode's handle and formats."""

from __future__ import annotations

from typing import Any, Self

import torch

from mnnvl_memory.sizes import ceil_div
from moe_a2a import SfLayout
from moe_a2a.one_sided import ExpertRoutes


class Handle(tuple[Any, ...]):
    """DeepEP's `(src_info, layout_range, max tokens, hidden, num_experts)`, and the routes."""

    routes: ExpertRoutes
    combine_buffer: torch.Tensor | None = None

    @classmethod
    def of(cls, routes: ExpertRoutes, hidden: int) -> Self:
        capacity = routes.capacity
        handle = cls((routes.origins, routes.ranges, capacity.max_tokens, hidden, capacity.experts))
        handle.routes = routes
        return handle


def checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise TypeError("handle must come from low_latency_dispatch")
    return handle


def format_options(
    use_fp8: bool, round_scale: bool, use_ue8m0: bool, use_nvfp4: bool, global_scale: Any
) -> dict[str, Any]:
    """What DeepEP's flags mean to the exchange."""
    if use_nvfp4:
        if not isinstance(global_scale, torch.Tensor):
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


def as_tiles(scales: torch.Tensor, rows: int) -> torch.Tensor:
    """Swizzled scales `[experts, bytes]` as `[32, 4, row tiles, 4, column tiles, experts]`."""
    row_tiles = ceil_div(rows, 128)
    tiles = scales.view(len(scales), row_tiles, scales.shape[1] // (512 * row_tiles), 32, 4, 4)
    return tiles.permute(3, 4, 1, 5, 2, 0)
