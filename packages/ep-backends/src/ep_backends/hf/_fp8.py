"""transformers' block-FP8 modules. Their kernels need a GPU, so CPU ranks get plain torch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn


def is_block_fp8(module: Any) -> bool:
    weight = getattr(module, "down_proj", getattr(module, "weight", None))
    return (
        getattr(weight, "dtype", None) == torch.float8_e4m3fn
        and getattr(module, "block_size", None) is not None
        and getattr(module, "activation_scheme", None) == "dynamic"
    )


def host_linear(
    module: Any,
    rows: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    activation_scale: None = None,
) -> torch.Tensor:
    """`rows` times the dequantised `weight`, which lives only as long as this call."""
    for dim, block in enumerate(module.block_size):
        scales = scales.float().repeat_interleave(block, dim).narrow(dim, 0, weight.shape[dim])
    return nn.functional.linear(rows, (weight.float() * scales).to(rows.dtype))


def _dense_forward(module: Any, rows: torch.Tensor) -> torch.Tensor:
    output = host_linear(module, rows, module.weight, module.weight_scale_inv)
    return output if module.bias is None else output + module.bias


def run_dense_layers_on_host(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ == "FP8Linear" and is_block_fp8(module) and module.weight.is_cpu:
            module.forward = partial(_dense_forward, module)
