"""The constants that callers pass."""

from __future__ import annotations

import enum
from typing import Any

import torch

from mnnvl_memory.formats import ScaleLayout
from mnnvl_memory.settings import flag

from .._round.abi import Quantizer, Transport
from .._round.plan import preferred_transport, row_vectors


class AllReduceFusionPattern:
    """What `allreduce_fusion` computes. Plain integers, so that compilers can trace them."""

    kAllReduce = 0
    kARResidualRMSNorm = 1
    kARResidualRMSNormFP8Quant = 2
    kARResidualRMSNormFP4Quant = 3
    kARResidualRMSNormOutFP8Quant = 4
    kARResidualRMSNormOutFP4Quant = 5
    kMoEReductionARResidualRMSNorm = 6
    kMoEFinalizeARResidualRMSNorm = 7
    kARResidualRMSNormPerTokenGroupFP8PackedQuant = 8
    kARResidualRMSNormOutPerTokenGroupFP8PackedQuant = 9
    kARResidualRMSNormDynamicFP8Quant = 10
    kARResidualRMSNormOutDynamicFP8Quant = 11
    kMoEFinalizeARResidualRMSNormFP8Quant = 12
    kARResidualRMSNormMXFP8Quant = 13
    kARResidualRMSNormOutMXFP8Quant = 14


class QuantizationSFLayout:
    """How NVFP4 and MXFP8 scales lie in `scale_out`."""

    SWIZZLED_128x4 = int(ScaleLayout.SWIZZLED_128x4)
    SWIZZLED_8x4 = int(ScaleLayout.SWIZZLED_8x4)
    LINEAR = int(ScaleLayout.LINEAR)


class MNNVLAllreduceFusionStrategy(enum.Enum):
    """One-shot crosses the links once and sends more; two-shot crosses twice and sends less."""

    ONESHOT = 0
    TWOSHOT = 1
    AUTO = 99

    @staticmethod
    def select_strategy(
        tp_size: int, num_tokens: int, hidden_dim: int, dtype: torch.dtype
    ) -> MNNVLAllreduceFusionStrategy:
        """What `AUTO` means for this shape, in a workspace that has room for both."""
        transport = preferred_transport(tp_size, num_tokens, row_vectors(hidden_dim, dtype))
        kind = MNNVLAllreduceFusionStrategy
        return kind.ONESHOT if transport == Transport.ONE_SHOT else kind.TWOSHOT


def as_use_oneshot(strategy: MNNVLAllreduceFusionStrategy | int) -> bool | None:
    """`strategy`, which may be FlashInfer's enum, as a value for `use_oneshot`."""
    chosen = MNNVLAllreduceFusionStrategy(getattr(strategy, "value", strategy))
    if chosen is MNNVLAllreduceFusionStrategy.AUTO:
        return None
    return chosen is MNNVLAllreduceFusionStrategy.ONESHOT


def read_use_oneshot(value: object) -> bool | None:
    """Every member of an enum is true, so a strategy given as `use_oneshot` is read as one."""
    if isinstance(value, enum.Enum):
        return as_use_oneshot(value.value)
    return None if value is None else flag("use_oneshot", value)


PATTERN_NAMES = {
    value: name for name, value in vars(AllReduceFusionPattern).items() if name.startswith("k")
}

_P = AllReduceFusionPattern
QUANTIZER_OF_PATTERN = {
    _P.kARResidualRMSNormFP8Quant: Quantizer.STATIC_FP8,
    _P.kARResidualRMSNormOutFP8Quant: Quantizer.STATIC_FP8,
    _P.kMoEFinalizeARResidualRMSNormFP8Quant: Quantizer.STATIC_FP8,
    _P.kARResidualRMSNormFP4Quant: Quantizer.NVFP4,
    _P.kARResidualRMSNormOutFP4Quant: Quantizer.NVFP4,
    _P.kARResidualRMSNormPerTokenGroupFP8PackedQuant: Quantizer.GROUP_FP8,
    _P.kARResidualRMSNormOutPerTokenGroupFP8PackedQuant: Quantizer.GROUP_FP8,
    _P.kARResidualRMSNormDynamicFP8Quant: Quantizer.ROW_FP8,
    _P.kARResidualRMSNormOutDynamicFP8Quant: Quantizer.ROW_FP8,
    _P.kARResidualRMSNormMXFP8Quant: Quantizer.MXFP8,
    _P.kARResidualRMSNormOutMXFP8Quant: Quantizer.MXFP8,
}
FINALIZE_PATTERNS = (_P.kMoEFinalizeARResidualRMSNorm, _P.kMoEFinalizeARResidualRMSNormFP8Quant)


