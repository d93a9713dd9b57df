"""Keeps our layer when vLLM reloads weights (`reload_weights`, or waking from sleep level 2).

vLLM would create another layer over temporary tensors and destroy the first. Its captured graphs
would then launch a destroyed layer, and its load balancer would move weights that nothing reads.
"""

from __future__ import annotations

import importlib
import weakref
from types import ModuleType
from typing import Any

from mnnvl_memory.engines import EnginePatch

from .mega_layer import MegaLayer

# For each of vLLM's layers, the object around ours. vLLM drops it before it processes a reload.
_adapters: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _process_weights(module: ModuleType, original: Any) -> Any:
    def process(experts: Any, layer: Any) -> None:
        adapter = _adapters.get(layer)
        if adapter is None or adapter._mega_layer is None or not _is_reloading(layer):
            original(experts, layer)
            if isinstance(experts._adapter._mega_layer, MegaLayer):
                _adapters[layer] = experts._adapter
            return
        scale = "weight_scale_inv" if hasattr(layer, "w13_weight_scale_inv") else "weight_scale"
        adapter._mega_layer.update_weights(
            tuple(
                (getattr(layer, f"{it}_weight").mT, getattr(layer, f"{it}_{scale}"), None, None)
                for it in ("w13", "w2")
            )
        )
        experts._adapter = adapter

    return process


def _is_reloading(layer: Any) -> bool:
    """Whether vLLM is going to put the layer's first parameters back, which ours reads."""
    reload = importlib.import_module("vllm.model_executor.model_loader.reload.layerwise")
    return reload.get_layerwise_info(layer).kernel_tensors is not None


PATCH = EnginePatch(
    "vllm.model_executor.layers.fused_moe.experts.flashinfer_moe_ep",
    {"FlashInferMoeEpExperts.process_weights_after_loading": _process_weights},
)
