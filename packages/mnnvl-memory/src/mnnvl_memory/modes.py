"""Keeps a caller's modes of torch out of arithmetic that must give a kernel's bits."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

__all__ = ["own_arithmetic"]


@contextmanager
def own_arithmetic(device: torch.device) -> Iterator[None]:
    """Within this, torch's operations on `device` run without autocast and keep subnormals."""
    with ExitStack() as restore:
        if torch.is_autocast_enabled(device.type):
            restore.enter_context(torch.autocast(device.type, enabled=False))
        if sys.float_info.min / 2 == 0:  # torch.set_flush_denormal has no getter.
            torch.set_flush_denormal(False)
            restore.callback(torch.set_flush_denormal, True)
            # The mode is per thread, and torch's workers may have inherited it.
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
