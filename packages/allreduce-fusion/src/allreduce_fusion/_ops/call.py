"""The calls of `allreduce_fusion`, `reduce_scatter` and `all_gather`: their checks and rounds."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.formats import ScaleLayout
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.settings import choice, whole_number

from .._channels.base import Channel
from .._round.abi import Plan
from .._round.epilogues import Epilogue, Gathered, Norm, NormQuantization, Store
from .._round.plan import (
    MAX_ROWS,
    plan_all_gather,
    plan_all_reduce,
    plan_reduce_scatter,
    share_size,
    signed,
)
from .._round.sources import Rows, TokenShare, WeightedExperts
from .._workspace import AllReduceFusionWorkspace
from .checks import TensorChecks, batch_and_width, finite, required
from .patterns import (
    FINALIZE_PATTERNS,
    MOE_PATTERNS,
    PATTERN_NAMES,
    AllReduceFusionPattern,
    gathered_shape,
    last_output,
    quantizer_of,
    returns_norm_out,
    without_unused,
)
from .planned import OUTPUTS, Parameters, PlannedCall
from .quantized import check_gathered_scales, check_quantization, kernel_quantizes

_OF_ROWS = ("input", *OUTPUTS, "residual_in", "rms_gamma", "scale_factor")
_LAUNCH = ("launch_with_pdl", "trigger_completion_at_end")
ALL_REDUCE = Parameters(
    "allreduce_fusion",
    (
        *_OF_ROWS,
        "moe_reduction_scale_input",
        "moe_reduction_active_experts_token_input",
        "moe_reduction_token_input",
        "expanded_idx_to_permuted_idx",
        "expert_scale_factor",
        "shared_expert_output",
    ),
    (
        "pattern",
        *_LAUNCH,
        "rms_eps",
        "layout_code",
        "use_oneshot",
        "moe_reduction_device_num_experts",
        "block_quant_group_size",
        "weight_bias",
        "moe_finalize_backend",
        "routed_scaling_factor",
    ),
)
REDUCE_SCATTER = Parameters(
    "reduce_scatter",
    _OF_ROWS,
    ("pattern", *_LAUNCH, "rms_eps", "weight_bias", "layout_code", "block_quant_group_size"),
)
ALL_GATHER = Parameters(
    "all_gather",
    ("input", "output", "scale_in", "scale_out"),
    ("num_tokens", "layout_code", *_LAUNCH),
)

# The argument behind each pointer of a kernel.
_ROWS = {"source.rows": "input"}
_REDUCTION = {
    "source.rows": "moe_reduction_active_experts_token_input",
    "source.weights": "moe_reduction_scale_input",
    "source.shared": "moe_reduction_token_input",
}
_FINALIZE = {
    "source.rows": "input",
    "source.indices": "expanded_idx_to_permuted_idx",
    "source.weights": "expert_scale_factor",
    "source.shared": "shared_expert_output",
}
_STORE = {"store.output": "output"}
_NORM = {
    "norm.residual": "residual_in",
    "norm.gamma": "rms_gamma",
    "norm.sum_out": "output",
    "norm.residual_out": "residual_out",
    "norm.norm_out": "norm_out",
    "norm.quant_out": "quant_out",
    "norm.scale_out": "scale_out",
    "norm.scale_tensor": "scale_factor",
}
_GATHER = {
    "share.values": "input",
    "share.scales": "scale_in",
    "gathered.values": "output",
    "gathered.scales": "scale_out",
}


class Call(PlannedCall):
    """Raises unless `arguments`, by name, make a good call of `allreduce_fusion`."""

    _parameters = ALL_REDUCE

    def __init__(self, workspace: AllReduceFusionWorkspace, arguments: dict[str, Any]) -> None:
        pattern = arguments["pattern"]
        if pattern not in PATTERN_NAMES:
            raise ValueError(f"pattern must be one of AllReduceFusionPattern, not {pattern!r}")
        given, checks = without_unused(arguments), TensorChecks(workspace.device)
        batch, self._hidden, pointers = self._check_source(checks, given)
        plan, batch = self._plan_round(workspace, given, batch)
        plan, self._tokens = signed(plan, int(pattern)), math.prod(batch)
        pointers = {**pointers, **self._check_epilogue(checks, given, (*batch, self._hidden))}
        last = last_output(given, batch)
        prefers_norm = given["norm_out"] is not None and self._prefers_norm(workspace, pattern)
        returned = "norm_out" if prefers_norm else last[0]
        super().__init__(workspace, self._parameters, given, checks, plan, pointers, last, returned)

    def _plan_round(
        self, workspace: AllReduceFusionWorkspace, given: dict[str, Any], batch: tuple[int, ...]
    ) -> tuple[Plan, tuple[int, ...]]:
        """The plan, and the batch dimensions of the rows that reach the epilogue."""
        shape = (math.prod(batch), self._hidden, given["input"].dtype)
        return plan_all_reduce(workspace._spec, *shape, given["use_oneshot"]), batch

    def _prefers_norm(self, workspace: AllReduceFusionWorkspace, pattern: int) -> bool:
        return returns_norm_out(workspace._asked_backend, pattern)

    def _run_unrecorded(self, channel: Channel, at: dict[str, Tensor], scale: float | None) -> None:
        source, epilogue = self._source(at), self._epilogue(at, scale)
        dtype = source.rows.dtype
        if not isinstance(epilogue, Norm) or kernel_quantizes(epilogue.quantization, dtype):
            self._run_and_record(channel, source, epilogue)
            return
        shape, normed = (self._tokens, self._hidden), epilogue.norm_out
        normed = source.rows.new_empty(shape) if normed is None else normed
        unquantized = epilogue._replace(norm_out=normed, quantization=NormQuantization())
        channel.run(self._plan, source, unquantized, *self._launch_options)
        # As a kernel does, it writes to any tensor.
        with torch.inference_mode(), own_arithmetic(normed.device):
            epilogue.quantization.apply(normed.view(shape))

    def _source(self, at: dict[str, Tensor]) -> Rows | WeightedExperts:
        if self._experts is None:
            return Rows(at["source.rows"])
        indices, shared = at.get("source.indices"), at.get("source.shared")
        return WeightedExperts(
            at["source.rows"].view(-1, self._hidden),
            self._experts,
            None if indices is None else indices.view(self._tokens, self._experts),
            at.get("source.weights"),
            None if shared is None else shared.view(self._tokens, self._hidden),
            self._routed_factor,
        )

    def _epilogue(self, at: dict[str, Tensor], scale: float | None) -> Epilogue:
        if "store.output" in at:
            return Store(at["store.output"])
        quantization = self._quantization._replace(
            quant_out=at.get("norm.quant_out"),
            scale_out=at.get("norm.scale_out"),
            scale=at.get("norm.scale_tensor", scale or 1.0),
        )
        rows = (at.get(f"norm.{it}") for it in ("residual", "sum_out", "residual_out", "norm_out"))
        residual, sum_out, residual_out, norm_out = rows
        gamma, eps, bias = at["norm.gamma"], self._eps, self._bias
        return Norm(gamma, eps, bias, residual, sum_out, residual_out, norm_out, quantization)

    def _check_source(
        self, checks: TensorChecks, given: dict[str, Any]
    ) -> tuple[tuple[int, ...], int, dict[str, str]]:
        """The batch dimensions of the tokens, the hidden size, and the source's pointers."""
        pattern, rows = given["pattern"], given["input"]
        # FlashInfer has two implementations of one function.
        choice("moe_finalize_backend", given["moe_finalize_backend"], ("trtllm", "cake"))
        batch, hidden = batch_and_width("input", rows)
        self._experts: int | None = None
        self._routed_factor = finite("routed_scaling_factor", given["routed_scaling_factor"])
        if pattern in FINALIZE_PATTERNS:
            batch, self._experts = _check_finalize(checks, given)
            return batch, hidden, _FINALIZE
        if self._routed_factor != 1.0:
            raise ValueError(f"{PATTERN_NAMES[pattern]} takes no routed_scaling_factor")
        if pattern == AllReduceFusionPattern.kMoEReductionARResidualRMSNorm:
            self._experts = _check_reduction(checks, given, batch, hidden)
            return batch, hidden, _REDUCTION
        checks.input("input", rows, None, (rows.dtype,), in_place=True)
        return batch, hidden, _ROWS

    def _check_epilogue(
        self, checks: TensorChecks, given: dict[str, Any], shape: tuple[int, ...]
    ) -> dict[str, str]:
        """The epilogue's pointers."""
        pattern, dtype = given["pattern"], given["input"].dtype
        if has_norm := pattern != AllReduceFusionPattern.kAllReduce:
            gamma, residual = (required(it, given[it]) for it in ("rms_gamma", "residual_in"))
            checks.input("residual_in", residual, shape, (dtype,), in_place=True)
            checks.input("rms_gamma", gamma, shape[-1:], (dtype, torch.float32))
            self._eps = finite("rms_eps", given["rms_eps"], 0)
            self._bias = finite("weight_bias", given["weight_bias"])
            quantizer = quantizer_of(pattern, given["quant_out"])
            self._quantization = check_quantization(checks, quantizer, shape, given)
        for name in "output", "residual_out", "norm_out":
            if given[name] is not None:
                checks.output(name, given[name], shape, (dtype,), in_place=True)
        return _NORM if has_norm else _STORE


