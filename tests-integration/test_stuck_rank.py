"""Two tensor-parallel pairs inside expert parallelism of four, and rank 3 freezes."""

import json
import logging
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

import allreduce_fusion as ar
import ep_backends as ep
from mnnvl_memory import _cli, _watcher
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

HIDDEN = 64


def serve(context, folder):
    rank, device = context.rank, context.device
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    shape = (2, rank % 2, 4, HIDDEN, torch.bfloat16)
    workspace = ar.create_allreduce_fusion_workspace("auto", *shape, group=pair, device=device)
    bootstrap = ep.BootstrapConfig(4, rank, process_group=context.process_group, device=device)
    params = ep.MoEEpCommParams(4, 4, 4, HIDDEN)
    backend = ep.create_communication(bootstrap, params, "nvlink_one_sided")
    x = torch.ones(4, HIDDEN, dtype=torch.bfloat16, device=device)
    ids = torch.arange(4, dtype=torch.int32, device=device).repeat(4, 1)
    output = torch.empty_like(x)

    def step():
        rows = backend.dispatch(ar.allreduce_fusion(x, workspace, 0), ids).hidden_states
        backend.combine(rows, output=output)

    step()
    run = capture_graph(context, step).replay if device.type == "cuda" else step
    pids = context.comm.allgather(os.getpid())
    output.zero_()
    context.synchronize()
    _watcher._watcher.sweep()  # Whatever set-up has to say is now said.
    logging.getLogger("mnnvl_memory").addHandler(logging.FileHandler(folder / f"{rank}.log"))
    context.synchronize()
    if rank == 3:
        (folder / "partial").write_text(json.dumps(pids))
        (folder / "partial").rename(folder / "pids")
        os.kill(os.getpid(), signal.SIGSTOP)
    run()
    context.synchronize()
    workspace.check()
    backend.check()
    return output.unique().tolist()


def status(*arguments):
    result = CliRunner().invoke(_cli.app, ["status", *map(str, arguments)], env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result.stdout


def wait_until(condition, job):
    deadline = time.monotonic() + 120
    while not condition():
        assert not job.done(), job.result()
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_the_logs_and_status_lead_to_the_frozen_rank_before_the_timeout(
    device, tmp_path, monkeypatch
):
    monkeypatch.setenv("MNNVL_WARN_SEC", "2")
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "200")
    host = socket.gethostname()

    def log_of(rank):
        return (tmp_path / f"{rank}.log").read_text()

    def waited_for_rank_3():
        workspaces = json.loads(status("--json", options[2]))["workspaces"]
        (counts,) = (it["counts"] for it in workspaces if it["kind"] == "all-reduce")
        return counts["waited_sec"][1]

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_ranks, serve, 4, tmp_path, mode="processes", device=device)
        wait_until((tmp_path / "pids").exists, job)
        pids = json.loads((tmp_path / "pids").read_text())
        options = [f"--pid={pid}" for pid in pids]
        try:
            wait_until(lambda: all(map(log_of, range(3))), job)
            logs = [log_of(rank) for rank in range(3)]
            so_far = waited_for_rank_3()
            wait_until(lambda: waited_for_rank_3() > so_far + 0.5, job)
            shown = status(*options)
            for name, part in (("a", options[:2]), ("b", options[2:])):
                (tmp_path / name).write_text(status("--json", *part))
        finally:
            os.kill(pids[3], signal.SIGCONT)
        assert job.result() == [[8]] * 4

    assert logs[2].startswith("rank 2 has waited over 2 s for rank 3 in the ")
    assert f"[all-reduce of ranks 2, 3: rank 3 is pid {pids[3]} on {host} and number 1" in logs[2]
    for rank in (0, 1):
        assert logs[rank].startswith(f"rank {rank} has waited over 2 s for rank")
        assert "[one-sided all-to-all of ranks 0-3: rank " in logs[rank]
    verdict = f"rank 3 (pid {pids[3]} on {host}) is stuck: its process is stopped"
    assert shown.splitlines()[-1] == verdict
    assert re.search(r"│ 0 .*all-to-all .*│ dispatch 2, combine 1: ", shown)
    merged = json.loads(status("--json", tmp_path / "a", tmp_path / "b"))
    assert (merged["stuck"], merged["conclusion"], len(merged["workspaces"])) == ([3], verdict, 8)
    assert status(*options).startswith("no process of this user has a workspace")
