"""`allreduce_fusion`: turns a pattern and its arguments into a source and an epilogue."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import formats, nvtx
from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import ceil_div, round_up

from .._round.abi import VECTOR_BYTES, WARP_SIZE, Quantizer
from .._round.epilogues import Norm, Quantization, Store
from .._round.plan import plan_all_reduce
from .._round.sources import Experts, Rows, Source
from .._workspace import AllReduceFusionWorkspace, channel_of
from .checks import TensorChecks, finite, matrix_shape, required
from .patterns import (
    FINALIZE_PATTERNS,
    PATTERN_NAMES,
    QUANTIZER_OF_PATTERN,
    AllReduceFusionPattern,
    MNNVLAllreduceFusionStrategy,
    as_use_oneshot,
    read_use_oneshot,
    returns_norm_out,
)
from .tracing import trace

_FP8 = (torch.float8_e4m3fn, torch.uint8)
_FP4 = (torch.uint8, torch.float4_e2m1fn_x2)
_FLOAT = (torch.float32,)
_NO_QUANTIZATION = Quantization()


@nvtx.annotate
def allreduce_fusion(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Tensor | float | None = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    moe_reduction_device_num_experts: int | None = None,
    moe_reduction_scale_input: Tensor | None = None,
    moe_reduction_active_experts_token_input: Tensor | None = None,
    moe_reduction_token_input: Tensor | None = None,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    expert_scale_factor: Tensor | None = None,
    shared_expert_output: Tensor | None = None,
    block_quant_group_size: int | None = None,
    weight_bias: float = 0.0,
    *,
    moe_finalize_backend: str = "trtllm",
    routed_scaling_factor: float = 1.0,
) -> Tensor:
    """Sum `[tokens, hidden]` rows over all ranks and apply `pattern`, in one kernel. Collective.

    With T the dtype of `input`:

        output       = T(Σ inputs)
        residual_out = T(output + residual_in)
        norm_out     = T(residual_out / sqrt(mean(residual_out²) + rms_eps)
                         · (rms_gamma + weight_bias))
        quant_out, scale_out = the pattern's quantisation of norm_out

    Every output that is given is written. The pattern's last one is returned, and is allocated if
    it is not given. `output`, `residual_out` and `norm_out` may each be `input` or `residual_in`.
    Sums are FP32 whatever `fp32_acc` says. docs/all-reduce.md describes each pattern.
    """
    if is_dynamo_compiling():
        return trace(
            workspace,
            input=input,
            pattern=pattern,
            launch_with_pdl=bool(launch_with_pdl),
            trigger_completion_at_end=bool(trigger_completion_at_end),
            output=output,
            residual_out=residual_out,
            norm_out=norm_out,
            quant_out=quant_out,
            scale_out=scale_out,
            residual_in=residual_in,
            rms_gamma=rms_gamma,
            rms_eps=rms_eps,
            scale_factor=scale_factor,
            layout_code=layout_code,
            use_oneshot=read_use_oneshot(use_oneshot),
            moe_reduction_device_num_experts=moe_reduction_device_num_experts,
            moe_reduction_scale_input=moe_reduction_scale_input,
            moe_reduction_active_experts_token_input=moe_reduction_active_experts_token_input,
            moe_reduction_token_input=moe_reduction_token_input,
            expanded_idx_to_permuted_idx=expanded_idx_to_permuted_idx,
            expert_scale_factor=expert_scale_factor,
            shared_expert_output=shared_expert_output,
            block_quant_group_size=block_quant_group_size,
            weight_bias=weight_bias,
            moe_finalize_backend=moe_finalize_backend,
            routed_scaling_factor=routed_scaling_factor,
        )
    channel = channel_of(workspace, AllReduceFusionWorkspace)
    if pattern not in PATTERN_NAMES:
        raise ValueError(f"pattern must be one of AllReduceFusionPattern, not {pattern!r}")
    checks = TensorChecks(workspace.device)
    is_reduction = pattern == AllReduceFusionPattern.kMoEReductionARResidualRMSNorm
    is_finalize = pattern in FINALIZE_PATTERNS
    reduction = (
        moe_reduction_device_num_experts,
        moe_reduction_scale_input,
        moe_reduction_active_experts_token_input,
        moe_reduction_token_input,
    )
    finalize = (expanded_idx_to_permuted_idx, expert_scale_factor, shared_expert_output)
    if not is_reduction:
        _reject(pattern, "moe_reduction_* arguments", *reduction)
    if not is_finalize:
        names = "expanded_idx_to_permuted_idx, expert_scale_factor or shared_expert_output"
        _reject(pattern, names, *finalize)
        if routed_scaling_factor != 1.0:
            _reject(pattern, "routed_scaling_factor", routed_scaling_factor)
    if moe_finalize_backend != "trtllm":
        raise ValueError(f"the one moe_finalize_backend is 'trtllm', not {moe_finalize_backend!r}")

    source: Source
    if is_reduction:
        source, shape = _reduction_source(checks, input, *reduction)
    elif is_finalize:
        source, shape = _finalize_source(checks, input, *finalize, routed_scaling_factor)
    else:
        source, shape = Rows(input), matrix_shape("input", input)
        checks.input("input", input, None, (input.dtype,), in_place=True)
    dtype = input.dtype
    dtypes = (dtype,)
    if use_oneshot is not None and type(use_oneshot) is not bool:
        use_oneshot = read_use_oneshot(use_oneshot)
    plan = plan_all_reduce(channel.geometry, *shape, dtype, use_oneshot)
    pdl, trigger_at_end = bool(launch_with_pdl), bool(trigger_completion_at_end)

    if pattern == AllReduceFusionPattern.kAllReduce:
        _reject(pattern, "residual_in or rms_gamma", residual_in, rms_gamma)
        _reject(pattern, "output but `output`", residual_out, norm_out, quant_out, scale_out)
        _reject(pattern, "scale_factor or group size", scale_factor, block_quant_group_size)
        output = torch.empty_like(input) if output is None else output
        checks.output("output", output, shape, dtypes, in_place=True)
        channel.run(plan, source, Store(output), pdl, trigger_at_end)
        return checks.for_inference(output)

    gamma = required("rms_gamma", rms_gamma)
    checks.input("residual_in", required("residual_in", residual_in), shape, dtypes, in_place=True)
    checks.input("rms_gamma", gamma, shape[1:], (dtype, torch.float32))
    quantizer = QUANTIZER_OF_PATTERN.get(pattern)
    if quantizer is None and quant_out is not None and (is_reduction or is_finalize):
        quantizer, scale_factor = Quantizer.NVFP4, 1.0 if scale_factor is None else scale_factor
    if quantizer is not Quantizer.GROUP_FP8:
        _reject(pattern, "block_quant_group_size", block_quant_group_size)
    if quantizer is None:
        _reject(pattern, "quant_out, scale_out or scale_factor", quant_out, scale_out, scale_factor)
        quantization = _NO_QUANTIZATION
        result = norm_out = input.new_empty(shape) if norm_out is None else norm_out
    else:
        asked = (quant_out, scale_out, scale_factor, layout_code, block_quant_group_size)
        quantization, result = _quantization(checks, pattern, quantizer, shape, dtype, *asked)
        if norm_out is not None and returns_norm_out(workspace._asked_backend, pattern):
            result = norm_out
    for name, tensor in ("output", output), ("residual_out", residual_out), ("norm_out", norm_out):
        if tensor is not None:
            checks.output(name, tensor, shape, dtypes, in_place=True)
    eps, bias = finite("rms_eps", rms_eps, 0), finite("weight_bias", weight_bias)
    epilogue = Norm(gamma, eps, bias, residual_in, output, residual_out, norm_out, quantization)
    channel.run(plan, source, epilogue, pdl, trigger_at_end)
    return checks.for_inference(result, output, residual_out, norm_out, quant_out)


def trtllm_mnnvl_fused_allreduce_add_rmsnorm(
    input: Tensor,
    residual_in: Tensor,
    gamma: Tensor,
    workspace: AllReduceFusionWorkspace,
    epsilon: float | None = None,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    launch_with_pdl: bool = False,
    strategy: MNNVLAllreduceFusionStrategy = MNNVLAllreduceFusionStrategy.AUTO,
    weight_bias: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`kARResidualRMSNorm`, returning (norm, residual). `epsilon` defaults to the dtype's."""
    residual_out = torch.empty_like(input) if residual_out is None else residual_out
    normed = allreduce_fusion(
        input,
        workspace,
        AllReduceFusionPattern.kARResidualRMSNorm,
        launch_with_pdl,
        residual_out=residual_out,
        norm_out=output,
        residual_in=residual_in,
        rms_gamma=gamma,
        rms_eps=torch.finfo(input.dtype).eps if epsilon is None else epsilon,
        use_oneshot=as_use_oneshot(strategy),
        weight_bias=weight_bias,
    )
    return normed, residual_out


