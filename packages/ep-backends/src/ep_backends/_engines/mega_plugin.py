"""Chooses, for each `flashinfer.moe_ep.MoEEpMegaLayer`, between our layer and FlashInfer's."""

from __future__ import annotations

import abc
import dataclasses
import functools
import logging
from collections.abc import Iterator
from types import ModuleType
from typing import Any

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
_FIELDS = ("intermediate_size", "top_k", "fp8_scale_mode", "gate_up_clamp", "activation_clamp")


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

    class MoEEpMegaLayer(metaclass=abc.ABCMeta):  # noqa: B024 (it is abstract for `register`)
        """Creates our layer for block FP8 on Hopper, and FlashInfer's for anything else."""

        def __new__(cls, bootstrap: Any, fleet_params: Any, weights: Any, backend: Any) -> Any:
            if reason := _why_not_ours(backend, theirs.Sm90PullFp8MegaMoeConfig):
                _log_once(f"mnnvl-stack passes an MoE layer on to FlashInfer: {reason}")
                return original(bootstrap, fleet_params, weights, backend)
            layer = MegaLayer(bootstrap, fleet_params, weights, backend)
            _log_once("mnnvl-stack runs the block-FP8 MoE layers")
            return layer

    for kind in original, MegaLayer:  # `isinstance` holds for both.
        MoEEpMegaLayer.register(kind)
    return {_NAME: MoEEpMegaLayer}


def _check(theirs: ModuleType) -> Iterator[str]:
    for method in _METHODS:
        original, ours = (getattr(it, method) for it in (theirs.MoEEpMegaLayer, MegaLayer))
        yield from misfits(f"{_NAME}.{method}", original, ours, ignore=_KEYWORDS_NOT_OFFERED)
    fields = {it.name for it in dataclasses.fields(theirs.Sm90PullFp8MegaMoeConfig)}
    yield from (f"Sm90PullFp8MegaMoeConfig lacks {it}" for it in _FIELDS if it not in fields)


def _why_not_ours(backend: Any, served: Any) -> str:
    """Empty if it is ours. It reads no tensor, so that all ranks choose alike."""
    kernel = backend.megakernel
    if type(kernel) is not served:
        return f"it has a {type(kernel).__name__}"
    # Any other field changes the format, or asks for something of FlashInfer's own kernel.
    plain = served(**{it: getattr(kernel, it) for it in _FIELDS} | {"fp8_scale_mode": "blockwise"})
    for field in dataclasses.fields(kernel):
        if (value := getattr(kernel, field.name)) != getattr(plain, field.name):
            return f"it has {field.name}={value!r}"
    if not backend.quantize_input:
        return "its input is already quantised"
    return "it has no transformed_weights" if backend.transformed_weights is None else ""


@functools.cache
def _log_once(message: str) -> None:
    logger.warning("%s", message)  # Engines configure only their own loggers.
