"""Peer memory as raw pointers, for applications that bring their own kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .._memory import driver
from .._memory.group import PeerGroup
from .._memory.multicast import MulticastMemory
from .._memory.peer_memory import PeerMemory
from ..comm import CommBackend, resolve_comm
from ..devices import DeviceLike, bytes_at
from ..sizes import round_up
from ..votes import require_equal, vote

SIGNAL_PAD_SIZE = 2048
_SIGNAL_PAD_ALIGNMENT = 16
_LAMPORT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class SymmDeviceMemory:
    """`buf_size` uninitialised bytes on each rank, then a zeroed 2 KiB signal pad. Collective.

    `uc_ptrs` and `signal_pads` list the addresses by rank; `uc_ptrs_dev` and `signal_pads_dev`
    are the addresses of the same lists on the device. `mc_ptr` is 0 without `enable_multicast`.
    For a checkpoint, unmap and remap `memory`; that leaves the pads uninitialised too.
    """

    SIGNAL_PAD_SIZE = SIGNAL_PAD_SIZE

    def __init__(
        self,
        buf_size: int,
        group_size: int,
        group_rank: int,
        device_idx: DeviceLike,
        comm_backend_for_handle_transfer: CommBackend | None = None,
        enable_multicast: bool = True,
        allocate_signal_pads: bool = True,
    ) -> None:
        comm = resolve_comm(group_size, comm_backend_for_handle_transfer)
        self.buf_size = buf_size
        self.group_size = group_size
        self.group_rank = group_rank
        vote(comm, "checking the arguments", lambda: self._check_arguments(comm))
        settings = {
            "buf_size": buf_size,
            "enable_multicast": enable_multicast,
            "allocate_signal_pads": allocate_signal_pads,
        }
        require_equal(comm, "the memory", settings)
        pad_offset = round_up(buf_size, _SIGNAL_PAD_ALIGNMENT)
        size = pad_offset + (SIGNAL_PAD_SIZE if allocate_signal_pads else 0)
        kind = MulticastMemory if enable_multicast else PeerMemory
        self.memory = memory = kind(PeerGroup(comm, device=device_idx), size)
        self.mc_ptr = memory.multicast_ptr if isinstance(memory, MulticastMemory) else 0
        self.uc_ptrs = [memory.ptr + rank * memory.rank_stride for rank in range(group_size)]
        self.signal_pads = [it + pad_offset for it in self.uc_ptrs if allocate_signal_pads]
        try:
            vote(comm, "initialising the memory", lambda: self._initialize(pad_offset))
        except BaseException:
            memory.close()
            raise

    def get_multicast_ptr(self) -> int:
        """The address at which `multimem` instructions reach every rank."""
        if not self.mc_ptr:
            raise RuntimeError("the memory was created with enable_multicast=False")
        return self.mc_ptr

    def get_unicast_ptr(self, rank: int) -> int:
        """The address of `rank`'s bytes."""
        self._check_rank(rank)
        return self.uc_ptrs[rank]

    def get_buffer_ptrs_dev(self) -> int:
        """The address of a device array that holds every rank's unicast address."""
        return self.uc_ptrs_dev

    def get_buffer_ptrs_host(self) -> list[int]:
        return self.uc_ptrs

    def get_signal_pad_ptrs_host(self) -> list[int]:
        return self.signal_pads

    def get_signal_pad_ptrs_dev(self) -> int:
        return self.signal_pads_dev

    def get_rank(self) -> int:
        return self.group_rank

    def get_world_size(self) -> int:
        return self.group_size

    def get_allocation_size(self) -> int:
        """The bytes that each rank has allocated, with its signal pad and the rounding."""
        return self.memory.rank_stride

    def get_usable_buffer_size(self) -> int:
        """`buf_size`: the signal pad follows it."""
        return self.buf_size

    @property
    def mapped(self) -> bool:
        return self.memory.mapped

    def get_unicast_buffer(
        self, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> torch.Tensor:
        """A view of this rank's buffer, from element `storage_offset` on."""
        return self._view(self.uc_ptrs[self.group_rank], sizes, dtype, storage_offset)

    def get_multicast_buffer(
        self, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> torch.Tensor:
        """The same view at the multicast address, for kernels with `multimem` instructions."""
        return self._view(self.get_multicast_ptr(), sizes, dtype, storage_offset)

    def lamport_initialize(self, rank: int, dtype: torch.dtype) -> None:
        """Fill `rank`'s buffer with -0.0 and wait until that is done. Local."""
        self._check_rank(rank)
        if dtype not in _LAMPORT_DTYPES:
            raise ValueError(f"dtype must be one of {_LAMPORT_DTYPES}, not {dtype}")
        rows = self.memory.as_torch_strided_tensor(dtype)
        rows[rank, : self.buf_size // dtype.itemsize].fill_(-0.0)
        driver.synchronize(self.memory.device)

    def close(self) -> None:
        """Free this rank's mappings. Local and repeatable."""
        self.memory.close()

    def _check_arguments(self, comm: CommBackend) -> None:
        if self.buf_size <= 0:
            raise ValueError(f"buf_size must be positive, not {self.buf_size}")
        given, actual = (self.group_rank, self.group_size), (comm.Get_rank(), comm.Get_size())
        if given != actual:
            raise ValueError(
                f"(group_rank, group_size) is {given}, but the communicator's {actual}"
            )

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.group_size:
            raise ValueError(f"rank {rank} is outside a group of {self.group_size}")

    def _view(
        self, address: int, sizes: Sequence[int], dtype: torch.dtype, offset: int
    ) -> torch.Tensor:
        self.memory._require_mapped()
        start, size = offset * dtype.itemsize, math.prod(sizes) * dtype.itemsize
        if min(offset, *sizes, 0) < 0 or start + size > self.buf_size:
            raise ValueError(
                f"{tuple(sizes)} values of {dtype} from element {offset} on do not lie within "
                f"the buffer's {self.buf_size} bytes"
            )
        flat = bytes_at(address + start, size, self.memory.device, self.memory)
        return flat.view(dtype).view(tuple(sizes))

    def _initialize(self, pad_offset: int) -> None:
        own = self.memory.as_torch_strided_tensor(torch.uint8)[self.group_rank]
        own[pad_offset:].zero_()
        self._pointers = own.new_tensor(self.uc_ptrs + self.signal_pads, dtype=torch.int64)
        self.uc_ptrs_dev = self._pointers.data_ptr()
        pads = self._pointers[self.group_size :]
        self.signal_pads_dev = pads.data_ptr() if self.signal_pads else 0
        driver.synchronize(self.memory.device)


class McastGPUBuffer(SymmDeviceMemory):
    """`SymmDeviceMemory` with multicast and signal pads. Collective."""

    def __init__(
        self,
        buf_size: int,
        group_size: int,
        group_rank: int,
        device: DeviceLike,
        comm_backend_for_handle_transfer: CommBackend | None = None,
    ) -> None:
        super().__init__(buf_size, group_size, group_rank, device, comm_backend_for_handle_transfer)

    @property
    def mcast_device_memory(self) -> SymmDeviceMemory:
        """This object: FlashInfer's wraps a `SymmDeviceMemory`, and ours is one."""
        return self
