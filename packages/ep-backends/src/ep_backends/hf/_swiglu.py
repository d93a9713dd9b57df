"""Experts that are plain SwiGLU run as an `MoELayer`, on the model's own tensors."""

from __future__ import annotations

import inspect
import logging
from typing import Any

import torch
from torch.nn.functional import silu

from mnnvl_memory import CommBackend
from mnnvl_memory.formats import BLOCK_FP8_SIZE
from mnnvl_memory.votes import gather, vote
from moe_a2a.experts import Activation, ExpertSpec, MoEWeightPack

from .._backends.backend import Backend
from .._backends.distributed import TorchDistributedAlltoAll
from .._backends.one_sided.backend import NVLinkOneSidedAlltoAll
from .._contract import MoEEpCommunication
from .._layer.layer import MoELayer
from .._registry import AUTO, communication_backend_name
from ._experts import Geometry
from ._fp8 import is_block_fp8
from ._layers import Backends, Batch, Layer, OwnCodeLayer, local_forward

logger = logging.getLogger(__name__)

# In the order of `MoEWeightPack`.
_WEIGHTS = ("gate_up_proj", "down_proj")
_SCALES = ("gate_up_proj_scale_inv", "down_proj_scale_inv")
# Any other of transformers' `experts_implementation` is a choice of kernel that we must respect.
_GENERAL_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")


def _names(experts: Any) -> tuple[str, ...]:
    return _WEIGHTS + _SCALES if is_block_fp8(experts) else _WEIGHTS


def _gate_is_plain(experts: Any) -> bool:
    """By trying it: models name their clamps and soft caps in many ways."""
    steps = torch.logspace(-1, 6, 15, dtype=torch.float32, device="cpu")
    values = torch.cat([-steps, steps])
    gate, up = torch.cartesian_prod(values, values).split(1, dim=1)
    width = experts.down_proj.shape[2]
    try:
        found = experts._apply_gate(torch.cat([gate.expand(-1, width), up.expand(-1, width)], 1))
        return torch.allclose(found, silu(gate) * up, rtol=1e-5, atol=1e-6)
    except Exception:  # It needs more than its rows.
        return False


def _obstacle(experts: Any, backend: MoEEpCommunication) -> str | None:
    """Why an `MoELayer` cannot stand in for `experts`."""
    from transformers.integrations import moe

    # The fallback serves old GPUs and machines without a compiler, but the layer has a kernel.
    if not isinstance(backend, Backend) or isinstance(backend, TorchDistributedAlltoAll):
        return f"the backend is {backend.backend_name}"
    # Only the forward of `use_experts_implementation` promises what the attributes below describe.
    if inspect.getfile(type(experts).forward) != moe.__file__:
        return f"{type(experts).__name__} has a forward of its own"
    if (chosen := experts.config._experts_implementation) not in _GENERAL_IMPLEMENTATIONS:
        return f"the model asks for the experts implementation {chosen!r}"
    if (
        {name for name, _ in experts.named_parameters()} != set(_names(experts))
        or experts.is_transposed
        or getattr(experts, "has_post_expert_norm", False)
        or not _gate_is_plain(experts)
    ):
        return "they are not plain SwiGLU"
    if backend.params.token_dtype != torch.bfloat16:
        return f"the tokens are {backend.params.token_dtype}"
    if is_block_fp8(experts) and tuple(experts.block_size) != (BLOCK_FP8_SIZE,) * 2:
        return f"their FP8 blocks are {list(experts.block_size)}"
    pack = MoEWeightPack(*map(experts.get_parameter, _names(experts)))
    try:
        spec = ExpertSpec.of(pack, backend.params.hidden_size, Activation())
        spec.check(pack, len(experts.local_experts))
    except (TypeError, ValueError) as refusal:
        return str(refusal)
    return None


class SwiGluLayer(Layer):
    """An `MoELayer` that follows the model's weights, also when they are replaced. Collective."""

    def __init__(self, comm: CommBackend, backends: Backends, geometry: Geometry, experts: Any):
        self._backends, self._params = backends, backends.params(geometry)
        self._experts, self._names = experts, _names(experts)
        self._layer = self._create(comm)

    @property
    def backend(self) -> MoEEpCommunication:
        assert isinstance(self._layer.exchange, Backend)
        return self._layer.exchange

    def is_stale(self) -> bool:
        # The layer keeps the old tensors alive, so no new one can have their address.
        return self._current_addresses() != self._addresses

    def refresh(self, comm: CommBackend) -> None:
        old, self._layer = self._layer, self._create(comm)
        old.destroy()  # Only now, so that the workspace stays.

    def recover(self, comm: CommBackend) -> None:
        self._layer.recover(range(self.backend.ep_size), comm)

    def destroy(self) -> None:
        self._layer.destroy()

    def _round(self, batch: Batch, most_tokens: int, output: torch.Tensor) -> None:
        output.copy_(self._layer(*batch, runtime_max_tokens_per_rank=most_tokens))

    def _current_addresses(self) -> list[int]:
        return [self._experts._parameters[name].data_ptr() for name in self._names]

    def _pack(self) -> MoEWeightPack:
        weights = [self._experts.get_parameter(name) for name in self._names]
        for weight in weights:
            if not weight.is_contiguous():
                weight.data = weight.data.contiguous()
        return MoEWeightPack(*weights)

    def _create(self, comm: CommBackend) -> MoELayer:
        backends, pack = self._backends, vote(comm, "reading the experts' weights", self._pack)
        # `ShardedExperts.backends` promises exchanges, and the one-launch kernel has none.
        choice = backends.choice
        if communication_backend_name(choice) == AUTO:
            choice = NVLinkOneSidedAlltoAll.backend_name
        layer = MoELayer(backends.bootstrap, self._params, pack, choice, comm_backend=comm)
        self._addresses = self._current_addresses()
        return layer


def best_layer(comm: CommBackend, backends: Backends, geometry: Geometry, experts: Any) -> Layer:
    """An `MoELayer` if it suits `experts` on every rank, else the model's own code. Collective."""
    backend = backends.get(geometry)
    obstacles = gather(comm, "inspecting the experts", lambda: _obstacle(experts, backend))
    if (obstacle := next(filter(None, obstacles), None)) is None:
        return SwiGluLayer(comm, backends, geometry, experts)
    logger.info("%s run the model's own code: %s", type(experts).__name__, obstacle)
    return OwnCodeLayer(backend, local_forward(experts))
