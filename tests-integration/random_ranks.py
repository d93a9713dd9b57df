"""Ranks for a state machine to drive. `./run test -s fuzz` runs many more sequences."""

import contextlib
import gc
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

from mnnvl_memory.comm import ThreadBackend
from mnnvl_memory.local import run_ranks

LONG_RUN = os.environ.get("MNNVL_TEST_SEQUENCES")

choices = st.integers(0, 5)
groups = st.integers(0, 62)


def sequences(count):
    return settings(
        max_examples=int(LONG_RUN or count),
        stateful_step_count=25,
        derandomize=not LONG_RUN,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def in_both_tiers(short, long):
    """How many sequences each tier runs. A long run has a number of its own."""
    more = [] if LONG_RUN else [pytest.param(long, marks=pytest.mark.slow)]
    return pytest.mark.parametrize("count", [short, *more])


def lane_with_memory(context):
    """A cudaMalloc in a round could block behind a peer's waiting kernel."""
    [torch.empty(1 << 19, dtype=torch.uint8, device=context.device) for _ in range(32)]
    return torch.cuda.current_stream()


class OnRanks(RuleBasedStateMachine):
    """Each of `instances` has `ends`, one for each rank. On a GPU, each rank has a lane."""

    everyone, domain_size, device = (0, 1, 2), 3, "cpu"

    @classmethod
    def run(cls, count):
        run_state_machine_as_test(cls, settings=sequences(count))

    @classmethod
    @contextlib.contextmanager
    def over_tiers(cls, domains, domain_size, device):
        shape = {"everyone": tuple(range(domains * domain_size)), "domain_size": domain_size}
        with mock.patch.dict(os.environ, MNNVL_DOMAIN_SIZE=str(domain_size)):
            yield type(cls.__name__, (cls,), shape | {"device": device})

    @classmethod
    def run_over_tiers(cls, domains, domain_size, count, device="cpu"):
        with cls.over_tiers(domains, domain_size, device) as machine:
            machine.run(count)

    def __init__(self):
        super().__init__()
        self.size = len(self.everyone)
        self.is_tiered = self.domain_size < self.size
        # Instances are shared within a thread, so each rank keeps its own.
        self.threads = [ThreadPoolExecutor(1) for _ in self.everyone]
        self.lanes = []
        if self.device == "cuda":
            self.lanes = run_ranks(lane_with_memory, self.size, device=self.device)
            self.on(self.everyone, lambda rank: torch.cuda.set_stream(self.lanes[rank]))
            gc.disable()  # Freeing an old workspace in a round could block as well.
        sizes = range(self.size, 0, -1)
        subsets = (it for size in sizes for it in itertools.combinations(self.everyone, size))
        self.comms = {
            it: dict(zip(it, ThreadBackend.create(len(it)), strict=True)) for it in subsets
        }
        for comms in self.comms.values():
            for rank, comm in comms.items():
                comm.world_rank = rank  # As if it had been split from the whole group's.
        self.instances = []

    def teardown(self):
        gc.enable()
        for comms in self.comms.values():
            next(iter(comms.values())).abort()
        for instance in self.instances:
            self.on(self.everyone, lambda rank, it=instance: it.ends[rank].destroy())
        for thread in self.threads:
            thread.shutdown()

    def on(self, ranks, action):
        futures = [self.threads[rank].submit(action, rank) for rank in ranks]
        results = [future.result(timeout=60) for future in futures]
        for lane in self.lanes:
            lane.synchronize()
        return results

    def refused(self, errors, action):
        """`errors` has, for some ranks, the kind of error that `action` raises and its words."""

        def expect(rank):
            with pytest.raises(errors[rank][0], match=errors[rank][1]):
                action(rank)

        self.on(errors, expect)

    def pick(self, choice):
        return self.instances[choice % len(self.instances)]

    def group(self, choice):
        return list(self.comms)[choice % len(self.comms)]

    def odd_ones(self, ranks, who):
        """Some of `ranks` whose disagreement all see at once; none if there are no such ranks."""
        odd, size = ranks[who % len(ranks)], self.domain_size
        domain = [it for it in ranks if it // size == odd // size]
        if len(domain) == len(ranks):
            return [odd] * (len(ranks) > 1)
        places = {
            it // size: {rank % size for rank in ranks if rank // size == it // size}
            for it in ranks
        }
        return domain * all(it == places[odd // size] for it in places.values())
