"""The `ep-backends` command."""

from mnnvl_memory.commands import CommandLine

from . import bench, demo, selftest

app = CommandLine(
    help="Expert-parallel dispatch and combine. Commands start local ranks, or run unchanged under "
    "torchrun and mpiexec with one rank per GPU.",
    package="ep-backends",
)
for command in (demo.demo, bench.bench, bench.show, selftest.selftest):
    app.command()(command)
