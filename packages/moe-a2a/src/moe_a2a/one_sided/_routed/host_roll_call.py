"""`csrc/roll_call.cu` between CPU ranks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from .. import _abi
from .memory import RoutedMemory

_HERE, _HEARD, _TOO_LATE, _ANSWERS = range(1, 5)
_NAP_SEC = 0.0002


def call_roll(
    memory: RoutedMemory,
    peers: Iterable[int],
    phase: int,
    round: int,
    on_heard: Callable[[int], None],
) -> list[int]:
    """The peers that are lost. `on_heard(peer)` runs before that peer can write here."""
    own, monitor = memory.rank, memory.monitor
    control = _abi.Control.from_address(memory.workspace[own].data_ptr())

    def say(peer: int, answer: int) -> None:
        theirs = _abi.Control.from_address(memory.workspace[peer].data_ptr())
        theirs.calls[own] = control.roll_calls[peer] * _ANSWERS + answer

    awaited = {peer: _HERE for peer in peers if peer != own}
    for peer in awaited:
        control.roll_calls[peer] += 1
        say(peer, _HERE)
    lost, started = [], time.monotonic()
    while awaited:
        waited_sec = time.monotonic() - started
        for peer, least in list(awaited.items()):
            said = control.calls[peer] - control.roll_calls[peer] * _ANSWERS
            has_said = least <= said < 2 * _ANSWERS
            if has_said and least == _HERE:
                on_heard(peer)
                say(peer, _HEARD)
                awaited[peer] = _HEARD
            elif has_said:
                del awaited[peer]
                lost += [peer] * (said % _ANSWERS == _TOO_LATE)
            elif least == _HERE and waited_sec > monitor.timeout_sec / 2:
                say(peer, _TOO_LATE)
                del awaited[peer]
                lost.append(peer)
            else:
                monitor.note_wait(waited_sec, peer, phase, round)
        if awaited:
            with monitor.tally.waiting_for(list(awaited)):
                time.sleep(_NAP_SEC)
    for peer in lost:
        control.active[peer // 32] &= ~(1 << peer % 32)
        monitor.note_left_out(peer, phase, round)
    return lost
