"""Keeps the ranks of a sharded model in step.

Before each MoE layer the ranks tell each other which layer they wait at and with how many tokens.
All then serve the earliest such layer, in as many rounds as the largest batch needs; a rank with
nothing for that layer sends zero tokens. A rank that recovers says so in the same exchange, which
stops the others wherever they are. So does one whose weights were replaced, since all must then
create those layers anew.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from mnnvl_memory import CommBackend
from mnnvl_memory.comm import as_comm
from mnnvl_memory.operators import inference_only
from mnnvl_memory.votes import allgather

from .._contract import MoEEpCommunication
from ._layers import Batch, Layer
from ._shares import save_whole

_FAILED = "an earlier exchange failed, so all ranks must call recover"
_DESTROYED = "they were destroyed"
_RECOVERING = "recovering"


class _Request(NamedTuple):
    layer: int
    tokens: int
    top_k: int


class ShardedExperts:
    """The expert-parallel state of a model. `shard_experts` returns it, and `of` finds it."""

    def __init__(self, comm: CommBackend, layers: list[Layer]) -> None:
        self._comm = comm
        self._layers = layers
        #: Unless transformers has sharded it.
        self._model: nn.Module | None = None
        self._is_serving = False
        self._unusable_because: str | None = None

    @staticmethod
    def of(model: nn.Module) -> ShardedExperts:
        """The state of a model that was sharded, or loaded with what `register` has named."""
        for module in model.modules():
            if isinstance(found := getattr(module, "_sharded_experts", None), ShardedExperts):
                return found
        raise ValueError(f"the experts of this {type(model).__name__} do not run on ep-backends")

    @property
    def backends(self) -> list[MoEEpCommunication]:
        """The backends in use: one for each shape of MoE layer."""
        # Each `MoELayer` has an instance of its own, on a workspace that they share.
        by_shape: dict[object, MoEEpCommunication] = {}
        for layer in self._layers:
            by_shape.setdefault((type(layer), layer.backend.params), layer.backend)
        return list(by_shape.values())

    @contextmanager
    def serving(self) -> Iterator[None]:
        """A block in which each rank runs the model as often as it likes, or not at all.

        A rank that reaches the end, or raises, computes its experts for the others until all have.
        Collective. `model.generate` opens such a block by itself.
        """
        self._sharded_model("serving", "all ranks call the model equally often")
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

    def save_pretrained(self, save_directory: str | PathLike[str], **options: Any) -> None:
        """Save the whole model, as its own method would with `options`. Collective.

        Rank 0 gathers the experts in host memory, and writes.
        """
        model = self._sharded_model("save_pretrained", "all ranks call model.save_pretrained")
        if self._unusable_because is _FAILED:  # Another rank may be out of step.
            raise RuntimeError(f"the model cannot be saved: {_FAILED}")
        save_whole(self._comm, model, save_directory, options)

    def recover(self, comm_backend: CommBackend | dist.ProcessGroup | None = None) -> None:
        """Make the model usable again after an error, such as running out of memory. Collective.

        A rank that has not noticed the error raises at its next MoE layer, and is waited for.
        `comm_backend` holds the same ranks. It is needed only if the old one has timed out.
        """
        if self._unusable_because is _DESTROYED:
            raise RuntimeError(f"the sharded experts cannot recover: {_DESTROYED}")
        comm = self._comm if comm_backend is None else as_comm(comm_backend)
        self._unusable_because = _FAILED
        while any(it != _RECOVERING for it in allgather(comm, "recovering", _RECOVERING)):
            pass
        for layer in {it.backend: it for it in self._layers}.values():
            layer.recover(comm)
        self._comm, self._unusable_because = comm, None

    def destroy(self) -> None:
        """Free the workspaces. The model cannot run afterwards. Repeatable."""
        self._unusable_because = _DESTROYED
        for layer in self._layers:
            layer.destroy()

    def _sharded_model(self, method: str, instead: str) -> nn.Module:
        if self._model is None:
            raise RuntimeError(
                f"{method} is for shard_experts: when transformers shards, {instead}"
            )
        return self._model

    def _serve_until_all_finish(self) -> None:
        while self._unusable_because is None and self._step(None, None)[0] is not None:
            pass

    def _require_usable(self, experts: nn.Module) -> None:
        if self._unusable_because:
            raise RuntimeError(f"the sharded experts cannot run: {self._unusable_because}")
        if experts.training and torch.is_grad_enabled():
            raise RuntimeError("sharded experts have no backward pass: call model.eval()")

    def _forward(self, index: int, experts: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._require_usable(experts)
        if kwargs:
            args = inspect.signature(type(experts).forward).bind(experts, *args, **kwargs).args[1:]
        hidden_states, _, topk_weights = args
        layer = self._layers[index]
        if hidden_states.device != layer.backend.device:
            raise ValueError(
                f"the model runs on {hidden_states.device}, but its experts were sharded on "
                f"{layer.backend.device}: pass `device` to shard_experts instead of moving it "
                "afterwards"
            )
        output = self._exchange(index, layer.batch(*args)).to(hidden_states.dtype)
        return inference_only(output, hidden_states, topk_weights, *experts.parameters())

    @torch.no_grad()
    def _exchange(self, index: int, batch: Batch, most_tokens: int | None = None) -> torch.Tensor:
        """A layer's output. Ranks that are in step and know `most_tokens` need not meet first."""
        output = None
        if most_tokens is not None:
            self._unusable_because = _FAILED
            output = self._layers[index].exchange(batch, most_tokens)
            self._unusable_because = None
        while output is None:
            _, output = self._step(_Request(index, *batch.topk_ids.shape), batch)
        return output

    @torch.no_grad()
    def _step(
        self, request: _Request | None, batch: Batch | None
    ) -> tuple[_Request | None, torch.Tensor | None]:
        """Serve the earliest request of any rank. Returns it, and the output if it was ours."""
        self._unusable_because = _FAILED  # Stays if anything below raises.
        stale = [index for index, layer in enumerate(self._layers) if layer.is_stale()]
        messages = self._comm.allgather((request, stale))
        if _RECOVERING in messages:
            raise RuntimeError(
                f"rank {messages.index(_RECOVERING)} is recovering from an error, so all ranks "
                "must call recover"
            )
        for index in sorted({index for _, stale in messages for index in stale}):
            self._layers[index].refresh(self._comm)
        requests = [it for it, _ in messages if it is not None]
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