class ScatterCall(Call):
    """Likewise of `reduce_scatter`."""

    _parameters = REDUCE_SCATTER

    def _check_source(
        self, checks: TensorChecks, given: dict[str, Any]
    ) -> tuple[tuple[int, ...], int, dict[str, str]]:
        if (pattern := given["pattern"]) in MOE_PATTERNS:
            raise ValueError(f"reduce_scatter takes no MoE pattern: {PATTERN_NAMES[pattern]}")
        rows, self._experts = given["input"], None
        batch, hidden = batch_and_width("input", rows)
        checks.input("input", rows, None, (rows.dtype,), in_place=True)
        return batch, hidden, _ROWS

    def _plan_round(
        self, workspace: AllReduceFusionWorkspace, given: dict[str, Any], batch: tuple[int, ...]
    ) -> tuple[Plan, tuple[int, ...]]:
        tokens, dtype = math.prod(batch), given["input"].dtype
        plan = plan_reduce_scatter(workspace._spec, tokens, self._hidden, dtype)
        return plan, (share_size(tokens, workspace.world_size, workspace.rank),)

    def _prefers_norm(self, workspace: AllReduceFusionWorkspace, pattern: int) -> bool:
        return False


class GatherCall(PlannedCall):
    """Likewise of `all_gather`."""

    def __init__(self, workspace: AllReduceFusionWorkspace, given: dict[str, Any]) -> None:
        rows, output, checks = given["input"], given["output"], TensorChecks(workspace.device)
        ranks, rank = workspace.world_size, workspace.rank
        batch, width = batch_and_width("input", rows)
        if rows.itemsize > 4:
            raise ValueError(f"input must have a dtype of at most 4 bytes, not {rows.dtype}")
        checks.input("input", rows, None, (rows.dtype,))
        if given["num_tokens"] is not None:
            whole_number("num_tokens", given["num_tokens"], 0, MAX_ROWS)
        shape = gathered_shape(given, ranks)
        self._own, self._tokens = math.prod(batch), int(math.prod(shape[:-1]))
        if self._own != (share := share_size(self._tokens, ranks, rank)):
            raise ValueError(
                f"rank {rank} of {ranks} has {share} of {self._tokens} tokens, but input has "
                f"{self._own}"
            )
        self._longest = share_size(self._tokens, ranks, 0)
        self._layout = check_gathered_scales(checks, given, self._own, self._tokens)
        if output is not None:
            checks.output("output", output, shape, (rows.dtype,))
        scales = given["scale_in"]
        self._scale_bytes = 0 if scales is None else scales.shape[-1] * scales.itemsize
        dtypes = rows.dtype, None if scales is None else scales.dtype
        self._width, sizes = width, (width * rows.itemsize, self._scale_bytes)
        plan = plan_all_gather(workspace._spec, self._tokens, *sizes, dtypes)
        last = ("output", shape, rows.dtype)
        super().__init__(workspace, ALL_GATHER, given, checks, plan, _GATHER, last, "output")

    def _run_unrecorded(self, channel: Channel, at: dict[str, Tensor], scale: float | None) -> None:
        scale_in, scale_out = at.get("share.scales"), at.get("gathered.scales")
        if scale_in is not None:
            scale_in = scale_in.view(self._own, scale_in.shape[-1])
        if scale_out is not None and self._layout == ScaleLayout.LINEAR:
            scale_out = scale_out.view(self._tokens, scale_out.shape[-1])
        share = TokenShare(at["share.values"].view(self._own, self._width), scale_in, self._longest)
        output = at["gathered.values"].view(self._tokens, self._width)
        gathered = Gathered(output, scale_out, self._layout, self._scale_bytes)
        self._run_and_record(channel, share, gathered)


