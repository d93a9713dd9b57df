"""What a collective does while `torch.compile` traces it: it puts an operator in the graph.

An operator may not return one of its arguments. So where an output can be given, it is allocated
here, and the operator only writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.operators import TOKEN, inference_only, split_scale

from .._workspace import AllReduceFusionWorkspace, Workspace
from .call import OUTPUTS
from .patterns import last_output, returns_norm_out, without_unused


def trace(workspace: AllReduceFusionWorkspace, call: dict[str, Any]) -> Tensor:
    """`call` has the function's arguments by name, and so has the operator."""
    call = without_unused(call)
    name, shape, dtype = last_output(call)
    if call[name] is None:
        call[name] = call["input"].new_empty(shape, dtype=dtype)
    if name == "quant_out" and call["norm_out"] is not None:
        name = "norm_out" if returns_norm_out(workspace._asked_backend, call["pattern"]) else name

    tensors = {key: it for key, it in call.items() if isinstance(it, Tensor)}
    tracked = [it for it in tensors.values() if it.requires_grad]
    arguments = {**call, **{key: it.detach() for key, it in tensors.items() if it.requires_grad}}
    arguments["scale_tensor"], arguments["scale_factor"] = split_scale(call["scale_factor"])
    torch.ops.allreduce_fusion.allreduce_fusion(**arguments, handle=workspace._handle, token=TOKEN)
    _refuse_gradients([call[it] for it in OUTPUTS if call[it] is not None], tracked)
    return call[name]  # type: ignore[no-any-return]


def trace_outputs(operator: str, workspace: Workspace, *operands: Any) -> list[Tensor]:
    """The results of an operator that allocates them."""
    tracked = [it for it in operands if isinstance(it, Tensor) and it.requires_grad]
    plain = [it.detach() if isinstance(it, Tensor) else it for it in operands]
    outputs = getattr(torch.ops.allreduce_fusion, operator)(*plain, workspace._handle, TOKEN)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [inference_only(output, *tracked) for output in outputs]


def trace_finalize(
    workspace: Workspace, inputs: Sequence[Tensor], output: Tensor, *constants: float
) -> None:
    tracked = [it for it in (*inputs, output) if it.requires_grad]
    plain = [it.detach() if it.requires_grad else it for it in (*inputs, output)]
    torch.ops.allreduce_fusion.moe_finalize(*plain, *constants, workspace._handle, TOKEN)
    _refuse_gradients([output], tracked)


def _refuse_gradients(written: Sequence[Tensor], tracked: Sequence[Tensor]) -> None:
    if tracked and torch.is_grad_enabled():
        # By a copy: torch 2.11 traces an autograd function as if it changed nothing in place.
        for output in written:
            if output.is_floating_point():
                output.copy_(inference_only(output.clone(), *tracked))
