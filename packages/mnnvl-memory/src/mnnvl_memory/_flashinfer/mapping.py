"""Where a rank stands among the tensor, pipeline, context and expert parallel groups."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

_NOT_IN_A_DICT = ("cp_config", "enable_attention_dp")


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
    """Ranks are numbered with tensor parallelism fastest, then context, then pipeline.

    A tensor-parallel group is divided again for MoE layers, with expert parallelism fastest, then
    clusters. A `*_group` lists this rank's group, and `*_groups` all of that kind. With
    `auto_parallel` the sizes may all be 1 in a world of any size.
    """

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
        is_open = self.auto_parallel and sizes == (1, 1, 1)
        if not is_open and (min(sizes) < 1 or math.prod(sizes) != self.world_size):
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

    def __hash__(self) -> int:
        return hash(tuple(self.to_dict().values()))

    def to_dict(self) -> dict[str, Any]:
        """The rank and the sizes, for `from_dict`."""
        names = (it.name for it in fields(self))
        return {it: getattr(self, it) for it in names if it not in _NOT_IN_A_DICT}

    @classmethod
    def from_dict(cls, mapping: dict[str, Any]) -> Self:
        return cls(**mapping)

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def cp_rank(self) -> int:
        return self.rank // self.tp_size % self.cp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self._stage_size % self.pp_size

    @property
    def moe_ep_rank(self) -> int:
        return self.tp_rank % self.moe_ep_size

    @property
    def local_rank(self) -> int:
        return self.get_local_rank(self.rank)

    @property
    def node_rank(self) -> int:
        return self.get_node_rank(self.rank)

    @property
    def moe_tp_rank(self) -> int:
        return self.tp_rank // self._moe_block

    @property
    def moe_cluster_rank(self) -> int:
        return self.tp_rank % self.moe_cluster_size

    @property
    def tp_groups(self) -> list[list[int]]:
        return self._groups(self.tp_size, 1)

    @property
    def tp_group(self) -> list[int]:
        return self._own(self.tp_groups)

    @property
    def cp_groups(self) -> list[list[int]]:
        return self._groups(self.cp_size, self.tp_size)

    @property
    def cp_group(self) -> list[int]:
        return self._own(self.cp_groups)

    @property
    def pp_groups(self) -> list[list[int]]:
        return self._groups(self.pp_size, self._stage_size)

    @property
    def pp_group(self) -> list[int]:
        return self._own(self.pp_groups)

    @property
    def moe_tp_groups(self) -> list[list[int]]:
        return self._groups(self.moe_tp_size, self._moe_block)

    @property
    def moe_tp_group(self) -> list[int]:
        return self._own(self.moe_tp_groups)

    @property
    def moe_cluster_groups(self) -> list[list[int]]:
        return self._groups(self._moe_block, 1)

    @property
    def moe_cluster_group(self) -> list[int]:
        return self._own(self.moe_cluster_groups)

    @property
    def moe_ep_groups(self) -> list[list[int]]:
        return self._groups(self.moe_ep_size, 1)

    @property
    def moe_ep_group(self) -> list[int]:
        return self._own(self.moe_ep_groups)

    def has_tp(self) -> bool:
        return self.tp_size > 1

    def has_cp(self) -> bool:
        return self.cp_size > 1

    def has_pp(self) -> bool:
        return self.pp_size > 1

    def has_moe_tp(self) -> bool:
        return self.moe_tp_size > 1

    def has_moe_cluster(self) -> bool:
        return self.moe_cluster_size > 1

    def has_moe_ep(self) -> bool:
        return self.moe_ep_size > 1

    def get_node_rank(self, rank: int) -> int:
        return rank // self.gpus_per_node

    def get_local_rank(self, rank: int) -> int:
        return rank % self.gpus_per_node

    def is_multi_node(self) -> bool:
        return self.world_size > self.gpus_per_node

    def is_first_pp_rank(self) -> bool:
        return self.pp_rank == 0

    def is_second_last_pp_rank(self) -> bool:
        return self.pp_rank == self.pp_size - 2

    def is_last_pp_rank(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def prev_pp_rank(self) -> int:
        return (self.rank - self._stage_size) % self.world_size

    def next_pp_rank(self) -> int:
        return (self.rank + self._stage_size) % self.world_size

    def pp_layers(self, num_layers: int) -> list[int]:
        """This stage's layers. The first `num_layers % pp_size` stages have one more."""
        each, extra = divmod(num_layers, self.pp_size)
        first = self.pp_rank * each + min(self.pp_rank, extra)
        return list(range(first, first + each + (self.pp_rank < extra)))

    def ep_experts(self, num_experts: int) -> list[int]:
        """This rank's experts."""
        each, extra = divmod(num_experts, self.moe_ep_size)
        if extra:
            raise ValueError(f"{num_experts} experts do not divide among {self.moe_ep_size} ranks")
        return list(range(self.moe_ep_rank * each, (self.moe_ep_rank + 1) * each))

    @property
    def _stage_size(self) -> int:
        return self.tp_size * self.cp_size

    @property
    def _moe_block(self) -> int:
        return self.moe_cluster_size * self.moe_ep_size

    def _groups(self, size: int, stride: int) -> list[list[int]]:
        firsts = (rank for rank in range(self.world_size) if rank // stride % size == 0)
        return [list(range(first, first + size * stride, stride)) for first in firsts]

    def _own(self, groups: list[list[int]]) -> list[int]:
        return next(group for group in groups if self.rank in group)
