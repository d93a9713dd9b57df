"""The layer's kernel library, and the structs of `csrc/args.cuh`."""

from ctypes import Structure, c_bool, c_float, c_int32, c_uint32, c_void_p
from pathlib import Path

from mnnvl_memory.kernels import KernelLibrary

THREADS = 256
VECTOR_VALUES = 8
TICKET_BITS = 8
#: 2^32 over the golden ratio: any run of tokens spreads evenly over the tickets.
TOKEN_STEP = 0x9E3779B9


class ActivateArgs(Structure):
    _fields_ = (
        ("gate_and_up", c_void_p),
        ("output", c_void_p),
        ("output_scales", c_void_p),
        ("offsets", c_void_p),
        ("load", c_void_p),
        ("gain", c_void_p),
        ("groups", c_int32),
        ("width", c_int32),
        ("run", c_int32),
        ("clamp", c_float),
        ("alpha", c_float),
        ("beta", c_float),
    )


class RouteArgs(Structure):
    _fields_ = (
        ("ids", c_void_p),
        ("table", c_void_p),
        ("slots", c_void_p),
        ("picks", c_int32),
        ("top_k", c_int32),
        ("experts", c_int32),
        ("phase", c_uint32),
        ("ids_are_int64", c_bool),
    )


EXPERTS = KernelLibrary(
    "moe_a2a_experts",
    [Path(__file__).with_name("csrc") / f"{it}.cu" for it in ("bindings", "activate", "route")],
    mirrors={f"moe_a2a::{it.__name__}": it for it in (ActivateArgs, RouteArgs)},
    constants={
        "moe_a2a::kThreads": THREADS,
        "moe_a2a::kVectorValues": VECTOR_VALUES,
        "moe_a2a::kTicketBits": TICKET_BITS,
        "moe_a2a::kTokenStep": TOKEN_STEP,
    },
)
