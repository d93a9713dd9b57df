"""The package's kernel libraries."""

from __future__ import annotations

from mnnvl_memory.kernels import KernelLibrary

from . import one_launch, two_sided
from .experts import EXPERTS
from .one_sided._kernels import CFT, GENERAL
from .one_sided._routed.abi import ROUTED

__all__ = ["kernel_libraries"]


def kernel_libraries() -> list[KernelLibrary]:
    """What `mnnvl-memory build` compiles."""
    return [
        GENERAL,
        CFT,
        ROUTED,
        EXPERTS,
        *one_launch.kernel_libraries(),
        *two_sided.kernel_libraries(),
    ]
