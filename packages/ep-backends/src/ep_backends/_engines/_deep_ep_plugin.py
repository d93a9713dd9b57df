"""Makes `import deep_ep` give `ep_backends.deep_ep`: from a plugin, or from the start-up finder."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import logging
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from mnnvl_memory import settings
from mnnvl_memory.overlay import is_switched_on

from .. import deep_ep

logger = logging.getLogger("ep_backends.plugin")


def supply() -> None:
    """An installed DeepEP stays unless the operator asks. Repeatable."""
    loaded = sys.modules.get("deep_ep")
    if loaded is deep_ep:
        return
    if loaded is not None and settings.REPLACE_DEEP_EP.read():
        _log_once("mnnvl-stack cannot replace DeepEP, which was imported before the plugin ran")
        return
    spec = importlib.util.find_spec("deep_ep") if loaded is None else None
    is_found_already = spec is not None and isinstance(spec.loader, _Alias)
    if is_found_already or _is_ours(is_installed=loaded is not None or spec is not None):
        _alias()


def find_spec(asking: object) -> ModuleSpec | None:
    """What the finder `asking` answers for `deep_ep`. None leaves it to the other finders."""
    if not is_switched_on():
        return None
    is_installed = any(it.find_spec("deep_ep", None) for it in sys.meta_path if it is not asking)
    return ModuleSpec("deep_ep", _Alias(), is_package=True) if _is_ours(is_installed) else None


class _Alias(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        _alias()


def _alias() -> None:
    sys.modules.update({"deep_ep": deep_ep, "deep_ep.utils": deep_ep.utils})


def _is_ours(is_installed: bool) -> bool:
    switch = settings.REPLACE_DEEP_EP
    if is_installed and not switch.read():
        _log_once(
            f"mnnvl-stack leaves deep_ep to the installed DeepEP: {switch.name}=1 replaces it"
        )
        return False
    instead = " in place of the installed DeepEP" * is_installed
    _log_once(f"mnnvl-stack supplies deep_ep{instead}")
    return True


@functools.cache
def _log_once(message: str) -> None:
    logger.warning("%s", message)  # Engines configure only their own loggers.
