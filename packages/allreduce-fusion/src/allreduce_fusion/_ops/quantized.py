"""Quantised rows and their scales: what they may be, and how they are allocated."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory import formats
from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import ceil_div, round_up

from .._round.abi import VECTOR_BYTES, WARP_SIZE, Quantizer
from .._round.epilogues import NormQuantization
from .checks import TensorChecks, batch_and_width, required


def check_quantization(
    checks: TensorChecks, quantizer: Quantizer | None, shape: tuple[int, ...], given: dict[str, Any]
) -> NormQuantization:
    """Check the quantiser's arguments for rows of `shape`. The result has no tensors or scale."""
    if quantizer is None:
        return NormQuantization()
    batch, hidden, group_size = shape[:-1], shape[-1], 0
    if given["scale_factor"] is not None:
        checks.scale("scale_factor", given["scale_factor"])
    code = given["layout_code"]
    layout = _layout(formats.ScaleLayout.SWIZZLED_128x4 if code is None else code)

    if quantizer != Quantizer.STATIC_FP8:
        scale_out = required("scale_out", given["scale_out"])
        if quantizer == Quantizer.ROW_FP8:
            checks.output("scale_out", scale_out, (*batch, 1), (torch.float32,), alignment=4)
        elif quantizer == Quantizer.GROUP_FP8:
            group_size = _group_size(given["block_quant_group_size"], hidden)
            _check_packed_scales(checks, scale_out, math.prod(batch), hidden // group_size)
        else:
            _check_block_scales(checks, scale_out, shape, quantizer, layout)

    if (quant_out := given["quant_out"]) is not None:
        kind, columns = torch.float8_e4m3fn, hidden
        if quantizer == Quantizer.NVFP4:
            kind, columns = torch.float4_e2m1fn_x2, hidden // 2
        _check_bytes(checks, "quant_out", quant_out, kind, math.prod(batch) * columns, alignment=8)
        if quant_out.itemsize == 1 and quant_out.dim() > 1:  # Its caller will read it by row.
            TensorChecks(checks.device).input(
                "quant_out", quant_out, (*batch, columns), (quant_out.dtype,), alignment=1
            )
    return NormQuantization(quantizer, layout=layout, group_size=group_size)


def check_gathered_scales(
    checks: TensorChecks, given: dict[str, Any], own: int, tokens: int
) -> int:
    """Check an all-gather's scales, before any other output. The layout of `scale_out`."""
    scale_in, scale_out = given["scale_in"], given["scale_out"]
    layout = _layout(given["layout_code"])
    if (scale_in is None) != (scale_out is None):
        raise ValueError("scale_in and scale_out go together: pass both or neither")
    if scale_in is None:
        return layout
    columns, kind = batch_and_width("scale_in", scale_in)[1], scale_in.dtype
    if kind.itemsize > (4 if layout == formats.ScaleLayout.LINEAR else 1):
        raise ValueError(f"a scale takes up to 4 bytes, or 1 if it is to be swizzled, not {kind}")
    whole_number("the number of scales in a row", columns, 1, 1 << 31)
    memory = _memory_of_scales("scale_in", scale_in, own, columns)
    checks.input("scale_in", memory, None, (kind,), alignment=1)
    if layout == formats.ScaleLayout.LINEAR:
        memory = _memory_of_scales("scale_out", scale_out, tokens, columns)
        checks.output("scale_out", memory, None, (kind,), alignment=1)
    else:
        size, reason = formats.scale_count(tokens, columns, layout), _in_layout(layout)
        _check_bytes(checks, "scale_out", scale_out, kind, size, alignment=1, reason=reason)
    return layout


def kernel_quantizes(quantization: NormQuantization, dtype: torch.dtype) -> bool:
    """The kernel finds a group's largest value by shuffles, among whole threads of one warp."""
    if quantization.quantizer != Quantizer.GROUP_FP8:
        return True
    size = quantization.group_size * dtype.itemsize
    return VECTOR_BYTES <= size <= VECTOR_BYTES * WARP_SIZE and size & (size - 1) == 0


def empty_scales(
    rows: Tensor, quantizer: Quantizer, layout: int, group_size: int | None
) -> Tensor | None:
    """A `scale_out` for `rows`, if the quantiser writes one."""
    batch, hidden = batch_and_width("input", rows)
    tokens = math.prod(batch)
    if quantizer == Quantizer.STATIC_FP8:
        return None
    if quantizer == Quantizer.ROW_FP8:
        return rows.new_empty((*batch, 1), dtype=torch.float32)
    if quantizer == Quantizer.GROUP_FP8:
        words = ceil_div(hidden // _group_size(group_size, hidden), 4)
        return rows.new_empty_strided((tokens, words), (1, round_up(tokens, 4)), dtype=torch.int32)
    block, dtype = quantizer.row_format.block, quantizer.row_format.scales_dtype
    if quantizer == Quantizer.NVFP4 and layout == formats.ScaleLayout.LINEAR:
        return rows.new_empty((*batch, hidden // block), dtype=dtype)
    return rows.new_empty(formats.scale_count(tokens, hidden // block, layout), dtype=dtype)


def _layout(code: int) -> int:
    if code not in tuple(formats.ScaleLayout):
        raise ValueError(f"layout_code must be one of QuantizationSFLayout, not {code!r}")
    return int(code)


def _in_layout(layout: int) -> str:
    return f" in the {formats.ScaleLayout(layout).name} layout"


def _memory_of_scales(name: str, scales: Tensor, tokens: int, columns: int) -> Tensor:
    """All that a row-major or column-major matrix of scales spans."""
    batch, width = batch_and_width(name, scales)
    if (math.prod(batch), width) != (tokens, columns):
        raise ValueError(f"{name} must have shape {(tokens, columns)}, not {tuple(scales.shape)}")
    if scales.is_contiguous():
        return scales
    pitch = scales.stride(-1)
    if not scales[..., 0].is_contiguous() or pitch < tokens:
        raise ValueError(
            f"{name} must be contiguous or column-major, not strided {scales.stride()}"
        )
    return scales.as_strided(((columns - 1) * pitch + tokens,), (1,))


def _group_size(size: int | None, hidden: int) -> int:
    name = "block_quant_group_size"
    size = whole_number(name, required(name, size), 1, hidden)
    if hidden % size:
        raise ValueError(f"{name} must be a number that divides {hidden}, not {size}")
    return size


def _check_bytes(
    checks: TensorChecks,
    name: str,
    tensor: Tensor,
    kind: torch.dtype,
    size: int,
    *,
    alignment: int,
    reason: str = "",
) -> None:
    """Any dtype serves as storage for `size` bytes of `kind`, but another format of one byte."""
    dtypes: tuple[torch.dtype, ...] = (kind, torch.uint8)
    if isinstance(tensor, Tensor) and (tensor.itemsize > 1 or not tensor.is_floating_point()):
        dtypes = (tensor.dtype,)
    checks.output(name, tensor, None, dtypes, alignment=alignment)
    if tensor.nbytes < size:
        raise ValueError(f"{name} must hold {size} bytes{reason}, not {tensor.nbytes}")


def _check_block_scales(
    checks: TensorChecks,
    scale_out: Tensor,
    shape: tuple[int, ...],
    quantizer: Quantizer,
    layout: int,
) -> None:
    tokens, hidden = math.prod(shape[:-1]), shape[-1]
    block = quantizer.row_format.block
    kind = torch.float8_e4m3fn if quantizer == Quantizer.NVFP4 else torch.float8_e8m0fnu
    if hidden % block:
        raise ValueError(f"{quantizer.name} needs a hidden size divisible by {block}, not {hidden}")
    size = formats.scale_count(tokens, hidden // block, layout)
    _check_bytes(checks, "scale_out", scale_out, kind, size, alignment=1, reason=_in_layout(layout))


def _check_packed_scales(checks: TensorChecks, scale_out: Tensor, tokens: int, groups: int) -> None:
    words, padded_tokens = ceil_div(groups, 4), round_up(tokens, 4)
    batch, width = batch_and_width("scale_out", scale_out)
    strides = (*(math.prod(batch[it + 1 :]) for it in range(len(batch))), padded_tokens)
    dimensions = zip(scale_out.shape, scale_out.stride(), strides, strict=True)
    fits = tokens == 0 or all(size == 1 or found == wanted for size, found, wanted in dimensions)
    if (math.prod(batch), width) != (tokens, words) or not fits:
        raise ValueError(
            f"scale_out must have shape {(tokens, words)} and strides {(1, padded_tokens)}, not "
            f"{tuple(scale_out.shape)} and {scale_out.stride()}"
        )
    span = scale_out.as_strided(((words - 1) * padded_tokens + tokens,), (1,))
    checks.output("scale_out", span, None, (torch.int32,), alignment=4)
