"""The one-sided kernel libraries."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import NamedTuple

import torch

from mnnvl_memory import devices
from mnnvl_memory.kernels import KernelLibrary, LoadedKernels

from . import _abi

_SOURCES = Path(__file__).with_name("csrc")
_MAX_SHARED_BYTES = 31 * _abi.STAGE_BYTES
#: At least what any of the kernels declares for itself.
STATIC_SHARED_BYTES = 8 << 10


def _library(name: str, *sources: str) -> KernelLibrary:
    paths = [_SOURCES / f"{source}.cu" for source in ("bindings", *sources)]
    return KernelLibrary(name, paths, mirrors=_abi.MIRRORS, constants=_abi.CONSTANTS)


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


def max_shared_bytes(device: torch.device) -> int:
    """The most dynamic shared memory that a launch on `device` may ask for."""
    return min(_MAX_SHARED_BYTES, devices.shared_bytes_per_block(device) - STATIC_SHARED_BYTES)


def load(library: KernelLibrary, device: torch.device) -> LoadedKernels:
    return LoadedKernels(library, device, max_shared_bytes=max_shared_bytes(device))
