"""The calls of `CompactExchange` across NVLink domains, as `_tiers.py` describes.

Routes fix how many rows cross the network, so later steps need no counts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.domains import Rail
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.settings import whole_number
from moe_a2a import SfLayout
from moe_a2a.one_sided import CompactExchange, CompactRoutes, CompactRows, PickCounts, Room
from moe_a2a.tensors import check_rows

from ._tiers import Tiers

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False, kw_only=True)
class _TieredRoutes(CompactRoutes):
    """Its experts, positions, origins and source ends are those of the whole group."""

    in_domain: CompactRoutes
    #: The rows of each run that crosses the network.
    run: int
    #: For each received token, its row in the domain's exchange; None if that is the same.
    order: Tensor | None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        own = self.positions, self.origins, self.source_ends, self.order
        return *self.in_domain.tensors, *(it for it in own if it is not None)

    @property
    def steps(self) -> tuple[CompactRoutes, Tensor | None]:
        """The routes in the domain and the order, for rows that may be expanded."""
        routes = dataclasses.replace(self.in_domain, expanded_rows=self.expanded_rows)
        return routes, self.order if self.expanded_rows is None else None

    @property
    def label(self) -> Tensor:
        return self.summary[:1]


class TieredCompact:
    """The domain's exchange gives tokens in order of their sources' places, and then of their
    domains. If this `sorts`, it copies them into the order of their sources."""

    def __init__(self, tiers: Tiers, in_domain: CompactExchange, rail: Rail, sorts: bool) -> None:
        self._tiers, self._in_domain, self._rail, self._sorts = tiers, in_domain, rail, sorts
        self.checked = in_domain.checked

    def count(self, ids: Tensor, num_experts: int) -> PickCounts:
        return self._in_domain.count(ids, num_experts, self._tiers.ranks.size)

    def route(
        self,
        counts: PickCounts,
        sms: int,
        *,
        alignment: int = 1,
        room: Room | None = None,
        origin_columns: int = 1,
        origin_stride: int = 0,
        cumulative_counts: Tensor | None = None,
        expands: Tensor | None = None,
    ) -> CompactRoutes:
        """The host waits, unless there is `room` and `origin_stride` is the token maximum."""
        tiers, ranks, goes_to = self._tiers, self._tiers.ranks, counts.goes_to
        _check_sms(sms)
        experts = self._in_domain.check_route(
            counts, ranks.rank, ranks.size, alignment, room, cumulative_counts
        )
        total, domains = len(counts.per_expert), tiers.domains.count
        each = ranks.experts_of_each(total)
        tiers.follow()
        run = origin_stride if room and origin_stride else self._longest_run(len(goes_to))
        most = CompactExchange.MAX_TOKENS
        if run * domains > most:
            raise ValueError(f"{run} tokens exceed the maximum of {most // domains}")
        parts = [goes_to.view(torch.uint8), *([] if expands is None else [expands.long()])]
        marks, *ids, picks = self._rail.gather(total, parts, run, whole=[counts.per_expert[None]])
        goes_here = marks[:, tiers.own] == 1
        picks = picks.view(domains, ranks.size, each)[:, tiers.own].clamp(min=0).flatten(1)
        per_rank, per_expert = (it.sum(0, dtype=torch.int32) for it in (goes_here, picks))
        in_domain = self._in_domain.route(
            PickCounts(per_rank, per_expert, goes_here),
            sms,
            alignment=alignment,
            room=room and Room(min(room.tokens * domains, most), room.rows),
            origin_columns=max(origin_columns, 2),
            cumulative_counts=cumulative_counts,
            expands=tiers.ids_in_domain(ids[0], each) if ids else None,
        )
        origins = self._origins(in_domain, run, origin_stride, sms)
        source_ends, order = in_domain.source_ends, None
        if self._sorts:
            spare_last = origins[:, 1] % (ranks.size + 1)
            sources, order = spare_last.sort(stable=True)
            numbers = torch.arange(ranks.size, dtype=torch.int32, device=ranks.device)
            source_ends = torch.searchsorted(sources, numbers, right=True, out_int32=True)
            origins = origins[order]
        fields: dict[str, Any] = vars(in_domain) | {
            "num_experts": total,
            "local_experts": experts,
            "positions": torch.where(goes_to, goes_to.cumsum(0, dtype=torch.int32) - 1, -1),
            "source_ends": source_ends,
            "origins": origins,
        }
        return _TieredRoutes(**fields, in_domain=in_domain, run=run, order=order)

    def dispatch(
        self,
        routes: CompactRoutes,
        sent: CompactRows,
        sms: int,
        sf_layout: SfLayout = SfLayout.layout_linear,
        cumulative_counts: Tensor | None = None,
    ) -> CompactRows:
        routes = self._own(routes, sms)
        sent = self.checked(sent, len(routes.positions), sf_layout)
        self._in_domain.check_counts(cumulative_counts, routes.local_experts)
        if sent.ids is not None:
            sent = sent._replace(ids=sent.ids.long())
        given = {name: it for name, it in sent._asdict().items() if it is not None}
        self._tiers.follow()
        parts = self._rail.gather(
            0, [*given.values()], routes.run, device_label=routes.label, tokens=len(sent.rows)
        )
        relayed = CompactRows(**dict(zip(given, parts, strict=True)))
        if relayed.ids is not None:
            each = len(routes.local_experts)
            relayed = relayed._replace(ids=self._tiers.ids_in_domain(relayed.ids, each))
        in_domain, order = routes.steps
        rows, scales, ids, weights = got = self._in_domain.dispatch(
            in_domain, relayed, sms, sf_layout, cumulative_counts
        )
        if order is None:
            return got
        for narrow in (scales, ids, weights):  # In place, so that scales keep their layout.
            if narrow is not None:
                narrow.copy_(_in_order(narrow, order))
        return got._replace(rows=_in_order(rows, order))

    def combine(
        self,
        routes: CompactRoutes,
        rows: Tensor,
        sms: int,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
    ) -> tuple[Tensor, Tensor | None]:
        routes, device = self._own(routes, sms), self._tiers.ranks.device
        self._rail.require_usable()
        check_rows("x", rows, routes.rows, device)
        CompactExchange.check_biases(biases, len(routes.positions), rows)
        in_domain, order = routes.steps
        if order is not None:
            back = order.argsort()
            rows = _in_order(rows, back)
            if weights is not None:
                check_rows("topk_weights", weights, routes.rows, device)
                weights = _in_order(weights, back)
        partials, weights = self._in_domain.combine(in_domain, rows, sms, weights)
        self._tiers.follow()
        sums = self._sum(routes, partials.float() if biases else partials)
        with own_arithmetic(device):
            for bias in biases:
                sums += bias.detach()
            sums = sums.to(rows.dtype)
        return sums, None if weights is None else self._sum(routes, weights)

    def _longest_run(self, tokens: int) -> int:
        tiers = self._tiers
        if tiers.ranks.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "across NVLink domains this dispatch waits for its counts, and cannot be captured: "
                "pass a handle, or use ElasticBuffer with do_cpu_sync=False"
            )
        told = self._rail.wire.agree(0, 0, {"the call": "dispatch"}, [tokens] * tiers.domains.count)
        return max(*told, 1)

    def _origins(self, in_domain: CompactRoutes, run: int, stride: int, sms: int) -> Tensor:
        """Only the rank that relays a token knows its source, since runs differ between places."""
        sources = self._tiers.rail.repeat_interleave(run)
        tokens = torch.arange(len(sources), device=sources.device) % run
        words = torch.stack((sources * stride + tokens, sources), dim=1).int()
        told, origins = self._in_domain.dispatch_words(in_domain, words, sms), in_domain.origins
        return torch.cat((told.masked_fill(origins[:, :1] < 0, -1), origins[:, 2:]), dim=1)

    def _sum(self, routes: _TieredRoutes, partials: Tensor) -> Tensor:
        sums = partials.new_empty(len(routes.positions), partials.shape[1])
        self._rail.sum(0, partials, sums, device_label=routes.label)
        return sums

    def _own(self, routes: CompactRoutes, sms: int) -> _TieredRoutes:
        _check_sms(sms)
        ranks = self._tiers.ranks.size
        if not isinstance(routes, _TieredRoutes) or routes.positions.shape[1] != ranks:
            raise ValueError("the handle comes from a buffer of another group")
        return routes


def _check_sms(sms: int) -> None:
    whole_number("num_sms", sms, 1, 1 << 31)


def _in_order(rows: Tensor, order: Tensor) -> Tensor:
    """As integers, since torch indexes not every dtype."""
    return rows.detach().view(_INTEGERS[rows.itemsize]).index_select(0, order).view(rows.dtype)
