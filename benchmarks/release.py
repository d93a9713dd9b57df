"""Times today's code beside an earlier release, in turns, and compares their results.

    git archive COMMIT packages | tar x -C SOURCES    # releases/index.json has the commits
    pip install --no-deps --target FOLDER SOURCES/packages/*
    python -m benchmarks.release compare FOLDER [--call layer] [--ranks 8] [--capacity 8192]

The exchange is in place, the grouped calls quantise to block FP8, the layer is Qwen3-30B's in block
FP8, and the all-reduce adds a residual and a norm. One rank has the whole GPU, with no lane.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from mnnvl_memory.commands import CommandLine, DeviceOption, JsonOption, token_counts
from mnnvl_memory.devices import resolve_device

from . import release_rounds
from .harness import Row, publish
from .release_rounds import Case

#: The hidden size, the experts and their size.
SHAPES = {
    **dict.fromkeys(("exchange", "grouped", "all_reduce"), (7168, 256, 0)),
    "layer": (2048, 128, 768),
}
# The GPU's clock drifts, so each side goes first as often as the other.
_TURNS = 0, 1, 1, 0
# Releases may round in other places. That moves the layer's FP8 activations most.
_TOLERANCE = 0.05

app = CommandLine(help=__doc__ or "")


class Side:
    """A process that has one version of the packages."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._requests: Any = process.stdin
        self._answers: Any = process.stdout
        self.package = Path(self._answer())

    def ask(self, request: object) -> Any:
        self._requests.write(json.dumps(request) + "\n")
        self._requests.flush()
        return self._answer()

    def _answer(self) -> Any:
        if not (line := self._answers.readline()):
            raise RuntimeError("one side has ended: see its error above")
        return json.loads(line)


@contextlib.contextmanager
def side_with(*folders: Path) -> Iterator[Side]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*folders, *sys.path]))}
    command = sys.executable, "-m", release_rounds.__name__
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield Side(process)
        finally:
            process.kill()


def time_in_turns(case: Case, sides: tuple[Side, Side]) -> Row:
    for side in sides:
        side.ask(case)
    times: tuple[list[float], list[float]] = [], []
    for turn in _TURNS:
        times[turn].append(sides[turn].ask(True))
    theirs, ours = (torch.tensor(side.ask(False)) for side in sides)
    if not (ours - theirs).norm() < _TOLERANCE * theirs.norm():
        raise RuntimeError(f"the results differ for {case}")
    before, now = map(statistics.mean, times)
    row = {name: getattr(case, name) for name in ("call", "ranks", "tokens", "capacity")}
    return {**row, "release µs": before, "today µs": now, "speed-up": before / now}


@app.command()
def compare(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, resolve_path=True)],
    call: Annotated[list[str] | None, typer.Option(help=", ".join(SHAPES))] = None,
    ranks: Annotated[list[int] | None, typer.Option(min=1, help="Default: 8, 2 and 1.")] = None,
    tokens: str = "1,128,2048",
    capacity: Annotated[int, typer.Option(help="The token maximum, if above the tokens.")] = 0,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """FOLDER has the release's packages."""
    if unknown := sorted(set(call or ()) - SHAPES.keys()):
        raise typer.BadParameter(f"{unknown} is none of {list(SHAPES)}")
    where = resolve_device(device)
    cases = [
        Case(name, size, count, max(count, capacity), *SHAPES[name], str(where))
        for name, size, count in itertools.product(
            call or SHAPES, ranks or (8, 2, 1), token_counts(tokens, None)
        )
    ]
    with side_with(folder) as release, side_with() as today:
        if not release.package.is_relative_to(folder):
            raise typer.BadParameter(f"the packages are not installed in {folder}")
        rows = [time_in_turns(it, (release, today)) for it in cases]
    publish(f"Beside the release in {folder.name}", rows, json, on_gpu=where.type == "cuda")


if __name__ == "__main__":
    app()
