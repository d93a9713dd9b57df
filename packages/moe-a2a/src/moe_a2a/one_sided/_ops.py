"""The one-sided all-to-all as functions over a workspace that the caller allocates."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from mnnvl_memory import settings
from mnnvl_memory.deprecation import Deprecation
from mnnvl_memory.operators import inference_only

from .._one_gpu import share_of_one_gpu
from ..quantization import GlobalScale, SfLayout, check_global_scale, output_quantization
from ..tensors import check_output, check_rows, check_stats, int32_ids
from ._exchange import DispatchPlan, Exchange, usable_sms
from ._kernels import Geometry
from ._layout import LAYOUT_VERSION, WorkspaceLayout
from ._masks import check_same_mask, mask_bits, mask_tensor
from ._protocols._options import Options
from ._shapes import CombineShape, DispatchShape, LowPrecision

_CACHED_PLANS = 1024
_TRTLLM = Deprecation('backend="trtllm"', since="moe-a2a 0.1.0", replacement="backend=None")


class _Handle:
    """What `moe_a2a_initialize` attaches to the metainfo tensor."""

    def __init__(self, workspace: torch.Tensor, exchange: Exchange, options: Options) -> None:
        self.address = workspace.data_ptr()
        self.exchange = exchange
        self.options = options
        self.plan = functools.lru_cache(_CACHED_PLANS)(exchange.plan_dispatch)
        #: What the open round sent, if gradients could be asked for.
        self.inputs: Sequence[torch.Tensor] = ()


def _is_cake(backend: str | None) -> bool:
    if backend is None:
        return False
    if (name := settings.choice("backend", backend, ("cake", "trtllm"))) == "trtllm":
        _TRTLLM.warn(stacklevel=3)
    return name == "cake"


def _uses_pdl(enable_pdl: bool | None) -> bool:
    return enable_pdl is None or settings.flag("enable_pdl", enable_pdl)


def _handle(workspace: torch.Tensor, metainfo: torch.Tensor, **claimed: int) -> _Handle:
    handle: _Handle | None = getattr(metainfo, "_moe_a2a", None)
    if handle is None or handle.address != workspace.data_ptr():
        raise ValueError("metainfo must be what moe_a2a_initialize returned for this workspace")
    actual = {"ep_rank": handle.exchange.rank, "ep_size": handle.exchange.layout.world_size}
    _require_claims(claimed, actual, "the workspace was initialised")
    return handle


def _require_claims(claimed: dict[str, int], actual: dict[str, int], origin: str) -> None:
    for name, value in claimed.items():
        if value != actual[name]:
            raise ValueError(f"{name} is {value}, but {origin} with {actual[name]}")


def moe_a2a_get_workspace_size_per_rank(
    ep_size: int,
    max_num_tokens: int,
    total_dispatch_payload_size_per_token: int,
    combine_payload_size_per_token: int,
    eplb_stats_num_experts: int = 0,
    *,
    backend: str | None = None,
) -> int:
    """The bytes that each rank's workspace needs.

    Both phases get room for the wider of the two rows: `moe_a2a_initialize` is told only the
    total, and must fix the combine offset from it.
    """
    _is_cake(backend)
    row_bytes = max(total_dispatch_payload_size_per_token, combine_payload_size_per_token)
    return WorkspaceLayout(
        ep_size, max_num_tokens, row_bytes, row_bytes, stats_count=eplb_stats_num_experts
    ).size


def moe_a2a_initialize(
    workspace: torch.Tensor,
    ep_rank: int,
    ep_size: int,
    max_num_tokens: int,
    eplb_stats_num_experts: int = 0,
    *,
    backend: str | None = None,
    geometry: tuple[int, int, int] | None = None,
    timeout_sec: float | None = None,
    num_sms: int | None = None,
) -> torch.Tensor:
    """Prepare this rank's row of `workspace`, uint8 `[ep_size, bytes]`, and return the metainfo.

    All ranks must meet at a barrier afterwards. Keep the returned tensor itself, not a copy.
    With `backend="cake"`, kernels are compiled for `geometry`: top-k, the bytes of the widest
    dispatch payload, and the bytes of a combine row. If `workspace` is an ordinary CUDA tensor, its
    ranks share that GPU, and `num_sms` defaults to an equal part of it.
    """
    if not _is_cake(backend) and geometry is not None:
        raise ValueError("geometry needs backend='cake'")
    size = workspace.shape[-1] * workspace.itemsize
    layout = WorkspaceLayout.filling(size, ep_size, max_num_tokens, eplb_stats_num_experts)
    num_sms = settings.NUM_SMS.read() if num_sms is None else num_sms
    sms = usable_sms(workspace.device, share_of_one_gpu(workspace) if num_sms is None else num_sms)
    options = Options(sms, budgeted=num_sms is not None, shares_gpu=num_sms is not None)
    exchange = Exchange(workspace, layout, ep_rank, timeout_sec=timeout_sec)
    if geometry is not None and exchange.load_exact_kernels(exact := Geometry(ep_size, *geometry)):
        options = options._replace(geometry=exact)
    exchange.reset()
    offsets = [region.offset for region in layout.regions.values()]
    metainfo: Any = torch.tensor([LAYOUT_VERSION, *offsets], device="cpu")
    metainfo._moe_a2a = _Handle(workspace, exchange, options)
    return metainfo  # type: ignore[no-any-return]


def moe_a2a_dispatch(
    token_selected_experts: torch.Tensor,
    input_payloads: Sequence[torch.Tensor],
    workspace: torch.Tensor,
    metainfo: torch.Tensor,
    runtime_max_tokens_per_rank: int,
    ep_rank: int,
    ep_size: int,
    top_k: int,
    num_experts: int,
    enable_pdl: bool | None = None,
    eplb_local_stats: torch.Tensor | None = None,
    enable_rank_mask: bool = False,
    active_rank_mask: torch.Tensor | None = None,
    *,
    backend: str | None = None,
) -> tuple[list[torch.Tensor], int, torch.Tensor | None]:
    """Send each token's row of every payload to the ranks that hold its experts.

    Returns the received payloads as `[ep_size, runtime_max_tokens_per_rank, columns]` views, the
    combine offset, which never moves, and every rank's statistics.
    """
    handle = _handle(workspace, metainfo, ep_rank=ep_rank, ep_size=ep_size)
    exchange, tokens = handle.exchange, len(token_selected_experts)
    check_rows("token_selected_experts", token_selected_experts, tokens, exchange.device)
    if token_selected_experts.shape[1] != top_k:
        raise ValueError(f"top_k is {top_k}, but the ids have {token_selected_experts.shape[1]}")
    for index, payload in enumerate(input_payloads):
        check_rows(f"payload {index}", payload, tokens, exchange.device)
    shape = DispatchShape(
        tokens,
        operator.index(runtime_max_tokens_per_rank),
        operator.index(top_k),
        operator.index(num_experts),
        tuple(payload.shape[1] * payload.itemsize for payload in input_payloads),
        tuple(payload.dtype for payload in input_payloads),
        stats_count=check_stats(eplb_local_stats, exchange.device),
        rank_mask=mask_bits(active_rank_mask, enable_rank_mask),
    )
    geometry = handle.options.geometry if _is_cake(backend) else None
    options = handle.options._replace(
        pdl=_uses_pdl(enable_pdl), geometry=geometry, may_be_masked=bool(enable_rank_mask)
    )
    plan = handle.plan(shape, options)
    ids = int32_ids(token_selected_experts, -1)
    stats = None if eplb_local_stats is None else eplb_local_stats.contiguous()
    exchange.check()
    exchange.dispatch(plan, ids, input_payloads, stats)
    handle.inputs = [payload for payload in input_payloads if payload.requires_grad]
    received = [
        inference_only(rows.view(ep_size, shape.rows, -1).data, sent)
        for rows, sent in zip(plan.payloads, input_payloads, strict=True)
    ]
    gathered = None if plan.stats is None else plan.stats.data
    return received, exchange.layout.regions["combine"].offset, gathered


def moe_a2a_sanitize_expert_ids(
    expert_ids: torch.Tensor,
    workspace: torch.Tensor,
    metainfo: torch.Tensor,
    ep_rank: int,
    invalid_expert_id: int,
    enable_pdl: bool | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Overwrite the received ids of the rows that hold no token."""
    _is_cake(backend)
    exchange = _handle(workspace, metainfo, ep_rank=ep_rank).exchange
    shape = exchange.open_round("moe_a2a_sanitize_expert_ids").shape
    wanted = (exchange.layout.world_size, shape.rows, shape.top_k)
    check_output("expert_ids", expert_ids, wanted, torch.int32, exchange.device)
    exchange.mark_empty_rows(expert_ids, invalid_expert_id, _uses_pdl(enable_pdl))


