"""Prints the tables and draws the plots of docs/performance.md from a2a.py's results."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import typer

from mnnvl_memory.commands import save_plot
from moe_a2a import ExpertPlacement

from .harness import VERSION, Row

PLACES = ("in_place", "copied")
# The assumptions of the projection. None of them was measured on a link.
CROSSING_US, LAUNCHES_US, LINK_BYTES_PER_US = 1.0, 1.7, 720_000


def table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    lines = [" | ".join(map(str, row)) for row in (header, ["---"] * len(header), *rows)]
    typer.echo(f"\n{title}\n\n" + "\n".join(f"| {line} |" for line in lines))


def us(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def best_baseline(row: Row, place: str) -> float:
    return min(times[place] for times in row["peer"].values())


def ratio(row: Row, place: str) -> str:
    return f"{best_baseline(row, place) / row['ours'][place]:.2f}×"


def projection(tokens: int, ranks: int = 72, experts: int = 256, top_k: int = 8) -> list[str]:
    """A model of a round of BF16 rows of 7168: launches, crossings, and bytes over the link."""
    shares = [len(ExpertPlacement(experts, ranks).experts_of(rank)) for rank in range(1, ranks)]
    peers = sum(1 - math.comb(experts - it, top_k) / math.comb(experts, top_k) for it in shares)
    dispatch, combine = 14336 + 8 * top_k, 14336
    protocols = (
        (6, dispatch + combine),
        (2, dispatch * 32 / 31 + combine),
        (2, dispatch + combine),
    )
    return [
        us(LAUNCHES_US + crossings * CROSSING_US + tokens * peers * size / LINK_BYTES_PER_US)
        for crossings, size in protocols
    ]


def lanes_of(name: str, row: Row) -> str:
    """`name` starts with the number of ranks. Not every file records the SMs."""
    return f"{name.split()[0]} × {row.get('lane_sms', '?')}"


def print_beside_baseline(sweeps: dict[str, list[Row]]) -> None:
    cells: dict[str, Callable[[Row, str], str]] = {
        "FlashInfer": lambda row, place: us(best_baseline(row, place)),
        "Ours": lambda row, place: us(row["ours"][place]),
        "Ratio": ratio,
    }
    table(
        "Ranks × SMs, in place / copied",
        ["Tokens per rank", "", *(row["tokens"] for row in next(iter(sweeps.values())))],
        [
            [
                lanes_of(name, rows[0]),
                who,
                *(" / ".join(cell(row, it) for it in PLACES) for row in rows),
            ]
            for name, rows in sweeps.items()
            for who, cell in cells.items()
        ],
    )


def print_ratios(title: str, sweeps: dict[str, list[Row]]) -> None:
    table(
        f"{title}, in place / copied",
        ["Tokens per rank", *(row["tokens"] for row in next(iter(sweeps.values())))],
        [
            [name, *(" / ".join(ratio(row, it) for it in PLACES) for row in rows)]
            for name, rows in sweeps.items()
        ],
    )


def print_targets(rows: list[Row]) -> None:
    print_beside_baseline({"8 ranks": rows})
    table(
        "Workspace bytes",
        ["Tokens per rank", "Protocol", "FlashInfer", "Ours"],
        [
            [row["tokens"], name, baseline["bytes"], baseline["our_bytes"]]
            for row in rows
            for name, baseline in row["peer"].items()
        ],
    )


def print_pipeline(rows: list[Row]) -> None:
    rounds = [(row["tokens"], min(row["peer"].values()), row["ours"]) for row in rows]
    table(
        f"The whole exchange: {statistics.geometric_mean(it[1] / it[2] for it in rounds):.2f}×",
        ["Tokens per rank", "FlashInfer + torch.compile", "Ours", "Ratio"],
        [
            [tokens, us(baseline), us(ours), f"{baseline / ours:.2f}×"]
            for tokens, baseline, ours in rounds
        ],
    )


def print_protocols(rows: list[Row]) -> None:
    names = ("fence", "cake", "sentinel")
    table(
        "Protocols, in place / copied",
        ["Tokens per rank", *names],
        [
            [row["tokens"], *(" / ".join(us(row[name][it]) for it in PLACES) for name in names)]
            for row in rows
        ],
    )


def print_deep_ep(rows: list[Row]) -> None:
    def cells(row: Row) -> list[Any]:
        low, own, hooked = row["low_latency"], row["grouped"], row.get("with_hooks")
        times = us(own), us(low), f"{low / own:.2f}×", us(hooked) if hooked else ""
        return [row.get("ranks", 8), row["tokens"], *times]

    table(
        "DeepEP's low-latency mode",
        ["Ranks", "Tokens per rank", "Grouped calls", "Low-latency calls", "Cost", "With hooks"],
        list(map(cells, rows)),
    )


def print_deep_ep_normal(rows: list[Row]) -> None:
    def cells(row: Row) -> list[Any]:
        cached, plain = row["cached"], row["plain"]
        times = us(plain), us(cached), f"{cached / plain:.2f}×", us(row["first_dispatch"])
        return [row["ranks"], row["format"], *times]

    table(
        "DeepEP's normal mode",
        ["Ranks", "Rows", "Plain calls", "With a handle", "Cost", "First dispatch, eager"],
        list(map(cells, rows)),
    )


PRINTERS: dict[str, Callable[[Any], None]] = {
    "targets": print_targets,
    "lanes": print_beside_baseline,
    "in_use": partial(print_ratios, "With an expert, and with skewed routing"),
    "shapes": partial(print_ratios, "Other shapes"),
    "pipeline": print_pipeline,
    "protocols": print_protocols,
    "deep_ep": print_deep_ep,
    "deep_ep_normal": print_deep_ep_normal,
}


def draw(results: Row, folder: Path) -> None:
    caption = f"8 ranks on one {results['gpu']}: NVLink is not measured"
    rows = results["targets"]
    panels = {
        f"µs per round, {place.replace('_', ' ')}": {
            "FlashInfer": [best_baseline(row, place) for row in rows],
            "mnnvl-stack": [row["ours"][place] for row in rows],
        }
        for place in PLACES
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_plot(
        folder / "a2a-tokens.png", caption, "tokens per rank", [it["tokens"] for it in rows], panels
    )
    if budgets := results.get("sms"):
        speeds = {
            place.replace("_", " "): [100 * rows[-1]["ours"][place] / it[place] for it in budgets]
            for place in PLACES
        }
        sms, title = [it["sms"] for it in budgets], "% of default speed, 2048 tokens"
        save_plot(folder / "a2a-sms.png", caption, "SMs per rank", sms, {title: speeds})


def main(results_file: Path, plots: Path = Path("docs/images")) -> None:
    try:
        results = json.loads(results_file.read_bytes())
    except ValueError as error:
        raise typer.BadParameter(f"{results_file} is not whole JSON: {error}") from error
    if results["version"] != VERSION:
        raise typer.BadParameter(f"{results_file} has version {results['version']}, not {VERSION}")
    for name, result in results.items():
        if name in PRINTERS:
            PRINTERS[name](result)
        else:
            typer.echo(f"\n{name}: {result}")
    table(
        "A model of 72 ranks",
        ["Tokens per rank", "fence", "sentinel", "CFT"],
        [[tokens, *projection(tokens)] for tokens in (1, 8, 32, 128, 2048)],
    )
    if "targets" in results:
        draw(results, plots)


if __name__ == "__main__":
    typer.run(main)
