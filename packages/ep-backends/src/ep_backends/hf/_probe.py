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
from ._quantized import SUFFIXES, encodings_of

# Any other of transformers' `experts_implementation` is a choice of kernel that we must respect.
_GENERAL_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")


class NeedsOwnCode(Exception):
    """No `MoELayer` can stand in for these experts. The text says why."""


def layer_arguments(experts: Any, *, may_rearrange: bool) -> dict[str, Any]:
    """The weights and the activation, as keywords. `may_rearrange` lets it change strides."""
    from transformers.integrations import moe

    # Only the forward of `use_experts_implementation` promises what the attributes describe.
    if inspect.getfile(type(experts).forward) != moe.__file__:
        raise NeedsOwnCode("they have a forward of their own")
    if (chosen := experts.config._experts_implementation) not in _GENERAL_IMPLEMENTATIONS:
        raise NeedsOwnCode(f"the model asks for the experts implementation {chosen!r}")
    if getattr(experts, "has_post_expert_norm", False):
        raise NeedsOwnCode("each has a norm after it")
    activation, gate_run = _prove_activation(experts)
    kind, clamp, alpha, beta = activation
    return {
        "weights": MoEWeightPack(
            **_tensors(experts, may_rearrange), format=_format(experts), gate_run=gate_run
        ),
        "activation": kind,
        "activation_clamp": clamp,
        "activation_alpha": alpha,
        "activation_beta": beta,
    }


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


def _prove_activation(experts: Any) -> tuple[Activation, int | None]:
    """And the pack's `gate_run`. Neighbouring columns differ, which proves the order of rows."""
    width = matrix_shape(experts, "down_proj")[1]
    steps = torch.logspace(-1, 6, 22, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([-steps, steps]).bfloat16()] * 2)
    order = torch.randperm(len(pairs) * 2 + width, generator=torch.Generator(), device="cpu")
    gate, up = pairs[order[: len(order) // width * width] % len(pairs)].T.reshape(2, -1, width)
    orders: dict[int | None, Tensor] = {None: up}
    if experts.has_gate:
        orders = {None: torch.cat([gate, up], 1), 1: torch.stack([gate, up], 2).flatten(1)}
    for gate_run, rows in orders.items():
        try:
            found = (experts._apply_gate if experts.has_gate else experts.act_fn)(rows.float())
        except Exception as error:
            raise NeedsOwnCode(f"their activation needs more than its rows: {error}") from error
        for activation in _candidates(experts):
            wanted = activation.on_host(gate if experts.has_gate else None, up)
            # FP32 leaves GELU's tail an absolute error, which the up value multiplies.
            slack = 1e-5 * wanted.abs() + 1e-6 * up.abs().clamp(min=1)
            if found.shape == wanted.shape and ((found - wanted).abs() <= slack).all():
                return activation, gate_run
    raise NeedsOwnCode("their activation is not SwiGLU, GeGLU with tanh, SiTU or ReLU squared")


def _format(experts: Any) -> str:
    encodings = [encodings_of(experts).get(it) for it in (first_projection(experts), "down_proj")]
    first, second = ("bf16" if it is None else it.format for it in encodings)
    if first != second:
        raise NeedsOwnCode(f"their first projection is {first}, and their second is {second}")
    for it in filter(None, encodings):
        if it.format == "block_fp8" and it.block != (BLOCK_FP8_SIZE,) * 2:
            raise NeedsOwnCode(f"their FP8 blocks are {it.block[0]} x {it.block[1]}")
    return first


def _tensors(experts: Any, may_rearrange: bool) -> dict[str, Any]:
    """Views, so that the layer sees what is written to the parameters."""
    unused, tensors = dict(experts.named_parameters()), {}
    for field, name in (("w13", first_projection(experts)), ("w2", "down_proj")):
        encoding = encodings_of(experts).get(name)
        is_transposed = experts.is_transposed and encoding is None
        for ours, theirs in zip(
            ("", "_scale", "_global_scale", "_bias"), (*SUFFIXES, "_bias"), strict=True
        ):
            if (parameter := unused.pop(name + theirs, None)) is None:
                continue
            tensor = parameter.detach().mT if is_transposed and not ours else parameter.detach()
            if may_rearrange and not tensor.is_contiguous():
                tensor = tensor.contiguous()
                parameter.data = tensor.mT if is_transposed and not ours else tensor
            if encoding is not None and (ours, encoding.format) in _ONE_COLUMN:
                is_per_expert = encoding.matrices == 1 and encoding.format != "channel_fp8"
                tensor = tensor[:, 0, 0] if is_per_expert else tensor[:, :, 0]
            tensors[field + ours] = tensor
    if unused:
        raise NeedsOwnCode(f"they have the parameter {min(unused)}")
    return tensors


# The grids that a pack takes without their last dimension.
_ONE_COLUMN = {("_scale", "channel_fp8"), ("_scale", "tensor_fp8"), ("_global_scale", "nvfp4")}
