"""Backends by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ._contract import MoEEpCommunication

_Backend = TypeVar("_Backend", bound=type[MoEEpCommunication])
_backends: dict[str, type[MoEEpCommunication]] = {}
AUTO = "auto"


def register_communication(name: str) -> Callable[[_Backend], _Backend]:
    """A class decorator that registers a backend as `name`, replacing any earlier one."""

    def register(backend: _Backend) -> _Backend:
        backend.backend_name = name
        _backends[name] = backend
        return backend

    return register


def communication_backend_name(backend: Any) -> str | None:
    """The name that `backend`, a name or a config, stands for."""
    name = backend if isinstance(backend, str) else getattr(backend, "backend_name", None)
    if isinstance(name, str) and name not in _backends and name.lower() in (AUTO, *_backends):
        return name.lower()
    return name


def is_communication_backend(backend: Any) -> bool:
    """Whether `backend`, a name or a config, is registered or is "auto"."""
    return communication_backend_name(backend) in (AUTO, *_backends)


def available_communication_backends() -> list[str]:
    """The registered names that this machine can run, sorted."""
    return sorted(name for name, backend in _backends.items() if backend.is_platform_supported())


def backend_named(backend: Any) -> type[MoEEpCommunication]:
    """The class that `backend`, a name or a config, stands for."""
    name = communication_backend_name(backend)
    if name not in _backends:
        known = [AUTO, *sorted(_backends)]
        raise KeyError(f"unknown backend {name or backend!r}: choose from {known}")
    return _backends[name]
