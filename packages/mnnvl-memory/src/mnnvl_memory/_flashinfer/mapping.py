"""Where a rank stands among the tensor, pipeline, context and expert parallel groups."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any


def _split(total: int, first: int, second: int, names: str) -> tuple[int, int]:
    """Two factors of `total`, of which -1 means "the rest"."""
    if second == -1:
        second = 1 if first == -1 else total // max(first, 1)
    if first == -1:
        first = total // max(second, 1)
    if min(first, second) < 1 or first * second != total:
        raise ValueError(f"{names} must multiply to {total}, but they are {first} and {second}")
    return first, second


@dataclass
class Mapping:
    """Ranks are numbered with tensor parallelism fastest, then context, then pipeline."""

    world_size: int = 1
    rank: int = 0
    gpus_per_node: int = 8
    _: KW_ONLY
    cp_size: int = 1
    cp_config: dict[str, Any] | None = None
    tp_size: int = 1
    pp_size: int = 1
    moe_cluster_size: int = -1
    moe_tp_size: int = -1
    moe_ep_size: int = -1
    attn_tp_size: int = -1
    attn_cp_size: int = -1
    auto_parallel: bool = False
    enable_attention_dp: bool = False

    def __post_init__(self) -> None:
        sizes = (self.tp_size, self.pp_size, self.cp_size)
        if min(sizes) < 1 or self.tp_size * self.pp_size * self.cp_size != self.world_size:
            raise ValueError(
                f"tp_size, pp_size and cp_size {sizes} must multiply to world_size "
                f"{self.world_size}"
            )
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank {self.rank} is outside a world of {self.world_size}")
        if self.moe_cluster_size == -1:
            self.moe_cluster_size = 1
        moe_ranks, _ = _split(self.tp_size, -1, self.moe_cluster_size, "the MoE sizes")
        self.moe_tp_size, self.moe_ep_size = _split(
            moe_ranks, self.moe_tp_size, self.moe_ep_size, "moe_tp_size and moe_ep_size"
        )
        self.attn_tp_size, self.attn_cp_size = _split(
            self.tp_size * self.cp_size,
            self.attn_tp_size,
            self.attn_cp_size,
            "attn_tp_size and attn_cp_size",
        )

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def cp_rank(self) -> int:
        return self.rank // self.tp_size % self.cp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // (self.tp_size * self.cp_size)

    @property
    def moe_ep_rank(self) -> int:
        return self.tp_rank % self.moe_ep_size

    @property
    def local_rank(self) -> int:
        return self.rank % self.gpus_per_node
