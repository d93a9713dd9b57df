"""Makes `flashinfer.moe_ep` create our backends, so that vLLM and SGLang use them unedited.

Its `MoEEpMegaLayer` with block-FP8 or 4-bit weights becomes an `MoELayer`. Where DeepEP is
absent, `import deep_ep` gives our module.
"""

from __future__ import annotations

from mnnvl_memory.engines import adopt_defaults, start_plugin

from ._engines import _deep_ep_plugin, moe_ep, vllm_layer

__all__ = ["install", "register"]


def install() -> None:
    """Import `flashinfer.moe_ep` and replace its NVLink backends, in this process. Repeatable.

    Raises `IncompatibleFlashInferError`, and replaces nothing, if its signatures do not fit.
    """
    adopt_defaults()
    _deep_ep_plugin.supply()
    moe_ep.OVERLAY.apply()
    for patch in vllm_layer.PATCHES:
        patch.apply_on_import()


def register() -> None:
    """The engines' entry point. With `MNNVL_ENGINE_PLUGIN=1`, install once FlashInfer is loaded."""
    if start_plugin():
        _deep_ep_plugin.supply()
        moe_ep.OVERLAY.apply_on_import()
        for patch in vllm_layer.PATCHES:
            patch.apply_on_import()
