"""Puts dispatch and combine into autograd's graph. Each is the other's gradient.

A call runs as it does for inference, and its results are then tied to its inputs. The loss is the
sum of all ranks' losses. Every tie of a dispatch has a link to the round's combine, so a rank whose
experts got no rows still takes part in each backward round, and in the same order.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory.operators import inference_only
from moe_a2a.grouping import GroupLayout

from .._params import MoEEpDispatchResult, MoEEpGroupedResult
from . import operators
from .replay import holds_token, number_call

SECOND_DERIVATIVE = "there is no second derivative"
_UNTRACKED_DISPATCH = (
    "neither the rows nor the weights of its dispatch required a gradient, so its routes were not "
    "kept: call requires_grad_() on the rows"
)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return any(it is not None and it.requires_grad for it in tensors)


def refusal_of(options: Mapping[str, bool]) -> str:
    """Why a call has no gradient, if it has used one of `options`."""
    used = [name for name, is_used in options.items() if is_used]
    return f"a call with {used[0]} has no gradient" if used else ""


def as_output(ctx: Any, result: Tensor) -> Tensor:
    """For the `forward` of an autograd function that is given its finished `result`."""
    if is_dynamo_compiling():  # There it is a temporary, and the compiler drops the copy.
        return result.clone()
    ctx.mark_dirty(result)
    return result


class _Routes(NamedTuple):
    """How the backward rounds of a call go: see `operators`."""

    rows: int
    layout: tuple[int, ...]
    cells: tuple[Tensor, ...]


class _Tape(NamedTuple):
    """What a round's combine must be tied to."""

    links: tuple[Tensor, ...]
    #: Why the round has no gradient. If it has one, this is empty and the rest is given.
    refusal: str
    ids: Tensor | None = None
    routes: _Routes | None = None
    weights: Tensor | None = None


class Recorder:
    """One backend's ties. `handles` stand for it and for its owner; `refusal` is for all."""

    def __init__(self, handles: tuple[Tensor, ...], invalid_id: int, refusal: str) -> None:
        self._handles, self._invalid_id, self._refusal = handles, invalid_id, refusal
        #: Of the latest dispatch, if it needed a gradient. Compiled code can follow an attribute
        #: here, but not one of the workspace's open round.
        self.tape: _Tape | None = None

    def tie_dispatch(
        self,
        received: MoEEpDispatchResult,
        sent: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
        refusal: str,
    ) -> MoEEpDispatchResult:
        """`sent` are the rows, ids, weights and scales."""
        x, ids, weights, scale = sent
        names = "hidden_states", "topk_weights", "hidden_states_scale"
        if refusal := self._refuse_dispatch(x, weights, scale, refusal):
            refused = {name: _refused(getattr(received, name), self.tape) for name in names}
            return dataclasses.replace(received, **refused)
        # Autograd may save any of these, and peers overwrite the workspace in the next round.
        is_used = holds_token(received.topk_ids, self._invalid_id)
        ids, routes = ids.clone(), self._routes(received.tokens_per_rank, ())
        own, links = {"topk_ids": received.topk_ids.clone()}, []
        for name, source in zip(names, (x, weights), strict=False):
            if source is not None:
                rows = getattr(received, name)
                own[name], link = _Dispatched.apply(source, rows, is_used, name, ids, routes)  # type: ignore[no-untyped-call]
                links.append(link)
        self.tape = _Tape(tuple(links), "", ids, routes)
        return dataclasses.replace(received, **own)  # type: ignore[arg-type]

    def tie_grouped_dispatch(
        self,
        grouped: MoEEpGroupedResult,
        sent: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
        most_tokens: int,
        layout: GroupLayout,
        refusal: str,
    ) -> MoEEpGroupedResult:
        x, ids, weights, scale = sent
        if refusal := self._refuse_dispatch(x, weights, scale, refusal):
            names = "hidden_states", "hidden_states_scale"
            refused = {name: _refused(getattr(grouped, name), self.tape) for name in names}
            return dataclasses.replace(grouped, **refused)
        rows = grouped.hidden_states
        ends = grouped.expert_offsets[-1:] if rows.dim() == 2 else grouped.expert_counts[:, None]
        places = torch.arange(rows.shape[-2], device=rows.device)
        is_used = places < (ends if len(grouped.expert_counts) else 0)
        counts = layout.alignment, layout.rows_per_expert or 0, layout.max_rows or 0
        ids, routes = ids.clone(), self._routes(most_tokens, counts)
        rows, link = _Dispatched.apply(x, rows, is_used[..., None], "hidden_states", ids, routes)  # type: ignore[no-untyped-call]
        self.tape = _Tape((link,), "", ids, routes, None if weights is None else weights.clone())
        return dataclasses.replace(grouped, hidden_states=rows)

    def tie_combine(
        self,
        tape: _Tape | None,
        total: Tensor,
        y: Tensor,
        late_weights: Tensor | None,
        refusal: str,
        *,
        is_grouped: bool,
    ) -> Tensor:
        """`tape` is the one from before the call that gave `total`."""
        self.tape, tape = None, tape or _Tape((), self._refusal or _UNTRACKED_DISPATCH)
        weights = tape.weights if late_weights is None else late_weights
        if tape.routes is not None and bool(tape.routes.layout) != is_grouped:
            refusal = "a grouped dispatch has a gradient only with combine_grouped"
        if refusal := tape.refusal or refusal:
            return inference_only(total, y, weights, *tape.links, reason=refusal)
        return _Combined.apply(total, y, weights, tape.ids, tape.routes, *tape.links)  # type: ignore[no-any-return, no-untyped-call]

    def _refuse_dispatch(
        self, x: Tensor, weights: Tensor | None, scale: Tensor | None, refusal: str
    ) -> str:
        is_quantized = scale is not None or not x.is_floating_point() or x.itemsize not in (2, 4)
        refusal = self._refusal or refusal or refusal_of({"quantised rows": is_quantized})
        if refusal:
            self.tape = _Tape(tuple(it for it in (x, weights, scale) if it is not None), refusal)
        return refusal

    def _routes(self, most_tokens: int, layout: tuple[int, ...]) -> _Routes:
        return _Routes(most_tokens, layout, (*self._handles, number_call(self._handles[1])))


