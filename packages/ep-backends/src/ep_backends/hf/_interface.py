"""Our entry in transformers' `EPImplementationInterface`. transformers shards and loads the model.

The ranks of a tensor-parallel group hold the same batch. Each sends a slice of it through the
experts, and the group gathers the results.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from mnnvl_memory import TorchDistBackend
from mnnvl_memory.operators import inference_only
from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import ceil_div

from .._params import BootstrapConfig
from .._registry import AUTO, backend_named, communication_backend_name
from ._experts import Geometry, token_dtype
from ._layers import Backends, ExpertsForward, Layer, OwnCodeLayer
from ._sharded import ShardedExperts


class _Model:
    """What the layers of a model share. transformers gives them all the same mesh object."""

    def __init__(self, ep_mesh: Any, backend: Any, max_tokens_per_rank: int) -> None:
        self.ep_mesh = ep_mesh
        group = ep_mesh.get_group()
        comm = TorchDistBackend(group)
        bootstrap = BootstrapConfig(
            comm.Get_size(), comm.Get_rank(), process_group=group, device=ep_mesh.device_type
        )
        self.backends = Backends(bootstrap, backend, max_tokens_per_rank)
        self.sharded = ShardedExperts(comm, [])


# By the id of the mesh, which the value keeps alive: meshes of the same ranks are equal.
_models: weakref.WeakValueDictionary[int, _Model] = weakref.WeakValueDictionary()


class _Implementation:
    """Becomes an `EPImplementation` in `register`, as transformers may be absent until then."""

    _backend: Any
    _max_tokens_per_rank: int
    experts_forward: ExpertsForward
    num_local_experts: int
    shares_batch: bool

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)  # type: ignore[call-arg]
        self._experts = experts
        self._model = _models.get(id(ep_mesh)) or _models.setdefault(
            id(ep_mesh), _Model(ep_mesh, self._backend, self._max_tokens_per_rank)
        )
        self._tp_group = tp_mesh.get_group()
        self._index: int | None = None
        experts._sharded_experts = self._model.sharded

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        sharded = self._model.sharded
        sharded._require_usable(self._experts)
        if self._index is None:  # The weights were not there before.
            sharded._layers.append(self._create_layer(hidden_states))
            self._index = len(sharded._layers) - 1
        tp_rank, tp_size = self._tp_group.rank(), self._tp_group.size()
        each = ceil_div(len(hidden_states), tp_size)
        own = slice(tp_rank * each, (tp_rank + 1) * each)
        inputs = (it[own] for it in (hidden_states, top_k_index, top_k_weights))
        batch = sharded._layers[self._index].batch(*inputs)
        output = sharded._exchange(self._index, batch, each if self.shares_batch else None)
        if tp_size > 1 and each:
            padded = torch.nn.functional.pad(output, (0, 0, 0, each - len(output)))
            output = padded.new_empty(tp_size * each, padded.shape[1])
            dist.all_gather_into_tensor(output, padded, group=self._tp_group)
            output = output[: len(hidden_states)]
        return inference_only(output, hidden_states, top_k_weights, *self._experts.parameters())

    def _create_layer(self, rows: torch.Tensor) -> Layer:
        count = self.num_local_experts * self._model.ep_mesh.size()
        geometry = Geometry(count, rows.shape[1], token_dtype(self._experts, rows.dtype))
        return OwnCodeLayer(self._model.backends.get(geometry), self.experts_forward)


def register(name: str = "mnnvl", *, backend: Any = "auto", max_tokens_per_rank: int = 256) -> None:
    """Offer transformers 5.27 and later `DistributedConfig(ep_implementation=name)`.

    Models that are loaded with it run their experts over `backend`, a name or a config as for
    `create_communication`. A rank's tokens above `max_tokens_per_rank` go in several rounds.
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
    # Loading a model takes long, and the backend is created only after that.
    if communication_backend_name(backend) != AUTO:
        backend_named(backend)
    capacity = whole_number("max_tokens_per_rank", max_tokens_per_rank, 1, 2**31 - 1)
    options = {"_backend": backend, "_max_tokens_per_rank": capacity}
    kind = type("MnnvlEP", (_Implementation, EPImplementation), options)
    EPImplementationInterface.register(name, kind)
