"""The kernel's library, and the structs of `csrc/args.cuh`."""

from ctypes import Structure, c_bool, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

from mnnvl_memory.faults import Watchdog
from mnnvl_memory.kernels import KernelLibrary, TensorMap

from ..experts._kernels import EXPERTS, Activation, Picks
from ..one_sided._abi import Peers

MAX_RANKS = 256
MAX_LOCAL_EXPERTS = 256
MAX_STARTS = 2048
THREADS = 384
SHARED_BYTES = 227 << 10
TILE_ROWS = 128
LINE_BYTES = 128
OWNER_SHIFT = 24
#: As faults name them, in the words of the other backends.
PHASES = ("dispatch", "dispatch", "combine")


class Control(Structure):
    _fields_ = (
        ("flags", c_uint64 * MAX_RANKS * len(PHASES)),
        ("finished_rounds", c_uint64),
        ("active", c_uint32 * (MAX_RANKS // 32)),
        ("arrivals", c_uint32 * len(PHASES)),
        ("tickets", c_uint32),
    )


class Regions(Structure):
    _fields_ = tuple(
        (it, c_int64) for it in ("starts", "progress", "lists", "rows", "inner", "results")
    )


class Shape(Structure):
    _fields_ = tuple(
        (it, c_int32)
        for it in (
            *("ranks", "capacity", "most_picks", "hidden", "intermediate", "share", "larger_ranks"),
            *("starts_pitch", "row_lines", "inner_lines", "early_experts"),
        )
    )


class Args(Structure):
    _fields_ = (
        ("weights", TensorMap * 2),
        ("weight_scales", c_void_p * 2),
        ("memory", c_void_p),
        ("peers", Peers),
        ("watchdog", Watchdog),
        ("regions", Regions),
        ("picks", Picks),
        ("x", c_void_p),
        ("router_weights", c_void_p),
        ("output", c_void_p),
        ("gain", c_void_p),
        ("load", c_void_p),
        ("shape", Shape),
        ("activation", Activation),
        ("rank", c_int32),
        ("label", c_uint32),
        ("late_senders", c_int32),
        ("interleaved", c_bool),
        ("padding", c_bool * 51),  # ctypes cannot align a struct to 64 bytes.
    )


_NAMESPACE = "moe_a2a::one_launch"
ONE_LAUNCH = KernelLibrary(
    "moe_a2a_one_launch",
    [Path(__file__).with_name("csrc") / f"{it}.cu" for it in ("bindings", "layer")],
    include_dirs=[EXPERTS.sources[0].parent],
    mirrors={f"{_NAMESPACE}::{it.__name__}": it for it in (Control, Regions, Shape, Args)},
    architectures=["sm_90a"],
    constants={
        f"{_NAMESPACE}::{name}": value
        for name, value in {
            "kMaxLocalExperts": MAX_LOCAL_EXPERTS,
            "kMaxStarts": MAX_STARTS,
            "kThreads": THREADS,
            "kSharedBytes": SHARED_BYTES,
            "kTileRows": TILE_ROWS,
            "kLineBytes": LINE_BYTES,
            "kOwnerShift": OWNER_SHIFT,
        }.items()
    },
)
