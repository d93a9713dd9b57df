import os
import signal
import threading

import pytest

from mnnvl_memory import PeerTimeoutError
from mnnvl_memory.local import run_ranks

both_modes = pytest.mark.parametrize("mode", ["threads", "processes"])


def describe(context, label):
    context.synchronize()
    return label, context.rank, context.world_size, context.process_group is not None


@both_modes
def test_results_come_back_by_rank(mode):
    results = run_ranks(describe, 2, "x", mode=mode, device="cpu")
    assert results == [("x", rank, 2, mode == "processes") for rank in range(2)]


def fail_while_the_others_wait(context):
    if context.rank == 1:
        raise PeerTimeoutError(2, "dispatch", 7, 1.5)
    context.comm.barrier()


@both_modes
def test_the_first_exception_reaches_the_caller_intact(mode):
    with pytest.raises(PeerTimeoutError, match="raised on rank 1") as caught:
        run_ranks(fail_while_the_others_wait, 3, mode=mode, device="cpu")
    assert (caught.value.peer, caught.value.phase, caught.value.round) == (2, "dispatch", 7)


def die_on_rank_1(context):
    context.comm.barrier()
    if context.rank == 1:
        os._exit(1)
    return "alive"


def test_a_dead_process_is_an_error_unless_it_may_die():
    with pytest.raises(RuntimeError, match="rank 1 died"):
        run_ranks(die_on_rank_1, 2, mode="processes", device="cpu")
    results = run_ranks(die_on_rank_1, 2, mode="processes", device="cpu", may_die=[1])
    assert results == ["alive", None]


def test_a_rank_that_never_finishes_is_named():
    release = threading.Event()
    with pytest.raises(TimeoutError, match=r"1\] did not finish"):
        run_ranks(lambda it: it.rank == 0 or release.wait(), 2, device="cpu", timeout_sec=0.2)
    release.set()


def test_ctrl_c_stops_threads_at_their_next_collective():
    threads = []

    def meet_for_ever(context):
        threads.append(threading.current_thread())
        context.comm.barrier()
        if context.rank == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            context.comm.barrier()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_ranks(meet_for_ever, 3, device="cpu", timeout_sec=10)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [thread.is_alive() for thread in threads] == [False] * 3


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="world_size must be positive"):
        run_ranks(describe, 0)
    with pytest.raises(ValueError, match="mode must be"):
        run_ranks(describe, 1, mode="fibers")
