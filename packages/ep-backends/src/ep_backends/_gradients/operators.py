"""The backward rounds of dispatch and combine, as operators, so that a compiler can call them.

`layout` is empty for plain rounds, and otherwise `alignment`, `rows_per_expert` and `max_rows`,
with 0 for None.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.operators import define, owner_of

from .replay import Replay, backward_name

_LAYOUT_OPTIONS = "alignment", "rows_per_expert", "max_rows"


def _replay(
    what: str, ids: Tensor, rows: int, layout: Sequence[int], cells: Sequence[Tensor]
) -> Replay:
    """`cells` are the handles of the backend and of its owner, and the number of the call."""
    backend, owner = map(owner_of, cells[:2])
    name = f"{backward_name(owner, cells[2])} of instance {owner.label}: {what}"
    options = {name: it or None for name, it in zip(_LAYOUT_OPTIONS, layout, strict=False)}
    return Replay(backend, owner, name, ids, rows, options or None)


@define(
    "ep_backends::dispatch_gradient",
    fake=lambda gradient, _, ids, *__: gradient.new_empty(ids.shape[0], gradient.shape[-1]),
)
def dispatch_gradient(
    gradient: Tensor,
    payload: str,
    ids: Tensor,
    rows: int,
    layout: Sequence[int],
    cells: Sequence[Tensor],
) -> Tensor:
    """Of a `payload` that was dispatched: the sum over its copies."""
    return _replay(payload, ids, rows, layout, cells).gather(gradient)


@define("ep_backends::combine_gradient", fake=lambda gradient, shape, *_: gradient.new_empty(shape))
def combine_gradient(
    gradient: Tensor, shape: Sequence[int], ids: Tensor, rows: int, cells: Sequence[Tensor]
) -> Tensor:
    """Of the `expert_output`, which had `shape`: each row gets that of its token."""
    return _replay("combine", ids, rows, (), cells).spread(gradient).view(*shape)


def _fake_grouped(
    gradient: Tensor, y: Tensor, _: Tensor, ids: Tensor, *__: object
) -> tuple[Tensor, Tensor]:
    return y.new_empty(y.shape), ids.new_empty(ids.shape, dtype=torch.float32)


@define("ep_backends::combine_grouped_gradient", fake=_fake_grouped)
def combine_grouped_gradient(
    gradient: Tensor,
    y: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    rows: int,
    layout: Sequence[int],
    cells: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Of the grouped expert output `y`, and of the router's weights."""
    replay = _replay("combine", ids, rows, layout, cells)
    grouped, row_weights = replay.spread_grouped(gradient, weights)
    with own_arithmetic(y.device):
        spread, factors = grouped.hidden_states.flatten(0, -2), row_weights[:, None]
        of_rows = torch.where(factors != 0, spread * factors, 0).to(y.dtype)
        products = (spread.float() * y.flatten(0, -2)).sum(dim=1)
    return of_rows.view(y.shape), replay.gather_by_pick(products)
