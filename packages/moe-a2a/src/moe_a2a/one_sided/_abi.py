"""The structs of `csrc/args.cuh`. The build fails if one differs from its original."""

from __future__ import annotations

from ctypes import (
    Structure,
    c_bool,
    c_int32,
    c_int64,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)

from mnnvl_memory.counters import KernelTally
from mnnvl_memory.faults import Watchdog

from .._scale_structs import Quantizer, ScaleMatrix

MAX_RANKS = 256
MAX_BLOCKS = 160
FLAG_SLOTS = MAX_BLOCKS + 1
MAX_PAYLOADS = 8
GROUP_TOKENS = 16
WARP_SIZE = 32
VECTOR_BYTES = 16
STAGE_BYTES = 4096
COUNTER_STRIDE = 256
EPOCH_ROUNDS = 1 << 36
LATE_WEIGHT_BYTES = 16
PHASES = ("dispatch", "combine")
PROTOCOLS = ("fence", "sentinel", "cft")


class Divisor(Structure):
    _fields_ = (("value", c_int32), ("multiplier", c_uint32), ("shift", c_uint32))


def divisor(value: int) -> Divisor:
    """Granlund and Montgomery's constants for dividing by `value`."""
    shift = (value - 1).bit_length()
    return Divisor(value, (((1 << shift) - value) << 32) // value + 1, shift)


class Peers(Structure):
    _fields_ = (("base", c_void_p), ("stride", c_int64))


class Control(Structure):
    _fields_ = (
        ("headers", c_uint64 * MAX_RANKS * 2),
        ("calls", c_uint64 * MAX_RANKS),
        ("roll_calls", c_uint64 * MAX_RANKS),
        ("finished_rounds", c_uint64 * MAX_RANKS),
        ("open_rounds", c_uint64 * MAX_RANKS),
        ("active", c_uint32 * (MAX_RANKS // 32)),
        ("regrouped", c_uint32),
        ("most_tokens", c_int32),
        ("counted_blocks", c_uint32),
        ("tickets", c_uint32),
        ("counted_bytes", c_uint64 * MAX_RANKS * 2),
        ("pulling_blocks", c_uint8 * MAX_RANKS),
    )


class Step(Structure):
    _fields_ = (
        ("peers", Peers),
        ("watchdog", Watchdog),
        ("control", c_void_p),
        ("rank", c_int32),
        ("rank_count", c_int32),
        ("tokens", c_int32),
        ("pick_count", c_int32),
        ("rows", Divisor),
        ("pieces", Divisor),
        ("other_ranks", Divisor),
        ("workers", c_int32),
        ("signature", c_uint32),
        ("groups", c_int32),
        ("flags_offset", c_int32),
        ("received_bitmap_offset", c_int32),
        ("targets_offset", c_int32),
        ("first_endpoint", c_uint32),
        ("inbox_offset", c_int64),
        ("counters_offset", c_int32),
        ("sends", c_bool),
        ("waits", c_bool),
        ("relays", c_bool),
        ("triggers_late", c_bool),
    )


class Payload(Structure):
    _fields_ = (
        ("source", c_void_p),
        ("offset", c_int64),
        ("row_bytes", c_int32),
        ("unit", c_int32),
        ("first", c_int32),
        ("piece_bytes", c_int32),
    )


class DispatchArgs(Structure):
    _fields_ = (
        ("step", Step),
        ("ids", c_void_p),
        ("experts", c_int32),
        ("larger_ranks", c_int32),
        ("larger_share", Divisor),
        ("smaller_share", Divisor),
        ("mask", c_uint32 * (MAX_RANKS // 32)),
        ("route_inbox_offset", c_int32),
        ("invalid_id", c_int32),
        ("ids_offset", c_int64),
        ("stats", c_void_p),
        ("stats_count", c_int32),
        ("stats_offset", c_int32),
        ("payload_count", c_int32),
        ("draws_tickets", c_bool),
        ("has_wide_ids", c_bool),
        ("may_be_masked", c_bool),
        ("first_packed", c_int32),
        ("record_vectors", c_int32),
        ("record_stride", c_int32),
        ("token_bytes", c_int32),
        ("payloads", Payload * MAX_PAYLOADS),
        ("quantizer", Quantizer),
        ("scales_offset", c_int64),
    )


class CombineArgs(Structure):
    _fields_ = (
        ("step", Step),
        ("source", c_void_p),
        ("output", c_void_p),
        ("region_offset", c_int64),
        ("row_width", c_int32),
        ("stages", c_bool),
        ("stages_own_rows", c_bool),
        ("scaled_fp8", c_bool),
        ("prefetches", c_bool),
        ("chunks", Divisor),
        ("chunk_bytes", c_int32),
        ("wire_row_bytes", c_int32),
        ("picks", c_void_p),
        ("picks_per_row", Divisor),
        ("weights", c_void_p),
        ("weights_offset", c_int64),
        ("weights_stride", c_int64),
        ("quantizer", Quantizer),
        ("output_scales", c_void_p),
    )


class GroupArgs(Structure):
    _fields_ = (
        ("ids", c_void_p),
        ("weights", c_void_p),
        ("source", c_void_p),
        ("source_scales", c_void_p),
        ("output", c_void_p),
        ("output_scales", c_void_p),
        ("picks", c_void_p),
        ("offsets", c_void_p),
        ("counts", c_void_p),
        ("rows", c_int32),
        ("top_k", c_int32),
        ("first_expert", c_int32),
        ("experts", c_int32),
        ("alignment", c_int32),
        ("weight_type", c_int32),
        ("row_bytes", c_int32),
        ("unit", c_int32),
        ("capacity", c_int32),
        ("rows_per_expert", c_int32),
        ("pieces", Divisor),
        ("scales", ScaleMatrix),
        ("scale_rows", Divisor),
        ("scale_bytes", c_int64),
    )


class SanitizeArgs(Structure):
    _fields_ = (("step", Step), ("ids", c_void_p), ("invalid_id", c_int32))


MIRRORS: dict[str, type[Structure]] = {
    f"moe_a2a::{struct.__name__}": struct
    for struct in (
        Divisor,
        Control,
        Step,
        ScaleMatrix,
        Quantizer,
        Payload,
        DispatchArgs,
        CombineArgs,
        GroupArgs,
        SanitizeArgs,
    )
} | {"mnnvl::Tally": KernelTally}
CONSTANTS = {
    "moe_a2a::kMaxRanks": MAX_RANKS,
    "moe_a2a::kMaxBlocks": MAX_BLOCKS,
    "moe_a2a::kFlagSlots": FLAG_SLOTS,
    "moe_a2a::kEpochRounds": EPOCH_ROUNDS,
    "moe_a2a::kMaxPayloads": MAX_PAYLOADS,
    "moe_a2a::kGroupTokens": GROUP_TOKENS,
    "moe_a2a::kVectorBytes": VECTOR_BYTES,
    "moe_a2a::kStageBytes": STAGE_BYTES,
    "moe_a2a::kCounterStride": COUNTER_STRIDE,
    **{f"moe_a2a::k{name.title()}": number for number, name in enumerate(PHASES)},
    **{f"moe_a2a::k{name.title()}": number for number, name in enumerate(PROTOCOLS)},
}
