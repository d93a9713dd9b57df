"""The plumbing of the commands. Run as a script, this file is the command under test."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from select import select
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import typer

from mnnvl_memory.commands import (
    CommandLine,
    DeviceOption,
    Hardware,
    JsonOption,
    PlotOption,
    ProcessesOption,
    RanksOption,
    console,
    print_json,
    progress,
    run_on_ranks,
    save_plot,
)
from mnnvl_memory.local._launchers import end_job

app = CommandLine(help="Adds up the ranks.")


def add_up(context, failing_rank):
    if context.rank == failing_rank:
        raise ValueError("this [rank] is unwell")
    total = sum(sum(context.comm.allgather(context.rank)) for _ in progress(context, [0], "adding"))
    reduced = None
    if context.process_group is not None:
        value = torch.tensor(context.rank, device=context.device)
        dist.all_reduce(value, group=context.process_group)
        reduced = value.item()
    return {"hardware": Hardware.of(context), "total": total, "reduced": reduced}


@app.command()
def add(
    ranks: RanksOption = None,
    device: DeviceOption = "cpu",
    processes: ProcessesOption = False,
    json: JsonOption = False,
    plot: PlotOption = None,
    failing_rank: int = -1,
    status: int = 0,
):
    reports = run_on_ranks(add_up, failing_rank, ranks=ranks, device=device, processes=processes)
    if json:
        print_json({**reports[-1], "undefined": [float("nan")]}, version=3)
    else:
        console().print(f"{reports[0]['hardware']}: {reports[0]['total']}")
    if plot:
        save_plot(plot, "Sums", "ranks", [1, 2], {"total": {"a line": [1, 3]}})
    raise typer.Exit(status)


def compute_for_a_minute(context, ending):
    context.comm.barrier()
    if context.rank == 0:
        if ending == "error":
            raise ValueError("unwell")
        command = int(os.environ["COMMAND_PID"])
        os.kill(command, signal.Signals[ending])
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        torch.ones(64, 64) @ torch.ones(64, 64)
    os.write(1, b"a rank outlived its command")


@app.command()
def stay_busy(ending: str, processes: ProcessesOption = False):
    os.environ["COMMAND_PID"] = str(os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    run_on_ranks(compute_for_a_minute, ending, ranks=2, device="cpu", processes=processes)


def call(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        app(["add", *map(str, arguments)])
    return end.value.code, *capsys.readouterr()


def launch(launcher, ranks, *arguments):
    if launcher == "torchrun":
        start = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        start += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    else:
        pytest.importorskip("mpi4py")
        mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
        mpiexec = mpiexec or shutil.which("mpiexec")
        start = [mpiexec or pytest.skip("needs the mpich wheel"), "-n", str(ranks), sys.executable]
    command = [*start, __file__, "add", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_four_local_ranks_print_once(capsys):
    assert call(capsys) == (0, "4 ranks on the CPU: 6\n", "")


def test_json_is_versioned_and_strict(capsys):
    _, output, _ = call(capsys, "--ranks", 3, "--json")
    assert json.loads(output) == {
        "version": 3,
        "hardware": {"ranks": 3, "device": "CPU", "gpus": 0, "domains": [[0, 1, 2]]},
        "total": 3,
        "reduced": None,
        "undefined": [None],
    }


def test_an_error_takes_one_line_and_names_the_rank(capsys):
    line = "error: this [rank] is unwell (raised on rank 2)\n"
    assert call(capsys, "--failing-rank", 2) == (1, "", line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status"),
    [("SIGINT", 130), ("error", 1), ("SIGINT --processes", 130), ("SIGKILL --processes", -9)],
)
def test_busy_ranks_end_with_their_command(arguments, status):
    command = [sys.executable, __file__, "stay-busy", *arguments.split()]
    # Ranks share the output pipe, so this returns only once they are gone too.
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr


def test_the_traceback_is_there_on_request(capsys, monkeypatch):
    monkeypatch.setenv("MNNVL_TRACEBACK", "1")
    assert "in add_up" in call(capsys, "--failing-rank", 2)[2]


def test_the_progress_bar_stays_off_standard_output(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, output, errors = call(capsys, "--json")
    assert json.loads(output)["total"] == 6
    assert "adding" in errors


def test_a_bad_setting_ends_the_command_before_it_starts(capsys, monkeypatch):
    monkeypatch.setenv("MNNVL_ON_FAULT", "die")
    assert call(capsys) == (
        1,
        "",
        "error: MNNVL_ON_FAULT must be one of ('log', 'exit'), not 'die'\n",
    )


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        app(["--version"])
    assert capsys.readouterr().out == f"mnnvl-memory {importlib.metadata.version('mnnvl-memory')}\n"


def test_a_plot_is_written(capsys, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert call(capsys, "--plot=~/sums.png")[0] == 0
    assert (tmp_path / "sums.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["missing/sums.png", "sums.txt"])
def test_a_plot_that_cannot_be_written_is_refused_before_the_run(capsys, tmp_path, name):
    status, output, errors = call(capsys, "--plot", tmp_path / name)
    assert (status, output) == (2, "")
    assert "Invalid value" in errors


@pytest.mark.parametrize(
    ("ranks", "gpus", "text"),
    [
        (8, 1, "8 ranks on one H100, so nothing crosses NVLink"),
        (8, 8, "8 ranks on 8 × H100"),
        (8, 2, "8 ranks sharing 2 × H100"),
    ],
)
def test_hardware_says_when_ranks_share_a_gpu(ranks, gpus, text):
    assert str(Hardware(ranks, "H100", gpus)) == text


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_a_launchers_ranks_form_a_process_group_and_print_once_before_any_exits(launcher):
    result = launch(launcher, 2, "--json", "--processes", "--status=1")
    assert result.returncode != 0
    report, _ = json.JSONDecoder().raw_decode(result.stdout)
    assert (report["hardware"]["ranks"], report["total"], report["reduced"]) == (2, 1, 1)
    assert result.stdout.count('"version"') == 1


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_an_error_on_one_of_a_launchers_ranks_ends_the_job(launcher):
    result = launch(launcher, 2, "--failing-rank=1")
    assert result.returncode != 0
    assert "error: this [rank] is unwell (raised on rank 1)\n" in result.stderr


def test_an_mpi_job_is_aborted_only_once_its_launcher_has_read_the_error(monkeypatch):
    reading, writing = os.pipe()
    read, mpi = [], mock.Mock()
    mpi.COMM_WORLD.Abort.side_effect = lambda _: sys.exit(bool(select([reading], [], [], 0)[0]))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", mpi)
    late_launcher = threading.Timer(0.2, lambda: read.append(os.read(reading, 99)))
    with open(reading), open(writing, "w") as stderr, contextlib.redirect_stderr(stderr):
        stderr.write("error")
        late_launcher.start()
        with pytest.raises(SystemExit) as aborted:
            end_job(1)
        late_launcher.join()
    assert (aborted.value.code, read) == (False, [b"error"])


def test_a_rank_count_that_contradicts_the_launcher_is_reported_once():
    result = launch("mpiexec", 2, "--ranks=3")
    assert result.stderr.count("error: 3 ranks were asked for, but mpiexec started 2") == 1


if __name__ == "__main__":
    app()
