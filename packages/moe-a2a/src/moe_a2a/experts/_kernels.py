"""The layer's kernel library, and the structs of `csrc/args.cuh`."""

from __future__ import annotations

from ctypes import Structure, c_bool, c_float, c_int32, c_uint32, c_void_p
from pathlib import Path

import torch

from mnnvl_memory.kernels import KernelLibrary

THREADS = 256
BLOCKS_PER_SM = 8
#: The activation counts its outputs in 32 bits.
MOST_VALUES = 2**31 - 1
#: In the order of `ActivationKind`.
ACTIVATIONS = ("swiglu", "geglu", "situ", "relu2")
VECTOR_VALUES = 8
TICKET_BITS = 8
#: 2^32 over the golden ratio: any run of tokens spreads evenly over the tickets.
TOKEN_STEP = 0x9E3779B9


class Activation(Structure):
    _fields_ = (("clamp", c_float), ("alpha", c_float), ("beta", c_float))


class Picks(Structure):
    _fields_ = (
        ("ids", c_void_p),
        ("table", c_void_p),
        ("tokens", c_int32),
        ("top_k", c_int32),
        ("experts", c_int32),
        ("phase", c_uint32),
        ("ids_are_int64", c_bool),
    )

    @classmethod
    def of(cls, ids: torch.Tensor, experts: int, table: int | None = None, phase: int = 0) -> Picks:
        """For contiguous int32 or int64 `ids`, `[tokens, top_k]`."""
        return cls(ids.data_ptr(), table, *ids.shape, experts, phase, ids.dtype == torch.int64)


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
        ("activation", Activation),
    )


class GradientArgs(Structure):
    _fields_ = (
        *((it, c_void_p) for it in ("gate_and_up", "inner", "weights", "products")),
        *((it, c_int32) for it in ("rows", "width", "run")),
        ("activation", Activation),
    )


class StageArgs(Structure):
    _fields_ = (
        ("x", c_void_p),
        ("rows", c_void_p),
        ("scales", c_void_p),
        ("offsets", c_void_p),
        ("tokens", c_int32),
        ("hidden", c_int32),
    )


class AddArgs(Structure):
    _fields_ = (
        ("output", c_void_p),
        ("rows", c_void_p),
        ("weights", c_void_p),
        ("tokens", c_int32),
        ("hidden", c_int32),
    )


class RouteArgs(Structure):
    _fields_ = (("picks", Picks), ("slots", c_void_p))


EXPERTS = KernelLibrary(
    "moe_a2a_experts",
    [
        Path(__file__).with_name("csrc") / f"{it}.cu"
        for it in ("bindings", "activate", "gradients", "route", "shared")
    ],
    mirrors={
        f"moe_a2a::{it.__name__}": it
        for it in (Activation, Picks, ActivateArgs, GradientArgs, StageArgs, AddArgs, RouteArgs)
    },
    constants={
        "moe_a2a::kThreads": THREADS,
        "moe_a2a::kVectorValues": VECTOR_VALUES,
        "moe_a2a::kTicketBits": TICKET_BITS,
        "moe_a2a::kTokenStep": TOKEN_STEP,
    },
)
