"""Memory that every rank can address, and the means to use it.

The top level holds what applications use. The submodules `faults`, `formats`, `host_signals`,
`kernels`, `local`, `timing`, `devices` and `votes` are for code that builds collectives on it.
"""

from ._driver import checkCudaErrors
from ._handles import HandleType
from .comm import CommBackend, MPIBackend, ThreadBackend, TorchDistBackend
from .devices import create_tensor_from_cuda_memory
from .errors import BuildError, PeerMismatchError, PeerTimeoutError, SetupError, TransferError
from .group import NoSharedMemoryError, PeerGroup, spans_hosts
from .mapping import Mapping
from .mnnvl import MnnvlConfig, MnnvlMemory
from .peer_memory import PeerMemory, remap_mnnvl_memory, unmap_mnnvl_memory
from .votes import all_ranks_agree, create_on_all_ranks

__all__ = [
    "BuildError",
    "CommBackend",
    "HandleType",
    "MPIBackend",
    "Mapping",
    "MnnvlConfig",
    "MnnvlMemory",
    "NoSharedMemoryError",
    "PeerGroup",
    "PeerMemory",
    "PeerMismatchError",
    "PeerTimeoutError",
    "SetupError",
    "ThreadBackend",
    "TorchDistBackend",
    "TransferError",
    "all_ranks_agree",
    "checkCudaErrors",
    "create_on_all_ranks",
    "create_tensor_from_cuda_memory",
    "remap_mnnvl_memory",
    "spans_hosts",
    "unmap_mnnvl_memory",
]
