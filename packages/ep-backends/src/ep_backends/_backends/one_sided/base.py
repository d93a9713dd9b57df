"""What the one-sided and Cake backends share: everything but the choice of kernels."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.votes import require_same_layout
from moe_a2a import Counters, Thresholds, one_sided
from moe_a2a.grouping import Groups
from moe_a2a.one_sided import CombineShape, DispatchShape, Exchange, Options
from moe_a2a.quantization import GlobalScale, Quantization

from ... import _operators
from ..._checks import Payload, Request, check_combine, check_top_k
from ..._params import MoEEpCommParams, MoEEpDispatchResult
from ..agreement import Agreement
from ..backend import Backend
from ..owner import WorkspaceOwner
from ..rounds import GroupedPicks, OpenRound, ReturnPlan, RoundPlan
from .config import OneSidedConfig, layout_for, with_environment
from .rounds import OneSidedRounds, create_workspace, workspace_kind


class _Steps(NamedTuple):
    """What a round ran, in dispatch and in combine."""

    protocols: tuple[str, str]
    kernels: tuple[str, str]


class OneSidedBase(Backend[OneSidedRounds]):
    _dispatch_returns_views = _takes_int64_ids = _sums_picks = True
    _latest = _Steps(("", ""), ("", ""))
    _exchange: Exchange

    def get_combine_input_buffer(
        self, dtype: torch.dtype, *, hidden_size: int | None = None
    ) -> torch.Tensor:
        """A view of the workspace for this round's expert output; `combine` then copies nothing.

        It has a row for each received row, and `params.hidden_size` columns by default.
        """
        if is_dynamo_compiling():
            return _operators.trace_combine_input_buffer(self, dtype, hidden_size)
        plan = self._owner.ready().open_round("get_combine_input_buffer", self._identity).plan
        buffer: torch.Tensor | None = plan.combines.get((dtype, hidden_size))
        if buffer is None:
            hidden = self.params.hidden_size if hidden_size is None else hidden_size
            buffer = self._exchange.combine_buffer(plan.step.shape.rows, hidden, dtype)
            check_combine(self.params, self.device, buffer, self.ep_size, plan.request.rows)
            plan.combines[dtype, hidden_size] = buffer
        return buffer.data

    def set_active_ranks(self, ranks: Iterable[int]) -> None:
        """From the next round on, in captured graphs too, only `ranks` take part.

        The others get nothing, are not awaited and add zero. Each of `ranks` calls this between
        the same two rounds, on the stream of its rounds, and needs no barrier.
        """
        workspace, wanted = self._owner.workspace, sorted(map(int, ranks))
        excluded = set(range(self.ep_size)) - set(workspace.connected_ranks)
        if returning := sorted(excluded.intersection(wanted)):
            raise ValueError(f"ranks {returning} were left out of a recovery: call recover again")
        rounds = workspace.ready()
        rounds.require_idle("changing the active ranks")
        self._exchange.set_active_ranks(wanted)
        rounds.active_ranks = self._exchange.active_ranks

    def counters(self) -> Counters:
        """Rounds, tokens, bytes and time waited, read without waiting for the stream."""
        if not self._owner.workspace.has_memory:
            raise RuntimeError(self._owner.workspace.unusable)
        return self._exchange.counters()

    @property
    def last_protocols(self) -> tuple[str, str]:
        """The protocols of the latest dispatch and combine that this instance launched."""
        return self._latest.protocols

    def destroy(self) -> None:
        vars(self).pop("_exchange", None)  # It would keep the memory mapped.
        super().destroy()

    @classmethod
    def _resolve(cls, config: OneSidedConfig) -> OneSidedConfig:
        return with_environment(config)

    @classmethod
    def _measure(cls, params: MoEEpCommParams, device: torch.device, config: OneSidedConfig) -> int:
        check_top_k(params)
        resolve_timeout(config.timeout_sec)
        return one_sided.usable_sms(device, config.num_sms)

    def _join(self, agreement: Agreement) -> WorkspaceOwner[OneSidedRounds]:
        comm, config, _ = agreement
        require_same_layout(comm, "moe-a2a", one_sided.LAYOUT_VERSION)
        layout = layout_for(self.ep_size, self.params, config, with_cft=False)
        self._room = layout.dispatch_row_bytes, layout.stats_count
        return WorkspaceOwner.join(
            comm,
            self.device,
            workspace_kind(self.ep_size, self.params, config),
            lambda: create_workspace(comm, self.device, self.params, config),
        )

    def _start(self, agreement: Agreement) -> Hashable:
        comm, config, sms = agreement
        self._exchange = self._owner.workspace.rounds.exchange
        self._low_precision = config.use_low_precision_combine
        fence_only = Options(
            min(sms),
            pdl=config.enable_pdl is not False,
            thresholds=Thresholds(0, 0, 0),
            budgeted=config.num_sms is not None,
            may_be_masked=config.enable_rank_mask,
            shares_gpu=config.num_sms is not None or bool(config.workspace_name),
        )
        self._options = self._choose_kernels(comm, config, fence_only)
        return self._options, self._low_precision

    @abc.abstractmethod
    def _choose_kernels(
        self, comm: CommBackend, config: OneSidedConfig, fence_only: Options
    ) -> Options:
        """How this backend's rounds run. Collective."""

    def _mask_bits(self, mask: torch.Tensor) -> int:
        return one_sided.mask_bits(mask, self._options.may_be_masked)

    def _plan_dispatch(self, request: Request) -> RoundPlan:
        if request.quantization is not None and not one_sided.can_quantize(request.quantization):
            request = request.quantized_by_torch()
        return RoundPlan(request, self._plan_exchange(request, self.params.num_experts))

    def _plan_exchange(self, request: Request, experts: int) -> one_sided.DispatchPlan:
        """Payloads are ids, weights, scales and rows, in that order, less those not given."""
        ids = Payload(4 * request.top_k, torch.int32)
        payloads = filter(None, (ids, request.weights, request.scales, request.values))
        shape = DispatchShape(
            request.tokens,
            request.rows,
            request.top_k,
            experts,
            *zip(*payloads, strict=True),
            ids_payload=0,
            invalid_id=self.params.invalid_expert_id,
            stats_count=request.stats_count,
            rank_mask=request.rank_mask,
            quantization=request.quantization,
        )
        return self._exchange.plan_dispatch(shape, self._options)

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
        routes: torch.Tensor | None = None,
    ) -> MoEEpDispatchResult:
        """With int32 `routes`, those say where the tokens go, and the ids only travel."""
        step: one_sided.DispatchPlan = round.plan.step
        payloads = [ids] if weights is None else [ids, weights]
        payloads += (rows,) if scale is None else (scale, rows)
        stats = None if stats is None else stats.contiguous()
        ids = ids if routes is None else routes
        self._exchange.dispatch(step, ids, payloads, stats, global_scale, wait, self._owner.label)
        views = step.payloads
        scales = step.scales if scale is None else views[-2]
        # Callers change these objects, as with `set_()`. `.data` is the cheapest way to new ones,
        # and this one to a frozen dataclass, whose constructor takes as long as all three.
        result = object.__new__(MoEEpDispatchResult)
        fields = result.__dict__
        fields["hidden_states"], fields["topk_ids"] = views[-1].data, views[0].data
        fields["topk_weights"] = None if weights is None else views[1].data
        fields["tokens_per_rank"] = step.shape.rows
        fields["hidden_states_scale"] = None if scales is None else scales.data
        fields["eplb_gathered_stats"] = None if step.stats is None else step.stats.data
        return result

    def _wait(self) -> None:
        self._exchange.wait()

    def _plan_combine(
        self,
        dispatch: RoundPlan,
        partials: torch.Tensor,
        quantization: Quantization | None,
        picks: GroupedPicks | None = None,
    ) -> ReturnPlan:
        shape = CombineShape(
            partials.shape[-1],
            partials.dtype,
            low_precision=self._low_precision,
            grouped=picks is not None,
            quantization=quantization,
            weighs_late=picks is not None and picks.weights is not None,
        )
        plan = self._exchange.plan_combine(shape, self._options.pdl)
        sent, returned = dispatch.step.step, plan.step
        steps = _Steps((sent.protocol, returned.protocol), (sent.name, returned.name))
        return ReturnPlan(plan.output_shape, plan.output_dtype, None, (plan, steps))

    def _return(
        self,
        round: OpenRound,
        step: tuple[one_sided.CombinePlan, _Steps],
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: GroupedPicks | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> None:
        table, weights = picks or (None, None)
        self._exchange.combine(
            step[0], partials, output, table, output_scales, global_scale, wait, weights
        )
        self._latest = step[1]

    def _fill_groups(self, groups: Groups) -> None:
        self._exchange.fill_groups(groups)
