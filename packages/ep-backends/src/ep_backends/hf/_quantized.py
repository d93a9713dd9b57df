"""Weights that stay quantised in a model's modules, whoever published them.

A parameter `name` holds the values, as `[..., outputs, inputs]` and packed as an `MoEWeightPack`'s.
`name_scale_inv`, which is transformers' word, holds a grid of multipliers, and NVFP4 has one more
for each matrix in `name_global_scale`. Nothing here needs a kernel that would be a download.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnnvl_memory.formats import from_e2m1, from_e8m0

SUFFIXES = ("", "_scale_inv", "_global_scale")
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


class Encoding(NamedTuple):
    #: As an `MoEWeightPack` names it.
    format: str
    #: The rows and columns that share a scale. The last block of each may be smaller.
    block: tuple[int, int]
    #: How many matrices lie one below the other, each with a grid of its own: gate and up are two.
    matrices: int = 1

    @property
    def is_fp8(self) -> bool:
        return self.format.endswith("fp8")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.is_fp8 else torch.uint8

    @property
    def values_per_byte(self) -> int:
        return 1 if self.is_fp8 else 2

    def dequantize(self, values: Tensor, scale: Tensor, overall: Tensor | None = None) -> Tensor:
        """In FP32."""
        if self.format == "int4":
            values = torch.stack((values & 15, values >> 4), dim=-1).flatten(-2).float() - 8
        elif not self.is_fp8:
            values = from_e2m1(values)
        values, scale = (
            torch.unflatten(it, -2, (self.matrices, -1))
            for it in (values.float(), multipliers(scale))
        )
        if overall is not None:
            scale = scale * overall[..., None]
        (rows, columns), (height, width) = values.shape[-2:], self.block
        scale = scale.repeat_interleave(height, -2)[..., :rows, :]
        if columns % width:
            return (values * scale.repeat_interleave(width, -1)[..., :columns]).flatten(-3, -2)
        blocks = torch.unflatten(values, -1, (-1, width)) * scale[..., None]
        return blocks.flatten(-2).flatten(-3, -2)


def multipliers(scale: Tensor) -> Tensor:
    """In FP32, also of scales that are stored as exponents."""
    return from_e8m0(scale) if scale.dtype in _EXPONENTS else scale.float()


def encodings_of(module: nn.Module) -> Mapping[str, Encoding]:
    """By the name of each quantised parameter."""
    return getattr(module, "_encodings", {})


def dequantized(tensors: Mapping[str, Any], name: str, encoding: Encoding) -> Tensor:
    return encoding.dequantize(*(tensors[name + it] for it in SUFFIXES if name + it in tensors))


def with_parameters(module: Any, parameters: Mapping[str, Tensor | None]) -> Any:
    """A twin of `module` that computes with these, and shares all else."""
    twin = copy.copy(module)
    vars(twin)["_parameters"] = {**module._parameters, **parameters}
    return twin


def set_encoding(module: Any, name: str, encoding: Encoding) -> None:
    """A dense layer then dequantises its weight in each call."""
    module._encodings = {**encodings_of(module), name: encoding}
    if isinstance(module, nn.Linear | nn.Embedding):
        forward = _linear if isinstance(module, nn.Linear) else _embedding
        module.forward = MethodType(forward, module)  # type: ignore[method-assign]


def _linear(module: Any, rows: Tensor) -> Tensor:
    weight = dequantized(module._parameters, "weight", module._encodings["weight"]).to(rows.dtype)
    if type(module) is nn.Linear:
        return nn.functional.linear(rows, weight, module.bias)
    output: Tensor = type(module).forward(with_parameters(module, {"weight": weight}), rows)
    return output


def _embedding(module: Any, ids: Tensor) -> Tensor:
    """The table has one scale, and is too large to dequantise whole."""
    rows = type(module).forward(module, ids).float() * module.weight_scale_inv[0]
    return rows.to(module._row_dtype)  # type: ignore[no-any-return]


def adopt_block_fp8(module: Any) -> None:
    """Describe the weights of `module`, if transformers has loaded it as block FP8."""
    block = getattr(module, "block_size", None)
    if block is None or encodings_of(module):
        return
    for name, weight in module._parameters.items():
        if f"{name}_scale_inv" not in module._parameters or weight.dtype != torch.float8_e4m3fn:
            continue
        if name == "gate_up_proj" and weight.shape[1] // 2 % block[0]:
            raise ValueError(
                f"an FP8 block of {block[0]} rows holds both gate and up rows of these experts, "
                "and a loaded model does not say whose scale it has: build the model on the meta "
                "device, and pass `checkpoint` to shard_experts"
            )
        set_encoding(module, name, Encoding("block_fp8", (block[0], block[1])))
