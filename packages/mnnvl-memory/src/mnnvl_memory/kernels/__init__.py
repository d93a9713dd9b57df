"""Compiles CUDA sources, once for each content and architecture, and launches their kernels."""

from ._cache import cache_directory, compiling_allowed
from ._launch import BoundKernel, LoadedKernels
from ._library import ARCHITECTURES, KernelLibrary, architecture_of
from ._tensor_maps import TensorMap

__all__ = [
    "ARCHITECTURES",
    "BoundKernel",
    "KernelLibrary",
    "LoadedKernels",
    "TensorMap",
    "architecture_of",
    "cache_directory",
    "compiling_allowed",
]
