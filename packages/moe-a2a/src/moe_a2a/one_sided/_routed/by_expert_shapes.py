"""What a step of the exchange by expert is given, and where that lies in a bank of the inbox."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from mnnvl_memory.host_signals import HostSignals
from mnnvl_memory.sizes import ceil_div, round_up

from ...quantization import Format, Quantization, ScaleMatrix, SfLayout
from .. import _abi
from .._layout import ALIGNMENT
from .._rank import Halves
from .._shapes import signature
from . import abi
from .memory import FLAGS_OFFSET

PHASES = ("roll call", "dispatch", "combine")
ROLL_CALL, DISPATCH, COMBINE = range(3)
SIGNALS_OFFSET = FLAGS_OFFSET + round_up(ctypes.sizeof(abi.Mailbox), ALIGNMENT)
INBOX_OFFSET = SIGNALS_OFFSET + HostSignals.bytes_per_rank(_abi.MAX_RANKS)
#: The int32 words of `ExpertRoutes.kept` before its picks: see `KeptRoutes` in `csrc/args.cuh`.
KEPT_HEAD = 2 + _abi.MAX_RANKS
MAX_TOKENS = (1 << 16) - 1
#: A block's shared memory holds a word for each expert, or for each local one and 32 tokens.
MAX_SCRATCH_WORDS = 10240

#: Runs halves of one step. Its second argument counts the steps that have been sent since.
Run: TypeAlias = Callable[[Halves, int], None]


class Capacity(NamedTuple):
    ranks: int
    max_tokens: int
    experts: int
    top_k: int

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    @property
    def rows_per_expert(self) -> int:
        return self.ranks * self.max_tokens

    @property
    def scratch_words(self) -> int:
        return max(
            self.experts + self.local_experts, self.local_experts * ceil_div(self.max_tokens, 32)
        )

    def dispatch_offsets(self, row_bytes: list[int]) -> list[int]:
        """In a bank: of the counts, lists, entries and each matrix of rows, then of their end."""
        rows = self.rows_per_expert
        return _offsets(
            4 * self.experts,
            2 * self.experts * self.max_tokens,
            *(rows * it for it in (4 * self.top_k, *row_bytes)),
        )

    def combine_offsets(self, row_bytes: int) -> list[int]:
        """Of the rows and the weights in a bank, and then of their end."""
        picks = self.max_tokens * self.top_k
        return _offsets(picks * round_up(row_bytes, _abi.VECTOR_BYTES), self.ranks * picks * 8)


def _offsets(*sizes: int) -> list[int]:
    return list(itertools.accumulate((round_up(it, ALIGNMENT) for it in sizes), initial=0))


class DispatchShape(NamedTuple):
    """Rows of `columns` values, and `scale_columns` scales unless `format` makes those."""

    capacity: Capacity
    tokens: int
    columns: int
    dtype: torch.dtype
    format: Format | None
    scale_columns: int
    scale_dtype: torch.dtype | None
    sf_layout: SfLayout
    has_token_scales: bool

    @property
    def quantization(self) -> Quantization | None:
        return Quantization(self.format, self.dtype, self.columns) if self.format else None

    @property
    def values(self) -> tuple[int, torch.dtype]:
        """The columns and the dtype of the rows that the experts get."""
        if (quantization := self.quantization) is None:
            return self.columns, self.dtype
        return quantization.row_bytes, quantization.values_dtype

    @property
    def scales(self) -> ScaleMatrix | None:
        """Those of one expert."""
        rows, columns, dtype = self.capacity.rows_per_expert, self.scale_columns, self.scale_dtype
        if (quantization := self.quantization) is not None:
            columns, dtype = (made := quantization.scales(rows)).columns, made.dtype
        return None if dtype is None else ScaleMatrix(rows, columns, dtype, self.sf_layout)

    @property
    def wire_bytes(self) -> list[int]:
        """Of a token in each matrix of the inbox. NVFP4 is made by the receiver."""
        if self.format == "nvfp4":
            return [self.columns * self.dtype.itemsize]
        (columns, dtype), scales = self.values, self.scales
        sizes = columns * dtype.itemsize, scales.row_bytes if scales else 0
        return [it for it in (*sizes, 4 * self.has_token_scales) if it]

    @property
    def signature(self) -> int:
        return signature(0, "dispatch", self._replace(tokens=0))


class CombineShape(NamedTuple):
    capacity: Capacity
    tokens: int
    hidden: int
    dtype: torch.dtype

    @property
    def offsets(self) -> list[int]:
        return self.capacity.combine_offsets(self.hidden * self.dtype.itemsize)

    @property
    def signature(self) -> int:
        return signature(0, "combine", self._replace(tokens=0))


@dataclass(eq=False, slots=True)
class ExpertRoutes:
    """Where a dispatch has put each token. All of it lies on the device."""

    #: The exchange that made it.
    maker: object
    capacity: Capacity
    tokens: int
    #: int32 `[local experts, rows per expert]`: each used row's token at its source.
    origins: torch.Tensor
    #: int64 `[local experts, ranks]`: a source's first row at an expert << 32 | its count.
    ranges: torch.Tensor
    kept: torch.Tensor

    @property
    def labels(self) -> torch.Tensor:
        """int32 `[ranks]`: the number of the dispatch, as this rank and each other count."""
        return self.kept[KEPT_HEAD - _abi.MAX_RANKS :][: self.capacity.ranks]


class ExpertRows(NamedTuple):
    """`[local experts, ranks × max tokens, …]`, of which expert e uses the first `counts[e]`."""

    rows: torch.Tensor
    scales: torch.Tensor | None
    token_scales: torch.Tensor | None
    counts: torch.Tensor
    routes: ExpertRoutes


class Sent(NamedTuple):
    """The checked inputs of a dispatch."""

    ids: torch.Tensor
    #: The rows, then their scales and their token scales if those are given.
    payloads: list[torch.Tensor]
    #: FP32, one for each local expert or one for all.
    global_scales: torch.Tensor | None
    cumulative_counts: torch.Tensor | None
    #: int64 `[ranks]`, to which the waits are added.
    waited_ns: torch.Tensor | None


class Answered(NamedTuple):
    """The checked arguments of a combine."""

    routes: ExpertRoutes
    rows: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    output: torch.Tensor
    waited_ns: torch.Tensor | None
