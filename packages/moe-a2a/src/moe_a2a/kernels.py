"""The package's kernel libraries."""

from __future__ import annotations

import ctypes

import torch

from mnnvl_memory import kernels
from mnnvl_memory.kernels import KernelLibrary

from . import two_sided
from .experts import EXPERTS
from .one_launch import ONE_LAUNCH
from .one_sided._kernels import CFT, GENERAL, MAX_SHARED_BYTES, Geometry

__all__ = ["CFT", "GENERAL", "BoundKernel", "Geometry", "LoadedKernels", "kernel_libraries"]


def kernel_libraries() -> list[KernelLibrary]:
    """What `mnnvl-memory build` compiles."""
    return [GENERAL, CFT, EXPERTS, ONE_LAUNCH, *two_sided.kernel_libraries()]


class BoundKernel(kernels.BoundKernel):
    """A name of 0.1.0. New code uses `mnnvl_memory.kernels.BoundKernel`."""

    name: str

    def __init__(
        self, kernels: LoadedKernels, name: str, launch: ctypes.Structure, args: ctypes.Structure
    ) -> None:
        super().__init__(kernels, name, launch, args)  # type: ignore[arg-type]

    def __call__(self) -> None:
        super().__call__()


class LoadedKernels(kernels.LoadedKernels):
    """A name of 0.1.0. New code uses `mnnvl_memory.kernels.LoadedKernels`."""

    name: str

    def __init__(self, library: KernelLibrary, anchor: torch.Tensor) -> None:
        super().__init__(library, anchor.device, max_shared_bytes=MAX_SHARED_BYTES)

    def bind(  # type: ignore[override]
        self,
        kernel: str,
        args: ctypes.Structure,
        blocks: int,
        threads: int,
        shared_bytes: int,
        pdl: bool,
    ) -> BoundKernel:
        bound = super().bind(kernel, args, blocks, threads, shared_bytes, pdl)
        return BoundKernel(self, bound.name, bound.launch, args)
