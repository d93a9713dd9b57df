"""Two rounds at once: a workspace holds one, so a buffer has two of them.

Every choice here follows from the order of the calls, which is the same on all ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from mnnvl_memory import CommBackend, settings
from moe_a2a.one_sided import Options

from .._backends.one_sided.backend import NVLinkOneSidedAlltoAll
from .._backends.one_sided.config import OneSidedConfig
from .._params import MoEEpCommParams
from ._ranks import Ranks


def close_unused(backend: NVLinkOneSidedAlltoAll) -> None:
    """End the open round without a result."""
    backend.combine(backend.get_combine_input_buffer(torch.bfloat16, hidden_size=1))


class Slot(NVLinkOneSidedAlltoAll):
    """A backend that knows whose round it holds."""

    #: The handle of the dispatch that has not been combined.
    holder: object = None
    #: Finishes the call that has only been sent.
    _hook: Callable[[], None] | None = None

    def hook(self) -> Callable[[], None]:
        """A function that finishes the call just sent, unless that has happened."""

        def hook() -> None:
            if self._hook is hook:
                self.finish()

        self._hook = hook
        return hook

    def finish(self) -> None:
        if self._hook is not None:
            self._hook = None
            self.wait()

    @property
    def is_free(self) -> bool:
        return self.holder is None and self._hook is None

    def vacate(self) -> None:
        self.finish()
        if self.holder is not None:
            close_unused(self)
            self.holder = None

    def once_received(self, action: Callable[[], Any]) -> None:
        self._once_received(torch.inference_mode()(action))

    def take_row_weights(self, shape: tuple[int, ...]) -> torch.Tensor:
        """For each grouped row, the weight that came with it. The combine then does not use it."""
        round = self._grouped
        assert round is not None
        self._grouped = round._replace(has_weights=False)
        by_row = torch.zeros(round.shape.numel() + 1, dtype=torch.float32, device=self.device)

        def take() -> None:
            rows, weights = round.picks[..., 0], round.picks[..., 1].view(torch.float32)
            is_usable = weights == weights  # NaN stands for a pick without a row, and stays.
            by_row[torch.where(is_usable, rows, -1).long()] = weights  # -1 is the spare element.
            weights.masked_fill_(is_usable, 1.0)

        self.once_received(take)
        return by_row[:-1].view(shape)

    def _choose_kernels(
        self, comm: CommBackend, config: OneSidedConfig, fence_only: Options
    ) -> Options:
        # Both slots run on the caller's one stream, whatever their names suggest.
        options = fence_only._replace(shares_gpu=settings.NUM_SMS.read() is not None)
        return super()._choose_kernels(comm, config, options)


class ShrinkingSlot(Slot):
    """It leaves out a rank that is late by half the timeout, and goes on."""

    def left_out(self) -> torch.Tensor:
        return self._exchange.left_out()

    def leave_out(self, rank: int, left_out: bool) -> None:
        self.vacate()
        self._exchange.leave_out(rank, left_out)

    def restart(self) -> None:
        self._workspace.restart_alone(self._exchange.restart)
        self._workspace.rounds.open = self._grouped = self.holder = self._hook = None

    def _choose_kernels(
        self, comm: CommBackend, config: OneSidedConfig, fence_only: Options
    ) -> Options:
        self.left_out()  # Loads torch's kernels while no rank is waiting.
        return fence_only._replace(shares_gpu=config.num_sms is not None, drops_late_ranks=True)


class Slots:
    """Collective."""

    def __init__(
        self, ranks: Ranks, params: MoEEpCommParams, kind: type[Slot] = Slot, **config: Any
    ) -> None:
        self.params = params
        self._slots = [ranks.create(kind, params, f"slot {it}", **config) for it in range(2)]
        self._latest = self._slots[0]

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots)

    def for_dispatch(self) -> Slot:
        """A slot with no round. If both have one, the older loses it; its handle stays good."""
        # The first free one, not each in turn: a rank that replays a graph makes no calls.
        slot = next((it for it in self._slots if it.is_free), None)
        slot = slot or min(self._slots, key=lambda it: (it.holder is not None, it is self._latest))
        slot.vacate()
        return slot

    def hold(self, slot: Slot, handle: object) -> None:
        slot.holder, self._latest = handle, slot

    def holding(self, handle: object) -> Slot | None:
        """The slot in which `handle`'s round is open and has been received."""
        slot = next((it for it in self._slots if it.holder is handle), None)
        if slot is not None:
            slot.finish()
        return slot
