"""The path on which a round is one kernel, in a workspace that layers of one shape share."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from mnnvl_memory import BuildError, CommBackend, PeerGroup, PeerMemory, settings
from mnnvl_memory.devices import available_sms
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.votes import require_same_layout, vote
from mnnvl_memory.workspace import Workspace
from moe_a2a import one_launch
from moe_a2a.experts import ExpertSpec
from moe_a2a.one_launch import LayerKernel, LayerLayout, LayerRounds

from .._backends.one_sided.config import NVLinkOneSidedConfig
from .._backends.owner import WorkspaceOwner
from .._backends.rounds import load_torch_kernels
from .._registry import AUTO
from .local import LocalExperts
from .path import LayerPath

logger = logging.getLogger(__name__)

NAME = "one_launch"
_OPTIONS = {"comm_backend", "timeout_sec", "enable_pdl"}
# These say that other work shares the GPU, and the kernel needs all its SMs at once.
_ONLY_BY_NAME = {"num_sms", "workspace_name"}


def _shared_spec(local: LocalExperts) -> ExpertSpec | None:
    return local.shared.spec if local.shared else None


def _layout_for(local: LocalExperts) -> LayerLayout:
    counts = local.round.num_experts, local.round.top_k, local.params.max_tokens_per_rank
    return LayerLayout.of(local.ranks, *counts, local.spec, _shared_spec(local))


def unbuilt(local: LocalExperts, shared: ExpertSpec | None) -> str:
    """Builds the layer's variant if need be. A machine that cannot still has the portable path."""
    try:
        variant = one_launch.Variant.of(local.spec, shared)
        variant.library().load(local.device)
    except BuildError as error:
        logger.warning("the layer takes the slower, portable path: %s", error)
        return "its kernel cannot be built here"
    return ""


def obstacle(backend: str | None, options: Mapping[str, Any], local: LocalExperts) -> str:
    """Why this rank takes the portable path; empty if it need not. `NAME` raises instead."""
    if backend not in (AUTO, NAME):
        return f"the backend is {backend}"
    taken = _OPTIONS | _ONLY_BY_NAME if backend == NAME else _OPTIONS
    reason = one_launch.obstacle(_layout_for(local), local.experts, local.shared)
    if others := sorted(name for name in options.keys() - taken if options[name] is not None):
        reason = f"it does not take {', '.join(others)}"
    if backend == AUTO:
        reason = reason or ("MNNVL_NUM_SMS is set" if settings.NUM_SMS.read() else "")
        return reason or unbuilt(local, _shared_spec(local))
    if reason:
        raise ValueError(f"the {NAME} backend cannot run this layer: {reason}")
    NVLinkOneSidedConfig(**options)  # It checks their values.
    return ""


class OneLaunchPath(LayerPath):
    """The kernel carries the rows itself, and one round takes the layer's capacity. Collective."""

    backend_name = NAME
    supports_cuda_graph = True

    def __init__(self, comm: CommBackend, local: LocalExperts, options: Mapping[str, Any]) -> None:
        (layout, capacity), device = self._sizes(local), local.device
        self.params = dataclasses.replace(local.round, max_tokens_per_rank=capacity)
        given = {name: it for name, it in options.items() if it is not None}
        config = vote(comm, "checking the options", lambda: NVLinkOneSidedConfig(**given))
        timeout_sec = vote(comm, "reading the timeout", lambda: resolve_timeout(config.timeout_sec))
        require_same_layout(comm, "moe-a2a", one_launch.LAYOUT_VERSION)

        def create(domain: CommBackend) -> Workspace[LayerRounds]:
            memory = PeerMemory(PeerGroup(domain, device=device), layout.size)

            def load() -> LayerRounds:
                load_torch_kernels(device)
                rows = memory.as_torch_strided_tensor(torch.uint8)
                return LayerRounds(rows, layout, domain.Get_rank(), timeout_sec)

            return Workspace(domain, memory, load, name=config.workspace_name)

        def bind() -> LayerKernel:
            blocks = min(available_sms(device), config.num_sms or 1 << 31)
            return self._bind(local, blocks, pdl=config.enable_pdl is not False)

        kind = layout, config.workspace_name, timeout_sec
        super().__init__(self._join(comm, device, kind, create, timeout_sec), self.params)
        try:
            self._kernel = vote(comm, "describing the weights", bind)
        except BaseException:
            self.destroy()
            raise

    @property
    def carrier(self) -> Self:
        return self

    def destroy(self) -> None:
        vars(self).pop("_kernel", None)
        self.owner.destroy()

    def _sizes(self, local: LocalExperts) -> tuple[LayerLayout, int]:
        """The workspace's layout, and the most tokens that a rank may bring to a round."""
        layout = _layout_for(local)
        return layout, layout.max_tokens

    def _join(
        self,
        comm: CommBackend,
        device: torch.device,
        kind: Hashable,
        create: Callable[[CommBackend], Workspace[LayerRounds]],
        timeout_sec: float,
    ) -> WorkspaceOwner[LayerRounds]:
        return WorkspaceOwner.join(comm, device, kind, lambda: create(comm))

    def _bind(self, local: LocalExperts, blocks: int, pdl: bool) -> LayerKernel:
        rounds = self.owner.workspace.rounds
        return LayerKernel(rounds, local.experts, local.routes, blocks, pdl, local.shared)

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
        self._kernel(x, ids, weights, output, label, shared_weights)
