"""The contract of every backend."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, Self

import torch

from mnnvl_memory.devices import resolve_device
from moe_a2a import ExpertPlacement

from .params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult


class MoEEpCommunication(abc.ABC):
    """Moves tokens to the ranks that hold their experts, and the results back.

    A round is one `dispatch` and one `combine`. Every rank takes part in every round, with zero
    tokens if it has none.
    """

    backend_name: ClassVar[str]
    supports_cuda_graph: ClassVar[bool] = True
    #: Whether `combine` ignores rows that picked no local expert, so that they need no zeroing.
    combine_reads_only_local_expert_rows: ClassVar[bool] = False

    def __init__(
        self, bootstrap: BootstrapConfig, params: MoEEpCommParams, config: Any = None
    ) -> None:
        self.bootstrap = bootstrap
        self.params = params
        self.config = config
        self.ep_rank = bootstrap.rank
        self.ep_size = bootstrap.world_size
        self.device = resolve_device(getattr(bootstrap, "device", None))
        self.placement = ExpertPlacement(params.num_experts, self.ep_size)
        #: The global ids of this rank's experts.
        self.local_experts = self.placement.experts_of(self.ep_rank)
        self.num_local_experts = len(self.local_experts)

    @classmethod
    def is_platform_supported(cls) -> bool:
        """Whether the default device can run this backend: the CPU, or SM90 and later."""
        return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (9, 0)

    @abc.abstractmethod
    def dispatch(
        self,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        hidden_states_scale: torch.Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
        eplb_local_stats: torch.Tensor | None = None,
    ) -> MoEEpDispatchResult:
        """Send each token once to every rank that holds one of its experts.

        Inputs are 2-D with one row a token. Ids that name no expert are not routed.
        `runtime_max_tokens_per_rank` (default: the capacity) bounds the token count of every rank
        and is equal on all of them, as are dtypes, widths and which arguments are given.
        """

    @abc.abstractmethod
    def combine(
        self, expert_output: torch.Tensor, *, output: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return, for each token dispatched here, the sum of its rows on all ranks.

        `expert_output` has a row for each received row. The caller has applied the router weights
        and summed its local experts. The sum over ranks is FP32, in rank order, rounded once.
        """

    def get_combine_input_buffer(self, dtype: torch.dtype) -> torch.Tensor | None:
        """Memory for the expert output that saves `combine` a copy, if the backend has any."""
        return None

    def check(self) -> None:  # noqa: B027
        """Raise the error of a round that has failed. It does not wait for the stream."""

    def destroy(self) -> None:  # noqa: B027
        """Free the workspace. Repeatable, and never waits for a lost rank."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()
