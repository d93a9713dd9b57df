"""The structs of `csrc/args.cuh`, and the library. The build fails if one differs."""

from __future__ import annotations

from ctypes import Structure, c_bool, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

from mnnvl_memory.faults import Fault
from mnnvl_memory.kernels import KernelLibrary

from ..._scale_structs import ScaleMatrix
from .. import _abi
from .._abi import MAX_BLOCKS, MAX_RANKS, DispatchArgs, Divisor, Step

BANKS = 4
MAX_DELIVERIES = 3
COLUMNS_AT_ONCE = 8
LINE_BYTES = _abi.WARP_SIZE * _abi.VECTOR_BYTES


class Mailbox(Structure):
    _fields_ = (
        ("flags", c_uint64 * MAX_RANKS * BANKS * 2),
        ("steps", c_uint32 * MAX_BLOCKS),
        ("finished", c_uint32 * MAX_BLOCKS),
        ("arrived", c_uint32 * MAX_BLOCKS * 2),
    )


class Schedule(Structure):
    _fields_ = (
        ("kept", c_void_p),
        ("waited_ns", c_void_p),
        ("bank_bytes", c_int64),
        ("ranks", Divisor),
        ("teams", Divisor),
        ("later_steps", c_int32),
        ("calls_roll", c_bool),
    )


class Delivery(Structure):
    _fields_ = (
        ("target", c_void_p),
        ("offset", c_int64),
        ("row_bytes", c_int32),
        ("unit", c_int32),
        ("piece_bytes", c_int32),
        ("first", c_int32),
        ("is_scales", c_bool),
    )


class ByExpertDispatchArgs(Structure):
    _fields_ = (
        ("out", DispatchArgs),
        ("schedule", Schedule),
        ("counts_offset", c_int64),
        ("entries_offset", c_int64),
        ("lists_offset", c_int64),
        ("by_columns", Delivery),
        ("column_groups", Divisor),
        ("local_experts", c_int32),
        ("token_bytes", c_int32),
        ("delivery_count", c_int32),
        ("deliveries", Delivery * MAX_DELIVERIES),
        ("pieces", Divisor),
        ("scales", ScaleMatrix),
        ("scale_bytes", c_int64),
        ("global_scales", c_void_p),
        ("global_scale_stride", c_int32),
        ("counts", c_void_p),
        ("cumulative_counts", c_void_p),
        ("origins", c_void_p),
        ("ranges", c_void_p),
    )


class ByExpertCombineArgs(Structure):
    _fields_ = (
        ("step", Step),
        ("schedule", Schedule),
        ("source", c_void_p),
        ("output", c_void_p),
        ("ids", c_void_p),
        ("weights", c_void_p),
        ("weights_offset", c_int64),
        ("experts", c_int32),
        ("source_rows", c_int32),
        ("row_bytes", c_int32),
        ("span", c_int32),
        ("spans", Divisor),
        ("picks_per_token", Divisor),
        ("pieces_per_worker", c_int32),
        ("has_wide_ids", c_bool),
        ("presums", c_bool),
    )


class RollCallArgs(Structure):
    _fields_ = (("step", Step), ("patience_ns", c_int64), ("waited_ns", c_void_p))


class Placement(Structure):
    _fields_ = (("each", c_int32), ("extra", c_int32))


class Ids(Structure):
    _fields_ = (("data", c_void_p), ("are_wide", c_bool))


class CountArgs(Structure):
    _fields_ = (
        ("ids", Ids),
        ("placement", Placement),
        ("ranks", c_int32),
        ("tokens", c_int32),
        ("top_k", c_int32),
        ("per_rank", c_void_p),
        ("per_expert", c_void_p),
        ("goes_to", c_void_p),
    )


class RouteArgs(Structure):
    _fields_ = (
        ("step", Step),
        ("placement", Placement),
        ("goes_to", c_void_p),
        ("per_rank", c_void_p),
        ("per_expert", c_void_p),
        ("positions", c_void_p),
        ("inbox_stride", c_int64),
        ("room_for_tokens", c_int32),
        ("room_for_rows", c_int32),
        ("alignment", c_int32),
        ("expands", c_bool),
        ("summary", c_void_p),
        ("source_ends", c_void_p),
        ("prefix_matrix", c_void_p),
        ("expert_counts", c_void_p),
        ("expert_ends", c_void_p),
        ("cumulative_counts", c_void_p),
        ("for_host", c_void_p),
        ("arrivals", c_void_p),
        ("origins", c_void_p),
        ("origin_columns", c_int32),
        ("origin_stride", c_int32),
        ("received_ids", c_void_p),
    )


class StreamArgs(Structure):
    _fields_ = (
        ("step", Step),
        ("summary", c_void_p),
        ("arrivals", c_void_p),
        ("positions", c_void_p),
        ("slots", c_void_p),
        ("prefix_matrix", c_void_p),
        ("token_bytes", c_int32),
        ("slots_stride", c_int32),
        ("rows", c_int32),
        ("lead", c_int32),
        ("row_bytes", c_int32),
        ("value_pieces", c_int32),
        ("picks_per_token", Divisor),
        ("source", c_void_p),
        ("target", c_void_p),
        ("weights", c_void_p),
        ("target_weights", c_void_p),
        ("ids", Ids),
        ("target_ids", c_void_p),
        ("first_expert", c_int32),
        ("local_experts", c_int32),
        ("scales", c_void_p),
        ("target_scales", c_void_p),
        ("scale_words", c_int32),
        ("scale_strides", c_int64 * 2),
        ("target_scale_strides", c_int64 * 2),
        ("expert_counts", c_void_p),
        ("cumulative_counts", c_void_p),
        ("expert_ends", c_void_p),
        ("alignment", c_int32),
        ("biases", c_void_p * 2),
    )


_FOLDER = Path(__file__).with_name("csrc")
_SOURCES = (
    "bindings",
    "by_expert_dispatch",
    "by_expert_combine",
    "compact_routes",
    "compact_dispatch",
    "compact_combine",
    "roll_call",
)
_STRUCTS = (
    Mailbox,
    Schedule,
    Delivery,
    ByExpertDispatchArgs,
    ByExpertCombineArgs,
    RollCallArgs,
    Placement,
    Ids,
    CountArgs,
    RouteArgs,
    StreamArgs,
)
ROUTED = KernelLibrary(
    "moe_a2a_routed",
    [_FOLDER / f"{name}.cu" for name in _SOURCES],
    mirrors={**_abi.MIRRORS, **{f"moe_a2a::{it.__name__}": it for it in _STRUCTS}},
    constants={
        **_abi.CONSTANTS,
        "moe_a2a::kBanks": BANKS,
        "moe_a2a::kMaxDeliveries": MAX_DELIVERIES,
        "moe_a2a::kColumnsAtOnce": COLUMNS_AT_ONCE,
        "moe_a2a::kMisuse": Fault.MISUSE.value,
    },
)
