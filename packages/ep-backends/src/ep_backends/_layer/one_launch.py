"""A layer's forward pass as one kernel, in a workspace that layers of one shape share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory import CommBackend, PeerGroup, PeerMemory, settings
from mnnvl_memory.devices import available_sms
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.votes import require_same_layout, vote
from mnnvl_memory.workspace import Workspace
from moe_a2a import one_launch
from moe_a2a.experts import Experts, Routes
from moe_a2a.one_launch import LayerKernel, LayerLayout, LayerRounds

from .._backends.one_sided.config import NVLinkOneSidedConfig
from .._backends.rounds import load_torch_kernels
from .._backends.sharing import Shared, join
from .._params import MoEEpCommParams
from .._registry import AUTO

NAME = "one_launch"
_OPTIONS = {"comm_backend", "timeout_sec", "enable_pdl"}
# These say that other work shares the GPU, and the kernel needs all its SMs at once.
_ONLY_BY_NAME = {"num_sms", "workspace_name"}


def _layout_for(params: MoEEpCommParams, ranks: int, experts: Experts) -> LayerLayout:
    hidden, inner = experts.spec.hidden, experts.spec.intermediate
    counts = params.num_experts, params.top_k, params.max_tokens_per_rank
    return LayerLayout(ranks, *counts, hidden, inner)


def obstacle(
    backend: str | None,
    options: Mapping[str, Any],
    params: MoEEpCommParams,
    ranks: int,
    experts: Experts,
) -> str:
    """Why this rank takes the portable path; empty if it need not. `NAME` raises instead."""
    if backend not in (AUTO, NAME):
        return f"the backend is {backend}"
    taken = _OPTIONS | _ONLY_BY_NAME if backend == NAME else _OPTIONS
    reason = one_launch.obstacle(_layout_for(params, ranks, experts), experts)
    if others := sorted(name for name in options.keys() - taken if options[name] is not None):
        reason = f"it does not take {', '.join(others)}"
    if backend == AUTO:
        return reason or ("MNNVL_NUM_SMS is set" if settings.NUM_SMS.read() else "")
    if reason:
        raise ValueError(f"the {NAME} backend cannot run this layer: {reason}")
    NVLinkOneSidedConfig(**options)  # It checks their values.
    return ""


class OneLaunch:
    """What a layer has in place of an exchange and its experts' kernels. Collective."""

    backend_name = NAME
    supports_cuda_graph = True

    def __init__(
        self,
        comm: CommBackend,
        params: MoEEpCommParams,
        experts: Experts,
        routes: Routes | None,
        options: Mapping[str, Any],
    ) -> None:
        self.params, self.device = params, experts.load.device
        config = vote(comm, "checking the options", lambda: NVLinkOneSidedConfig(**options))
        require_same_layout(comm, "moe-a2a", one_launch.LAYOUT_VERSION)
        layout = _layout_for(params, comm.Get_size(), experts)

        def create() -> Workspace[LayerRounds]:
            memory = PeerMemory(PeerGroup(comm, device=self.device), layout.size)

            def load() -> LayerRounds:
                load_torch_kernels(self.device)
                rows = memory.as_torch_strided_tensor(torch.uint8)
                return LayerRounds(rows, layout, comm.Get_rank(), config.timeout_sec)

            return Workspace(comm, memory, load)

        def bind() -> LayerKernel:
            blocks = min(available_sms(self.device), config.num_sms or 1 << 31)
            pdl = config.enable_pdl is not False
            return LayerKernel(self._workspace.rounds, experts, routes, blocks, pdl)

        timeout_sec = vote(comm, "reading the timeout", lambda: resolve_timeout(config.timeout_sec))
        kind = layout, config.workspace_name, timeout_sec
        self._shared: Shared[LayerRounds] | None = join(comm, self.device, kind, create)
        try:
            self._kernel = vote(comm, "describing the weights", bind)
        except BaseException:
            self.destroy()
            raise

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, most_tokens: int) -> Tensor:
        """The output for checked arguments, when no rank has more than `most_tokens`."""
        x = x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else x.contiguous()
        tensors = x, ids.contiguous(), weights.float().contiguous(), x.new_empty(x.shape)
        capacity = self.params.max_tokens_per_rank
        if most_tokens <= capacity:
            self._kernel(*tensors, 0)
        else:
            for start in range(0, most_tokens, capacity):
                x, ids, weights, output = (it[start : start + capacity] for it in tensors)
                self._kernel(x, ids, weights, output, 0)
        return tensors[-1]

    def recover(self, active_ranks: Iterable[int], comm: CommBackend) -> None:
        vote(comm, "recovering", lambda: self._workspace)
        assert self._shared is not None
        self._shared.recover(active_ranks, comm)

    def checkpoint_prepare(self) -> None:
        self._workspace.suspend()

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        self._workspace.resume(comm_backend)

    def check(self) -> None:
        if self._shared is not None:
            self._shared.workspace.check()

    def destroy(self) -> None:
        vars(self).pop("_kernel", None)
        shared, self._shared = self._shared, None
        if shared is not None:
            shared.leave()

    @property
    def _workspace(self) -> Workspace[LayerRounds]:
        if self._shared is None:
            raise RuntimeError("the layer is destroyed")
        return self._shared.workspace
