"""The one door to the CUDA driver. Nothing here runs at import."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver as cu

__all__ = [
    "DriverError",
    "attribute",
    "call",
    "checkCudaErrors",
    "context_of",
    "cu",
    "device_handle",
    "synchronize",
]

_PASSING_ERRORS = (802, 919)  # SYSTEM_NOT_READY and FABRIC_NOT_READY: a fabric is still starting.
_FABRIC_WAIT_SEC = 5.0
_RETRY_SEC = 0.05


class DriverError(RuntimeError):
    """A CUDA driver call returned an error."""


def checkCudaErrors(result: tuple[Any, ...], *, name: str = "a CUDA call") -> Any:
    """Unpack a cuda-bindings result: raise on a bad status, else return what follows it."""
    status, *values = result
    if int(status) != 0:
        raise DriverError(f"{name} returned {getattr(status, 'name', status)}")
    if not values:
        return None
    return values[0] if len(values) == 1 else tuple(values)


def call(name: str, *args: Any) -> Any:
    """Call the driver function `name` and return its outputs."""
    function = getattr(cu, name, None)
    if function is None:
        raise DriverError(f"the installed cuda-bindings is too old to have {name}")
    deadline = time.monotonic() + _FABRIC_WAIT_SEC
    while int((result := function(*args))[0]) in _PASSING_ERRORS and time.monotonic() < deadline:
        time.sleep(_RETRY_SEC)
    return checkCudaErrors(result, name=name)


def device_handle(device_index: int) -> Any:
    """The driver's name for a device."""
    call("cuInit", 0)
    return call("cuDeviceGet", device_index)


def attribute(name: str, device_index: int) -> int:
    """The value of `CU_DEVICE_ATTRIBUTE_<name>`."""
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}", None)
    if key is None:
        raise DriverError(f"the installed cuda-bindings is too old to know {name}")
    return int(call("cuDeviceGetAttribute", key, device_handle(device_index)))


@contextmanager
def context_of(device: torch.device) -> Iterator[None]:
    """Make `device`'s context current, as a new thread has none; then restore the old device."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # Unlike the guard, this acts even if the device is current.
        yield


def synchronize(device: torch.device) -> None:
    """Wait for all work queued on `device`."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
