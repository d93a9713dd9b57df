"""Expert parallelism for Hugging Face transformers models.

Each rank runs the whole model on a batch of its own, but keeps only its share of the experts.
Before each MoE layer the ranks tell each other which layer they wait at and with how many tokens.
All then serve the earliest such layer, in as many rounds as the largest batch needs; a rank with
nothing for that layer sends zero tokens.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from mnnvl_memory import CommBackend, TorchDistBackend
from mnnvl_memory.comm import as_comm
from mnnvl_memory.devices import DeviceLike, resolve_device
from mnnvl_memory.operators import inference_only
from mnnvl_memory.votes import require_equal, vote
from moe_a2a.tensors import MAX_TOP_K, SUMMABLE_DTYPES

from ._contract import MoEEpCommunication
from ._create import create_communication
from ._params import BootstrapConfig, MoEEpCommParams, MoEEpGroupedResult

__all__ = ["ShardedExperts", "shard_experts"]

_FAILED = "an earlier exchange failed, so all ranks must call recover"


class _Geometry(NamedTuple):
    num_experts: int
    hidden_size: int
    dtype: torch.dtype


class _Request(NamedTuple):
    layer: int
    tokens: int
    top_k: int


class _Batch(NamedTuple):
    hidden_states: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor


def _find_experts(model: nn.Module) -> list[Any]:
    # transformers' `use_experts_implementation` sets these on the experts of an MoE layer.
    marks = ("num_experts", "has_gate", "is_transposed", "down_proj")
    found = [module for module in model.modules() if all(hasattr(module, it) for it in marks)]
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts that can be sharded: it must be an MoE model "
            "on the experts interface of transformers 5"
        )
    if any(hasattr(module, "local_experts") for module in found):
        raise ValueError("this model is sharded already")
    return found


def _geometry_of(experts: Any) -> _Geometry:
    weight = experts.down_proj
    if weight.dtype not in SUMMABLE_DTYPES:
        raise ValueError(f"expert weights must be BF16, FP16 or FP32, not {weight.dtype}")
    return _Geometry(len(weight), weight.shape[2 if experts.is_transposed else 1], weight.dtype)


def _device_of(modules: list[Any]) -> torch.device:
    devices = {module.down_proj.device for module in modules}
    if len(devices) > 1:
        raise ValueError(f"the experts lie on {sorted(map(str, devices))}: pass one `device`")
    return resolve_device(devices.pop())


class _Layer:
    """The experts that this rank keeps of one MoE layer."""

    def __init__(self, experts: Any, backend: MoEEpCommunication) -> None:
        self.backend = backend
        experts.local_experts = kept = backend.local_experts
        for owner in experts.modules():
            for name, weight in list(owner.named_parameters(recurse=False)):
                if weight.dim() > 1 and len(weight) == backend.params.num_experts:
                    share = weight.detach()[kept.start : kept.stop].clone()
                    setattr(owner, name, nn.Parameter(share, weight.requires_grad))
        # A twin on the same weights counts local experts; the model still sees the full count.
        self._local = copy.copy(experts)
        self._local.num_experts = len(kept)

    def empty_batch(self, top_k: int) -> _Batch:
        params, device = self.backend.params, self.backend.device
        return _Batch(
            torch.empty(0, params.hidden_size, dtype=params.token_dtype, device=device),
            torch.empty(0, top_k, dtype=torch.int32, device=device),
            torch.empty(0, top_k, dtype=torch.float32, device=device),
        )

    def exchange(self, batch: _Batch, most_tokens: int) -> torch.Tensor:
        """The layer's output for `batch`, when no rank has more than `most_tokens`. Collective."""
        output = torch.empty_like(batch.hidden_states)
        capacity = self.backend.params.max_tokens_per_rank
        for start in range(0, most_tokens, capacity):
            part = slice(start, start + capacity)
            grouped = self.backend.dispatch_grouped(
                batch.hidden_states[part],
                batch.topk_ids[part],
                batch.topk_weights[part],
                runtime_max_tokens_per_rank=min(capacity, most_tokens - start),
            )
            self.backend.combine_grouped(self._compute(grouped), output=output[part])
        return output

    def _compute(self, grouped: MoEEpGroupedResult) -> torch.Tensor:
        """Runs the model's own expert code, as if each row were a token with one pick."""
        ids = torch.repeat_interleave(grouped.expert_counts.long())[:, None]
        self.backend.check()  # The line above has waited for the dispatch.
        output = torch.empty_like(grouped.hidden_states)
        if len(ids):
            rows = grouped.hidden_states[: len(ids)]
            forward = type(self._local).forward
            output[: len(ids)] = forward(self._local, rows, ids, rows.new_ones(len(ids), 1))
        return output


