"""What `mnnvl-memory doctor` checks. Wherever it can, it proves a feature by using it."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from rich.table import Table
from rich.text import Text

from .._errors import BuildError, SetupError
from .._identity import ranks_text
from .._memory import descriptors, driver, handles, probes
from .._memory.group import PeerGroup
from .._memory.handles import HandleType
from .._memory.hosts import spans_hosts, spans_machines
from .._memory.links import Link, Links, find_links, pairs_joined_by
from .._memory.multicast import MulticastMemory
from .._memory.peer_memory import PeerMemory
from ..comm import CommBackend
from ..commands import own_domain
from ..devices import DeviceLike, resolve_device
from ..domains import Domains, find_domains
from ..endpoints import Endpoints
from ..kernels import architecture_of
from ..kernels._nvcc import OLDEST_NVCC, find_nvcc, require_driver_runs
from ..local import RankContext
from ..votes import _ranks_by_value, gather, vote
from .network import NETWORK_REMEDY, describe_domains, joins_machines, try_network
from .trial import run_trial

_IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")
_TRIAL_BYTES = 4096
_CFT_NVCC = (13, 4)
_MEMORY_CHECK = "shared memory"
_KERNEL_CHECK = "kernel"
_NETWORK_CHECK = "network"
_FABRIC_CHECKS = ("IMEX channel", "fabric clique", "FABRIC handles")
_FOR_FABRICS = "Needed for CFT, and for hosts that NVLink joins, as in an NVL72"
_NO_FABRIC = "Not needed here: no NVLink joins these hosts, so the network does. Only CFT needs it."
_CUDA_EXTRA = "Run `pip install 'mnnvl-memory[cuda]'`"
_NEEDS_TWO_GPUS = "Run the doctor with a rank on each of two or more GPUs."
_REMEDIES = {
    "driver": "Install NVIDIA driver 580 or later. Give a container its GPUs with `--gpus all`.",
    "GPU": "Use SM90 or later with a CUDA build of torch. Without a GPU, ranks run on the CPU.",
    "compiler": f"{_CUDA_EXTRA} and install g++, or bring a cache from `mnnvl-memory build`.",
    _KERNEL_CHECK: "Needed on GPUs: see driver, GPU and compiler.",
    "NVLink pairs": "Keep each domain within GPUs that NVLink joins: see `nvidia-smi topo -m`.",
    "NVLink": "See `nvidia-smi nvlink --status`. Without NVLink, peers are reached over PCIe.",
    "IMEX channel": (
        f"{_FOR_FABRICS}: create {_IMEX_CHANNELS}/channel0, pass it into the container, "
        "and run nvidia-imex on every host."
    ),
    "fabric clique": (
        f"{_FOR_FABRICS}: keep the job in one NVLink partition. "
        "`nvidia-smi -q` shows each GPU's under Fabric."
    ),
    "FABRIC handles": f"{_FOR_FABRICS}: see IMEX channel and fabric clique.",
    "POSIX_FD handles": (
        "Needed on one host without FABRIC handles: ranks must share a network namespace or "
        "TMPDIR, and their GPUs need peer access."
    ),
    _MEMORY_CHECK: "GPU ranks need one of the two handle types. CPU ranks need one host.",
    _NETWORK_CHECK: NETWORK_REMEDY,
    "multicast": "Optional: needs one GPU per rank, an NVSwitch and a running fabric manager.",
    "CFT endpoints": (
        "Optional: needs SM100 or later, FABRIC handles, and a driver and cuda-bindings for CUDA "
        "13.4 or later."
    ),
    "CFT compiler": f"Optional. {_CUDA_EXTRA}.",
}


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["yes", "no", "untested"]
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class Report:
    ranks: int
    device: str
    spans_hosts: bool
    #: The ranks of each NVLink domain.
    domains: tuple[tuple[int, ...], ...]
    usable: bool
    checks: list[Check]


def default_ranks(device: DeviceLike) -> int:
    """Without a launcher: a rank on each GPU, and at least two, so that memory is really shared."""
    any_gpu = resolve_device(device).type == "cuda" and device in (None, "cuda")
    return max(torch.cuda.device_count() if any_gpu else 0, 2)


def _gpu_index(device: torch.device) -> int:
    if device.type != "cuda":
        raise RuntimeError("the ranks run on the CPU")
    return device.index


def _describe_driver() -> str:
    try:
        version = int(driver.call("cuDriverGetVersion"))
    except driver.DriverError:
        raise
    except RuntimeError:  # Its text lists every folder that was searched.
        raise RuntimeError("libcuda.so.1 cannot be loaded") from None
    driver.call("cuInit", 0)
    return f"for CUDA {version // 1000}.{version % 1000 // 10}"


def _describe_gpu(device: torch.device) -> str:
    if device.type != "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} finds no GPU")
    return f"{torch.cuda.get_device_name(_gpu_index(device))}, {architecture_of(device)}"


def _try_compiler(minimum: tuple[int, int], device: torch.device) -> str:
    architecture = architecture_of(device) if device.type == "cuda" else "sm_90a"
    try:
        nvcc = find_nvcc(minimum, architecture)
    except BuildError as error:
        raise RuntimeError(str(error).partition(": run")[0]) from None  # Less the remedy.
    require_driver_runs(nvcc.version[0])
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text("__global__ void trial() {}\n")
        command = [str(nvcc.path), f"-arch={architecture}", "-cubin", source.name]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{nvcc.path} fails: {(result.stderr + result.stdout).strip()}")
    return "nvcc {}.{} at {}".format(*nvcc.version, nvcc.path)


def _try_kernel(device: torch.device) -> str:
    _gpu_index(device)
    run_trial(device)
    return f"loaded and ran on {architecture_of(device)}"


def _describe_nvlinks(device: torch.device) -> str:
    states = probes.nvlink_states(_gpu_index(device))
    if not states:
        raise RuntimeError("the GPU has no NVLink in use")
    if not all(states):
        raise RuntimeError(f"only {sum(states)} of {len(states)} links are up")
    return f"{len(states)} links, all up"


def _describe_imex() -> str:
    channels = sorted(_IMEX_CHANNELS.glob("channel*"))
    if not channels:
        raise RuntimeError(f"there is no channel in {_IMEX_CHANNELS}")
    if usable := [it.name for it in channels if os.access(it, os.R_OK)]:
        return ", ".join(usable)
    raise RuntimeError(f"this user may open no channel in {_IMEX_CHANNELS}")


def _describe_clique(device: torch.device) -> str:
    clique = probes.fabric_clique(_gpu_index(device))
    return f"clique {clique.id} of cluster {clique.cluster}"


def _ask_each_rank(
    comm: CommBackend, name: str, probe: Callable[[], str], *, must_match: bool = False
) -> Check:
    try:
        answer = True, probe()
    except Exception as error:
        answer = False, str(error) or type(error).__name__
    answers = comm.allgather(answer)
    holders = _ranks_by_value({rank: text for rank, (_, text) in enumerate(answers)})
    agreed = len(holders) == 1
    detail = answer[1] if agreed else "; ".join(f"{who}: {it}" for it, who in holders.items())
    if all(passed for passed, _ in answers) and (agreed or not must_match):
        return Check(name, "yes", detail)
    return Check(name, "no", detail, _REMEDIES[name])


def _try_together(name: str, trial: Callable[[], str]) -> Check:
    try:
        return Check(name, "yes", trial())
    except SetupError as error:
        return Check(name, "no", error.reason, _REMEDIES[name])


def _require_gpus(device: torch.device) -> None:
    if device.type != "cuda":
        raise SetupError("the ranks run on the CPU")


def _try_handles(comm: CommBackend, device: torch.device, handle_type: HandleType) -> str:
    if handle_type is HandleType.POSIX_FD and spans_machines(comm):
        raise SetupError("the ranks span hosts")
    if handle_type is HandleType.POSIX_FD and device.type == "cpu":
        descriptors.prove(comm)
        return "passed between all ranks"
    _require_gpus(device)
    handles.prove(comm, device, handle_type)
    return "created, exported, imported and mapped"


def _try_memory(comm: CommBackend, device: torch.device) -> str:
    group = PeerGroup(comm, device=device)
    # Fresh values, so that stale memory cannot pass.
    marks = gather(comm, "choosing a mark", lambda: int.from_bytes(os.urandom(7)))
    with closing(PeerMemory(group, group.size * torch.int64.itemsize)) as memory:

        def write() -> None:
            memory.as_torch_strided_tensor(torch.int64)[:, group.rank] = marks[group.rank]
            driver.synchronize(memory.device)

        def read() -> None:
            seen = memory.as_torch_strided_tensor(torch.int64)[group.rank].tolist()
            if lost := [peer for peer, mark in enumerate(marks) if seen[peer] != mark]:
                raise RuntimeError(f"the writes of ranks {lost} did not arrive")

        vote(comm, "writing to the peers", write)
        vote(comm, "reading what the peers wrote", read)
    means = f"{group.handle_type.name} handles" if device.type == "cuda" else "host memory"
    return f"every rank wrote to every rank, through {means}"


def check_pairs(comm: CommBackend, device: torch.device, within: Domains | None = None) -> Check:
    """Of all pairs, or of those `within` a domain."""
    name = "NVLink pairs"
    try:
        _require_gpus(device)
        links = find_links(comm, device)
    except SetupError as error:
        return Check(name, "no", error.reason, _REMEDIES[name])
    if within is not None:
        links = _inside(within, links)
    lacking = [
        f"{pairs} are joined by {kind.value} only"
        for kind in (Link.PCIE, Link.NETWORK)
        if (pairs := pairs_joined_by(links, kind))
    ]
    if lacking:
        return Check(name, "no", "; ".join(lacking), _REMEDIES[name])
    if pairs := pairs_joined_by(links, Link.UNKNOWN):
        return Check(name, "untested", f"NVML does not say what joins {pairs}", _REMEDIES[name])
    where = " of a domain" * (within is not None)
    if not pairs_joined_by(links, Link.NVLINK):
        return Check(name, "untested", f"all ranks{where} share one GPU", _NEEDS_TWO_GPUS)
    return Check(name, "yes", f"NVLink joins every pair of GPUs{where}")


def _inside(domains: Domains, links: Links) -> Links:
    home = {rank: members for members in domains.members for rank in members}
    return tuple(
        tuple(link if b in home[a] else Link.LOCAL for b, link in enumerate(row))
        for a, row in enumerate(links)
    )


def _try_multicast(comm: CommBackend, device: torch.device) -> str:
    _require_gpus(device)
    MulticastMemory(PeerGroup(comm, device=device), _TRIAL_BYTES).close()
    return "created, bound and mapped"


def _try_endpoints(comm: CommBackend, device: torch.device) -> str:
    _require_gpus(device)
    with closing(PeerMemory(PeerGroup(comm, device=device), _TRIAL_BYTES)) as memory:
        Endpoints(memory)
    return "created, bound and imported"


def check_sharing(comm: CommBackend, device: torch.device) -> list[Check]:
    """The checks that the ranks make together."""
    fabric, descriptors = HandleType.FABRIC, HandleType.POSIX_FD
    if (
        comm.Get_size() == 1
        and device.type == "cuda"
        and probes.is_multicast_supported(device.index)
    ):
        detail = "offered, but one rank cannot try it"
        multicast = Check("multicast", "untested", detail, _NEEDS_TWO_GPUS)
    else:
        multicast = _try_together("multicast", lambda: _try_multicast(comm, device))
    return [
        _try_together("FABRIC handles", lambda: _try_handles(comm, device, fabric)),
        _try_together("POSIX_FD handles", lambda: _try_handles(comm, device, descriptors)),
        _try_together(_MEMORY_CHECK, lambda: _try_memory(comm, device)),
        multicast,
        _try_together("CFT endpoints", lambda: _try_endpoints(comm, device)),
    ]


def _of_all_domains(comm: CommBackend, domains: Domains, own: Check) -> Check:
    everyone: list[Check] = comm.allgather(own)
    checks = {members: everyone[members[0]] for members in domains.members}
    members = min(checks, key=lambda it: ("no", "untested", "yes").index(checks[it].status))
    where = "each domain" if len(set(everyone)) == 1 else f"the domain of {ranks_text(members)}"
    return replace(checks[members], detail=f"in {where}: {checks[members].detail}")


def examine(context: RankContext) -> Report:
    """Run every check. Collective; all ranks get the same report."""
    comm, device = context.comm, context.device
    domains, domain = find_domains(comm, device), own_domain(context)
    links, is_split = find_links(comm, device), domain is not context
    sharing = check_sharing(domain.comm, device)
    if is_split:
        sharing = [_of_all_domains(comm, domains, it) for it in sharing]
        sharing.append(_try_together(_NETWORK_CHECK, lambda: try_network(comm, device, domains)))
    detail, remedy = describe_domains(domains, links)
    checks = [
        _ask_each_rank(comm, "driver", _describe_driver),
        _ask_each_rank(comm, "GPU", lambda: _describe_gpu(device)),
        _ask_each_rank(comm, "compiler", lambda: _try_compiler(OLDEST_NVCC, device)),
        _ask_each_rank(comm, _KERNEL_CHECK, lambda: _try_kernel(device)),
        _ask_each_rank(comm, "NVLink", lambda: _describe_nvlinks(device)),
        Check("NVLink domains", "no" if remedy else "yes", detail, remedy),
        check_pairs(comm, device, domains if is_split else None),
        _ask_each_rank(comm, "IMEX channel", _describe_imex),
        _ask_each_rank(
            comm, "fabric clique", lambda: _describe_clique(device), must_match=not is_split
        ),
        *sharing,
        _ask_each_rank(comm, "CFT compiler", lambda: _try_compiler(_CFT_NVCC, device)),
    ]
    if spans_machines(comm) and not joins_machines(comm, links):
        checks = [
            replace(it, remedy=_NO_FABRIC) if it.name in _FABRIC_CHECKS and it.remedy else it
            for it in checks
        ]
    needed = {_MEMORY_CHECK, _NETWORK_CHECK, *[_KERNEL_CHECK] * (device.type == "cuda")}
    usable = all(it.status == "yes" for it in checks if it.name in needed)
    return Report(
        context.world_size, device.type, spans_hosts(comm), domains.members, usable, checks
    )


def as_table(report: Report) -> Table:
    ranks = f"{report.ranks} {report.device} rank{'s' * (report.ranks > 1)}"
    title = f"{ranks} on {'several hosts' if report.spans_hosts else 'one host'}"
    table = Table("Check", "Works", title=title, title_justify="left")
    table.add_column("Detail", overflow="fold")
    colours = {"yes": "green", "no": "red", "untested": "yellow"}
    for check in report.checks:
        detail = Text(check.detail)
        if check.remedy:
            detail.append(f"\n{check.remedy}", style="dim")
        table.add_row(check.name, Text(check.status, style=colours[check.status]), detail)
    return table
