"""Backends by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .base import MoEEpCommunication
from .params import BootstrapConfig, MoEEpCommParams

_Backend = TypeVar("_Backend", bound=type[MoEEpCommunication])
_backends: dict[str, type[MoEEpCommunication]] = {}
_AUTO = "auto"


def register_communication(name: str) -> Callable[[_Backend], _Backend]:
    """A class decorator that registers a backend as `name`, replacing any earlier one."""

    def register(backend: _Backend) -> _Backend:
        backend.backend_name = name
        _backends[name] = backend
        return backend

    return register


def communication_backend_name(backend: Any) -> str | None:
    """The name that `backend`, a name or a config, stands for."""
    return backend if isinstance(backend, str) else getattr(backend, "backend_name", None)


def is_communication_backend(backend: Any) -> bool:
    """Whether `backend`, a name or a config, is registered or is "auto"."""
    return backend == _AUTO or communication_backend_name(backend) in _backends


def available_communication_backends() -> list[str]:
    """The registered names that this machine can run, sorted."""
    return sorted(name for name, backend in _backends.items() if backend.is_platform_supported())


def create_communication(
    bootstrap: BootstrapConfig, params: MoEEpCommParams, backend: Any, **options: Any
) -> MoEEpCommunication:
    """Create the backend that `backend` names. A config is passed on as `config=`. Collective.

    "auto" is the one-sided backend, whose `config=` it takes, or "torch_distributed" where the
    ranks cannot share memory.
    """
    if backend == _AUTO:
        from .auto import create_best_backend  # The backends import this module.

        return create_best_backend(bootstrap, params, **options)
    name = communication_backend_name(backend)
    if name not in _backends:
        known = [_AUTO, *sorted(_backends)]
        raise KeyError(f"unknown backend {name or backend!r}: choose from {known}")
    if not isinstance(backend, str):
        options["config"] = backend
    return _backends[name](bootstrap, params, **options)
