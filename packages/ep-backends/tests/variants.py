"""The backends and protocols under test, and the test-only kernels that they need."""

import ctypes
import dataclasses
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ep_backends
from ep_backends._backends.one_sided import rounds
from mnnvl_memory.kernels import KernelLibrary, LoadedKernels, architecture_of
from moe_a2a import two_sided
from moe_a2a.one_sided import _cft_setup, _kernels
from moe_a2a.one_sided._kernels import CFT, GENERAL, Geometry

TIMEOUT_SEC = 15
_STAND_INS = Path(__file__).with_name("stand_ins")
_PRODUCT_SOURCES = GENERAL.sources[0].parent
CFT_STAND_IN = KernelLibrary(
    "moe_a2a_cft_stand_in",
    CFT.sources,
    defines={"MOE_A2A_FABRIC_STAND_IN": 1},
    include_dirs=[_STAND_INS],
)
INTERFERENCE = KernelLibrary(
    "interference",
    [GENERAL.sources[0], _STAND_INS / "interference.cu"],
    include_dirs=[_PRODUCT_SOURCES],
)
_ALL_SHARED_BYTES = 227 << 10
FAILING_ENDPOINT = 0xBAD
# Cake is compiled for these, and falls back on the general kernels for other shapes.
CAKE_GEOMETRIES = [Geometry(ranks, 8, 14336, 14336) for ranks in (4, 8)]

_ONE_SIDED = {
    "auto": {},
    "fence": {"sync_protocol": "fence"},
    "sentinel": {"sync_protocol": "sentinel"},
    "cft": {"cft": True},
    "mixed": {
        "sentinel_max_tokens": 16,
        "cft_max_tokens_for_dispatch": 2,
        "cft_max_tokens_for_combine": 5,
    },
}


def every(variants):
    return pytest.mark.parametrize(("variant", "device"), variants)


def on(device, *names):
    marks = [pytest.mark.gpu] * (device == "cuda")
    return [pytest.param(name, device, marks=marks, id=f"{name}-{device}") for name in names]


#: The host has one implementation, whatever protocol is asked for.
ONE_SIDED = on("cpu", "auto", "cake") + on("cuda", "fence", "sentinel", "cft", "mixed", "cake")
PROTOCOLS = on("cpu", "auto") + on("cuda", "fence", "sentinel", "cft")
DEFAULT = on("cpu", "auto") + on("cuda", "auto")
#: Two-tier backends by their domains and the ranks of each.
TIERS = on("cpu", "2x2") + [
    pytest.param(*it.values, marks=pytest.mark.slow, id=it.id) for it in on("cpu", "3x2", "2x3")
]
TIERS += on("cuda", "2x2", "2x4")
PEER_MEMORY = ONE_SIDED + on("cpu", "two_sided") + on("cuda", "two_sided")


def tiers_of(variant):
    """The domains of a two-tier variant, and the ranks of each; None for another."""
    return tuple(map(int, variant.split("x"))) if variant[0].isdigit() else None


def libraries():
    exact = [geometry.library() for geometry in CAKE_GEOMETRIES]
    return [GENERAL, *two_sided.kernel_libraries(), CFT_STAND_IN, INTERFERENCE, *exact]


def prepare(monkeypatch, variant, device, *, first_endpoint=0):
    """Build what `variant` needs, and put the stand-in in the place of CFT if it uses that."""
    if tiers := tiers_of(variant):
        monkeypatch.setenv("MNNVL_DOMAIN_SIZE", str(tiers[1]))
    if device != "cuda":
        return
    if variant == "cake":
        for library in libraries():
            library.build(architecture_of(torch.device(device)))
        monkeypatch.setenv("MNNVL_NO_COMPILE", "1")
    if variant in ("cft", "mixed"):
        endpoints = SimpleNamespace(base_id=first_endpoint, close=lambda: None)
        monkeypatch.setattr(_kernels, "CFT", CFT_STAND_IN)
        monkeypatch.setattr(rounds, "may_have_cft", lambda group: True)
        monkeypatch.setattr(_cft_setup, "create_endpoints", lambda memory: endpoints)


def create(context, variant, params, **settings):
    """A backend of `variant`. Settings that it does not have are dropped."""
    kind = {
        "cake": ep_backends.CakeAlltoAllConfig,
        "two_sided": ep_backends.NVLinkTwoSidedConfig,
        "torch_distributed": ep_backends.TorchDistributedConfig,
    }.get(variant, ep_backends.NVLinkOneSidedConfig)
    kind = ep_backends.TwoTierConfig if tiers_of(variant) else kind
    settings = {"timeout_sec": TIMEOUT_SEC, **_ONE_SIDED.get(variant, {}), **settings}
    if context.process_group is None:
        settings["comm_backend"] = context.comm
    known = {field.name for field in dataclasses.fields(kind)}
    config = kind(**{name: value for name, value in settings.items() if name in known})
    bootstrap = ep_backends.BootstrapConfig(
        context.world_size, context.rank, process_group=context.process_group, device=context.device
    )
    backend = ep_backends.create_communication(bootstrap, params, config)
    if tiers_of(variant):
        reserve_memory(context.device)
    return backend


def reserve_memory(device):
    """For calls that allocate, since a cudaMalloc can block behind a peer's waiting kernel."""
    if device.type == "cuda":
        sizes = [1 << 19] * 32 + [1 << 26]
        [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]


class _LateCopy(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        ("target", ctypes.c_void_p),
        ("words", ctypes.c_int64),
        ("delay_ns", ctypes.c_uint64),
    )


class Interference:
    def __init__(self, device):
        self._kernels = LoadedKernels(INTERFERENCE, device, max_shared_bytes=_ALL_SHARED_BYTES)

    def copy_late(self, target, source, delay_us):
        """A producer that lets the next kernel start, and writes `delay_us` later."""
        args = _LateCopy(source.data_ptr(), target.data_ptr(), source.nbytes // 4, delay_us * 1000)
        self._kernels.bind("late_copy", args, 1, 256, 0, True)()

    def hold_sms(self, count, delay_us):
        """Take `count` whole SMs, and leave the others empty."""
        args = _LateCopy(delay_ns=delay_us * 1000)
        self._kernels.launch("late_copy", args, count, 1024, _ALL_SHARED_BYTES)
