"""The contract of every backend."""

from __future__ import annotations

import abc
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import nvtx
from mnnvl_memory.devices import resolve_device
from mnnvl_memory.operators import new_handle
from moe_a2a import ExpertPlacement, SfLayout
from moe_a2a.grouping import GroupLayout
from moe_a2a.quantization import GlobalScale, check_global_scale

from . import _grouping, _operators
from ._checks import quantization_for
from ._gradients.recorder import Recorder, needs_gradient, refusal_of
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
    #: Of the open round, where the plain grouped calls below have opened it.
    _grouped: _grouping.GroupedRound | None = None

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
        self._handle = new_handle(self)
        refusal = "only the backends of ep-backends itself have gradients"
        self._recorder = Recorder((), params.invalid_expert_id, refusal)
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

        Inputs are 2-D with one row per token. Ids that name no expert are not routed.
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

        Each token still crosses the link once per rank, and the host is not synchronised. A token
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
        given = x, topk_ids, topk_weights, scale, eplb_local_stats, rows, layout
        run = (
            partial(_operators.trace_dispatch_grouped, self)
            if is_dynamo_compiling()
            else self._dispatch_grouped
        )
        if not (torch.is_grad_enabled() and needs_gradient(x, topk_weights, scale)):
            grouped, self._recorder.tape = run(*given, quantize, global_scale, wait), None
            return grouped
        with torch.no_grad():
            grouped = run(*given, quantize, global_scale, wait)
        most_tokens = self.params.max_tokens_per_rank if rows is None else rows
        refusal = refusal_of({"quantize=": quantize is not None, "wait=False": not wait})
        return self._recorder.tie_grouped_dispatch(grouped, given[:4], most_tokens, layout, refusal)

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
        y, weights, tape = expert_output, topk_weights, self._recorder.tape
        run = (
            partial(_operators.trace_combine_grouped, self)
            if is_dynamo_compiling()
            else self._combine_grouped
        )
        if not (
            torch.is_grad_enabled() and (tape is not None or needs_gradient(y, weights, output))
        ):
            return run(y, output, weights, wait)
        with torch.no_grad():
            total = run(y, output, weights, wait)
        refusal = refusal_of({"output=": output is not None, "wait=False": not wait})
        return self._recorder.tie_combine(tape, total, y, weights, refusal, is_grouped=True)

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

    # These give the grouped calls to a backend that has only `dispatch` and `combine`.

    def _dispatch_grouped(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        scale: torch.Tensor | None,
        stats: torch.Tensor | None,
        rows: int | None,
        layout: GroupLayout,
        quantize: Any,
        global_scale: GlobalScale,
        wait: bool,
    ) -> MoEEpGroupedResult:
        layout = _grouping.checked_layout(layout, x, scale, quantize, self.device)
        values, scales = x, scale
        if quantization := quantization_for(x, scale, quantize, SfLayout.layout_linear):
            check_global_scale(global_scale, self.device)
            values, scales = quantization.apply(x.detach(), global_scale)
        options: dict[str, Any] = {"runtime_max_tokens_per_rank": rows}
        if stats is not None:
            options.update(eplb_local_stats=stats)
        received = self.dispatch(values, ids, weights, hidden_states_scale=scales, **options)
        has_weights = weights is not None
        groups, self._grouped = _grouping.room_for_groups(
            layout, received, ids.clone(), has_weights
        )
        groups.fill()
        return _grouping.grouped_result(groups, received)

    def _combine_grouped(
        self, y: torch.Tensor, output: torch.Tensor | None, weights: torch.Tensor | None, wait: bool
    ) -> torch.Tensor:
        if (round := self._grouped) is None:
            self.check()
            raise _grouping.without_grouped_dispatch()
        weights = _grouping.checked_late_weights(self, round, y, weights)
        sums = _grouping.sum_picks_by_torch(self, round, y.flatten(0, -2), weights, output)
        combined, self._grouped = self.combine(sums, output=output), None
        return combined
