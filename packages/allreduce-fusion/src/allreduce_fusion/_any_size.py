"""An all-reduce workspace that takes any number of tokens, in pieces of a size that it holds.

A token's bits do not depend on its batch, so the pieces give what one round would.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, cast

import torch

from ._ops.all_reduce import allreduce_fusion
from ._ops.patterns import MNNVLAllreduceFusionStrategy
from ._workspace import AllReduceFusionWorkspace, create_allreduce_fusion_workspace

_TOKENS, _HIDDEN = 2048, 8192
_TILE_ROWS = 128  # Swizzled scales can be cut only between tiles.
_PARAMETERS = tuple(inspect.signature(allreduce_fusion).parameters)
_WITH_A_ROW_A_TOKEN = ("input", "output", "residual_in", "residual_out", "norm_out", "quant_out")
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
    call["use_oneshot"] = None
    rows = call["input"]
    tokens = step = len(rows)
    while step > _TILE_ROWS and not workspace.holds(step, rows):
        step = max(step // (2 * _TILE_ROWS), 1) * _TILE_ROWS
    if step == tokens or any(call.get(name) is not None for name in _OF_EXPERTS):
        return allreduce_fusion(**call)

    given = {name: call[name] for name in _WITH_A_ROW_A_TOKEN if call.get(name) is not None}
    matrices = {name: tensor.view(tokens, -1) for name, tensor in given.items()}
    if (scales := call.get("scale_out")) is not None:
        if scales.dim() != 2 or len(scales) < tokens:
            raise ValueError(f"scale_out needs a row for each token, and is {tuple(scales.shape)}")
        given["scale_out"] = matrices["scale_out"] = scales
    results, returned = [], None
    for start in range(0, tokens, step):
        stop = start + step if start + step < tokens else None  # The last has the scales' padding.
        piece = {name: matrix[start:stop] for name, matrix in matrices.items()}
        results.append(allreduce_fusion(**{**call, **piece}))
        returned = next((given[name] for name in piece if piece[name] is results[-1]), None)
    return torch.cat(results) if returned is None else returned
