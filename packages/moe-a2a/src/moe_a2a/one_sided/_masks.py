"""FlashInfer's form of a rank mask: CPU uint64 words, rank r at bit r % 64 of word r // 64."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from . import _abi
from ._shapes import ALL_RANKS

_WORDS = _abi.MAX_RANKS // 64


def rank_bits(ranks: Iterable[int], world_size: int) -> int:
    """The mask with a bit for each of `ranks`."""
    chosen = {int(rank) for rank in ranks}
    if strangers := sorted(chosen - set(range(world_size))):
        raise ValueError(f"ranks {strangers} are not in a group of {world_size}")
    return sum(1 << rank for rank in chosen)


def mask_tensor(ranks: Iterable[int], world_size: int) -> torch.Tensor:
    bits = rank_bits(ranks, world_size).to_bytes(8 * _WORDS, "little")
    return torch.frombuffer(bytearray(bits), dtype=torch.uint64)


def mask_bits(mask: torch.Tensor | None, enabled: bool) -> int:
    """A mask argument as an int. None is every rank."""
    if mask is None:
        return ALL_RANKS
    if not enabled:
        raise ValueError("active_rank_mask needs enable_rank_mask=True")
    if mask.dtype != torch.uint64 or not mask.is_cpu or mask.dim() != 1 or len(mask) > _WORDS:
        raise ValueError(f"active_rank_mask must be a CPU uint64 tensor of up to {_WORDS} words")
    # Bits past the largest group keep a full mask apart from no mask, which graphs may capture.
    return sum(word << 64 * index for index, word in enumerate(mask.tolist())) | ALL_RANKS + 1


def check_same_mask(dispatched: int, mask: torch.Tensor | None, enabled: bool) -> None:
    if mask is not None and mask_bits(mask, enabled) != dispatched:
        raise ValueError("combine must get the active_rank_mask of its dispatch, or none")
