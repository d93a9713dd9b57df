"""The options that commands share."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Annotated

import torch
import typer

from .. import settings

_CPU_TOKENS = "1,8,32,128"
_GPU_TOKENS = "1,8,32,128,512,2048"


def _check_output_path(path: Path, suffixes: tuple[str, ...]) -> Path:
    """Refuse now what would otherwise fail after the measurement."""
    path = path.expanduser()
    if path.suffix.lower() not in suffixes:
        raise typer.BadParameter(f"the name must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    return path


def _check_plot_path(path: Path | None) -> Path | None:
    if path is not None and importlib.util.find_spec("matplotlib") is None:
        raise typer.BadParameter("plots need matplotlib: run `pip install matplotlib`")
    return path and _check_output_path(path, (".png", ".svg", ".pdf"))


def _check_seconds(option: typer.CallbackParam, value: float) -> float:
    return settings.seconds(option.opts[0], value)


RanksOption = Annotated[
    int | None,
    typer.Option("--ranks", min=1, help="Local ranks to start. Leave out under a launcher."),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        callback=lambda it: it and it.lower(),
        help="cpu, cuda or cuda:N. Default: cuda, if present.",
    ),
]
ProcessesOption = Annotated[
    bool, typer.Option("--processes", help="Run local ranks as processes, not as threads.")
]
TokensOption = Annotated[
    str | None,
    typer.Option(
        "--tokens", help=f"Tokens per rank. Default: {_CPU_TOKENS}, and on a GPU {_GPU_TOKENS}."
    ),
]
HiddenSizeOption = Annotated[int, typer.Option("--hidden-size", min=1, help="Values in a row.")]
ValidateOption = Annotated[bool, typer.Option("--validate", help="Check the answer at every size.")]
TimeoutOption = Annotated[
    float,
    typer.Option(
        "--timeout-sec",
        "--timeout",
        callback=_check_seconds,
        help="Seconds that a rank waits for a peer in a round.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
PlotOption = Annotated[
    Path | None,
    typer.Option(
        "--plot", dir_okay=False, callback=_check_plot_path, help="Draw the result in this file."
    ),
]
SaveOption = Annotated[
    Path | None,
    typer.Option(
        "--save",
        dir_okay=False,
        callback=lambda it: it and _check_output_path(it, (".json",)),
        help="Write the result to this JSON file too.",
    ),
]
AgainstOption = Annotated[
    bool,
    typer.Option("--against", help="Time FlashInfer and torch.distributed too, and validate all."),
]
AgainstTimeoutOption = Annotated[
    float,
    typer.Option(
        "--against-timeout-sec",
        callback=_check_seconds,
        help="Seconds that either may take for one size, compiling included.",
    ),
]


def token_counts(text: str | None, device: str | None) -> tuple[int, ...]:
    """The counts of a `TokensOption`, ascending, or the default for `device`."""
    if text is None:
        text = (
            _GPU_TOKENS
            if str(device).lower() != "cpu" and torch.cuda.is_available()
            else _CPU_TOKENS
        )
    parts = [part.strip() for part in text.split(",")]
    if any(len(part) == 3 and part.startswith("0") for part in parts[1:]):
        raise ValueError(f"--tokens has commas between counts, and none inside one: {text!r}")
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"--tokens takes positive counts with commas between, not {text!r}")
    return tuple(sorted({int(part) for part in parts}))
