"""The constants and structs of `csrc/args.cuh`."""

from ctypes import Structure, c_bool, c_int32, c_int64, c_uint32, c_uint64, c_void_p

from mnnvl_memory.faults import Watchdog
from mnnvl_memory.kernels import TensorMap

from ..experts._kernels import Activation, Picks
from ..one_sided._abi import Peers

MAX_RANKS = 256
MAX_LOCAL_EXPERTS = 256
MAX_STARTS = 2048
THREADS = 384
SHARED_BYTES = 227 << 10
TILE_ROWS = 128
LEAST_UNIT_ROWS = 96
TURN_UNITS = 8
LINE_BYTES = 128
OWNER_SHIFT = 24
#: As faults name them, in the words of the other backends.
PHASES = ("dispatch", "dispatch", "combine")


class Control(Structure):
    _fields_ = (
        ("flags", c_uint64 * MAX_RANKS * len(PHASES)),
        ("wanted", c_uint32 * MAX_LOCAL_EXPERTS),
        ("finished_rounds", c_uint64),
        ("active", c_uint32 * (MAX_RANKS // 32)),
        ("arrivals", c_uint32 * len(PHASES)),
        ("tickets", c_uint32),
    )


class Regions(Structure):
    _fields_ = tuple((it, c_int64) for it in ("starts", "progress", "lists", "sorted", "results"))


class Shape(Structure):
    _fields_ = tuple(
        (it, c_int32)
        for it in (
            *("ranks", "capacity", "most_picks", "hidden", "share", "larger_ranks"),
            *("starts_pitch", "list_pitch", "ring_units", "early_experts"),
        )
    )


class Bank(Structure):
    _fields_ = (
        *((it, c_void_p * 2) for it in ("scales", "factors", "biases")),
        *((it, c_int64) for it in ("rows", "inner")),
        *((it, c_int32) for it in ("row_lines", "inner_lines", "intermediate", "run")),
    )


class Args(Structure):
    _fields_ = (
        ("weights", TensorMap * 2 * 2),
        ("memory", c_void_p),
        ("peers", Peers),
        ("watchdog", Watchdog),
        ("regions", Regions),
        ("picks", Picks),
        ("x", c_void_p),
        ("router_weights", c_void_p),
        ("shared_weights", c_void_p),
        ("output", c_void_p),
        ("gain", c_void_p),
        ("load", c_void_p),
        ("shape", Shape),
        ("activation", Activation),
        ("rank", c_int32),
        ("label", c_uint32),
        ("late_senders", c_int32),
        ("banks", Bank * 2),
        ("w13", c_void_p),
        ("expert_bytes", c_uint32),
        ("padding", c_bool * 20),  # ctypes cannot align a struct to 64 bytes.
    )


_NAMESPACE = "moe_a2a::one_launch"
MIRRORS = {f"{_NAMESPACE}::{it.__name__}": it for it in (Control, Regions, Shape, Bank, Args)}
CONSTANTS = {
    f"{_NAMESPACE}::{name}": value
    for name, value in {
        "kMaxLocalExperts": MAX_LOCAL_EXPERTS,
        "kThreads": THREADS,
        "kSharedBytes": SHARED_BYTES,
        "kTileRows": TILE_ROWS,
        "kLeastUnitRows": LEAST_UNIT_ROWS,
        "kTurnUnits": TURN_UNITS,
        "kLineBytes": LINE_BYTES,
        "kOwnerShift": OWNER_SHIFT,
    }.items()
}
