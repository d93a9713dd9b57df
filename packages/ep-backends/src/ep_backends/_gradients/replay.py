"""Rounds that take the routes of an earlier one, as a backward pass needs them.

Equal ids give equal rows, so only the ids are kept. Each round here carries something one way, and
next to nothing the other way. Calls that need a gradient are numbered, and these rounds carry the
number, so ranks whose backward passes differ in order get an error.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.operators import TOKEN, define, owner_of

from .._backends.owner import WorkspaceOwner, label_of


def number_call(owner_handle: Tensor) -> Tensor:
    """`WorkspaceOwner.number_call`, as a tensor on the CPU, so that compiled code can draw it."""
    return _number_call(owner_handle, TOKEN)


@define("ep_backends::number_call", fake=lambda handle, token: torch.empty_like(handle))
def _number_call(handle: Tensor, token: Tensor) -> Tensor:
    return torch.full_like(handle, owner_of(handle).number_call())


def backward_name(owner: WorkspaceOwner[Any], number: Tensor) -> str:
    """What the backward rounds of a numbered call are known by. It raises if there can be none."""
    owner.ready()
    if not (int(number) and owner.has_all_ranks):
        raise RuntimeError("there is no gradient while a rank is left out, in either pass")
    return f"the gradient of call {int(number)}"


def holds_token(received_ids: Tensor, invalid_id: int) -> Tensor:
    """`[rows, 1]`: False for the rows of a plain dispatch that have only stale data."""
    return (received_ids != invalid_id).any(dim=1, keepdim=True)


class Replay:
    """Rounds of `backend` for `ids`. Each method is collective.

    `layout` has the options of `dispatch_grouped`, or is None for plain rounds.
    """

    def __init__(
        self,
        backend: Any,
        owner: WorkspaceOwner[Any],
        name: str,
        ids: Tensor,
        most_tokens: int,
        layout: Mapping[str, int | None] | None,
    ) -> None:
        self._backend, self._owner, self._ids = backend, owner, ids
        self._label = label_of(name)
        self._options = {"runtime_max_tokens_per_rank": most_tokens, **(layout or {})}
        self._is_grouped = layout is not None

    def spread(self, rows: Tensor) -> Tensor:
        """A row for each of this rank's tokens, as the experts' ranks received theirs."""
        with self._round():
            received = self._backend.dispatch(rows, self._ids, **self._options)
            is_used = holds_token(received.topk_ids, self._backend.params.invalid_expert_id)
            spread = torch.where(is_used, received.hidden_states, 0)
            self._backend.combine(spread.new_zeros(len(spread), 1))
        return spread

    def spread_grouped(self, rows: Tensor, weights: Tensor | None) -> tuple[Any, Tensor]:
        """The result of `dispatch_grouped`, and each row's FP32 weight: 0 if it is no pick's."""
        with self._round():
            grouped = self._backend.dispatch_grouped(rows, self._ids, weights, **self._options)
            places, pick_weights = self._picks()
            count = grouped.hidden_states.shape[:-1].numel()
            by_row = pick_weights.new_zeros(count + 1)  # Place -1 is the spare element.
            by_row[places] = pick_weights
            self._backend.combine(by_row.new_zeros(len(places), 1))
        return grouped, by_row[:count]

    def gather(self, rows: Tensor) -> Tensor:
        """For each of this rank's tokens, the unweighted sum of its `rows` on all ranks."""
        with self._round():
            self._open()
            close = self._backend.combine_grouped if self._is_grouped else self._backend.combine
            total: Tensor = close(rows)
        return total

    def gather_by_pick(self, values: Tensor) -> Tensor:
        """`[tokens, top_k]`: for each pick, the FP32 value of its grouped row, or 0."""
        with self._round():
            self._open()
            places, _ = self._picks()
            by_pick: Tensor = self._backend.combine(
                torch.cat((values, values.new_zeros(1)))[places]
            )
        return by_pick

    def _open(self) -> None:
        nothing = self._ids.new_zeros(len(self._ids), 1, dtype=torch.uint8)
        send = self._backend.dispatch_grouped if self._is_grouped else self._backend.dispatch
        send(nothing, self._ids, **self._options)

    def _picks(self) -> tuple[Tensor, Tensor]:
        """For each received token's picks, their grouped rows or -1, and their weights."""
        picks = self._owner.workspace.rounds.open.grouped.picks
        return picks[..., 0].long(), picks[..., 1].view(torch.float32)

    @contextmanager
    def _round(self) -> Iterator[None]:
        owner = self._owner
        owner.ready().require_idle("a backward pass")
        own, owner.label = owner.label, self._label
        try:
            with torch.no_grad():
                yield
        except BaseException:
            owner.fail("a backward pass was left unfinished")
            raise
        finally:
            owner.label = own
