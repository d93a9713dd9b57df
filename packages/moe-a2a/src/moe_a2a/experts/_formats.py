"""The formats of expert weights: each one's tensors, row formats and conversions."""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mnnvl_memory import formats
from mnnvl_memory.formats import BLOCK_FP8_SIZE, E2M1_MAX, E4M3_MAX
from mnnvl_memory.settings import choice

_E4M3 = torch.float8_e4m3fn
INT4_ZERO = 8
INT4_GROUPS = (32, 128)

#: A dtype and a shape for each tensor of one matrix, by what follows "w13" or "w2" in its name.
Shapes = dict[str, tuple[torch.dtype, tuple[int, ...]]]


class Matrices(NamedTuple):
    """The tensors of one GEMM, each `[experts, ...]`."""

    format: WeightFormat
    values: Tensor
    scale: Tensor | None
    global_scale: Tensor | None
    bias: Tensor | None
    #: So many rows in a run belong to one projection. Gate and up take turns.
    run: int

    def dequantize(self, expert: int, rows: slice = slice(None)) -> Tensor:
        """`rows` of one expert's matrix, from a multiple of 128, in FP32. BF16 ones are a view."""
        return self.format.dequantize(self, expert, slice(*rows.indices(self.values.shape[1])))

    def by_row(self, by_projection: Tensor, rows: slice) -> Tensor:
        """A column with each row's value, from one value for each projection."""
        index = torch.arange(rows.start, rows.stop, device=by_projection.device)
        return by_projection.reshape(-1, 1)[index // self.run % 2]


@dataclasses.dataclass(frozen=True)
class WeightFormat(abc.ABC):
    """How a matrix `[rows, depth]` is stored. It holds one projection, or two: gate and up."""

    #: The values along the depth that share a scale, or 1 where no scale varies along it.
    group: int = 1

    name: ClassVar[str]
    dtype: ClassVar[torch.dtype]
    #: The formats of the rows that it multiplies. The first is the default.
    row_formats: ClassVar[tuple[str, ...]] = ("bf16",)

    def __str__(self) -> str:
        return self.name

    @property
    def values_per_element(self) -> int:
        return 2 if self.dtype == torch.uint8 else 1

    def shapes(self, rows: int, depth: int, projections: int) -> Shapes:
        values = self.dtype, (rows, depth // self.values_per_element)
        return {"": values, **self._scale_shapes(rows, depth, projections)}

    @abc.abstractmethod
    def _scale_shapes(self, rows: int, depth: int, projections: int) -> Shapes: ...

    @abc.abstractmethod
    def quantize(self, weights: Tensor) -> tuple[Tensor, ...]:
        """For FP32 `[projections, rows, depth]`, the elements of each of `shapes`, in order."""

    @abc.abstractmethod
    def dequantize(self, matrices: Matrices, expert: int, rows: slice) -> Tensor: ...


@dataclasses.dataclass(frozen=True)
class Bf16(WeightFormat):
    name, dtype = "bf16", torch.bfloat16

    def _scale_shapes(self, rows: int, depth: int, projections: int) -> Shapes:
        return {}

    def quantize(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (weights.bfloat16(),)

    def dequantize(self, matrices: Matrices, expert: int, rows: slice) -> Tensor:
        return matrices.values[expert, rows]


@dataclasses.dataclass(frozen=True)
class BlockFp8(WeightFormat):
    """E4M3, with an FP32 multiplier for each 128 × 128."""

    group: int = BLOCK_FP8_SIZE
    name, dtype, row_formats = "block_fp8", _E4M3, ("block_fp8",)

    def _scale_shapes(self, rows: int, depth: int, projections: int) -> Shapes:
        return {"_scale": (torch.float32, (rows // self.group, depth // self.group))}

    def quantize(self, weights: Tensor) -> tuple[Tensor, ...]:
        blocks = weights.view(-1, self.group, weights.shape[2] // self.group, self.group)
        return _to_fp8(blocks, (1, 3))

    def dequantize(self, matrices: Matrices, expert: int, rows: slice) -> Tensor:
        assert matrices.scale is not None
        scale = matrices.scale[expert, rows.start // self.group : rows.stop // self.group]
        return _scaled(
            _from_e4m3(matrices.values[expert, rows]), scale.repeat_interleave(self.group, 0)
        )


@dataclasses.dataclass(frozen=True)
class ChannelFp8(WeightFormat):
    """E4M3, with an FP32 multiplier for each row."""

    name, dtype, row_formats = "channel_fp8", _E4M3, ("bf16", "block_fp8")

    def _scale_shapes(self, rows: int, depth: int, projections: int) -> Shapes:
        return {"_scale": (torch.float32, (rows,))}

    def quantize(self, weights: Tensor) -> tuple[Tensor, ...]:
        return _to_fp8(weights, (2,))

    def dequantize(self, matrices: Matrices, expert: int, rows: slice) -> Tensor:
        assert matrices.scale is not None
        return _from_e4m3(matrices.values[expert, rows]).mul_(matrices.scale[expert, rows, None])


@dataclasses.dataclass(frozen=True)
class TensorFp8(WeightFormat):
    """E4M3, with an FP32 multiplier for each projection."""

    name, dtype, row_formats = "tensor_fp8", _E4M3, ("bf16", "block_fp8")

    def _scale_shapes(self, rows: int, depth: int, projections: int) -> Shapes:
        return {"_scale": _one_for_each(projections)}

    def quantize(self, weights: Tensor) -> tuple[Tensor, ...]:
        return _to_fp8(weights, (1, 2))

    def dequantize(self, matrices: Matrices, expert: int, rows: slice) -> Tensor:
        assert matrices.scale is not None
        scale = matrices.by_row(matrices.scale[expert], rows)
        return _from_e4m3(matrices.values[expert, rows]).mul_(scale)


@dataclasses.dataclass(frozen=True)
class Mxfp4(WeightFormat):
    """E2M1, with an E8M0 exponent for each 32 values."""

    group: int = formats.MX_BLOCK_SIZE
    name, dtype, row_formats = "mxfp4", torch.uint8, ("bf16", "block_fp8")

    def _scale_shapes(self, rows: int, depth: int, projections: int) -> Shapes:
        return {"_scale": (torch.uint8, (rows, depth // self.group))}

    def quantize(self, weights: Tensor) -> tuple[Tensor, ...]:
        return formats.quantize_mxfp4(weights)

    def dequantize(self, matrices: Matrices, expert: int, rows: slice) -> Tensor:
        assert matrices.scale is not None
        values = _unpack(matrices.values[expert, rows], is_float=True)
        return _scaled(values, formats.from_e8m0(matrices.scale[expert, rows]))


@dataclasses.dataclass(frozen=True)
class Int4(WeightFormat):
    """A nibble less 8, with a BF16 multiplier for each group."""

    group: int = INT4_GROUPS[0]
    name, dtype = "int4", torch.uint8

    def __str__(self) -> str:
        return f"int4 in groups of {self.group}"

    def _scale_shapes(self, rows: int, depth: int, projections: int) -> Shapes:
        return {"_scale": (torch.bfloat16, (rows, depth // self.group))}

    def quantize(self, weights: Tensor) -> tuple[Tensor, ...]:
        groups, largest = weights.view(-1, self.group), INT4_ZERO - 1
        scale = (groups.abs().amax(1, keepdim=True) / largest).bfloat16()
        steps = (groups / scale).nan_to_num(0).round().clamp(-largest, largest)
        nibbles = (steps + INT4_ZERO).to(torch.uint8)
        return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scale

    def dequantize(self, matrices: Matrices, expert: int, rows: slice) -> Tensor:
        assert matrices.scale is not None
        values = _unpack(matrices.values[expert, rows], is_float=False)
        return _scaled(values, matrices.scale[expert, rows].float())


@dataclasses.dataclass(frozen=True)
class Nvfp4(WeightFormat):
    """E2M1, with an E4M3 multiplier for each 16 values and an FP32 one for each projection."""

    group: int = formats.NVFP4_BLOCK_SIZE
    name, dtype = "nvfp4", torch.uint8

    def _scale_shapes(self, rows: int, depth: int, projections: int) -> Shapes:
        by_group = _E4M3, (rows, depth // self.group)
        return {"_scale": by_group, "_global_scale": _one_for_each(projections)}

    def quantize(self, weights: Tensor) -> tuple[Tensor, ...]:
        global_scale = _scale_for(weights, (1, 2), E2M1_MAX * E4M3_MAX)
        return *formats.quantize_nvfp4(weights / global_scale, 1.0), global_scale

    def dequantize(self, matrices: Matrices, expert: int, rows: slice) -> Tensor:
        assert matrices.scale is not None
        assert matrices.global_scale is not None
        values = _unpack(matrices.values[expert, rows], is_float=True)
        values = _scaled(values, _from_e4m3(matrices.scale[expert, rows]))
        return values.mul_(matrices.by_row(matrices.global_scale[expert], rows))


_FORMATS = {it.name: it for it in (Bf16, BlockFp8, ChannelFp8, TensorFp8, Mxfp4, Int4, Nvfp4)}


def format_named(name: str, group_size: int | None = None) -> WeightFormat:
    format = _FORMATS[choice("format", name, _FORMATS)]()
    groups = INT4_GROUPS if isinstance(format, Int4) else (format.group,)
    if group_size is None:
        return format
    if group_size not in groups:
        raise ValueError(f"{format.name} has no groups of {group_size}")
    return dataclasses.replace(format, group=int(group_size))


def _one_for_each(projections: int) -> tuple[torch.dtype, tuple[int, ...]]:
    return torch.float32, (projections,) if projections > 1 else ()


def _scale_for(weights: Tensor, dims: tuple[int, ...], largest: float) -> Tensor:
    scale = weights.abs().amax(dims, keepdim=True) / largest
    return scale.masked_fill(scale == 0, 1)


def _to_fp8(weights: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = _scale_for(weights, dims, E4M3_MAX)
    return formats.to_e4m3(weights / scale), scale


def _from_e4m3(values: Tensor) -> Tensor:
    """The same as `values.float()`, which is several times slower on a CPU."""
    bits = values.view(torch.int8).short().mul_(1 << 7).bitwise_and_(~0x4000)  # FP16, over 2^8.
    bits |= (bits + 0x80).bitwise_and_(0x4000)  # Only the NaN code carries into that bit.
    return bits.view(torch.float16).float().mul_(1 << 8)


def _scaled(values: Tensor, by_group: Tensor) -> Tensor:
    return values.view(*by_group.shape, -1).mul_(by_group[..., None]).view(values.shape)


def _unpack(packed: Tensor, *, is_float: bool) -> Tensor:
    pairs = _pairs(packed.device, is_float).index_select(0, packed.int().flatten())
    return pairs.view(torch.float32).view(len(packed), -1)


@functools.cache
def _pairs(device: torch.device, is_float: bool) -> Tensor:
    """The two FP32 values of each byte, as one element, which torch looks up fastest."""
    packed = torch.arange(256, dtype=torch.uint8, device="cpu")
    if is_float:
        values = formats.from_e2m1(packed)
    else:
        values = torch.stack((packed & 15, packed >> 4), 1).float().flatten() - INT4_ZERO
    return values.view(torch.int64).to(device)