def _reject(pattern: int, names: str, *values: object) -> None:
    for value in values:
        if value is not None:
            raise ValueError(f"{PATTERN_NAMES[pattern]} takes no {names}")


def _reduction_source(
    checks: TensorChecks,
    input: Tensor,
    experts: int | None,
    weights: Tensor | None,
    rows: Tensor | None,
    shared: Tensor | None,
) -> tuple[Experts, tuple[int, int]]:
    """`input` gives the shape and dtype, and is not read."""
    tokens, hidden = shape = matrix_shape("input", input)
    name = "moe_reduction_device_num_experts"
    count = whole_number(name, required(name, experts), 0, 1 << 16)
    name = "moe_reduction_scale_input"
    checks.input(name, required(name, weights), (count, tokens), _FLOAT, alignment=4)
    name = "moe_reduction_active_experts_token_input"
    rows = required(name, rows)
    is_stacked = isinstance(rows, Tensor) and rows.dim() == 2
    rows_shape = (count * tokens, hidden) if is_stacked else (count, tokens, hidden)
    checks.input(name, rows, rows_shape, (input.dtype,))
    name = "moe_reduction_token_input"
    shared = required(name, shared)
    checks.input(name, shared, shape, (input.dtype,), in_place=True)
    stacked = rows.view(count * tokens, hidden)
    return Experts(stacked, count, None, weights, shared.view(shape), 1.0), shape


