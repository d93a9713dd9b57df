"""All-gathers of BF16 column shards, fused with norms."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend, formats
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.operators import split_scale
from mnnvl_memory.settings import whole_number

from .._round.abi import Quantizer, Transport
from .._round.epilogues import DualNorm, Epilogue, Norm, NormQuantization, Store
from .._round.plan import MAX_ROWS, bytes_needed, plan_column_gather, row_vectors
from .._round.sources import Rows
from .._workspace import CollectiveWorkspace, WorkspaceArguments, channel_of
from .checks import TensorChecks, batch_and_width, finite, passes
from .tracing import trace_outputs

_BF16 = (torch.bfloat16,)
_FLOAT = (torch.float32,)


@dataclass(frozen=True)
class LLAllGatherDualNormTuning:
    """Only `enable_pdl` has an effect: grids follow from the shape, and any hidden size runs."""

    publish_threads: int = 128
    publish_release_before_store: bool = False
    cluster_size: int = 8
    threads: int = 128
    enable_pdl: bool = True


class _AllGatherWorkspace(CollectiveWorkspace):
    def __init__(
        self,
        settings: WorkspaceArguments,
        max_token_num: int,
        hidden_dim: int,
        *,
        block: int,
        push_plane: object,
        enable_pdl: bool,
    ) -> None:
        def size_buffer(ranks: int) -> int:
            if push_plane is not None:
                raise ValueError("a push_plane is not supported: pass each call its shard")
            rows = whole_number("max_token_num", max_token_num, 1, MAX_ROWS)
            for multiple in (8 * ranks, block):
                if whole_number("hidden_dim", hidden_dim, 1, 1 << 31) % multiple:
                    raise ValueError(f"hidden_dim must be a multiple of {multiple}: {hidden_dim}")
            vectors = row_vectors(hidden_dim, torch.bfloat16)
            return bytes_needed(Transport.ALL_GATHER, ranks, rows, vectors)

        shape = {"max_token_num": max_token_num, "hidden_dim": hidden_dim}
        super().__init__(settings, shape, size_buffer)
        self.max_token_num = max_token_num
        self.hidden_dim = hidden_dim
        self._pdl = bool(enable_pdl)

    def all_gather(self, shard: Tensor) -> Tensor:
        """Every rank's `[..., hidden / ranks]` shard side by side, and no more. Collective."""
        if is_dynamo_compiling():
            return trace_outputs("gather_columns", self, shard, self.hidden_dim)[0]
        channel_of(self, _AllGatherWorkspace)
        checks, shape = self._check_shard("shard", shard)
        output = shard.new_empty(shape)
        self._gather(shard, Store(output))
        return checks.for_inference(output)

    def _check_shard(self, name: str, shard: Tensor) -> tuple[TensorChecks, tuple[int, ...]]:
        batch = batch_and_width(name, shard)[0]
        if (tokens := math.prod(batch)) > self.max_token_num:
            raise ValueError(f"{name} has {tokens} tokens; max_token_num is {self.max_token_num}")
        checks = TensorChecks(self.device)
        checks.input(name, shard, (*batch, self.hidden_dim // self.world_size), _BF16)
        return checks, (*batch, self.hidden_dim)

    def _gather(self, shard: Tensor, epilogue: Epilogue) -> None:
        channel, tokens = self._life.rounds, math.prod(shard.shape[:-1])
        plan = plan_column_gather(channel.spec, tokens, self.hidden_dim, type(epilogue).__name__)
        channel.run(plan, Rows(shard), epilogue, self._pdl, True)


class AllGatherDualNormWorkspace(_AllGatherWorkspace):
    """For `all_gather_gated_residual_next_rmsnorm`. `hidden_dim` is a multiple of 8 × ranks."""

    def __init__(
        self,
        tp_size: int,
        tp_rank: int,
        max_token_num: int,
        hidden_dim: int,
        *,
        group: dist.ProcessGroup | None = None,
        tuning: LLAllGatherDualNormTuning | None = None,
        comm_backend: CommBackend | None = None,
        backend: str = "auto",
        device: DeviceLike = None,
        timeout_sec: float | None = None,
        num_sms: int | None = None,
    ) -> None:
        super().__init__(
            WorkspaceArguments(
                tp_size, tp_rank, group, comm_backend, backend, device, timeout_sec, num_sms
            ),
            max_token_num,
            hidden_dim,
            block=1,
            push_plane=None,
            enable_pdl=tuning is None or tuning.enable_pdl,
        )

    def compile(
        self,
        *,
        post_eps: float,
        next_eps: float,
        next_gain_center: float = 0.0,
        has_post_weight: bool = False,
        post_gain_center: float = 0.0,
    ) -> None:
        """Check these constants. Creation has loaded a kernel that takes any."""
        _dual_norm_constants(post_eps, post_gain_center, next_eps, next_gain_center)


class AllGatherNormQuantWorkspace(_AllGatherWorkspace):
    """For `all_gather_rmsnorm_fp4_quantize`. `hidden_dim` is a multiple of 16 and of 8 × ranks."""

    def __init__(
        self,
        tp_size: int,
        tp_rank: int,
        max_token_num: int,
        hidden_dim: int,
        *,
        group: dist.ProcessGroup | None = None,
        enable_pdl: bool = True,
        push_plane: None = None,
        comm_backend: CommBackend | None = None,
        backend: str = "auto",
        device: DeviceLike = None,
        timeout_sec: float | None = None,
        num_sms: int | None = None,
    ) -> None:
        super().__init__(
            WorkspaceArguments(
                tp_size, tp_rank, group, comm_backend, backend, device, timeout_sec, num_sms
            ),
            max_token_num,
            hidden_dim,
            block=formats.NVFP4_BLOCK_SIZE,
            push_plane=push_plane,
            enable_pdl=enable_pdl,
        )

    def compile(self, *, eps: float, gain_center: float = 0.0) -> None:
        """Check these constants. Creation has loaded a kernel that takes any."""
        finite("eps", eps, 0)
        finite("gain_center", gain_center)


def _dual_norm_constants(
    post_eps: float, post_gain_center: float, next_eps: float, next_gain_center: float
) -> tuple[float, float, float, float]:
    return (
        finite("post_eps", post_eps, 0),
        finite("post_gain_center", post_gain_center),
        finite("next_eps", next_eps, 0),
        finite("next_gain_center", next_gain_center),
    )


def _check_dual_norm(
    workspace: AllGatherDualNormWorkspace,
    branch_shard: Tensor,
    residual: Tensor,
    alpha: Tensor,
    beta: Tensor,
    next_weight: Tensor,
    post_weight: Tensor | None,
) -> tuple[TensorChecks, tuple[int, ...]]:
    checks, shape = workspace._check_shard("branch_shard", branch_shard)
    checks.input("residual", residual, shape, _FLOAT)
    checks.input("alpha", alpha, shape[-1:], _FLOAT)
    checks.input("beta", beta, shape[-1:], _FLOAT)
    checks.input("next_weight", next_weight, shape[-1:], _BF16)
    if post_weight is not None:
        checks.input("post_weight", post_weight, shape[-1:], _BF16)
    return checks, shape


def supports_all_gather_gated_residual_next_rmsnorm(
    workspace: AllGatherDualNormWorkspace,
    branch_shard: Tensor,
    residual: Tensor,
    alpha: Tensor,
    beta: Tensor,
    next_weight: Tensor,
    post_weight: Tensor | None = None,
) -> bool:
    """Whether the operation takes these tensors on this rank."""
    tensors = (branch_shard, residual, alpha, beta, next_weight, post_weight)
    return isinstance(workspace, AllGatherDualNormWorkspace) and passes(
        lambda: _check_dual_norm(workspace, *tensors)
    )


def all_gather_gated_residual_next_rmsnorm(
    branch_shard: Tensor,
    residual: Tensor,
    alpha: Tensor,
    beta: Tensor,
    next_weight: Tensor,
    workspace: AllGatherDualNormWorkspace,
    *,
    post_eps: float,
    next_eps: float,
    next_gain_center: float = 0.0,
    post_weight: Tensor | None = None,
    post_gain_center: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Gather the shards into x and return FP32 u and BF16 y. Collective.

    b = x · (post_weight + post_gain_center), or x without a post_weight
    u = alpha · residual + beta · b / sqrt(mean(b²) + post_eps)
    y = u / sqrt(mean(u²) + next_eps) · (next_weight + next_gain_center)
    """
    if is_dynamo_compiling():
        tensors = (branch_shard, residual, alpha, beta, next_weight, post_weight)
        numbers = (post_eps, post_gain_center, next_eps, next_gain_center, workspace.hidden_dim)
        updated, normed = trace_outputs("gather_dual_norm", workspace, *tensors, *numbers)
        return updated, normed
    channel_of(workspace, AllGatherDualNormWorkspace)
    checks, shape = _check_dual_norm(
        workspace, branch_shard, residual, alpha, beta, next_weight, post_weight
    )
    constants = _dual_norm_constants(post_eps, post_gain_center, next_eps, next_gain_center)
    outputs = residual.new_empty(shape), branch_shard.new_empty(shape)
    epilogue = DualNorm(residual, alpha, beta, post_weight, next_weight, *outputs, *constants)
    workspace._gather(branch_shard, epilogue)
    return checks.for_inference(outputs[0]), checks.for_inference(outputs[1])


def _check_norm_quant(
    workspace: AllGatherNormQuantWorkspace,
    shard: Tensor,
    weight: Tensor,
    global_scale: Tensor,
    num_tokens: int,
) -> tuple[tuple[int, ...], Tensor | float]:
    if shard is None:
        raise ValueError("shard is needed: a push_plane is not supported")
    checks, shape = workspace._check_shard("shard", shard)
    if num_tokens not in (0, tokens := math.prod(shape[:-1])):
        raise ValueError(f"num_tokens is {num_tokens}, but shard has {tokens} tokens")
    checks.input("weight", weight, shape[-1:], _BF16)
    return shape, checks.scale("global_scale", global_scale)


def supports_all_gather_rmsnorm_fp4_quantize(
    workspace: AllGatherNormQuantWorkspace,
    shard: Tensor,
    weight: Tensor,
    global_scale: Tensor,
    *,
    num_tokens: int = 0,
) -> bool:
    """Whether the operation takes these tensors on this rank."""
    return isinstance(workspace, AllGatherNormQuantWorkspace) and passes(
        lambda: _check_norm_quant(workspace, shard, weight, global_scale, num_tokens)
    )


def all_gather_rmsnorm_fp4_quantize(
    shard: Tensor,
    weight: Tensor,
    global_scale: Tensor,
    workspace: AllGatherNormQuantWorkspace,
    *,
    eps: float,
    gain_center: float = 0.0,
    num_tokens: int = 0,
) -> tuple[Tensor, Tensor]:
    """Gather the shards into x and return NVFP4 values and linear scales, as uint8. Collective.

    What is quantised is `bf16(x / sqrt(mean(x²) + eps) · (weight + gain_center))`.
    """
    if is_dynamo_compiling():
        operands = (shard, weight, *split_scale(global_scale), eps, gain_center, num_tokens)
        values, scales = trace_outputs("gather_fp4", workspace, *operands, workspace.hidden_dim)
        return values, scales
    channel_of(workspace, AllGatherNormQuantWorkspace)
    (*batch, hidden), scale = _check_norm_quant(workspace, shard, weight, global_scale, num_tokens)
    constants = finite("eps", eps, 0), finite("gain_center", gain_center)
    values = shard.new_empty((*batch, hidden // 2), dtype=torch.uint8)
    scales = values.new_empty((*batch, hidden // formats.NVFP4_BLOCK_SIZE))
    quantization = NormQuantization(Quantizer.NVFP4, values, scales, scale)
    workspace._gather(shard, Norm(weight, *constants, quantization=quantization))
    return values, scales
