"""The `allreduce-fusion` command."""

from mnnvl_memory.commands import CommandLine

from . import bench, demo, selftest

app = CommandLine(
    help="Fused tensor-parallel collectives. Commands start local ranks, or run unchanged under "
    "torchrun and mpiexec with one rank per GPU.",
    package="allreduce-fusion",
)
for command in (demo.demo, bench.bench, bench.show, selftest.selftest):
    app.command()(command)
