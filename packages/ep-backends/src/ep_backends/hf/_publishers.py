"""How publishers store a quantised matrix: names, packing, and which way a scale goes.

The config says whose layout it is. The tensors say which matrices are quantised and to what, since
configs list their exceptions in many ways, and not always truly.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnnvl_memory.formats import MX_BLOCK_SIZE, NVFP4_BLOCK_SIZE, to_e8m0
from mnnvl_memory.sizes import ceil_div

from ._files import StoredTensor
from ._quantized import Encoding, multipliers


class FileLayout(NamedTuple):
    """Names are endings: "_x" follows the weight's name, and ".x" replaces its ".weight"."""

    #: "fp8" is by block, channel or tensor, as the scales' shape says.
    format: str
    values: str
    dtype: str
    scales: tuple[str, ...]
    global_scale: str | None = None
    global_scale_divides: bool = False


#: By `quant_method`.
_LAYOUTS = {
    "fp8": (
        FileLayout("fp8", "", "F8_E4M3", ("_scale_inv", "_scale", ".scale", ".qscale_weight")),
        FileLayout("mxfp4", "", "I8", (".scale", "_scale_inv")),
    ),
    "mxfp4": (FileLayout("mxfp4", "_blocks", "U8", ("_scales",)),),
    "compressed-tensors": (
        FileLayout("fp8", "", "F8_E4M3", ("_scale",)),
        FileLayout("int4", "_packed", "I32", ("_scale",)),
        FileLayout("mxfp4", "_packed", "U8", ("_scale",)),
        FileLayout("nvfp4", "_packed", "U8", ("_scale",), "_global_scale", True),
    ),
    "modelopt": (
        FileLayout("fp8", "", "F8_E4M3", ("_scale",)),
        FileLayout("nvfp4", "", "U8", ("_scale",), "_scale_2"),
    ),
}
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_SCALE_DTYPES = {
    "fp8": ("F32", "BF16", "F16", "F8_E8M0", "U8"),
    "int4": ("BF16", "F16", "F32"),
    "mxfp4": ("U8", "F8_E8M0"),
    "nvfp4": ("F8_E4M3",),
}
_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
}
#: Tensors that only say how to round activations or the cache, or repeat a shape.
NOT_COMPUTED_WITH = re.compile(
    r"(\.(input|input_global|[qkv]|prob)|[._]activation)_scale$|\.weight_shape$"
)


class Publisher(NamedTuple):
    layouts: tuple[FileLayout, ...]
    #: Of FP8, where the config names one.
    block: tuple[int, int] | None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Publisher:
        """From a `quantization_config`. It refuses every option that would change the result."""
        method = settings.get("quant_method")
        method = getattr(method, "value", method)
        if method not in _LAYOUTS:
            raise ValueError(f"quant_method is {method!r}, but must be one of {list(_LAYOUTS)}")
        key, described = "weight_block_size", [settings]
        if settings.get("dequantize"):
            raise ValueError("a checkpoint's weights stay quantised: leave out dequantize")
        if method == "modelopt":
            _check_modelopt(settings)
        if method == "compressed-tensors":
            key, described = "block_structure", _compressed_tensors_schemes(settings)
        distinct = {_block_size(key, it[key]) for it in described if it.get(key)}
        if len(distinct) > 1:
            raise ValueError(f"the config has several sizes of FP8 block: {sorted(distinct)}")
        return cls(_LAYOUTS[method], next(iter(distinct), None))

    def matrices_in(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredMatrix]:
        """Those that have values and scales, by the name that the plain weight would have."""
        found = {}
        for layout in self.layouts:
            for key, values in tensors.items():
                if values.dtype != layout.dtype or not key.endswith(layout.values):
                    continue
                name = key.removesuffix(layout.values)
                for scale in (tensors.get(_beside(name, it)) for it in layout.scales):
                    if scale is not None and scale.dtype in _SCALE_DTYPES[layout.format]:
                        ending = layout.global_scale
                        overall = tensors.get(_beside(name, ending)) if ending else None
                        found[name] = StoredMatrix(name, layout, self.block, values, scale, overall)
        return found


def _beside(name: str, ending: str) -> str:
    return name.removesuffix(".weight") + ending if ending[0] == "." else name + ending


def _block_size(key: str, value: object) -> tuple[int, int]:
    match value:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise ValueError(f"{key} must be two whole numbers above 0, not {value!r}")


def _check_modelopt(settings: Mapping[str, Any]) -> None:
    settings = settings.get("quantization") or settings  # As hf_quant_config.json nests them.
    described = [settings]
    if settings.get("quant_algo") == "MIXED_PRECISION":
        described = list(settings.get("quantized_layers", {}).values())
    for algorithm in (it.get("quant_algo") for it in described):
        if algorithm not in _MODELOPT_ALGORITHMS:
            raise ValueError(
                f"quant_algo is {algorithm!r}, but must be one of {list(_MODELOPT_ALGORITHMS)}"
            )


