"""One MoE layer of a model on one rank: who computes its experts, and with which weights."""

from __future__ import annotations

import itertools
import logging
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mnnvl_memory import CommBackend, InvalidSetupError
from mnnvl_memory.comm import process_group_of
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.settings import whole_number
from mnnvl_memory.votes import all_ranks_agree, allgather, require_equal, vote
from moe_a2a.experts import Activation, MoEWeightPack

from .._create import create_communication
from .._layer.layer import MoELayer
from .._params import BootstrapConfig, MoEEpCommParams
from .._registry import AUTO, backend_named, communication_backend_name
from ._experts import stated_top_k, token_kind
from ._own_code import ExpertsForward, OwnCodeLayer
from ._probe import NeedsOwnCode, probe
from ._shared_expert import SharedTerm

logger = logging.getLogger(__name__)

_ONE_LAUNCH = "one_launch"
_WITH_KERNELS = (AUTO, _ONE_LAUNCH, "nvlink_one_sided", "nvlink_two_sided", "cake", "two_tier")
_INSPECTING = "inspecting the experts"
_builds = itertools.count()


class Batch(NamedTuple):
    hidden_states: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    #: For each token, if the call is to add the shared expert.
    shared_weights: Tensor | None = None


@dataclass
class LayerOptions:
    """What the caller has chosen for all layers of a model. Checked here, as loading takes long."""

    #: A name or a config.
    backend: Any
    max_tokens_per_rank: int
    #: The backend's.
    options: dict[str, Any]
    #: For the `torch_distributed` backend, if the communicator is not a process group.
    process_group: dist.ProcessGroup | None = None
    #: Why layers run the model's own code, as far as that has been logged.
    reasons: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.name = str(communication_backend_name(self.backend))
        if self.name not in _WITH_KERNELS:
            backend_named(self.backend)
        capacity = self.max_tokens_per_rank
        self.max_tokens_per_rank = whole_number("max_tokens_per_rank", capacity, 1, 2**31 - 1)
        given = self.options.get("timeout_sec", getattr(self.backend, "timeout_sec", None))
        self.timeout_sec = resolve_timeout(given)


