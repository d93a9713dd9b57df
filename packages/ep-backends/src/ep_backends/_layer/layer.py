"""`MoELayer`: the public class, and its call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend, nvtx
from mnnvl_memory.comm import as_comm, resolve_comm
from mnnvl_memory.operators import TOKEN, define, detached, new_handle, owner_of
from moe_a2a.experts import Activation, MoEWeightPack
from moe_a2a.tensors import check_device, check_output, check_rows, overlap

from .._backends.owner import label_of
from .._checks import check_ids, check_weights, round_size
from .._params import BootstrapConfig, MoEEpCommParams
from .._registry import AUTO
from .choice import PathChoice
from .given import GivenWeights
from .gradients import BackwardPass
from .local import LocalExperts, tensors_of
from .meeting import Meeting, Member, meet
from .membership import Membership, newcomer
from .placement import SlotPlacement


class MoELayer:
    """An expert-parallel layer: `layer(x, topk_ids, topk_weights)`. Collective.

    An expert computes `w2 · activation(gate, up)`. A rank that replaces a lost one creates its
    layer while the others call `recover`.

    Args:
        weights: This rank's experts, `ExpertPlacement(num_experts, world_size).experts_of(rank)`.
            Without `redundant_experts` the layer reads these very tensors in every call. To
            give it others, call `update_weights`.
        backend: "one_launch" for a single kernel, which needs Hopper and sizes that divide by 64;
            or an exchange to put around two GEMMs, with its `options`, as for
            `create_communication`. "auto" is the kernel wherever it can run.
        activation: "swiglu" is `gate · sigmoid(alpha · gate) · (up + beta)`. "geglu" is
            `gelu(gate) · up`, in GELU's tanh form. "situ" is `alpha · tanh(gate / alpha) ·
            sigmoid(gate) · beta · tanh(up / beta)`. "relu2" is `max(up, 0)²`, with no gate.
        activation_clamp: For "swiglu": cuts `gate` from above, and `up` from both sides.
        shared_expert: A pack of one expert, which every token passes and every rank holds. It has
            the layer's activation, and a width and a format of its own.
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
        activation: str = "swiglu",
        activation_clamp: float | None = None,
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        shared_expert: MoEWeightPack | None = None,
        redundant_experts: int = 0,
        **options: Any,
    ) -> None:
        self.bootstrap, self.params = bootstrap, params
        self._choice = choice = PathChoice(backend, options)
        self._handle = new_handle(self)
        comm = choice.option("comm_backend")
        comm = resolve_comm(bootstrap.world_size, comm, bootstrap.process_group)

        def prepare() -> Member:
            function = Activation.of(
                activation, activation_clamp, activation_alpha, activation_beta
            )
            self._local = LocalExperts(
                bootstrap, params, weights, shared_expert, function, redundant_experts
            )
            self._given = GivenWeights(tensors_of(weights, shared_expert), self._local.tensors)
            choice.consider(self._local)
            return newcomer(self._local, choice.obstacle)

        meeting = self._meet(comm, "creating the MoE layer", prepare)
        self.device = self._local.device
        #: The experts whose weights this rank was given.
        self.local_experts = self._local.own_experts
        self._has_spare_slots = self._local.routes is not None
        self._label = label_of(meeting.name)

        choice.obstacle = next(filter(None, (it.obstacle for it in meeting.members)), "")
        self._path = choice.create(comm, bootstrap, self._local)
        self._owner = self._path.owner
        #: What carries the rows: see its `backend_name`. Leave its rounds to the layer.
        self.exchange = self._path.carrier
        given = tensors_of(weights, shared_expert)
        self._backward = BackwardPass(
            self._local, given, self._owner, choice, bootstrap, self._label
        )
        try:
            self._membership = Membership(self._local, self._owner, meeting)
        except BaseException:
            self._path.destroy()
            raise

    @nvtx.annotate
    def __call__(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        shared_weights: Tensor | None = None,
        output: Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
    ) -> Tensor:
        """For each row of the BF16 `x`, the weighted sum of its experts' outputs. Collective.

        An id that names no expert adds nothing. `runtime_max_tokens_per_rank` (default: the
        capacity) bounds every rank's token count, and is equal on all ranks, as is the top-k.

        Args:
            shared_weights: `[tokens]` or `[tokens, 1]`: multiplies the shared expert's output.
            output: A contiguous tensor like `x`, which takes the result. It may be `x`.
        """
        rows = runtime_max_tokens_per_rank
        if getattr(x, "dtype", None) is torch.float32 and torch.is_autocast_enabled(x.device.type):
            x = x.bfloat16()
        if is_dynamo_compiling():
            given = x.detach(), topk_ids, topk_weights.detach(), detached(shared_weights), rows
            result = _moe_layer(*given, self._handle, TOKEN)
            if output is not None:
                check_output("output", output, x.shape, x.dtype, x.device)
                output.detach().copy_(result)
        else:
            result = self._forward(x, topk_ids, topk_weights, shared_weights, rows, output)
        result = result if output is None else output
        if not torch.is_grad_enabled():
            return result
        most_tokens = self.params.max_tokens_per_rank if rows is None else rows
        inputs = x, topk_ids, topk_weights, shared_weights
        return self._backward.tie(result, inputs, most_tokens, is_given=output is not None)

    @property
    def placement(self) -> SlotPlacement:
        """Which slot holds which expert now. It is the same on all ranks."""
        return self._membership.placement

    @property
    def weights_changed(self) -> bool:
        """Whether calls raise until `update_weights`, because of a change to this rank's tensors.

        That is a tensor that was rebound or, with `redundant_experts`, changed in place.
        """
        return not self._owner.is_destroyed and bool(self._given.change())

    def update_weights(
        self,
        weights: MoEWeightPack,
        *,
        shared_expert: MoEWeightPack | None = None,
        load_expert: Callable[[int], MoEWeightPack] | None = None,
    ) -> None:
        """Copy new weights into every slot that holds their experts. Collective.

        The placement stays, and captured graphs follow. If it raises, either nothing has changed or
        the layer has failed, and after `recover` all ranks have the old weights or all the new.

        Args:
            weights: This rank's own experts, as at creation, on any device. If they are the tensors
                given then, and have been rebound, they are pointed back at the layer's memory,
                whose earlier values are lost: keep a clone of those, not an alias.
            shared_expert: New weights for it, given on all ranks or on none.
            load_expert: As in `recover`, for the copies of a lost rank's experts.
        """
        self._membership.update_weights(weights, shared_expert, load_expert)
        new = tensors_of(weights, shared_expert)
        self._given.accept(new, are_read_in_place=not self._has_spare_slots)
        self._backward.has_the_weights = self._given.are_read

    def expert_load(self) -> Tensor:
        """The picks that each slot has served since the last rebalance or recovery. Collective.

        The result is int64 `[ranks, slots]` on the CPU, with zeros where a rank has fewer slots.
        """
        return self._membership.gather_load("gathering the load")[0]

    def rebalance(self) -> SlotPlacement:
        """Move to `place_experts` of the load so far, and return that placement. Collective.

        Captured graphs follow. If it raises, either nothing has changed or the layer has failed.
        """
        if not self._has_spare_slots:
            raise ValueError("rebalance needs a layer that was created with redundant_experts")
        return self._membership.rebalance()

    def recover(
        self,
        active_ranks: Iterable[int],
        comm_backend: CommBackend | dist.ProcessGroup,
        *,
        load_expert: Callable[[int], MoEWeightPack] | None = None,
        allow_missing: bool = False,
    ) -> None:
        """Start afresh with `active_ranks`, over a communicator of exactly those. Collective.

        Picks go to the copies that these ranks hold. Captured graphs follow in one NVLink domain,
        and must be captured again in several. Recover every layer, in the same order on all ranks.
        If an expert is left with no copy, a `SetupError` names it and nothing has changed.

        Args:
            load_expert: Gives one expert's weights, as a pack of one on any device. It is called
                for the experts that have no copy, on the ranks that have slots to spare.
            allow_missing: Go on without the experts that are still missing: their picks add zero.
        """
        comm = as_comm(comm_backend)

        def describe() -> Member:
            self._owner.workspace.require_own()
            wishes = active_ranks, load_expert is not None, bool(allow_missing)
            return self._membership.survivor(self._choice.obstacle, *wishes)

        meeting = self._meet(comm, "recovering the MoE layer", describe)
        if any(it.is_new for it in meeting.members):
            # A new rank gets its workspace by a creation, in which all must take part.
            self._choice.create(comm, self.bootstrap, self._local).destroy()
        self._backward.free_workspace()
        self._membership.resume(meeting, load_expert)

    def checkpoint_prepare(self) -> None:
        """Free the exchange's physical memory, but not the weights. Collective."""
        self._owner.checkpoint_prepare()
        self._backward.free_workspace()

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        """Undo `checkpoint_prepare`. Graphs captured before it replay correctly. Collective."""
        self._owner.checkpoint_restore(comm_backend)

    def check(self) -> None:
        """Raise the error of a call that has failed. It does not wait for the stream."""
        self._membership.check()
        self._backward.check()

    def destroy(self) -> None:
        """Let go of the workspace and the weights. Repeatable, and never waits for a lost rank."""
        self._membership.leave()
        self._backward.destroy()
        self._path.destroy()
        for name in ("_local", "_given"):
            vars(self).pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def _meet(self, comm: CommBackend, step: str, describe: Callable[[], Member]) -> Meeting:
        def state() -> tuple[LocalExperts, dict[str, object]]:
            return self._local, {**self._local.settings(), "backend": self._choice.name}

        return meet(comm, step, describe, state)

    def _forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        shared_weights: Tensor | None,
        rows: int | None,
        output: Tensor | None,
    ) -> Tensor:
        self._owner.ready()
        if self._membership.failure:
            self.check()
        if change := self._given.change():
            raise RuntimeError(f"{change}: all ranks must call update_weights on this layer")
        params, most_tokens = self.params, round_size(self.params, rows)
        check_rows("x", x, None, self.device)
        tokens, hidden = x.shape
        if x.dtype != torch.bfloat16 or hidden != params.hidden_size:
            raise ValueError(
                f"x must be bfloat16 [tokens, {params.hidden_size}], not {x.dtype} {list(x.shape)}"
            )
        if tokens > most_tokens:
            raise ValueError(
                f"{tokens} tokens exceed this call's maximum of {most_tokens} per rank"
            )
        check_ids(params, ids, tokens, self.device)
        check_weights(weights, tokens, ids.shape[1], self.device)
        if shared_weights is not None:
            shared_weights = self._checked_shared_weights(shared_weights, tokens)
        if output is not None:
            check_device("output", output, self.device)
            check_output("output", output, x.shape, x.dtype, self.device)
        if x.requires_grad or weights.requires_grad:
            x, weights = x.detach(), weights.detach()
        x = x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else x.contiguous()
        ids, weights = ids.contiguous(), weights.float().contiguous()
        # A path writes whole vectors, and may do so before it has read all of `x`.
        if output is None or output.data_ptr() % 16 or overlap(output, x):
            result = torch.empty_like(x)
        else:
            result, output = output.detach(), None
        try:
            self._path.forward(x, ids, weights, shared_weights, result, most_tokens, self._label)
        except BaseException:
            self._owner.fail("a call of an MoELayer was left unfinished")
            raise
        return result if output is None else output.detach().copy_(result)

    def _checked_shared_weights(self, weights: Tensor, tokens: int) -> Tensor:
        if self._local.shared is None:
            raise ValueError("shared_weights need a layer that was created with a shared_expert")
        check_device("shared_weights", weights, self.device)
        if weights.shape not in ((tokens,), (tokens, 1)) or not weights.is_floating_point():
            raise ValueError(
                f"shared_weights must be floating-point [{tokens}] or [{tokens}, 1], not "
                f"{weights.dtype} {list(weights.shape)}"
            )
        return weights.detach().reshape(tokens).float().contiguous()


@define("ep_backends::moe_layer", fake=lambda x, *_: x.new_empty(x.shape))
def _moe_layer(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    shared_weights: Tensor | None,
    rows: int | None,
    handle: Tensor,
    token: Tensor,
) -> Tensor:
    output: Tensor = owner_of(handle)._forward(x, ids, weights, shared_weights, rows, None)
    return output