def _refused(result: Tensor | None, tape: _Tape | None) -> Any:
    assert tape is not None
    return None if result is None else inference_only(result, *tape.links, reason=tape.refusal)


class _Dispatched(torch.autograd.Function):
    """A copy of the `received` rows of `source`, with zeros in those not in use, and a link."""

    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        received: Tensor,
        is_used: Tensor,
        payload: str,
        ids: Tensor,
        routes: _Routes,
    ) -> tuple[Tensor, Tensor]:
        # The routes are not saved: activation checkpointing would draw their number again.
        ctx.save_for_backward(ids)
        ctx.payload, ctx.routes, ctx.dtype = payload, routes, source.dtype
        return torch.where(is_used, received, 0), source.new_zeros(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (ids,), (rows, layout, cells) = ctx.saved_tensors, ctx.routes
        total = operators.dispatch_gradient(
            gradient.detach(), ctx.payload, ids, rows, layout, cells
        )
        total = inference_only(total.to(ctx.dtype), gradient, reason=SECOND_DERIVATIVE)
        return total, None, None, None, None, None


class _Combined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        total: Tensor,
        y: Tensor,
        weights: Tensor | None,
        ids: Tensor,
        routes: _Routes,
        *links: Tensor,
    ) -> Tensor:
        # Saving anything makes activation checkpointing recompute the round up to its end.
        ctx.save_for_backward(ids, *((y, weights) if routes.layout else ()))
        ctx.routes, ctx.shape, ctx.link_dtypes = routes, y.shape, [it.dtype for it in links]
        return as_output(ctx, total)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (ids, *saved), (rows, layout, cells) = ctx.saved_tensors, ctx.routes
        given, of_weights = gradient.detach(), None
        if layout:
            y, weights = saved[0].detach(), None if saved[1] is None else saved[1].detach()
            of_y, by_pick = operators.combine_grouped_gradient(
                given, y, weights, ids, rows, layout, cells
            )
            if weights is not None:
                of_weights = by_pick.to(weights.dtype)
                of_weights = inference_only(of_weights, gradient, *saved, reason=SECOND_DERIVATIVE)
        else:
            of_y = operators.combine_gradient(given, ctx.shape, ids, rows, cells)
        of_y = inference_only(of_y, gradient, *saved, reason=SECOND_DERIVATIVE)
        of_links = (gradient.new_zeros(0, dtype=it) for it in ctx.link_dtypes)
        return None, of_y, of_weights, None, None, *of_links
