"""The lifecycle that every collective shares, also when a rank stops or dies in the middle."""

import os
import signal
import time

import pytest

from mnnvl_memory import PeerGroup, PeerMemory, SetupError
from mnnvl_memory.local import run_ranks
from mnnvl_memory.workspace import Workspace


class Rounds:
    active_ranks = ()
    fault = None
    refuses_to_reset = False

    def reset(self, active_ranks):
        if self.refuses_to_reset:
            raise MemoryError("no room")
        self.active_ranks, self.fault = tuple(active_ranks), None

    def check(self):
        if self.fault:
            raise self.fault

    def require_idle(self, action):
        pass


def create(context):
    return Workspace(context.comm, PeerMemory(PeerGroup(context.comm, device="cpu"), 64), Rounds)


def test_a_recovery_that_fails_on_one_rank_leaves_all_unusable_until_it_is_repeated():
    def rank_main(context):
        workspace = create(context)
        workspace.rounds.refuses_to_reset = context.rank == 1
        with pytest.raises(SetupError, match="rank 1: MemoryError"):
            workspace.recover()
        for use in (workspace.ready, workspace.check):
            with pytest.raises(RuntimeError, match="must be repeated"):
                use()
        workspace.rounds.refuses_to_reset = False
        workspace.recover()
        assert workspace.is_intact()

    run_ranks(rank_main, 2, device="cpu")


def test_a_checkpoint_keeps_the_active_ranks_and_closing_is_final():
    def rank_main(context):
        workspace = create(context)
        workspace.rounds.active_ranks = (context.rank,)
        workspace.suspend()
        assert not workspace.has_memory
        workspace.resume(context.comm)
        assert workspace.ready().active_ranks == (context.rank,)
        workspace.rounds.fault = RuntimeError("forgotten with the workspace")
        for _ in range(2):
            workspace.close()
        workspace.check()
        for use in (workspace.ready, workspace.suspend, workspace.recover):
            with pytest.raises(RuntimeError, match="destroyed"):
                use()

    run_ranks(rank_main, 2, device="cpu")


def _lose_rank_one(context, step, signal_name):
    workspace = None if step == "create" else create(context)
    if step == "resume":
        workspace.suspend()
    victim = context.comm.allgather(os.getpid())[1]
    if context.rank == 1:
        time.sleep(0.2)  # The others have left the exchange above.
        os.kill(victim, signal.Signals[signal_name])
    os.environ["MNNVL_SETUP_TIMEOUT_SEC"] = "1"
    action = {
        "create": lambda: create(context),
        "suspend": lambda: workspace.suspend(),
        "resume": lambda: workspace.resume(context.comm),
        "recover": lambda: workspace.recover(),
    }[step]
    with pytest.raises(SetupError) as first:
        action()
    with pytest.raises(SetupError, match="cannot use this communicator"):
        action()
    if signal_name == "SIGSTOP":
        os.kill(victim, signal.SIGKILL)
    return str(first.value)


@pytest.mark.parametrize(
    ("signal_name", "outcome"),
    [("SIGSTOP", "did not finish within 1 s"), ("SIGKILL", "lost contact with a rank")],
)
@pytest.mark.parametrize(
    ("step", "name"),
    [
        ("create", "choosing a device"),
        pytest.param("suspend", "preparing a checkpoint", marks=pytest.mark.slow),
        pytest.param("resume", "remapping", marks=pytest.mark.slow),
        ("recover", "recovering"),
    ],
)
def test_a_lost_rank_ends_the_step_in_a_setup_error(step, name, signal_name, outcome):
    options = {"mode": "processes", "device": "cpu", "may_die": [1], "timeout_sec": 60}
    message, _ = run_ranks(_lose_rank_one, 2, step, signal_name, **options)
    assert message.startswith(f"{name} {outcome}")
