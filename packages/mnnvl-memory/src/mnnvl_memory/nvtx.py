"""NVTX ranges around collectives, if `MNNVL_NVTX=1` when the packages are imported."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from .settings import NVTX

__all__ = ["annotate"]

P = ParamSpec("P")
T = TypeVar("T")


def annotate(function: Callable[P, T]) -> Callable[P, T]:
    """Put each call of `function` in a range with its name. When off, this is `function` itself."""
    if not NVTX.read() or not torch.backends.cuda.is_built():
        return function
    label = f"{function.__module__.partition('.')[0]}.{function.__name__}"

    @functools.wraps(function)
    def in_range(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():  # The operator comes back here when it runs.
            return function(*args, **kwargs)
        torch.cuda.nvtx.range_push(label)
        try:
            return function(*args, **kwargs)
        finally:
            torch.cuda.nvtx.range_pop()

    return in_range
