"""An all-reduce workspace that takes any number of tokens, in pieces of a size that it holds.

A token's bits do not depend on its batch, so the pieces give what one round would.
"""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any, cast

import torch

from .._create import create_allreduce_fusion_workspace
from .._ops.all_reduce import allreduce_fusion
from .._ops.patterns import (
    MNNVLAllreduceFusionStrategy,
    last_output,
    returns_norm_out,
    without_unused,
)
from .._workspace import AllReduceFusionWorkspace

_TOKENS, _HIDDEN = 2048, 8192
_TILE_ROWS = 128  # Swizzled scales can be cut only between tiles.
_PARAMETERS = tuple(inspect.signature(allreduce_fusion).parameters)
_WITH_A_ROW_A_TOKEN = ("input", "output", "residual_in", "residual_out", "norm_out")
# With these, a row of the input is not a token. Such a round must fit as it is.
_OF_EXPERTS = ("expanded_idx_to_permuted_idx", "moe_reduction_scale_input")


class AnySizeWorkspace(AllReduceFusionWorkspace):
    def is_buffer_size_sufficient(
        self,
        tp_size: int,
        num_tokens: int,
        hidden_dim: int,
        dtype: torch.dtype,
        strategy: MNNVLAllreduceFusionStrategy | bool | None = MNNVLAllreduceFusionStrategy.AUTO,
        *,
        use_oneshot: bool | None = None,
    ) -> bool:
        """The answer must not depend on the batch, or a token would take two paths."""
        return super().is_buffer_size_sufficient(tp_size, _TILE_ROWS, hidden_dim, dtype)

    def holds(self, tokens: int, rows: torch.Tensor) -> bool:
        hidden, dtype = rows.shape[-1], rows.dtype
        return super().is_buffer_size_sufficient(self.world_size, tokens, hidden, dtype)


def create_any_size(**arguments: Any) -> AnySizeWorkspace:
    """Its size is fixed: an engine shares one workspace among tensors of any width."""
    size = {"max_token_num": _TOKENS, "hidden_dim": _HIDDEN, "force_oneshot_support": False}
    workspace = create_allreduce_fusion_workspace(**{**arguments, **size})
    workspace.__class__ = AnySizeWorkspace
    return cast(AnySizeWorkspace, workspace)


@functools.wraps(allreduce_fusion)
def allreduce_any_size(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`allreduce_fusion`, in pieces if the workspace is an `AnySizeWorkspace` and needs them."""
    workspace = args[1] if len(args) > 1 else kwargs.get("workspace")
    if not isinstance(workspace, AnySizeWorkspace):
        return allreduce_fusion(*args, **kwargs)
    # Both transports give the same bits, and only one is sure to fit.
    call: dict[str, Any] = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
    call = without_unused({**call, "use_oneshot": None})
    rows = call["input"]
    tokens = step = math.prod(rows.shape[:-1])
    while step > _TILE_ROWS and not workspace.holds(step, rows):
        step = max(step // (2 * _TILE_ROWS), 1) * _TILE_ROWS
    if step == tokens or any(call.get(name) is not None for name in _OF_EXPERTS):
        return allreduce_fusion(**call)

    last, shape, dtype = last_output(call)
    if call.get(last) is None:
        call[last] = rows.new_empty(shape, dtype=dtype)
    given = {name: call[name] for name in _WITH_A_ROW_A_TOKEN if call.get(name) is not None}
    matrices = {name: tensor.view(tokens, -1) for name, tensor in given.items()}
    if (codes := call.get("quant_out")) is not None:  # It may be mere storage, and too long.
        given["quant_out"] = codes
        codes = codes.view(-1) if codes.itemsize == 1 else codes.view(-1).view(torch.uint8)
        matrices["quant_out"] = codes[: tokens * shape[-1]].view(tokens, shape[-1])
    if (scales := call.get("scale_out")) is not None:
        if scales.dim() < 2 or math.prod(scales.shape[:-1]) < tokens:
            raise ValueError(f"scale_out needs a row for each token, and is {tuple(scales.shape)}")
        matrices["scale_out"] = scales.view(-1, scales.shape[-1])
    for start in range(0, tokens, step):
        stop = start + step if start + step < tokens else None  # The last has the scales' padding.
        piece = {name: matrix[start:stop] for name, matrix in matrices.items()}
        allreduce_fusion(**{**call, **piece})
    prefers_norm = "norm_out" in given and returns_norm_out(
        workspace._asked_backend, call["pattern"]
    )
    result: torch.Tensor = given["norm_out" if prefers_norm else last]
    return result
