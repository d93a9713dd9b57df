"""The one-sided kernel libraries."""

from __future__ import annotations

import ctypes
import dataclasses
from pathlib import Path
from typing import NamedTuple

import torch

from mnnvl_memory.kernels import KernelLibrary

from . import _abi

_SOURCES = Path(__file__).with_name("csrc")
_MAX_SHARED_BYTES = 31 * _abi.STAGE_BYTES


def _library(name: str, *sources: str) -> KernelLibrary:
    paths = [_SOURCES / f"{source}.cu" for source in ("bindings", *sources)]
    return KernelLibrary(name, paths, mirrors=_abi.MIRRORS)


GENERAL = _library(
    "moe_a2a",
    "protocols/fence_combine",
    "protocols/sentinel",
    "protocols/fence_dispatch",
    "received_rows",
)
CFT = dataclasses.replace(
    _library("moe_a2a_cft", "protocols/cft"),
    architectures=("sm_100a", "sm_103a"),
    minimum_nvcc=(13, 4),
)


class Geometry(NamedTuple):
    """One exact shape, for which the fence kernels can be compiled with constants."""

    ranks: int
    top_k: int
    dispatch_row_bytes: int
    combine_row_bytes: int

    def library(self) -> KernelLibrary:
        defines = {f"MOE_A2A_{name.upper()}": value for name, value in self._asdict().items()}
        general = _library("moe_a2a_cake", "protocols/fence_combine", "protocols/fence_dispatch")
        return dataclasses.replace(general, defines=defines)


class LoadedKernels:
    """A library whose kernels are all loaded on the device of `anchor`."""

    def __init__(self, library: KernelLibrary, anchor: torch.Tensor) -> None:
        module = library.load(anchor.device)
        listing = str(module.load_kernels(anchor, _MAX_SHARED_BYTES))
        self._addresses = {name: int(at) for name, at in map(str.split, listing.splitlines())}
        self._launch = module.launch
        self._anchor = anchor
        self.name = library.name

    def bind(
        self,
        kernel: str,
        args: ctypes.Structure,
        blocks: int,
        threads: int,
        shared_bytes: int,
        pdl: bool,
    ) -> BoundKernel:
        launch = _abi.Launch(
            self._addresses[kernel], ctypes.addressof(args), blocks, threads, shared_bytes, pdl
        )
        return BoundKernel(self, f"{self.name}.{kernel}", launch, args)


class BoundKernel:
    """A kernel with its grid. Calling it launches with whatever its arguments hold then."""

    def __init__(
        self, kernels: LoadedKernels, name: str, launch: _abi.Launch, args: ctypes.Structure
    ) -> None:
        self.name = name
        self._alive = launch, args
        self._launch = kernels._launch
        self._arguments = kernels._anchor, ctypes.addressof(launch)

    def __call__(self) -> None:
        self._launch(*self._arguments)