def _check_reduction(
    checks: TensorChecks, given: dict[str, Any], batch: tuple[int, ...], hidden: int
) -> int:
    """The number of experts. `input` gives the shape and dtype, and is not read."""
    name, dtype = "moe_reduction_device_num_experts", given["input"].dtype
    if given["input"].device != checks.device:
        raise ValueError(
            f"input is on {given['input'].device}, and the workspace on {checks.device}"
        )
    experts, tokens = whole_number(name, required(name, given[name]), 0, 1 << 16), math.prod(batch)
    for name, row, kind, alignment in (
        ("moe_reduction_scale_input", (), torch.float32, 4),
        ("moe_reduction_active_experts_token_input", (hidden,), dtype, 16),
    ):
        tensor = required(name, given[name])
        checks.input(name, tensor, None, (kind,), alignment=alignment)
        shapes = [(experts, *batch), (experts, tokens), (experts * tokens,)]
        if 1 in (experts, tokens):  # Token-major order is then the same.
            shapes.append((tokens, experts))
        is_flat = tensor.shape == (math.prod((experts, tokens, *row)),)
        if not is_flat and all(tensor.shape != (*shape, *row) for shape in shapes):
            raise ValueError(
                f"{name} is expert-major: it must have shape {(*shapes[0], *row)}, not "
                f"{tuple(tensor.shape)}"
            )
    name = "moe_reduction_token_input"
    checks.input(name, required(name, given[name]), (*batch, hidden), (dtype,), in_place=True)
    return experts


def _check_finalize(checks: TensorChecks, given: dict[str, Any]) -> tuple[tuple[int, ...], int]:
    """The batch dimensions of the tokens, and top-k."""
    name, rows = "expanded_idx_to_permuted_idx", given["input"]
    batch, top_k = batch_and_width(name, required(name, given[name]))
    checks.input("input", rows, None, (rows.dtype,))
    checks.input(name, given[name], None, (torch.int32,), alignment=4)
    if given[name := "expert_scale_factor"] is not None:
        checks.input(name, given[name], (*batch, top_k), (rows.dtype, torch.float32), alignment=1)
    if given[name := "shared_expert_output"] is not None:
        checks.input(name, given[name], (*batch, rows.shape[-1]), (rows.dtype,), in_place=True)
    return batch, top_k
