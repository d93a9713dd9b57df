"""The kernel library, and mirrors of what `csrc/arguments.cuh` declares."""

from __future__ import annotations

import enum
from ctypes import Structure, Union, c_bool, c_float, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import torch

from mnnvl_memory.faults import Watchdog
from mnnvl_memory.formats import ROW_FORMATS, RowFormat
from mnnvl_memory.kernels import KernelLibrary

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
PHASES = ("handshake", "contribution", "sum")
VECTOR_BYTES = 16
WARP_SIZE = 32
BLOCK_WARPS = 14
MAX_SPREAD_THREADS = 640
HALF_TABLE = 28
TABLE_WORDS = 64
MAX_STASH_BYTES = 96 * 1024
MAX_KEPT_BYTES = 32 * 1024
MAX_NORMED_EXPERTS = 64


class Transport(enum.IntEnum):
    ONE_SHOT = 0
    TWO_SHOT = 1
    IN_SWITCH = 2
    ALL_GATHER = 3
    SCATTER_ROWS = 4
    GATHER_ROWS = 5


class Quantizer(enum.IntEnum):
    NONE = 0
    STATIC_FP8 = 1
    ROW_FP8 = 2
    GROUP_FP8 = 3
    NVFP4 = 4
    MXFP8 = 5

    @property
    def row_format(self) -> RowFormat:
        """For NVFP4 and MXFP8, whose rows are in a format that the whole stack shares."""
        return ROW_FORMATS[self.name.lower()]


def _fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class WorkspaceView(Structure):
    _fields_ = (
        ("base", c_void_p),
        ("stride", c_int64),
        *_fields(c_void_p, "own multicast"),
        ("watchdog", Watchdog),
        *_fields(c_int64, "states headers flags tables table_bytes buffers buffer_bytes"),
        *_fields(c_int32, "rank ranks max_blocks"),
    )


class Plan(Structure):
    _fields_ = (
        ("pitch", c_int64),
        *_fields(c_int32, "dtype transport rows vectors slice blocks blocks_per_row"),
        *_fields(c_int32, "row_threads reducer_threads tables group lookahead kept_rows streams"),
        *_fields(c_uint32, "signature inverse_slice"),
        ("inverse_hidden", c_float),
        ("tokens", c_int32),
    )


class SourceOperands(Structure):
    _fields_ = (
        *_fields(c_void_p, "rows indices weights shared gamma"),
        *_fields(c_int64, "num_rows row_pitch"),
        *_fields(c_int32, "experts weights_are_float gamma_before_norm"),
        *_fields(c_float, "routed_factor eps gain_center"),
    )


class StoreOperands(Structure):
    _fields_ = (("output", c_void_p),)


class NormOperands(Structure):
    _fields_ = (
        *_fields(c_void_p, "residual gamma sum_out residual_out norm_out quant_out scale_out"),
        ("scale_tensor", c_void_p),
        *_fields(c_float, "scale eps gain_center"),
        *_fields(c_int32, "gamma_is_float quantizer layout group_size"),
    )


class DualNormOperands(Structure):
    _fields_ = (
        *_fields(c_void_p, "residual alpha beta post_weight next_weight residual_out norm_out"),
        *_fields(c_float, "post_eps post_gain_center next_eps next_gain_center"),
    )


class ScaledRows(Structure):
    _fields_ = (
        *_fields(c_void_p, "values scales"),
        *_fields(c_int64, "row_stride column_stride"),
        *_fields(c_int32, "vectors scale_bytes scale_shift layout"),
    )


class _AnySource(Union):
    _fields_ = (("source", SourceOperands), ("share", ScaledRows))


class _EpilogueOperands(Union):
    _fields_ = (
        ("store", StoreOperands),
        ("norm", NormOperands),
        ("dual_norm", DualNormOperands),
        ("gathered", ScaledRows),
    )


class Args(Structure):
    _anonymous_ = ("any_source", "epilogue")
    _fields_ = (
        ("workspace", WorkspaceView),
        ("plan", Plan),
        ("any_source", _AnySource),
        ("epilogue", _EpilogueOperands),
        *_fields(c_bool, "stash_is_shared trigger_at_end"),
    )


def kernel_name(plan: Plan, source: str, epilogue: str) -> str:
    """As `csrc/kernel.cuh` registers it. The two-shot kernels also run in-switch rounds."""
    schedule = "spread" if plan.blocks_per_row else "pipelined"
    transport = Transport.TWO_SHOT if plan.transport == Transport.IN_SWITCH else plan.transport
    name = "_".join((schedule, Transport(transport).name.lower(), source, epilogue))
    if transport == Transport.GATHER_ROWS:  # It moves bytes.
        return name
    return f"{name}_{str(DTYPES[plan.dtype]).removeprefix('torch.')}"


_SOURCES = (
    "bindings",
    "all_reduce_bfloat16",
    "all_reduce_half",
    "all_reduce_float",
    "bfloat16_only",
    "by_token",
)
_MIRRORS = (
    WorkspaceView,
    Plan,
    SourceOperands,
    StoreOperands,
    NormOperands,
    DualNormOperands,
    ScaledRows,
    Args,
)
_CONSTANTS = {
    "kVectorBytes": VECTOR_BYTES,
    "kBlockWarps": BLOCK_WARPS,
    "kMaxSpreadThreads": MAX_SPREAD_THREADS,
    "kHalfTable": HALF_TABLE,
    "kTableWords": TABLE_WORDS,
    "kMaxStashBytes": MAX_STASH_BYTES,
    "kMaxKeptBytes": MAX_KEPT_BYTES,
    "kMaxNormedExperts": MAX_NORMED_EXPERTS,
    **{
        f"{type(member).__name__}::k{member.name.title().replace('_', '')}": member
        for member in (*Transport, *Quantizer)
    },
}
LIBRARY = KernelLibrary(
    "allreduce_fusion",
    [Path(__file__).parents[1] / "csrc" / f"{name}.cu" for name in _SOURCES],
    mirrors={f"allreduce::{mirror.__name__}": mirror for mirror in _MIRRORS},
    constants={f"allreduce::{name}": value for name, value in _CONSTANTS.items()},
)


def libraries() -> list[KernelLibrary]:
    """What `mnnvl-memory build` compiles for this package."""
    return [LIBRARY]
