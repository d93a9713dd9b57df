"""Checks the tensors of one call, before anything is written."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from mnnvl_memory.operators import inference_only

from .._round.abi import VECTOR_BYTES

T = TypeVar("T")


def required(name: str, value: T | None) -> T:
    if value is None:
        raise ValueError(f"this pattern needs {name}")
    return value


def matrix_shape(name: str, tensor: Tensor) -> tuple[int, int]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != 2:
        raise ValueError(f"{name} must have two dimensions, not shape {tuple(tensor.shape)}")
    rows, columns = tensor.shape
    return rows, columns


def finite(name: str, value: float, minimum: float = -math.inf) -> float:
    value = float(value)
    if not math.isfinite(value) or value < minimum:
        bound = f" and at least {minimum:g}" if math.isfinite(minimum) else ""
        raise ValueError(f"{name} must be finite{bound}, not {value}")
    return value


def passes(check: Callable[[], object]) -> bool:
    try:
        check()
    except (ValueError, TypeError):
        return False
    return True


def _has_same_rows(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether it is `shape` flattened, or with its rows in batches."""
    has_batches = tensor.dim() > len(shape) == 2 and tensor.shape[-1] == shape[-1]
    return tensor.numel() == math.prod(shape) and (tensor.dim() == 1 or has_batches)


class TensorChecks:
    """Give it the inputs first, then the outputs.

    An output may be exactly one of the inputs if both are `in_place`: the kernels read each vector
    of those before they write it. It may overlap nothing else.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._spans: list[tuple[int, int, str, bool]] = []
        self._tracked: list[Tensor] = []

    def input(
        self,
        name: str,
        tensor: Tensor,
        shape: tuple[int, ...] | None,
        dtypes: tuple[torch.dtype, ...],
        *,
        in_place: bool = False,
        alignment: int = VECTOR_BYTES,
    ) -> None:
        start = self._start(name, tensor, shape, dtypes, alignment)
        self._spans.append((start, start + tensor.nbytes, name, in_place))

    def output(
        self,
        name: str,
        tensor: Tensor,
        shape: tuple[int, ...] | None,
        dtypes: tuple[torch.dtype, ...],
        *,
        in_place: bool = False,
        alignment: int = VECTOR_BYTES,
    ) -> None:
        start = self._start(name, tensor, shape, dtypes, alignment)
        end = start + tensor.nbytes
        for other_start, other_end, other, other_in_place in self._spans:
            if start < other_end and other_start < end:
                same = start == other_start and end == other_end
                if not (same and in_place and other_in_place):
                    raise ValueError(f"{name} must not overlap {other}")
        self._spans.append((start, end, name, False))

    def scale(self, name: str, scale: Tensor | float) -> Tensor | float:
        """An input that is a positive number, or one FP32 value on the device."""
        if not isinstance(scale, Tensor):
            if finite(name, scale) <= 0:
                raise ValueError(f"{name} must be positive, not {scale}")
            return float(scale)
        self.input(name, scale, None, (torch.float32,), alignment=4)
        if scale.numel() != 1:
            raise ValueError(f"{name} must hold one value, not {scale.numel()}")
        return scale

    def for_inference(self, result: Tensor, *other_outputs: Tensor | None) -> Tensor:
        """`result`. A backward pass that reaches it, or another output, raises."""
        if not self._tracked:
            return result
        for output in other_outputs:
            if output is not None and output is not result:
                inference_only(output, *self._tracked)
        return inference_only(result, *self._tracked)

    def _start(
        self,
        name: str,
        tensor: Tensor,
        shape: tuple[int, ...] | None,
        dtypes: tuple[torch.dtype, ...],
        alignment: int,
    ) -> int:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, and the workspace on {self.device}")
        if tensor.dtype not in dtypes:
            allowed = " or ".join(dict.fromkeys(map(str, dtypes)))
            raise ValueError(f"{name} must be {allowed}, not {tensor.dtype}")
        if shape is not None and tensor.shape != shape and not _has_same_rows(tensor, shape):
            raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
        start = tensor.data_ptr()
        if start % alignment:
            raise ValueError(f"{name} must start at a multiple of {alignment} bytes")
        if tensor.requires_grad:
            self._tracked.append(tensor)
        return start