class ShardedLayer:
    """Takes a batch of any size through `experts`, in rounds. `build` makes it ready."""

    def __init__(
        self,
        experts: Any,
        num_experts: int,
        choices: LayerOptions,
        registered_forward: ExpertsForward | None = None,
    ) -> None:
        """With `registered_forward`, transformers has sharded the weights, and they are its own."""
        self.experts, self._num_experts, self._choices = experts, num_experts, choices
        self._registered_forward = registered_forward
        self.top_k = min(stated_top_k(experts), num_experts)
        #: Of the tokens, if the experts are quantised.
        self.dense_dtype = torch.bfloat16
        self.runner: MoELayer | OwnCodeLayer | None = None
        self.shared_term: SharedTerm | None = None
        self.capacity = choices.max_tokens_per_rank
        self._built_for: object = None

    @property
    def can_have_gradient(self) -> bool:
        return self._registered_forward is None or self._trains_shards

    @property
    def _trains_shards(self) -> bool:
        return self._registered_forward is not None and self.experts.training

    def is_stale(self) -> bool:
        """Whether `build` is due, because the module has other tensors than those that serve."""
        return (self._weights_now(), self._trains_shards) != self._built_for

    def build(self, comm: CommBackend, top_k: int = 1) -> None:
        """Compute with the module's present tensors from now on. Collective.

        Replaced weights get a new layer. Copying them into the old one's memory would overwrite
        tensors that the caller may still hold, such as an earlier state dict.
        """
        choices = self._choices
        tokens = vote(comm, _INSPECTING, lambda: token_kind(self.experts, self.dense_dtype))
        require_equal(comm, "the experts' tokens", tokens._asdict())
        top_k, device = max(self.top_k, top_k), self.experts.down_proj.device
        group = process_group_of(comm) or choices.process_group
        bootstrap = BootstrapConfig(
            comm.Get_size(), comm.Get_rank(), process_group=group, device=device
        )
        params = MoEEpCommParams(self._num_experts, top_k, self.capacity, *tokens)
        options = dict(choices.options)
        if choices.name in (*_WITH_KERNELS, "torch_distributed"):
            options["comm_backend"] = comm
        runner: MoELayer | OwnCodeLayer | None
        runner, shares, reason = self._create_moe_layer(comm, bootstrap, params, options)
        if runner is None:
            if choices.name == _ONE_LAUNCH:
                raise InvalidSetupError(
                    f"the {_ONE_LAUNCH} backend cannot run these experts: {reason}"
                )
            exchange = create_communication(bootstrap, params, choices.backend, **options)
            runner = OwnCodeLayer(exchange, self.experts, self._registered_forward)
            self._warn(reason, bootstrap.rank)
        self.destroy()  # Only now, so that the workspace stays.
        self.runner, self.top_k, self.device, self._tokens = runner, top_k, device, tokens
        self._holds_shared_expert = shares
        self._reads_int64 = runner.exchange.backend_name == _ONE_LAUNCH
        if self.shared_term is not None:
            self.shared_term.is_in_layer = shares
        self._built_for = self._weights_now(), self._trains_shards
        self.suits_graphs = not reason and runner.exchange.supports_cuda_graph
        self.outdate_graphs()

    def outdate_graphs(self) -> None:
        #: A graph that was compiled under another name must not be replayed.
        self.build_name = f"build {next(_builds)}"

    def exchange(self, batch: Batch, most_tokens: int) -> Tensor:
        """The layer's output for `batch`, when no rank has more than `most_tokens`. Collective."""
        assert self.runner is not None
        x, ids, weights, shared = self.in_fixed_dtypes(batch)
        if shared is not None and not self._holds_shared_expert:
            raise RuntimeError(
                "the shared expert no longer suits the layer: all ranks must recover"
            )
        if shared is None and self._holds_shared_expert:
            shared = weights.new_zeros(len(x))
        if torch.is_grad_enabled() and not x.requires_grad:
            x = x.detach().requires_grad_()  # Or a dispatch would have no backward pass.
        outputs = []
        for start in range(0, most_tokens, self.capacity):
            part = slice(start, start + self.capacity)
            more: dict[str, Any] = {} if shared is None else {"shared_weights": shared[part]}
            more["runtime_max_tokens_per_rank"] = min(self.capacity, most_tokens - start)
            outputs.append(self.runner(x[part], ids[part], weights[part], **more))
        return outputs[0] if len(outputs) == 1 else torch.cat([x[:0], *outputs])

    def in_fixed_dtypes(self, batch: Batch) -> Batch:
        """A rank without tokens has to send the same ones."""
        rows, ids = batch.hidden_states.to(self._tokens.dtype).contiguous(), batch.topk_ids
        if not (self._reads_int64 and ids.dtype == torch.int64):  # A cast is one more launch.
            ids = ids.int()
        return Batch(rows, ids, batch.topk_weights.float(), batch.shared_weights)

    def empty_batch(self, top_k: int) -> Batch:
        widths = self._tokens.hidden_size, top_k, top_k
        return Batch(*(torch.empty(0, it, device=self.device) for it in widths))

    def rows_by_rank(self, comm: CommBackend) -> Tensor:
        """Collective."""
        if isinstance(self.runner, MoELayer):
            return self.runner.expert_load().sum(dim=1)
        rows = 0 if self.runner is None else self.runner.rows_computed
        return torch.tensor(allgather(comm, "gathering the load", rows), device="cpu")

    def destroy(self) -> None:
        if self.runner is not None:
            self.runner.destroy()

    def _create_moe_layer(
        self,
        comm: CommBackend,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        options: dict[str, Any],
    ) -> tuple[MoELayer | None, bool, str]:
        """The layer and whether it holds the shared expert, or else the reason. Collective."""

        def inspect() -> tuple[MoEWeightPack, Activation, MoEWeightPack | None] | str:
            try:
                pack, activation = self._probe(params.token_dtype)
            except NeedsOwnCode as reason:
                return str(reason)
            term = self.shared_term
            return pack, activation, None if term is None else term.pack(activation)

        # Parameters may get new memory, and that of `inference_mode` would end their training.
        with torch.inference_mode(False), torch.no_grad():
            found = vote(comm, _INSPECTING, inspect)
        reasons = allgather(comm, _INSPECTING, found if isinstance(found, str) else "")
        if any(reasons) or isinstance(found, str):
            return None, False, next(filter(None, reasons))
        pack, (kind, clamp, alpha, beta), shared = found
        options = options | {"activation": kind, "activation_clamp": clamp}
        options |= {"activation_alpha": alpha, "activation_beta": beta}
        backend, reason = self._choices.backend, ""
        for term in [shared] * all_ranks_agree(comm, shared is not None) + [None]:
            try:
                layer = MoELayer(bootstrap, params, pack, backend, shared_expert=term, **options)
            except InvalidSetupError as refusal:  # On all ranks.
                reason = refusal.reason
            else:
                return layer, term is not None, ""
        return None, False, reason

    def _probe(self, dtype: torch.dtype) -> tuple[MoEWeightPack, Activation]:
        from torch.distributed.fsdp import FSDPModule

        device = self.experts.down_proj.device
        # The fallback serves old GPUs and machines without a compiler, but the layer has kernels.
        if self._choices.name not in _WITH_KERNELS:
            raise NeedsOwnCode(f"the backend is {self._choices.name}")
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0):
            raise NeedsOwnCode("the GPU is older than SM90")
        if isinstance(self.experts, FSDPModule):
            raise NeedsOwnCode("FSDP gathers their weights anew for each call")
        if self._trains_shards:
            raise NeedsOwnCode("an MoELayer gives no gradient to transformers' shards, which train")
        if dtype != torch.bfloat16:
            raise NeedsOwnCode(f"the model is {dtype}, and an MoELayer is bfloat16")
        return probe(self.experts, is_ours=self._registered_forward is None)

    def _weights_now(self) -> object:
        """A layer keeps its tensors alive, so no new one can have the address of one of them."""
        held = list(self.experts._parameters.items())
        if isinstance(self.runner, OwnCodeLayer):  # It looks them up in each call.
            return [(name, it.dtype, it.device, it.shape) for name, it in held if it is not None]
        if self.shared_term is not None:
            held += self.shared_term.parameters()
        # Gradients go to the very parameters. transformers' shards are new objects in each call.
        is_ours = self._registered_forward is None
        return [
            (it.dtype, it.shape, it.data_ptr(), it.stride(), is_ours and (id(it), it.requires_grad))
            for _, it in held
            if it is not None
        ]

    def _warn(self, reason: str, rank: int) -> None:
        if reason not in self._choices.reasons:
            self._choices.reasons.add(reason)
            level = logging.WARNING if rank == 0 else logging.INFO
            name = type(self.experts).__name__
            logger.log(level, "%s run the model's own code, not an MoELayer: %s", name, reason)


# By each `ShardedLayer.build_name` that a graph holds. With a handle on the CPU, as the other
# operators take, Inductor would cut its CUDA graph at every layer.
layers_in_graphs: weakref.WeakValueDictionary[str, ShardedLayer] = weakref.WeakValueDictionary()


@torch.library.custom_op("ep_backends::sharded_experts", mutates_args=())
def sharded_experts(
    x: Tensor, ids: Tensor, weights: Tensor, shared_weights: Tensor | None, build: str, top_k: int
) -> Tensor:
    layer = layers_in_graphs[build]
    with torch.no_grad(), own_arithmetic(x.device):
        return layer.exchange(Batch(x, ids, weights, shared_weights), layer.capacity)


sharded_experts.register_fake(lambda x, *_: x.new_empty(x.shape))
