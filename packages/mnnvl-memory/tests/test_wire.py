"""A process group as a transport: what arrives, and how its waits end."""

import logging
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mnnvl_memory import PeerMismatchError, PeerTimeoutError, SetupError, TorchDistBackend
from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.local import run_ranks
from mnnvl_memory.wire import Wire

NAMES = (10, 11, 12)


def open_wire(context, backend, timeout_sec):
    monitor = FaultMonitor(context.device, timeout_sec, ("first", "second"))
    group = dist.new_group(backend=backend)
    return Wire(context.comm, group, context.device, monitor, NAMES), monitor


def rows_arrive_and_a_mismatch_leaves_it_usable(context, backend):
    rank, (wire, _) = context.rank, open_wire(context, backend, 60)
    with pytest.raises(PeerMismatchError, match=r"dtype is torch.\w+ on rank \d and") as caught:
        wire.agree(0, 1, {"rows": 4, "dtype": torch.half if rank == 2 else torch.bfloat16})
    assert "on rank 2" in str(caught.value)
    assert "number 12 in the group" in str(caught.value)
    assert "rows" not in str(caught.value)
    sent = [rank * member for member in range(3)]  # Rank 0 sends and gets nothing.
    with torch.inference_mode():
        received = wire.agree(0, 1, {"rows": 4}, sent)
        rows = torch.full((sum(sent), 2), rank, dtype=torch.bfloat16, device=context.device)
        arrived = wire.all_to_all(rows, sent, received)
        assert arrived[:, 1].tolist() == [1] * rank + [2] * 2 * rank
        own = torch.tensor([rank, 7], device=context.device)
        assert wire.all_gather(own).tolist() == [[0, 7], [1, 7], [2, 7]]
        assert wire.all_gather(own[:0]).shape == (3, 0)


def a_frozen_rank_ends_in_a_timeout(context, backend, after_headers):
    wire, monitor = open_wire(context, backend, 1)
    rows = torch.ones(4, device=context.device)
    if after_headers:
        wire.agree(1, 5, {})
    if context.rank != 1:
        with pytest.raises(PeerTimeoutError, match="second phase of round 5") as caught:
            wire.all_gather(rows) if after_headers else wire.agree(1, 5, {})
        assert caught.value.peer == (11 if backend == "gloo" else -1)
        for later in (monitor.check, lambda: wire.all_gather(rows)):
            with pytest.raises(PeerTimeoutError):
                later()
        assert rows.sum().item() == 4  # The stream is not held up.
    with pytest.raises(SetupError, match="pass a new one"):
        Wire(context.comm, wire.group, context.device, monitor)
    if context.rank != 1:
        dist.destroy_process_group(wire.group)
    context.comm.barrier()


def a_late_rank_is_logged(context, backend):
    with mock.patch.dict(os.environ, MNNVL_WARN_SEC="0.1"):
        wire, monitor = open_wire(context, backend, 60)
    lines = []
    logging.getLogger("mnnvl_memory.faults").addFilter(lambda it: lines.append(it.getMessage()))
    time.sleep(context.rank == 1)
    wire.agree(0, 1, {})
    monitor.report()
    assert context.rank == 1 or any("goes on waiting" in line for line in lines)


def scenarios(context, backend):
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host-{context.rank}", NCCL_SOCKET_IFNAME="lo")
    rows_arrive_and_a_mismatch_leaves_it_usable(context, backend)
    a_late_rank_is_logged(context, backend)
    for after_headers in (False, True):
        a_frozen_rank_ends_in_a_timeout(context, backend, after_headers)
    if backend == "gloo":
        wire, _ = open_wire(context, backend, 60)
        survivors = TorchDistBackend().Split(context.rank == 1, context.rank)
        if context.rank == 1:
            os._exit(0)
        with pytest.raises(PeerTimeoutError, match=r"^rank 1 "):
            wire.agree(0, 1, {})
        survivors.barrier()


def test_over_gloo(device):
    run_ranks(scenarios, 3, "gloo", mode="processes", device=device, may_die=[1], timeout_sec=120)


@pytest.mark.gpu
def test_over_nccl():
    run_ranks(scenarios, 3, "nccl", mode="processes", device="cuda", timeout_sec=120)
