"""`MoELayer`: its creation, its calls, and the collective steps that change its placement.

Weights change only while the layer is marked as failed, on the host and on the device, and the
mark goes only after a vote that every rank has finished. So a rank that computes anything but NaN
knows that all ranks have one placement.
"""

from __future__ import annotations

import dataclasses
import logging
import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend, NoSharedMemoryError, SetupError, nvtx
from mnnvl_memory.comm import as_comm, process_group_of, resolve_comm
from mnnvl_memory.devices import resolve_device
from mnnvl_memory.operators import TOKEN, define, inference_only, new_handle, owner_of
from mnnvl_memory.settings import whole_number
from mnnvl_memory.votes import bounded, gather, require_equal, vote
from moe_a2a import ExpertPlacement
from moe_a2a.experts import Activation, Experts, ExpertSpec, MoEWeightPack, Routes
from moe_a2a.tensors import check_device, check_rows

from .._backends.front import Front
from .._checks import check_ids, check_weights, round_size
from .._create import create_communication
from .._params import BootstrapConfig, MoEEpCommParams, QuantFormat, as_quant_format
from .._registry import AUTO, backend_named, communication_backend_name
from . import one_launch, portable
from .one_launch import OneLaunch
from .placement import EMPTY, SlotPlacement, place_experts, shares_by_expert, with_room_for
from .slots import Slots, delivered, finish_stream, moves_between

logger = logging.getLogger(__name__)

# The layers that share each workspace. A recovery of one changes the ranks of all.
_layers_in: weakref.WeakKeyDictionary[object, weakref.WeakSet[MoELayer]]
_layers_in = weakref.WeakKeyDictionary()


class _Member(NamedTuple):
    """What a rank tells the others when it creates a layer or recovers one."""

    rank: int
    #: The layer's name on all ranks, or a proposal from a rank that is new.
    name: str
    is_new: bool
    held: tuple[int, ...]
    shares: tuple[float, ...]
    #: Why it does not run the one-launch kernel; empty if it does, or can.
    obstacle: str
    #: None from a rank that is new.
    active_ranks: tuple[int, ...] | None = None
    can_load: bool = False
    allows_missing: bool = True