def _compressed_tensors_schemes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if settings.get("transform_config"):
        raise ValueError("a transform_config, which rotates the activations, is not implemented")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"a sparsity_config of the format {sparsity!r} is not implemented")
    groups = (settings.get("config_groups") or {}).values()
    schemes = [it["weights"] for it in groups if it.get("weights")]
    if not schemes:
        raise ValueError("the quantization_config has no config_groups that describe weights")
    for scheme in schemes:
        kind = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
        if kind not in ("int4", "float4", "float8"):
            raise ValueError(f"{kind} weights are not implemented, only int4, float4 and float8")
        if not scheme.get("symmetric", True):
            raise ValueError("weights with a zero point (symmetric: false) are not implemented")
        if scheme.get("actorder") in (True, "group", "dynamic"):
            raise ValueError("weights with reordered groups (actorder) are not implemented")
    return schemes


class StoredMatrix(NamedTuple):
    """A quantised matrix in a checkpoint, or a stack with one for each expert."""

    name: str
    layout: FileLayout
    fp8_block: tuple[int, int] | None
    values: StoredTensor
    scale: StoredTensor
    global_scale: StoredTensor | None

    @property
    def tensors(self) -> list[StoredTensor]:
        return [it for it in (self.values, self.scale, self.global_scale) if it is not None]

    @property
    def shape(self) -> list[int]:
        """In weights, not bytes."""
        shape = self.values.shape
        if self.layout.values == "_blocks":
            shape = [*shape[:-2], math.prod(shape[-2:])]
        if self.layout.format == "fp8":
            return shape
        return [*shape[:-1], *(2 * it * _DTYPES[self.values.dtype].itemsize for it in shape[-1:])]

    @property
    def scale_dtype(self) -> torch.dtype:
        """In memory."""
        fixed = {"fp8": torch.float32, "mxfp4": torch.uint8}
        return fixed.get(self.layout.format, _DTYPES[self.scale.dtype])

    def encoding(self) -> Encoding:
        """It raises unless the scales fit the values."""
        *stack, rows, columns = self.shape
        format, grid = self.layout.format, self.scale.shape[len(stack) :]
        if format == "fp8":
            choices = {"block_fp8": self.fp8_block, "tensor_fp8": (rows, columns)}
            choices["channel_fp8"] = 1, columns
            grid = [*grid, 1, 1][: max(2, len(grid))]
        elif format == "int4":
            groups = grid[-1] if grid and grid[-1] and columns % grid[-1] == 0 else 1
            choices = {format: (1, columns // groups)}
        else:
            choices = {format: (1, MX_BLOCK_SIZE if format == "mxfp4" else NVFP4_BLOCK_SIZE)}
        if self.layout.global_scale is not None:
            overall, key = self.global_scale, _beside(self.name, self.layout.global_scale)
            if overall is None:
                raise ValueError(f"{key} is missing")
            if overall.dtype != "F32" or math.prod(overall.shape) != math.prod(stack):
                raise ValueError(f"{overall}, but must be one F32 value for each matrix")
        for name, block in choices.items():
            fits = block and grid == [ceil_div(rows, block[0]), ceil_div(columns, block[1])]
            if block and fits and self.scale.shape[: len(stack)] == stack:
                return Encoding(name, block)
        known = " or ".join(f"{it[0]} x {it[1]}" for it in choices.values() if it)
        raise ValueError(f"{self.scale}, which is no grid of {known} over {self.shape} weights")

    def read(self, experts: range | None) -> list[Tensor]:
        """`tensors`, or those `experts` of a stack, with the dtypes that they have in memory."""
        values, scale, *overall = (
            (it if experts is None else it.only(experts))[...] for it in self.tensors
        )
        if self.layout.format == "fp8":
            return [values, multipliers(scale)]
        if self.layout.global_scale_divides:
            overall = [overall[0].reciprocal()]
        return [values.view(torch.uint8), scale.view(self.scale_dtype), *overall]

    def as_stored(self, tensors: list[Tensor], divisors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `read`. Two reciprocals may not cancel, so `divisors` has those read."""
        values, scale, *overall = (it.to("cpu", copy=True).contiguous() for it in tensors)
        dtype = _DTYPES[self.scale.dtype]
        if self.layout.format == "fp8":
            stored = to_e8m0(scale.float()).view(dtype) if dtype.itemsize == 1 else scale.to(dtype)
            if not torch.equal(multipliers(stored), scale.float()):
                raise ValueError(f"{self.scale}, which cannot hold the model's present scales")
            scale = stored
        if self.layout.global_scale_divides and self.global_scale is not None:
            before = divisors[self.global_scale.key].view_as(overall[0])
            overall = [torch.where(before.reciprocal() == overall[0], before, 1 / overall[0])]
        return {
            place.key: it.flatten().view(_DTYPES[place.dtype]).view(place.shape)
            for place, it in zip(self.tensors, (values, scale, *overall), strict=True)
        }
