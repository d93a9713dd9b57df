"""Compiles CUDA sources, once for each content and architecture, and launches their kernels."""

from ._launch import BoundKernel, LoadedKernels
from ._library import (
    ARCHITECTURES,
    KernelLibrary,
    architecture_of,
    cache_directory,
    compiling_allowed,
    logger,
)

__all__ = [
    "ARCHITECTURES",
    "BoundKernel",
    "KernelLibrary",
    "LoadedKernels",
    "architecture_of",
    "cache_directory",
    "compiling_allowed",
    "logger",
]
