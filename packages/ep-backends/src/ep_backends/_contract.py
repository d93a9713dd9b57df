"""The contract of every backend."""

from __future__ import annotations

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import nvtx
from mnnvl_memory.devices import resolve_device
from mnnvl_memory.operators import inference_only, new_handle
from moe_a2a import ExpertPlacement, SfLayout, grouping
from moe_a2a.grouping import GroupLayout, Groups
from moe_a2a.quantization import GlobalScale, check_global_scale
from moe_a2a.tensors import check_output, check_rows

from . import _operators
from ._checks import check_grouped_output, check_weights, quantization_for
from ._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult, MoEEpGroupedResult


class GroupedRound(NamedTuple):
    """What `combine_grouped` needs to know of its dispatch."""

    picks: torch.Tensor
    #: Of the grouped rows, less their last dimension.
    shape: torch.Size
    ids: torch.Tensor
    rows: int
    has_weights: bool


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
        self._grouped: GroupedRound | None = None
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
        topk_weights: torch.Tensor | None = None,
        *,
        alignment: int = 1,
        hidden_states_scale: torch.Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
        quantize: Any = None,
        global_scale: GlobalScale = 1.0,
        sf_layout: int = SfLayout.layout_linear,
        rows_per_expert: int | None = None,
        max_rows: int | None = None,
        eplb_local_stats: torch.Tensor | None = None,
        wait: bool = True,
    ) -> MoEEpGroupedResult:
        """As `dispatch`, but return the rows grouped by local expert, for a grouped GEMM.

        Each token still crosses the link once a rank, and the host is not synchronised. A token
        with a pick that finds no room in `rows_per_expert` or `max_rows` is combined to NaN.

        Args:
            topk_weights: If None, `combine_grouped` may give them; otherwise they are 1.
            alignment: Each group is padded with zero rows to a multiple of this.
            quantize: A `QuantFormat` (block FP8, MXFP8 or NVFP4) that the rows are turned into
                before they are sent.
            global_scale: NVFP4's global scale.
            sf_layout: The layout of the grouped scales, given or computed.
            rows_per_expert: Return `[local experts, rows_per_expert, hidden]`.
            max_rows: Return this many rows, instead of room for the worst case.
            wait: If False, the result is valid only after `wait()`.
        """
        x, scale, rows = hidden_states, hidden_states_scale, runtime_max_tokens_per_rank
        layout = GroupLayout(self.local_experts, alignment, sf_layout, rows_per_expert, max_rows)
        if is_dynamo_compiling():
            given = (x, topk_ids, topk_weights, scale, eplb_local_stats, rows, layout)
            return _operators.trace_dispatch_grouped(self, *given, quantize, global_scale, wait)
        check_rows("hidden_states", x, len(x), self.device)
        layout = layout.checked()
        if scale is not None and quantize is None:
            check_rows("hidden_states_scale", scale, len(x), self.device)
            grouping.scale_matrix(scale, 0, sf_layout)  # Raises if the layout does not suit.
        else:
            quantization_for(x, scale, quantize, sf_layout)
        options: dict[str, Any] = {"runtime_max_tokens_per_rank": rows}
        if eplb_local_stats is not None:
            options.update(eplb_local_stats=eplb_local_stats)
        received = self._dispatch_to_group(
            x, topk_ids, topk_weights, scale, quantize, global_scale, wait, options
        )
        grouped = self._group(received, layout, topk_ids, topk_weights is not None)
        scales = None if grouped.scales is None else inference_only(grouped.scales, x, scale)
        values, stats = inference_only(grouped.rows, x, scale), received.eplb_gathered_stats
        return MoEEpGroupedResult(values, grouped.offsets, grouped.counts, scales, stats)

    @nvtx.annotate
    def combine_grouped(
        self,
        expert_output: torch.Tensor,
        *,
        output: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        wait: bool = True,
    ) -> torch.Tensor:
        """Close a round of `dispatch_grouped`: weight each row, and sum each token's rows.

        `expert_output` has a row for each grouped row, without the router weights. A rank's picks
        of a token are summed in FP32 and rounded; `combine`'s sum over the ranks follows.

        Args:
            topk_weights: Those of this rank's tokens, if `dispatch_grouped` got none. They cross
                the link before the sums do, which gives the same bits a little later.
            wait: If False, leave `expert_output` alone until `wait()`, after which the result is
                valid.
        """
        y, weights, round = expert_output, topk_weights, self._grouped
        if is_dynamo_compiling():
            return _operators.trace_combine_grouped(self, y, output, weights, wait)
        if round is None:
            self.check()
            raise RuntimeError("combine_grouped is out of order: it follows dispatch_grouped")
        check_grouped_output(self.params, self.device, y, round.shape)
        if weights is not None:
            if round.has_weights:
                raise ValueError("pass topk_weights to dispatch_grouped or here, not to both")
            check_weights(weights, len(round.ids), round.ids.shape[1], self.device)
            weights = weights.float().contiguous()
        combined = self._combine_picks(y.flatten(0, -2), round, weights, output, wait)
        self._grouped = None
        return combined

    def _group(
        self,
        received: MoEEpDispatchResult,
        layout: GroupLayout,
        ids: torch.Tensor,
        has_weights: bool,
    ) -> grouping.GroupedRows:
        try:
            payloads = received.hidden_states, received.hidden_states_scale, received.topk_ids
            groups = Groups(layout, *payloads, received.topk_weights)
            self._once_received(partial(self._fill_groups, groups))
            grouped, rows = groups.result, received.tokens_per_rank
            ids = ids if has_weights else self._keep_for_late_weights(ids)
        except BaseException:
            self._fail("the rows of a dispatch could not be grouped")
            raise
        self._grouped = GroupedRound(grouped.picks, grouped.rows.shape[:-1], ids, rows, has_weights)
        return grouped

    def _fail(self, cause: str) -> None:  # noqa: B027
        """Refuse all rounds until a recovery, because a call has half happened."""

    # The steps below use torch and whole calls. A backend that can do better overrides them.

    def _dispatch_to_group(
        self,
        rows: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        scale: torch.Tensor | None,
        quantize: Any,
        global_scale: GlobalScale,
        wait: bool,
        options: dict[str, Any],
    ) -> MoEEpDispatchResult:
        if quantization := quantization_for(rows, scale, quantize, SfLayout.layout_linear):
            check_global_scale(global_scale, self.device)
            rows, scale = quantization.apply(rows.detach(), global_scale)
        return self.dispatch(rows, ids, weights, hidden_states_scale=scale, **options)

    def _once_received(self, action: Callable[[], None]) -> None:
        action()

    def _fill_groups(self, groups: Groups) -> None:
        groups.fill()

    def _keep_for_late_weights(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.clone()

    def _combine_picks(
        self,
        grouped: torch.Tensor,
        round: GroupedRound,
        weights: torch.Tensor | None,
        output: torch.Tensor | None,
        wait: bool,
    ) -> torch.Tensor:
        if weights is not None:  # They travel in a second dispatch, which is routed as the first.
            if output is not None:
                shape = len(weights), grouped.shape[1]
                check_output("output", output, shape, grouped.dtype, self.device)
            self.combine(grouped.new_zeros(len(round.picks), 1))
            nothing = weights.new_zeros(len(weights), 1, dtype=torch.uint8)
            weights = self.dispatch(
                nothing, round.ids, weights, runtime_max_tokens_per_rank=round.rows
            ).topk_weights
        return self._combine_sums(grouping.sum_picks(grouped, round.picks, weights), output, wait)

    def _combine_sums(
        self, sums: torch.Tensor, output: torch.Tensor | None, wait: bool
    ) -> torch.Tensor:
        return self.combine(sums, output=output)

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
