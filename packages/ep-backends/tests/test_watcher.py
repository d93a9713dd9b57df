"""A fault reaches a person with no further call. Run as a script, this is the program at fault."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
import torch
from reference import Play, Round
from variants import DEFAULT, create, every, on

from ep_backends import MoEEpCommParams
from mnnvl_memory import PeerTimeoutError
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

TIMEOUT_SEC = 1
MESSAGE = "a round has failed on rank 0: rank 1 "


def serve_until_rank_one_stops(context, variant, wait_for_report):
    """Rank 0 runs a fourth round alone, and ignores any error. Returns when that round began."""
    with create(context, variant, MoEEpCommParams(4, 4, 4, 64), timeout_sec=TIMEOUT_SEC) as backend:
        run = Play(context, backend, Round(3), 0).run
        if context.device.type == "cuda":
            run = capture_graph(context, run).replay
        for _ in range(3):
            run()
            context.synchronize()
        began = time.time()
        if context.rank == 0:
            with suppress(PeerTimeoutError):
                run()
        wait_for_report()
        context.synchronize()
        return began


@every(DEFAULT + on("cuda", "fence", "two_sided"))
def test_the_log_names_the_rank_that_stopped_once(variant, device, caplog):
    logged = threading.Event()

    def note(record):
        logged.set()
        return True

    with caplog.filtering(note), caplog.at_level(logging.ERROR):
        began, _ = run_ranks(
            serve_until_rank_one_stops, 2, variant, lambda: logged.wait(20), device=device
        )
    (record,) = caplog.records
    assert record.message.startswith(MESSAGE)
    assert "round 4" in record.message or variant == "two_sided"
    if device == "cuda":  # The promise is about replays, where only the watcher can see it.
        assert record.threadName == "mnnvl-watcher"
        assert record.created - began < TIMEOUT_SEC + 1


@pytest.mark.slow
@pytest.mark.parametrize(("on_fault", "status"), [("Exit", 70), ("", 0)])
def test_exit_ends_a_process_that_swallowed_the_error(device, on_fault, status):
    result = subprocess.run(
        [sys.executable, __file__, device],
        env={**os.environ, "MNNVL_ON_FAULT": on_fault},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == status, result.stderr
    assert MESSAGE in result.stderr
    assert ("went on" in result.stdout) == (status == 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_ranks(
        serve_until_rank_one_stops,
        2,
        "auto",
        lambda: time.sleep(2 * TIMEOUT_SEC),
        device=sys.argv[1],
    )
    sys.stdout.write("went on\n")
