"""Checks and views of tensor arguments, shared by the functional ops and the backends."""

from __future__ import annotations

import torch

__all__ = [
    "MAX_TOP_K",
    "SUMMABLE_DTYPES",
    "as_bytes",
    "check_device",
    "check_output",
    "check_rows",
    "check_stats",
    "int32_ids",
    "overlap",
]

#: A warp routes a token, with a lane for each pick.
MAX_TOP_K = 32
SUMMABLE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    """Raise unless `tensor` is a tensor on the workspace's `device`."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the workspace is on {device}")


def check_rows(name: str, tensor: torch.Tensor, tokens: int | None, device: torch.device) -> None:
    """Raise unless `tensor` is a matrix on `device` with a row for each of `tokens`, if given."""
    check_device(name, tensor, device)
    shape = tensor.shape
    if len(shape) != 2 or not shape[1] or tokens not in (None, shape[0]):
        wanted = "rows" if tokens is None else tokens
        raise ValueError(f"{name} must be [{wanted}, columns], not {list(shape)}")


def check_output(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Raise unless a kernel can write `tensor` as a dense array of this kind."""
    is_alike = tensor.shape == shape and tensor.dtype is dtype and tensor.device == device
    if not (is_alike and tensor.is_contiguous()):
        raise ValueError(
            f"{name} must be a contiguous {dtype} {list(shape)} on {device}, not "
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def check_stats(stats: torch.Tensor | None, device: torch.device) -> int:
    """Raise unless `stats` is None or load-balancing statistics; return their number."""
    if stats is None:
        return 0
    if (stats.dtype, stats.dim(), stats.device) != (torch.int32, 1, device) or not len(stats):
        raise ValueError(
            f"eplb_local_stats must be a 1-D int32 tensor on {device}, not {stats.dtype} "
            f"{list(stats.shape)} on {stats.device}"
        )
    return len(stats)


def int32_ids(ids: torch.Tensor, invalid_id: int) -> torch.Tensor:
    """Contiguous int32 ids. An id too large for int32 stays invalid instead of wrapping."""
    if ids.dtype == torch.int32:
        return ids.contiguous()
    if ids.dtype != torch.int64:
        raise TypeError(f"expert ids must be int32 or int64, not {ids.dtype}")
    narrow = ids.int()
    return torch.where(narrow == ids, narrow, invalid_id).contiguous()


def as_bytes(rows: torch.Tensor) -> torch.Tensor:
    """A matrix as uint8 `[rows, bytes]`: a view if it is contiguous."""
    flat = rows.detach().contiguous().as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), rows.shape[1] * rows.itemsize)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two contiguous tensors share a byte."""
    gap = second.data_ptr() - first.data_ptr()
    return gap < first.nbytes and -gap < second.nbytes and 0 not in (first.nbytes, second.nbytes)
