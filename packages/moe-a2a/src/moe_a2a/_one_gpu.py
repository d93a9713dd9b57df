"""Ranks that run on plain streams of one GPU, as FlashInfer's tests run them."""

from __future__ import annotations

import torch

from mnnvl_memory.devices import available_sms


def share_of_one_gpu(workspace: torch.Tensor) -> int | None:
    """A rank's SMs if all ranks run on plain streams of one GPU, where all grids must fit at once.

    Only torch's own allocations can be resized, and all of one lies on a single GPU.
    """
    if not workspace.is_cuda or not workspace.untyped_storage().resizable():
        return None
    whole = torch.cuda.get_device_properties(workspace.device).multi_processor_count
    is_on_a_lane = available_sms(workspace.device) < whole
    return None if is_on_a_lane else max(whole // len(workspace), 1)
