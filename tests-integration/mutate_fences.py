"""Deletes or weakens each fence in turn, in a copy of the sources, and shows which guard fails.

    python tests-integration/mutate_fences.py [TEXT]    # only mutations whose line has TEXT

The guards are the checks of the PTX and, where there is a GPU, the observer's tests.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import typer

ROOT = Path(__file__).resolve().parents[1]
#: A pattern in the kernels' sources, and what takes its place.
MUTATIONS = [
    (r"(?<!void )(?:\w+::)?\bfence_(?:release|acquire|proxy|before|after)\w*\(\)", "void()"),
    (r"(?<=ptx::)(st|ld)_(?:release|acquire)_sys", r"\1_relaxed_sys"),
    (r'("(?:st|ld|atom|red)\.)(?:release|acquire|acq_rel)\.', r"\1relaxed."),
    (r'("(?:fence\.(?:release|acquire)|(?:st|ld|multimem\.\w+)\.\w+)\.)sys', r"\1gpu"),
]
#: Which checks a change in a file concerns, by the first name that is in its path.
CHECKS = {
    "_routed": "by_expert or compact or routes",
    "one_launch": "layer",
    "two_sided": "two_sided",
    "allreduce_fusion": "all_reduce",
    "multimem": "all_reduce",
    "cft": "cft",
    "fabric": "cft",
    "fence_combine": "fence_combine",
    "": "",
}


def mutants(packages):
    for path in sorted(packages.glob("*/src/**/*.cu*")):
        text = path.read_text()
        for pattern, replacement in MUTATIONS:
            for match in re.finditer(pattern, text):
                line, new = text.count("\n", 0, match.start()) + 1, match.expand(replacement)
                name = f"{path.name}:{line} {match[0]} -> {new}".replace('"', "")
                yield name, path, text[: match.start()] + new + text[match.end() :]


def first_failure(packages, *arguments):
    environment = {**os.environ}
    paths = [*map(str, packages.glob("*/src")), os.environ.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *arguments]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if run.returncode > 1 or "BuildError" in run.stdout:
        raise RuntimeError(f"the guards could not run:\n{run.stdout}{run.stderr}")
    return re.search(r"^FAILED \S+::(\S+)", run.stdout, re.MULTILINE)[1] if run.returncode else None


def failing_guards(packages, path):
    checks = next(it for name, it in CHECKS.items() if name in str(path.relative_to(packages)))
    guards = [["tests-integration/test_memory_order.py", "-k", checks]]
    if torch.cuda.is_available() and not checks:
        guards.append(["packages/moe-a2a/tests/test_observer.py"])
    return list(filter(None, (first_failure(packages, *it) for it in guards)))


def main(text: str = typer.Argument("")):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        packages = shutil.copytree(ROOT / "packages", Path(folder, "packages"))
        if failing := failing_guards(packages, packages):
            sys.exit(f"{failing} fail without any mutation")
        for name, path, mutated in mutants(packages):
            if text in name:
                original = path.read_text()
                path.write_text(mutated)
                failing = failing_guards(packages, path)
                path.write_text(original)
                survivors += not failing
                typer.echo(f"{name}: {', '.join(failing) or 'SURVIVED'}")
    raise typer.Exit(survivors > 0)


if __name__ == "__main__":
    typer.run(main)
