"""A kernel that proves that the compiler or the cache, the driver and the GPU fit each other."""

from __future__ import annotations

import ctypes
from pathlib import Path

import torch

from ..kernels import KernelLibrary, LoadedKernels

_VALUE = 0x600D


class _Args(ctypes.Structure):
    _fields_ = (("word", ctypes.c_void_p), ("value", ctypes.c_int32))


TRIAL = KernelLibrary(
    "mnnvl_trial", [Path(__file__).with_name("trial.cu")], mirrors={"trial::Args": _Args}
)


def run_trial(device: torch.device) -> None:
    word = torch.zeros(1, dtype=torch.int32, device=device)
    LoadedKernels(TRIAL, device).launch("store", _Args(word.data_ptr(), _VALUE), 1, 1)
    if word.item() != _VALUE:
        raise RuntimeError("a kernel was launched and did not write its result")
