"""A case's all-reduce as a reduce-scatter and all-gathers, with the same inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.formats import ScaleLayout

from .. import AllReduceFusionWorkspace, all_gather, reduce_scatter
from .cases import SCALE_BLOCKS, Case


def in_halves(
    case: Case,
    workspace: AllReduceFusionWorkspace,
    arguments: Mapping[str, Any],
    outputs: Mapping[str, Tensor],
    *,
    kept_apart: Collection[str] = (),
) -> Callable[[], None]:
    """A step that fills `outputs`, but for those `kept_apart`. It allocates nothing."""
    own = torch.arange(case.tokens).tensor_split(case.ranks)[workspace.rank]
    shares = dataclasses.replace(case, tokens=len(own)).outputs(
        workspace.device, every=True, layout=ScaleLayout.LINEAR
    )
    shares = {name: shares[name] for name in outputs}
    scatter = {**arguments, **shares, "layout_code": int(ScaleLayout.LINEAR)}
    if "residual_in" in scatter:
        scatter["residual_in"] = scatter["residual_in"].tensor_split(case.ranks)[workspace.rank]
    assert isinstance(case.operation, int)
    calls = [partial(reduce_scatter, workspace=workspace, pattern=case.operation, **scatter)]

    launch = {name: arguments[name] for name in ("launch_with_pdl", "trigger_completion_at_end")}
    for name, output in outputs.items():
        if name != "scale_out" and name not in kept_apart:
            scales = _scales(case, shares, outputs) if name == "quant_out" else {}
            calls.append(
                partial(all_gather, shares[name], workspace, output=output, **scales, **launch)
            )

    def step() -> None:
        for call in calls:
            call()

    return step


def _scales(
    case: Case, shares: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The arguments of `all_gather` that take the quantised rows' scales along."""
    if "scale_out" not in outputs:
        return {}
    own, gathered, layout = shares["scale_out"], outputs["scale_out"], ScaleLayout.LINEAR
    if case.quantizer in SCALE_BLOCKS:  # A case has these flat.
        columns, layout = case.hidden // SCALE_BLOCKS[case.quantizer], case.layout
        own = own.view(-1, columns)
        gathered = gathered.view(-1, columns) if layout == ScaleLayout.LINEAR else gathered
    return {"scale_in": own, "scale_out": gathered, "layout_code": int(layout)}
