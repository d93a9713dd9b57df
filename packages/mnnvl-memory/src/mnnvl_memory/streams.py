"""Keeps the rounds of a workspace in the order of their calls, whichever streams launch them."""

from __future__ import annotations

import torch

from .devices import current_stream_handle

__all__ = ["StreamOrder"]


class StreamOrder:
    """No event crosses a capture: captured rounds follow each other, and so do eager ones."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        #: The stream of the latest round.
        self.latest = self._latest_eager = torch.cuda.current_stream(device)
        # The stream on which a round needs no ordering, if there is one.
        self._ordered_handle: int | None = self.latest.cuda_stream

    def follow(self) -> None:
        """Call this before a launch. If the current stream is another, it waits for the last."""
        if current_stream_handle(self._device.index) == self._ordered_handle:
            return
        stream = torch.cuda.current_stream(self._device)
        is_captured = _is_capturing(stream)
        earlier = self.latest if is_captured else self._latest_eager
        if earlier != stream and _is_capturing(earlier) == is_captured:
            stream.wait_stream(earlier)
        self.latest, self._ordered_handle = stream, None
        if not is_captured:
            self._latest_eager, self._ordered_handle = stream, stream.cuda_stream


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
