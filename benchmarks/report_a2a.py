"""Prints the tables and draws the plots of docs/performance.md from compare_a2a.py's results."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import typer

from mnnvl_memory.commands import save_plot
from moe_a2a import ExpertPlacement

VERSION = 1
PLACES = ("in_place", "copied")
# The assumptions of the projection. None of them was measured on a link.
CROSSING_US, LAUNCHES_US, LINK_BYTES_PER_US = 1.0, 1.7, 720_000
Row = dict[str, Any]


def table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    lines = [" | ".join(map(str, row)) for row in (header, ["---"] * len(header), *rows)]
    typer.echo(f"\n{title}\n\n" + "\n".join(f"| {line} |" for line in lines))


def us(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def best_peer(row: Row, place: str) -> float:
    return min(times[place] for times in row["peer"].values())


def ratio(row: Row, place: str) -> str:
    return f"{best_peer(row, place) / row['ours'][place]:.2f}×"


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


def print_beside_peer(title: str, sweeps: dict[str, list[Row]]) -> None:
    cells: dict[str, Callable[[Row, str], str]] = {
        "FlashInfer": lambda row, place: us(best_peer(row, place)),
        "Ours": lambda row, place: us(row["ours"][place]),
        "Ratio": ratio,
    }
    table(
        f"{title}, in place / copied",
        ["Tokens a rank", "", *(row["tokens"] for row in next(iter(sweeps.values())))],
        [
            [name, who, *(" / ".join(cell(row, it) for it in PLACES) for row in rows)]
            for name, rows in sweeps.items()
            for who, cell in cells.items()
        ],
    )


def print_comparisons(results: Row) -> None:
    print_beside_peer("Ranks x SMs", {"8 x 16": results["targets"], **results.get("lanes", {})})
    if "in_use" in results:
        print_beside_peer("With an expert, and with skewed routing", results["in_use"])
    table(
        "Other shapes, in place / copied",
        ["Shape", *(row["tokens"] for row in results["targets"])],
        [
            [name, *(" / ".join(ratio(row, it) for it in PLACES) for row in rows)]
            for name, rows in results["shapes"].items()
        ],
    )
    pipeline = [
        (row["tokens"], min(row["peer"].values()), row["ours"]) for row in results["pipeline"]
    ]
    table(
        f"The whole exchange: {statistics.geometric_mean(it[1] / it[2] for it in pipeline):.2f}×",
        ["Tokens a rank", "FlashInfer + torch.compile", "Ours", "Ratio"],
        [[tokens, us(peer), us(ours), f"{peer / ours:.2f}×"] for tokens, peer, ours in pipeline],
    )
    table(
        "Workspace bytes",
        ["Tokens a rank", "Protocol", "FlashInfer", "Ours"],
        [
            [row["tokens"], name, peer["bytes"], peer["our_bytes"]]
            for row in results["targets"]
            for name, peer in row["peer"].items()
        ],
    )


def print_own_figures(results: Row) -> None:
    names = ("fence", "cake", "sentinel")
    table(
        "Protocols, in place / copied",
        ["Tokens a rank", *names],
        [
            [row["tokens"], *(" / ".join(us(row[name][it]) for it in PLACES) for name in names)]
            for row in results["protocols"]
        ],
    )
    if "deep_ep" in results:
        rounds = [(row["tokens"], row["low_latency"], row["grouped"]) for row in results["deep_ep"]]
        table(
            "Through DeepEP's interface",
            ["Tokens a rank", "Low-latency calls", "Grouped calls", "Cost"],
            [[tokens, us(low), us(own), f"{low / own:.2f}×"] for tokens, low, own in rounds],
        )
    for suite in ("sms", "scaling", "capacity", "host"):
        typer.echo(f"\n{suite}: {results[suite]}")
    table(
        "A model of 72 ranks",
        ["Tokens a rank", "fence", "sentinel", "CFT"],
        [[tokens, *projection(tokens)] for tokens in (1, 8, 32, 128, 2048)],
    )


def draw(results: Row, folder: Path) -> None:
    caption = f"8 ranks on one {results['gpu']}: NVLink is not measured"
    rows, budgets = results["targets"], results["sms"]
    panels = {
        f"µs a round, {place.replace('_', ' ')}": {
            "FlashInfer": [best_peer(row, place) for row in rows],
            "mnnvl-stack": [row["ours"][place] for row in rows],
        }
        for place in PLACES
    }
    save_plot(
        folder / "a2a-tokens.png", caption, "tokens a rank", [it["tokens"] for it in rows], panels
    )
    speeds = {
        place.replace("_", " "): [100 * rows[-1]["ours"][place] / row[place] for row in budgets]
        for place in PLACES
    }
    sms = [row["sms"] for row in budgets]
    save_plot(
        folder / "a2a-sms.png",
        caption,
        "SMs a rank",
        sms,
        {"% of default speed, 2048 tokens": speeds},
    )


def main(results_file: Path, plots: Path = Path("docs/images")) -> None:
    results = json.loads(results_file.read_text())
    if results["version"] != VERSION:
        raise typer.BadParameter(f"{results_file} has version {results['version']}, not {VERSION}")
    print_comparisons(results)
    print_own_figures(results)
    plots.mkdir(parents=True, exist_ok=True)
    draw(results, plots)


if __name__ == "__main__":
    typer.run(main)
