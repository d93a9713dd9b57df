"""Descriptions of tensors for the copy engine of Hopper and later GPUs."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from .._memory.driver import call, context_of, cu


class TensorMap(ctypes.Structure):
    """The driver's `CUtensorMap`, for use inside kernel arguments at a multiple of 64 bytes."""

    _fields_ = (("opaque", ctypes.c_uint64 * 16),)

    @classmethod
    def of_bytes(cls, tensor: torch.Tensor, box: Sequence[int]) -> TensorMap:
        """For boxes of bytes, with rows of 64, or of 128 that are swizzled in shared memory.

        `box` is in the tensor's order of dimensions. A kernel's coordinates are in the reverse.
        """
        swizzles, fetches = cu.CUtensorMapSwizzle, cu.CUtensorMapL2promotion
        # L2 fetches the next box's rows along with a box's own.
        swizzle, fetch = {
            64: (swizzles.CU_TENSOR_MAP_SWIZZLE_NONE, fetches.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            128: (swizzles.CU_TENSOR_MAP_SWIZZLE_128B, fetches.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        }[box[-1]]
        with context_of(tensor.device):
            encoded = call(
                "cuTensorMapEncodeTiled",
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                tensor.dim(),
                tensor.data_ptr(),
                [cu.cuuint64_t(it) for it in reversed(tensor.shape)],
                [cu.cuuint64_t(it) for it in reversed(tensor.stride()[:-1])],
                [cu.cuuint32_t(it) for it in reversed(box)],
                [cu.cuuint32_t(1)] * tensor.dim(),
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                fetch,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        return cls.from_buffer_copy(cls.from_address(encoded.getPtr()))
