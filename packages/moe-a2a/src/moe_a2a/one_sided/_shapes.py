"""Everything about a dispatch or a combine except its data."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

import torch

from ..quantization import Quantization
from ..tensors import MAX_TOP_K, SUMMABLE_DTYPES, int32_ids
from . import _abi

_HALVES = (torch.bfloat16, torch.float16)
ALL_RANKS = (1 << _abi.MAX_RANKS) - 1
#: False, True for unscaled e4m3, or "scaled" for e4m3 with an FP32 scale for each 256 values.
LowPrecision: TypeAlias = bool | Literal["scaled"]


def check_low_precision(choice: object) -> None:
    if choice not in (False, True, "scaled"):
        raise ValueError(f"low-precision combine must be False, True or 'scaled', not {choice!r}")


def can_quantize(wanted: Quantization) -> bool:
    """Whether a dispatch can do this on the way out."""
    return wanted.format != "mxfp4" and wanted.dtype in _HALVES and wanted.hidden % 32 == 0


def signature(rows: int, *shared: object) -> int:
    """32 bits that ranks compare. They always differ if only `rows` does."""
    return zlib.crc32(repr(shared).encode()) ^ rows


@dataclass(frozen=True)
class DispatchShape:
    """`tokens` own tokens, of at most `rows` on any rank, with payloads of `row_bytes` each.

    Empty rows of payload `ids_payload` get `invalid_id`. With `quantization`, the last payload
    is given unquantised, and its `row_bytes` and dtype are those on the wire.
    """

    tokens: int
    rows: int
    top_k: int
    num_experts: int
    row_bytes: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    _: KW_ONLY
    ids_payload: int | None = None
    invalid_id: int = -1
    stats_count: int = 0
    rank_mask: int = ALL_RANKS
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= MAX_TOP_K:
            raise ValueError(f"top_k must be from 1 to {MAX_TOP_K}, not {self.top_k}")
        if not 1 <= self.num_experts < 1 << 30:
            raise ValueError(f"num_experts must be from 1 to 2^30, not {self.num_experts}")
        if not 1 <= len(self.row_bytes) <= _abi.MAX_PAYLOADS or min(self.row_bytes) < 1:
            raise ValueError(
                f"dispatch takes 1 to {_abi.MAX_PAYLOADS} payloads, none of them empty, not "
                f"payloads of {list(self.row_bytes)} bytes per token"
            )
        if self.tokens > self.rows:
            raise ValueError(f"{self.tokens} tokens exceed this round's maximum of {self.rows}")
        if self.quantization is not None and not can_quantize(self.quantization):
            raise (ValueError if self.quantization.dtype in _HALVES else TypeError)(
                "dispatch quantises BF16 or FP16 rows of a multiple of 32 to block FP8, MXFP8 or "
                f"NVFP4, which {self.quantization} is not"
            )

    def with_narrow_ids(
        self, ids: torch.Tensor, payloads: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The same with int32 ids, also where they are a payload."""
        narrow, payloads = int32_ids(ids, self.invalid_id), list(payloads)
        if narrow is not ids and self.ids_payload is not None:
            payloads[self.ids_payload] = narrow
        return narrow, payloads

    @property
    def token_bytes(self) -> int:
        """What travels for a token, with its scales."""
        scales = self.quantization.scales(1).row_bytes if self.quantization else 0
        return sum(self.row_bytes) + scales

    @property
    def shared(self) -> tuple[object, ...]:
        """What must be equal on all ranks, besides `rows`."""
        payloads = self.row_bytes, self.dtypes, self.quantization
        return self.top_k, self.num_experts, payloads, self.stats_count


@dataclass(frozen=True)
class CombineShape:
    """Partial rows of `hidden` values: one for each received row, or `grouped` by expert."""

    hidden: int
    dtype: torch.dtype
    _: KW_ONLY
    low_precision: LowPrecision = False
    grouped: bool = False
    quantization: Quantization | None = None
    #: Whether the tokens' owners give the weights of grouped rows now.
    weighs_late: bool = False

    def __post_init__(self) -> None:
        if self.weighs_late and not self.grouped:
            raise ValueError("only a grouped combine takes weights")
        if self.dtype not in SUMMABLE_DTYPES:
            raise TypeError(f"combine takes BF16, FP16 or FP32, not {self.dtype}")
        check_low_precision(self.low_precision)
        if self.low_precision and (self.dtype == torch.float32 or self.hidden % 8):
            raise ValueError(
                "low-precision combine takes BF16 or FP16 rows of a multiple of 8 values, not "
                f"{self.hidden} of {self.dtype}"
            )

    @property
    def row_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize

    @property
    def wire_row_bytes(self) -> int:
        """What travels for a row, without the scales of FP8."""
        return self.hidden if self.low_precision else self.row_bytes

    @property
    def shared(self) -> tuple[object, ...]:
        """What must be equal on all ranks."""
        return self.hidden, self.dtype, self.low_precision, self.grouped, self.weighs_late
