"""What `allreduce_fusion` does while `torch.compile` traces it: it puts an operator in the graph.

An operator may not return one of its arguments, so this allocates the result and the operator only
writes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.operators import TOKEN, inference_only, split_scale

from .._round.abi import Quantizer
from .._workspace import AllReduceFusionWorkspace
from .patterns import (
    FINALIZE_PATTERNS,
    QUANTIZER_OF_PATTERN,
    AllReduceFusionPattern,
    returns_norm_out,
)

OUTPUTS = ("output", "residual_out", "norm_out", "quant_out", "scale_out")


def trace(workspace: AllReduceFusionWorkspace, **call: Any) -> Tensor:
    """`call` has the function's arguments by name, and so has the operator."""
    name, columns, dtype = _result(call)
    if call[name] is None:
        indices = call["expanded_idx_to_permuted_idx"]
        is_finalize = call["pattern"] in FINALIZE_PATTERNS and indices is not None
        tokens = (indices if is_finalize else call["input"]).shape[0]
        call[name] = call["input"].new_empty(tokens, columns, dtype=dtype)
    if name == "quant_out" and call["norm_out"] is not None:
        name = "norm_out" if returns_norm_out(workspace._asked_backend, call["pattern"]) else name

    tensors = {key: it for key, it in call.items() if isinstance(it, Tensor)}
    tracked = [it for it in tensors.values() if it.requires_grad]
    arguments = {**call, **{key: it.detach() for key, it in tensors.items() if it.requires_grad}}
    arguments["scale_tensor"], arguments["scale_factor"] = split_scale(call["scale_factor"])
    torch.ops.allreduce_fusion.allreduce_fusion(**arguments, handle=workspace._handle, token=TOKEN)
    if tracked and torch.is_grad_enabled():
        # By a copy: torch 2.11 traces an autograd function as if it changed nothing in place.
        for output in (call[it] for it in OUTPUTS if call[it] is not None):
            if output.is_floating_point():
                output.copy_(inference_only(output.clone(), *tracked))
    return call[name]  # type: ignore[no-any-return]


def _result(call: dict[str, Any]) -> tuple[str, int, Any]:
    """The pattern's last output, with its width and dtype."""
    hidden, dtype = call["input"].shape[-1], call["input"].dtype
    if call["pattern"] == AllReduceFusionPattern.kAllReduce:
        return "output", hidden, dtype
    quantizer = QUANTIZER_OF_PATTERN.get(call["pattern"])
    if quantizer is None and call["quant_out"] is None:
        return "norm_out", hidden, dtype
    if quantizer in (None, Quantizer.NVFP4):  # An MoE pattern that is given quant_out makes NVFP4.
        return "quant_out", hidden // 2, torch.uint8
    return "quant_out", hidden, torch.float8_e4m3fn
