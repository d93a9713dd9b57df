"""What the commands of every package share: ranks, output and errors.

A command runs the same code on local ranks and under torchrun or mpiexec:

    app = CommandLine(help="...")

    @app.command()
    def bench(ranks: RanksOption = None, device: DeviceOption = None, json: JsonOption = False):
        report = run_on_ranks(measure, ranks=ranks, device=device)[0]
        print_json(report, version=1) if json else console().print(as_table(report))
"""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import logging
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import rich.progress
import torch
import typer
from rich.console import Console
from rich.logging import RichHandler

from .._errors import SetupError
from ..devices import DeviceLike, resolve_device
from ..local import RankContext, _running_rank_threads, run_ranks
from ..local._lanes import reserve_hardware_queues
from ..local._launchers import end_job, find_launcher, gpu_identity, join

T = TypeVar("T")

# Before another rank fails the job, rank 0 has this long to print its report or the same error.
_RANK_0_GRACE_SEC = 3.0
_JOB_TIMEOUT_SEC = 7 * 24 * 3600  # The waits inside a job have bounds of their own.
_CPU_TOKENS = "1,8,32,128"
_GPU_TOKENS = "1,8,32,128,512,2048"


def _check_plot_path(path: Path | None) -> Path | None:
    """Refuse now what would otherwise fail after the measurement."""
    if path is None:
        return None
    if importlib.util.find_spec("matplotlib") is None:
        raise typer.BadParameter("plots need matplotlib: run `pip install matplotlib`")
    if path.suffix not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("the name must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    return path


RanksOption = Annotated[
    int | None,
    typer.Option("--ranks", min=1, help="Local ranks to start. Leave out under a launcher."),
]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: cuda, if present.")
]
ProcessesOption = Annotated[
    bool, typer.Option("--processes", help="Run local ranks as processes, not as threads.")
]
TokensOption = Annotated[
    str | None,
    typer.Option(
        "--tokens", help=f"Tokens a rank. Default: {_CPU_TOKENS}, and on a GPU {_GPU_TOKENS}."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
PlotOption = Annotated[
    Path | None,
    typer.Option(
        "--plot", dir_okay=False, callback=_check_plot_path, help="Draw the result in this file."
    ),
]


def token_counts(text: str | None, device: str | None) -> tuple[int, ...]:
    """The counts of a `TokensOption`, ascending, or the default for `device`."""
    if text is None:
        text = _GPU_TOKENS if device != "cpu" and torch.cuda.is_available() else _CPU_TOKENS
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"--tokens takes positive counts with commas between, not {text!r}")
    return tuple(sorted({int(part) for part in parts}))


def _is_first_process() -> bool:
    launcher = find_launcher()
    return launcher is None or launcher.rank == 0


def run_on_ranks(
    function: Callable[..., T],
    *args: Any,
    ranks: int | None = None,
    default_ranks: int = 4,
    device: DeviceLike = None,
    processes: bool = False,
) -> list[T]:
    """Call `function(context, *args)` on every rank and return all results, by rank.

    Under torchrun or mpiexec the ranks are the launcher's, one a GPU. Otherwise `ranks` local ones
    start: processes if each can have a GPU of its own, else threads (see `run_ranks`). So the
    function, its arguments and its results must be picklable.

    With `processes`, local ranks are always processes and `context.process_group` is always set.
    """
    reserve_hardware_queues()
    if launcher := find_launcher():
        context = join(launcher, device, processes)
        if ranks not in (None, context.world_size):
            raise ValueError(
                f"{ranks} ranks were asked for, but {launcher.name} started {context.world_size}"
            )
        return context.comm.allgather(function(context, *args))
    ranks = default_ranks if ranks is None else ranks
    any_gpu = resolve_device(device).type == "cuda" and (device is None or str(device) == "cuda")
    mode: Literal["threads", "processes"] = "threads"
    if processes or (any_gpu and 1 < ranks <= torch.cuda.device_count()):
        mode = "processes"
    else:  # Each rank's operations would otherwise start a thread on every core.
        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(min(torch.get_num_threads(), max(cores // ranks, 1)))
    return run_ranks(function, ranks, *args, mode=mode, device=device, timeout_sec=_JOB_TIMEOUT_SEC)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Where a job ran. As text, it says what a timing taken there does not measure."""

    ranks: int
    #: The GPU's name, or "CPU".
    device: str
    gpus: int

    @classmethod
    def of(cls, context: RankContext) -> Hardware:
        """Collective."""
        on_gpu = context.device.type == "cuda"
        name = torch.cuda.get_device_name(context.device) if on_gpu else "CPU"
        names, gpus = zip(
            *context.comm.allgather((name, gpu_identity(context.device))), strict=True
        )
        return cls(context.world_size, " and ".join(sorted(set(names))), len(set(gpus) - {None}))

    def __str__(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        if self.gpus == 0:
            return f"{ranks} on the CPU"
        if self.gpus == 1:
            return f"{ranks} on one {self.device}, so nothing crosses NVLink"
        verb = "on" if self.gpus == self.ranks else "sharing"
        return f"{ranks} {verb} {self.gpus} × {self.device}"


def ranks_take_turns(context: RankContext) -> bool:
    """Whether processes share a GPU, which runs one of them at a time. Collective."""
    processes = len(set(context.comm.allgather(os.getpid())))
    return 0 < Hardware.of(context).gpus < context.world_size and processes > 1


def console(context: RankContext | None = None) -> Console:
    """Standard output, silent except on rank 0. Inside a rank's function, pass its context."""
    speaks = _is_first_process() if context is None else context.rank == 0
    return Console(quiet=not speaks, highlight=False)


def progress(context: RankContext, steps: Iterable[T], description: str) -> Iterator[T]:
    """Yield `steps`, while rank 0 draws a progress bar on standard error if that is a terminal."""
    stderr = Console(stderr=True)
    if context.rank != 0 or not stderr.is_terminal:
        yield from steps
    else:  # Without a refresh thread, which would disturb timings.
        yield from rich.progress.track(
            list(steps), description, console=stderr, transient=True, auto_refresh=False
        )


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no NaN.
    return value


def print_json(report: Any, *, version: int) -> None:
    """On rank 0, print `report`, a mapping or a dataclass, with the version of its format."""
    if _is_first_process():
        document = {"version": version, **_plain(report)}
        sys.stdout.write(json.dumps(document, indent=2, default=str) + "\n")


def save_plot(
    path: Path,
    title: str,
    x_label: str,
    x: Sequence[float],
    panels: Mapping[str, Mapping[str, Sequence[float]]],
) -> None:
    """On rank 0, draw log-log panels side by side: `panels[y label][line name]` are y values."""
    if not _is_first_process():
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * max(len(panels), 1.5), 4.2), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    for index, (y_label, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, xlabel=x_label, ylabel=y_label)
        for name, values in lines.items():
            axes.loglog(x, values, marker="o", label=name)
        axes.set_xticks(x, [f"{value:g}" for value in x])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        if max(axes.get_ylim()) < 10 * min(axes.get_ylim()):  # Too few decades to label alone.
            axes.yaxis.set_minor_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    figure.savefig(path, dpi=130)


def _one_line(error: Exception) -> str:
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    if not isinstance(error, ValueError | RuntimeError | OSError | ImportError) or not text:
        text = f"{type(error).__name__}: {text}"
    if isinstance(error, SetupError):  # Every rank raises it, and it names the ones at fault.
        return f"error: {text}"
    # A compiler's output keeps its lines; a note holds the rank, and then perhaps a traceback.
    places = [note.splitlines()[0].rstrip(":") for note in getattr(error, "__notes__", ())]
    if launcher := find_launcher():
        places.append(f"raised on rank {launcher.rank}")
    return f"error: {text}" + "".join(f" ({place})" for place in places)


def _fail(status: int, earlier_ranks: set[threading.Thread], message: str = "") -> NoReturn:
    if not _is_first_process():
        time.sleep(_RANK_0_GRACE_SEC)
    if message:
        sys.stderr.write(message + "\n")
    if find_launcher() or _running_rank_threads() - earlier_ranks:
        end_job(status)
    sys.exit(status)


class CommandLine(typer.Typer):
    """A typer application whose errors take one line, and on any rank end the whole job.

    `MNNVL_TRACEBACK=1` prints the traceback instead.
    """

    def __init__(self, *, help: str) -> None:
        super().__init__(
            help=help, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
        )
        self.callback()(lambda: None)  # Or typer would drop the name of a sole command.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Without this, the first run would sit silent while it compiles.
        logger = logging.getLogger("mnnvl_memory.kernels")
        handler = RichHandler(console=Console(stderr=True), show_time=False, show_path=False)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        earlier_ranks = _running_rank_threads()  # Not this command's to end.
        try:
            return super().__call__(*args, **kwargs)
        except SystemExit as end:
            if isinstance(end.code, int) and end.code != 0:
                _fail(end.code, earlier_ranks)
            raise
        except Exception as error:
            wants_traceback = os.environ.get("MNNVL_TRACEBACK", "0") not in ("", "0")
            _fail(1, earlier_ranks, traceback.format_exc() if wants_traceback else _one_line(error))
        finally:
            logger.removeHandler(handler)
