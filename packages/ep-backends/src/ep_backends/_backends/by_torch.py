"""Quantising by torch, with the kernels' bits, for backends and shapes that have no kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch

from mnnvl_memory import formats
from moe_a2a import SfLayout
from moe_a2a.quantization import GlobalScale, Quantization
from moe_a2a.tensors import as_bytes

from .._params import MoEEpDispatchResult


def lay_out_scales(
    received: MoEEpDispatchResult, quantization: Quantization, invalid_id: int
) -> tuple[MoEEpDispatchResult, Callable[[], None] | None]:
    """The result with its scales in the wanted layout, and what fills them once they are here."""
    linear, ids = received.hidden_states_scale, received.topk_ids
    if linear is None or quantization.layout == SfLayout.layout_linear:
        return received, None
    matrix = quantization.scales(len(linear))
    buffer = torch.zeros(matrix.size, dtype=torch.uint8, device=linear.device)
    rows = torch.arange(len(linear), device=linear.device)

    @torch.inference_mode()
    def fill() -> None:
        holds_token = (ids != invalid_id).any(dim=1, keepdim=True)
        matrix.write(buffer, rows, as_bytes(linear) * holds_token)

    return dataclasses.replace(received, hidden_states_scale=matrix.view(buffer)), fill


def load_layout_kernels(quantization: Quantization, device: torch.device) -> None:
    """`lay_out_scales` follows a kernel that waits for peers, where a first launch could block."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        _rehearse_layout(quantization, device)


@functools.cache
def _rehearse_layout(quantization: Quantization, device: torch.device) -> None:
    matrix = quantization.scales(2)
    linear = torch.empty(matrix.rows, matrix.columns, dtype=matrix.dtype, device=device)
    ids = torch.empty(matrix.rows, 2, dtype=torch.int32, device=device)
    _, fill = lay_out_scales(MoEEpDispatchResult(linear, ids, None, 1, linear), quantization, -1)
    if fill is not None:
        fill()


@torch.inference_mode()
def store_quantized(
    total: torch.Tensor,
    quantization: Quantization,
    output: torch.Tensor,
    output_scales: torch.Tensor,
    global_scale: GlobalScale,
) -> None:
    values, scales = quantization.apply(total, global_scale)
    formats.write_scales(scales, output_scales, quantization.layout)
    output.copy_(values)
