"""Ranks in several NVLink domains: rounds of the domain's own channel, and a rail between them.

| Operation      | In the domain    | On the rail | In the domain |
|----------------|------------------|-------------|---------------|
| one-shot       | all-reduce       | all-reduce  |               |
| two-shot       | reduce-scatter   | all-reduce  | all-gather    |
| reduce-scatter | reduce-scatters  | sum         |               |
| all-gather     |                  | gather      | all-gathers   |

Every way adds a domain's ranks in order and rounds that, then adds the domains in order and rounds
again, so all give the same bits. One more launch applies a norm and its quantisation.

Each step carries the round's signature. None needs more of the domain's buffer than the whole round
would need in one domain of all ranks, so the same calls fit.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from mnnvl_memory.domains import Domains, Rail, TieredWorkspace
from mnnvl_memory.formats import ScaleLayout
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.sizes import ceil_div
from mnnvl_memory.streams import StreamOrder

from .._round.abi import DTYPES, VECTOR_BYTES, Plan, Transport
from .._round.epilogues import Epilogue, Gathered, Norm, Store
from .._round.plan import (
    ChannelSpec,
    make_plan,
    plan_all_gather,
    plan_all_reduce,
    plan_reduce_scatter,
    share_of,
    share_size,
)
from .._round.sources import Rows, Source, TokenShare, WeightedExperts
from .alone import KernelEpilogues
from .base import Channel

# Up to here, sending a share to every domain costs less than a second exchange.
_ONE_EXCHANGE_BYTES = 512 << 10


class TwoTierChannel(Channel):
    """The rounds of a domain's workspace. `join` gives it the workspace of all domains."""

    def __init__(
        self, spec: ChannelSpec, domains: Domains, device: torch.device, in_domain: Channel
    ) -> None:
        super().__init__(spec, in_domain.monitor)
        self._domains, self._device, self._in_domain = domains, device, in_domain
        self.multicast_ptr = in_domain.multicast_ptr
        self._epilogues, self._order = None, None
        if device.type == "cuda":
            self._epilogues = KernelEpilogues(device, in_domain.spec.sms, in_domain.monitor)
            self._order = StreamOrder(device)

    @property
    def backend(self) -> str:
        return "two_tier"

    @property
    def in_domain(self) -> Channel:
        return self._in_domain

    @property
    def can_be_captured(self) -> bool:
        return self._workspace.rail.can_be_captured

    def join(self, workspace: TieredWorkspace[Channel]) -> None:
        self._workspace: TieredWorkspace[Channel] = weakref.proxy(workspace)

    @torch.inference_mode()  # As a kernel does, it writes to any tensor.
    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        rail = self._workspace.rail
        rail.require_usable()
        if self._order is not None:  # The domain's channel would be too late for an all-gather.
            self._order.follow()
        steps = _Steps(self._in_domain, rail, self._domains, self._device, plan)
        try:
            with own_arithmetic(self._device):
                if isinstance(source, TokenShare):
                    steps.gather_rows(source, cast(Gathered, epilogue))
                elif plan.transport == Transport.ALL_GATHER:
                    steps.gather_columns(source.compute(), epilogue)
                else:
                    self._reduce(steps, plan, source, epilogue)
        except BaseException:
            self._workspace.fail("a call was left unfinished between the tiers")
            raise

    def reset(self, active_ranks: Sequence[int]) -> None:
        self._in_domain.reset(active_ranks)
        if self._epilogues is not None:
            self._epilogues.reset()

    def _reduce(self, steps: _Steps, plan: Plan, source: Source, epilogue: Epilogue) -> None:
        is_scatter = plan.transport == Transport.SCATTER_ROWS
        tokens = plan.rows
        if is_scatter:
            tokens = share_size(plan.tokens, self.spec.ranks, self._domains.rank)
        if isinstance(epilogue, Store):
            total = epilogue.output.view(tokens, steps.hidden)
        else:
            total = steps.new_rows(tokens)
        if is_scatter:
            steps.reduce_scatter(source.compute(), total)
        else:
            steps.all_reduce(source, total)
        if isinstance(epilogue, Store):
            return
        if self._epilogues is None:
            epilogue.apply(total)
        else:
            self._epilogues.apply(total, epilogue)


def _as_bytes(rows: Tensor) -> Tensor:
    """An empty matrix counts as contiguous with any strides, most of which `view` refuses."""
    return (rows if len(rows) else rows.new_empty(rows.shape)).view(torch.uint8)


