"""What we need to know of transformers' expert modules. Nothing here changes one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from moe_a2a.tensors import SUMMABLE_DTYPES

from ._quantized import encodings_of

# transformers' `use_experts_implementation` sets these on the experts of an MoE layer.
_MARKS = ("num_experts", "has_gate", "is_transposed", "down_proj")
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class TokenKind(NamedTuple):
    """The rows that a layer's experts take and give."""

    hidden_size: int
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


def first_projection(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def matrix_shape(experts: Any, name: str) -> tuple[int, int]:
    """One expert's outputs and inputs."""
    rows, columns = getattr(experts, name).shape[1:]
    if (encoding := encodings_of(experts).get(name)) is not None:
        return rows, columns * encoding.values_per_byte
    return (columns, rows) if experts.is_transposed else (rows, columns)


def stated_top_k(experts: Any) -> int:
    """What the config says, or 1. A layer grows when a call has more."""
    values = (getattr(getattr(experts, "config", None), it, None) for it in _TOP_K_NAMES)
    return next((it for it in values if isinstance(it, int) and it > 0), 1)


def token_kind(experts: Any, dense_dtype: torch.dtype) -> TokenKind:
    """Tokens have the dtype of the weights, unless those are quantised."""
    dtype = dense_dtype
    for name in (first_projection(experts), "down_proj"):
        weight, encoding = (
            getattr(experts, name, experts.down_proj),
            encodings_of(experts).get(name),
        )
        if encoding is None and weight.dtype in SUMMABLE_DTYPES:
            dtype = weight.dtype
        elif encoding is None:
            raise ValueError(
                "a loaded model's expert weights must be BF16, FP16, FP32 or block FP8, but these "
                f"are {weight.dtype}: build the model on the meta device, and pass `checkpoint` to "
                "shard_experts"
            )
        elif weight.dtype != encoding.dtype:
            raise ValueError(
                f"the {encoding.format} weights in {name} were converted to {weight.dtype}: choose "
                "the dtype when you build the model"
            )
    return TokenKind(matrix_shape(experts, "down_proj")[0], dtype)
