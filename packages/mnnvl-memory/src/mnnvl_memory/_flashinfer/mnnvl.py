"""`MnnvlMemory`: peer memory described by a `Mapping`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakValueDictionary

from .._memory.driver import call
from .._memory.group import PeerGroup
from .._memory.peer_memory import PeerMemory
from .._memory.probes import has_working_nvlinks
from ..comm import CommBackend, resolve_comm
from ..devices import DeviceLike, resolve_device
from .mapping import Mapping


@dataclass
class MnnvlConfig:
    """The communicator, and an optional coarser granularity than the driver's.

    `fabric_page_size` is accepted and has no effect: memory is allocated in granules.
    """

    comm_backend: CommBackend | None = None
    allocation_granularity: int = 0
    fabric_page_size: int = 1 << 29


def _tensor_parallel_comm(mapping: Mapping, given: CommBackend | None) -> CommBackend:
    comm = resolve_comm(mapping.world_size, given)
    if comm.Get_size() != mapping.tp_size and comm.Get_size() == mapping.world_size:
        comm = comm.Split(mapping.pp_rank * mapping.cp_size + mapping.cp_rank, mapping.tp_rank)
    if not hasattr(comm, "Get_size") or comm.Get_size() != mapping.tp_size:
        raise ValueError(
            f"the communicator must hold the {mapping.tp_size} ranks of the tensor-parallel "
            f"group, or all {mapping.world_size} and be able to Split"
        )
    return comm


class MnnvlMemory(PeerMemory):
    """`size` bytes on each rank of `mapping`'s tensor-parallel group. Collective.

    The communicator is `config`'s, else the one from `set_comm_from_config`, else
    torch.distributed's if that is initialised, else MPI's.
    """

    #: The process's communicator: the one that was set, else the launcher's that was used last.
    comm: ClassVar[CommBackend | None] = None
    # Those were not chosen by anyone, so they do not bind memory for another mapping.
    _found_comms: ClassVar[WeakValueDictionary[int, CommBackend]] = WeakValueDictionary()

    def __init__(
        self,
        mapping: Mapping,
        size: int,
        *,
        config: MnnvlConfig | None = None,
        device: DeviceLike = None,
    ) -> None:
        config = config or MnnvlConfig()
        if config.comm_backend is None:
            comm = self.get_comm(mapping)
        else:
            comm = _tensor_parallel_comm(mapping, config.comm_backend)
        self.mapping = mapping
        group = PeerGroup(comm, device=device)
        super().__init__(group, size, alignment=config.allocation_granularity or 1)

    @staticmethod
    def initialize() -> None:
        """Start the CUDA driver, if there is a GPU. Calling it is optional."""
        if resolve_device().type == "cuda":
            call("cuInit", 0)

    @staticmethod
    def supports_mnnvl() -> bool:
        """Whether the current GPU has peer-to-peer NVLinks and all are up. Never raises."""
        return has_working_nvlinks()

    @staticmethod
    def support_nvlink(need_all_up: bool = True) -> bool:
        """`supports_mnnvl`; without `need_all_up`, links that are down count too."""
        return has_working_nvlinks(need_all_up)

    @staticmethod
    def set_comm_from_config(mapping: Mapping, config: MnnvlConfig | None = None) -> None:
        """Set the communicator for the whole process. Prefer the constructor's `config=`."""
        given = config.comm_backend if config else None
        MnnvlMemory.comm = _tensor_parallel_comm(mapping, given)

    @staticmethod
    def get_comm(mapping: Mapping) -> CommBackend:
        """The communicator that memory for `mapping` uses when it is given no config."""
        chosen = MnnvlMemory.comm
        if chosen is not None and id(chosen) not in MnnvlMemory._found_comms:
            return _tensor_parallel_comm(mapping, chosen)
        found = _tensor_parallel_comm(mapping, None)
        MnnvlMemory._found_comms[id(found)] = MnnvlMemory.comm = found
        return found
