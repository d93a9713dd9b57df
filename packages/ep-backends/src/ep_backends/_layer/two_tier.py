"""The one-launch kernel over several NVLink domains.

Each rank gathers a run of tokens from every domain, takes them through its own domain's experts in
one launch, and returns the sums. The shared expert runs afterwards, on its own tokens only.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from mnnvl_memory import CommBackend
from mnnvl_memory.domains import Domains, Rail, TieredWorkspace
from mnnvl_memory.votes import gather, vote
from mnnvl_memory.workspace import Workspace
from moe_a2a import one_launch
from moe_a2a.experts import Routes
from moe_a2a.one_launch import LayerKernel, LayerLayout, LayerRounds
from moe_a2a.tensors import int32_ids

from .._backends.owner import WorkspaceOwner
from .local import LocalExperts
from .one_launch import OneLaunchPath, unbuilt


def _own_slots(local: LocalExperts, domains: Domains) -> list[int]:
    return [slot for rank in domains.own for slot in local.slot_ids.experts_of(rank)]


def _layout_for(local: LocalExperts, domains: Domains) -> LayerLayout:
    """As in the whole group, the first ranks of a domain are those that hold one more slot."""
    slots, tokens = len(_own_slots(local, domains)), domains.count * local.round.max_tokens_per_rank
    return LayerLayout.of(domains.size, slots, local.round.top_k, tokens, local.spec)


def obstacle(comm: CommBackend, local: LocalExperts, domains: Domains) -> str:
    """Why some domain cannot run a kernel that one large domain could; else empty. Collective."""

    def own() -> str:
        if not _own_slots(local, domains):
            return "an NVLink domain holds no expert"
        reason = one_launch.obstacle(_layout_for(local, domains), local.experts)
        return reason or unbuilt(local, None)

    return next(filter(None, gather(comm, "fitting the kernel to each domain", own)), "")


class TwoTierPath(OneLaunchPath):
    """Collective. `group` is as for `find_domains`."""

    def __init__(
        self,
        comm: CommBackend,
        local: LocalExperts,
        options: Mapping[str, Any],
        domains: Domains,
        group: dist.ProcessGroup | None,
    ) -> None:
        self._domains, self._group = domains, group
        self._routes, self._shared = local.routes, local.shared
        if self._shared is not None:
            vote(comm, "loading the shared expert's kernels", self._shared.load_kernels)
        super().__init__(comm, local, options)

    @property
    def supports_cuda_graph(self) -> bool:  # type: ignore[override]
        return self._rail.can_be_captured

    def destroy(self) -> None:
        self._shared = None
        super().destroy()

    @property
    def _rail(self) -> Rail:
        return cast(TieredWorkspace[LayerRounds], self.owner.workspace).rail

    def _sizes(self, local: LocalExperts) -> tuple[LayerLayout, int]:
        return _layout_for(local, self._domains), local.round.max_tokens_per_rank

    def _join(
        self,
        comm: CommBackend,
        device: torch.device,
        kind: Hashable,
        create: Callable[[CommBackend], Workspace[LayerRounds]],
        timeout_sec: float,
    ) -> WorkspaceOwner[LayerRounds]:
        def create_tiers() -> Workspace[LayerRounds]:
            options: dict[str, Any] = {"timeout_sec": timeout_sec, "group": self._group}
            return TieredWorkspace(comm, self._domains, device, create, **options)

        return WorkspaceOwner.join(comm, device, (kind, self._domains.members), create_tiers)

    def _bind(self, local: LocalExperts, blocks: int, pdl: bool) -> LayerKernel:
        places = {slot: at for at, slot in enumerate(_own_slots(local, self._domains))}
        table = tuple(places.get(slot, -1) for slot in range(local.round.num_experts))
        routes = Routes.fixed(table, local.device)
        return LayerKernel(self.owner.workspace.rounds, local.experts, routes, blocks, pdl)

    def _run_round(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        shared_weights: Tensor | None,
        output: Tensor,
        most_tokens: int,
        label: int,
    ) -> None:
        rail, room = self._rail, self._domains.count * self._capacity
        slots = int32_ids(ids, -1) if self._routes is None else self._routes(ids)
        rows, slots, weights = rail.gather(label, (x, slots, weights), most_tokens, tokens=len(x))
        sums = torch.empty_like(rows)
        for start in range(0, len(rows), room):  # Once, unless this rank stands in for a lost one.
            part = slice(start, start + room)
            self._kernel(rows[part], slots[part], weights[part], sums[part], label)
        rail.sum(label, sums, output)
        if self._shared is not None:
            self._shared.add_to(output, x, shared_weights)
