"""What the steps of the compact exchange are given, and what a handle keeps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from mnnvl_memory.sizes import round_up

from .. import _abi
from .._layout import ALIGNMENT
from .._shapes import signature
from .memory import FLAGS_OFFSET

#: Every step is a round of the handshake's second phase.
PHASES = ("dispatch or combine",) * 2
PHASE = 1


def inbox_offset(ranks: int) -> int:
    return FLAGS_OFFSET + round_up(len(PHASES) * _abi.FLAG_SLOTS * ranks * 8, ALIGNMENT)


class PickCounts(NamedTuple):
    """Of this rank's tokens."""

    #: int32 `[ranks]`: the tokens that go to each.
    per_rank: torch.Tensor
    #: int32 `[experts]`: the picks of each.
    per_expert: torch.Tensor
    #: bool `[tokens, ranks]`
    goes_to: torch.Tensor


class Room(NamedTuple):
    """The most tokens that any rank sends, and the most that this one receives."""

    tokens: int
    rows: int


@dataclass(eq=False)
class CompactRoutes:
    """Where each token goes, and where each received one lies. Tensors are int32 on the device."""

    num_experts: int
    local_experts: range
    alignment: int
    #: `[tokens, ranks]`: a token's place among this rank's for that rank, or -1.
    positions: torch.Tensor
    #: `[ranks]`: where each source's rows end.
    source_ends: torch.Tensor
    #: `[ranks, ranks]`: the `source_ends` of each rank, as a column.
    prefix_matrix: torch.Tensor
    #: The picks of each local expert.
    expert_counts: torch.Tensor
    #: Their running sum, each rounded up to the alignment. Expanded rows end before the padding.
    expert_ends: torch.Tensor
    #: A label of these routes, the most tokens on any rank, and the received rows.
    summary: torch.Tensor
    #: `[rows, columns]`: a row's token, its source, and the expanded row of each pick or -1.
    origins: torch.Tensor
    #: What the kernels look rows up in.
    arrivals: torch.Tensor
    room: Room
    #: `expert_counts`, if the host has waited for them.
    counts: list[int] | None = None
    #: How many rows the experts get, if there is one for each pick.
    expanded_rows: int | None = None

    @property
    def rows(self) -> int:
        """How many rows a dispatch returns, and a combine takes."""
        return self.room.rows if self.expanded_rows is None else self.expanded_rows

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """One of each allocation."""
        return self.positions, self.summary, self.origins, self.arrivals

    @property
    def slots(self) -> torch.Tensor | None:
        return None if self.expanded_rows is None else self.origins[:, 2:]


class CompactRows(NamedTuple):
    """The tensors of a dispatch, as sent or as received."""

    rows: torch.Tensor
    scales: torch.Tensor | None = None
    ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None

    @property
    def token_bytes(self) -> int:
        """Of a token's values and scales."""
        return sum(it.shape[1] * it.itemsize for it in self[:2] if it is not None)


def signature_of(step: str, sms: int, *tensors: torch.Tensor | None) -> int:
    """Of what must be equal on all ranks."""
    return signature(sms, step, [it if it is None else (it.shape[1:], it.dtype) for it in tensors])