def moe_a2a_combine(
    payload: torch.Tensor,
    local_num_tokens: int,
    workspace: torch.Tensor,
    metainfo: torch.Tensor,
    runtime_max_tokens_per_rank: int,
    ep_rank: int,
    ep_size: int,
    top_k: int,
    combine_payload_offset: int,
    payload_in_workspace: bool = False,
    output_dtype: torch.dtype | None = None,
    output_scales: torch.Tensor | None = None,
    output_scalar_scale: GlobalScale = 1.0,
    sf_layout: int = SfLayout.layout_linear,
    output: torch.Tensor | None = None,
    *,
    use_low_precision: LowPrecision = False,
    enable_pdl: bool | None = None,
    enable_rank_mask: bool = False,
    active_rank_mask: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Return, for each token dispatched here, the sum of its `payload` rows on all ranks.

    The caller has applied the router weights. With `output_scales` the sum is rounded to the
    payload's dtype and then quantised: float8_e4m3fn with uint8 scales is MXFP8, uint8 with uint8
    scales is MXFP4, and uint8 with float8_e4m3fn scales is NVFP4 with `output_scalar_scale`.
    """
    _is_cake(backend)
    handle = _handle(workspace, metainfo, ep_rank=ep_rank, ep_size=ep_size)
    exchange = handle.exchange
    dispatch = exchange.open_round("moe_a2a_combine")
    claimed = {
        "local_num_tokens": local_num_tokens,
        "runtime_max_tokens_per_rank": runtime_max_tokens_per_rank,
        "top_k": top_k,
        "combine_payload_offset": combine_payload_offset,
    }
    _check_payload(exchange, dispatch, payload, payload_in_workspace, claimed)
    check_same_mask(dispatch.shape.rank_mask, active_rank_mask, enable_rank_mask)
    if output_dtype is None and output is not None:
        output_dtype = output.dtype
    hidden, tokens = payload.shape[-1], dispatch.shape.tokens
    quantization = output_quantization(payload, tokens, output_dtype, output_scales, sf_layout)
    check_global_scale(output_scalar_scale, exchange.device)
    shape = CombineShape(
        hidden, payload.dtype, low_precision=use_low_precision, quantization=quantization
    )
    plan = exchange.plan_combine(shape, pdl=_uses_pdl(enable_pdl))
    if output is None:
        output = payload.new_empty(plan.output_shape, dtype=plan.output_dtype)
    check_output("output", output, plan.output_shape, plan.output_dtype, exchange.device)
    exchange.check()
    exchange.combine(plan, payload, output, None, output_scales, output_scalar_scale)
    inputs, handle.inputs = handle.inputs, ()
    return inference_only(output, payload, *inputs)


def _check_payload(
    exchange: Exchange,
    dispatch: DispatchPlan,
    payload: torch.Tensor,
    in_workspace: bool,
    claimed: dict[str, int],
) -> None:
    ranks, shape = exchange.layout.world_size, dispatch.shape
    actual = (shape.tokens, shape.rows, shape.top_k, exchange.layout.regions["combine"].offset)
    _require_claims(claimed, dict(zip(claimed, actual, strict=True)), "the round was dispatched")
    if payload.device != exchange.device:
        raise ValueError(f"payload is on {payload.device}, the workspace on {exchange.device}")
    if payload.shape[:-1] not in ((ranks, shape.rows), (ranks * shape.rows,)):
        raise ValueError(
            f"payload must be [{ranks}, {shape.rows}, hidden], not {list(payload.shape)}"
        )
    if in_workspace:
        buffer = exchange.combine_buffer(shape.rows, payload.shape[-1], payload.dtype)
        if payload.data_ptr() != buffer.data_ptr():
            raise ValueError(
                "payload_in_workspace is set, but payload is not at the combine offset"
            )


def moe_a2a_check(workspace: torch.Tensor, metainfo: torch.Tensor) -> None:
    """Raise the error of a round that has failed. It does not wait for the stream."""
    _handle(workspace, metainfo).exchange.check()


def moe_a2a_wrap_payload_tensor_in_workspace(
    workspace: torch.Tensor,
    leading_shape: Sequence[int],
    slice_start: int,
    slice_end: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """A `[*leading_shape, columns]` view of bytes counted from the start of rank 0's memory.

    A `workspace` of one dimension is one rank's row, and they count from its start.
    """
    workspace = torch.atleast_2d(workspace).view(torch.uint8)
    rank, start = divmod(slice_start, workspace.stride(0))
    size = slice_end - slice_start
    if not (0 <= rank < len(workspace) and 0 < size <= workspace.shape[1] - start):
        raise ValueError(f"bytes {slice_start} to {slice_end} are not in one rank's workspace")
    if start % dtype.itemsize or size % (max(math.prod(leading_shape), 1) * dtype.itemsize):
        raise ValueError(
            f"bytes {slice_start} to {slice_end} do not hold {list(leading_shape)} rows of {dtype}"
        )
    return workspace[rank, start : start + size].view(dtype).view(*leading_shape, -1)


def moe_a2a_active_rank_mask(active_ranks: Iterable[int], ep_size: int) -> torch.Tensor:
    """The `active_rank_mask` argument in which only `active_ranks` take part."""
    return mask_tensor(active_ranks, ep_size)
