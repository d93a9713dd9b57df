"""Quantisation inside a kernel: what it yields, and the same on the host."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from mnnvl_memory import formats
from mnnvl_memory.formats import ROW_FORMATS
from mnnvl_memory.settings import choice
from mnnvl_memory.sizes import round_up

from . import _scale_structs
from .tensors import as_bytes

__all__ = [
    "Format",
    "GlobalScale",
    "Quantization",
    "ScaleMatrix",
    "SfLayout",
    "check_global_scale",
    "output_quantization",
]

Format: TypeAlias = Literal["block_fp8", "block_fp8_pow2", "ue8m0", "mxfp8", "mxfp4", "nvfp4"]
#: NVFP4's global scale: a number, or one FP32 value on the device.
GlobalScale: TypeAlias = float | torch.Tensor


class SfLayout(enum.IntEnum):
    """How a matrix of scales lies in memory.

    The swizzled layouts are for one-byte scales and come as flat tensors. Column-major is for
    four-byte scales, with each column padded to 16 bytes.
    """

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2
    layout_column_major = 3

    @classmethod
    def _missing_(cls, value: object) -> SfLayout:
        """FlashInfer's member of the same name will do, and so will the name."""
        name = getattr(value, "name", value)
        return cls[choice("sf_layout", name, cls.__members__)]


@dataclass(frozen=True)
class ScaleMatrix:
    """`rows` × `columns` scales in a layout."""

    rows: int
    columns: int
    dtype: torch.dtype
    layout: SfLayout

    def __post_init__(self) -> None:
        wanted = 4 if self.layout == SfLayout.layout_column_major else 1
        if self.layout != SfLayout.layout_linear and self.dtype.itemsize != wanted:
            raise ValueError(
                f"{self.layout.name} is for scales of {wanted} bytes, not for {self.dtype}"
            )

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    @property
    def size(self) -> int:
        """Its bytes, padding included."""
        if self.layout == SfLayout.layout_column_major:
            return round_up(self.rows, 4) * self.row_bytes
        return formats.scale_count(self.rows, self.row_bytes, self.layout)

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        """The tensor that users get, over `size` bytes, or one for each row of `buffer`."""
        scales, matrices = buffer.view(self.dtype), buffer.shape[:-1]
        if self.layout == SfLayout.layout_column_major:
            columns = scales.view(*matrices, self.columns, round_up(self.rows, 4))
            return columns.mT[..., : self.rows, :]
        linear = self.layout == SfLayout.layout_linear
        return scales.view(*matrices, self.rows, self.columns) if linear else scales

    def write(self, buffer: torch.Tensor, rows: torch.Tensor, scales: torch.Tensor) -> None:
        """Put `scales` into the given `rows` of `buffer`, a flat uint8 tensor."""
        if self.layout == SfLayout.layout_column_major:
            self.view(buffer)[rows] = as_bytes(scales).view(self.dtype)
            return
        offsets = formats.scale_offsets(
            self.rows, self.row_bytes, self.layout, device=buffer.device
        )
        buffer[offsets[rows]] = as_bytes(scales)

    def mirror(self) -> _scale_structs.ScaleMatrix:
        padded_rows = self.size // round_up(self.row_bytes, 4)
        return _scale_structs.ScaleMatrix(self.layout, self.row_bytes, padded_rows)


@dataclass(frozen=True)
class Quantization:
    """Rows of `hidden` values of `dtype`, turned into `format` with scales in `layout`."""

    format: Format
    dtype: torch.dtype
    hidden: int
    layout: SfLayout = SfLayout.layout_linear

    def __post_init__(self) -> None:
        row = ROW_FORMATS[self.format]
        if self.hidden % row.block and not row.is_ragged:
            raise ValueError(
                f"{self.format} needs rows of a multiple of {row.block}, not {self.hidden}"
            )
        self.scales(0)  # Raises if the layout does not suit the format.

    @property
    def values_dtype(self) -> torch.dtype:
        return ROW_FORMATS[self.format].values_dtype

    @property
    def row_bytes(self) -> int:
        return ROW_FORMATS[self.format].value_bytes(self.hidden)

    def scales(self, rows: int) -> ScaleMatrix:
        row = ROW_FORMATS[self.format]
        return ScaleMatrix(rows, row.scale_columns(self.hidden), row.scales_dtype, self.layout)

    def apply(
        self, rows: torch.Tensor, global_scale: GlobalScale
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Values and linear scales, computed by torch."""
        return ROW_FORMATS[self.format].quantize(rows, global_scale)

    def mirror(self, rows: int) -> _scale_structs.Quantizer:
        return _scale_structs.Quantizer(
            _scale_structs.FORMATS.index(self.format), self.scales(rows).mirror()
        )


def check_global_scale(scale: GlobalScale, device: torch.device) -> None:
    if isinstance(scale, torch.Tensor):
        if (scale.dtype, scale.numel(), scale.device) != (torch.float32, 1, device):
            raise ValueError(f"a global scale tensor must be one FP32 value on {device}")
    elif not 0 < scale < float("inf"):
        raise ValueError(f"the global scale must be positive and finite, not {scale}")


def output_quantization(
    partials: torch.Tensor,
    tokens: int,
    output_dtype: torch.dtype | None,
    output_scales: torch.Tensor | None,
    sf_layout: int,
) -> Quantization | None:
    """What combine's output arguments ask for. The dtypes of values and scales name the format."""
    if output_scales is None:
        if output_dtype not in (None, partials.dtype):
            raise ValueError(
                f"without output_scales the output is {partials.dtype}, not {output_dtype}"
            )
        return None
    asked = (output_dtype, output_scales.dtype)
    candidates: tuple[Format, ...] = ("mxfp8", "mxfp4", "nvfp4")
    named = [
        it
        for it in candidates
        if (ROW_FORMATS[it].values_dtype, ROW_FORMATS[it].scales_dtype) == asked
    ]
    if not named:
        raise ValueError(
            f"output {asked[0]} with scales {asked[1]} is no format: use float8_e4m3fn with uint8 "
            "(MXFP8), uint8 with uint8 (MXFP4) or uint8 with float8_e4m3fn (NVFP4)"
        )
    quantization = Quantization(named[0], partials.dtype, partials.shape[-1], SfLayout(sf_layout))
    needed = quantization.scales(tokens).size
    usable = output_scales.is_contiguous() and output_scales.device == partials.device
    if not usable or output_scales.numel() < needed:
        raise ValueError(
            f"output_scales must be contiguous, on {partials.device} and hold {needed} scales; it "
            f"holds {output_scales.numel()} on {output_scales.device}"
        )
    return quantization
