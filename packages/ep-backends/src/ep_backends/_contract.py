"""The contract of every backend."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, Self

import torch
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import nvtx
from mnnvl_memory.devices import resolve_device
from mnnvl_memory.operators import inference_only, new_handle
from moe_a2a import ExpertPlacement, SfLayout, grouping
from moe_a2a.quantization import GlobalScale, check_global_scale
from moe_a2a.tensors import check_rows

from . import _operators
from ._checks import check_grouped_output, quantization_for
from ._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult, MoEEpGroupedResult


class MoEEpCommunication(abc.ABC):
    """Moves tokens to the ranks that hold their experts, and the results back.

    A round is one `dispatch` and one `combine`. Every rank takes part in every round, with zero
    tokens if it has none.
    """

    backend_name: ClassVar[str]
    supports_cuda_graph: ClassVar[bool] = True
    #: Whether `combine` ignores rows that picked no local expert, so that they need no zeroing.
    combine_reads_only_local_expert_rows: ClassVar[bool] = False
    _dispatch_returns_views: ClassVar[bool] = False
    _weights_arrive_as_fp32: ClassVar[bool] = False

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
        self._grouped: grouping.GroupedRows | None = None
        self._handle = new_handle(self)
        self._traced_round: _operators.TracedRound | None = None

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

    @nvtx.annotate
    def dispatch_grouped(
        self,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        alignment: int = 1,
        hidden_states_scale: torch.Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
        quantize: Any = None,
        global_scale: GlobalScale = 1.0,
        sf_layout: int = SfLayout.layout_linear,
    ) -> MoEEpGroupedResult:
        """As `dispatch`, but return the rows grouped by local expert, for a grouped GEMM.

        Each token still crosses the link once a rank, and the host is not synchronised.

        Args:
            alignment: Each group is padded with zero rows to a multiple of this.
            quantize: A `QuantFormat` (DeepSeekFp8, MXFP8 or NVFP4) that the rows are turned into
                before they are sent.
            global_scale: NVFP4's global scale.
            sf_layout: The layout of the grouped scales, given or computed.
        """
        tensors, scale = (hidden_states, topk_ids, topk_weights), hidden_states_scale
        if is_dynamo_compiling():
            given = (*tensors, scale, alignment, runtime_max_tokens_per_rank)
            return _operators.trace_dispatch_grouped(
                self, *given, quantize, global_scale, sf_layout
            )
        check_rows("hidden_states", hidden_states, len(hidden_states), self.device)
        check_rows("topk_weights", topk_weights, len(hidden_states), self.device)
        grouping.check_grouping(self.local_experts, alignment)
        sf_layout = SfLayout(sf_layout)
        options: dict[str, Any] = {"runtime_max_tokens_per_rank": runtime_max_tokens_per_rank}
        if scale is not None and quantize is None:
            check_rows("hidden_states_scale", scale, len(hidden_states), self.device)
            grouping.scale_matrix(scale, 0, sf_layout)  # Raises if the layout does not suit.
        else:
            quantization_for(hidden_states, scale, quantize, sf_layout)
        if quantize is None:
            received = self.dispatch(*tensors, hidden_states_scale=scale, **options)
        else:
            options.update(quantize=quantize, global_scale=global_scale)
            received = self._dispatch_quantized(*tensors, **options)
        try:
            self._grouped = grouped = self._group_rows(
                received.hidden_states,
                received.hidden_states_scale,
                received.topk_ids,
                received.topk_weights,
                self.local_experts,
                int(alignment),
                sf_layout,
            )
        except BaseException:
            self._fail("the rows of a dispatch could not be grouped")
            raise
        rows = inference_only(grouped.rows, hidden_states, scale)
        scales = (
            None if grouped.scales is None else inference_only(grouped.scales, hidden_states, scale)
        )
        return MoEEpGroupedResult(rows, grouped.offsets, grouped.counts, scales)

    @nvtx.annotate
    def combine_grouped(
        self, expert_output: torch.Tensor, *, output: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Close a round of `dispatch_grouped`: weight each row, and sum each token's rows.

        `expert_output` has a row for each grouped row, without the router weights. A rank's picks
        of a token are summed in FP32 and rounded; `combine`'s sum over the ranks follows.
        """
        if is_dynamo_compiling():
            return _operators.trace_combine_grouped(self, expert_output, output)
        if self._grouped is None:
            self.check()
            raise RuntimeError("combine_grouped is out of order: it follows dispatch_grouped")
        check_grouped_output(self.params, self.device, expert_output, len(self._grouped.rows))
        combined = self._combine_picks(expert_output, self._grouped.picks, output)
        self._grouped = None
        return combined

    def _fail(self, cause: str) -> None:  # noqa: B027
        """Refuse all rounds until a recovery, because a call has half happened."""

    # The three steps below use torch. A backend with kernels for them overrides them.

    def _dispatch_quantized(self, *tensors: torch.Tensor, **options: Any) -> MoEEpDispatchResult:
        rows, ids, weights = tensors
        quantize, global_scale = options.pop("quantize"), options.pop("global_scale")
        check_global_scale(global_scale, self.device)
        quantization = quantization_for(rows, None, quantize, SfLayout.layout_linear)
        assert quantization is not None
        values, scales = quantization.apply(rows.detach(), global_scale)
        return self.dispatch(values, ids, weights, hidden_states_scale=scales, **options)

    def _group_rows(self, *arguments: Any) -> grouping.GroupedRows:
        return grouping.group_rows(*arguments)

    def _combine_picks(
        self, grouped: torch.Tensor, picks: torch.Tensor, output: torch.Tensor | None
    ) -> torch.Tensor:
        return self.combine(grouping.sum_picks(grouped, picks), output=output)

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
