"""Checks the tensors of one call, before anything is written."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._round.abi import VECTOR_BYTES
from .gradients import without_gradient

T = TypeVar("T")


def required(name: str, value: T | None) -> T:
    if value is None:
        raise ValueError(f"this pattern needs {name}")
    return value


def batch_and_width(name: str, tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """The dimensions over which a tensor's rows lie, and the length of a row."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() < 2:
        raise ValueError(f"{name} needs at least two dimensions, not shape {tuple(tensor.shape)}")
    return tuple(tensor.shape[:-1]), tensor.shape[-1]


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
    """Whether it is `shape` flattened, or only one of the two has its rows in batches.

    Two different sets of batch dimensions are most likely a transposition.
    """
    is_regrouped = min(tensor.dim(), len(shape)) == 2 and tensor.shape[-1] == shape[-1]
    return tensor.numel() == math.prod(shape) and (tensor.dim() == 1 or is_regrouped)


class _Span(NamedTuple):
    name: str
    start: int
    size: int
    alignment: int
    in_place: bool


class AddressRules(NamedTuple):
    """What `TensorChecks` asks of addresses, for later calls that differ only in those."""

    #: A tensor's index, and its alignment.
    alignments: list[tuple[int, int]]
    #: An output's index and size, another tensor's, and whether they may be the same.
    pairs: list[tuple[int, int, int, int, bool]]

    def allows(self, addresses: Sequence[int]) -> bool:
        for index, alignment in self.alignments:
            if addresses[index] % alignment:
                return False
        for index, size, other, other_size, may_be_same in self.pairs:
            distance = addresses[index] - addresses[other]
            if -size < distance < other_size and (distance or not may_be_same):
                return False
        return True


class TensorChecks:
    """Give it the inputs first, then the outputs.

    An output may be exactly one of the inputs if both are `in_place`: the kernels read each vector
    of those before they write it. It may overlap nothing else.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._spans: list[_Span] = []
        self._pairs: list[tuple[_Span, _Span, bool]] = []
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
        self._spans.append(_Span(name, start, tensor.nbytes, alignment, in_place))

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
        span = _Span(name, start, tensor.nbytes, alignment, False)
        for other in self._spans:
            may_be_same = in_place and other.in_place and span.size == other.size
            distance = start - other.start
            if -span.size < distance < other.size and (distance or not may_be_same):
                raise ValueError(f"{name} must not overlap {other.name}")
            self._pairs.append((span, other, may_be_same))
        self._spans.append(span)

    def address_rules(self, index_of: Mapping[str, int]) -> AddressRules:
        """The rules for the addresses of the checked tensors that `index_of` names."""
        return AddressRules(
            [(index_of[it.name], it.alignment) for it in self._spans if it.name in index_of],
            [
                (index_of[one.name], one.size, index_of[other.name], other.size, may_be_same)
                for one, other, may_be_same in self._pairs
                if one.name in index_of and other.name in index_of
            ],
        )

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

    def for_inference(self, result: Tensor) -> Tensor:
        """`result`. A backward pass that reaches it raises."""
        return without_gradient(result, *self._tracked) if self._tracked else result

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