class _Steps:
    """The steps of the round that `plan` describes for all ranks."""

    def __init__(
        self, channel: Channel, rail: Rail, domains: Domains, device: torch.device, plan: Plan
    ) -> None:
        self._channel, self._spec, self._rail, self._domains = channel, channel.spec, rail, domains
        self._plan, self._label, self._ranks = plan, plan.signature, domains.count * domains.size
        self._device, self._dtype = device, DTYPES[plan.dtype]
        self.hidden = plan.vectors * VECTOR_BYTES // self._dtype.itemsize

    def new_rows(self, *batch: int) -> Tensor:
        return torch.empty(*batch, self.hidden, dtype=self._dtype, device=self._device)

    def all_reduce(self, source: Source, total: Tensor) -> None:
        tokens, size, local = len(total), self._domains.size, self._domains.local
        if self._plan.transport == Transport.ONE_SHOT or tokens < size:
            self._rail.all_reduce(self._label, self._sum_in_domain(source, tokens), total)
            return
        if isinstance(source, Rows):
            share = self.new_rows(share_size(tokens, size, local))
            self._scatter_in_domain(source.compute(), share)
        else:  # No kernel scatters the rows of experts.
            share = self._sum_in_domain(source, tokens)[share_of(tokens, size, local)]
        self._gather_in_domain(self._sum_on_rail(share), total)

    def reduce_scatter(self, rows: Tensor, total: Tensor) -> None:
        """A round for each domain leaves the share of each of its ranks with that rank's proxy."""
        domains, longest = self._domains, self._plan.rows
        partials = self.new_rows(domains.count, longest)
        for members, partial in zip(domains.members, partials, strict=True):
            if (span := self._span_of(members)) is not None:
                theirs = rows[span]
            else:
                theirs = torch.cat([rows[self._share(rank)] for rank in members])
            self._scatter_in_domain(theirs, partial)
        self._rail.sum(self._label, partials.flatten(0, 1), total, whole=True)

    def gather_rows(self, share: TokenShare, epilogue: Gathered) -> None:
        """Scales travel as the end of their rows."""
        domains, plan = self._domains, self._plan
        is_bare = share.scales is None and len(share.values) == share.longest
        own = _as_bytes(share.values) if is_bare else share.compute()
        width, padded = own.shape[1], plan.vectors * VECTOR_BYTES
        own = own if width == padded else pad(own, (0, padded - width))
        arrived = self._gather_on_rail(own).view(domains.count, *own.shape)
        if epilogue.scales is None:
            rows = _as_bytes(epilogue.values)
        else:
            rows = own.new_empty(plan.tokens, padded)
        for members, part in zip(domains.members, arrived, strict=True):
            if (span := self._span_of(members)) is not None:
                self._gather_in_domain(part, rows[span])
                continue
            shares = [rows[self._share(rank)] for rank in members]
            theirs = rows.new_empty(sum(map(len, shares)), padded)
            self._gather_in_domain(part, theirs)
            for place, piece in zip(shares, theirs.tensor_split(len(shares)), strict=True):
                place.copy_(piece)
        if epilogue.scales is not None:
            epilogue.apply(rows[:, :width])

    def gather_columns(self, shard: Tensor, epilogue: Epilogue) -> None:
        """The last round applies the epilogue. It needs consecutive columns from each rank."""
        domains, (tokens, width) = self._domains, shard.shape
        arrived = self._gather_on_rail(shard).view(domains.count, tokens, width)
        blocks = shard.new_empty(domains.count, tokens, domains.size, width)
        for part, block in zip(arrived, blocks, strict=True):
            self._gather_columns_in_domain(part, Store(block))
        shards = {
            rank: blocks[index, :, local]
            for index, members in enumerate(domains.members)
            for local, rank in enumerate(members)
        }
        first = domains.local * domains.count
        own = torch.cat([shards[first + it] for it in range(domains.count)], dim=1)
        self._gather_columns_in_domain(own, epilogue)

    def _share(self, rank: int) -> slice:
        return share_of(self._plan.tokens, self._ranks, rank)

    def _span_of(self, members: Sequence[int]) -> slice | None:
        """The shares of `members` together, if no other lies between them."""
        if members[-1] - members[0] >= len(members):
            return None
        return slice(self._share(members[0]).start, self._share(members[-1]).stop)

    def _sum_on_rail(self, share: Tensor) -> Tensor:
        count, rail = self._domains.count, self._rail
        if count == 2 or (count - 1) * share.nbytes <= _ONE_EXCHANGE_BYTES:
            total = torch.empty_like(share)
            rail.all_reduce(self._label, share, total)
            return total
        part = self.new_rows(ceil_div(len(share), count))
        if lacking := count * len(part) - len(share):
            share = pad(share, (0, 0, 0, lacking))
        rail.sum(self._label, share, part, whole=True)
        return self._gather_on_rail(part)

    def _gather_on_rail(self, rows: Tensor) -> Tensor:
        return self._rail.gather(self._label, [], 0, whole=[rows])[0]

    def _sum_in_domain(self, source: Source, tokens: int) -> Tensor:
        total = self.new_rows(tokens)
        epilogue: Epilogue = Store(total)
        if isinstance(source, WeightedExperts):  # Its only kernels end in a norm.
            gamma, unused = total.new_zeros(self.hidden), torch.empty_like(total)
            epilogue = Norm(gamma, 1.0, 0.0, sum_out=total, norm_out=unused)
        plan = plan_all_reduce(self._spec, tokens, self.hidden, self._dtype, None)
        self._run(plan, source, epilogue)
        return total

    def _scatter_in_domain(self, rows: Tensor, share: Tensor) -> None:
        """`share` may be longer than needed."""
        plan = plan_reduce_scatter(self._spec, len(rows), self.hidden, self._dtype)
        self._run(plan, Rows(rows), Store(share))

    def _gather_in_domain(self, share: Tensor, rows: Tensor) -> None:
        """`share` may be longer than needed."""
        tokens, size, local = len(rows), self._domains.size, self._domains.local
        plan = plan_all_gather(self._spec, tokens, rows.shape[1] * rows.itemsize, 0, None)
        own = share[: share_size(tokens, size, local)]
        source = TokenShare(own, None, share_size(tokens, size, 0))
        self._run(plan, source, Gathered(rows, None, ScaleLayout.LINEAR, 0))

    def _gather_columns_in_domain(self, shard: Tensor, epilogue: Epilogue) -> None:
        hidden = shard.shape[1] * self._domains.size
        plan = make_plan(self._spec, Transport.ALL_GATHER, len(shard), hidden, self._dtype)
        self._run(plan, Rows(shard), epilogue)

    def _run(self, plan: Plan, source: Source, epilogue: Epilogue) -> None:
        plan = Plan.from_buffer_copy(plan)
        plan.signature = self._plan.signature
        self._channel.run(plan, source, epilogue, False, True)
