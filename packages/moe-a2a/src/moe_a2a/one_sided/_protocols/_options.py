"""What a caller may choose about the way that steps run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .._kernels import Geometry


@dataclass(frozen=True)
class Thresholds:
    """Up to how many tokens per rank each protocol is used. The fence protocol takes the rest.

    With `sentinel_max_tokens=None` the limit follows from the ranks, the row and the SMs.
    """

    sentinel_max_tokens: int | None = None
    cft_max_tokens_for_dispatch: int = 128
    cft_max_tokens_for_combine: int = 128


class Options(NamedTuple):
    """How steps run. `sms`, `thresholds` and the rules for masking must be equal on all ranks."""

    sms: int
    pdl: bool = True
    thresholds: Thresholds = Thresholds()
    geometry: Geometry | None = None
    #: Whether the caller chose `sms`. Long steps then take paths that get more out of each SM.
    budgeted: bool = False
    #: Whether ranks may pass a mask for one round. A rank is not told that it has been left out,
    #: so each dispatch then waits for its peers to begin before it sends.
    may_be_masked: bool = False
    #: Whether other streams run rounds too. The next kernel then starts only when a step has ended,
    #: so that it cannot take the SMs that such a round needs.
    shares_gpu: bool = False
    #: How many workers' buffers fit in a block's shared memory, if that is a limit. Each rank fills
    #: it in for its own GPU.
    most_buffers: int | None = None
