"""One MoE layer on one rank: its rounds, and who computes its experts."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from mnnvl_memory import CommBackend
from moe_a2a.tensors import MAX_TOP_K

from .._contract import MoEEpCommunication
from .._create import create_communication
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpGroupedResult
from ._experts import Geometry
from ._fp8 import host_linear, is_block_fp8

#: The forward of transformers' experts, on local ids.
ExpertsForward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Batch(NamedTuple):
    hidden_states: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor


@dataclass
class Backends:
    """A model's backends, one for each geometry."""

    bootstrap: BootstrapConfig
    #: A name or a config.
    choice: Any
    max_tokens_per_rank: int
    _created: dict[Geometry, MoEEpCommunication] = field(default_factory=dict)

    def params(self, geometry: Geometry) -> MoEEpCommParams:
        count, hidden_size, dtype = geometry
        # Configs name their top-k in many ways, so size the backend for the largest.
        top_k = min(count, MAX_TOP_K)
        return MoEEpCommParams(count, top_k, self.max_tokens_per_rank, hidden_size, dtype)

    def get(self, geometry: Geometry) -> MoEEpCommunication:
        """Collective, the first time."""
        if geometry not in self._created:
            params = self.params(geometry)
            self._created[geometry] = create_communication(self.bootstrap, params, self.choice)
        return self._created[geometry]

    def destroy(self, *, keep: Container[MoEEpCommunication] = ()) -> None:
        for geometry, backend in list(self._created.items()):
            if backend not in keep:
                self._created.pop(geometry).destroy()


def local_forward(experts: Any) -> ExpertsForward:
    """The model's own code for `experts`, which hold only this rank's share."""
    # A twin on the same weights counts local experts; the model still sees the full count.
    twin = copy.copy(experts)
    twin.num_experts = len(experts.local_experts)
    forward = type(twin).forward
    if is_block_fp8(twin) and twin.down_proj.is_cpu:
        twin.linear = partial(host_linear, twin)
        forward = inspect.unwrap(forward)  # The plain loop, whatever implementation is chosen.
    return partial(forward, twin)


class Layer(ABC):
    """Takes a batch of any size through the experts, in rounds."""

    @property
    @abstractmethod
    def backend(self) -> MoEEpCommunication: ...

    @abstractmethod
    def _round(self, batch: Batch, most_tokens: int, output: torch.Tensor) -> None: ...

    def is_stale(self) -> bool:
        """Whether the model has other tensors than those that this layer reads."""
        return False

    def refresh(self, comm: CommBackend) -> None:  # noqa: B027 (most layers are never stale)
        """Read the model's present tensors from now on. Collective."""

    def recover(self, comm: CommBackend) -> None:
        self.backend.recover(range(self.backend.ep_size), comm)  # type: ignore[attr-defined]

    def destroy(self) -> None:
        self.backend.destroy()

    def batch(self, rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Batch:
        """In fixed dtypes, because a rank without tokens has to send the same ones."""
        rows = rows.detach().to(self.backend.params.token_dtype).contiguous()
        return Batch(rows, ids.int(), weights.detach().float())

    def empty_batch(self, top_k: int) -> Batch:
        widths = self.backend.params.hidden_size, top_k, top_k
        return self.batch(*(torch.empty(0, it, device=self.backend.device) for it in widths))

    def exchange(self, batch: Batch, most_tokens: int) -> torch.Tensor:
        """The layer's output for `batch`, when no rank has more than `most_tokens`. Collective."""
        output = torch.empty_like(batch.hidden_states)
        capacity = self.backend.params.max_tokens_per_rank
        for start in range(0, most_tokens, capacity):
            part = slice(start, start + capacity)
            rows = min(capacity, most_tokens - start)
            self._round(Batch(*(it[part] for it in batch)), rows, output[part])
        return output


class OwnCodeLayer(Layer):
    """Runs the model's own expert code between a grouped dispatch and its combine."""

    def __init__(self, backend: MoEEpCommunication, forward: ExpertsForward) -> None:
        self._backend, self._forward = backend, forward

    @property
    def backend(self) -> MoEEpCommunication:
        return self._backend

    def _round(self, batch: Batch, most_tokens: int, output: torch.Tensor) -> None:
        grouped = self.backend.dispatch_grouped(*batch, runtime_max_tokens_per_rank=most_tokens)
        self.backend.combine_grouped(self._compute(grouped), output=output)

    def _compute(self, grouped: MoEEpGroupedResult) -> torch.Tensor:
        """As if each row were a token with one pick."""
        ids = torch.repeat_interleave(grouped.expert_counts.long())[:, None]
        self.backend.check()  # The line above has waited for the dispatch.
        output = torch.empty_like(grouped.hidden_states)
        if len(ids):
            rows = grouped.hidden_states[: len(ids)]
            output[: len(ids)] = self._forward(rows, ids, rows.new_ones(len(ids), 1))
        return output
