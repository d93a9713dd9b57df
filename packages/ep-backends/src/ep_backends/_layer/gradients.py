"""A layer's backward pass.

The forward pass is the very one that inference runs, and keeps only its inputs. The backward pass
sends the tokens and their gradients to the experts, which compute the rest again.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import PeerMismatchError
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.operators import define, detached, inference_only, new_handle, owner_of
from mnnvl_memory.votes import allgather
from moe_a2a.experts import ExpertGradients, why_no_gradient

from .._backends.backend import Backend
from .._backends.instance import workspace_owner
from .._backends.owner import WorkspaceOwner
from .._gradients.recorder import SECOND_DERIVATIVE, as_output, needs_gradient, refusal_of
from .._gradients.replay import Replay, backward_name, number_call
from .._params import BootstrapConfig
from .choice import PathChoice
from .local import SHARED_PREFIX, LocalExperts

_OTHER_WEIGHTS = (
    "a tensor that the layer was created with has been rebound, and was not passed to "
    "update_weights, so it does not hold the weights that the layer computes with"
)
# The layers that share each workspace, and so the workspace of their backward passes too.
_sharing: weakref.WeakKeyDictionary[object, weakref.WeakSet[BackwardPass]]
_sharing = weakref.WeakKeyDictionary()


def _refusal_for(local: LocalExperts, given: Mapping[str, Tensor], low_precision: bool) -> str:
    """Why a layer has no gradient; empty if it has."""
    if local.routes is not None:
        return "a layer with redundant_experts keeps copies of its weights, and has no gradient"
    if low_precision:
        return "a layer with use_low_precision_combine has no gradient"
    for name, tensor in given.items():
        if not (tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)):
            return (
                f"{name} was computed from other tensors, so an optimiser's steps would not reach "
                "the layer: create it from the parameters themselves"
            )
    specs = [local.spec] if local.shared is None else [local.spec, local.shared.spec]
    return next(filter(None, map(why_no_gradient, specs)), "")


class BackwardPass:
    """A layer's place in autograd's graph. `given` are the tensors that it was created with.

    The first backward pass makes an exchange: only then is it known that all ranks want one.
    """

    def __init__(
        self,
        local: LocalExperts,
        given: Mapping[str, Tensor],
        owner: WorkspaceOwner[Any],
        choice: PathChoice,
        bootstrap: BootstrapConfig,
        label: int,
    ) -> None:
        self._label = label
        self._spec, self._round = local.spec, local.round
        self._shared_spec = None if local.shared is None else local.shared.spec
        self._owner, self._choice, self._bootstrap = owner, choice, bootstrap
        self._refusal = _refusal_for(local, given, bool(choice.option("use_low_precision_combine")))
        self._names, self._parameters = list(given), list(given.values())
        self._freeable: list[weakref.ref[Tensor]] = []
        if local.routes is not None:  # The caller may free them, so another stands for those.
            self._freeable = [weakref.ref(it) for it in given.values()]
            with torch.inference_mode(False):
                self._parameters = [torch.empty(0, requires_grad=needs_gradient(*given.values()))]
        #: False after an update that has left a rebound tensor with other values than the layer's.
        self.has_the_weights = True
        self._exchange: Backend[Any] | None = None
        self._siblings = _sharing.setdefault(owner.workspace, weakref.WeakSet())
        self._siblings.add(self)
        self._handle = new_handle(self)

    def tie(
        self,
        result: Tensor,
        arguments: Sequence[Tensor | None],
        most_tokens: int,
        *,
        is_given: bool,
    ) -> Tensor:
        """`result`, with its gradient. `arguments` are x, the ids and both kinds of weights."""
        inputs = [*arguments, *self._parameters, *(it() for it in self._freeable)]
        if not needs_gradient(result, *inputs):
            return result
        refusal = self._refusal or ("" if self.has_the_weights else _OTHER_WEIGHTS)
        if refusal := refusal or refusal_of({"output=": is_given}):
            return inference_only(result, *inputs, reason=refusal)
        if not is_dynamo_compiling():  # Autograd cannot save what `inference_mode` has made.
            inputs = [it.clone() if it is not None and it.is_inference() else it for it in inputs]
        cells = self._handle, number_call(self._owner.handle)
        return _Layer.apply(result, cells, most_tokens, *inputs)  # type: ignore[no-any-return, no-untyped-call]

    def check(self) -> None:
        if self._exchange is not None:
            self._exchange.check()

    def free_workspace(self) -> None:
        """That of the backward passes, with its faults. The next backward pass makes another."""
        for it in self._siblings:
            it._drop_exchange()

    def destroy(self) -> None:
        self._drop_exchange()
        self._siblings.discard(self)
        self._parameters = []

    def run(
        self,
        number: Tensor,
        gradient: Tensor,
        inputs: Sequence[Tensor],
        shared_weights: Tensor | None,
        wanted: Sequence[bool],
        most_tokens: int,
    ) -> list[Tensor]:
        """The gradients of x, both kinds of weights and the parameters. Collective.

        `inputs` are x, the ids, the router's weights and the parameters. Not all are `wanted`.
        """
        name = f"{backward_name(self._owner, number)} of layer {self._label}"
        exchange = self._exchange = self._exchange or self._create_exchange(name)
        capacity = self._round.max_tokens_per_rank
        x, ids, weights, *tensors = inputs
        x, gradient = x.contiguous(), gradient.contiguous()
        routed = ExpertGradients(self._spec, *self._of("", tensors, wanted))
        of_x, of_weights = [], []
        for start in range(0, most_tokens, capacity):
            part, left = slice(start, start + capacity), most_tokens - start
            where = f"{name}, {left} tokens left", ids[part], min(left, capacity)
            replay = Replay(exchange, workspace_owner(exchange), *where, layout={})
            rows, row_weights = replay.spread_grouped(x[part], weights[part].float())
            spread, _ = replay.spread_grouped(gradient[part], None)
            counts = rows.expert_counts.tolist()
            exchange.check()  # The line above has waited for both rounds.
            of_rows, products = routed.add(
                rows.hidden_states, spread.hidden_states, row_weights, counts
            )
            del rows, spread
            of_x.append(replay.gather(of_rows))
            of_weights.append(replay.gather_by_pick(products))
            del of_rows  # The next round takes its memory.
        total, found = torch.cat(of_x), routed.result()
        of_shared_weights = weights.new_zeros(len(x), dtype=torch.float32)
        if self._shared_spec is not None:
            shared = ExpertGradients(self._shared_spec, *self._of(SHARED_PREFIX, tensors, wanted))
            by_token = of_shared_weights + (
                1 if shared_weights is None else shared_weights.flatten()
            )
            of_rows, of_shared_weights = shared.add(x, gradient, by_token.float(), [len(x)])
            total += of_rows
            found |= {SHARED_PREFIX + name: it for name, it in shared.result().items()}
        of_parameters = [found.get(name, x.new_empty(0)) for name in self._names]
        return [total, torch.cat(of_weights), of_shared_weights, *of_parameters]

    def _create_exchange(self, name: str) -> Backend[Any]:
        # A creation would wait for a rank for much longer than a round does.
        comm, timeout_sec = (
            self._owner.workspace.comm,
            resolve_timeout(self._choice.option("timeout_sec")),
        )
        if len(set(allgather(comm, "the first backward pass", name, timeout_sec))) > 1:
            raise PeerMismatchError(
                "the ranks' backward passes reach their calls in different orders"
            )
        # A row of its combine also carries an FP32 value for each pick.
        hidden = max(self._round.hidden_size, 2 * self._round.top_k)
        params = dataclasses.replace(self._round, hidden_size=hidden)
        return self._choice.create_exchange(comm, self._bootstrap, params, "gradients")

    def _drop_exchange(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.destroy()

    def _of(
        self, prefix: str, tensors: Sequence[Tensor], wanted: Sequence[bool]
    ) -> tuple[dict[str, Tensor], set[str]]:
        """The tensors of the routed experts or of the shared one, and which of them are wanted."""
        own = {
            name.removeprefix(prefix): index
            for index, name in enumerate(self._names)
            if name.startswith(SHARED_PREFIX) == bool(prefix)
        }
        return {name: tensors[at] for name, at in own.items()}, {
            it for it in own if wanted[own[it]]
        }


def _fake_gradients(
    gradient: Tensor, inputs: Sequence[Tensor], _: Tensor | None, wanted: Sequence[bool], *__: Any
) -> list[Tensor]:
    x, ids, _, *tensors = inputs
    of_weights = (x.new_empty(shape, dtype=torch.float32) for shape in (ids.shape, x.shape[:1]))
    shapes = (
        it.shape if is_wanted else (0,) for it, is_wanted in zip(tensors, wanted, strict=True)
    )
    return [x.new_empty(x.shape), *of_weights, *map(x.new_empty, shapes)]


@define("ep_backends::moe_layer_gradients", fake=_fake_gradients)
def _gradients(
    gradient: Tensor,
    inputs: Sequence[Tensor],
    shared_weights: Tensor | None,
    wanted: Sequence[bool],
    most_tokens: int,
    handle: Tensor,
    number: Tensor,
) -> list[Tensor]:
    backward: BackwardPass = owner_of(handle)
    return backward.run(number, gradient, inputs, shared_weights, wanted, most_tokens)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: Tensor, cells: tuple[Tensor, Tensor], most_tokens: int, *inputs: Any
    ) -> Tensor:
        # The cells are not saved: activation checkpointing would draw their number again.
        ctx.save_for_backward(*inputs)
        ctx.cells, ctx.most_tokens = cells, most_tokens
        return as_output(ctx, result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs: list[Any] = [detached(it) for it in saved]
        x, ids, weights, shared, *tensors = inputs
        wanted = list(ctx.needs_input_grad[7:])
        of_x, of_weights, of_shared, *of_tensors = _gradients(
            gradient.detach(),
            [x, ids, weights, *tensors],
            shared,
            wanted,
            ctx.most_tokens,
            *ctx.cells,
        )
        found: list[Tensor | None] = [of_x, None, of_weights.to(weights.dtype)]
        found.append(None if shared is None else of_shared.to(shared.dtype).view(shared.shape))
        found += [
            it if is_wanted else None for it, is_wanted in zip(of_tensors, wanted, strict=True)
        ]
        tied = (
            None if it is None else inference_only(it, gradient, *saved, reason=SECOND_DERIVATIVE)
            for it in found
        )
        return None, None, None, *tied
