"""A CUDA driver for ranks that are threads, each standing for a process with a GPU of its own.

It keeps the rules that cuda.h documents for virtual memory, multicast and logical endpoints. A call
that breaks one, or that would block or be undefined, is recorded in `violations`. Allocations are
real shared memory, so ranks can read each other's writes.
"""

import contextvars
import ctypes
import itertools
import mmap
import os
import threading
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from cuda.bindings import driver as cu

from mnnvl_memory import devices
from mnnvl_memory._memory import address_ranges, hosts, release
from mnnvl_memory._memory import driver as _driver
from mnnvl_memory.domains import _find
from mnnvl_memory.local import run_ranks

GRANULE = 1 << 16
MULTICAST_GRANULE = 2 * GRANULE
POSIX_FD, FABRIC = 1, 8
TEARDOWN = {
    "cuMemRelease",
    "cuMemUnmap",
    "cuMemAddressFree",
    "cuMulticastUnbind",
    "cuLogicalEndpointUnbind",
    "cuLogicalEndpointDestroy",
    "cuLogicalEndpointIdRelease",
}
_MAP_FIXED = 0x10
_accepted_signatures = set()


class Refusal(Exception):
    """A call fails as the platform is set up, through no fault of the caller."""


def require(condition, rule):
    if not condition:
        raise AssertionError(rule)


@dataclass(eq=False)
class Allocation:
    size: int
    handle_type: int
    device: int | None  # None for a multicast object.
    team_size: int = 0
    team: set = field(default_factory=set)
    bound: dict = field(default_factory=dict)  # Of a multicast object: device -> Allocation.

    def __post_init__(self):
        self.file = os.memfd_create("fake-gpu-memory")
        os.ftruncate(self.file, self.size)
        self.inode = os.fstat(self.file).st_ino


@dataclass(eq=False)
class Endpoint:
    device: int
    size: int
    bound: tuple | None = None  # (Allocation, size)


@dataclass
class EndpointSlot:
    endpoint: Endpoint
    imported: bool
    queries: int = 0

    @property
    def ready(self):
        return self.queries >= 2  # Creation and import are asynchronous.


@dataclass
class Process:
    device: int
    host: int = 0
    clique: int = 7
    imex: bool = True
    writes_reach_peers: bool = True
    current_device: int = 0
    context: int | None = None
    initialized: bool = False
    synchronizations: int = 0
    calls: list = field(default_factory=list)  # Set-up calls only.
    failing_call: int | None = None
    refusals: dict = field(default_factory=dict)  # Function name -> statuses or exceptions to give.
    handles: dict = field(default_factory=dict)
    reservations: dict = field(default_factory=dict)
    mappings: dict = field(default_factory=dict)
    accessible: set = field(default_factory=set)
    ids: set = field(default_factory=set)
    endpoints: dict = field(default_factory=dict)


