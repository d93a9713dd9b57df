"""FlashInfer's interface over our all-reduce."""

import sys

import torch

import allreduce_fusion as ours

from .. import FAULT
from .mnnvl import TorchDistBackend


class Workspace:
    def __init__(self, backend, inner):
        self.backend, self._inner = backend, inner


def create_allreduce_fusion_workspace(
    backend, world_size, rank, max_token_num, hidden_dim, dtype, *, comm_backend, group
):
    assert isinstance(comm_backend, TorchDistBackend)
    sizes = (world_size, rank, max_token_num, hidden_dim, dtype)
    inner = ours.create_allreduce_fusion_workspace(backend, *sizes, group=group, device="cpu")
    return Workspace(inner.backend, inner)


_KEYWORDS = {
    *("launch_with_pdl", "trigger_completion_at_end", "fp32_acc", "layout_code"),
    *("output", "residual_out", "norm_out", "quant_out", "scale_out", "scale_factor"),
    *("residual_in", "rms_gamma", "rms_eps", "weight_bias", "block_quant_group_size"),
}


def allreduce_fusion(input, workspace, pattern, **options):
    assert options.keys() <= _KEYWORDS
    assert isinstance(options.get("scale_factor"), torch.Tensor | None), "cannot be captured"
    assert pattern not in (3, 5) or options["scale_out"].dtype == torch.float8_e4m3fn
    result = ours.allreduce_fusion(input, workspace._inner, pattern, **options)
    if FAULT == "wrong" and len(input) > 1:
        options["norm_out"] *= 1.02
    return result


if FAULT == "overlay":
    from allreduce_fusion._engines import overlays

    # What the plugin puts here, without its check of the signatures that this mock leaves out.
    globals().update(overlays._replace_comm(sys.modules[__name__]))
