"""`reduce_scatter` and `all_gather`: the halves of an all-reduce, for sequence parallelism."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import nvtx

from .._workspace import AllReduceFusionWorkspace
from .call import ALL_GATHER, REDUCE_SCATTER, GatherCall, ScatterCall
from .patterns import AllReduceFusionPattern, QuantizationSFLayout
from .planned import run_planned
from .tracing import trace_gather, trace_scatter


@nvtx.annotate
def reduce_scatter(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int = AllReduceFusionPattern.kAllReduce,
    *,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    weight_bias: float = 0.0,
    scale_factor: Tensor | float | None = None,
    layout_code: int = QuantizationSFLayout.LINEAR,
    block_quant_group_size: int | None = None,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
) -> Tensor:
    """This rank's share of what `allreduce_fusion` gives, bit for bit, in one kernel. Collective.

    Of the `[..., hidden]` rows of `input`, rank r's share is
    `input.flatten(0, -2).tensor_split(ranks)[r]`, which may be empty. `residual_in` and the outputs
    hold only those tokens. The pattern's last output is returned, and is allocated as a matrix if
    it is not given. The MoE patterns are refused. Scales are linear by default, as `all_gather`
    takes them.

    With `kAllReduce`, the gradient of `input` is the `all_gather` of the result's.
    """
    number = None
    if scale_factor is not None and not isinstance(scale_factor, Tensor):
        number, scale_factor = float(scale_factor), None
    outputs = output, residual_out, norm_out, quant_out, scale_out
    tensors: list[Any] = [input, *outputs, residual_in, rms_gamma, scale_factor]
    options: list[Any] = [  # As in REDUCE_SCATTER.
        pattern,
        bool(launch_with_pdl),
        bool(trigger_completion_at_end),
        float(rms_eps),
        float(weight_bias),
        QuantizationSFLayout.LINEAR if layout_code is None else layout_code,
        block_quant_group_size,
    ]
    if is_dynamo_compiling():
        return trace_scatter(workspace, REDUCE_SCATTER.by_name(tensors, options, number))
    return run_planned(ScatterCall, REDUCE_SCATTER, workspace, tensors, options, number)


@nvtx.annotate
def all_gather(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    *,
    num_tokens: int | None = None,
    output: Tensor | None = None,
    scale_in: Tensor | None = None,
    scale_out: Tensor | None = None,
    layout_code: int = QuantizationSFLayout.LINEAR,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
) -> Tensor:
    """All ranks' `[..., width]` rows in rank order, with every bit kept, in one kernel. Collective.

    `input` is this rank's share, as `reduce_scatter` cuts it, of `num_tokens` tokens or of those of
    `output`. Without either, shares are equal and are joined along their first dimension.

    Rows may be quantised. Their scales travel with them from `scale_in`, which has a row for each
    token and is contiguous or column-major, to `scale_out`. That is such a matrix too, or storage
    for the swizzled layout that `layout_code` names.

    For unquantised rows, the gradient of `input` is the `reduce_scatter` of the result's.
    """
    tensors: list[Any] = [input, output, scale_in, scale_out]
    options = [num_tokens, layout_code, bool(launch_with_pdl), bool(trigger_completion_at_end)]
    if is_dynamo_compiling():
        return trace_gather(workspace, ALL_GATHER.by_name(tensors, options, None))
    return run_planned(GatherCall, ALL_GATHER, workspace, tensors, options, None)
