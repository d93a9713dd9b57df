"""How a command starts and how it fails."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import logging
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.logging import RichHandler

from .. import settings
from .._errors import SetupError
from ..local._launchers import end_job, find_launcher
from ..local._threads import running_rank_threads
from ._ranks import is_first_process

# Before another rank fails the job, rank 0 has this long to print its report or the same error.
_RANK_0_GRACE_SEC = 3.0
_SHORT_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _usual_spelling(word: str) -> str:
    """Applied to both the typed and the declared names of commands, options and choices."""
    return _SHORT_NAMES.get(word.lower(), word.lower())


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


def _describe(error: Exception) -> str:
    try:
        wants_traceback = settings.TRACEBACK.read()
    except ValueError as refusal:
        return _one_line(refusal)
    return "".join(traceback.format_exception(error)) if wants_traceback else _one_line(error)


def _fail(status: int, earlier_ranks: set[threading.Thread], message: str = "") -> NoReturn:
    if not is_first_process():
        time.sleep(_RANK_0_GRACE_SEC)
    if message:
        sys.stderr.write(message + "\n")
    if find_launcher() or running_rank_threads() - earlier_ranks:
        end_job(status)
    sys.exit(status)


class CommandLine(typer.Typer):
    """A typer application whose errors take one line, and on any rank end the whole job.

    `MNNVL_TRACEBACK=1` prints the traceback instead. `--version` gives that of `package`.
    """

    def __init__(self, *, help: str, package: str = "mnnvl-memory") -> None:
        super().__init__(
            help=help,
            no_args_is_help=True,
            add_completion=False,
            pretty_exceptions_enable=False,
            context_settings={"token_normalize_func": _usual_spelling},
        )

        def show_version(wanted: bool) -> None:
            if wanted:
                sys.stdout.write(f"{package} {importlib.metadata.version(package)}\n")
                raise typer.Exit

        option = typer.Option(
            False, "--version", callback=show_version, is_eager=True, help="Show the version."
        )

        @self.callback()
        def start(version: bool = option) -> None:
            settings.check_all()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Without this, the first run would sit silent while it compiles.
        logger = logging.getLogger("mnnvl_memory.kernels")
        handler = RichHandler(console=Console(stderr=True), show_time=False, show_path=False)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        earlier_ranks = running_rank_threads()  # Not this command's to end.
        try:
            return super().__call__(*args, **kwargs)
        except SystemExit as end:
            if isinstance(end.code, int) and end.code != 0:
                _fail(end.code, earlier_ranks)
            raise
        except Exception as error:
            _fail(1, earlier_ranks, _describe(error))
        finally:
            logger.removeHandler(handler)
