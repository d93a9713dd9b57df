"""Shards a model in place. Each rank then runs all of it on a batch of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from mnnvl_memory import CommBackend, TorchDistBackend
from mnnvl_memory.comm import as_comm
from mnnvl_memory.devices import DeviceLike, resolve_device
from mnnvl_memory.votes import require_equal, vote
from moe_a2a.tensors import SUMMABLE_DTYPES

from ._checkpoint import Checkpoint, quantization_of, snapshot
from ._experts import TokenKind, shardable_experts, token_kind
from ._graphs import CompiledCalls
from ._layers import LayerOptions, ShardedLayer
from ._quantized import adopt_block_fp8
from ._sharded import ShardedExperts
from ._shared_expert import SharedTerm
from ._shares import Share, guard_quantized_weights, keep, share_of


class _Survey(NamedTuple):
    """What a rank finds out before it reads or drops a weight."""

    choices: LayerOptions
    shares: dict[str, Share]
    tokens: list[TokenKind]
    device: torch.device
    checkpoint: Checkpoint | None


def _device_of(modules: list[Any]) -> torch.device:
    devices = {module.down_proj.device for module in modules}
    if len(devices) > 1:
        raise ValueError(f"the experts lie on {sorted(map(str, devices))}: pass one `device`")
    return resolve_device(devices.pop())


def _adopt_loaded(model: nn.Module) -> None:
    if any(it.is_meta for it in (*model.parameters(), *model.buffers())):
        raise ValueError(
            "the model is on the meta device: load its weights first, or pass `checkpoint`"
        )
    settings = quantization_of(model) if hasattr(model, "config") else None
    if settings is not None and "nvfp4" in str(settings.get("format")):
        raise ValueError(
            "transformers loads NVFP4 experts without their global scales: build the model on the "
            "meta device, and pass `checkpoint` to shard_experts"
        )
    for module in model.modules():
        adopt_block_fp8(module)


def _take_over(model: nn.Module, layers: list[ShardedLayer], sharded: ShardedExperts) -> None:
    def forward(experts: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        return sharded._forward(experts._layer_index, experts, *args, **kwargs)

    sharded._model = model
    for index, experts in enumerate(it.experts for it in layers):
        experts._sharded_experts, experts._layer_index = sharded, index
        # A bound method, since compressed-tensors unwraps each module's forward.
        experts.forward = MethodType(forward, experts)
    for term in (it.shared_term for it in layers):
        if term is not None and term.is_in_layer:
            term.take_over()
    generate: Callable[..., Any] | None = getattr(model, "generate", None)
    if generate is not None:
        model.generate = sharded.serving()(generate)  # type: ignore[assignment]
    if hasattr(model, "get_compiled_call"):
        model.get_compiled_call = CompiledCalls(model, sharded)  # type: ignore[assignment]
    guard_quantized_weights(model)


def shard_experts(
    model: nn.Module,
    process_group: dist.ProcessGroup | CommBackend | None = None,
    *,
    backend: Any = "auto",
    max_tokens_per_rank: int = 256,
    device: DeviceLike = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ShardedExperts:
    """Make a transformers MoE `model` expert-parallel over `process_group`, in place. Collective.

    Every rank passes the same model and keeps only its own experts. It may then run a batch of any
    size; one above `max_tokens_per_rank` goes in several rounds. Ranks call the model equally
    often, except inside `generate` and `ShardedExperts.serving`.

    With `device`, the model moves there once it has dropped the other ranks' experts. `backend` and
    its `options` are as for an `MoELayer`. A communicator, or a config's `comm_backend`, stands in
    for the process group, which defaults to the world.

    A model on the meta device needs `checkpoint`, a folder or a name on the Hub. Each rank reads
    the dense weights and its own experts from it, and quantised weights stay so.

    Experts run as an `MoELayer` where one computes the same, and else by the model's own code.

    An error is raised on every rank, and the call can then be repeated.
    """
    given = options.get("comm_backend") or getattr(backend, "comm_backend", None) or process_group
    comm = TorchDistBackend() if given is None else as_comm(given)
    group = process_group if isinstance(process_group, dist.ProcessGroup) else None

    def survey() -> _Survey:
        choices, found = (
            LayerOptions(backend, max_tokens_per_rank, options, group),
            shardable_experts(model),
        )
        shares = {k: share_of(it, comm.Get_rank(), comm.Get_size()) for k, it in found.items()}
        source = None
        if checkpoint is None:
            _adopt_loaded(model)
        else:
            source = Checkpoint(checkpoint, model, shares, files)
            shares = source.shares
        dtype = next(it.dtype for it in model.parameters() if it.dtype in SUMMABLE_DTYPES)
        tokens = [token_kind(it, dtype) for it in found.values()]
        stays = device is None and checkpoint is None
        place = _device_of([*found.values()]) if stays else resolve_device(device)
        return _Survey(choices, shares, tokens, place, source)

    def keep_own_experts() -> None:
        if source is not None:
            source.load(place)
        keep(model, shares, is_cut=source is not None)
        if device is not None:
            model.to(place)

    with ExitStack() as on_failure, ExitStack() as files:
        if checkpoint is not None:
            on_failure.callback(snapshot(model))
        choices, shares, tokens, place, source = vote(comm, "sharding the experts", survey)
        counts = [it.num_experts for it in shares.values()]
        shapes = list(dict.fromkeys(zip(counts, tokens, strict=True)))
        require_equal(
            comm, "the model", {"the MoE layer count": len(shares), "their shape": shapes}
        )
        vote(comm, "placing this rank's experts", keep_own_experts)
        layers = []
        for name, count, kind in zip(shares, counts, tokens, strict=True):
            layers.append(layer := ShardedLayer(model.get_submodule(name), count, choices))
            layer.dense_dtype = kind.dtype
            layer.shared_term = SharedTerm.of(model.get_submodule(name.rpartition(".")[0]), *kind)
            on_failure.callback(layer.destroy)
            layer.build(comm)
        on_failure.pop_all()
    sharded = ShardedExperts(comm, layers, choices.timeout_sec)
    _take_over(model, layers, sharded)
    return sharded
