"""Finds the `MoELayer` that computes what a module of experts does, on the module's own tensors.

Models name their clamps and caps in many ways, and some not at all. So attributes only suggest an
activation, and running the module's own on a grid of values proves it.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.formats import BLOCK_FP8_SIZE
from moe_a2a.experts import Activation, MoEWeightPack

from ._experts import first_projection, matrix_shape
from ._quantized import SUFFIXES, Encoding, encodings_of

# Any other of transformers' `experts_implementation` is a choice of kernel that we must respect.
_GENERAL_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")
# The grids of scales that a pack takes without their last dimension.
_ONE_COLUMN = {
    ("_scale_inv", "channel_fp8"),
    ("_scale_inv", "tensor_fp8"),
    ("_global_scale", "nvfp4"),
}


class NeedsOwnCode(Exception):
    """No `MoELayer` can stand in for these experts. The text says why."""


def probe(experts: Any, *, is_ours: bool) -> tuple[MoEWeightPack, Activation]:
    """With `is_ours`, the parameters are not transformers' shards, and may get other strides."""
    from transformers.integrations import moe

    # Only the forward of `use_experts_implementation` promises what the attributes describe.
    if inspect.getfile(type(experts).forward) != moe.__file__:
        raise NeedsOwnCode("they have a forward of their own")
    if (chosen := experts.config._experts_implementation) not in _GENERAL_IMPLEMENTATIONS:
        raise NeedsOwnCode(f"the model asks for the experts implementation {chosen!r}")
    if getattr(experts, "has_post_expert_norm", False):
        raise NeedsOwnCode("each has a norm after it")
    activation, gate_run = _prove_activation(experts)
    return _pack(experts, gate_run, is_ours), activation


def _numbers(experts: Any, *names: str) -> list[float]:
    values = (getattr(owner, it, None) for owner in (experts, experts.config) for it in names)
    return [it for it in values if isinstance(it, int | float) and it > 0]


def _candidates(experts: Any) -> Iterator[Activation]:
    if not experts.has_gate:
        yield Activation.of("relu2")
        return
    clamps = None, *_numbers(experts, "limit", "swiglu_limit")
    alphas = 1.0, *_numbers(experts, "alpha", "swiglu_alpha")
    for clamp, alpha, beta in itertools.product(clamps, alphas, (0.0, 1.0)):
        yield Activation.of("swiglu", clamp, alpha, beta)
    yield Activation.of("geglu")
    gate_caps = _numbers(experts, "activation_situ_beta", "mlp_gate_softcap")
    up_caps = _numbers(experts, "activation_situ_linear_beta", "mlp_up_softcap")
    for alpha, beta in itertools.product(gate_caps, up_caps):
        yield Activation.of("situ", None, alpha, beta)


def grid_of_values(width: int) -> tuple[Tensor, Tensor]:
    """BF16 gate and up rows. Neighbouring columns differ, which proves the order of the weights."""
    steps = torch.logspace(-1, 6, 22, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([-steps, steps]).bfloat16()] * 2)
    order = torch.randperm(len(pairs) * 2 + width, generator=torch.Generator(), device="cpu")
    gate, up = pairs[order[: len(order) // width * width] % len(pairs)].T.reshape(2, -1, width)
    return gate, up


def is_activation(found: Tensor, activation: Activation, gate: Tensor, up: Tensor) -> bool:
    wanted = activation.on_host(gate if activation.is_gated else None, up)
    # FP32 leaves GELU's tail an absolute error, which the up value multiplies.
    slack = 1e-5 * wanted.abs() + 1e-6 * up.abs().clamp(min=1)
    return found.shape == wanted.shape and bool(((found - wanted).abs() <= slack).all())


def _prove_activation(experts: Any) -> tuple[Activation, int | None]:
    """And the pack's `gate_run`."""
    gate, up = grid_of_values(matrix_shape(experts, "down_proj")[1])
    orders: dict[int | None, Tensor] = {None: up}
    if experts.has_gate:
        orders = {None: torch.cat([gate, up], 1), 1: torch.stack([gate, up], 2).flatten(1)}
    for gate_run, rows in orders.items():
        try:
            found = (experts._apply_gate if experts.has_gate else experts.act_fn)(rows.float())
        except Exception as error:
            raise NeedsOwnCode(f"their activation needs more than its rows: {error}") from error
        for activation in _candidates(experts):
            if is_activation(found, activation, gate, up):
                return activation, gate_run
    raise NeedsOwnCode("their activation is not SwiGLU, GeGLU with tanh, SiTU or ReLU squared")


def format_of(encodings: list[Encoding | None]) -> str:
    """Of an expert whose matrices have these."""
    first, *others = dict.fromkeys("bf16" if it is None else it.format for it in encodings)
    if others:
        raise NeedsOwnCode(f"one of their projections is {first}, and another is {others[0]}")
    for it in filter(None, encodings):
        if it.format == "block_fp8" and it.block != (BLOCK_FP8_SIZE,) * 2:
            raise NeedsOwnCode(f"their FP8 blocks are {it.block[0]} x {it.block[1]}")
    return first


def as_field(matrix: str, suffix: str, tensor: Tensor, format: str) -> dict[str, Tensor]:
    """A pack's name for the parameter with `suffix`, and a view in the pack's shape."""
    if (suffix, format) in _ONE_COLUMN:
        is_per_expert = tensor.shape[1] == 1 and format != "channel_fp8"
        tensor = tensor.detach()[:, 0, 0] if is_per_expert else tensor.detach()[:, :, 0]
    return {matrix + suffix.removesuffix("_inv"): tensor}


def _pack(experts: Any, gate_run: int | None, is_ours: bool) -> MoEWeightPack:
    """The parameters or views of them, so that the layer sees their changes and has gradients."""
    names = {"w13": first_projection(experts), "w2": "down_proj"}
    format = format_of([encodings_of(experts).get(it) for it in names.values()])
    unused = dict(experts.named_parameters())
    tensors: dict[str, Any] = {}
    for (matrix, name), suffix in itertools.product(names.items(), (*SUFFIXES, "_bias")):
        if (parameter := unused.pop(name + suffix, None)) is None:
            continue
        is_transposed = experts.is_transposed and format == "bf16" and not suffix
        if is_ours:
            data = parameter.detach()
            parameter.data = data.mT.contiguous().mT if is_transposed else data.contiguous()
        tensor = parameter if is_ours else parameter.detach()
        with torch.enable_grad():
            tensors |= as_field(matrix, suffix, tensor.mT if is_transposed else tensor, format)
    if unused:
        raise NeedsOwnCode(f"they have the parameter {min(unused)}")
    return MoEWeightPack(**tensors, format=format, gate_run=gate_run)
