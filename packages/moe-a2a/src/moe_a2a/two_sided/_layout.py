"""Where everything lies in a rank's workspace: control words, channel states, then FIFO slots."""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from dataclasses import dataclass

from mnnvl_memory.settings import whole_number

#: Changes whenever ranks that run different releases could no longer share a workspace.
LAYOUT_VERSION = 1
MAX_RANKS = 256
SLOTS_PER_FIFO = 4
SLOT_BYTES = 16 * 1024
FIFO_BYTES = SLOTS_PER_FIFO * SLOT_BYTES

# A warp serves each FIFO, so their number sets the bandwidth. The peers divide them.
COMM_FIFOS = 256
PREPARE_FIFOS = 32


class Control(ctypes.Structure):
    """Mirrors `two_sided::Control`."""

    _fields_ = (
        ("route_tickets", ctypes.c_uint64),
        ("send_tickets", ctypes.c_uint64),
        ("receive_tickets", ctypes.c_uint64),
        ("after_tickets", ctypes.c_uint8 * 104),
        ("objector", ctypes.c_uint32),
        ("after_objector", ctypes.c_uint8 * 124),
        ("announced", ctypes.c_uint64 * MAX_RANKS),
        ("active", ctypes.c_uint8 * MAX_RANKS),
    )


class ChannelState(ctypes.Structure):
    """Mirrors `two_sided::ChannelState`."""

    _fields_ = (
        ("sent", ctypes.c_uint64),
        ("drained", ctypes.c_uint64),
        ("filled", ctypes.c_uint64),
        ("received", ctypes.c_uint64),
        ("stamps", ctypes.c_uint64 * (2 * SLOTS_PER_FIFO)),
        ("after_stamps", ctypes.c_uint8 * 32),
    )


@dataclass(frozen=True)
class Layout:
    """A workspace with `channels` incoming FIFOs for each of `world_size` ranks."""

    world_size: int
    channels: int

    @classmethod
    def with_fifos(cls, world_size: int, fifos: int) -> Layout:
        """The layout with at most `fifos` FIFOs, but one or more for each peer."""
        world_size = whole_number("ep_size", world_size, 1, MAX_RANKS)
        return cls(world_size, max(fifos // world_size, 1))

    @classmethod
    def within(cls, world_size: int, size: int) -> Layout:
        """The comm layout if it fits in `size` bytes, else the prepare layout."""
        for fifos in (COMM_FIFOS, PREPARE_FIFOS):
            layout = cls.with_fifos(world_size, fifos)
            if layout.size <= size:
                return layout
        raise ValueError(
            f"the workspace has {size} bytes per rank, but {world_size} ranks need {layout.size}"
        )

    @property
    def fifos(self) -> int:
        return self.world_size * self.channels

    @property
    def states_offset(self) -> int:
        return ctypes.sizeof(Control)

    @property
    def slots_offset(self) -> int:
        return self.states_offset + self.fifos * ctypes.sizeof(ChannelState)

    @property
    def size(self) -> int:
        return self.slots_offset + self.fifos * FIFO_BYTES

    def initial_state(self, active_ranks: Collection[int]) -> bytearray:
        """Everything before the slots, as the first round must find it."""
        state = bytearray(self.slots_offset)
        control = Control.from_buffer(state)
        for rank in active_ranks:
            control.active[rank] = 1
        return state
