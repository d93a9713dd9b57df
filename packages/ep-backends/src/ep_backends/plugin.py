"""Makes `flashinfer.moe_ep` create our backends, so that vLLM and SGLang use them unedited.

FlashInfer keeps its bootstrap, params and config classes, which its other layers need. They are
converted when a backend is created. Its `MoEEpMegaLayer` with block-FP8 weights becomes an
`MoELayer`. Where DeepEP is absent, `import deep_ep` gives our module.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mnnvl_memory.engines import adopt_defaults, start_plugin
from mnnvl_memory.overlay import Overlay, misfits

from . import _create, _deep_ep_plugin, _mega_plugin
from . import _registry as registry
from ._backends import two_sided
from ._backends.one_sided import backend as one_sided
from ._backends.one_sided.config import CakeAlltoAllConfig, NVLinkOneSidedConfig
from ._backends.two_sided import NVLinkTwoSidedConfig
from ._params import MoEEpCommParams, MoEEpDispatchResult

__all__ = ["install", "register"]

_METHODS = ("__init__", "dispatch", "combine", "get_combine_input_buffer", "destroy")


def install() -> None:
    """Import `flashinfer.moe_ep` and replace its NVLink backends, in this process. Repeatable.

    Raises `IncompatibleFlashInferError`, and replaces nothing, if its signatures do not fit.
    """
    adopt_defaults()
    _deep_ep_plugin.supply()
    _OVERLAY.apply()


def register() -> None:
    """The engines' entry point. With `MNNVL_ENGINE_PLUGIN=1`, install once FlashInfer is loaded."""
    if start_plugin():
        _deep_ep_plugin.supply()
        _OVERLAY.apply_on_import()


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _convert(given: Any, kind: type) -> Any:
    if given is None or isinstance(given, kind):
        return given
    values = {name: getattr(given, name) for name in _field_names(given)}
    # FlashInfer's default is nobody's choice, and must not win over MNNVL_TIMEOUT_SEC.
    if values.get("timeout_sec") is getattr(type(given), "timeout_sec", None):
        values.pop("timeout_sec", None)
    return kind(**values)


class _NVLinkOneSidedAlltoAll(one_sided.NVLinkOneSidedAlltoAll):
    def __init__(self, bootstrap: Any, params: Any, config: Any = None) -> None:
        config = _convert(config, NVLinkOneSidedConfig)
        super().__init__(bootstrap, _convert(params, MoEEpCommParams), config)


class _NVLinkTwoSidedAlltoAll(two_sided.NVLinkTwoSidedAlltoAll):
    def __init__(self, bootstrap: Any, params: Any, config: Any = None) -> None:
        config = _convert(config, NVLinkTwoSidedConfig)
        super().__init__(bootstrap, _convert(params, MoEEpCommParams), config)


class _CakeAlltoAll(one_sided.CakeAlltoAll):
    def __init__(self, bootstrap: Any, params: Any, config: Any = None) -> None:
        config = _convert(config, CakeAlltoAllConfig)
        super().__init__(bootstrap, _convert(params, MoEEpCommParams), config)


_BACKENDS: dict[str, Any] = {
    "NVLinkOneSidedAlltoAll": _NVLinkOneSidedAlltoAll,
    "NVLinkTwoSidedAlltoAll": _NVLinkTwoSidedAlltoAll,
    "CakeAlltoAll": _CakeAlltoAll,
}


def _check(theirs: ModuleType) -> Iterator[str]:
    yield from misfits(
        "create_communication", theirs.create_communication, _create.create_communication
    )
    for name, ours in _BACKENDS.items():
        for method in _METHODS:
            original = getattr(getattr(theirs, name), method)
            yield from misfits(f"{name}.{method}", original, getattr(ours, method))
    records = (NVLinkOneSidedConfig, NVLinkTwoSidedConfig, CakeAlltoAllConfig)
    for kind in (*records, MoEEpCommParams, MoEEpDispatchResult):
        for field in _field_names(getattr(theirs, kind.__name__)):
            if field not in _field_names(kind):
                yield f"{kind.__name__} has {field}, and ours does not"


def _replacements(theirs: ModuleType) -> dict[str, Any]:
    create_theirs = theirs.create_communication
    by_name = {backend.backend_name: backend for backend in _BACKENDS.values()}

    def create_communication(bootstrap: Any, params: Any, backend: Any, **options: Any) -> Any:
        """Create our backend of that name. Any other name is FlashInfer's to create."""
        ours = by_name.get(registry.communication_backend_name(backend))
        if ours is None:
            return create_theirs(bootstrap, params, backend, **options)
        if not isinstance(backend, str):
            options["config"] = backend
        return ours(bootstrap, params, **options)

    mega_layer = _mega_plugin.replacements(theirs)
    return {**_BACKENDS, "create_communication": create_communication, **mega_layer}


_OVERLAY = Overlay("flashinfer.moe_ep", _check, _replacements)
