"""What we need to know of transformers' expert modules. Nothing here changes one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from moe_a2a.tensors import SUMMABLE_DTYPES

from ._fp8 import is_block_fp8

# transformers' `use_experts_implementation` sets these on the experts of an MoE layer.
_MARKS = ("num_experts", "has_gate", "is_transposed", "down_proj")


class Geometry(NamedTuple):
    """What decides a layer's backend."""

    num_experts: int
    hidden_size: int
    #: Of the tokens.
    dtype: torch.dtype


def experts_by_name(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: it for name, it in modules if all(hasattr(it, mark) for mark in _MARKS)}


def shardable_experts(model: nn.Module) -> dict[str, Any]:
    """The experts of each MoE layer, or the reason why `model` cannot be sharded."""
    from torch.distributed.tensor import DTensor  # It takes a while to import.

    found = experts_by_name(model)
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts that can be sharded: it must be an MoE model "
            "on the experts interface of transformers 5"
        )
    for name, experts in found.items():
        is_split = any(isinstance(it, DTensor) for it in experts.parameters())
        if is_split or getattr(experts, "_is_expert_parallel", False):
            raise ValueError(
                f"this model is expert-parallel or tensor-parallel already, in {name}: load it "
                "without `distributed_config`, or use ep_backends.hf.register in place of "
                "shard_experts"
            )
        if hasattr(experts, "_sharded_experts"):
            raise ValueError("this model is sharded already")
    return found


def token_dtype(experts: Any, otherwise: torch.dtype) -> torch.dtype:
    """The dtype of the weights, unless they are quantised."""
    dtype: torch.dtype = experts.down_proj.dtype
    return dtype if dtype in SUMMABLE_DTYPES else otherwise


def geometry_of(experts: Any, num_experts: int, model: nn.Module) -> Geometry:
    weight = experts.down_proj
    if weight.dtype not in SUMMABLE_DTYPES and not is_block_fp8(experts):
        raise ValueError(
            "expert weights must be BF16, FP16, FP32, or FP8 with a scale for each block and "
            f"dynamic activation scales: these are {weight.dtype}"
        )
    dense = (it.dtype for it in model.parameters() if it.dtype in SUMMABLE_DTYPES)
    hidden_size = weight.shape[2 if experts.is_transposed else 1]
    return Geometry(num_experts, hidden_size, token_dtype(experts, next(dense)))
