"""Which protocol a step uses: a pure function of what all ranks share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from mnnvl_memory.sizes import ceil_div, round_up

from .. import _abi
from .._kernels import Geometry
from .._layout import CFT_RECORD_BYTES, WorkspaceLayout
from .._shapes import CombineShape, DispatchShape

Protocol: TypeAlias = Literal["fence", "sentinel", "cft"]

# The sentinel saves two link crossings a phase, and costs each SM passes over its share of the
# inbox: to poll it, to restore it, and in dispatch to copy it out. Up to these shares the passes
# take no longer than the crossings.
_SENTINEL_BYTES_PER_SM = {"dispatch": 14 * 1024, "combine": 56 * 1024}


@dataclass(frozen=True)
class Thresholds:
    """Up to how many tokens a rank each protocol is used. The fence protocol takes the rest.

    With `sentinel_max_tokens=None` the limit follows from the ranks, the row and the SMs.
    """

    sentinel_max_tokens: int | None = None
    cft_max_tokens_for_dispatch: int = 128
    cft_max_tokens_for_combine: int = 128


class Options(NamedTuple):
    """How steps run. `sms` and `thresholds` must be equal on all ranks."""

    sms: int
    pdl: bool = True
    thresholds: Thresholds = Thresholds()
    geometry: Geometry | None = None
    #: Whether the caller chose `sms`. Long steps then take paths that get more out of each SM.
    budgeted: bool = False


def sentinel_limit(layout: WorkspaceLayout, thresholds: Thresholds, sms: int, phase: str) -> int:
    """The most tokens a rank for which a phase uses the sentinel protocol."""
    limit = thresholds.sentinel_max_tokens
    if limit is None:
        inbox_bytes_per_token = max(layout.world_size - 1, 1) * max(layout.combine_row_bytes, 512)
        limit = max(sms * _SENTINEL_BYTES_PER_SM[phase] // inbox_bytes_per_token, 1)
    return min(limit, layout.sentinel_tokens)


def record_vectors(row_bytes: tuple[int, ...] | list[int]) -> int:
    """The vectors of payloads that travel packed, each padded to whole vectors."""
    return sum(ceil_div(size, _abi.VECTOR_BYTES) for size in row_bytes)


def dispatch_protocol(
    shape: DispatchShape, layout: WorkspaceLayout, thresholds: Thresholds, sms: int
) -> Protocol:
    if shape.quantization is not None:
        return "fence"
    padded = sum(
        round_up(it, _abi.VECTOR_BYTES) for it in shape.row_bytes if it % _abi.VECTOR_BYTES
    )
    cft_limit = min(layout.cft_dispatch_tokens, thresholds.cft_max_tokens_for_dispatch)
    if shape.rows <= cft_limit and padded <= CFT_RECORD_BYTES:
        return "cft"
    fits_inbox = sum(shape.row_bytes) <= layout.dispatch_row_bytes
    small = shape.rows <= sentinel_limit(layout, thresholds, sms, "dispatch")
    return "sentinel" if small and fits_inbox else "fence"


def combine_protocol(
    shape: CombineShape, rows: int, layout: WorkspaceLayout, thresholds: Thresholds, sms: int
) -> Protocol:
    if shape.low_precision or shape.grouped or shape.row_bytes % _abi.VECTOR_BYTES:
        return "fence"
    if rows <= min(layout.cft_combine_tokens, thresholds.cft_max_tokens_for_combine):
        return "cft"
    return "sentinel" if rows <= sentinel_limit(layout, thresholds, sms, "combine") else "fence"
