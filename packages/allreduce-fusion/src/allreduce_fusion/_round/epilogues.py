"""What becomes of the rows: `apply` does it in torch, `operands` describes it to a kernel.

`operands` gives its name, its operands, and the bytes for each vector that the kernel stashes
between its passes.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from mnnvl_memory import formats
from mnnvl_memory.sizes import round_up

from .abi import (
    VECTOR_BYTES,
    DualNormOperands,
    NormOperands,
    Quantizer,
    ScaledRows,
    StoreOperands,
)
from .maths import inverse_rms
from .sources import as_integers, pointer, scaled_rows

_SMALLEST_ROW_SCALE = 1 / (512 * formats.E4M3_MAX)
_SMALLEST_GROUP_SCALE = 1e-10


def _write(output: Tensor | None, values: Tensor) -> None:
    if output is not None:
        written = values.reshape(-1).view(torch.uint8)
        output.view(-1).view(torch.uint8)[: len(written)].copy_(written)


def _amax_over_448(blocks: Tensor) -> Tensor:
    amax = blocks.abs().amax(dim=-1, keepdim=True)
    return amax / torch.full_like(amax, formats.E4M3_MAX)  # A GPU would multiply by 1 / 448.


def _write_packed_exponents(exponents: Tensor, scale_out: Tensor) -> None:
    rows, words = len(exponents), scale_out.shape[-1]
    padded_rows = round_up(rows, 4)
    padded = pad(exponents, (0, 4 * words - exponents.shape[1], 0, padded_rows - rows))
    span = (words - 1) * padded_rows + rows if rows else 0
    scale_out.as_strided((span,), (1,)).copy_(padded.view(torch.int32).T.flatten()[:span])


class Store(NamedTuple):
    output: Tensor

    def apply(self, rows: Tensor) -> None:
        _write(self.output, rows)

    def operands(self) -> tuple[str, StoreOperands, int]:
        return "store", StoreOperands(self.output.data_ptr()), 0


class NormQuantization(NamedTuple):
    quantizer: Quantizer = Quantizer.NONE
    quant_out: Tensor | None = None
    scale_out: Tensor | None = None
    scale: Tensor | float = 1.0
    layout: int = formats.ScaleLayout.LINEAR
    group_size: int = 0

    def apply(self, normed: Tensor) -> None:
        if self.quantizer == Quantizer.NONE or normed.numel() == 0:
            return
        if self.quantizer == Quantizer.STATIC_FP8:
            _write(self.quant_out, formats.quantize_fp8(normed, self.scale))
            return
        assert self.scale_out is not None
        normed = normed.float()
        if self.quantizer == Quantizer.ROW_FP8:
            scales = _amax_over_448(normed).clamp(min=_SMALLEST_ROW_SCALE)
            values = formats.to_e4m3(normed / scales)
            _write(self.scale_out, scales)
        elif self.quantizer == Quantizer.GROUP_FP8:
            groups = normed.view(normed.shape[0], -1, self.group_size)
            exponents = formats.to_e8m0(_amax_over_448(groups).clamp(min=_SMALLEST_GROUP_SCALE))
            values = formats.to_e4m3(groups / formats.from_e8m0(exponents))
            _write_packed_exponents(exponents[..., 0], self.scale_out)
        else:
            values, scales = self.quantizer.row_format.quantize(normed, self.scale)
            formats.write_scales(scales, self.scale_out, self.layout)
        _write(self.quant_out, values)


class Norm(NamedTuple):
    gamma: Tensor
    eps: float
    gain_center: float
    residual: Tensor | None = None
    sum_out: Tensor | None = None
    residual_out: Tensor | None = None
    norm_out: Tensor | None = None
    quantization: NormQuantization = NormQuantization()

    def apply(self, rows: Tensor) -> None:
        added = rows if self.residual is None else rows + self.residual.view_as(rows)
        wide = added.float()
        gain = self.gamma.float() + self.gain_center
        normed = (wide * inverse_rms(wide, rows.dtype, self.eps) * gain).to(rows.dtype)
        _write(self.sum_out, rows)
        _write(self.residual_out, added)
        _write(self.norm_out, normed)
        self.quantization.apply(normed)

    def operands(self) -> tuple[str, NormOperands, int]:
        quantizer, quant_out, scale_out, scale, layout, group_size = self.quantization
        operands = NormOperands(
            pointer(self.residual),
            self.gamma.data_ptr(),
            pointer(self.sum_out),
            pointer(self.residual_out),
            pointer(self.norm_out),
            pointer(quant_out),
            pointer(scale_out),
            *((None, scale) if isinstance(scale, float) else (scale.data_ptr(), 0.0)),
            self.eps,
            self.gain_center,
            self.gamma.dtype == torch.float32,
            quantizer,
            layout,
            group_size,
        )
        return "norm", operands, VECTOR_BYTES


class DualNorm(NamedTuple):
    residual: Tensor
    alpha: Tensor
    beta: Tensor
    post_weight: Tensor | None
    next_weight: Tensor
    residual_out: Tensor
    norm_out: Tensor
    post_eps: float
    post_gain_center: float
    next_eps: float
    next_gain_center: float

    def apply(self, rows: Tensor) -> None:
        branch = rows.float()
        if self.post_weight is not None:
            branch = branch * (self.post_weight.float() + self.post_gain_center)
        gated = self.beta * branch * inverse_rms(branch, rows.dtype, self.post_eps)
        updated = self.alpha * self.residual.view_as(rows) + gated
        gain = self.next_weight.float() + self.next_gain_center
        normed = updated * inverse_rms(updated, rows.dtype, self.next_eps) * gain
        _write(self.residual_out, updated)
        _write(self.norm_out, normed.to(rows.dtype))

    def operands(self) -> tuple[str, DualNormOperands, int]:
        fields = (field.data_ptr() if isinstance(field, Tensor) else field for field in self)
        return "dual_norm", DualNormOperands(*fields), 2 * VECTOR_BYTES


class Gathered(NamedTuple):
    """Takes rows of bytes, as a `TokenShare` gives them."""

    values: Tensor
    #: A matrix in the linear layout, and otherwise mere storage.
    scales: Tensor | None
    layout: int
    scale_bytes: int

    def apply(self, rows: Tensor) -> None:
        values, scales = rows.tensor_split([rows.shape[1] - self.scale_bytes], dim=1)
        _write(self.values, values)
        if self.scales is None or len(rows) == 0:
            return
        if self.layout == formats.ScaleLayout.LINEAR:
            target = as_integers(self.scales)
            target.copy_(scales.clone(memory_format=torch.contiguous_format).view(target.dtype))
        else:
            formats.write_scales(scales, self.scales, self.layout)

    def operands(self) -> tuple[str, ScaledRows, int]:
        if self.layout == formats.ScaleLayout.LINEAR:
            return "gathered", scaled_rows(self.values, self.scales), 0
        rows = scaled_rows(self.values, None)
        rows.scales, rows.scale_bytes = pointer(self.scales), self.scale_bytes
        rows.layout = self.layout
        return "gathered", rows, 0


Epilogue: TypeAlias = Store | Norm | DualNorm | Gathered
