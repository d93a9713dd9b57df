"""Three CPU ranks for a state machine to drive. `./run test -s fuzz` runs many more sequences."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine

from mnnvl_memory.comm import ThreadBackend

EVERYONE = (0, 1, 2)
GROUPS = [it for size in (3, 2, 1) for it in itertools.combinations(EVERYONE, size)]
LONG_RUN = os.environ.get("MNNVL_TEST_SEQUENCES")

choices = st.integers(0, 5)
groups = st.sampled_from(GROUPS)


def sequences(count):
    return settings(
        max_examples=int(LONG_RUN or count),
        stateful_step_count=25,
        derandomize=not LONG_RUN,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


class OnRanks(RuleBasedStateMachine):
    """Each of `instances` has `ends`, one for each rank."""

    def __init__(self):
        super().__init__()
        # Instances are shared within a thread, so each rank keeps its own.
        self.threads = [ThreadPoolExecutor(1) for _ in EVERYONE]
        self.comms = {
            it: dict(zip(it, ThreadBackend.create(len(it)), strict=True)) for it in GROUPS
        }
        self.instances = []

    def teardown(self):
        for comms in self.comms.values():
            next(iter(comms.values())).abort()
        for instance in self.instances:
            self.on(EVERYONE, lambda rank, it=instance: it.ends[rank].destroy())
        for thread in self.threads:
            thread.shutdown()

    def on(self, ranks, action):
        futures = [self.threads[rank].submit(action, rank) for rank in ranks]
        return [future.result(timeout=60) for future in futures]

    def refused(self, errors, action):
        """`errors` has, for some ranks, the kind of error that `action` raises and its words."""

        def expect(rank):
            with pytest.raises(errors[rank][0], match=errors[rank][1]):
                action(rank)

        self.on(errors, expect)

    def pick(self, choice):
        return self.instances[choice % len(self.instances)]
