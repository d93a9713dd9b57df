"""The one dispatch and combine of our backends: tracing, checks, the open round and the lifecycle.

A backend says how its workspace is made and how rows travel. Whatever else it has no kernel for is
done here by torch, or refused here.
"""

from __future__ import annotations

import abc
import logging
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend, nvtx
from mnnvl_memory.comm import as_comm
from mnnvl_memory.operators import inference_only
from mnnvl_memory.votes import vote
from mnnvl_memory.workspace import Workspace
from moe_a2a import Counters, SfLayout
from moe_a2a.one_sided import check_same_mask, mask_bits, mask_tensor
from moe_a2a.quantization import GlobalScale, Quantization, check_global_scale, output_quantization
from moe_a2a.tensors import check_output, int32_ids, overlap

from .. import _operators
from .._checks import Request, check_combine, check_dispatch, not_offered, round_size
from .._contract import MoEEpCommunication
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult, as_quant_format
from . import by_torch
from .agreement import Agreement, agree_on_config
from .rounds import CombinePlan, DispatchPlan, OpenRound, Picks, Rounds
from .sharing import Shared

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Rounds)

_CACHED_PLANS = 1024
_LINEAR = SfLayout.layout_linear
_NO_MASK = mask_bits(None, enabled=False)
_INTERRUPTED = "a call was interrupted"


