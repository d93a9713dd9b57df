"""Memory that every rank can address, and the means to use it.

The top level holds what applications use. The submodules, such as `workspace`, `votes`, `faults`
and `kernels`, are for code that builds collectives on it.
"""

from ._errors import (
    BuildError,
    InvalidSetupError,
    PeerMismatchError,
    PeerTimeoutError,
    SetupError,
    TransferError,
)
from ._flashinfer.mapping import Mapping
from ._flashinfer.mnnvl import MnnvlConfig, MnnvlMemory
from ._flashinfer.symmetric import SIGNAL_PAD_SIZE, McastGPUBuffer, SymmDeviceMemory
from ._memory.driver import checkCudaErrors
from ._memory.group import NoSharedMemoryError, PeerGroup
from ._memory.handles import HandleType
from ._memory.hosts import spans_hosts
from ._memory.links import Link, find_links
from ._memory.multicast import MulticastMemory
from ._memory.peer_memory import PeerMemory, remap_mnnvl_memory, unmap_mnnvl_memory
from ._memory.probes import (
    all_ranks_support_mnnvl,
    is_mnnvl_fabric_supported,
    is_multicast_supported,
)
from .comm import CommBackend, MPIBackend, MpiComm, ThreadBackend, TorchDistBackend
from .devices import create_tensor_from_cuda_memory
from .votes import all_ranks_agree, create_on_all_ranks

__all__ = [
    "SIGNAL_PAD_SIZE",
    "BuildError",
    "CommBackend",
    "HandleType",
    "InvalidSetupError",
    "Link",
    "MPIBackend",
    "Mapping",
    "McastGPUBuffer",
    "MnnvlConfig",
    "MnnvlMemory",
    "MpiComm",
    "MulticastMemory",
    "NoSharedMemoryError",
    "PeerGroup",
    "PeerMemory",
    "PeerMismatchError",
    "PeerTimeoutError",
    "SetupError",
    "SymmDeviceMemory",
    "ThreadBackend",
    "TorchDistBackend",
    "TransferError",
    "all_ranks_agree",
    "all_ranks_support_mnnvl",
    "checkCudaErrors",
    "create_on_all_ranks",
    "create_tensor_from_cuda_memory",
    "find_links",
    "is_mnnvl_fabric_supported",
    "is_multicast_supported",
    "remap_mnnvl_memory",
    "spans_hosts",
    "unmap_mnnvl_memory",
]
