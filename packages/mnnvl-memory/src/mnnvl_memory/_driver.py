"""The one door to the CUDA driver. Nothing here runs at import."""

from __future__ import annotations

from typing import Any

import torch
from cuda.bindings import driver as cu

__all__ = ["DriverError", "call", "checkCudaErrors", "cu", "synchronize"]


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
    return checkCudaErrors(getattr(cu, name)(*args), name=name)


def synchronize(device: torch.device) -> None:
    """Wait for all work queued on `device`."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
