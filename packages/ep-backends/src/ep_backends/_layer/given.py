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
    """One of the caller's tensors, or, if `is_base`, the one of which that is a view."""

    def __init__(self, name: str, tensor: Tensor, read: Tensor, *, is_base: bool) -> None:
        self.name, self.is_base = name, is_base
        self.place = tensor.data_ptr(), tensor.stride()
        #: Whether the layer's calls see what is written to it.
        self.is_read = _is_same(tensor, read)
        if is_base:
            self.is_read = tensor.untyped_storage().data_ptr() == read.untyped_storage().data_ptr()
        self.may_be_freed = is_base or not self.is_read
        self.find: Callable[[], Tensor | None]
        self.find = weakref.ref(tensor) if self.may_be_freed else lambda: tensor
        self.counter = None if self.is_read else _counter_of(tensor)
        self.changes = 0 if self.counter is None else self.counter._version
        self._storage = weakref.ref(tensor.untyped_storage())

    def is_overwritten(self) -> bool:
        if self.counter is None or self.counter._version == self.changes:
            return False
        storage = self._storage()  # Torch also counts `set_()`, by which a tensor is freed.
        return storage is not None and bool(storage.nbytes())


class GivenWeights:
    """`given` are the caller's tensors, and `read` those that the layer's calls read."""

    def __init__(self, given: Mapping[str, Tensor], read: Mapping[str, Tensor]) -> None:
        self._read = read
        self._watched = [
            _Watched(name, it, read[name], is_base=it is not tensor)
            for name, tensor in given.items()
            for it in (tensor, tensor._base)
            if it is not None
        ]

    @property
    def are_read(self) -> bool:
        """Whether the layer reads the caller's tensors themselves, and no copy."""
        return all(it.is_read for it in self._watched)

    def change(self) -> str:
        """What has happened to a tensor since the layer took its values; empty if nothing has."""
        for it in self._watched:
            tensor = it.find()
            if tensor is not None and (tensor.data_ptr(), tensor.stride()) != it.place:
                is_put_away = not tensor.data_ptr() or tensor.device != self._read[it.name].device
                if not (is_put_away and it.may_be_freed):
                    return f"{it.name} has been rebound to other memory"
            elif it.counter is not None and it.is_overwritten():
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
            is_new = _is_same(tensor, new[it.name]) and not it.is_base
            if are_read_in_place and is_new and tensor.device == read.device:
                tensor.data = read  # Or the weights would lie in memory twice.
            self._watched[index] = _Watched(it.name, tensor, read, is_base=it.is_base)
