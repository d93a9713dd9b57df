"""Tables, JSON and plots, which only rank 0 writes."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import rich.progress
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..local import RankContext
from ._ranks import is_first_process

T = TypeVar("T")

_COLOURS = {"passed": "green", "failed": "red", "not offered": "yellow"}
_WORST_FIRST = ("failed", "not offered", "passed")


def console(context: RankContext | None = None) -> Console:
    """Standard output, silent except on rank 0. Inside a rank's function, pass its context."""
    speaks = is_first_process() if context is None else context.rank == 0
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


def json_text(report: Any, version: int) -> str:
    return json.dumps({"version": version, **_plain(report)}, indent=2, default=str) + "\n"


def print_json(report: Any, *, version: int) -> None:
    """On rank 0, print `report`, a mapping or a dataclass, with the version of its format."""
    if is_first_process():
        sys.stdout.write(json_text(report, version))


def save_plot(
    path: Path,
    title: str,
    x_label: str,
    x: Sequence[float],
    panels: Mapping[str, Mapping[str, Sequence[float]]],
) -> None:
    """On rank 0, draw log-log panels side by side: `panels[y label][line name]` are y values."""
    if not is_first_process():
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


def in_each_domain(context: RankContext, domain: RankContext, outcome: Any) -> Any:
    """The worst of the outcomes that a selftest's path has had in each `domain`. Collective."""
    if domain is context:
        return outcome
    worst = min(context.comm.allgather(outcome), key=lambda it: _WORST_FIRST.index(it.result))
    return dataclasses.replace(worst, path=f"{worst.path}, in each domain")


def report_selftest(
    report: Any,
    heading: str,
    columns: Mapping[str, Callable[[Any], str]],
    reasons_of: Callable[[Any], Iterable[str]],
    *,
    json_version: int | None,
) -> None:
    """Print `report.paths`, each with a `path` and a `result`. Exit with 1 unless all is well.

    That is when one has passed and none has failed. With `json_version`, JSON replaces the table.
    """
    if json_version is not None:
        print_json(report, version=json_version)
    else:
        table = Table("path", *columns, "result")
        for it in report.paths:
            cells = (cell(it) for cell in columns.values())
            table.add_row(it.path, *cells, Text(it.result, style=_COLOURS[it.result]))
        reasons = (f"{it.path}: {reason}" for it in report.paths for reason in reasons_of(it))
        for part in (Text(heading), table, *map(Text, reasons)):
            console().print(part)
    results = {it.result for it in report.paths}
    if "failed" in results or "passed" not in results:
        raise typer.Exit(1)
