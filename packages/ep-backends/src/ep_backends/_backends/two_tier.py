"""The backend for several NVLink domains: the one-sided backend in each, and rails between them.

A dispatch gathers this rank's tokens to its proxy in every domain, which then dispatches them there
as its own. A combine goes back the same way, so one row returns from each domain. The domain's
round thus has a run of tokens for each domain, and the rows of the rank with local index l in
domain d land in block `l * domains + d`.

A recovery may leave ranks without a proxy of their own. Rows then go over the wire alone, as with
the `torch_distributed` backend, until a recovery evens the domains again.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from mnnvl_memory import CommBackend
from mnnvl_memory.domains import Rail, TieredWorkspace
from mnnvl_memory.votes import require_same_layout, vote
from mnnvl_memory.wire import Wire
from moe_a2a import Counters, one_sided
from moe_a2a.experts import Routes
from moe_a2a.grouping import Groups
from moe_a2a.quantization import GlobalScale, Quantization

from .._checks import Request, dispatch_row_capacity, not_offered
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult
from .._registry import register_communication
from .agreement import Agreement, domains_of
from .backend import Backend
from .flat import FlatExchange, is_capturing
from .one_sided.backend import NVLinkOneSidedAlltoAll
from .one_sided.config import NVLinkOneSidedConfig
from .one_sided.rounds import OneSidedRounds, create_workspace, workspace_kind
from .owner import WorkspaceOwner
from .rounds import GroupedPicks, OpenRound, ReturnPlan, RoundPlan

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class TwoTierConfig(NVLinkOneSidedConfig):
    """Settings of `TwoTierAlltoAll`, which are those of the one-sided backend in each domain.

    There a rank sends the tokens of one rank of every domain, and the limits in tokens count all.
    """

    backend_name: str = "two_tier"

    @classmethod
    def like(cls, config: NVLinkOneSidedConfig) -> TwoTierConfig:
        """With the settings of `config`."""
        return cls(**{**vars(config), "backend_name": cls.backend_name})


class _TieredOwner(WorkspaceOwner[OneSidedRounds]):
    def recover(self, active_ranks: Iterable[int], comm: CommBackend) -> None:
        super().recover(active_ranks, comm)
        if comm.Get_rank() == 0 and not cast(TieredWorkspace[Any], self.workspace).rail.is_even:
            logger.warning(
                "the recovery has left the NVLink domains uneven, so all rows cross "
                "torch.distributed, and no CUDA graph can hold a round. To get both tiers back, "
                "recover with the same local indices in every domain"
            )


@register_communication("two_tier")
class TwoTierAlltoAll(NVLinkOneSidedAlltoAll):
    """Our kernels inside each NVLink domain, and NCCL (on the CPU, gloo) between the domains.

    Each domain's sum is rounded before the domains' are added, so the bits are not the other
    backends'. Graphs must be captured again after `recover`.
    """

    _config_type = TwoTierConfig
    _takes_int64_ids = False

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: TwoTierConfig | None = None,
    ) -> None:
        super().__init__(bootstrap, params, config)

    @property
    def supports_cuda_graph(self) -> bool:  # type: ignore[override]
        """False if GPUs' rows cross by gloo, or while a recovery has left the domains uneven."""
        return self._rail.can_be_captured and self._rail.is_even

    def set_active_ranks(self, ranks: Iterable[int]) -> None:
        """Not offered: the network waits for every rank. Use `recover`."""
        raise not_offered(self.backend_name, "set_active_ranks")

    def counters(self) -> Counters:
        """Both tiers together. What this rank passes on for other domains counts as sent by it."""
        inner, network = super().counters(), self._workspace.monitor.tally.read()
        is_even = self._rail.is_even
        if not is_even:  # Since the recovery, which began the counts, the wire has carried it all.
            sent, returned = ({"torch_distributed": it} for it in network.steps.values())
            inner = dataclasses.replace(
                inner, dispatches=inner.dispatches | sent, combines=inner.combines | returned
            )

        def merged(by_local: list[Any], by_rank: Any) -> list[Any]:
            own = dict(zip(self._domains.own, by_local, strict=True)) if is_even else {}
            return [own.get(rank, by_rank[rank]) for rank in range(self.ep_size)]

        return dataclasses.replace(
            inner,
            tokens=network.tokens,
            rows_sent=merged(inner.rows_sent, network.rows),
            bytes_sent=merged(inner.bytes_sent, network.bytes),
            waited_sec=merged(inner.waited_sec, network.waited_sec),
        )

    @property
    def _workspace(self) -> TieredWorkspace[OneSidedRounds]:
        return cast(TieredWorkspace[OneSidedRounds], self._owner.workspace)

    @property
    def _rail(self) -> Rail:
        return self._workspace.rail

    @property
    def _sums_picks(self) -> bool:  # type: ignore[override]
        return self._rail.is_even

    def _join(self, agreement: Agreement) -> WorkspaceOwner[OneSidedRounds]:
        (comm, config, _), device, group = agreement, self.device, self.bootstrap.process_group
        require_same_layout(comm, "moe-a2a", one_sided.LAYOUT_VERSION)
        self._domains = domains = domains_of(comm, self.bootstrap)
        row_bytes = dispatch_row_capacity(self.params, config.extra_payload_bytes_per_token)
        self._room = _, stats_count = row_bytes, config.eplb_stats_num_experts
        tokens = domains.count * self.params.max_tokens_per_rank
        params = dataclasses.replace(self.params, max_tokens_per_rank=tokens)
        config = dataclasses.replace(config, eplb_stats_num_experts=domains.count * stats_count)

        def create() -> TieredWorkspace[OneSidedRounds]:
            return TieredWorkspace(
                comm,
                domains,
                device,
                lambda domain: create_workspace(domain, device, params, config),
                timeout_sec=config.timeout_sec,
                group=group,
            )

        kind = domains.members, workspace_kind(domains.size, params, config)
        return _TieredOwner.join(comm, device, kind, create)

    def _start(self, agreement: Agreement) -> Hashable:
        own, experts = self._domains.own, torch.arange(self.params.num_experts, device="cpu")
        owners = self.placement.owners(experts).tolist()
        local_owners = tuple(own.index(it) if it in own else -1 for it in owners)
        self._flat = FlatExchange(self.params, self.placement, self._owner)
        start_in_domain = super()._start

        def start() -> Hashable:
            self._routes = Routes.fixed(local_owners, self.device)
            for width in (1, 2, 4):  # Loads what puts the statistics in order.
                torch.stack(torch.zeros(2, width, dtype=torch.int32, device=self.device).unbind())
            return start_in_domain(agreement._replace(comm=self._workspace.inner.comm))

        return vote(agreement.comm, "choosing the kernels of each domain", start)

    def _mask_bits(self, mask: Tensor) -> int:
        raise not_offered(self.backend_name, "active_rank_mask")

    def _plan_dispatch(self, request: Request) -> RoundPlan:
        """Rows are quantised before the network. In the domain, each rank is one expert."""
        request, count = request.quantized_by_torch(), self._domains.count
        rows, stats_count = count * request.rows, count * request.stats_count
        inner = request._replace(tokens=rows, rows=rows, stats_count=stats_count)
        return RoundPlan(request, self._plan_exchange(inner, self._domains.size))

    def _send(
        self,
        round: OpenRound,
        rows: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        scale: Tensor | None,
        stats: Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
        routes: Tensor | None = None,
    ) -> MoEEpDispatchResult:
        rail, most_tokens = self._rail, round.plan.request.rows
        if not rail.is_even:
            return self._flat.send(self._flat_wire(), round, rows, ids, weights, scale, stats)
        rail.require_usable()
        given = rows, ids, weights, scale
        with self._all_or_failed():
            parts = [it for it in given if it is not None]
            whole = [] if stats is None else [stats[None]]
            arrived = iter(
                rail.gather(self._owner.label, parts, most_tokens, whole=whole, tokens=len(ids))
            )
            rows, ids = next(arrived), next(arrived)
            weights, scale = (None if it is None else next(arrived) for it in given[2:])
            stats = None if stats is None else next(arrived).flatten()
            received = super()._send(
                round, rows, ids, weights, scale, stats, global_scale, True, self._routes(ids)
            )
            if (stats := received.eplb_gathered_stats) is not None:
                stats = self._by_rank(stats)
        return dataclasses.replace(received, tokens_per_rank=most_tokens, eplb_gathered_stats=stats)

    def _by_rank(self, stats: Tensor) -> Tensor:
        """The domain has gathered, from each of its ranks, the statistics of all its sources."""
        rows = stats.view(len(stats), self._domains.count, -1)
        found = {
            source: rows[local, slot]
            for local, proxy in enumerate(self._domains.own)
            for slot, source in enumerate(self._rail.sources.get(proxy, ()))
        }
        absent = torch.zeros_like(rows[0, 0])
        return torch.stack([found.get(rank, absent) for rank in range(self.ep_size)])

    def _wait(self) -> None:
        """The calls have done it all at once."""

    def _fill_groups(self, groups: Groups) -> None:
        if self._rail.is_even:
            super()._fill_groups(groups)
        else:
            groups.fill()

    def _plan_combine(
        self,
        dispatch: RoundPlan,
        partials: Tensor,
        quantization: Quantization | None,
        picks: GroupedPicks | None = None,
    ) -> ReturnPlan:
        """Torch quantises the sum. The domain's step is planned once the domain has a round."""
        return Backend._plan_combine(self, dispatch, partials, quantization)._replace(step=[])

    def _return(
        self,
        round: OpenRound,
        step: Any,
        partials: Tensor,
        output: Tensor,
        picks: GroupedPicks | None,
        output_scales: Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> None:
        rail, label = self._rail, self._owner.label
        self._exchange.check_apart("output", output)
        if not rail.is_even:
            self._flat.sum(self._flat_wire(), round, partials, output)
            return
        rail.require_usable()
        if not step:
            step.append(super()._plan_combine(round.plan, partials, None, picks))
        inner: ReturnPlan = step[0]
        sums = partials.new_empty(inner.output_shape)
        with self._all_or_failed():
            if picks is not None and picks.weights is not None:
                (weights,) = rail.gather(label, [picks.weights], round.plan.request.rows)
                picks = picks._replace(weights=weights)
            super()._return(round, inner.step, partials, sums, picks, None, 1.0, True)
            rail.sum(label, sums, output)

    def _flat_wire(self) -> Wire:
        if is_capturing(self.device):
            raise not_offered(self.backend_name, "capture in a CUDA graph while domains are uneven")
        return self._rail.wire

    @contextmanager
    def _all_or_failed(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._owner.fail("a call was left unfinished between the tiers")
            raise
