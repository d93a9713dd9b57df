"""Makes `flashinfer.comm` create and run our workspaces, so that vLLM and SGLang use them unedited.

A call with a workspace that is not ours goes to FlashInfer's function.
"""

from __future__ import annotations

from mnnvl_memory.engines import adopt_defaults, start_plugin

from ._engines.deterministic import PATCHES
from ._engines.overlays import OVERLAYS

__all__ = ["install", "register"]


def install() -> None:
    """Import `flashinfer.comm` and replace its all-reduce fusions, in this process. Repeatable.

    Raises `IncompatibleFlashInferError` for the first module whose signatures do not fit, and
    leaves that module alone.
    """
    adopt_defaults()
    for overlay in OVERLAYS:
        overlay.apply()
    for patch in PATCHES:
        patch.apply_on_import()


def register() -> None:
    """The engines' entry point. With `MNNVL_ENGINE_PLUGIN=1`, install once FlashInfer is loaded."""
    if start_plugin():
        for overlay in (*OVERLAYS, *PATCHES):
            overlay.apply_on_import()
