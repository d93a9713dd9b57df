"""The result of a `bench` command, as a table, a plot and JSON."""

from __future__ import annotations

import abc
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from rich.table import Table
from rich.text import Text

from ._output import console, json_text, print_json, save_plot
from ._peers import PeerResult
from ._ranks import Hardware, is_first_process

_VERSION = 1  # Keys may be added, with a default for the files that lack them.
_TIME = "µs per round"


@dataclass(frozen=True, kw_only=True)
class BenchReport(abc.ABC):
    """What every benchmark reports. A package adds its own fields and headings."""

    _package: ClassVar[str]
    _tokens_heading: ClassVar[str]
    _bandwidth_heading: ClassVar[str]
    _path_heading: ClassVar[str]

    #: The version of the package that measured; empty in the files of 0.1.0.
    release: str
    hardware: Hardware
    ranks_take_turns: bool
    #: It has `validate`.
    workload: Any
    #: Each has `tokens`, `microseconds` and `gigabytes_per_second`.
    results: Sequence[Any]
    against: Sequence[PeerResult] = ()

    @classmethod
    @abc.abstractmethod
    def _read_own_fields(cls, document: Mapping[str, Any]) -> dict[str, Any]:
        """`workload`, `results` and the fields that the subclass adds."""

    @abc.abstractmethod
    def _title(self) -> str:
        """What was timed."""

    @abc.abstractmethod
    def _details(self, result: Any) -> dict[str, str]:
        """The cells that follow a result's time, by heading."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the JSON of this release or an earlier one."""
        try:
            document = json.loads(path.expanduser().read_bytes())
            if (version := document["version"]) != _VERSION:
                raise ValueError(f"it has version {version!r}, and this release reads {_VERSION}")
            report = cls(
                release=document.get("release", ""),
                hardware=Hardware(**document["hardware"]),
                ranks_take_turns=document["ranks_take_turns"],
                against=[PeerResult(**it) for it in document.get("against", ())],
                **cls._read_own_fields(document),
            )
            report._lines()  # Only formatting finds a value of the wrong type.
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is no result of `{cls._package} bench`: {cause}") from error
        return report

    def publish(
        self, *, json: bool = False, save: Path | None = None, plot: Path | None = None
    ) -> None:
        """On rank 0, print a table or JSON, and write the files that are asked for."""
        if json:
            print_json(self, version=_VERSION)
        else:
            for line in self._lines():
                console().print(line, soft_wrap=isinstance(line, Text))
        if save and is_first_process():
            save.write_text(json_text(self, _VERSION))
        if plot:
            self._plot(plot)

    def _timed_peers(self) -> list[PeerResult]:
        return [it for it in self.against if it.microseconds]

    def _cells(self, index: int) -> dict[str, str]:
        result = self.results[index]
        cells = {self._tokens_heading: str(result.tokens), _TIME: f"{result.microseconds:.1f}"}
        details = self._details(result)
        if not self._timed_peers():
            return cells | details
        cells[self._path_heading] = details[self._path_heading]  # There is no room for the rest.
        for peer in self._timed_peers():
            cells[peer.name] = "-"
            if index < len(peer.microseconds):
                time = peer.microseconds[index]
                cells[peer.name] = f"{time:.1f} ({time / result.microseconds:.2f}×)"
        return cells

    def _notes(self) -> Iterator[str]:
        if self._timed_peers():
            yield "A baseline's column has its µs per round, and that time over ours."
        for peer in self.against:
            if peer.microseconds:
                yield f"{peer.name}: {peer.path}"
            if peer.reason and peer.microseconds:
                tokens = self.results[len(peer.microseconds) - 1].tokens
                yield f"{peer.name} stopped after {tokens} token{'s' * (tokens > 1)}: {peer.reason}"
            elif peer.reason:
                yield f"{peer.name} was not timed: {peer.reason}"
        if self.ranks_take_turns:
            yield "These processes take turns on a GPU, so the times are mostly time slices."
        if self.workload.validate:
            which = " that has a time" if self.against else ""
            yield f"Every size{which} gave the expected answer."

    def _lines(self) -> list[Text | Table]:
        table = Table()
        for heading in self._cells(0):
            table.add_column(heading, justify="right", overflow="fold")
        for index in range(len(self.results)):
            table.add_row(*map(Text, self._cells(index).values()))
        return [Text(f"{self._title()}\n{self.hardware}"), table, *map(Text, self._notes())]

    def _plot(self, path: Path) -> None:
        times = {self._package: [it.microseconds for it in self.results]}
        for peer in self._timed_peers():
            missing = len(self.results) - len(peer.microseconds)
            times[peer.name] = [*peer.microseconds, *[math.nan] * missing]
        panels = {_TIME: times}
        kilobytes = [it.gigabytes_per_second * it.microseconds for it in self.results]
        if any(kilobytes):  # A single rank sends nothing.
            panels[self._bandwidth_heading] = {
                name: [size / time for size, time in zip(kilobytes, line, strict=True)]
                for name, line in times.items()
            }
        tokens = [it.tokens for it in self.results]
        save_plot(path, f"{self._title()}\n{self.hardware}", self._tokens_heading, tokens, panels)