class MNNVLQuantType:
    """The quantiser of `trtllm_mnnvl_fused_allreduce_add_rmsnorm_quant`."""

    NONE = 0
    FP8 = 1
    NVFP4 = 2
    DYNAMIC_FP8 = 3
    MXFP8 = 4
    PER_TOKEN_GROUP_FP8_PACKED = 5


_OF_NORM = ("residual_in", "rms_gamma", "residual_out", "norm_out")
_OF_REDUCTION = (
    "moe_reduction_device_num_experts",
    "moe_reduction_scale_input",
    "moe_reduction_active_experts_token_input",
    "moe_reduction_token_input",
)
_OF_FINALIZE = ("expanded_idx_to_permuted_idx", "expert_scale_factor", "shared_expert_output")
MOE_PATTERNS = (_P.kMoEReductionARResidualRMSNorm, *FINALIZE_PATTERNS)


def quantizer_of(pattern: int, quant_out: object) -> Quantizer | None:
    """An MoE pattern with no quantiser of its own makes NVFP4 if it is given a `quant_out`."""
    is_nvfp4 = pattern in MOE_PATTERNS and quant_out is not None
    return QUANTIZER_OF_PATTERN.get(pattern, Quantizer.NVFP4 if is_nvfp4 else None)


def without_unused(call: dict[str, Any]) -> dict[str, Any]:
    """`allreduce_fusion`'s arguments, with None for those that their pattern has no use for.

    FlashInfer ignores them, so its callers may pass one set of arguments for every pattern.
    """
    pattern = call["pattern"]
    quantizer = quantizer_of(pattern, call.get("quant_out"))
    uses = (
        (_OF_NORM, pattern != _P.kAllReduce),
        (_OF_REDUCTION, pattern == _P.kMoEReductionARResidualRMSNorm),
        (_OF_FINALIZE, pattern in FINALIZE_PATTERNS),
        (("quant_out",), quantizer is not None),
        (("scale_out",), quantizer not in (None, Quantizer.STATIC_FP8)),
        (("scale_factor",), quantizer in (Quantizer.STATIC_FP8, Quantizer.NVFP4)),
        (("block_quant_group_size",), quantizer == Quantizer.GROUP_FP8),
    )
    return {**call, **{name: None for names, is_used in uses if not is_used for name in names}}


def last_output(
    call: dict[str, Any], batch: tuple[int, ...] | None = None
) -> tuple[str, tuple[int, ...], torch.dtype]:
    """The name of the pattern's last output, and the shape and dtype that it is allocated with.

    Its `batch` dimensions are by default those of the tokens.
    """
    pattern, rows = call["pattern"], call["input"]
    indices = call.get("expanded_idx_to_permuted_idx")
    if batch is None:
        batch = (rows if indices is None else indices).shape[:-1]
    hidden = rows.shape[-1]
    quantizer = quantizer_of(pattern, call.get("quant_out"))
    if quantizer is None:
        return "output" if pattern == _P.kAllReduce else "norm_out", (*batch, hidden), rows.dtype
    if quantizer == Quantizer.NVFP4:
        return "quant_out", (*batch, hidden // 2), torch.uint8
    return "quant_out", (*batch, hidden), torch.float8_e4m3fn


def gathered_shape(call: dict[str, Any], ranks: int) -> tuple[int, ...]:
    """The shape of `all_gather`'s result."""
    rows, output = call["input"], call["output"]
    if call["num_tokens"] is not None:
        return call["num_tokens"], rows.shape[-1]
    if output is not None and output.dim() > 1:
        return *output.shape[:-1], rows.shape[-1]
    return ranks * rows.shape[0], *rows.shape[1:]


def returns_norm_out(asked_backend: str, pattern: int) -> bool:
    """FlashInfer's "trtllm" backend prefers a given `norm_out` to `quant_out`."""
    is_preferred = asked_backend == "trtllm" and pattern != _P.kARResidualRMSNormOutMXFP8Quant
    return is_preferred or pattern not in QUANTIZER_OF_PATTERN
