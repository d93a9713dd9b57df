"""The one dispatch and combine of our backends: tracing, checks, plans and the open round.

A backend says how rows travel. What it has no kernel for is done here by torch, or refused.
"""

from __future__ import annotations

import abc
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import nvtx
from moe_a2a import SfLayout
from moe_a2a.grouping import GroupLayout, Groups
from moe_a2a.one_sided import check_same_mask, mask_bits
from moe_a2a.quantization import GlobalScale, Quantization, check_global_scale, output_quantization
from moe_a2a.tensors import check_output, int32_ids, overlap

from .. import _grouping, _operators
from .._checks import Request, check_combine, check_dispatch, not_offered, round_size
from .._gradients.recorder import refusal_of
from .._params import (
    MoEEpDispatchResult,
    MoEEpGroupedResult,
    as_quant_format,
)
from . import by_torch
from .instance import BackendInstance
from .rounds import BackendRounds, GroupedPicks, OpenRound, ReturnPlan, RoundPlan

R = TypeVar("R", bound=BackendRounds)

_CACHED_PLANS = 1024
_LINEAR = SfLayout.layout_linear
_NO_MASK = mask_bits(None, enabled=False)
_INTERRUPTED = "a call was interrupted"


class Backend(BackendInstance[R]):
    combine_reads_only_local_expert_rows = True
    _takes_int64_ids: ClassVar[bool] = False
    #: Whether `_return` sums grouped rows itself, under weights that may be given only then.
    _sums_picks: ClassVar[bool] = False

    @nvtx.annotate
    def dispatch(
        self,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        hidden_states_scale: torch.Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
        eplb_local_stats: torch.Tensor | None = None,
        active_rank_mask: torch.Tensor | None = None,
        quantize: Any = None,
        global_scale: GlobalScale = 1.0,
        sf_layout: int = _LINEAR,
        wait: bool = True,
    ) -> MoEEpDispatchResult:
        """Send each token once to every rank that holds one of its experts.

        Args:
            active_rank_mask: The ranks that take part in this round; not for graphs.
            quantize: A `QuantFormat` (block FP8, MXFP8 or NVFP4) that the rows are turned into
                on their way out. Their scales arrive in `sf_layout`.
            global_scale: NVFP4's global scale.
            wait: If False, the result is valid only after `wait()`.
        """
        x, ids, weights, mask = hidden_states, topk_ids, topk_weights, active_rank_mask
        scale, rows, stats = hidden_states_scale, runtime_max_tokens_per_rank, eplb_local_stats
        run = partial(_operators.trace_dispatch, self) if is_dynamo_compiling() else self._open
        given = x, ids, weights, scale, stats, rows, quantize, global_scale, wait, sf_layout, mask
        is_tracked = x.requires_grad or (weights is not None and weights.requires_grad)
        if not (
            (is_tracked or (scale is not None and scale.requires_grad)) and torch.is_grad_enabled()
        ):
            received, self._recorder.tape = run(*given), None
            return received
        with torch.no_grad():
            received = run(*given)
        uses = {
            "quantize=": quantize is not None,
            "active_rank_mask=": mask is not None,
            "wait=False": not wait,
        }
        return self._recorder.tie_dispatch(received, given[:4], refusal_of(uses))

    @nvtx.annotate
    def combine(
        self,
        expert_output: torch.Tensor,
        *,
        output: torch.Tensor | None = None,
        active_rank_mask: torch.Tensor | None = None,
        output_dtype: torch.dtype | None = None,
        output_scales: torch.Tensor | None = None,
        output_scalar_scale: GlobalScale = 1.0,
        sf_layout: int = _LINEAR,
        wait: bool = True,
    ) -> torch.Tensor:
        """Return, for each token dispatched here, the sum of its rows on all ranks.

        The caller has applied the router weights and summed its local experts. Rows that picked
        no local expert are ignored.

        Args:
            active_rank_mask: The one given to `dispatch`, or None.
            output_dtype: With `output_scales`, the rounded sum is quantised: float8_e4m3fn with
                uint8 scales is MXFP8, uint8 with uint8 scales MXFP4, and uint8 with float8_e4m3fn
                scales NVFP4, whose global scale is `output_scalar_scale`.
            output_scales: Receives the scales, in `sf_layout`.
            wait: If False, leave `expert_output` alone until `wait()`, after which the result is
                valid.
        """
        y, mask, tape = expert_output, active_rank_mask, self._recorder.tape
        run = partial(_operators.trace_combine, self) if is_dynamo_compiling() else self._combine
        given = y, output, output_dtype, output_scales, output_scalar_scale, sf_layout, mask, wait
        is_tracked = (
            tape is not None or y.requires_grad or (output is not None and output.requires_grad)
        )
        if not (is_tracked and torch.is_grad_enabled()):
            return run(*given)
        with torch.no_grad():
            total = run(*given)
        uses = {
            "output_scales=": output_scales is not None,
            "output=": output is not None,
            "wait=False": not wait,
        }
        return self._recorder.tie_combine(tape, total, y, None, refusal_of(uses), is_grouped=False)

    @nvtx.annotate
    def wait(self) -> None:
        """Finish the `dispatch` or `combine` that was called with `wait=False`."""
        # In full: Dynamo skips a frame that names neither torch nor a tensor, but not its calls.
        if torch.compiler.is_dynamo_compiling():
            return _operators.untraced(self.wait)()
        rounds = self._owner.ready()
        # Any instance that shares the workspace may finish the call.
        round = rounds.open_round("wait", rounds.open and rounds.open.opener, waits=True)
        try:
            self._wait()
            for action in round.after_wait:
                action()
            rounds.open = round if round.unfinished == "dispatch" else None
            round.unfinished, round.after_wait = "", ()
        except BaseException:
            self._owner.fail(_INTERRUPTED)
            raise

    def get_combine_input_buffer(
        self, dtype: torch.dtype, *, hidden_size: int | None = None
    ) -> torch.Tensor | None:
        """Memory for the expert output that saves `combine` a copy, if the backend has any."""
        return None

    # What a backend supplies.

    def _plan_dispatch(self, request: Request) -> RoundPlan:
        return RoundPlan(request.quantized_by_torch(), request.rows)

    @abc.abstractmethod
    def _send(
        self,
        round: OpenRound,
        rows: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        scale: torch.Tensor | None,
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> MoEEpDispatchResult:
        """Dispatch. If it raises, nothing has happened or the workspace has failed."""

    def _plan_combine(
        self,
        dispatch: RoundPlan,
        partials: torch.Tensor,
        quantization: Quantization | None,
        picks: GroupedPicks | None = None,
    ) -> ReturnPlan:
        """By default torch quantises the sum, which needs a backend that never splits a call."""
        columns, dtype = partials.shape[-1], partials.dtype
        if quantization is not None:
            columns, dtype = quantization.row_bytes, quantization.values_dtype
        return ReturnPlan((dispatch.request.tokens, columns), dtype, quantization, None)

    @abc.abstractmethod
    def _return(
        self,
        round: OpenRound,
        step: Any,
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: GroupedPicks | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> None:
        """Combine. If it raises, nothing has happened or the workspace has failed."""

    def _fill_groups(self, groups: Groups) -> None:
        groups.fill()

    def _wait(self) -> None:
        """A backend that cannot split a call has done it all at once."""

    def _mask_bits(self, mask: torch.Tensor) -> int:
        raise not_offered(self.backend_name, "active_rank_mask")

    # The rest is the same for all.

    def _open(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        scale: torch.Tensor | None,
        stats: torch.Tensor | None,
        rows: int | None,
        quantize: Any,
        global_scale: GlobalScale,
        wait: bool,
        sf_layout: int = _LINEAR,
        active_rank_mask: torch.Tensor | None = None,
        layout: GroupLayout | None = None,
    ) -> MoEEpDispatchResult:
        """Dispatch. A `layout` is only checked, and kept in the round's plan."""
        rounds = self._owner.ready()
        if rounds.open is not None:
            raise rounds.out_of_order("dispatch")
        # Values that are equal as keys must be equally valid: 3.0 is no count, and 4 no format.
        if rows is not None and type(rows) is not int:
            rows = round_size(self.params, rows)
        if quantize is not None:
            quantize = as_quant_format(quantize)
            check_global_scale(global_scale, self.device)
        mask = _NO_MASK if active_rank_mask is None else self._mask_bits(active_rank_mask)
        key = (
            (x.shape, x.dtype, x.device, ids.shape, ids.dtype, ids.device),
            weights is not None and (weights.shape, weights.dtype, weights.device),
            scale is not None and (scale.shape, scale.dtype, scale.device),
            stats is not None and (stats.shape, stats.dtype, stats.device),
            layout,
            (rows, mask, quantize, sf_layout),
        )
        plan = self._plans.get(key)
        if plan is None:
            if layout is not None:
                layout = _grouping.checked_layout(layout, x, scale, quantize, self.device)
            tensors = (x, ids, weights, scale, stats)
            request = check_dispatch(self.params, self.device, self._room, *tensors, *key[-1])
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan_dispatch(request)
            plan.layout = layout
            if plan.request.by_torch is not None:
                by_torch.load_layout_kernels(plan.request.by_torch, self.device)
        round = OpenRound(self._identity, plan, "" if wait else "dispatch")
        quantization = plan.request.by_torch
        if quantization is not None:
            x, scale = quantization.apply(x.detach(), global_scale)
        ids = (
            ids.contiguous()
            if self._takes_int64_ids
            else int32_ids(ids, self.params.invalid_expert_id)
        )
        try:
            received = self._send(round, x, ids, weights, scale, stats, global_scale, wait)
            rounds.open = round
        except BaseException as error:
            if not isinstance(error, Exception):  # Such as Ctrl-C, which strikes anywhere.
                self._owner.fail(_INTERRUPTED)
            raise
        if quantization is not None:
            return self._lay_out_scales(round, received, quantization)
        return received

    def _combine(
        self,
        y: torch.Tensor,
        output: torch.Tensor | None,
        output_dtype: torch.dtype | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        sf_layout: int,
        active_rank_mask: torch.Tensor | None,
        wait: bool,
    ) -> torch.Tensor:
        rounds = self._owner.ready()
        round = rounds.open_round("combine", self._identity)
        request = round.plan.request
        if active_rank_mask is not None:
            self._mask_bits(active_rank_mask)
            check_same_mask(request.rank_mask, active_rank_mask, enabled=True)
        quantization = None
        if output_scales is not None or output_dtype is not None:
            wanted = output.dtype if output_dtype is None and output is not None else output_dtype
            quantization = output_quantization(y, request.tokens, wanted, output_scales, sf_layout)
            check_global_scale(global_scale, self.device)
        key = (y.shape, y.dtype, y.device, quantization)
        plan = round.plan.combines.get(key)
        if plan is None:
            check_combine(self.params, self.device, y, self.ep_size, request.rows)
            plan = round.plan.combines[key] = self._plan_combine(round.plan, y, quantization)
        return self._close(rounds, round, plan, y, output, None, output_scales, global_scale, wait)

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
        if not layout.is_plain:  # As a key, 2.0 would pass for 2.
            layout = layout.checked()
        received = self._open(
            x, ids, weights, scale, stats, rows, quantize, global_scale, wait, layout=layout
        )
        groups = self._group(received, ids, weights is not None)
        return _grouping.grouped_result(groups, received)

    def _group(
        self,
        received: MoEEpDispatchResult,
        ids: torch.Tensor,
        has_weights: bool,
    ) -> Groups:
        """Make the open round a grouped one, in its plan's layout."""
        round = self._owner.workspace.rounds.open
        assert round is not None
        layout = round.plan.layout
        assert layout is not None
        try:
            if not (has_weights or self._sums_picks):  # Late weights will be routed by them.
                ids = ids.clone()
            groups, round.grouped = _grouping.room_for_groups(layout, received, ids, has_weights)
            round.once_received(partial(self._fill_groups, groups))
        except BaseException:
            self._owner.fail("the rows of a dispatch could not be grouped")
            raise
        return groups

    def _combine_grouped(
        self, y: torch.Tensor, output: torch.Tensor | None, weights: torch.Tensor | None, wait: bool
    ) -> torch.Tensor:
        rounds = self._owner.ready()
        if rounds.open is None or (grouped := rounds.open.grouped) is None:
            raise _grouping.without_grouped_dispatch()
        round = rounds.open_round("combine_grouped", self._identity)
        weights = _grouping.checked_late_weights(self, grouped, y, weights)
        rows = y if y.dim() == 2 else y.flatten(0, -2)
        if not self._sums_picks:
            sums = _grouping.sum_picks_by_torch(self, grouped, rows, weights, output)
            return self.combine(sums, output=output, wait=wait)
        picks = GroupedPicks(grouped.picks, weights)
        key = ("grouped", rows.shape[1], rows.dtype, weights is None)
        plan = round.plan.combines.get(key)
        if plan is None:
            plan = round.plan.combines[key] = self._plan_combine(round.plan, rows, None, picks)
        return self._close(rounds, round, plan, rows, output, picks, None, 1.0, wait)

    def _lay_out_scales(
        self, round: OpenRound, received: MoEEpDispatchResult, quantization: Quantization
    ) -> MoEEpDispatchResult:
        try:
            invalid_id = self.params.invalid_expert_id
            received, fill = by_torch.lay_out_scales(received, quantization, invalid_id)
            if fill is not None:
                round.once_received(fill)
            return received
        except BaseException:
            self._owner.fail(_INTERRUPTED)
            raise

    def _close(
        self,
        rounds: R,
        round: OpenRound,
        plan: ReturnPlan,
        partials: torch.Tensor,
        output: torch.Tensor | None,
        picks: GroupedPicks | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> torch.Tensor:
        shape, dtype, quantization, step = plan
        if output is None:
            output = partials.new_empty(*shape, dtype=dtype)
        else:
            check_output("output", output, shape, dtype, self.device)
        total = output
        if output_scales is not None:
            if overlap(output, output_scales):
                raise ValueError("output_scales must not overlap output")
            if quantization is not None:
                total = partials.new_empty(len(output), partials.shape[-1])
        has_returned = False
        try:
            self._return(round, step, partials, total, picks, output_scales, global_scale, wait)
            has_returned = True
            if quantization is not None and output_scales is not None:
                by_torch.store_quantized(total, quantization, output, output_scales, global_scale)
            rounds.open, round.grouped = None if wait else round, None
            round.unfinished = "combine"
        except BaseException as error:
            if has_returned or not isinstance(error, Exception):
                self._owner.fail(_INTERRUPTED)
            raise
        return output
