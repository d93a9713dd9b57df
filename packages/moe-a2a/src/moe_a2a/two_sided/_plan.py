"""What a transport is asked to do, in terms that the CUDA and the host transport share."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

MAX_FIELDS = 4
ALL_ONES = -1  # NaN in BF16, FP16, FP32 and FP8.


class Phase(enum.IntEnum):
    """Mirrors `two_sided::Phase`."""

    DISPATCH = 0
    COMBINE = 1
    TRANSFER = 2


class Field(NamedTuple):
    """A 2-D tensor whose rows travel, and the tensor they land in. Rows are dense.

    `fill` is the int32 that stands in for data that does not arrive. In a `padded` field it also
    goes into the rows after the last one received.
    """

    input: torch.Tensor
    output: torch.Tensor
    fill: int = ALL_ONES
    padded: bool = False

    @property
    def row_bytes(self) -> int:
        return self.input.shape[1] * self.input.itemsize


class RowList(NamedTuple):
    """Peer p has `indices[cumsum[p - 1] : cumsum[p]]`. No indices means 0, 1, 2..."""

    cumsum: torch.Tensor
    indices: torch.Tensor | None = None


@dataclass(frozen=True)
class Routing:
    """The int32 index lists of one dispatch. Entries past a list's total are uninitialised.

    `backward_indices` gives each row sent a place in `[tokens, returns_per_token]`, where a
    token's `fan_out` rows come first and in rank order. With `by_pick`, the place is that of the
    token's first pick of that rank instead.
    """

    send_cumsum: torch.Tensor
    send_indices: torch.Tensor
    recv_cumsum: torch.Tensor
    recv_indices: torch.Tensor
    backward_indices: torch.Tensor
    fan_out: torch.Tensor
    returns_per_token: int
    by_pick: bool = False


class Transport(Protocol):
    """The steps of a round on one kind of device. Arguments are already checked."""

    def reset(self, active_ranks: Collection[int]) -> None:
        """Empty the FIFOs, forget any fault and exchange with `active_ranks` only. Blocks."""

    def route(self, expert_ids: torch.Tensor, num_experts: int, routing: Routing) -> None:
        """Fill in `routing`. An `exchange` must follow before the next call."""

    def exchange(
        self, fields: Sequence[Field], send: RowList, receive: RowList, phase: Phase, signature: int
    ) -> None:
        """Move rows. Ranks whose `signature` or row counts differ fail with a mismatch."""

    def sum_returns(self, returned: torch.Tensor, routing: Routing, output: torch.Tensor) -> None:
        """Add up each token's rows of `returned`, `[tokens * returns_per_token, hidden]`."""
