"""What a caller may choose about the way that steps run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .._kernels import Geometry


@dataclass(frozen=True)
class Thresholds:
    """Up to how many tokens a rank each protocol is used. The fence protocol takes the rest.

    With `sentinel_max_tokens=None` the limit follows from the ranks, the row and the SMs.
    """

    sentinel_max_tokens: int | None = None
    cft_max_tokens_for_dispatch: int = 128
    cft_max_tokens_for_combine: int = 128


class Options(NamedTuple):
    """How steps run. `sms`, `thresholds` and `may_be_masked` must be equal on all ranks."""

    sms: int
    pdl: bool = True
    thresholds: Thresholds = Thresholds()
    geometry: Geometry | None = None
    #: Whether the caller chose `sms`. Long steps then take paths that get more out of each SM.
    budgeted: bool = False
    #: Whether ranks may pass a mask for one round. A rank is not told that it has been left out,
    #: so each dispatch then waits for its peers to begin before it sends.
    may_be_masked: bool = False
