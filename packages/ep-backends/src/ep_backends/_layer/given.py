"""Watches the tensors that a layer was given, for changes that its calls would not follow.

Kernels and graphs hold addresses, so they miss a tensor that is rebound. And a layer that keeps a
copy misses a change in place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping

import torch
from torch import Tensor


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.is_set_to(second)


def _counter_of(tensor: Tensor) -> Tensor | None:
    """A tensor that counts the changes to `tensor` and its views, and holds none of its memory."""
    if tensor.is_inference():  # Torch counts no changes to those.
        return None
    with torch.inference_mode(False):
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)
    return counter


class _Watched:
    __slots__ = ("address", "changes", "counter", "find", "name", "strides")

    def __init__(self, name: str, given: Tensor, read: Tensor) -> None:
        is_read = _is_same(given, read)
        self.name, self.address, self.strides = name, given.data_ptr(), given.stride()
        # What the layer has copied, the caller may free.
        self.find: Callable[[], Tensor | None] = (lambda: given) if is_read else weakref.ref(given)
        self.counter = None if is_read else _counter_of(given)
        self.changes = 0 if self.counter is None else self.counter._version


class GivenWeights:
    """`given` are the caller's tensors, and `read` those that the layer's calls read."""

    def __init__(self, given: Mapping[str, Tensor], read: Mapping[str, Tensor]) -> None:
        self._read = read
        self._watched = [_Watched(name, it, read[name]) for name, it in given.items()]

    def change(self) -> str:
        """What has happened to a tensor since the layer took its values; empty if nothing has."""
        for it in self._watched:
            tensor = it.find()
            if tensor is not None and (tensor.data_ptr(), tensor.stride()) != (
                it.address,
                it.strides,
            ):
                if self._is_put_away(it, tensor):
                    continue
                return f"{it.name} has been rebound to other memory"
            if it.counter is not None and it.counter._version != it.changes:
                return f"{it.name} has been changed in place, but the layer keeps a copy"
        return ""

    def accept(self, new: Mapping[str, Tensor], *, are_read_in_place: bool) -> None:
        """The layer now has the values of `new`, so what has happened to those is no matter."""
        for index, it in enumerate(self._watched):
            if it.name not in new:
                continue
            tensor, read = it.find(), self._read[it.name]
            if tensor is None:
                it.changes = 0 if it.counter is None else it.counter._version
                continue
            if (
                are_read_in_place
                and _is_same(tensor, new[it.name])
                and tensor.device == read.device
            ):
                tensor.data = read  # Or the weights would lie in memory twice.
            self._watched[index] = _Watched(it.name, tensor, read)

    def _is_put_away(self, watched: _Watched, tensor: Tensor) -> bool:
        """Whether the caller has only freed, or moved off the device, what the layer has copied."""
        is_copied = isinstance(watched.find, weakref.ref)
        is_gone = not tensor.data_ptr() or tensor.device != self._read[watched.name].device
        return is_copied and is_gone
