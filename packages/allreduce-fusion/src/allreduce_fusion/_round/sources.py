"""What a rank contributes: `compute` gives it in torch, `operands` names it to a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from mnnvl_memory.formats import ScaleLayout

from .abi import VECTOR_BYTES, ScaledRows, SourceOperands
from .maths import inverse_rms


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _row_pitch(rows: Tensor) -> int:
    return rows.shape[-1] * rows.itemsize // VECTOR_BYTES


def as_integers(tensor: Tensor) -> Tensor:
    """The same memory, whatever its strides, in a dtype that copies every bit."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def scaled_rows(values: Tensor, scales: Tensor | None) -> ScaledRows:
    """`scales` is a matrix."""
    rows = ScaledRows(values.data_ptr(), vectors=_row_pitch(values), layout=ScaleLayout.LINEAR)
    if scales is not None:
        size = scales.itemsize
        rows.scales = scales.data_ptr()
        rows.row_stride, rows.column_stride = (stride * size for stride in scales.stride())
        rows.scale_bytes, rows.scale_shift = scales.shape[1] * size, size.bit_length() - 1
    return rows


def _weighted_sum(
    rows: Tensor, indices: Tensor, weight_of: Callable[[int, Tensor], Tensor | float]
) -> Tensor:
    """Σₖ weight_of(k, row) · row over the rows that `indices` names, skipping bad indices."""
    total = rows.new_zeros((indices.shape[0], rows.shape[1]), dtype=torch.float32)
    if rows.shape[0] == 0:
        return total
    for choice, index in enumerate(indices.unbind(1)):
        clamped = index.clamp(0, rows.shape[0] - 1)
        chosen = rows[clamped].float()
        total += (weight_of(choice, chosen) * chosen).masked_fill((index != clamped)[:, None], 0)
    return total


class Rows(NamedTuple):
    rows: Tensor

    def compute(self) -> Tensor:
        return self.rows.flatten(0, -2)

    def operands(self) -> tuple[str, SourceOperands]:
        return "rows", SourceOperands(self.rows.data_ptr(), row_pitch=_row_pitch(self.rows))


class WeightedExperts(NamedTuple):
    """Without `indices`, there is a `shared` row, and rows and weights are expert-major."""

    rows: Tensor
    experts: int
    indices: Tensor | None
    weights: Tensor | None
    shared: Tensor | None
    routed_factor: float

    def compute(self) -> Tensor:
        indices, weights = self.indices, self.weights
        if indices is None:
            assert self.shared is not None
            assert weights is not None
            shape = (self.experts, self.shared.shape[0])
            indices = torch.arange(self.rows.shape[0], device=self.rows.device).view(shape).T
            weights = weights.view(shape).T
        elif weights is not None:
            weights = weights.view(indices.shape)
        total = _weighted_sum(
            self.rows, indices, lambda k, _: 1.0 if weights is None else weights[:, k, None].float()
        )
        total *= self.routed_factor
        if self.shared is not None:
            total += self.shared.view_as(total)
        return total.to(self.rows.dtype)

    def operands(self) -> tuple[str, SourceOperands]:
        return "experts", SourceOperands(
            self.rows.data_ptr(),
            pointer(self.indices),
            pointer(self.weights),
            pointer(self.shared),
            num_rows=self.rows.shape[0],
            row_pitch=_row_pitch(self.rows),
            experts=self.experts,
            weights_are_float=self.weights is not None and self.weights.dtype == torch.float32,
            routed_factor=self.routed_factor,
        )


class NormedExperts(NamedTuple):
    """`rows` may be wider than `gamma`."""

    rows: Tensor
    indices: Tensor
    weights: Tensor
    gamma: Tensor
    eps: float
    gain_center: float
    gamma_before_norm: bool

    def compute(self) -> Tensor:
        gain = self.gamma.float() + self.gain_center
        weights = self.weights.view(self.indices.shape).float()

        def weight_of(choice: int, row: Tensor) -> Tensor:
            measured = row * gain if self.gamma_before_norm else row
            return weights[:, choice, None] * inverse_rms(measured, self.rows.dtype, self.eps)

        total = _weighted_sum(self.rows[:, : gain.numel()], self.indices, weight_of)
        return (total * gain).to(self.rows.dtype)

    def operands(self) -> tuple[str, SourceOperands]:
        return "normed_experts", SourceOperands(
            self.rows.data_ptr(),
            self.indices.data_ptr(),
            self.weights.data_ptr(),
            gamma=self.gamma.data_ptr(),
            num_rows=self.rows.shape[0],
            row_pitch=_row_pitch(self.rows),
            experts=self.indices.shape[1],
            weights_are_float=self.weights.dtype == torch.float32,
            gamma_before_norm=self.gamma_before_norm,
            eps=self.eps,
            gain_center=self.gain_center,
        )


class TokenShare(NamedTuple):
    """This rank's rows in an all-gather by token. Both tensors are matrices."""

    values: Tensor
    scales: Tensor | None
    longest: int

    def compute(self) -> Tensor:
        """The bytes of each row and then of its scales, padded to the `longest` share."""
        parts = [
            as_integers(it).clone(memory_format=torch.contiguous_format).view(torch.uint8)
            for it in (self.values, self.scales)
            if it is not None
        ]
        return pad(torch.cat(parts, dim=1), (0, 0, 0, self.longest - len(self.values)))

    def operands(self) -> tuple[str, ScaledRows]:
        return "share", scaled_rows(self.values, self.scales)


Source: TypeAlias = Rows | WeightedExperts | NormedExperts | TokenShare