class ShardedExperts:
    """The expert-parallel state of a model. `shard_experts` creates it."""

    def __init__(self, comm: CommBackend, layers: list[_Layer]) -> None:
        self._comm = comm
        self._layers = layers
        self._is_serving = False
        self._unusable_because: str | None = None

    @property
    def backends(self) -> list[MoEEpCommunication]:
        """The backends in use: one for each shape of MoE layer."""
        return list(dict.fromkeys(layer.backend for layer in self._layers))

    @contextmanager
    def serving(self) -> Iterator[None]:
        """A block in which each rank runs the model as often as it likes, or not at all.

        A rank that reaches the end, or raises, computes its experts for the others until all have.
        Collective. `model.generate` opens such a block by itself.
        """
        if self._is_serving:
            yield
            return
        self._is_serving = True
        try:
            yield
        except Exception:
            self._serve_until_all_finish()
            raise
        else:
            self._serve_until_all_finish()
        finally:
            self._is_serving = False

    def recover(self, comm_backend: CommBackend | dist.ProcessGroup | None = None) -> None:
        """Make the model usable again after an exchange has failed. Collective.

        `comm_backend` holds the same ranks. It is needed if the failure left a rank waiting in the
        old communicator.
        """
        comm = self._comm if comm_backend is None else as_comm(comm_backend)
        for backend in self.backends:
            backend.recover(range(backend.ep_size), comm)  # type: ignore[attr-defined]
        self._comm, self._unusable_because = comm, None

    def destroy(self) -> None:
        """Free the workspaces. The model cannot run afterwards. Repeatable."""
        self._unusable_because = "they were destroyed"
        for backend in self.backends:
            backend.destroy()

    def _serve_until_all_finish(self) -> None:
        while self._unusable_because is None and self._step(None, None)[0] is not None:
            pass

    def _forward(self, index: int, experts: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self._unusable_because:
            raise RuntimeError(f"the sharded experts cannot run: {self._unusable_because}")
        if experts.training and torch.is_grad_enabled():
            raise RuntimeError("sharded experts have no backward pass: call model.eval()")
        if kwargs:
            args = inspect.signature(type(experts).forward).bind(experts, *args, **kwargs).args[1:]
        hidden_states, topk_ids, topk_weights = args
        backend = self._layers[index].backend
        if hidden_states.device != backend.device:
            raise ValueError(
                f"the model runs on {hidden_states.device}, but its experts were sharded on "
                f"{backend.device}: pass `device` to shard_experts instead of moving it afterwards"
            )
        # Fixed dtypes, because a rank without tokens has to send the same ones.
        rows = hidden_states.detach().to(backend.params.token_dtype).contiguous()
        batch = _Batch(rows, topk_ids.int(), topk_weights.detach().float())
        while True:
            _, output = self._step(_Request(index, *topk_ids.shape), batch)
            if output is not None:
                inputs = (hidden_states, topk_weights, *experts.parameters())
                return inference_only(output.to(hidden_states.dtype), *inputs)

    @torch.no_grad()
    def _step(
        self, request: _Request | None, batch: _Batch | None
    ) -> tuple[_Request | None, torch.Tensor | None]:
        """Serve the earliest request of any rank. Returns it, and the output if it was ours."""
        self._unusable_because = _FAILED  # Stays if anything below raises.
        requests = [it for it in self._comm.allgather(request) if it is not None]
        first, output = min(requests, default=None), None
        if first is not None:
            layer = self._layers[first.layer]
            most_tokens = max(it.tokens for it in requests if it.layer == first.layer)
            if batch is not None and request is not None and request.layer == first.layer:
                output = layer.exchange(batch, most_tokens)
            else:
                layer.exchange(layer.empty_batch(first.top_k), most_tokens)
        self._unusable_because = None
        return first, output


def shard_experts(
    model: nn.Module,
    process_group: dist.ProcessGroup | None = None,
    *,
    backend: Any = "auto",
    max_tokens_per_rank: int = 256,
    device: DeviceLike = None,
) -> ShardedExperts:
    """Make a transformers MoE `model` expert-parallel over `process_group`, in place. Collective.

    Every rank passes the same model and keeps only its own experts. It may then run a batch of any
    size; one above `max_tokens_per_rank` goes in several rounds. Ranks call the model equally
    often, except inside `generate` and `ShardedExperts.serving`.

    With `device`, the model moves there once it has dropped the other ranks' experts. `backend` is
    a name or a config, as for `create_communication`. A config's `comm_backend` stands in for the
    process group, which defaults to the world.
    """
    comm = getattr(backend, "comm_backend", None) or TorchDistBackend(process_group)

    def inspect_model() -> tuple[list[Any], list[_Geometry], torch.device]:
        modules = _find_experts(model)
        if any(it.is_meta for it in (*model.parameters(), *model.buffers())):
            raise ValueError("the model is on the meta device: load its weights first")
        place = _device_of(modules) if device is None else resolve_device(device)
        return modules, [_geometry_of(module) for module in modules], place

    modules, geometries, place = vote(comm, "sharding the experts", inspect_model)
    distinct = list(dict.fromkeys(geometries))
    require_equal(comm, "the model", {"the MoE layer count": len(modules), "their shape": distinct})
    bootstrap = BootstrapConfig(
        comm.Get_size(), comm.Get_rank(), process_group=process_group, device=place
    )
    backends = {}
    with ExitStack() as on_failure:
        for geometry in distinct:
            count, hidden_size, dtype = geometry
            # Configs name their top-k in many ways, so size the backend for the largest.
            top_k = min(count, MAX_TOP_K)
            params = MoEEpCommParams(count, top_k, max_tokens_per_rank, hidden_size, dtype)
            created = create_communication(bootstrap, params, backend)
            backends[geometry] = on_failure.enter_context(created)
        on_failure.pop_all()

    layers = [_Layer(it, backends[shape]) for it, shape in zip(modules, geometries, strict=True)]
    sharded = ShardedExperts(comm, layers)
    for index, module in enumerate(modules):
        module.forward = functools.partial(sharded._forward, index, module)
    generate: Callable[..., Any] | None = getattr(model, "generate", None)
    if generate is not None:
        model.generate = sharded.serving()(generate)  # type: ignore[assignment]
    if device is not None:
        model.to(place)
    return sharded
