"""The constants that callers pass."""

from __future__ import annotations

import enum

from mnnvl_memory.formats import ScaleLayout
from mnnvl_memory.settings import flag

from .._round.abi import Quantizer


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


def returns_norm_out(asked_backend: str, pattern: int) -> bool:
    """FlashInfer's "trtllm" backend prefers a given `norm_out` to `quant_out`."""
    is_preferred = asked_backend == "trtllm" and pattern != _P.kARResidualRMSNormOutMXFP8Quant
    return is_preferred or pattern not in QUANTIZER_OF_PATTERN
