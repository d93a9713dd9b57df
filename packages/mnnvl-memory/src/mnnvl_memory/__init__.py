"""Memory that every rank can address, and the means to use it.

The top level holds what applications use. The submodules `devices`, `endpoints`, `faults`,
`formats`, `host_signals`, `kernels`, `local`, `timing` and `votes` are for code that builds
collectives on it.
"""

from ._driver import checkCudaErrors
from ._handles import HandleType
from ._probes import all_ranks_support_mnnvl, is_mnnvl_fabric_supported, is_multicast_supported
from .comm import CommBackend, MPIBackend, ThreadBackend, TorchDistBackend
from .devices import create_tensor_from_cuda_memory
from .errors import BuildError, PeerMismatchError, PeerTimeoutError, SetupError, TransferError
from .group import NoSharedMemoryError, PeerGroup, spans_hosts
from .mapping import Mapping
from .mnnvl import MnnvlConfig, MnnvlMemory
from .multicast import MulticastMemory
from .peer_memory import PeerMemory, remap_mnnvl_memory, unmap_mnnvl_memory
from .symmetric import McastGPUBuffer, SymmDeviceMemory
from .votes import all_ranks_agree, create_on_all_ranks

__all__ = [
    "BuildError",
    "CommBackend",
    "HandleType",
    "MPIBackend",
    "Mapping",
    "McastGPUBuffer",
    "MnnvlConfig",
    "MnnvlMemory",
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
    "is_mnnvl_fabric_supported",
    "is_multicast_supported",
    "remap_mnnvl_memory",
    "spans_hosts",
    "unmap_mnnvl_memory",
]
