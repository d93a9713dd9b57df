"""Our entry in transformers' `EPImplementationInterface`. transformers shards and loads the model.

The ranks of a tensor-parallel group hold the same batch. Each sends a slice of it through the
experts, and the group gathers the results.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
import torch.distributed as dist

from mnnvl_memory import TorchDistBackend
from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.sizes import ceil_div
from mnnvl_memory.wire import Wire

from ._layers import Batch, LayerOptions, ShardedLayer
from ._own_code import ExpertsForward
from ._quantized import adopt_block_fp8
from ._sharded import ShardedExperts


class _Model:
    """What the layers of a model share. transformers gives them all the same mesh object."""

    def __init__(self, ep_mesh: Any, tp_mesh: Any, choices: LayerOptions) -> None:
        self.ep_mesh, self.tp_group = ep_mesh, tp_mesh.get_group()
        self.choices = dataclasses.replace(choices, reasons=set())
        comm = TorchDistBackend(ep_mesh.get_group())
        self.sharded = ShardedExperts(comm, [], self.choices.timeout_sec)
        self._wire: Wire | None = None

    def own_slice(self, rows: torch.Tensor) -> torch.Tensor:
        each = ceil_div(len(rows), self.tp_group.size())
        return rows[self.tp_group.rank() * each :][:each]

    def gather_slices(self, rows: torch.Tensor, tokens: int) -> torch.Tensor:
        """The inverse of `own_slice`. Collective in the tensor-parallel group."""
        if self._wire is None:
            group, timeout_sec = self.tp_group, self.choices.timeout_sec
            monitor = FaultMonitor(
                rows.device, timeout_sec, ["gather"], name="gather of a sharded model"
            )
            ranks = dist.get_process_group_ranks(group)
            self._wire = Wire(TorchDistBackend(group), group, rows.device, monitor, ranks)
        missing = ceil_div(tokens, self.tp_group.size()) - len(rows)
        padded = torch.nn.functional.pad(rows, (0, 0, 0, missing))
        return self._wire.all_gather(padded).flatten(0, 1)[:tokens]


# A group's ranks compute one and the same loss, so these two are each other's gradient.
class _TakeSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, model: _Model) -> torch.Tensor:
        ctx.model, ctx.tokens = model, len(rows)
        return model.own_slice(rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.model.gather_slices(gradient, ctx.tokens), None


class _GatherSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, model: _Model, tokens: int) -> torch.Tensor:
        ctx.model = model
        return model.gather_slices(rows, tokens).clone()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.model.own_slice(gradient), None, None


# By the id of the mesh, which the value keeps alive: meshes of the same ranks are equal.
_models: weakref.WeakValueDictionary[int, _Model] = weakref.WeakValueDictionary()


class _Implementation:
    """Becomes an `EPImplementation` in `register`, as transformers may be absent until then."""

    _choices: LayerOptions
    experts_forward: ExpertsForward
    num_local_experts: int

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)  # type: ignore[call-arg]
        self._model = model = _models.get(id(ep_mesh)) or _models.setdefault(
            id(ep_mesh), _Model(ep_mesh, tp_mesh, self._choices)
        )
        # It is built in its first call, since the weights are not there yet.
        count = self.num_local_experts * ep_mesh.size()
        self._layer = ShardedLayer(experts, count, model.choices, self.experts_forward)
        self._index = len(model.sharded._layers)
        model.sharded._layers.append(self._layer)
        experts._sharded_experts = model.sharded

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        model, experts, tokens = self._model, self._layer.experts, len(hidden_states)
        model.sharded._require_usable()
        if self._layer.runner is None:
            adopt_block_fp8(experts)
            self._layer.dense_dtype = hidden_states.dtype
        is_shared = model.tp_group.size() > 1
        if is_shared:
            hidden_states = _TakeSlice.apply(hidden_states, model)  # type: ignore[no-untyped-call]
            top_k_weights = _TakeSlice.apply(top_k_weights, model)  # type: ignore[no-untyped-call]
        batch = Batch(hidden_states, model.own_slice(top_k_index), top_k_weights)
        shared_batch = dist.get_global_rank(model.tp_group, 0), tokens
        output = model.sharded._exchange(self._index, batch, shared_batch)
        return _GatherSlices.apply(output, model, tokens) if is_shared else output  # type: ignore[no-untyped-call]


def register(
    name: str = "mnnvl", *, backend: Any = "auto", max_tokens_per_rank: int = 256, **options: Any
) -> None:
    """Offer transformers 5.27 and later `DistributedConfig(ep_implementation=name)`.

    Models that are loaded with it run their experts over `backend`, with its `options`, as for an
    `MoELayer`. A rank's tokens above `max_tokens_per_rank` go in several rounds.
    """
    import transformers

    try:
        from transformers.distributed.expert_parallel import (
            EPImplementation,
            EPImplementationInterface,
        )
    except ImportError as error:
        raise ImportError(
            f"transformers {transformers.__version__} has no EPImplementationInterface: upgrade it "
            "to 5.27, or use shard_experts with a model on the meta device and `checkpoint`"
        ) from error
    members = {
        "_choices": LayerOptions(backend, max_tokens_per_rank, options),
        "__call__": torch.compiler.disable(_Implementation.__call__),  # The ranks meet in it.
    }
    kind = type("MnnvlEP", (_Implementation, EPImplementation), members)
    EPImplementationInterface.register(name, kind)
