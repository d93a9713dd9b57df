"""The package's kernel libraries."""

from mnnvl_memory.kernels import KernelLibrary

from . import two_sided
from .one_sided._kernels import CFT, GENERAL, BoundKernel, Geometry, LoadedKernels

__all__ = ["CFT", "GENERAL", "BoundKernel", "Geometry", "LoadedKernels", "kernel_libraries"]


def kernel_libraries() -> list[KernelLibrary]:
    """What `mnnvl-memory build` compiles."""
    return [GENERAL, CFT, *two_sided.kernel_libraries()]
