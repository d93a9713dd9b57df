"""Gradients of the plain all-reduce, `reduce_scatter` and `all_gather`, as rounds of their own.

The loss is the sum of all ranks' losses. An all-reduce is then its own gradient, and the other two
are each other's. Calls that need a gradient are numbered, and a backward round carries its call's
number, so ranks whose backward passes differ in order get an error.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory.formats import ScaleLayout
from mnnvl_memory.operators import TOKEN, define, inference_only, owner_of

from .._round.abi import DTYPES, VECTOR_BYTES
from .._round.epilogues import Epilogue, Gathered, Store
from .._round.plan import plan_all_gather, plan_all_reduce, plan_reduce_scatter, share_size, signed
from .._round.sources import Rows, Source, TokenShare
from .._workspace import AllReduceFusionWorkspace, channel_of
from .patterns import AllReduceFusionPattern

_WHY_NOT = (
    "only the all-reduce and the reduce_scatter and all_gather by token have gradients, and only "
    "without a fused norm or quantised rows"
)


def has_gradient(call: Mapping[str, Any]) -> bool:
    """`call` has the arguments of `allreduce_fusion`, `reduce_scatter` or `all_gather`, by name."""
    if "pattern" in call:
        return bool(call["pattern"] == AllReduceFusionPattern.kAllReduce)
    return call["scale_in"] is None and call["input"].dtype in DTYPES


def without_gradient(result: Tensor, *inputs: Tensor) -> Tensor:
    """`result`, through which `backward()` raises if it would have to reach one of `inputs`."""
    return inference_only(result, *inputs, reason=_WHY_NOT)


def with_gradient(collective: str, handle: Tensor, rows: Tensor, result: Tensor) -> Tensor:
    """`result`, which the function named `collective` has just written from `rows`."""
    number = _number_call(handle, TOKEN)
    source = None if rows is result else rows
    try:
        return _Collective.apply(result, source, collective, number, handle)  # type: ignore[no-any-return, no-untyped-call]
    except RuntimeError:
        reason = "autograd lets nobody change its output in place: leave that argument out"
        return inference_only(result, rows, reason=reason)


class _Collective(torch.autograd.Function):
    """`rows` is None if they were `result` itself."""

    @staticmethod
    def forward(
        ctx: Any,
        result: Tensor,
        rows: Tensor | None,
        collective: str,
        number: Tensor,
        handle: Tensor,
    ) -> Tensor:
        # Not by save_for_backward: activation checkpointing would draw the number again.
        ctx.number, ctx.handle, ctx.collective = number, handle, collective
        ctx.shape, ctx.is_in_place = (result if rows is None else rows).shape, rows is None
        if is_dynamo_compiling():  # There, `result` is a temporary.
            return result.clone()
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.collective, ctx.shape, ctx.number, ctx.handle
        of_rows = _backward_round(gradient.detach(), *operands)
        of_rows = inference_only(of_rows, gradient, reason="a collective has no second derivative")
        if ctx.is_in_place:
            return of_rows, None, None, None, None
        # Zeros, since for a view None would pass the gradient on to what was overwritten.
        overwritten = torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None
        return overwritten, of_rows, None, None, None


@define("allreduce_fusion::number_call", fake=lambda handle, token: torch.empty_like(handle))
def _number_call(handle: Tensor, token: Tensor) -> Tensor:
    workspace = owner_of(handle)
    workspace._numbered_calls += 1
    return torch.full_like(handle, workspace._numbered_calls)


@define(
    "allreduce_fusion::gradient", fake=lambda gradient, _, shape, *__: gradient.new_empty(shape)
)
def _backward_round(
    gradient: Tensor, collective: str, shape: Sequence[int], number: Tensor, handle: Tensor
) -> Tensor:
    """The gradient of the input of `collective`, which had `shape`."""
    channel = channel_of(owner_of(handle), AllReduceFusionWorkspace)
    spec, hidden, dtype = channel.spec, shape[-1], gradient.dtype
    rows = gradient.reshape(-1, hidden).contiguous()
    rows = rows.clone() if rows.data_ptr() % VECTOR_BYTES else rows
    output = rows.new_empty(shape)
    result = output.view(-1, hidden)
    source: Source = Rows(rows)
    epilogue: Epilogue = Store(result)
    if collective == "allreduce_fusion":
        plan = plan_all_reduce(spec, len(rows), hidden, dtype, None)
    elif collective == "all_gather":
        plan = plan_reduce_scatter(spec, len(rows), hidden, dtype)
    else:
        plan = plan_all_gather(spec, len(result), hidden * dtype.itemsize, 0, dtype)
        source = TokenShare(rows, None, share_size(len(result), spec.ranks, 0))
        epilogue = Gathered(result, None, ScaleLayout.LINEAR, 0)
    channel.run(signed(plan, "gradient", int(number)), source, epilogue, False, True)
    return output
