"""`./run tools COMMAND`. It works on the repository in the current folder."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from .packages import read_packages
from .record import Record, ReleaseError
from .reference import reference
from .siblings import check_imports, export_oldest
from .surface import stub_of
from .versions import check_api, record_releases

app = typer.Typer(help="The version gates, the release record and the API reference.")

_REFERENCE = Path("docs/api.md")


@app.command()
def check() -> None:
    """Check versions, imports of siblings and docs/api.md against the sources."""
    record, packages = Record(Path()), read_packages(Path())
    stubs = {name: stub_of(package) for name, package in packages.items()}
    problems = [] if packages else ["there are no packages in this folder"]
    for name, package in packages.items():
        problems += check_api(record, package, stubs[name])
        problems += check_imports(record, packages, stubs, name)
    if not _REFERENCE.exists() or _REFERENCE.read_text() != reference(packages.values()):
        problems.append(f"{_REFERENCE} is out of date: run ./run tools reference")
    typer.echo("\n".join(problems) or f"The gates hold for {', '.join(packages)}.")
    raise typer.Exit(bool(problems))


@app.command("reference")
def write_reference() -> None:
    """Write docs/api.md from the docstrings."""
    _REFERENCE.write_text(reference(read_packages(Path()).values()))


@app.command()
def release(
    packages: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    commit: Annotated[str, typer.Option(help="Where the released sources are.")] = "HEAD",
    replace: Annotated[bool, typer.Option(help="Redo a version that nobody has yet.")] = False,
) -> None:
    """Record a commit as the release of the versions that the packages have in it."""
    names = packages or list(read_packages(Path()))
    for it in record_releases(Record(Path()), names, commit, replace=replace):
        typer.echo(f"Recorded {it} at {it.commit[:7]}.")
    typer.echo("Now commit releases/.")


@app.command()
def oldest(package: str, folder: Path) -> None:
    """Write the oldest sibling releases that a package allows into a new folder."""
    differing, missing = export_oldest(Record(Path()), read_packages(Path()), package, folder)
    report = {"differing": list(map(str, differing)), "missing": list(map(str, missing))}
    typer.echo(json.dumps({"version": 1, **report}))


if __name__ == "__main__":
    try:
        app(prog_name="./run tools")
    except ReleaseError as error:
        sys.exit(str(error))
