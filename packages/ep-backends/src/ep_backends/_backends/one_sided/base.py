"""What the one-sided and Cake backends share: everything but the choice of kernels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend, PeerGroup, nvtx
from mnnvl_memory.votes import gather, require_same_layout, vote
from moe_a2a import Counters, SfLayout, Thresholds
from moe_a2a.exchange import CombinePlan, usable_sms
from moe_a2a.grouping import GroupedRows
from moe_a2a.layout import LAYOUT_VERSION
from moe_a2a.masks import check_same_mask, mask_bits, mask_tensor
from moe_a2a.protocols import Options
from moe_a2a.quantization import GlobalScale, check_global_scale, output_quantization
from moe_a2a.shapes import CombineShape
from moe_a2a.tensors import check_output, int32_ids

from ... import _operators
from ..._checks import check_combine, check_top_k, meet
from ..._contract import MoEEpCommunication
from ..._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult
from .. import sharing as _sharing
from . import workspace as _workspace
from .config import OneSidedConfig, layout_for
from .rounds import Round, plan_round

_CACHED_ROUNDS = 1024
_LINEAR = SfLayout.layout_linear


class OneSidedBase(MoEEpCommunication):
    combine_reads_only_local_expert_rows = True
    _dispatch_returns_views = True

    def __init__(
        self, bootstrap: BootstrapConfig, params: MoEEpCommParams, config: OneSidedConfig
    ) -> None:
        comm = meet(bootstrap, params, config)
        super().__init__(bootstrap, params, config)
        require_same_layout(comm, "moe-a2a", LAYOUT_VERSION)
        check_top_k(params)
        sms = min(gather(comm, "counting SMs", lambda: usable_sms(self.device, config.num_sms)))
        group = PeerGroup(comm, device=self.device)
        with_cft = all(comm.allgather(_workspace.may_have_cft(group)))
        layout = layout_for(self.ep_size, params, config, with_cft=with_cft)
        self._shared: _sharing.Shared[_workspace.OneSidedWorkspace] | None = _sharing.join(
            comm,
            (layout, self.device, config.workspace_name, config.timeout_sec),
            lambda: _workspace.OneSidedWorkspace(group, layout, config.timeout_sec),
        )
        self._exchange = self._workspace.exchange
        self._rounds: dict[Any, Round] = {}
        self._round: Round | None = None
        self._latest: tuple[Any, Any] = (None, None)
        self._pdl = config.enable_pdl is not False
        try:
            fence_only = Options(
                sms, self._pdl, Thresholds(0, 0, 0), budgeted=config.num_sms is not None
            )
            self._options = self._choose_kernels(comm, fence_only)
            # An engine may have an instance for each layer; a new shape is then planned only once.
            kind = (self._options, params, config.use_low_precision_combine)
            self._rounds = self._workspace.rounds.setdefault(kind, {})
            vote(comm, "loading torch's kernels", self._load_torch_kernels)
        except BaseException:
            self.destroy()
            raise

    def _choose_kernels(self, comm: CommBackend, fence_only: Options) -> Options:
        """How this backend's rounds run. Collective."""
        raise NotImplementedError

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

        Token t of rank s arrives in row `s * runtime_max_tokens_per_rank + t`.

        Args:
            active_rank_mask: The ranks that take part in this round; not for graphs.
            quantize: A `QuantFormat` (DeepSeekFp8, MXFP8 or NVFP4) that BF16 or FP16 rows are
                turned into on their way out. Their scales arrive in `sf_layout`.
            global_scale: NVFP4's global scale.
            wait: If False, only send. The result is valid after `wait()`.
        """
        x, weights, scale, stats = (
            hidden_states,
            topk_weights,
            hidden_states_scale,
            eplb_local_stats,
        )
        if is_dynamo_compiling():
            given = (x, topk_ids, weights, scale, runtime_max_tokens_per_rank, stats)
            options = (quantize, global_scale, sf_layout, active_rank_mask, wait)
            return _operators.trace_dispatch(self, *given, *options)
        mask = mask_bits(active_rank_mask, self.config.enable_rank_mask)
        key = (
            (x.shape, x.dtype, x.device, topk_ids.shape, topk_ids.dtype, topk_ids.device),
            weights is not None and (weights.shape, weights.dtype, weights.device),
            scale is not None and (scale.shape, scale.dtype, scale.device),
            stats is not None and (stats.shape, stats.dtype, stats.device),
            (runtime_max_tokens_per_rank, mask, quantize, sf_layout),
        )
        round = self._rounds.get(key)
        if round is None:
            if len(self._rounds) >= _CACHED_ROUNDS:
                self._rounds.clear()
            tensors = (x, topk_ids, weights, scale)
            round = self._rounds[key] = plan_round(
                self._workspace.exchange, self._options, self.params, tensors, stats, *key[-1]
            )
        if quantize is not None:
            check_global_scale(global_scale, self.device)
        ids = int32_ids(topk_ids, self.params.invalid_expert_id)
        payloads = [ids] if weights is None else [ids, weights]
        payloads += (x,) if scale is None else (scale, x)
        stats = None if stats is None else stats.contiguous()
        self._exchange.dispatch(round.plan, ids, payloads, stats, global_scale, wait)
        self._round = round
        return round.result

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
            wait: If False, only send. Leave `expert_output` alone until `wait()`, after which the
                result is valid.
        """
        if is_dynamo_compiling():
            options = (output_dtype, output_scales, output_scalar_scale, sf_layout)
            return _operators.trace_combine(
                self, expert_output, output, *options, active_rank_mask, wait
            )
        round, y = self._open_round("combine"), expert_output
        dispatched = round.plan.shape
        if active_rank_mask is not None:
            check_same_mask(dispatched.rank_mask, active_rank_mask, self.config.enable_rank_mask)
        quantization = None
        if output_scales is not None or output_dtype is not None:
            wanted = output.dtype if output_dtype is None and output is not None else output_dtype
            quantization = output_quantization(
                y, dispatched.tokens, wanted, output_scales, sf_layout
            )
            check_global_scale(output_scalar_scale, self.device)
        key = (y.shape, y.dtype, y.device, quantization)
        plan = round.combines.get(key)
        if plan is None:
            shape = (self.ep_size, dispatched.rows, dispatched.tokens)
            check_combine(self.params, self.device, y, None, shape)
            plan = round.combines[key] = self._plan_combine(y, quantization=quantization)
        return self._combine(round, plan, y, output, None, output_scales, output_scalar_scale, wait)

    @nvtx.annotate
    def wait(self) -> None:
        """Finish the `dispatch` or `combine` that was called with `wait=False`."""
        # In full: Dynamo skips a frame that names neither torch nor a tensor, but not its calls.
        if torch.compiler.is_dynamo_compiling():
            return _operators.untraced(self.wait)()
        self._workspace.exchange.wait()

    def get_combine_input_buffer(
        self, dtype: torch.dtype, *, hidden_size: int | None = None
    ) -> torch.Tensor:
        """A view of the workspace for this round's expert output; `combine` then copies nothing.

        It has a row for each received row, and `params.hidden_size` columns by default.
        """
        if is_dynamo_compiling():
            return _operators.trace_combine_input_buffer(self, dtype, hidden_size)
        round = self._open_round("get_combine_input_buffer")
        buffer: torch.Tensor | None = round.combines.get((dtype, hidden_size))
        if buffer is None:
            hidden = self.params.hidden_size if hidden_size is None else hidden_size
            buffer = self._exchange.combine_buffer(round.plan.shape.rows, hidden, dtype)
            shape = (self.ep_size, round.plan.shape.rows, round.plan.shape.tokens)
            check_combine(self.params, self.device, buffer, None, shape)
            round.combines[dtype, hidden_size] = buffer
        return buffer

    def _dispatch_quantized(self, *tensors: torch.Tensor, **options: Any) -> MoEEpDispatchResult:
        return self.dispatch(*tensors, **options)

    def _group_rows(self, *arguments: Any) -> GroupedRows:
        return self._exchange.group_rows(*arguments)

    def _combine_picks(
        self, grouped: torch.Tensor, picks: torch.Tensor, output: torch.Tensor | None
    ) -> torch.Tensor:
        round = self._open_round("combine_grouped")
        plan = self._plan_combine(grouped, grouped=True)
        return self._combine(round, plan, grouped, output, picks, None, 1.0, True)

    def active_rank_mask(self, ranks: Iterable[int]) -> torch.Tensor:
        """The `active_rank_mask` argument in which only `ranks` take part."""
        return mask_tensor(ranks, self.ep_size)

    def set_active_ranks(self, ranks: Iterable[int]) -> None:
        """From the next round on, in captured graphs too, only `ranks` take part.

        The others get nothing, are not awaited and add zero. Each of `ranks` calls this between
        the same two rounds, on the stream of its rounds.
        """
        self._workspace.set_active_ranks(ranks)

    def recover(self, active_ranks: Iterable[int], comm_backend: CommBackend) -> None:
        """Start afresh with `active_ranks`, whatever state their rounds were left in.

        Collective over `comm_backend`, which holds exactly those ranks. They get new memory at the
        old addresses, so graphs stay valid and no other rank can write to it. A rank that was left
        out rejoins by taking part in another recovery.
        """
        self._workspace.recover(active_ranks, comm_backend)
        self._round = self._grouped = None

    def checkpoint_prepare(self) -> None:
        """Free the physical memory and keep the addresses. Collective; only between rounds."""
        self._workspace.suspend()

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        """Undo `checkpoint_prepare`. Graphs captured before it replay correctly. Collective."""
        self._workspace.resume(comm_backend)

    def check(self) -> None:
        self._workspace.exchange.check()

    def counters(self) -> Counters:
        """Rounds by protocol, rows sent and time waited, read without stalling the stream."""
        return self._workspace.exchange.counters()

    @property
    def last_protocols(self) -> tuple[str, str]:
        """The protocols of the latest dispatch and combine that this instance launched."""
        dispatch, combine = ("" if plan is None else plan.protocol for plan in self._latest)
        return dispatch, combine

    def destroy(self) -> None:
        shared, self._shared = self._shared, None
        self._rounds, self._round = {}, None
        if shared is not None:
            shared.leave()

    @property
    def _workspace(self) -> _workspace.OneSidedWorkspace:
        if self._shared is None:
            raise RuntimeError("the backend is destroyed")
        return self._shared.workspace

    def _open_round(self, action: str) -> Round:
        round = self._round
        if round is None or self._exchange.open_round(action) is not round.plan:
            self._workspace.exchange.open_round(action)
            raise RuntimeError(f"{action} is out of order: the open round is another instance's")
        return round

    def _plan_combine(self, partials: torch.Tensor, **kind: Any) -> CombinePlan:
        low_precision = self.config.use_low_precision_combine
        shape = CombineShape(
            partials.shape[-1], partials.dtype, low_precision=low_precision, **kind
        )
        return self._exchange.plan_combine(shape, self._pdl)

    def _combine(
        self,
        round: Round,
        plan: CombinePlan,
        partials: torch.Tensor,
        output: torch.Tensor | None,
        picks: torch.Tensor | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> torch.Tensor:
        if output is None:
            output = torch.empty(plan.output_shape, dtype=plan.output_dtype, device=self.device)
        else:
            check_output("output", output, plan.output_shape, plan.output_dtype, self.device)
        self._exchange.combine(plan, partials, output, picks, output_scales, global_scale, wait)
        self._latest = (round.plan, plan)
        self._round = self._grouped = None
        return output

    def _load_torch_kernels(self) -> None:
        """Run what a round may need of torch, whose first launches could block behind a wait."""
        if self.device.type == "cuda":
            for dtype in (torch.int64, torch.float32, torch.bfloat16, torch.float16, torch.uint8):
                strided = torch.zeros(2, 4, dtype=dtype, device=self.device)[:, ::2].contiguous()
                int32_ids(strided.long(), -1).t().contiguous()
            torch.cuda.current_stream(self.device).synchronize()
