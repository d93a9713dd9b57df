"""Keeps the ranks of a sharded model in step.

Before each MoE layer the ranks meet, and tell each other which layer they wait at and with how many
tokens. All then serve the earliest such layer, in as many rounds as the largest batch needs; a rank
with nothing for that layer sends zero tokens. A rank that recovers says so in the same meeting,
which stops the others wherever they are. So does one whose weights were replaced, since all must
then build that layer anew.

A compiled graph asks for all its layers in one meeting, each with a round of the full capacity.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend, PeerMismatchError, SetupError
from mnnvl_memory.comm import as_comm
from mnnvl_memory.domains import find_domains
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.operators import inference_only
from mnnvl_memory.votes import allgather

from ._layers import Batch, ShardedLayer, sharded_experts
from ._saving import save_whole

_FAILED = "an earlier exchange failed, so all ranks must call recover"
_DESTROYED = "they were destroyed"
_ASLEEP = "their workspaces are freed, so all ranks must call checkpoint_restore"
_RECOVERING = "recovering"
_COMPILING = "compiling"
_LONGEST_COMPILATION_SEC = 1800.0
_LOST_REMEDY = (
    "Find the rank that has stopped or died, or raise MNNVL_TIMEOUT_SEC if it is only slow. To go "
    "on, all ranks call recover with a new communicator."
)
_NOT_ALL_RANKS = (
    "an MoE layer has a gradient only if all ranks were in that layer together and needed one, "
    "outside of `serving`"
)
_NOT_TRAINING = "experts that transformers has sharded are for inference until model.train()"
#: From the largest batch of any rank, and whether all ranks need a gradient.
_Run = Callable[[int, bool], Any]


class _Request(NamedTuple):
    is_graph: bool
    #: Each layer's index, and the top-k of its call.
    calls: tuple[tuple[int, int], ...]
    tokens: int
    #: Under tensor parallelism: the group's first rank, and the tokens that the group shares out.
    shared_batch: tuple[int, int] | None = None
    needs_gradient: bool = False

    @property
    def work(self) -> tuple[Any, ...]:
        """Equal for requests that are served together. The least is served first."""
        return self.is_graph, self.calls


class ShardedExperts:
    """The expert-parallel state of a model. `shard_experts` returns it, and `of` finds it."""

    def __init__(self, comm: CommBackend, layers: list[ShardedLayer], timeout_sec: float) -> None:
        self._comm, self._layers, self._timeout_sec = comm, layers, timeout_sec
        #: Unless transformers has sharded it.
        self._model: nn.Module | None = None
        self._is_serving = self._is_in_compiled_call = self._awaits_compilation = False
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
        if self._unusable_because in (_DESTROYED, _ASLEEP):
            raise RuntimeError(f"the sharded experts cannot recover: {self._unusable_because}")
        comm = self._comm if comm_backend is None else as_comm(comm_backend)
        self._unusable_because = _FAILED
        while any(it != _RECOVERING for it in allgather(comm, "recovering", _RECOVERING)):
            pass
        for runner in self._runners():
            runner.recover(range(comm.Get_size()), comm)
        in_graphs = [it for it in self._layers if self._model is not None and it.suits_graphs]
        if in_graphs and find_domains(comm, in_graphs[0].device).count > 1:
            for layer in in_graphs:  # The network between the domains is a new one.
                layer.outdate_graphs()
        self._comm, self._unusable_because = comm, None

    def checkpoint_prepare(self) -> None:
        """Free the workspaces' physical memory, but not the weights. Collective and repeatable."""
        if self._unusable_because not in (None, _ASLEEP):
            raise RuntimeError(f"the sharded experts cannot sleep: {self._unusable_because}")
        self._unusable_because = _FAILED
        for runner in self._runners():
            runner.checkpoint_prepare()
        self._unusable_because = _ASLEEP

    def checkpoint_restore(
        self, comm_backend: CommBackend | dist.ProcessGroup | None = None
    ) -> None:
        """Undo `checkpoint_prepare`. Captured graphs stay valid. Collective and repeatable.

        `comm_backend` holds the same ranks. It is needed only if the old one is gone.
        """
        if self._unusable_because is _ASLEEP:
            comm = self._comm if comm_backend is None else as_comm(comm_backend)
            for runner in self._runners():
                runner.checkpoint_restore(comm)
            self._comm, self._unusable_because = comm, None

    def rows_by_rank(self) -> list[int]:
        """The picks that each rank's experts have served in all layers. Collective.

        A recovery, or replacing a layer's weights, starts its count again.
        """
        if self._unusable_because:
            raise RuntimeError(f"the sharded experts have no load: {self._unusable_because}")
        return torch.stack([it.rows_by_rank(self._comm) for it in self._layers]).sum(0).tolist()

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
            self._check_rounds()
            self._unusable_because = None

    def _require_usable(self) -> None:
        if self._unusable_because:
            raise RuntimeError(f"the sharded experts cannot run: {self._unusable_because}")

    def _forward(self, index: int, experts: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._require_usable()
        if kwargs:
            args = inspect.signature(type(experts).forward).bind(experts, *args, **kwargs).args[1:]
        batch, layer = Batch(*args), self._layers[index]
        if batch.hidden_states.device != layer.device:
            raise ValueError(
                f"the model runs on {batch.hidden_states.device}, but its experts were sharded on "
                f"{layer.device}: pass `device` to shard_experts instead of moving it afterwards"
            )
        if layer.shared_term is not None:
            batch = Batch(*batch[:3], layer.shared_term.weights_for(batch.hidden_states))
        tokens, top_k = batch.topk_ids.shape
        is_captured = self._is_in_compiled_call and not torch.is_grad_enabled()
        if not is_dynamo_compiling():
            output = self._exchange(index, batch)
        elif is_captured and layer.suits_graphs and tokens <= layer.capacity:
            output = sharded_experts(*layer.in_fixed_dtypes(batch), layer.build_name, top_k)
        else:
            output = torch.compiler.disable(self._exchange)(index, batch)
        return output.to(batch.hidden_states.dtype)

    def _exchange(
        self, index: int, batch: Batch, shared_batch: tuple[int, int] | None = None
    ) -> torch.Tensor:
        (tokens, top_k), layer = batch.topk_ids.shape, self._layers[index]
        inputs = [it for it in (*batch, *layer.experts.parameters()) if it is not None]
        needs_gradient = torch.is_grad_enabled() and any(it.requires_grad for it in inputs)

        def run(most_tokens: int, has_gradient: bool) -> torch.Tensor:
            with torch.set_grad_enabled(has_gradient), own_arithmetic(layer.device):
                return layer.exchange(batch, most_tokens)

        # Ranks that serve each other are not in step, so their backward passes could not be.
        can_train = layer.can_have_gradient and not self._is_serving
        calls = ((index, top_k),)
        request = _Request(False, calls, tokens, shared_batch, needs_gradient and can_train)
        output: torch.Tensor = self._wait_and_run(request, run)
        if output.requires_grad:
            # Activation checkpointing stops its second pass at the last tensor that is saved. This
            # one keeps that from happening between two rounds.
            return output * output.new_ones(())
        reason = _NOT_ALL_RANKS if layer.can_have_gradient else _NOT_TRAINING
        return inference_only(output, *inputs, reason=reason)

    def _run_graph(self, calls: tuple[tuple[int, int], ...], run: Callable[[], Any]) -> Any:
        return self._wait_and_run(_Request(True, calls, self._layers[0].capacity), lambda *_: run())

    def _wait_and_run(self, request: _Request, run: _Run) -> Any:
        """`run`, once it is the turn of `request`."""
        while True:
            work, output = self._step(request, run)
            if work == request.work:
                return output

    def _announce_compilation(self) -> None:
        """The next meeting waits for this rank much longer than the timeout."""
        if self._unusable_because is None:
            self._unusable_because = _FAILED
            self._meet(_COMPILING)
            self._unusable_because = None

    def _meet(self, note: object) -> list[Any]:
        if self._comm.Get_size() == 1:
            return [note]
        timeout_sec = self._timeout_sec + self._awaits_compilation * _LONGEST_COMPILATION_SEC
        try:
            notes = allgather(self._comm, "meeting before an MoE layer", note, timeout_sec)
        except SetupError as error:
            lost = SetupError(error.reason, _LOST_REMEDY)
            lost.rank_lost = True
            raise lost from error.__cause__
        if _RECOVERING in notes:
            raise RuntimeError(
                f"rank {notes.index(_RECOVERING)} is recovering from an error, so all ranks must "
                "call recover"
            )
        self._awaits_compilation = _COMPILING in notes
        return notes

    def _step(self, request: _Request | None, run: _Run | None) -> tuple[Any, Any]:
        """Serve the first request of any rank. Returns its work, and the result if it was ours."""
        self._unusable_because = _FAILED  # Stays if anything below raises.
        watched = range(len(self._layers)) if request is None else dict(request.calls)
        note = request, self._stale_among(watched)
        while _COMPILING in (notes := self._meet(note)):
            pass
        requests = [it for it, _ in notes if it is not None]
        if not requests:
            self._unusable_because = None
            return None, None
        if self._model is None:
            _require_lockstep(requests)
        first, output = min(requests, key=lambda it: it.work), None
        stale = {index for _, found in notes for index in found}
        if any(it.calls != first.calls for it in requests):  # They watched other layers.
            stale = set().union(*self._meet(self._stale_among(dict(first.calls))))
        for index, top_k in first.calls:
            layer = self._layers[index]
            if index in stale or top_k > layer.top_k:
                with torch.no_grad(), own_arithmetic(layer.experts.down_proj.device):
                    layer.build(self._comm, top_k)
                stale.discard(index)
        most_tokens = max(it.tokens for it in requests if it.work == first.work)
        if run is not None and request is not None and request.work == first.work:
            if first.is_graph:
                self._check_rounds()
            alike = [it for it in requests if it.work == first.work and it.needs_gradient]
            output = run(most_tokens, len(alike) == len(notes))
        else:
            for layer, top_k in ((self._layers[index], k) for index, k in first.calls):
                with torch.no_grad(), own_arithmetic(layer.device):
                    layer.exchange(layer.empty_batch(top_k), most_tokens)
        self._unusable_because = None
        return first.work, output

    def _stale_among(self, indices: Iterable[int]) -> list[int]:
        return [it for it in indices if self._layers[it].is_stale()]

    def _check_rounds(self) -> None:
        """On a GPU, only a later eager call would notice a fault."""
        for runner in self._runners():
            runner.check()


def _require_lockstep(requests: list[_Request]) -> None:
    """When transformers has sharded a model, a layer's weights are at hand only in its own call."""
    tokens_by_group: dict[int, int] = {}
    for rank, it in enumerate(requests):
        if (layer := it.calls[0][0]) != (first := requests[0].calls[0][0]):
            raise PeerMismatchError(
                f"rank 0 is in MoE layer {first}, and rank {rank} in {layer}: all ranks must call "
                "the model equally often"
            )
        group, tokens = it.shared_batch or (rank, 0)
        if tokens_by_group.setdefault(group, tokens) != tokens:
            raise PeerMismatchError(
                f"rank {rank} has {tokens} tokens, and another rank of its tensor-parallel group "
                f"has {tokens_by_group[group]}: they must pass the same batch"
            )