class FakeDriver:
    def __init__(self, monkeypatch):
        self._lock = threading.RLock()
        self._process = contextvars.ContextVar("process")  # Set-up's helper threads inherit it.
        self._real_driver_is_absent = not _driver_is_installed()
        self.processes = []
        self._allocations = []
        for name in dir(self):
            if name.startswith("cu") and hasattr(cu, name):  # Older bindings have no CFT.
                monkeypatch.setattr(cu, name, self._entry_point(name, getattr(cu, name)))
        for name, replacement in {
            "is_available": lambda: True,
            "device_count": lambda: len(self.processes),
            "current_device": lambda: self.process.current_device,
            "device": self._device_guard,
            "set_device": self._set_device,
            "synchronize": self._synchronize,
        }.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(release, "_abandoned", deque())  # Real memory may be waiting there.
        monkeypatch.setattr(hosts, "_host_identity", lambda: str(self.process.host))
        monkeypatch.setattr(
            address_ranges,
            "bytes_at",
            lambda address, size, _, owner: devices.bytes_at(
                address, size, torch.device("cpu"), owner
            ),
        )

    def boot(self, world_size, *, imex=True):
        """Start afresh. Rank 0 gets the last GPU, so that a rank is never mistaken for a device."""
        self.shut_down()
        self.processes = [Process(world_size - 1 - rank, imex=imex) for rank in range(world_size)]
        self.violations = []
        _find._known.clear()
        self.attributes = {}
        self.endpoint_limits = (GRANULE, 1 << 40)
        self._exports = {}
        self._numbers = itertools.count(1)

    def shut_down(self):
        while self._allocations:
            os.close(self._allocations.pop().file)

    def run(self, function):
        """Call `function(comm, device)` on every rank; then nothing may be broken or left over."""

        def rank_main(context):
            process = self.processes[context.rank]
            self._process.set(process)
            result = function(context.comm, torch.device("cuda", process.device))
            require(process.current_device == 0, "the caller's current device is kept")
            return result

        descriptors = self._foreign_descriptors()
        results = run_ranks(rank_main, len(self.processes), device="cpu", timeout_sec=20)
        assert self.violations == []
        assert self.held() == {}
        assert self._foreign_descriptors() <= descriptors
        return results

    def held(self):
        """How many of each resource all processes hold, leaving out the zeros."""
        kinds = ("handles", "reservations", "mappings", "ids", "endpoints")
        counts = {kind: sum(len(getattr(it, kind)) for it in self.processes) for kind in kinds}
        counts["multicast bindings"] = sum(len(it.bound) for it in self._allocations)
        return {kind: count for kind, count in counts.items() if count}

    @property
    def process(self):
        return self._process.get()

    def memory_behind_endpoint(self, id):
        slot = self.process.endpoints[id]
        require(slot.ready, "an endpoint is ready before it is used")
        return slot.endpoint.bound[0]

    def _foreign_descriptors(self):
        return len(os.listdir("/proc/self/fd")) - len(self._allocations)

    def _entry_point(self, name, binding):
        def entry_point(*args):
            with self._lock:
                try:
                    self._check_signature(name, binding, args)
                    self._maybe_refuse(name)
                    require(name == "cuInit" or self.process.initialized, "cuInit comes first")
                    result = getattr(self, name)(*args)
                except Refusal as refusal:
                    return refusal.args[0], None
                except (AssertionError, KeyError, TypeError) as violation:
                    self.violations.append(f"{name}: {violation!r}")
                    return cu.CUresult.CUDA_ERROR_INVALID_VALUE, None
            outputs = () if result is None else result if isinstance(result, tuple) else (result,)
            return cu.CUresult.CUDA_SUCCESS, *outputs

        return entry_point

    def _check_signature(self, name, binding, args):
        """The real binding raises TypeError for a bad argument before it looks for a driver."""
        signature = (name, *map(type, args))
        if self._real_driver_is_absent and signature not in _accepted_signatures:
            with suppress(RuntimeError):
                binding(*args)
            _accepted_signatures.add(signature)

    def _maybe_refuse(self, name):
        process = self.process
        if planned := process.refusals.get(name):
            outcome = planned.pop(0)
            raise outcome if isinstance(outcome, Exception) else Refusal(outcome)
        if name not in TEARDOWN:
            process.calls.append(name)
            if len(process.calls) - 1 == process.failing_call:
                raise Refusal(cu.CUresult.CUDA_ERROR_UNKNOWN)

    # What the package asks of torch.

    @contextmanager
    def _device_guard(self, device):
        process = self.process
        before = process.current_device, process.context
        process.current_device = device.index
        try:
            yield
        finally:
            process.current_device, process.context = before

    def _set_device(self, device):
        self.process.current_device = self.process.context = device.index

    def _synchronize(self, device):
        self.process.synchronizations += 1

    # Devices

    def cuInit(self, flags):
        self.process.initialized = True

    def cuDriverGetVersion(self):
        return 13050

    def cuDeviceGet(self, ordinal):
        return cu.CUdevice(ordinal)

    def cuDeviceGetUuid(self, device):
        return _uuid(int(device) + 1)

    def cuDeviceGetAttribute(self, attribute, device):
        name = attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        return self.attributes.get((name, int(device)), 1)

    def cuDeviceGetFabricClusterUuid(self, device):
        return _uuid(99)

    def cuDeviceGetCliqueCount(self, device):
        return len(cu.CUcliqueType)

    def cuDeviceGetCliqueInfo(self, count, device):
        cliques = [cu.CUcliqueInfo() for _ in range(count)]
        for clique, kind in zip(cliques, cu.CUcliqueType, strict=True):
            for_endpoints = kind == cu.CUcliqueType.CU_CLIQUE_TYPE_UNICAST_LOGICAL_ENDPOINT
            clique.type, clique.id = kind, self.process.clique if for_endpoints else 0
        return cliques, count

    # Virtual memory

    def _new_handle(self, allocation):
        require(self.process.context == self.process.device, "the device's context is current")
        number = next(self._numbers)
        self.process.handles[number] = allocation
        return cu.CUmemGenericAllocationHandle(number)

    def _allocate(self, allocation):
        self._allocations.append(allocation)
        self._require_imex(allocation.handle_type == FABRIC)
        return self._new_handle(allocation)

    def _require_imex(self, needed=True):
        if needed and not self.process.imex:
            raise Refusal(cu.CUresult.CUDA_ERROR_NOT_PERMITTED)

    def _export(self, thing, handle):
        handle.data = next(self._numbers).to_bytes(64)
        self._exports[handle.data] = thing
        return handle

    def cuMemGetAllocationGranularity(self, properties, option):
        return GRANULE

    def cuMemCreate(self, size, properties, flags):
        require(size > 0 and size % GRANULE == 0, "sizes are multiples of the granularity")
        require(properties.type.name.endswith("PINNED"), "memory is pinned")
        require(properties.location.type.name.endswith("TYPE_DEVICE"), "memory is on a device")
        require(properties.location.id == self.process.device, "memory is on the rank's device")
        handle_type = int(properties.requestedHandleTypes)
        return self._allocate(Allocation(size, handle_type, self.process.device))

    def cuMemRelease(self, handle):
        allocation = self.process.handles.pop(int(handle))
        for slot in self.process.endpoints.values():
            bound = not slot.imported and slot.endpoint.bound
            require(not bound or bound[0] is not allocation, "bound memory is not freed")
        require(self.process.device not in allocation.bound, "multicast is unbound first")

    def cuMemExportToShareableHandle(self, handle, handle_type, flags):
        allocation = self.process.handles[int(handle)]
        require(int(handle_type) == allocation.handle_type, "the type was asked for at creation")
        if allocation.handle_type == POSIX_FD:
            return os.dup(allocation.file)
        return self._export(allocation, cu.CUmemFabricHandle())

    def cuMemImportFromShareableHandle(self, shared, handle_type):
        if int(handle_type) == FABRIC:
            self._require_imex()
            allocation = self._exports[shared]
            alive = any(allocation in it.handles.values() for it in self.processes)
            require(alive, "the exporter keeps its handle until the import")
        else:
            allocation = {it.inode: it for it in self._allocations}[os.fstat(shared).st_ino]
        return self._new_handle(allocation)

    def cuMemAddressReserve(self, size, alignment, address, flags):
        require(size % GRANULE == 0, "sizes are multiples of the granularity")
        require(alignment & (alignment - 1) == 0, "an alignment is a power of two")
        pages = mmap.mmap(-1, size + 2 * alignment, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        base = (start // alignment + 1 | 1) * alignment  # No better aligned than was asked for.
        self.process.reservations[base] = size, pages
        return cu.CUdeviceptr(base)

    def cuMemAddressFree(self, base, size):
        require(not any(0 <= it - base < size for it in self.process.mappings), "unmap first")
        require(self.process.reservations.pop(base)[0] == size, "free the whole reservation")

    def cuMemMap(self, address, size, offset, handle, flags):
        process = self.process
        allocation = process.handles[int(handle)]
        reserved = process.reservations.items()
        require(
            any(base <= address <= base + length - size for base, (length, _) in reserved),
            "the addresses are reserved",
        )
        require(address not in process.mappings, "the addresses are free")
        require(offset == 0 and size == allocation.size, "the whole allocation is mapped")
        granule = MULTICAST_GRANULE if allocation.team_size else GRANULE
        require(address % granule == 0, "addresses are multiples of the granularity")
        require(len(allocation.team) == allocation.team_size, "blocks until the team is complete")
        process.mappings[address] = allocation

    def cuMemSetAccess(self, address, size, descriptions, count):
        allocation = self.process.mappings[address]
        (access,) = descriptions
        require(size == allocation.size and count == 1, "access covers the mapping")
        require(access.location.id == self.process.device, "access is for the rank's device")
        require(access.flags.name.endswith("READWRITE"), "access is for reading and writing")
        _mmap(address, size, mmap.MAP_SHARED, allocation.file)

    def cuMemUnmap(self, address, size):
        require(self.process.mappings.pop(address).size == size, "unmap whole mappings")
        _mmap(address, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)

    def _allocation_at(self, address, size):
        for base, allocation in self.process.mappings.items():
            if base <= address <= base + allocation.size - size:
                require(self.process.context == self.process.device, "the context is current")
                return allocation
        raise AssertionError("only mapped memory is touched")

    def cuMemsetD32(self, address, value, count):
        is_own = self._allocation_at(address, 4 * count).device == self.process.device
        if is_own or self.process.writes_reach_peers:
            (ctypes.c_uint32 * count).from_address(address)[:] = [value] * count

    def cuMemcpyDtoH(self, target, address, size):
        self._allocation_at(address, size)
        ctypes.memmove(target, address, size)

    def cuStreamSynchronize(self, stream):
        pass

    # Multicast

    def cuMulticastGetGranularity(self, properties, option):
        return MULTICAST_GRANULE if option.name.endswith("MINIMUM") else 1 << 29

    def cuMulticastCreate(self, properties):
        require(properties.size % MULTICAST_GRANULE == 0, "sizes are multiples of the granularity")
        return self._allocate(
            Allocation(properties.size, properties.handleTypes, None, properties.numDevices)
        )

    def cuMulticastAddDevice(self, handle, device):
        multicast = self.process.handles[int(handle)]
        require(int(device) not in multicast.team, "a device joins once")
        multicast.team.add(int(device))

    def cuMulticastBindMem(self, handle, offset, memory, memory_offset, size, flags):
        multicast, allocation = (self.process.handles[int(it)] for it in (handle, memory))
        require(len(multicast.team) == multicast.team_size, "blocks until the team is complete")
        require(allocation.device == self.process.device, "a rank binds its own memory")
        require((offset, memory_offset) == (0, 0), "all ranks bind at one offset")
        require(size == multicast.size <= allocation.size, "the memory covers the object")
        multicast.bound[allocation.device] = allocation

    def cuMulticastUnbind(self, handle, device, offset, size):
        multicast = self.process.handles[int(handle)]
        require((offset, size) == (0, multicast.size), "unbind repeats the bound range")
        del multicast.bound[int(device)]

    # Logical endpoints

    def _occupy(self, id, slot):
        require(id in self.process.ids, "the ID is reserved")
        require(id not in self.process.endpoints, "the ID is unused")
        self.process.endpoints[id] = slot

    def cuLogicalEndpointIdReserve(self, count):
        base = max(self.process.ids, default=-1) + 1  # The first is 0.
        self.process.ids.update(range(base, base + count))
        return cu.CUlogicalEndpointId(base)

    def cuLogicalEndpointIdRelease(self, base, count):
        for id in range(base, base + count):
            require(id not in self.process.endpoints, "a live ID is not released")
            self.process.ids.remove(id)

    def cuLogicalEndpointGetLimits(self, properties):
        return tuple(map(cu.cuuint64_t, self.endpoint_limits))

    def cuLogicalEndpointCreate(self, id, properties):
        alignment, largest = self.endpoint_limits
        require(properties.type.name.endswith("UNICAST"), "the endpoint is unicast")
        require(int(properties.unicast.device) == self.process.device, "a rank owns its endpoint")
        require(properties.size % alignment == 0 and properties.size <= largest, "limits hold")
        require(properties.ipcHandleTypes == properties.flags == 1, "shareable, with counted ops")
        self._require_imex()
        self._occupy(id, EndpointSlot(Endpoint(self.process.device, properties.size), False))

    def cuLogicalEndpointQuery(self, first, count):
        slots = [self.process.endpoints[id] for id in range(first, first + count)]
        for slot in slots:
            slot.queries += 1
        return int(all(slot.ready for slot in slots))

    def cuLogicalEndpointBindMem(self, id, device, offset, memory, memory_offset, size, flags):
        slot, allocation = self.process.endpoints[id], self.process.handles[int(memory)]
        require(slot.ready, "bind follows a ready query")
        require(not slot.imported, "an import cannot be bound")
        require(int(device) == slot.endpoint.device == allocation.device, "the owner's memory")
        require(allocation.handle_type == FABRIC, "a shared endpoint binds FABRIC memory")
        require((offset, memory_offset) == (0, 0), "offsets are those of the memory")
        require(size % self.endpoint_limits[0] == 0, "sizes are multiples of the alignment")
        require(size <= min(slot.endpoint.size, allocation.size), "the binding fits")
        slot.endpoint.bound = allocation, size

    def cuLogicalEndpointUnbind(self, id, device, offset, size):
        endpoint = self.process.endpoints[id].endpoint
        require((offset, size) == (0, endpoint.bound[1]), "unbind covers whole bindings")
        endpoint.bound = None

    def cuLogicalEndpointExport(self, id, handle_type):
        return self._export(self.process.endpoints[id].endpoint, cu.CUlogicalEndpointFabricHandle())

    def cuLogicalEndpointImport(self, id, shared, handle_type):
        self._require_imex()
        self._occupy(id, EndpointSlot(self._exports[shared], True))

    def cuLogicalEndpointDestroy(self, id):
        slot = self.process.endpoints.pop(id)
        if not slot.imported:
            slot.endpoint.bound = None


def _driver_is_installed():
    try:
        _driver.call("cuDriverGetVersion")
    except RuntimeError:
        return False
    return True


def _uuid(number):
    value = cu.CUuuid()
    ctypes.memmove(value.getPtr(), number.to_bytes(16), 16)
    return value


def _mmap(address, size, flags, file):
    access = mmap.PROT_READ | mmap.PROT_WRITE
    mapped = address_ranges._libc_mmap()(address, size, access, flags | _MAP_FIXED, file, 0)
    require(mapped == address, "the fake could map memory")
