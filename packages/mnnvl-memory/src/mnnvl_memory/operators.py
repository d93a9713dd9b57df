"""Collectives as `torch.library` operators, for `torch.compile`.

An operator finds its workspace through a handle, and declares that it mutates the token. The
compiler therefore keeps every collective, even one whose result is unused, in program order. Both
are CPU tensors: they cost no launch, and layers with different workspaces share one graph.
"""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

__all__ = [
    "TOKEN",
    "define",
    "detached",
    "inference_only",
    "join_scale",
    "new_handle",
    "owner_of",
    "split_scale",
]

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
    """A decorator that turns a typed function into operator `name`.

    It mutates its `token` parameter. An operator for a backward pass has none, since a compiled one
    could not mutate it, and must check the order of its rounds itself.

    `fake` must not look at the handle: compiled graphs are cached on disk by their arguments alone.
    """

    def register(function: Callable[P, T]) -> Callable[P, T]:
        token = {"token"} & inspect.signature(function).parameters.keys()
        schema = torch.library.infer_schema(function, mutates_args=(*mutates, *token))
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        # torch.library.custom_op would add its Python wrappers to every round.
        torch.library.define(name, schema, tags=tags)
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        namespace, operator = name.split("::")
        return getattr(getattr(torch.ops, namespace), operator).default  # type: ignore[no-any-return]

    return register


def detached(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """An operator has no derivative, so it is given none to track: see `inference_only`."""
    return None if tensor is None else tensor.detach()


def split_scale(scale: torch.Tensor | float | None) -> tuple[torch.Tensor | None, float | None]:
    """A scale as two arguments, of which at most one is given: a schema has no unions.

    A number that has varied between calls travels as a float64 tensor on the CPU. As an operator's
    float, each of its values would need a graph of its own.
    """
    # It takes a while to import, and only a compiler gets here.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if isinstance(scale, torch.Tensor):
        return scale.detach(), None
    if isinstance(scale, float | torch.SymFloat) and not has_static_value(scale):
        return torch.ones((), dtype=torch.float64, device="cpu") * scale, None
    return None, scale


def join_scale(tensor: torch.Tensor | None, number: float | None) -> torch.Tensor | float | None:
    """Undo `split_scale`."""
    if tensor is None:
        return number
    return float(tensor) if tensor.is_cpu and tensor.dtype == torch.float64 else tensor


@torch.library.custom_op("mnnvl_memory::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor, reason: str) -> torch.Tensor:
    """An operator, so that it raises when a compiled backward pass runs, not when it is traced."""
    raise RuntimeError(
        f"this call is for inference, and backward() cannot go through its result: {reason}"
    )


_refuse_gradient.register_fake(lambda gradient, _: gradient.new_empty((), dtype=torch.float32))


class _NoGradient(torch.autograd.Function):
    """Ties `result` to the inputs, in place, so that a backward pass cannot miss them."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, reason: str, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.reason = reason
        ctx.kinds = [(it.shape, it.dtype, it.device) for it in (result, *inputs)]
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refusal = _refuse_gradient(gradient, ctx.reason)
        refusals = [refusal.to(place, dtype).expand(shape) for shape, dtype, place in ctx.kinds]
        return refusals[0], None, *refusals[1:]


def inference_only(
    result: torch.Tensor, *inputs: torch.Tensor | None, reason: str = "it has no gradient"
) -> torch.Tensor:
    """`result`, through which `backward()` raises `reason` if it has to reach one of `inputs`.

    Call it after the collective has written `result`, and use what it returns.
    """
    if not torch.is_grad_enabled():
        return result
    tracked: list[torch.Tensor] = []
    for it in inputs:  # Dynamo refuses a tensor that is passed twice.
        if it is not None and it.requires_grad and all(it is not o for o in (result, *tracked)):
            tracked.append(it)
    if not (tracked or result.requires_grad) or not result.is_floating_point():
        return result
    try:
        return _NoGradient.apply(result, reason, *tracked)  # type: ignore[no-any-return, no-untyped-call]
    except RuntimeError:
        # Autograd lets nobody change a parameter, or some views, in place. An alias is ours.
        alias = result.new_empty(0).set_(result.detach())  # type: ignore[call-overload]
        return _NoGradient.apply(alias, reason, result, *tracked)  # type: ignore[no-any-return, no-untyped-call]
