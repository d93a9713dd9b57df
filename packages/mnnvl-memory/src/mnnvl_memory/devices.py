"""Which device a rank uses, and how much of it."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import TypeAlias

import torch

from ._memory.driver import attribute, call, context_of, cu

__all__ = [
    "DeviceLike",
    "available_sms",
    "bytes_at",
    "create_tensor_from_cuda_memory",
    "current_stream_handle",
    "lasting_bytes",
    "lasting_word",
    "resolve_device",
    "shared_bytes_per_block",
]

DeviceLike: TypeAlias = torch.device | str | int | None

_WORD_STRIDE = 128  # A cache line of its own.
_WORDS_PER_BLOCK = 512
_spare_words: defaultdict[torch.device, list[int]] = defaultdict(list)
_words_lock = threading.Lock()


def resolve_device(device: DeviceLike = None) -> torch.device:
    """`device` with its index filled in. None is the current CUDA device, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"device must be a CUDA device or the CPU, not {resolved}")
    if not torch.cuda.is_available():
        raise ValueError(f"device {resolved} was asked for, but torch finds no GPU")
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no {resolved}: torch finds {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def current_stream_handle(device_index: int) -> int:
    """The driver's name for torch's current stream. The public way takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def available_sms(device: torch.device) -> int:
    """How many SMs kernels on `device`'s current stream can use."""
    stream = torch.cuda.current_stream(device).cuda_stream
    green_context = call("cuStreamGetGreenCtx", stream) if stream else 0
    if not int(green_context):
        return int(torch.cuda.get_device_properties(device).multi_processor_count)
    kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    return int(call("cuGreenCtxGetDevResource", green_context, kind).sm.smCount)


def shared_bytes_per_block(device: torch.device) -> int:
    """The most shared memory that a block can have: 227 KB on SM90 and SM100, 99 KB on SM120."""
    return attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", resolve_device(device).index)


def create_tensor_from_cuda_memory(
    ptr: int, shape: tuple[int, ...], dtype: torch.dtype, device_id: int
) -> torch.Tensor:
    """A contiguous tensor over device memory that something else owns."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return bytes_at(ptr, size, torch.device("cuda", device_id)).view(dtype).view(shape)


def bytes_at(address: int, size: int, device: torch.device, owner: object = None) -> torch.Tensor:
    """A uint8 tensor over `size` bytes at `address`. It keeps `owner` alive."""
    # The public constructors ask the driver who owns the address, and get a peer's device.
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    storage._owner = owner  # type: ignore[attr-defined]
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def lasting_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Uninitialised uint8 memory that is never freed, and that no sleep mode takes back."""
    if device.type != "cuda":
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=device)
    with context_of(device):
        return bytes_at(int(call("cuMemAlloc", size)), size, device)


def lasting_word(device: torch.device) -> torch.Tensor:
    """One int32 zero, for state that kernels read.

    It comes from the driver, since an engine's sleep mode takes back what torch has allocated. It
    is never reused, since a kernel can outlive its owner.
    """
    if device.type != "cuda":
        return torch.zeros(1, dtype=torch.int32, device=device)
    with _words_lock, context_of(device):
        if not (spare := _spare_words[device]):
            size = _WORDS_PER_BLOCK * _WORD_STRIDE
            block = int(call("cuMemAlloc", size))
            spare.extend(range(block, block + size, _WORD_STRIDE))
        address = spare.pop()
    return bytes_at(address, 4, device).view(torch.int32).zero_()
