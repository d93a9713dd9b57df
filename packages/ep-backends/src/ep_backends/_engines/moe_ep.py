"""The overlay on `flashinfer.moe_ep`.

FlashInfer keeps its bootstrap, params and config classes, which its other layers need. They are
converted when a backend is created.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mnnvl_memory.overlay import Overlay, misfits

from .. import (
    CakeAlltoAll,
    CakeAlltoAllConfig,
    MoEEpCommParams,
    MoEEpDispatchResult,
    NVLinkOneSidedAlltoAll,
    NVLinkOneSidedConfig,
    NVLinkTwoSidedAlltoAll,
    NVLinkTwoSidedConfig,
    TwoTierAlltoAll,
    TwoTierConfig,
    communication_backend_name,
    create_communication,
)
from .._backends.agreement import agree_on_config, domains_of
from .._backends.one_sided.config import with_environment
from . import mega_plugin

logger = logging.getLogger(__name__)

_METHODS = ("__init__", "dispatch", "combine", "get_combine_input_buffer", "destroy")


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


class _NVLinkOneSidedAlltoAll(NVLinkOneSidedAlltoAll):
    """An engine has no flag for "two_tier", so over several NVLink domains this becomes that."""

    def __new__(cls, bootstrap: Any, params: Any, config: Any = None) -> Any:
        config = _convert(config, NVLinkOneSidedConfig) or NVLinkOneSidedConfig()
        params = _convert(params, MoEEpCommParams)
        agreement = agree_on_config(bootstrap, params, config, with_environment, lambda *_: None)
        domains = domains_of(agreement.comm, bootstrap)
        if not domains.is_tiered:
            domains.refuse_given_split()
        return super().__new__(_TwoTierAlltoAll if domains.is_tiered else cls)

    def __init__(self, bootstrap: Any, params: Any, config: Any = None) -> None:
        config = _convert(config, NVLinkOneSidedConfig)
        super().__init__(bootstrap, _convert(params, MoEEpCommParams), config)


class _TwoTierAlltoAll(_NVLinkOneSidedAlltoAll, TwoTierAlltoAll):
    def __init__(self, bootstrap: Any, params: Any, config: Any = None) -> None:
        config = _convert(config, NVLinkOneSidedConfig) or NVLinkOneSidedConfig()
        super().__init__(bootstrap, params, TwoTierConfig.like(config))
        if self.ep_rank == 0:
            _announce(str(self._domains))


@functools.cache
def _announce(domains: str) -> None:
    # Engines configure only their own loggers.
    logger.warning("mnnvl-stack runs the all-to-all in two tiers, over NVLink domains: %s", domains)


class _NVLinkTwoSidedAlltoAll(NVLinkTwoSidedAlltoAll):
    def __init__(self, bootstrap: Any, params: Any, config: Any = None) -> None:
        config = _convert(config, NVLinkTwoSidedConfig)
        super().__init__(bootstrap, _convert(params, MoEEpCommParams), config)


class _CakeAlltoAll(CakeAlltoAll):
    def __init__(self, bootstrap: Any, params: Any, config: Any = None) -> None:
        config = _convert(config, CakeAlltoAllConfig)
        super().__init__(bootstrap, _convert(params, MoEEpCommParams), config)


_BACKENDS: dict[str, Any] = {
    "NVLinkOneSidedAlltoAll": _NVLinkOneSidedAlltoAll,
    "NVLinkTwoSidedAlltoAll": _NVLinkTwoSidedAlltoAll,
    "CakeAlltoAll": _CakeAlltoAll,
}


def _check(theirs: ModuleType) -> Iterator[str]:
    yield from misfits("create_communication", theirs.create_communication, create_communication)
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

    def create(bootstrap: Any, params: Any, backend: Any, **options: Any) -> Any:
        """Create our backend of that name. Any other name is FlashInfer's to create."""
        ours = by_name.get(communication_backend_name(backend))
        if ours is None:
            return create_theirs(bootstrap, params, backend, **options)
        if not isinstance(backend, str):
            options["config"] = backend
        return ours(bootstrap, params, **options)

    mega_layer = mega_plugin.replacements(theirs)
    return {**_BACKENDS, "create_communication": create, **mega_layer}


OVERLAY = Overlay("flashinfer.moe_ep", _check, _replacements)
