import json
import shutil
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

from mnnvl_memory import _cli
from mnnvl_memory._cli.doctor import _ask_each_rank, _describe_imex
from mnnvl_memory._cli.network import describe_domains
from mnnvl_memory._memory import hosts
from mnnvl_memory._memory.links import Link
from mnnvl_memory.domains import Domains
from mnnvl_memory.kernels import _nvcc
from mnnvl_memory.local import run_ranks
from mnnvl_memory.wire import Wire

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
MPIEXEC = ["mpiexec", "-n", "2", sys.executable]
needs_mpi = pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs mpiexec")


def checks_of(report):
    assert report["version"] == 1
    for check in report["checks"]:
        assert check["detail"]
        assert bool(check["remedy"]) == (check["status"] != "yes")
    return {check["name"]: check for check in report["checks"]}


def test_local_ranks_prove_what_works_and_explain_the_rest(device):
    result = CliRunner().invoke(_cli.app, ["doctor", "--json", "--ranks=2", f"--device={device}"])
    assert result.exit_code == 0, result.output
    checks = checks_of(json.loads(result.stdout))
    assert checks["shared memory"]["status"] == checks["compiler"]["status"] == "yes"
    assert checks["POSIX_FD handles"]["status"] == "yes"
    for name in ("GPU", "kernel"):
        assert checks[name]["status"] == ("yes" if device == "cuda" else "no")


@pytest.mark.gpu
def test_a_gpu_that_cannot_run_a_kernel_fails_the_command(monkeypatch):
    monkeypatch.setattr(_nvcc, "_driver_major", lambda: 11)
    result = CliRunner().invoke(_cli.app, ["doctor", "--json", "--ranks=1", "--device=cuda"])
    checks = checks_of(json.loads(result.stdout))
    assert (result.exit_code, checks["shared memory"]["status"]) == (1, "yes")
    assert "do not load with this driver" in checks["kernel"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [TORCHRUN, pytest.param(MPIEXEC, marks=needs_mpi)], ids=["torchrun", "mpiexec"]
)
def test_a_launched_job_prints_one_report(launcher, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [*launcher, "-m", "mnnvl_memory", "doctor", "--json", "--device=cpu"]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200)
    report = json.loads(result.stdout)
    assert (report["ranks"], report["usable"]) == (2, True)
    assert checks_of(report)["shared memory"]["status"] == "yes"


@pytest.fixture
def doctor_on_hosts(monkeypatch):
    """Runs it on threads, each of which takes itself for a rank on the host of its letter."""

    def run(letters, *options):
        def identity():
            return letters[int(threading.current_thread().name.removeprefix("rank-"))]

        monkeypatch.setattr(hosts, "_host_identity", identity)
        monkeypatch.setattr(_nvcc, "_candidates", list)
        arguments = ["doctor", "--device=cpu", f"--ranks={len(letters)}", *options]
        return CliRunner().invoke(_cli.app, arguments, env={"COLUMNS": "300"})

    return run


@pytest.mark.parametrize(("letters", "is_even"), [("aabb", True), ("aab", False)])
def test_hosts_with_no_fabric_are_sent_to_the_network(doctor_on_hosts, letters, is_even):
    result = doctor_on_hosts(letters, "--json")
    report = json.loads(result.stdout)
    checks = checks_of(report)
    assert (result.exit_code, report["domains"][0]) == (0, [0, 1])
    assert checks["shared memory"]["status"] == checks["network"]["status"] == "yes"
    assert ("as many ranks in every domain" in checks["NVLink domains"]["remedy"]) != is_even
    assert "nvidia-imex" not in result.stdout


def test_a_network_that_garbles_words_fails_the_command(doctor_on_hosts, monkeypatch):
    monkeypatch.setattr(Wire, "all_gather", lambda _, own: own.repeat(2))
    result = doctor_on_hosts("ab")
    assert result.exit_code == 1
    assert "are not those that were sent" in result.stdout
    assert "NCCL_SOCKET_IFNAME" in result.stdout
    assert "none was found" in result.stdout
    assert "pip install 'mnnvl-memory[cuda]'" in result.stdout


def test_the_daemon_is_advised_where_nvlink_joins_the_domains():
    links = ((Link.LOCAL, Link.NVLINK), (Link.NVLINK, Link.LOCAL))
    assert "IMEX" in describe_domains(Domains(((0,), (1,)), 0), links)[1]
    assert not describe_domains(Domains(((0,), (1,)), 0, are_given=True), links)[1]


def test_ranks_in_different_cliques_are_named():
    def rank_main(context):
        clique = f"clique {context.rank // 2}"
        return _ask_each_rank(context.comm, "fabric clique", lambda: clique, must_match=True)

    (check,) = set(run_ranks(rank_main, 3, device="cpu"))
    assert (check.status, check.detail) == ("no", "ranks 0, 1: clique 0; rank 2: clique 1")


def test_an_imex_channel_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(_cli._doctor, "_IMEX_CHANNELS", tmp_path)
    with pytest.raises(RuntimeError, match="no channel"):
        _describe_imex()
    (tmp_path / "channel3").touch()
    assert _describe_imex() == "channel3"
