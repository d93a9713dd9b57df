"""The suite and the commands under torchrun and mpiexec."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

RANKS = 2
HERE = Path(__file__).parent
LAUNCHERS = ["torchrun", "mpiexec"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        bool({"RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"} & set(os.environ)),
        reason="a launcher has started this process already",
    ),
]


def launch(launcher, module, *arguments):
    """Standard output of `python -m module` on every rank, which must succeed."""
    if launcher == "torchrun":
        start = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        start += ["--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    else:
        folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        mpiexec = shutil.which("mpiexec", path=folders) or pytest.skip("needs the mpich wheel")
        start = [mpiexec, "-n", str(RANKS), sys.executable]
    command = [*start, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            output, _ = job.communicate(timeout=240)
        finally:
            job.terminate()  # Unlike a kill, this lets the launcher stop its ranks.
    assert job.returncode == 0, output
    return output


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_suite_runs_on_a_launchers_ranks(launcher):
    files = [HERE / "test_any_communicator.py", HERE / "test_transformer_block.py"]
    options = ["-q", "--exitfirst", "-p", "no:cacheprovider", "-k", "not cuda"]
    assert launch(launcher, "pytest", *options, *files).count("4 passed") == RANKS


@pytest.mark.parametrize(
    ("launcher", "device"),
    [
        ("torchrun", "cpu"),
        ("mpiexec", "cpu"),
        pytest.param("torchrun", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_demo_prints_once(launcher, device):
    output = launch(launcher, "ep_backends", "demo", "--device", device)
    assert f"{RANKS} ranks" in output
    assert output.count("OK") == 1


@pytest.mark.parametrize(
    ("launcher", "backend"), [("torchrun", "nvlink_one_sided"), ("mpiexec", "torch_distributed")]
)
def test_bench_prints_one_json_document(launcher, backend):
    options = ["--tokens=1,16", "--hidden-size=256", "--validate", "--json", "--device=cpu"]
    report = json.loads(launch(launcher, "ep_backends", "bench", "--backend", backend, *options))
    assert report["hardware"]["ranks"] == RANKS
    assert [result["tokens"] for result in report["results"]] == [1, 16]
