"""The path for every device and shape: grouped dispatch, experts, grouped combine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mnnvl_memory import CommBackend
from mnnvl_memory.votes import vote

from .._backends.backend import Backend
from .._backends.instance import workspace_owner
from .local import LocalExperts
from .path import LayerPath


class PortablePath(LayerPath):
    """Collective, as is `create_exchange`."""

    def __init__(
        self,
        comm: CommBackend,
        local: LocalExperts,
        create_exchange: Callable[[], Backend[Any]],
    ) -> None:
        vote(comm, "loading the experts' kernels", local.experts.load_kernels)
        self._shared = local.shared
        if self._shared is not None:
            vote(comm, "loading the shared expert's kernels", self._shared.load_kernels)
        exchange = create_exchange()
        super().__init__(workspace_owner(exchange), local.round)
        self._exchange, self._experts, self._routes = exchange, local.experts, local.routes
        self._row_format = local.round.dispatch_format

    @property
    def carrier(self) -> Backend[Any]:
        return self._exchange

    def destroy(self) -> None:
        self._exchange.destroy()
        vars(self).pop("_experts", None)
        self._shared = None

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
        self.owner.label = label
        grouped = self._exchange.dispatch_grouped(
            x,
            ids if self._routes is None else self._routes(ids),
            weights,
            runtime_max_tokens_per_rank=most_tokens,
            quantize=self._row_format,
        )
        scales, offsets = grouped.hidden_states_scale, grouped.expert_offsets
        rows = self._experts(grouped.hidden_states, scales, offsets)
        self._exchange.combine_grouped(rows, output=output)
        if self._shared is not None:
            self._shared.add_to(output, x, shared_weights)
