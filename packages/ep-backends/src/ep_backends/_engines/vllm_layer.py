"""Three changes to vLLM's side of `MoEEpMegaLayer`.

NVFP4 weights are let through on Hopper, where FlashInfer has no kernel for them.

Without data parallelism all ranks have equally many tokens, which vLLM does not tell the layer.

Our layer survives a reload of the weights. vLLM would create another over temporary tensors and
destroy the first. Its captured graphs would then launch a destroyed layer, and its load balancer
would move weights that nothing reads.
"""

from __future__ import annotations

import importlib
import weakref
from types import ModuleType
from typing import Any

from mnnvl_memory.engines import EnginePatch

from . import mega_plugin
from .mega_layer import MegaLayer

_NVFP4_GATE = "NVFP4 weights on this GPU"
# For each of vLLM's layers, the object around ours. vLLM drops it before it processes a reload.
_adapters: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _unsupported_reasons(module: ModuleType, original: Any) -> Any:
    def reasons(*args: Any, **kwargs: Any) -> tuple[str, ...]:
        found = original(*args, **kwargs)
        return tuple(it for it in found if it != _NVFP4_GATE or not mega_plugin.is_hopper())

    return reasons


def _process_weights(module: ModuleType, original: Any) -> Any:
    def process(experts: Any, layer: Any) -> None:
        adapter = _adapters.get(layer)
        if adapter is not None and adapter._mega_layer is not None and _is_reloading(layer):
            _reload(adapter, layer)
            experts._adapter = adapter
            return
        original(experts, layer)
        if isinstance(experts._adapter._mega_layer, MegaLayer):
            if layer.apply_router_weight_on_input:  # vLLM checks it for the other formats.
                raise ValueError("mnnvl-stack's MoE layer cannot apply router weights to its input")
            moe = experts.moe_config
            experts._adapter._mega_layer.ranks_have_equal_tokens = moe.dp_size == moe.pcp_size == 1
            _adapters[layer] = experts._adapter

    return process


def _is_reloading(layer: Any) -> bool:
    """Whether vLLM is going to put the layer's first parameters back, which ours reads."""
    reload = importlib.import_module("vllm.model_executor.model_loader.reload.layerwise")
    return reload.get_layerwise_info(layer).kernel_tensors is not None


def _reload(adapter: Any, layer: Any) -> None:
    scale = "weight_scale_inv" if hasattr(layer, "w13_weight_scale_inv") else "weight_scale"
    names = "w13_weight", f"w13_{scale}", "w2_weight", f"w2_{scale}"
    w13, w13_scale, w2, w2_scale = parameters = [getattr(layer, it) for it in names]
    adapter._mega_layer.update_weights(w13, w2, w13_scale, w2_scale)
    # vLLM copies these into the first parameters, which it has retyped as bytes.
    for parameter, tensor in zip(parameters, adapter.kernel_weights(), strict=True):
        parameter.data = tensor


_PACKAGE = "vllm.model_executor.layers.fused_moe"
PATCHES = (
    EnginePatch(
        f"{_PACKAGE}.flashinfer_moe_ep",
        {"flashinfer_moe_ep_unsupported_reasons": _unsupported_reasons},
    ),
    EnginePatch(
        f"{_PACKAGE}.experts.flashinfer_moe_ep",
        {"FlashInferMoeEpExperts.process_weights_after_loading": _process_weights},
    ),
)
