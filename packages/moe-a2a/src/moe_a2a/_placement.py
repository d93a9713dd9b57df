"""Which rank holds which expert."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ExpertPlacement:
    """Experts lie on the ranks in order; the first `num_experts % world_size` hold one more."""

    num_experts: int
    world_size: int

    def experts_of(self, rank: int) -> range:
        """The global ids of `rank`'s experts."""
        each, extra = divmod(self.num_experts, self.world_size)
        first = rank * each + min(rank, extra)
        return range(first, first + each + (rank < extra))

    def owners(self, expert_ids: torch.Tensor) -> torch.Tensor:
        """The rank of each id, as int64; -1 for an id that names no expert."""
        each, extra = divmod(self.num_experts, self.world_size)
        ids = expert_ids.long()
        on_larger_rank = ids < extra * (each + 1)
        owners = torch.where(on_larger_rank, ids // (each + 1), (ids - extra) // max(each, 1))
        return torch.where((ids >= 0) & (ids < self.num_experts), owners, -1)

    def destinations(self, topk_ids: torch.Tensor) -> torch.Tensor:
        """For ids `[tokens, top_k]`, a bool `[tokens, world_size]`: whom each token goes to."""
        hits = topk_ids.new_zeros(len(topk_ids), self.world_size + 1, dtype=torch.bool)
        return hits.scatter_(1, self.owners(topk_ids) + 1, True)[:, 1:]
