"""What the commands of every package share: ranks, output and errors.

A command runs the same code on local ranks and under torchrun or mpiexec:

    app = CommandLine(help="...")

    @app.command()
    def bench(ranks: RanksOption = None, device: DeviceOption = None, json: JsonOption = False):
        report = run_on_ranks(measure, ranks=ranks, device=device)[0]
        print_json(report, version=1) if json else console().print(as_table(report))
"""

from __future__ import annotations

from ._app import CommandLine
from ._bench import BenchReport
from ._options import (
    AgainstOption,
    AgainstTimeoutOption,
    DeviceOption,
    HiddenSizeOption,
    JsonOption,
    PlotOption,
    ProcessesOption,
    RanksOption,
    SaveOption,
    TimeoutOption,
    TokensOption,
    ValidateOption,
    token_counts,
)
from ._output import console, in_each_domain, print_json, progress, report_selftest, save_plot
from ._peers import FlashInfer, PeerResult, time_peers
from ._ranks import Hardware, own_domain, ranks_take_turns, run_on_ranks

__all__ = [
    "AgainstOption",
    "AgainstTimeoutOption",
    "BenchReport",
    "CommandLine",
    "DeviceOption",
    "FlashInfer",
    "Hardware",
    "HiddenSizeOption",
    "JsonOption",
    "PeerResult",
    "PlotOption",
    "ProcessesOption",
    "RanksOption",
    "SaveOption",
    "TimeoutOption",
    "TokensOption",
    "ValidateOption",
    "console",
    "in_each_domain",
    "own_domain",
    "print_json",
    "progress",
    "ranks_take_turns",
    "report_selftest",
    "run_on_ranks",
    "save_plot",
    "time_peers",
    "token_counts",
]
