"""Chooses, for each `flashinfer.moe_ep.MoEEpMegaLayer`, between our layer and FlashInfer's."""

from __future__ import annotations

import abc
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import torch

from mnnvl_memory.overlay import misfits

from .mega_layer import MegaLayer

logger = logging.getLogger("ep_backends.plugin")

_NAME = "MoEEpMegaLayer"
_METHODS = ("__init__", "create_workspace", "forward", "warmup", "destroy")
# Optional keywords that tune FlashInfer's kernels, or that only its other kernels take.
_KEYWORDS_NOT_OFFERED = (
    *("live_tokens", "knobs", "kernel_variant"),
    *("eplb_routing", "direct_output", "output_addend", "before_reduce"),
)
_FIELDS = ("intermediate_size", "top_k", "gate_up_clamp", "activation_clamp")


class _Route(NamedTuple):
    """A config of FlashInfer that we serve, if its other fields have their defaults."""

    config: str
    format: str
    title: str
    free_fields: tuple[str, ...] = _FIELDS
    required_values: Mapping[str, str] = MappingProxyType({})


_ROUTES = (
    _Route(
        "Sm90PullFp8MegaMoeConfig",
        "block_fp8",
        "block-FP8",
        _FIELDS,
        {"fp8_scale_mode": "blockwise"},
    ),
    _Route("Sm90_Fp8_Mxfp4_Bf16_PullCutedsl_MegaMoeConfig", "mxfp4", "MXFP4"),
    # Before or after the second GEMM, the routing weights give the same sum.
    _Route(
        "Nvfp4CutedslMegaMoeConfig",
        "nvfp4",
        "NVFP4",
        (*_FIELDS, "apply_routing_weights_before_fc2"),
    ),
)


def replacements(theirs: ModuleType) -> dict[str, Any]:
    """Our `MoEEpMegaLayer`, or nothing: the all-to-all does not depend on this one fitting."""
    if not hasattr(theirs, _NAME):
        return {}
    original = theirs.MoEEpMegaLayer
    try:
        reasons = list(_check(theirs))
    except AttributeError as missing:
        reasons = [str(missing)]
    if reasons:
        logger.error(
            "mnnvl-stack leaves %s alone, because it does not fit: %s", _NAME, "; ".join(reasons)
        )
        return {}

    routes = {getattr(theirs, it.config): it for it in _ROUTES}

    class MoEEpMegaLayer(metaclass=abc.ABCMeta):  # noqa: B024 (it is abstract for `register`)
        """Creates our layer for the formats that it has on Hopper, and otherwise FlashInfer's."""

        def __new__(cls, bootstrap: Any, fleet_params: Any, weights: Any, backend: Any) -> Any:
            route = routes.get(kind := type(backend.megakernel))
            reason = f"it has a {kind.__name__}"
            if route is None or (reason := _why_not_ours(route, bootstrap, weights, backend)):
                _log_once(f"mnnvl-stack passes an MoE layer on to FlashInfer: {reason}")
                return original(bootstrap, fleet_params, weights, backend)
            layer = MegaLayer(bootstrap, fleet_params, weights, backend, format=route.format)
            _log_once(f"mnnvl-stack runs the {route.title} MoE layers")
            return layer

    for kind in original, MegaLayer:  # `isinstance` holds for both.
        MoEEpMegaLayer.register(kind)
    return {_NAME: MoEEpMegaLayer}


def _check(theirs: ModuleType) -> Iterator[str]:
    for method in _METHODS:
        original, ours = (getattr(it, method) for it in (theirs.MoEEpMegaLayer, MegaLayer))
        yield from misfits(f"{_NAME}.{method}", original, ours, ignore=_KEYWORDS_NOT_OFFERED)
    for route in _ROUTES:
        fields = {it.name for it in dataclasses.fields(getattr(theirs, route.config))}
        wanted = *route.free_fields, *route.required_values
        yield from (f"{route.config} lacks {it}" for it in wanted if it not in fields)


def _why_not_ours(route: _Route, bootstrap: Any, weights: Any, backend: Any) -> str:
    """Empty if it is ours. It reads no tensor, so that all ranks choose alike."""
    if route.format == "nvfp4" and not is_hopper(bootstrap.device):
        return "it has NVFP4 weights, which are ours only on Hopper"
    kernel = backend.megakernel
    # Any other field changes the format, or asks for something of FlashInfer's own kernel.
    free = {it: getattr(kernel, it) for it in route.free_fields}
    plain = type(kernel)(**free, **route.required_values)
    for field in dataclasses.fields(kernel):
        if isinstance(value := getattr(kernel, field.name), torch.Tensor):
            return f"it has {field.name}"
        if value != getattr(plain, field.name):
            return f"it has {field.name}={value!r}"
    if not backend.quantize_input:
        return "its input is already quantised"
    if route.format == "block_fp8":
        return "it has no transformed_weights" if backend.transformed_weights is None else ""
    if backend.transformed_weights is not None or getattr(weights, "w13_scale", None) is None:
        return f"its weights are not {route.title} as a checkpoint stores it"
    return "" if getattr(weights, "shared_expert", None) is None else "it has a shared_expert"


def is_hopper(device: Any = None) -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def _log_once(message: str) -> None:
    logger.warning("%s", message)  # Engines configure only their own loggers.
