"""Collectives as `torch.library` operators, for `torch.compile`.

An operator finds its workspace through a handle, and declares that it mutates the token. The
compiler therefore keeps every collective, even one whose result is unused, in program order. Both
are CPU tensors: they cost no launch, and layers with different workspaces share one graph.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def _cell(value: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor([value], dtype=torch.int64, device="cpu")


#: One for all workspaces: ranks that ran two workspaces' rounds in different orders would wait for
#: each other. It holds no state, so ranks that are threads can share it.
TOKEN = _cell(0)


def new_handle(owner: object) -> torch.Tensor:
    """A tensor that stands for `owner` in a graph. It does not keep `owner` alive."""
    number = next(_numbers)
    _owners[number] = owner
    return _cell(number)


def owner_of(handle: torch.Tensor) -> Any:
    """The object that `handle` was made for."""
    owner = _owners.get(int(handle))
    if owner is None:
        raise RuntimeError("the workspace that this operator was given no longer exists")
    return owner


def define(
    name: str, *, mutates: tuple[str, ...] = (), fake: Callable[..., Any] = lambda *_, **__: None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that turns a typed function, with a `token` parameter, into operator `name`.

    `fake` must not look at the handle: compiled graphs are cached on disk by their arguments alone.
    """

    def register(function: Callable[P, T]) -> Callable[P, T]:
        schema = torch.library.infer_schema(function, mutates_args=(*mutates, "token"))
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        # torch.library.custom_op would add its Python wrappers to every round.
        torch.library.define(name, schema, tags=tags)
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        namespace, operator = name.split("::")
        return getattr(getattr(torch.ops, namespace), operator).default  # type: ignore[no-any-return]

    return register


def detached(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Collectives have no gradient, compiled or not."""
    return None if tensor is None else tensor.detach()


def split_scale(scale: torch.Tensor | float | None) -> tuple[torch.Tensor | None, float | None]:
    """A scale as two arguments, of which at most one is given: a schema has no unions."""
    return (scale.detach(), None) if isinstance(scale, torch.Tensor) else (None, scale)
