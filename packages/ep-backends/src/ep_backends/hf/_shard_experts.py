"""Shards a model in place. Each rank then runs all of it on a batch of its own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from os import PathLike
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from mnnvl_memory import TorchDistBackend
from mnnvl_memory.devices import DeviceLike, resolve_device
from mnnvl_memory.votes import require_equal, vote

from .._params import BootstrapConfig
from . import _checkpoint
from ._experts import Geometry, geometry_of, shardable_experts
from ._fp8 import run_dense_layers_on_host
from ._layers import Backends
from ._sharded import ShardedExperts
from ._shares import Share, keep, share_of
from ._swiglu import best_layer


def _device_of(modules: list[Any]) -> torch.device:
    devices = {module.down_proj.device for module in modules}
    if len(devices) > 1:
        raise ValueError(f"the experts lie on {sorted(map(str, devices))}: pass one `device`")
    return resolve_device(devices.pop())


def _take_over(model: nn.Module, modules: list[Any], sharded: ShardedExperts) -> None:
    sharded._model = model
    for index, experts in enumerate(modules):
        experts._sharded_experts = sharded
        experts.forward = partial(sharded._forward, index, experts)
    generate: Callable[..., Any] | None = getattr(model, "generate", None)
    if generate is not None:
        model.generate = sharded.serving()(generate)  # type: ignore[assignment]
    run_dense_layers_on_host(model)


def shard_experts(
    model: nn.Module,
    process_group: dist.ProcessGroup | None = None,
    *,
    backend: Any = "auto",
    max_tokens_per_rank: int = 256,
    device: DeviceLike = None,
    checkpoint: str | PathLike[str] | None = None,
) -> ShardedExperts:
    """Make a transformers MoE `model` expert-parallel over `process_group`, in place. Collective.

    Every rank passes the same model and keeps only its own experts. It may then run a batch of any
    size; one above `max_tokens_per_rank` goes in several rounds. Ranks call the model equally
    often, except inside `generate` and `ShardedExperts.serving`.

    With `device`, the model moves there once it has dropped the other ranks' experts. `backend` is
    a name or a config, as for `create_communication`. A config's `comm_backend` stands in for the
    process group, which defaults to the world.

    A model on the meta device needs `checkpoint`, a folder or a name on the Hub. Each rank reads
    the dense weights and its own experts from it.

    Plain SwiGLU experts in BF16 or block FP8 run as an `MoELayer`, others by the model's own code.

    An error is raised on every rank, and the call can then be repeated.
    """
    comm = getattr(backend, "comm_backend", None) or TorchDistBackend(process_group)

    def inspect_model() -> tuple[dict[str, Share], list[Geometry], torch.device]:
        found = shardable_experts(model)
        if checkpoint is not None:
            _checkpoint.prepare(model)
            found = shardable_experts(model)
        elif any(it.is_meta for it in (*model.parameters(), *model.buffers())):
            raise ValueError(
                "the model is on the meta device: load its weights first, or pass `checkpoint`"
            )
        shares = {name: share_of(experts, comm) for name, experts in found.items()}
        geometries = [geometry_of(found[it], shares[it].num_experts, model) for it in found]
        stays = device is None and checkpoint is None
        return (
            shares,
            geometries,
            _device_of([*found.values()]) if stays else resolve_device(device),
        )

    def keep_own_experts() -> None:
        if checkpoint is not None:
            _checkpoint.load(model, checkpoint, shares, place)
        keep(model, shares, is_cut=checkpoint is not None)
        if device is not None:
            model.to(place)

    with ExitStack() as on_failure:
        if checkpoint is not None:
            on_failure.callback(_checkpoint.snapshot(model))
        shares, geometries, place = vote(comm, "sharding the experts", inspect_model)
        distinct = list(dict.fromkeys(geometries))
        require_equal(
            comm, "the model", {"the MoE layer count": len(shares), "their shape": distinct}
        )
        bootstrap = BootstrapConfig(
            comm.Get_size(), comm.Get_rank(), process_group=process_group, device=place
        )
        backends = Backends(bootstrap, backend, max_tokens_per_rank)
        on_failure.callback(backends.destroy)
        for geometry in distinct:  # A backend that cannot be had leaves the model untouched.
            backends.get(geometry)
        vote(comm, "placing this rank's experts", keep_own_experts)
        modules = [model.get_submodule(name) for name in shares]
        layers = []
        for geometry, experts in zip(geometries, modules, strict=True):
            layers.append(best_layer(comm, backends, geometry, experts))
            on_failure.callback(layers[-1].destroy)
        backends.destroy(keep=[it.backend for it in layers])
        on_failure.pop_all()
    sharded = ShardedExperts(comm, layers)
    _take_over(model, modules, sharded)
    return sharded