class Front(MoEEpCommunication, Generic[R]):
    combine_reads_only_local_expert_rows = True
    _config_type: ClassVar[Any]
    _takes_int64_ids: ClassVar[bool] = False
    #: The most bytes that a token may take in dispatch, and the most statistics.
    _room: tuple[int, int]
    #: Off under a layer, whose copies may stand in for them.
    _warns_of_lost_experts = True

    def __init__(self, bootstrap: BootstrapConfig, params: MoEEpCommParams, config: Any) -> None:
        config = config or self._config_type()
        measure = partial(self._measure, params)
        agreement = agree_on_config(bootstrap, params, config, self._resolve, measure)
        super().__init__(bootstrap, params, config)
        self._identity = object()  # A round that held the instance would keep it alive.
        self._plans: dict[Hashable, DispatchPlan] = {}
        self._shared: Shared[R] | None = self._join(agreement)
        try:
            kind = self._start(agreement)
        except BaseException:
            self.destroy()
            raise
        self._plans = self._workspace.rounds.plans.setdefault((params, kind), {})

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
        x, ids, weights = hidden_states, topk_ids, topk_weights
        scale, rows, stats = hidden_states_scale, runtime_max_tokens_per_rank, eplb_local_stats
        if is_dynamo_compiling():
            options = (quantize, global_scale, sf_layout, active_rank_mask, wait)
            return _operators.trace_dispatch(self, x, ids, weights, scale, rows, stats, *options)
        rounds = self._workspace.ready()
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
            (rows, mask, quantize, sf_layout),
        )
        plan = self._plans.get(key)
        if plan is None:
            tensors = (x, ids, weights, scale, stats)
            request = check_dispatch(self.params, self.device, self._room, *tensors, *key[-1])
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan_dispatch(request)
        round = OpenRound(self._identity, plan, "" if wait else "dispatch")
        for tensor in x, weights, scale:
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                round.tracked += (tensor,)
        quantization = plan.request.by_torch
        if quantization is not None:
            x, scale = quantization.apply(x.detach(), global_scale)
        ids = (
            ids.contiguous()
            if self._takes_int64_ids
            else int32_ids(ids, self.params.invalid_expert_id)
        )
        try:
            received = self._send(plan.step, x, ids, weights, scale, stats, global_scale, wait)
            rounds.open, self._grouped = round, None
        except BaseException as error:
            if not isinstance(error, Exception):  # Such as Ctrl-C, which strikes anywhere.
                self._fail(_INTERRUPTED)
            raise
        if quantization is not None or round.tracked:
            return self._finish_dispatch(round, received)
        return received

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
        y, global_scale = expert_output, output_scalar_scale
        if is_dynamo_compiling():
            options = (output_dtype, output_scales, global_scale, sf_layout)
            return _operators.trace_combine(self, y, output, *options, active_rank_mask, wait)
        rounds = self._workspace.ready()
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

    @nvtx.annotate
    def wait(self) -> None:
        """Finish the `dispatch` or `combine` that was called with `wait=False`."""
        # In full: Dynamo skips a frame that names neither torch nor a tensor, but not its calls.
        if torch.compiler.is_dynamo_compiling():
            return _operators.untraced(self.wait)()
        rounds = self._workspace.ready()
        # Any instance that shares the workspace may finish the call.
        round = rounds.open_round("wait", rounds.open and rounds.open.owner, waits=True)
        try:
            self._wait()
            for action in round.after_wait:
                action()
            rounds.open = round if round.unfinished == "dispatch" else None
            round.unfinished, round.after_wait = "", ()
        except BaseException:
            self._fail(_INTERRUPTED)
            raise

    def get_combine_input_buffer(
        self, dtype: torch.dtype, *, hidden_size: int | None = None
    ) -> torch.Tensor | None:
        """Memory for the expert output that saves `combine` a copy, if the backend has any."""
        return None

    def active_rank_mask(
        self, ranks: Iterable[int] | None = None, *, active_ranks: Iterable[int] | None = None
    ) -> torch.Tensor:
        """The `active_rank_mask` argument in which only `ranks`, or `active_ranks`, take part."""
        given = [it for it in (ranks, active_ranks) if it is not None]
        if len(given) != 1:
            raise TypeError("pass either ranks or active_ranks")
        return mask_tensor(given[0], self.ep_size)

    def set_active_ranks(self, ranks: Iterable[int]) -> None:
        """Leave ranks out between rounds. Only the one-sided backends can."""
        raise not_offered(self.backend_name, "set_active_ranks")

    def counters(self) -> Counters:
        """Rounds by protocol, rows sent and time waited. Only the one-sided backends count."""
        raise not_offered(self.backend_name, "counters")

    def recover(self, active_ranks: Iterable[int], comm_backend: CommBackend) -> None:
        """Start afresh with `active_ranks`, whatever state their rounds were left in.

        Collective over `comm_backend`, a communicator or process group of exactly those ranks.
        Graphs stay valid, and no other rank can write to them: it gets nothing, is not awaited and
        adds zero. A rank that was left out rejoins by taking part in another recovery.
        """
        comm = as_comm(comm_backend)
        vote(comm, "recovering", lambda: self._workspace)
        assert self._shared is not None
        self._shared.recover(active_ranks, comm)
        self._grouped = self._traced_round = None
        lost = sorted(set(range(self.ep_size)) - set(self._workspace.connected_ranks))
        gone = [expert for rank in lost for expert in self.placement.experts_of(rank)]
        if gone and self._warns_of_lost_experts:
            logger.warning("experts %s are gone with ranks %s: their picks add zero", gone, lost)

    def checkpoint_prepare(self) -> None:
        """Free the physical memory and keep the addresses. Collective; only between rounds."""
        self._workspace.suspend()

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        """Undo `checkpoint_prepare`. Graphs captured before it replay correctly. Collective."""
        self._workspace.resume(comm_backend)

    def check(self) -> None:
        if self._shared is not None:
            self._shared.workspace.check()

    def destroy(self) -> None:
        if self._shared is None:
            return
        if getattr(self._workspace.rounds.open, "owner", None) is self._identity:
            self._abandon_round()
        shared, self._shared, self._plans, self._grouped = self._shared, None, {}, None
        shared.leave()

    # What a backend supplies.

    @classmethod
    def _resolve(cls, config: Any) -> Any:
        """`config`, checked, with the environment's choices where it leaves them open."""
        return config

    @classmethod
    def _measure(cls, params: MoEEpCommParams, device: torch.device, config: Any) -> Any:
        """Raise unless this rank can run the backend. The others are told the result."""

    @abc.abstractmethod
    def _join(self, agreement: Agreement) -> Shared[R]:
        """Find or create the workspace, and set `_room`. Collective."""

    def _start(self, agreement: Agreement) -> Hashable:
        """Finish creation. Instances that return equal values share their plans. Collective."""
        return self._room

    def _plan_dispatch(self, request: Request) -> DispatchPlan:
        return DispatchPlan(request.quantized_by_torch(), request.rows)

    @abc.abstractmethod
    def _send(
        self,
        step: Any,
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
        self, dispatch: DispatchPlan, partials: torch.Tensor, quantization: Quantization | None
    ) -> CombinePlan:
        """By default torch quantises the sum, which needs a backend that never splits a call."""
        columns, dtype = partials.shape[-1], partials.dtype
        if quantization is not None:
            columns, dtype = quantization.row_bytes, quantization.values_dtype
        return CombinePlan((dispatch.request.tokens, columns), dtype, quantization, None)

    @abc.abstractmethod
    def _return(
        self,
        step: Any,
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: Picks | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> None:
        """Combine. If it raises, nothing has happened or the workspace has failed."""

    def _wait(self) -> None:
        """A backend that cannot split a call has done it all at once."""

    def _mask_bits(self, mask: torch.Tensor) -> int:
        raise not_offered(self.backend_name, "active_rank_mask")

    def _abandon_round(self) -> None:
        self._fail("an instance that shares the workspace was destroyed in the middle of a round")

    # The rest is the same for all.

    @property
    def _workspace(self) -> Workspace[R]:
        if self._shared is None:
            raise RuntimeError("the backend is destroyed")
        return self._shared.workspace

    def _fail(self, cause: str) -> None:
        self._workspace.fail(cause)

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
        options.update(quantize=quantize, global_scale=global_scale, wait=wait)
        return self.dispatch(rows, ids, weights, hidden_states_scale=scale, **options)

    def _once_received(self, action: Callable[[], None]) -> None:
        round = self._workspace.rounds.open
        if round is not None and round.unfinished:
            round.after_wait += (action,)
        else:
            action()

    def _combine_sums(
        self, sums: torch.Tensor, output: torch.Tensor | None, wait: bool
    ) -> torch.Tensor:
        return self.combine(sums, output=output, wait=wait)

    def _finish_dispatch(
        self, round: OpenRound, received: MoEEpDispatchResult
    ) -> MoEEpDispatchResult:
        try:
            if (quantization := round.plan.request.by_torch) is not None:
                invalid_id = self.params.invalid_expert_id
                received, fill = by_torch.lay_out_scales(received, quantization, invalid_id)
                if fill is not None:
                    self._once_received(fill)
            return _operators.for_inference(received, round.tracked)
        except BaseException:
            self._fail(_INTERRUPTED)
            raise

    def _close(
        self,
        rounds: R,
        round: OpenRound,
        plan: CombinePlan,
        partials: torch.Tensor,
        output: torch.Tensor | None,
        picks: Picks | None,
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
            self._return(step, partials, total, picks, output_scales, global_scale, wait)
            has_returned = True
            if quantization is not None and output_scales is not None:
                by_torch.store_quantized(total, quantization, output, output_scales, global_scale)
            rounds.open, self._grouped = None if wait else round, None
            round.unfinished = "combine"
        except BaseException as error:
            if has_returned or not isinstance(error, Exception):
                self._fail(_INTERRUPTED)
            raise
        if round.tracked or partials.requires_grad or output.requires_grad:
            return inference_only(output, partials, *round.tracked)
        return output
