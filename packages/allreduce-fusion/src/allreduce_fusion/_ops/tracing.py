"""What a collective does while `torch.compile` traces it: it puts an operator in the graph.

An operator may not return one of its arguments. So where an output can be given, it is allocated
here, and the operator only writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.operators import TOKEN, split_scale

from .._round.plan import share_size
from .._workspace import AllReduceFusionWorkspace, CollectiveWorkspace
from .gradients import has_gradient, with_gradient, without_gradient
from .patterns import gathered_shape, last_output, returns_norm_out, without_unused
from .planned import OUTPUTS


def trace(workspace: AllReduceFusionWorkspace, call: dict[str, Any]) -> Tensor:
    """`call` has the function's arguments by name, and so has the operator."""
    call = without_unused(call)
    name, shape, dtype = last_output(call)
    if call[name] is None:
        call[name] = call["input"].new_empty(shape, dtype=dtype)
    if name == "quant_out" and call["norm_out"] is not None:
        name = "norm_out" if returns_norm_out(workspace._asked_backend, call["pattern"]) else name
    _write_outputs("allreduce_fusion", workspace, call)
    return call[name]  # type: ignore[no-any-return]


def trace_scatter(workspace: AllReduceFusionWorkspace, call: dict[str, Any]) -> Tensor:
    rows = call["input"]
    call = {name: it for name, it in without_unused(call).items() if name in call}
    own = share_size(rows.numel() // rows.shape[-1], workspace.world_size, workspace.rank)
    name, shape, dtype = last_output(call, (own,))
    if call[name] is None:
        call[name] = rows.new_empty(shape, dtype=dtype)
    _write_outputs("reduce_scatter", workspace, call)
    return call[name]  # type: ignore[no-any-return]


def trace_gather(workspace: AllReduceFusionWorkspace, call: dict[str, Any]) -> Tensor:
    if call["output"] is None:
        call["output"] = call["input"].new_empty(gathered_shape(call, workspace.world_size))
    _write_outputs("all_gather", workspace, call)
    return call["output"]  # type: ignore[no-any-return]


def _write_outputs(operator: str, workspace: CollectiveWorkspace, call: dict[str, Any]) -> None:
    tensors = {key: it for key, it in call.items() if isinstance(it, Tensor)}
    tracked = [it for it in tensors.values() if it.requires_grad]
    is_differentiable = tracked and torch.is_grad_enabled() and has_gradient(call)
    arguments = {**call, **{key: it.detach() for key, it in tensors.items() if it.requires_grad}}
    if "scale_factor" in call:
        arguments["scale_tensor"], arguments["scale_factor"] = split_scale(call["scale_factor"])
    if is_differentiable:  # Autograd must see the output change, so a copy changes it.
        arguments["output"] = torch.empty_like(call["output"])
    write = getattr(torch.ops.allreduce_fusion, operator)
    write(**arguments, handle=workspace._handle, token=TOKEN)
    if is_differentiable:
        written = with_gradient(operator, workspace._handle, call["input"], arguments["output"])
        call["output"].copy_(written)
    else:
        _refuse_gradients([call[it] for it in OUTPUTS if call.get(it) is not None], tracked)


def trace_outputs(operator: str, workspace: CollectiveWorkspace, *operands: Any) -> list[Tensor]:
    """The results of an operator that allocates them."""
    tracked = [it for it in operands if isinstance(it, Tensor) and it.requires_grad]
    plain = [it.detach() if isinstance(it, Tensor) else it for it in operands]
    outputs = getattr(torch.ops.allreduce_fusion, operator)(*plain, workspace._handle, TOKEN)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [without_gradient(output, *tracked) for output in outputs]


def trace_finalize(
    workspace: CollectiveWorkspace, inputs: Sequence[Tensor], output: Tensor, *constants: float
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
                output.copy_(without_gradient(output.clone(), *tracked))
