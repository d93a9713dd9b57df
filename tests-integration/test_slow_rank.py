"""Two tensor-parallel pairs inside expert parallelism of four, and rank 3 is slow in each step.

Only rank 2 waits for it in the all-reduce, so ranks 0 and 1 then wait for rank 2 in the layer.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from test_stuck_rank import status, wait_until

import allreduce_fusion as ar
import ep_backends as ep
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

BF16, HIDDEN, SLOW_SEC = torch.bfloat16, 128, 0.05
MANUAL = Path(__file__).parents[1] / "docs/monitoring.md"
PROMETHEUS = os.environ.get("MNNVL_TEST_PROMETHEUS")


def serve(context, folder):
    rank, device = context.rank, context.device
    pair = {"comm_backend": context.comm.Split(rank // 2, 0), "device": device}
    workspace = ar.create_allreduce_fusion_workspace("auto", 2, rank % 2, 4, HIDDEN, BF16, **pair)
    sizes = (1, 128, HIDDEN), (1, HIDDEN, 64)
    layer = ep.MoELayer(
        ep.BootstrapConfig(4, rank, device=device),
        ep.MoEEpCommParams(4, 4, 4, HIDDEN),
        ep.MoEWeightPack(*(torch.zeros(it, dtype=BF16).to(device) for it in sizes)),
        comm_backend=context.comm,
    )
    x, weights = torch.ones(4, HIDDEN, dtype=BF16).to(device), torch.ones(4, 4).to(device)
    ids = torch.arange(4, dtype=torch.int32).repeat(4, 1).to(device)
    summed, output = torch.empty_like(x), torch.empty_like(x)

    def step():
        layer(ar.allreduce_fusion(x, workspace, 0, output=summed), ids, weights, output=output)

    context.synchronize()
    step()
    run = capture_graph(context, step).replay if device.type == "cuda" else step
    pids = context.comm.allgather(os.getpid())
    if rank == 0:
        (folder / "partial").write_text(json.dumps(pids))
        (folder / "partial").rename(folder / "pids")
    while not any(context.comm.allgather((folder / "end").exists())):
        time.sleep(SLOW_SEC * (rank == 3))
        run()
        context.synchronize()
    layer.check()
    layer.destroy()
    workspace.destroy()


@contextmanager
def running_job(folder, mode, device):
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_ranks, serve, 4, folder, mode=mode, device=device)
        try:
            wait_until((folder / "pids").exists, job)
            yield job, json.loads((folder / "pids").read_text())
        finally:
            (folder / "end").touch()
        job.result()


@pytest.mark.slow
def test_status_names_the_slow_rank(device, tmp_path):
    mode = "processes" if device == "cpu" else "threads"
    with running_job(tmp_path, mode, device) as (job, pids):
        options, began = [f"--pid={it}" for it in set(pids)], time.monotonic()
        wait_until(lambda: time.monotonic() > began + 4, job)
        wait_until(lambda: json.loads(status("--json", *options))["slow"][:1] == [3], job)
        shown = status(*options)
    assert re.match(rf"rank 3 \(pid {pids[3]} on .*\) is slow", shown.splitlines()[-1])
    assert re.search(r"│ 2 .*all-reduce of ranks 2, 3 .*round \d+: .* time for rank 3 ", shown)


def start(stack, folder, job, ready, *command):
    """Run a server until `stack` ends. Gives the group of `ready`, once its output matches."""
    with (log := folder / f"{time.monotonic_ns()}.log").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    stack.callback(process.wait)
    stack.callback(process.kill)
    wait_until(lambda: process.poll() is not None or re.search(ready, log.read_text()), job)
    assert process.poll() is None, log.read_text()
    return re.search(ready, log.read_text())[1]


@pytest.mark.skipif(not PROMETHEUS, reason="opt in with `./run test -s prometheus`")
def test_the_manuals_rules_and_query_name_the_slow_rank_in_prometheus(tmp_path):
    blocks = dict(re.findall(r"^```(yaml|promql)\n(.*?)^```", MANUAL.read_text(), re.M | re.S))
    (tmp_path / "rules.yml").write_text(blocks["yaml"])
    with running_job(tmp_path, "processes", "cpu") as (job, pids), ExitStack() as stack:
        exporter = sys.executable, "-m", "mnnvl_memory", "metrics", "--port=0"
        targets = [  # Each pair has its own, as if on a host of its own.
            start(stack, tmp_path, job, r"http://(127\.0\.0\.1:\d+)/", *exporter, *options)
            for options in ([f"--pid={it}" for it in pair] for pair in (pids[:2], pids[2:]))
        ]
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "mnnvl", "static_configs": [{"targets": targets}]}],
        }
        (tmp_path / "config.yml").write_text(json.dumps(config))
        with socket.create_server(("127.0.0.1", 0)) as free:
            server = f"127.0.0.1:{free.getsockname()[1]}"
        files = f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"
        command = PROMETHEUS, *files, f"--web.listen-address={server}"
        start(stack, tmp_path, job, "(ready to receive web requests)", *command)

        def ask(query):
            url = f"http://{server}/api/v1/query?{urlencode({'query': query})}"
            with build_opener(ProxyHandler({})).open(url) as response:
                found = json.load(response)["data"]["result"]
            return [(it["metric"], float(it["value"][1])) for it in found]

        wait_until(lambda: ask("ALERTS"), job)
        wait_until(lambda: ask('ALERTS{alertstate="firing"}'), job)
        ((alert, _),), ranking = ask("ALERTS"), ask(blocks["promql"])
        passed_on = ask('rate(mnnvl_wait_seconds_total{rank="0", peer="2"}[1m])')
        load = ask("sum by (expert) (rate(mnnvl_expert_rows_total[1m]) > 0)")
    assert (alert["alertname"], alert["rank"]) == ("MnnvlRankIsLate", "3")
    assert alert["process"].endswith(f":{pids[3]}")
    assert (ranking[0][0]["rank"], len(ranking)) == ("3", 4)
    assert passed_on[0][1] > 0.2 > ranking[1][1]
    assert len(load) == 4