def _finalize_source(
    checks: TensorChecks,
    rows: Tensor,
    indices: Tensor | None,
    weights: Tensor | None,
    shared: Tensor | None,
    routed_factor: float,
) -> tuple[Experts, tuple[int, int]]:
    name = "expanded_idx_to_permuted_idx"
    indices = required(name, indices)
    tokens, top_k = matrix_shape(name, indices)
    shape = (tokens, matrix_shape("input", rows)[1])
    checks.input("input", rows, None, (rows.dtype,))
    checks.input(name, indices, None, (torch.int32,), alignment=4)
    weight_dtypes = (rows.dtype, torch.float32)
    if weights is not None:
        checks.input("expert_scale_factor", weights, (tokens, top_k), weight_dtypes, alignment=1)
    if shared is not None:
        checks.input("shared_expert_output", shared, shape, (rows.dtype,), in_place=True)
    factor = finite("routed_scaling_factor", routed_factor)
    return Experts(rows, top_k, indices, weights, shared, factor), shape


def _quantization(
    checks: TensorChecks,
    pattern: int,
    quantizer: Quantizer,
    shape: tuple[int, int],
    dtype: torch.dtype,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    scale_factor: Tensor | float | None,
    layout_code: int | None,
    group_size: int | None,
) -> tuple[Quantization, Tensor]:
    tokens, hidden = shape
    scale: Tensor | float = 1.0
    if quantizer not in (Quantizer.STATIC_FP8, Quantizer.NVFP4):
        _reject(pattern, "scale_factor", scale_factor)
    else:
        scale = checks.scale("scale_factor", required("scale_factor", scale_factor))
    if layout_code not in (None, *formats.ScaleLayout):
        raise ValueError(f"layout_code must be one of QuantizationSFLayout, not {layout_code!r}")
    layout = int(layout_code or formats.ScaleLayout.SWIZZLED_128x4)

    if quantizer == Quantizer.STATIC_FP8:
        _reject(pattern, "scale_out", scale_out)
    elif quantizer == Quantizer.ROW_FP8:
        checks.output(
            "scale_out", required("scale_out", scale_out), (tokens, 1), _FLOAT, alignment=4
        )
    elif quantizer == Quantizer.GROUP_FP8:
        group_size = required("block_quant_group_size", group_size)
        _check_packed_scales(checks, required("scale_out", scale_out), shape, dtype, group_size)
    else:
        _check_block_scales(checks, required("scale_out", scale_out), shape, quantizer, layout)

    codes, columns = (_FP4, hidden // 2) if quantizer == Quantizer.NVFP4 else (_FP8, hidden)
    if quant_out is None:
        quant_out = torch.empty((tokens, columns), dtype=codes[0], device=checks.device)
    checks.output("quant_out", quant_out, (tokens, columns), codes, alignment=8)
    return Quantization(quantizer, quant_out, scale_out, scale, layout, group_size or 0), quant_out


def _check_block_scales(
    checks: TensorChecks,
    scale_out: Tensor,
    shape: tuple[int, int],
    quantizer: Quantizer,
    layout: int,
) -> None:
    tokens, hidden = shape
    block, kind = formats.MX_BLOCK_SIZE, torch.float8_e8m0fnu
    if quantizer == Quantizer.NVFP4:
        block, kind = formats.NVFP4_BLOCK_SIZE, torch.float8_e4m3fn
    if hidden % block:
        raise ValueError(f"{quantizer.name} needs a hidden size divisible by {block}, not {hidden}")
    checks.output("scale_out", scale_out, None, (kind, torch.uint8, torch.int32), alignment=1)
    needed = formats.scale_count(tokens, hidden // block, layout)
    if scale_out.nbytes < needed:
        raise ValueError(
            f"scale_out must hold {needed} bytes in the {formats.ScaleLayout(layout).name} layout, "
            f"not {scale_out.nbytes}"
        )


def _check_packed_scales(
    checks: TensorChecks, scale_out: Tensor, shape: tuple[int, int], dtype: torch.dtype, size: int
) -> None:
    tokens, hidden = shape
    smallest = VECTOR_BYTES // dtype.itemsize
    size = whole_number("block_quant_group_size", size, smallest, smallest * WARP_SIZE)
    if size & (size - 1) or hidden % size:
        raise ValueError(
            f"block_quant_group_size must be a power of two that divides {hidden}, not {size}"
        )
    words, padded_tokens = ceil_div(hidden // size, 4), round_up(tokens, 4)
    found = matrix_shape("scale_out", scale_out)
    rows_fit = tokens <= 1 or scale_out.stride(0) == 1
    columns_fit = tokens == 0 or words == 1 or scale_out.stride(1) == padded_tokens
    if found != (tokens, words) or not (rows_fit and columns_fit):
        raise ValueError(
            f"scale_out must have shape {(tokens, words)} and strides {(1, padded_tokens)}, not "
            f"{found} and {scale_out.stride()}"
        )
    span = scale_out.as_strided(((words - 1) * padded_tokens + tokens,), (1,))
    checks.output("scale_out", span, None, (torch.int32,), alignment=4)
