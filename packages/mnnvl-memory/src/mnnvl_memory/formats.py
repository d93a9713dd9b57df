"""Low-precision number formats in torch. `include/mnnvl/formats.cuh` gives the same bits.

Quantisers work along the last dimension and return `(values, scales)`, one scale for each block of
consecutive values. Arithmetic is FP32; conversions round to nearest even and saturate. A block that
holds a NaN gets a NaN scale and leaves its neighbours alone. A block of zeros gives zeros, whatever
scale comes with it.

`ROW_FORMATS` is the one table of the formats in which rows travel between ranks.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .sizes import ceil_div, round_up

__all__ = [
    "BLOCK_FP8_SIZE",
    "E2M1_MAX",
    "E4M3_MAX",
    "MX_BLOCK_SIZE",
    "NVFP4_BLOCK_SIZE",
    "ROW_FORMATS",
    "RowFormat",
    "ScaleLayout",
    "dequantize_block_fp8",
    "dequantize_fp8",
    "dequantize_mxfp4",
    "dequantize_mxfp8",
    "dequantize_nvfp4",
    "from_e2m1",
    "from_e8m0",
    "quantize_block_fp8",
    "quantize_fp8",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "read_scales",
    "scale_count",
    "scale_offsets",
    "to_e2m1",
    "to_e4m3",
    "to_e8m0",
    "write_scales",
]

E4M3_MAX = 448.0
E2M1_MAX = 6.0
#: How many values share a scale.
BLOCK_FP8_SIZE = 128
MX_BLOCK_SIZE = 32
NVFP4_BLOCK_SIZE = 16

_E4M3_NAN = 0x7F
_E8M0_NAN = 0xFF
_FLOAT_NAN = 0x7FFFFFFF  # The one NaN that GPU arithmetic produces.
_MANTISSA_BITS = 23
_SMALLEST_E8M0 = 1 << 22  # The FP32 bits of 2^-127, a subnormal.


class ScaleLayout(enum.IntEnum):
    """How a matrix of scales lies in memory. The swizzled ones are tiles of rows × 4 columns."""

    SWIZZLED_128x4 = 0
    SWIZZLED_8x4 = 1
    LINEAR = 2


def scale_count(rows: int, columns: int, layout: int) -> int:
    """How many scales a `rows` × `columns` matrix takes in `layout`, padding included."""
    if ScaleLayout(layout) == ScaleLayout.LINEAR:
        return rows * columns
    tile_rows = 128 if layout == ScaleLayout.SWIZZLED_128x4 else 8
    return round_up(rows, tile_rows) * round_up(columns, 4)


def scale_offsets(
    rows: int, columns: int, layout: int, *, device: torch.device | str = "cpu"
) -> Tensor:
    """Where each scale lies: int64 `[rows, columns]`, an index into the flat buffer."""
    row = torch.arange(rows, device=device)[:, None]
    column = torch.arange(columns, device=device)
    if ScaleLayout(layout) == ScaleLayout.LINEAR:
        return row * columns + column
    tiles_across = ceil_div(columns, 4)
    if layout == ScaleLayout.SWIZZLED_8x4:
        return (row // 8 * tiles_across + column // 4) * 32 + row % 8 * 4 + column % 4
    tile = row // 128 * tiles_across + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def write_scales(scales: Tensor, buffer: Tensor, layout: int) -> None:
    """Put one-byte `[rows, columns]` scales into a contiguous buffer. Padding is not written."""
    offsets = scale_offsets(scales.shape[0], scales.shape[1], layout, device=buffer.device)
    buffer.view(-1).view(torch.uint8)[offsets] = scales.view(torch.uint8)


def read_scales(buffer: Tensor, rows: int, columns: int, layout: int) -> Tensor:
    """The inverse of `write_scales`, as uint8."""
    offsets = scale_offsets(rows, columns, layout, device=buffer.device)
    return buffer.view(-1).view(torch.uint8)[offsets]


def to_e4m3(x: Tensor) -> Tensor:
    """`x` as `float8_e4m3fn`, saturating at ±448."""
    x = x.float()
    codes = x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(x.isnan(), _E4M3_NAN).view(torch.float8_e4m3fn)


def to_e2m1(x: Tensor) -> Tensor:
    """`x` as E2M1, two values a uint8, the even column in the low nibble. NaN becomes +6."""
    x = x.float().nan_to_num(E2M1_MAX)
    size = x.abs()
    # The codes step by 0.5 up to 2, by 1 up to 4 and by 2 beyond.
    code = torch.minimum((size * 2).round(), size.round() + 2).minimum((size / 2).round() + 4)
    nibbles = code.clamp(max=7).to(torch.uint8) | x.signbit().to(torch.uint8) << 3
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def from_e2m1(packed: Tensor) -> Tensor:
    """The FP32 values of packed E2M1."""
    packed = packed.view(torch.uint8)
    nibbles = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
    code = (nibbles & 7).float()
    size = torch.maximum(code / 2, code - 2).maximum(code * 2 - 8)
    return torch.where(nibbles >= 8, -size, size)


def to_e8m0(x: Tensor) -> Tensor:
    """The uint8 `ceil(log2(x)) + 127` within 0..254, for FP32 `x` ≥ 0. NaN becomes 255."""
    bits = x.view(torch.int32).long()
    exponent = ((bits + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS).clamp(max=254)
    exponent = exponent.masked_fill(bits <= _SMALLEST_E8M0, 0)
    return exponent.masked_fill(x.isnan(), _E8M0_NAN).to(torch.uint8)


def from_e8m0(exponents: Tensor) -> Tensor:
    """`2^(exponents - 127)` in FP32. 255 is NaN."""
    exponents = exponents.view(torch.uint8)
    bits = (exponents.int() << _MANTISSA_BITS).clamp(min=_SMALLEST_E8M0)
    return bits.masked_fill(exponents == _E8M0_NAN, _FLOAT_NAN).view(torch.float32)


def quantize_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    """Per-tensor FP8: `e4m3(x · (1 / scale))`, 0 if x is."""
    x = x.float()
    return to_e4m3(torch.where(x == 0, x, x * _scalar(scale, x).reciprocal()))


def dequantize_fp8(values: Tensor, scale: Tensor | float) -> Tensor:
    return _from_e4m3(values) * _scalar(scale, values)


def quantize_block_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """DeepSeek's FP8: for 128 values an FP32 `s = amax / 448`, and `e4m3(x / s)`, 0 if s is."""
    blocks, amax = _blocks_and_amax(x, BLOCK_FP8_SIZE)
    scales = amax / _scalar(E4M3_MAX, x)
    values = to_e4m3((blocks / scales).masked_fill(scales == 0, 0))
    scale_bits = scales.view(torch.int32).masked_fill(scales.isnan(), _FLOAT_NAN)
    return values.flatten(-2), scale_bits.view(torch.float32).squeeze(-1)


