"""The all-reduce of expert rows that are each normalised first."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.settings import whole_number

from .._round.abi import MAX_NORMED_EXPERTS
from .._round.epilogues import Store
from .._round.plan import MAX_ROWS, all_reduce_buffer_bytes, plan_all_reduce, row_vectors
from .._round.sources import NormedExperts
from .._workspace import CollectiveWorkspace, WorkspaceArguments, channel_of
from .checks import TensorChecks, batch_and_width, finite, passes
from .tracing import trace_finalize

_BF16 = (torch.bfloat16,)
_WEIGHT_DTYPES = (torch.bfloat16, torch.float32)


class MoEFinalizeAllReduceWorkspace(CollectiveWorkspace):
    """For `moe_finalize_rmsnorm_allreduce`. `hidden_dim` is a multiple of 8; `top_k` ≤ 64."""

    def __init__(
        self,
        tp_size: int,
        tp_rank: int,
        max_token_num: int,
        hidden_dim: int,
        top_k: int,
        *,
        group: dist.ProcessGroup | None = None,
        enable_pdl: bool = True,
        comm_backend: CommBackend | None = None,
        backend: str = "auto",
        device: DeviceLike = None,
        timeout_sec: float | None = None,
        num_sms: int | None = None,
    ) -> None:
        def size_buffer(ranks: int) -> int:
            whole_number("top_k", top_k, 1, MAX_NORMED_EXPERTS)
            rows = whole_number("max_token_num", max_token_num, 1, MAX_ROWS)
            hidden = whole_number("hidden_dim", hidden_dim, 1, 1 << 31)
            return all_reduce_buffer_bytes(ranks, rows, row_vectors(hidden, torch.bfloat16), False)

        super().__init__(
            WorkspaceArguments(
                tp_size, tp_rank, group, comm_backend, backend, device, timeout_sec, num_sms
            ),
            {"max_token_num": max_token_num, "hidden_dim": hidden_dim, "top_k": top_k},
            size_buffer,
            sums_per_row=top_k,
        )
        self.max_token_num = max_token_num
        self.hidden_dim = hidden_dim
        self.top_k = top_k
        self._pdl = bool(enable_pdl)

    def compile(
        self,
        *,
        row_stride: int,
        weight_dtype: torch.dtype,
        eps: float,
        gain_center: float = 0.0,
        weight_before_norm: bool = True,
    ) -> None:
        """Check these constants. Creation has loaded a kernel that takes any."""
        self._check_width(row_stride)
        if weight_dtype not in _WEIGHT_DTYPES:
            raise ValueError(f"weight_dtype must be bfloat16 or float32, not {weight_dtype}")
        finite("eps", eps, 0)
        finite("gain_center", gain_center)

    def _check_width(self, width: int) -> None:
        if width < self.hidden_dim or width % 8:
            raise ValueError(
                f"routed rows must be a multiple of 8 and at least {self.hidden_dim} wide: {width}"
            )


def _check(
    workspace: MoEFinalizeAllReduceWorkspace,
    routed_rows: Tensor,
    route_weights: Tensor,
    permuted_idx: Tensor,
    norm_weight: Tensor,
    output: Tensor,
) -> tuple[TensorChecks, int]:
    workspace._check_width(batch_and_width("routed_rows", routed_rows)[1])
    batch = batch_and_width("permuted_idx", permuted_idx)[0]
    if (tokens := math.prod(batch)) > workspace.max_token_num:
        raise ValueError(f"there are {tokens} tokens; max_token_num is {workspace.max_token_num}")
    routes = (*batch, workspace.top_k)
    checks = TensorChecks(workspace.device)
    checks.input("routed_rows", routed_rows, None, _BF16)
    checks.input("route_weights", route_weights, routes, _WEIGHT_DTYPES, alignment=1)
    checks.input("permuted_idx", permuted_idx, routes, (torch.int32,), alignment=4)
    checks.input("norm_weight", norm_weight, (workspace.hidden_dim,), _BF16)
    checks.output("output", output, (*batch, workspace.hidden_dim), _BF16)
    return checks, tokens


def supports_moe_finalize_rmsnorm_allreduce(
    workspace: MoEFinalizeAllReduceWorkspace,
    routed_rows: Tensor,
    route_weights: Tensor,
    permuted_idx: Tensor,
    norm_weight: Tensor,
    output: Tensor,
) -> bool:
    """Whether the operation takes these tensors on this rank."""
    return isinstance(workspace, MoEFinalizeAllReduceWorkspace) and passes(
        lambda: _check(workspace, routed_rows, route_weights, permuted_idx, norm_weight, output)
    )


def moe_finalize_rmsnorm_allreduce(
    routed_rows: Tensor,
    route_weights: Tensor,
    permuted_idx: Tensor,
    norm_weight: Tensor,
    output: Tensor,
    workspace: MoEFinalizeAllReduceWorkspace,
    *,
    eps: float,
    gain_center: float = 0.0,
    weight_before_norm: bool = True,
) -> None:
    """Write `bf16(Σ_ranks bf16(Σₖ route_weights[t, k] · zₖ))` to `output`. Collective.

    With v the first `hidden_dim` values of row `permuted_idx[t, k]` and γ = `norm_weight` +
    `gain_center`, zₖ is rmsnorm(v · γ), or rmsnorm(v) · γ if not `weight_before_norm`. An index
    outside `routed_rows` is skipped.
    """
    if is_dynamo_compiling():
        inputs = (routed_rows, route_weights, permuted_idx, norm_weight)
        trace_finalize(workspace, inputs, output, eps, gain_center, bool(weight_before_norm))
        return
    channel = channel_of(workspace, MoEFinalizeAllReduceWorkspace)
    checks, tokens = _check(
        workspace, routed_rows, route_weights, permuted_idx, norm_weight, output
    )
    constants = finite("eps", eps, 0), finite("gain_center", gain_center), bool(weight_before_norm)
    rows, indices = routed_rows.flatten(0, -2), permuted_idx.flatten(0, -2)
    source = NormedExperts(rows, indices, route_weights, norm_weight, *constants)
    plan = plan_all_reduce(channel.spec, tokens, workspace.hidden_dim, torch.bfloat16, None)
    channel.run(plan, source, Store(output), workspace._pdl, True)
    checks.for_inference(output)
