"""One MoE layer of a model on one rank: who computes its experts, and with which weights."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnnvl_memory import CommBackend, InvalidSetupError
from mnnvl_memory.comm import process_group_of
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.settings import whole_number
from mnnvl_memory.votes import gather, require_equal, vote

from .._create import create_communication
from .._layer.layer import MoELayer
from .._params import BootstrapConfig, MoEEpCommParams
from .._registry import AUTO, backend_named, communication_backend_name
from ._experts import TokenKind, stated_top_k, token_kind
from ._own_code import ExpertsForward, OwnCodeLayer
from ._probe import NeedsOwnCode, layer_arguments

logger = logging.getLogger(__name__)

_ONE_LAUNCH = "one_launch"
_WITH_KERNELS = (AUTO, _ONE_LAUNCH, "nvlink_one_sided", "nvlink_two_sided", "cake")


class Batch(NamedTuple):
    hidden_states: Tensor
    topk_ids: Tensor
    topk_weights: Tensor


@dataclass
class LayerOptions:
    """What the caller has chosen for all layers of a model. Checked here, as loading takes long."""

    #: A name or a config.
    backend: Any
    max_tokens_per_rank: int
    #: The backend's.
    options: dict[str, Any]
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
        self._built_for: object = None

    def is_stale(self) -> bool:
        """Whether `build` is due, because the module has other tensors than those that serve."""
        return self._weights_now() != self._built_for

    def build(self, comm: CommBackend, top_k: int = 1) -> None:
        """Compute with the module's present tensors from now on. Collective.

        Replaced weights get a new layer. Copying them into the old one's memory would overwrite
        tensors that the caller may still hold, such as an earlier state dict.
        """
        step, choices = "inspecting the experts", self._choices
        tokens = vote(comm, step, lambda: token_kind(self.experts, self.dense_dtype))
        require_equal(comm, "the experts' tokens", tokens._asdict())
        top_k, device = max(self.top_k, top_k), self.experts.down_proj.device
        bootstrap = BootstrapConfig(
            comm.Get_size(), comm.Get_rank(), process_group=process_group_of(comm), device=device
        )
        params = MoEEpCommParams(self._num_experts, top_k, choices.max_tokens_per_rank, *tokens)
        options, arguments = dict(choices.options), {}
        if choices.name in (*_WITH_KERNELS, "torch_distributed"):
            options["comm_backend"] = comm

        def inspect() -> str | None:
            try:
                arguments.update(self._layer_arguments(tokens, device))
            except NeedsOwnCode as reason:
                return str(reason)
            return None

        runner: MoELayer | OwnCodeLayer | None = None
        reason = next(filter(None, gather(comm, step, inspect)), None)
        if reason is None:
            try:
                runner = MoELayer(
                    bootstrap, params, backend=choices.backend, **arguments, **options
                )
            except InvalidSetupError as refusal:  # On all ranks.
                if choices.name == _ONE_LAUNCH:
                    raise
                reason = refusal.reason
        if runner is None:
            if choices.name == _ONE_LAUNCH:
                raise InvalidSetupError(
                    f"the {_ONE_LAUNCH} backend cannot run these experts: {reason}"
                )
            exchange = create_communication(bootstrap, params, choices.backend, **options)
            runner = OwnCodeLayer(exchange, self.experts, self._registered_forward)
            self._warn(str(reason), bootstrap.rank)
        self.destroy()  # Only now, so that the workspace stays.
        self.runner, self.top_k, self.device, self._tokens = runner, top_k, device, tokens
        self._built_for = self._weights_now()

    def exchange(self, batch: Batch, most_tokens: int) -> Tensor:
        """The layer's output for `batch`, when no rank has more than `most_tokens`. Collective."""
        assert self.runner is not None
        # In fixed dtypes, because a rank without tokens has to send the same ones.
        rows = batch.hidden_states.detach().to(self._tokens.dtype).contiguous()
        given = rows, batch.topk_ids.int(), batch.topk_weights.detach().float()
        capacity = self._choices.max_tokens_per_rank
        outputs = [
            self.runner(
                *(it[start : start + capacity] for it in given),
                runtime_max_tokens_per_rank=min(capacity, most_tokens - start),
            )
            for start in range(0, most_tokens, capacity)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat([rows[:0], *outputs])

    def empty_batch(self, top_k: int) -> Batch:
        widths = self._tokens.hidden_size, top_k, top_k
        return Batch(*(torch.empty(0, it, device=self.device) for it in widths))

    def destroy(self) -> None:
        if self.runner is not None:
            self.runner.destroy()

    def _layer_arguments(self, tokens: TokenKind, device: torch.device) -> dict[str, Any]:
        from torch.distributed.fsdp import FSDPModule

        # The fallback serves old GPUs and machines without a compiler, but the layer has kernels.
        if self._choices.name not in _WITH_KERNELS:
            raise NeedsOwnCode(f"the backend is {self._choices.name}")
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0):
            raise NeedsOwnCode("the GPU is older than SM90")
        if isinstance(self.experts, FSDPModule):
            raise NeedsOwnCode("FSDP gathers their weights anew for each call")
        if tokens.dtype != torch.bfloat16:
            raise NeedsOwnCode(f"the model is {tokens.dtype}, and an MoELayer is bfloat16")
        return layer_arguments(self.experts, may_rearrange=self._registered_forward is None)

    def _weights_now(self) -> object:
        """A layer keeps its tensors alive, so no new one can have the address of one of them."""
        is_read_in_place = not isinstance(self.runner, OwnCodeLayer)
        return [
            (name, it.dtype, it.device, it.shape, is_read_in_place and (it.data_ptr(), it.stride()))
            for name, it in self.experts._parameters.items()
            if it is not None
        ]

    def _warn(self, reason: str, rank: int) -> None:
        if reason not in self._choices.reasons:
            self._choices.reasons.add(reason)
            level = logging.WARNING if rank == 0 else logging.INFO
            name = type(self.experts).__name__
            logger.log(level, "%s run the model's own code, which is slower: %s", name, reason)
