"""Lanes: streams with SMs of their own, so that several ranks truly run at once on one GPU."""

from __future__ import annotations

import functools
import os

import torch

from .._memory.driver import call, cu

_SM_GROUP = 8  # Hopper and Blackwell hand out SMs in eights.


def reserve_hardware_queues() -> None:
    """Lanes that share a hardware queue deadlock. This takes effect only before CUDA starts."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@functools.cache
def lanes(device: torch.device, count: int) -> tuple[torch.cuda.Stream, ...]:
    """`count` streams that split `device` evenly. They last as long as the process."""
    torch.zeros(1, device=device)  # Green contexts hang off the primary context.
    handle = call("cuDeviceGet", device.index)
    whole = call("cuDeviceGetDevResource", handle, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    sms = max(whole.sm.smCount // count // _SM_GROUP, 1) * _SM_GROUP
    for flags in (0, 1):  # 1 splits more finely, at the price of large clusters.
        parts, found, _ = call("cuDevSmResourceSplitByCount", count, whole, flags, sms)
        if found >= count:
            break
    else:
        raise ValueError(f"{device} has room for {found} lanes, not {count}: use processes")
    streams = []
    for part in parts[:count]:
        description = call("cuDevResourceGenerateDesc", [part], 1)
        default_stream = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = call("cuGreenCtxCreate", description, handle, default_stream)
        non_blocking = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = call("cuGreenCtxStreamCreate", context, non_blocking, 0)
        streams.append(torch.cuda.ExternalStream(int(stream), device))
    return tuple(streams)
