"""DeepEP's events, and the stream of its normal mode. On CPU ranks they do nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import torch

from moe_a2a.one_sided import CompactRoutes

T = TypeVar("T")


class EventHandle:
    """The work that the current stream has been given so far."""

    def __init__(self) -> None:
        has_streams = torch.cuda.is_initialized()
        self._event = torch.cuda.current_stream().record_event() if has_streams else None

    def current_stream_wait(self) -> None:
        """Make the current stream wait for that work. The host does not wait."""
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """The end of a call, if `event` is set. As a context, it is awaited on leaving."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Make the current stream wait for the call, and then forget its event if asked."""
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()


def event_if(is_wanted: bool) -> EventOverlap:
    return EventOverlap(EventHandle() if is_wanted else None)


def wait_for(event: EventOverlap | EventHandle | None) -> None:
    if event is not None:
        event.current_stream_wait()


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and value.is_cuda:
        yield value
    elif isinstance(value, CompactRoutes):
        yield from value.tensors
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _tensors_in(member)


class CommStream:
    """Asynchronous calls of the normal mode run here, and the others on the caller's stream."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def run(
        self,
        call: Callable[[], T],
        inputs: tuple[object, ...],
        previous_event: EventOverlap | EventHandle | None,
        async_finish: bool,
    ) -> tuple[T, EventOverlap]:
        """`call`, after `previous_event` or else after the work on the current stream."""
        if self.stream is None or not async_finish:
            wait_for(previous_event)
            return call(), event_if(async_finish)
        caller = torch.cuda.current_stream(self.stream.device)
        start = getattr(previous_event, "event", previous_event) or EventHandle()
        for tensor in _tensors_in(inputs):
            tensor.record_stream(self.stream)
        with torch.cuda.stream(self.stream):
            start.current_stream_wait()
            outputs, end = call(), EventHandle()
        for tensor in _tensors_in(outputs):
            tensor.record_stream(caller)
        return outputs, EventOverlap(end)
