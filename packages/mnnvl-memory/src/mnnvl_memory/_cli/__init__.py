"""The `mnnvl-memory` command."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from .. import _status
from .._errors import BuildError
from ..commands import (
    CommandLine,
    DeviceOption,
    JsonOption,
    RanksOption,
    console,
    print_json,
    run_on_ranks,
)
from ..domains import RAIL
from ..kernels import ARCHITECTURES, KernelLibrary, cache_directory
from ..kernels._nvcc import OLDEST_NVCC, find_nvcc
from . import doctor as _doctor
from .status import as_table, merge, summarise
from .trial import TRIAL

_KERNELS_GROUP = "mnnvl_memory.kernels"
_DOCTOR_FORMAT_VERSION = 1
_PidsOption = Annotated[
    list[int] | None, typer.Option("--pid", help="Read this process only; may be repeated.")
]

app = CommandLine(
    help="Check a machine for NVLink communication, build kernels, and find a stuck or slow rank."
)


@app.command()
def doctor(
    ranks: RanksOption = None, device: DeviceOption = None, json: JsonOption = False
) -> None:
    """Say what works here and, for what does not, why and what to do.

    Run it under torchrun or mpiexec to check a whole job. It exits with 1 if the ranks cannot
    share memory, or a GPU cannot run a kernel.
    """
    default_ranks = _doctor.default_ranks(device)
    report, *_ = run_on_ranks(
        _doctor.examine, ranks=ranks, default_ranks=default_ranks, device=device
    )
    if json:
        print_json(report, version=_DOCTOR_FORMAT_VERSION)
    else:
        console().print(_doctor.as_table(report))
    if not report.usable:
        raise typer.Exit(1)


@app.command()
def status(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Outputs of `status --json` to merge, instead of reading this host."),
    ] = None,
    pids: _PidsOption = None,
    json: JsonOption = False,
) -> None:
    """Show the rounds and waits of your ranks on this host, and name one that is stuck or slow."""
    if files and pids:
        raise typer.BadParameter("give files or --pid, not both")
    report = merge(files) if files else _status.read_host(pids or ())
    summary = summarise(report)
    if json:
        print_json({**report, **summary}, version=_status.VERSION)
        return
    if report["workspaces"]:
        console().print(as_table(report))
    console().print(summary["conclusion"], markup=False, emoji=False, soft_wrap=True)


@app.command()
def metrics(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 9480,
    address: Annotated[
        str, typer.Option(help="Where to listen. Whoever can reach it can read the counters.")
    ] = "127.0.0.1",
    pids: _PidsOption = None,
) -> None:
    """Serve the counters of your ranks on this host to Prometheus, until it is ended."""
    if not address.strip():
        raise typer.BadParameter("--address is empty: 0.0.0.0 stands for every interface")
    if importlib.util.find_spec("prometheus_client") is None:
        raise ImportError("this needs the extra [prometheus]: run `pip install prometheus-client`")
    from .exporter import listen

    try:
        server = listen(address, port, pids or ())
    except OSError as error:
        raise OSError(f"cannot listen on port {port} of {address}: {error.strerror}") from error
    host = f"[{address}]" if ":" in address else address
    url = f"http://{host}:{server.server_port}/metrics"
    console().print(f"Serving {url}", markup=False, emoji=False, soft_wrap=True)
    threading.Event().wait()


def _check_architectures(architectures: list[str] | None) -> list[str] | None:
    for name in architectures or ():
        match = re.fullmatch(r"sm_(\d+)a", name.lower())
        if not match or int(match[1]) < 90:
            raise typer.BadParameter(f"{name} is not sm_90a or a later target, such as sm_100a")
    return architectures and [name.lower() for name in architectures]


def _installed_libraries() -> Iterator[KernelLibrary]:
    entries = importlib.metadata.entry_points(group=_KERNELS_GROUP)
    for entry in sorted(entries, key=lambda it: it.name):
        yield from entry.load()()


def _why_not(library: KernelLibrary, architecture: str, strict: bool) -> str | None:
    if not library.fits(architecture):
        return f"it is for {', '.join(library.architectures)} only"
    if library.find(architecture) is None:
        found = find_nvcc(OLDEST_NVCC, architecture)  # Having no compiler is always an error.
        try:
            find_nvcc(library.minimum_nvcc, architecture)
        except BuildError as error:
            if strict:
                raise BuildError(f"{library.name}: {error}") from None
            return "it needs nvcc {}.{}, not {}.{}".format(*library.minimum_nvcc, *found.version)
    return None


@app.command()
def build(
    architectures: Annotated[
        list[str] | None,
        typer.Option(
            "--arch",
            callback=_check_architectures,
            help=f"A target; may be repeated. Default: {', '.join(ARCHITECTURES)}.",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail, instead of skipping, where nvcc is too old.")
    ] = False,
) -> None:
    """Compile the kernels of every installed package into the cache. Needs no GPU."""
    libraries = list(_installed_libraries())
    if not libraries:
        raise BuildError("no installed package has kernels: install moe-a2a or allreduce-fusion")

    def say(line: str) -> None:
        console().print(line, markup=False, soft_wrap=True)

    for library in (*libraries, RAIL, TRIAL):
        for architecture in dict.fromkeys(architectures or ARCHITECTURES):
            if reason := _why_not(library, architecture, strict):
                say(f"skipped {library.name} for {architecture}: {reason}")
            else:
                found = library.find(architecture)
                verb = "found" if library.build(architecture) == found else "built"
                say(f"{verb} {library.name} for {architecture}")
    say(f"The kernels are in {cache_directory()}.")
