"""Draws the load of each rank, on the terminal and into a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from rich.table import Table

from mnnvl_memory.commands import console

_BAR_WIDTH = 24


def show_load(title: str, loads: Mapping[str, Sequence[int]], plot: Path | None) -> None:
    """`loads` has the rows of each rank, for each moment that it names. Only rank 0 draws."""
    out, most = console(), max(map(max, loads.values()))
    peaks = {name: f"{max(it) / fmean(it):.2f}× the mean" for name, it in loads.items()}
    table = Table(box=None, show_footer=True)
    table.add_column("rank", "busiest", justify="right")
    for name, peak in peaks.items():
        table.add_column(name, peak)
    mark = "#" if out.options.ascii_only else "█"
    for rank, counts in enumerate(zip(*loads.values(), strict=True)):
        table.add_row(str(rank), *(f"{mark * round(_BAR_WIDTH * it / most)} {it}" for it in counts))
    out.print(title, table)
    if plot is None or out.quiet:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    panels = figure.subplots(1, len(loads), sharey=True, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, loads.items(), strict=True):
        axes.bar([str(it) for it in range(len(rows))], rows)
        axes.axhline(fmean(rows), color="grey", linestyle="--")
        axes.set_title(f"{name}: up to {peaks[name]}", fontsize="medium")
        axes.set_xlabel("rank")
    figure.savefig(plot, dpi=130)