class MoELayer:
    """An expert-parallel layer of SwiGLU experts: `layer(x, topk_ids, topk_weights)`. Collective.

    An expert computes `w2 · (gate · sigmoid(alpha · gate) · (up + beta))`. A rank that replaces a
    lost one creates its layer while the others call `recover`.

    Args:
        weights: This rank's experts, `ExpertPlacement(num_experts, world_size).experts_of(rank)`.
            Without `redundant_experts` the layer reads these very tensors in every call.
        backend: "one_launch" for a single kernel, which needs Hopper and block-FP8 weights; or an
            exchange to put around two GEMMs, with its `options`, as for `create_communication`.
            "auto" is the kernel wherever it can run.
        activation_clamp: Cuts `gate` from above, and `up` from both sides.
        redundant_experts: Slots, over all ranks, for more copies of experts. The layer then keeps
            the weights in memory of its own, and can `rebalance`.
    """

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        weights: MoEWeightPack,
        backend: Any = AUTO,
        *,
        activation_clamp: float | None = None,
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        redundant_experts: int = 0,
        **options: Any,
    ) -> None:
        self.bootstrap, self.params = bootstrap, params
        self._backend, self._options = backend, options
        self._handle = new_handle(self)
        self._failure = ""
        comm = self._option("comm_backend")
        comm = resolve_comm(bootstrap.world_size, comm, bootstrap.process_group)

        def prepare() -> _Member:
            activation = Activation.of(
                "swiglu", activation_clamp, activation_alpha, activation_beta
            )
            spare = whole_number("redundant_experts", redundant_experts, 0, 1 << 20)
            self._load(weights, activation, spare)
            held = tuple(self._slots.held)
            shares = tuple(float(it != EMPTY) for it in held)
            return _Member(bootstrap.rank, uuid.uuid4().hex, True, held, shares, self._obstacle)

        members = self._meet(comm, "creating the MoE layer", prepare)
        self._name = next((it for it in members if not it.is_new), members[0]).name
        self._placement = self._placement_after(members)
        self._obstacle = next(filter(None, (it.obstacle for it in members)), "")
        #: What carries the rows: see its `backend_name`. Leave its rounds to the layer.
        self.exchange = self._create_exchange(comm)
        try:
            _layers_in.setdefault(self.exchange._workspace, weakref.WeakSet()).add(self)
            if not all(it.is_new for it in members):
                self._resume(comm, members, self._placement, None)
            elif self._routes is not None:
                self.rebalance()
        except BaseException:
            self.exchange.destroy()
            raise

    @nvtx.annotate
    def __call__(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        runtime_max_tokens_per_rank: int | None = None,
    ) -> Tensor:
        """For each row of the BF16 `x`, the weighted sum of its experts' outputs. Collective.

        An id that names no expert adds nothing. `runtime_max_tokens_per_rank` (default: the
        capacity) bounds every rank's token count, and is equal on all ranks, as is the top-k.
        """
        given = x.detach(), topk_ids, topk_weights.detach(), runtime_max_tokens_per_rank
        if is_dynamo_compiling():
            output = _moe_layer(*given, self._handle, TOKEN)
        else:
            output = self._forward(*given)
        return inference_only(output, x, topk_weights, self._stands_for_weights)

    @property
    def placement(self) -> SlotPlacement:
        """Which slot holds which expert now. It is the same on all ranks."""
        return self._placement

    def expert_load(self) -> Tensor:
        """The picks that each slot has served since the last rebalance or recovery. Collective.

        The result is int64 `[ranks, slots]` on the CPU, with zeros where a rank has fewer slots.
        """
        return self._gather_load("gathering the load")[0]

    def rebalance(self) -> SlotPlacement:
        """Move to `place_experts` of the load so far, and return that placement. Collective.

        Captured graphs follow. If it raises, either nothing has changed or the layer has failed.
        """
        if self._routes is None:
            raise ValueError("rebalance needs a layer that was created with redundant_experts")
        by_slot, members = self._gather_load("rebalancing")
        comm, old = self.exchange._workspace.comm, self._placement
        load = [0] * self.params.num_experts
        for held, picks in zip(old.experts, by_slot.tolist(), strict=True):
            for expert, count in zip(held, picks, strict=False):
                load[expert] += count * (expert != EMPTY)
        # One rank's result serves all, whose Pythons may round sums differently.
        is_first = comm.Get_rank() == 0
        new = gather(comm, "planning", lambda: place_experts(load, old) if is_first else old)[0]
        moves = moves_between(old, new)

        with delivered(comm, members, self._slots, moves) as inbox:

            def take_weights() -> None:
                for move in moves:
                    if move.target == self.bootstrap.rank:
                        self._slots.write(move.slot, move.expert, inbox.parts(move.turn))
                inbox.close()

            self._fail("a rebalance was left unfinished")
            vote(comm, "stopping the layer", lambda: finish_stream(self.device))
            self._switch_to(comm, new, take_weights)
        return new

    def recover(
        self,
        active_ranks: Iterable[int],
        comm_backend: CommBackend | dist.ProcessGroup,
        *,
        load_expert: Callable[[int], MoEWeightPack] | None = None,
        allow_missing: bool = False,
    ) -> None:
        """Start afresh with `active_ranks`, over a communicator of exactly those. Collective.

        Picks go to the copies that these ranks hold, in captured graphs too. Recover every layer,
        in the same order on all ranks. If an expert is left with no copy, a `SetupError` names it
        and nothing has changed.

        Args:
            load_expert: Gives one expert's weights, as a pack of one on any device. It is called
                for the experts that have no copy, on the ranks that have slots to spare.
            allow_missing: Go on without the experts that are still missing: their picks add zero.
        """
        comm = as_comm(comm_backend)

        def describe() -> _Member:
            self.exchange._workspace  # noqa: B018 (it raises if the layer is destroyed)
            rank, held = self.bootstrap.rank, tuple(self._slots.held)
            served = dict(zip(*(it[rank] for it in self._placement), strict=True))
            shares = tuple(served.get(it, 0.0) for it in held)
            ranks = tuple(sorted({int(it) for it in active_ranks}))
            choices = load_expert is not None, bool(allow_missing)
            return _Member(rank, self._name, False, held, shares, self._obstacle, ranks, *choices)

        members = self._meet(comm, "recovering the MoE layer", describe)
        placement = self._placement_after(members)
        if any(it.is_new for it in members):
            # A new rank gets its workspace by a creation, in which all must take part.
            self._create_exchange(comm).destroy()
        self._resume(comm, members, placement, load_expert)

    def checkpoint_prepare(self) -> None:
        """Free the exchange's physical memory, but not the weights. Collective."""
        self.exchange.checkpoint_prepare()

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        """Undo `checkpoint_prepare`. Graphs captured before it replay correctly. Collective."""
        self.exchange.checkpoint_restore(comm_backend)

    def check(self) -> None:
        """Raise the error of a call that has failed. It does not wait for the stream."""
        self.exchange.check()
        if self._failure:
            raise RuntimeError(f"{self._failure}: all ranks must call recover on this layer")

    def destroy(self) -> None:
        """Let go of the workspace and the weights. Repeatable, and never waits for a lost rank."""
        for layers in list(_layers_in.values()):
            layers.discard(self)
        self.exchange.destroy()
        self._failure = ""
        for name in ("_slots", "_experts"):
            vars(self).pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def _option(self, name: str) -> Any:
        config = self._options.get("config", self._backend)
        return self._options.get(name, getattr(config, name, None))

    def _load(self, weights: MoEWeightPack, activation: Activation, spare: int) -> None:
        """Check the arguments and set up all that is local, kernels included."""
        params, ranks, rank = self.params, self.bootstrap.world_size, self.bootstrap.rank
        self.device = resolve_device(getattr(self.bootstrap, "device", None))
        #: The experts whose weights this rank was given.
        self.local_experts = ExpertPlacement(params.num_experts, ranks).experts_of(rank)
        self._spec = spec = ExpertSpec.of(
            weights,
            params.hidden_size,
            activation,
            row_format=_rows_asked_for(params),
        )
        tensors = spec.check(weights, len(self.local_experts))
        for name, tensor in tensors.items():
            check_device(name, tensor, self.device)
        backend = communication_backend_name(self._backend)
        if str(backend).lower() == one_launch.NAME:
            backend = one_launch.NAME
        elif backend != AUTO and not issubclass(backend_named(self._backend), Front):
            raise ValueError(f"an MoELayer needs one of this package's backends, not {backend}")
        self._settings = {
            **spec.settings(),
            **{it: getattr(params, it) for it in ("num_experts", "top_k", "max_tokens_per_rank")},
            **{"world_size": ranks, "redundant_experts": spare, "backend": backend},
        }
        # A backward pass must not pass the weights by in silence.
        needs_gradient = weights.w13.requires_grad or weights.w2.requires_grad
        with torch.inference_mode(False):
            self._stands_for_weights = torch.empty(0, requires_grad=needs_gradient)

        self._slot_ids = ExpertPlacement(params.num_experts + spare, ranks)
        count = len(self._slot_ids.experts_of(rank)) if spare else None
        self._slots = Slots(tensors, self.local_experts, count)
        self._routes = Routes(params.num_experts, rank, self.device) if spare else None
        self._round = portable.exchange_params(params, spec, self._slot_ids.num_experts, ranks)
        most_rows = ranks * self._round.max_tokens_per_rank * params.top_k
        held = dict(zip(tensors, self._slots.tensors, strict=True))
        self._experts = Experts(spec, held, most_rows)
        self._obstacle = one_launch.obstacle(
            backend, self._options, self._round, ranks, self._experts
        )

    def _meet(self, comm: CommBackend, step: str, describe: Callable[[], _Member]) -> list[_Member]:
        """The first steps of a creation and of a recovery, which can thus meet each other."""
        members = gather(comm, step, describe)
        require_equal(comm, "the MoE layer", self._settings)
        present = tuple(sorted(it.rank for it in members))
        _require_one_layer(it.name for it in members if not it.is_new)
        asked = {it.active_ranks for it in members if it.active_ranks is not None}
        for wanted in asked - {present}:
            raise ValueError(f"the communicator holds ranks {list(present)}, not {list(wanted)}")
        everyone = list(range(self.bootstrap.world_size))
        if any(it.is_new for it in members) and [it.rank for it in members] != everyone:
            raise ValueError(
                f"a layer is created with all of ranks {everyone} in order, but the communicator "
                f"holds {[it.rank for it in members]}"
            )
        if any(not it.is_new and not it.obstacle for it in members):
            for it in (it for it in members if it.obstacle):
                raise ValueError(f"rank {it.rank} cannot join a one-launch layer: {it.obstacle}")
        return members

    def _create_exchange(self, comm: CommBackend) -> Front[Any] | OneLaunch:
        if not self._obstacle:
            options = {name: it for name, it in self._options.items() if it is not None}
            try:
                return OneLaunch(comm, self._round, self._experts, self._routes, options)
            except NoSharedMemoryError as refusal:
                if self._settings["backend"] != AUTO:
                    raise
                self._obstacle = str(refusal)
        logger.debug("the layer does not take one launch: %s", self._obstacle)
        vote(comm, "loading the experts' kernels", self._experts.load_kernels)
        group = process_group_of(comm) or self.bootstrap.process_group
        bootstrap = dataclasses.replace(self.bootstrap, process_group=group)
        # Only layers share it, since they must know of every change to its ranks.
        name = f"MoELayer {self._option('workspace_name') or ''}".rstrip()
        options = self._options | {"comm_backend": comm, "workspace_name": name}
        exchange = create_communication(bootstrap, self._round, self._backend, **options)
        assert isinstance(exchange, Front)
        exchange._warns_of_lost_experts = False
        return exchange

    def _placement_after(self, members: list[_Member]) -> SlotPlacement:
        """What the members hold, and what they can load. It raises on all of them, or on none."""
        by_rank = {it.rank: it for it in members}
        everyone = [by_rank.get(rank) for rank in range(self.bootstrap.world_size)]
        found = SlotPlacement(
            tuple(it.held if it else () for it in everyone),
            tuple(it.shares if it else () for it in everyone),
        )
        loaders = [it.rank for it in members if it.can_load and self._routes is not None]
        placement = with_room_for(self._missing_in(found), found, loaders)
        if (missing := self._missing_in(placement)) and not all(m.allows_missing for m in members):
            can_load = any(it.can_load for it in members)
            raise SetupError(
                f"experts {missing} have no copy on ranks {sorted(by_rank)}"
                + ", and there are too few spare slots to load them" * can_load,
                ("Bring a replacement rank" if can_load else "Pass load_expert")
                + ", or go on without them by allow_missing=True.",
            )
        return placement

    def _missing_in(self, placement: SlotPlacement) -> list[int]:
        return sorted(set(range(self.params.num_experts)).difference(*placement.experts))

    def _resume(
        self,
        comm: CommBackend,
        members: list[_Member],
        placement: SlotPlacement,
        load_expert: Callable[[int], MoEWeightPack] | None,
    ) -> None:
        ranks = tuple(sorted(it.rank for it in members))
        self._fail("a recovery was left unfinished")
        if ranks != self.exchange._workspace.connected_ranks:
            for layer in _layers_in[self.exchange._workspace]:
                layer._fail("a layer that shares the workspace has recovered with other ranks")
        self.exchange.recover(ranks, comm)

        def load_missing() -> None:
            for slot, expert in enumerate(placement.experts[self.bootstrap.rank]):
                if expert != self._slots.held[slot]:
                    assert load_expert is not None
                    tensors = self._spec.check(load_expert(expert), 1).values()
                    self._slots.write(slot, expert, [it[0] for it in tensors])

        self._switch_to(comm, placement, load_missing)

    def _switch_to(
        self, comm: CommBackend, placement: SlotPlacement, fill_slots: Callable[[], None]
    ) -> None:
        """End the failure, if `fill_slots` succeeds on every rank."""

        def switch() -> None:
            fill_slots()
            self._placement = placement
            if self._routes is not None:
                self._routes.write(self._shares_by_slot(placement))
            self._experts.load.zero_()
            finish_stream(self.device)

        vote(comm, "placing the experts", switch)
        self._experts.set_trusted(True)
        finish_stream(self.device)  # The next round may be on another stream.
        self._failure = ""

    def _shares_by_slot(self, placement: SlotPlacement) -> list[dict[int, float]]:
        shares = shares_by_expert(placement)
        return [
            {
                self._slot_ids.experts_of(rank)[placement.experts[rank].index(expert)]: share
                for rank, share in shares.get(expert, {}).items()
            }
            for expert in range(self.params.num_experts)
        ]

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or cause
        self._experts.set_trusted(False)

    def _gather_load(self, step: str) -> tuple[Tensor, list[int]]:
        """`expert_load`, and the communicator's ranks as the layer numbers them."""

        def read() -> tuple[str, int, list[int]]:
            if self.device.type == "cuda":  # Rounds may be queued on any stream.
                bounded("finishing queued work", lambda: torch.cuda.synchronize(self.device))
            self.check()
            return self._name, self.bootstrap.rank, self._experts.load.tolist()

        names, members, loads = zip(*gather(self.exchange._workspace.comm, step, read), strict=True)
        _require_one_layer(names)
        shape = self.bootstrap.world_size, len(self._slot_ids.experts_of(0))
        table = torch.zeros(shape, dtype=torch.int64, device="cpu")
        for rank, load in zip(members, loads, strict=True):
            table[rank, : len(load)] = table.new_tensor(load)
        return table, list(members)

    def _forward(self, x: Tensor, ids: Tensor, weights: Tensor, rows: int | None) -> Tensor:
        self.exchange._workspace.ready()
        self.check()
        params, most_tokens = self.params, round_size(self.params, rows)
        check_rows("x", x, None, self.device)
        if (x.dtype, x.shape[1]) != (torch.bfloat16, params.hidden_size):
            raise ValueError(
                f"x must be bfloat16 [tokens, {params.hidden_size}], not {x.dtype} {list(x.shape)}"
            )
        if len(x) > most_tokens:
            raise ValueError(f"{len(x)} tokens exceed this call's maximum of {most_tokens} a rank")
        check_ids(params, ids, len(x), self.device)
        check_weights(weights, len(x), ids.shape[1], self.device)
        try:
            if isinstance(self.exchange, OneLaunch):
                return self.exchange.forward(x, ids, weights, most_tokens)
            parts = self.exchange, self._experts, self._routes
            return portable.forward(*parts, x, ids, weights, most_tokens)
        except BaseException:
            self.exchange._workspace.fail("a call of an MoELayer was left unfinished")
            raise


def _rows_asked_for(params: MoEEpCommParams) -> str | None:
    if params.token_dtype != torch.bfloat16:
        raise ValueError(f"an MoELayer takes bfloat16 tokens, but params.dtype is {params.dtype}")
    if params.dispatch_format is None:
        return None
    asked = as_quant_format(params.dispatch_format)
    return "block_fp8" if asked == QuantFormat.DeepSeekFp8 else asked.name.lower()


def _require_one_layer(names: Iterable[str]) -> None:
    if len(set(names)) > 1:
        raise ValueError("the ranks called different layers: all must take them in one order")


@define("ep_backends::moe_layer", fake=lambda x, *_: x.new_empty(x.shape))
def _moe_layer(
    x: Tensor, ids: Tensor, weights: Tensor, rows: int | None, handle: Tensor, token: Tensor
) -> Tensor:
    output: Tensor = owner_of(handle)._forward(x, ids, weights, rows)
    return output