def dequantize_block_fp8(values: Tensor, scales: Tensor) -> Tensor:
    return _scaled(_from_e4m3(values), scales, BLOCK_FP8_SIZE)


def quantize_mxfp8(x: Tensor, *, block_size: int = MX_BLOCK_SIZE) -> tuple[Tensor, Tensor]:
    """For 32 values a uint8 `b = e8m0(amax / 448)`, and `e4m3(x · 2^(127 - b))`, 0 if b is."""
    scaled, exponents = _mx_scale(x, E4M3_MAX, block_size)
    return to_e4m3(scaled).flatten(-2), exponents.squeeze(-1)


def dequantize_mxfp8(values: Tensor, scales: Tensor) -> Tensor:
    return _scaled(_from_e4m3(values), from_e8m0(scales), MX_BLOCK_SIZE)


def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP8's rule with 6 for 448, and packed E2M1 values."""
    scaled, exponents = _mx_scale(x, E2M1_MAX, MX_BLOCK_SIZE)
    return to_e2m1(scaled).flatten(-2), exponents.squeeze(-1)


def dequantize_mxfp4(values: Tensor, scales: Tensor) -> Tensor:
    return _scaled(from_e2m1(values), from_e8m0(scales), MX_BLOCK_SIZE)


def quantize_nvfp4(x: Tensor, global_scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """For 16 values `sf = e4m3(g · (amax / 6))`, and packed `e2m1(x · (g / sf))`, 0 if sf is."""
    blocks, amax = _blocks_and_amax(x, NVFP4_BLOCK_SIZE)
    g = _scalar(global_scale, x)
    scales = to_e4m3((g * (amax / _scalar(E2M1_MAX, x))).masked_fill(amax == 0, 0))
    rounded = scales.float()
    values = to_e2m1((blocks * (g / rounded)).masked_fill(rounded == 0, 0))
    return values.flatten(-2), scales.squeeze(-1)


def dequantize_nvfp4(values: Tensor, scales: Tensor, global_scale: Tensor | float) -> Tensor:
    steps = _from_e4m3(scales) / _scalar(global_scale, values)
    return _scaled(from_e2m1(values), steps, NVFP4_BLOCK_SIZE)


@dataclass(frozen=True)
class RowFormat:
    """How a row's values and scales are stored, and how torch converts to and from them."""

    name: str
    values_dtype: torch.dtype
    #: From whole blocks and the global scale, which only "fp8" and "nvfp4" read, and back.
    encode: Callable[[Tensor, Tensor | float], tuple[Tensor, Tensor]]
    decode: Callable[[Tensor, Tensor, Tensor | float], Tensor]
    scales_dtype: torch.dtype = torch.uint8
    #: The values per element of the scales; 0 if a row has no scales.
    block: int = 0
    #: The values per element of `values_dtype`.
    packing: int = 1
    #: Whether a row may end within a block.
    is_ragged: bool = False

    def value_bytes(self, hidden: int) -> int:
        """The bytes of a row of `hidden` values, without its scales."""
        return ceil_div(hidden, self.packing) * self.values_dtype.itemsize

    def scale_columns(self, hidden: int) -> int:
        """The elements of `scales_dtype` per row."""
        return ceil_div(hidden, self.block) if self.block else 0

    def row_bytes(self, hidden: int) -> int:
        """The bytes of a row and its scales."""
        return self.value_bytes(hidden) + self.scale_columns(hidden) * self.scales_dtype.itemsize

    def quantize(self, rows: Tensor, global_scale: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """The values, and `scale_columns` scales per row."""
        hidden = rows.shape[-1]
        values, scales = self.encode(self._in_whole_blocks(rows), global_scale)
        return values[..., :hidden].contiguous(), scales

    def dequantize(
        self, values: Tensor, scales: Tensor, global_scale: Tensor | float = 1.0
    ) -> Tensor:
        """FP32 rows. The values and scales may be given as their bytes."""
        values = values.view(self.values_dtype)
        scales = scales.view(self.scales_dtype) if self.block else scales
        hidden = values.shape[-1] * self.packing
        return self.decode(self._in_whole_blocks(values), scales, global_scale)[..., :hidden]

    def _in_whole_blocks(self, rows: Tensor) -> Tensor:
        padding = -rows.shape[-1] % self.block if self.is_ragged else 0
        return torch.nn.functional.pad(rows, (0, padding)) if padding else rows


def _without_scales(values: Tensor) -> tuple[Tensor, Tensor]:
    return values, values.new_empty((*values.shape[:-1], 0), dtype=torch.uint8)


def _plain(name: str, dtype: torch.dtype) -> RowFormat:
    return RowFormat(
        name, dtype, lambda x, _: _without_scales(x.to(dtype)), lambda x, _, __: x.float()
    )


def _block_fp8_by_exponents(
    name: str,
    scales_dtype: torch.dtype,
    block: int,
    store: Callable[[Tensor], Tensor],
    read: Callable[[Tensor], Tensor],
) -> RowFormat:
    """Block FP8 whose scales are powers of two, which `store` makes from their exponents."""

    def encode(x: Tensor, _: Tensor | float) -> tuple[Tensor, Tensor]:
        values, exponents = quantize_mxfp8(x, block_size=BLOCK_FP8_SIZE)
        return values, store(exponents)

    def decode(values: Tensor, scales: Tensor, _: Tensor | float) -> Tensor:
        return dequantize_block_fp8(values, read(scales))

    return RowFormat(name, torch.float8_e4m3fn, encode, decode, scales_dtype, block, is_ragged=True)


ROW_FORMATS = {
    it.name: it
    for it in (
        _plain("bf16", torch.bfloat16),
        _plain("fp16", torch.float16),
        RowFormat(
            "fp8",
            torch.float8_e4m3fn,
            lambda x, scale: _without_scales(quantize_fp8(x, scale)),
            lambda values, _, scale: dequantize_fp8(values, scale),
        ),
        RowFormat(
            "block_fp8",
            torch.float8_e4m3fn,
            lambda x, _: quantize_block_fp8(x),
            lambda values, scales, _: dequantize_block_fp8(values, scales),
            torch.float32,
            BLOCK_FP8_SIZE,
            is_ragged=True,
        ),
        _block_fp8_by_exponents(
            "block_fp8_pow2", torch.float32, BLOCK_FP8_SIZE, from_e8m0, lambda scales: scales
        ),
        # Four exponents to an int32, the first in the lowest byte.
        _block_fp8_by_exponents(
            "ue8m0", torch.int32, 4 * BLOCK_FP8_SIZE, lambda it: it.view(torch.int32), from_e8m0
        ),
        RowFormat(
            "mxfp8",
            torch.float8_e4m3fn,
            lambda x, _: quantize_mxfp8(x),
            lambda values, scales, _: dequantize_mxfp8(values, scales),
            torch.uint8,
            MX_BLOCK_SIZE,
        ),
        RowFormat(
            "mxfp4",
            torch.uint8,
            lambda x, _: quantize_mxfp4(x),
            lambda values, scales, _: dequantize_mxfp4(values, scales),
            torch.uint8,
            MX_BLOCK_SIZE,
            packing=2,
        ),
        RowFormat(
            "nvfp4",
            torch.uint8,
            quantize_nvfp4,
            dequantize_nvfp4,
            torch.float8_e4m3fn,
            NVFP4_BLOCK_SIZE,
            packing=2,
        ),
    )
}


def _scalar(value: Tensor | float, beside: Tensor) -> Tensor:
    # On a GPU, torch divides by a Python number through its reciprocal, which rounds twice.
    if isinstance(value, Tensor):
        return value.to(beside.device, torch.float32).reshape(())
    return torch.full((), value, dtype=torch.float32, device=beside.device)


def _from_e4m3(values: Tensor) -> Tensor:
    return values.view(torch.float8_e4m3fn).float()


def _blocks(x: Tensor, size: int) -> Tensor:
    if x.shape[-1] % size:
        raise ValueError(f"this format needs rows of a multiple of {size}, not {x.shape[-1]}")
    return torch.unflatten(x.float(), -1, (x.shape[-1] // size, size))


def _blocks_and_amax(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    blocks = _blocks(x, size)
    return blocks, blocks.abs().amax(dim=-1, keepdim=True)


def _mx_scale(x: Tensor, largest: float, size: int) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks_and_amax(x, size)
    exponents = to_e8m0(amax / _scalar(largest, x))
    return (blocks / from_e8m0(exponents)).masked_fill(exponents == 0, 0), exponents


def _scaled(values: Tensor, scales: Tensor, size: int) -> Tensor:
    return (_blocks(values, size) * scales.unsqueeze(-1)).flatten(-2)
