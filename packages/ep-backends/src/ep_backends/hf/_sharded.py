"""Keeps the ranks of a sharded model in step.

Before each MoE layer the ranks meet, and tell each other which layer they wait at and with how many
tokens. All then serve the earliest such layer, in as many rounds as the largest batch needs; a rank
with nothing for that layer sends zero tokens. A rank that recovers says so in the same meeting,
which stops the others wherever they are. So does one whose weights were replaced, since all must
then build that layer anew.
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

from mnnvl_memory import CommBackend, PeerMismatchError, SetupError
from mnnvl_memory.comm import as_comm
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.operators import inference_only
from mnnvl_memory.votes import allgather

from ._layers import Batch, ShardedLayer
from ._saving import save_whole

_FAILED = "an earlier exchange failed, so all ranks must call recover"
_DESTROYED = "they were destroyed"
_RECOVERING = "recovering"
_LOST_REMEDY = (
    "Find the rank that has stopped or died, or raise MNNVL_TIMEOUT_SEC if it is only slow. To go "
    "on, all ranks call recover with a new communicator."
)


class _Request(NamedTuple):
    layer: int
    top_k: int
    tokens: int
    #: Under tensor parallelism: the group's first rank, and the tokens that the group shares out.
    shared_batch: tuple[int, int] | None


class ShardedExperts:
    """The expert-parallel state of a model. `shard_experts` returns it, and `of` finds it."""

    def __init__(self, comm: CommBackend, layers: list[ShardedLayer], timeout_sec: float) -> None:
        self._comm, self._layers, self._timeout_sec = comm, layers, timeout_sec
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
    def backends(self) -> list[Any]:
        """What carries the rows, once for each shape of MoE layer: see its `backend_name`."""
        # Each layer has an instance of its own, on a workspace that they share.
        exchanges = [it.exchange for it in self._runners()]
        return list({(it.backend_name, it.params): it for it in exchanges}.values())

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
        for runner in self._runners():
            runner.recover(range(comm.Get_size()), comm)
        self._comm, self._unusable_because = comm, None

    def destroy(self) -> None:
        """Free the workspaces. The model cannot run afterwards. Repeatable."""
        self._unusable_because = _DESTROYED
        for layer in self._layers:
            layer.destroy()

    def _runners(self) -> list[Any]:
        return [it.runner for it in self._layers if it.runner is not None]

    def _sharded_model(self, method: str, instead: str) -> nn.Module:
        if self._model is None:
            raise RuntimeError(
                f"{method} is for shard_experts: when transformers shards, {instead}"
            )
        return self._model

    def _serve_until_all_finish(self) -> None:
        while self._unusable_because is None and self._step(None, None)[0] is not None:
            pass
        if self._unusable_because is None:
            self._unusable_because = _FAILED
            for runner in self._runners():  # On a GPU, only a later call would notice a fault.
                runner.check()
            self._unusable_because = None

    def _require_usable(self, experts: nn.Module) -> None:
        if self._unusable_because:
            raise RuntimeError(f"the sharded experts cannot run: {self._unusable_because}")
        if experts.training and torch.is_grad_enabled():
            raise RuntimeError("sharded experts have no backward pass: call model.eval()")

    def _forward(self, index: int, experts: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._require_usable(experts)
        if kwargs:
            args = inspect.signature(type(experts).forward).bind(experts, *args, **kwargs).args[1:]
        batch, layer = Batch(*args), self._layers[index]
        if batch.hidden_states.device != layer.device:
            raise ValueError(
                f"the model runs on {batch.hidden_states.device}, but its experts were sharded on "
                f"{layer.device}: pass `device` to shard_experts instead of moving it afterwards"
            )
        output = self._exchange(index, batch).to(batch.hidden_states.dtype)
        return inference_only(output, *batch, *experts.parameters())

    def _exchange(
        self, index: int, batch: Batch, shared_batch: tuple[int, int] | None = None
    ) -> torch.Tensor:
        tokens, top_k = batch.topk_ids.shape
        request, output = _Request(index, top_k, tokens, shared_batch), None
        while output is None:
            _, output = self._step(request, batch)
        return output

    def _meet(self, note: object) -> list[Any]:
        try:
            notes = allgather(self._comm, "meeting before an MoE layer", note, self._timeout_sec)
        except SetupError as error:
            lost = SetupError(error.reason, _LOST_REMEDY)
            lost.rank_lost = True
            raise lost from error.__cause__
        if _RECOVERING in notes:
            raise RuntimeError(
                f"rank {notes.index(_RECOVERING)} is recovering from an error, so all ranks must "
                "call recover"
            )
        return notes

    @torch.no_grad()
    def _step(
        self, request: _Request | None, batch: Batch | None
    ) -> tuple[_Request | None, torch.Tensor | None]:
        """Serve the earliest request of any rank. Returns it, and the output if it was ours."""
        self._unusable_because = _FAILED  # Stays if anything below raises.
        watched = range(len(self._layers)) if request is None else [request.layer]
        notes = self._meet((request, [it for it in watched if self._layers[it].is_stale()]))
        requests = [it for it, _ in notes if it is not None]
        first, output = min(requests, default=None, key=lambda it: it[:2]), None
        if first is not None:
            if self._model is None:
                _require_lockstep(requests)
            layer = self._layers[first.layer]
            is_stale = any(first.layer in stale for _, stale in notes)
            if any(it.layer != first.layer for it in requests):  # They watched another.
                is_stale = any(self._meet(layer.is_stale()))
            most_tokens = max(it.tokens for it in requests if it[:2] == first[:2])
            with own_arithmetic(layer.experts.down_proj.device):
                if is_stale or first.top_k > layer.top_k:
                    layer.build(self._comm, first.top_k)
                if batch is not None and request is not None and request[:2] == first[:2]:
                    output = layer.exchange(batch, most_tokens)
                else:
                    layer.exchange(layer.empty_batch(first.top_k), most_tokens)
        self._unusable_because = None
        return first, output


def _require_lockstep(requests: list[_Request]) -> None:
    """When transformers has sharded a model, a layer's weights are at hand only in its own call."""
    tokens_by_group: dict[int, int] = {}
    for rank, it in enumerate(requests):
        if it.layer != requests[0].layer:
            raise PeerMismatchError(
                f"rank 0 is in MoE layer {requests[0].layer}, and rank {rank} in {it.layer}: all "
                "ranks must call the model equally often"
            )
        group, tokens = it.shared_batch or (rank, 0)
        if tokens_by_group.setdefault(group, tokens) != tokens:
            raise PeerMismatchError(
                f"rank {rank} has {tokens} tokens, and another rank of its tensor-parallel group "
                f"has {tokens_by_group[group]}: they must pass the same batch"
            )
