"""Makes `import deep_ep` give `ep_backends.deep_ep` inside an engine."""

from __future__ import annotations

import functools
import importlib.util
import logging
import sys

from mnnvl_memory import settings

from .. import deep_ep

logger = logging.getLogger("ep_backends.plugin")


def supply() -> None:
    """An installed DeepEP also serves RDMA, so it stays unless the operator asks. Repeatable."""
    loaded = sys.modules.get("deep_ep")
    if loaded is deep_ep:
        return
    switch = settings.REPLACE_DEEP_EP
    is_installed = loaded is not None or importlib.util.find_spec("deep_ep") is not None
    if is_installed and not switch.read():
        _log_once(
            f"mnnvl-stack leaves deep_ep to the installed DeepEP: {switch.name}=1 replaces it"
        )
    elif loaded is not None:
        _log_once("mnnvl-stack cannot replace DeepEP, which was imported before the plugin ran")
    else:
        # Programs also take the events from `deep_ep.utils`.
        sys.modules.update({"deep_ep": deep_ep, "deep_ep.utils": deep_ep})
        instead = " in place of the installed DeepEP" * is_installed
        _log_once(f"mnnvl-stack supplies deep_ep{instead}, for ranks in one NVLink domain")


@functools.cache
def _log_once(message: str) -> None:
    logger.warning("%s", message)  # Engines configure only their own loggers.
