"""Both modes of a `Buffer` through random programs, against a model that knows no buffers.

A rank first turns the program into calls and checks. It then makes all the calls without ever
meeting the others, so that ranks run ahead of each other as far as the protocol lets them.
"""

import time

import pytest
import torch
from deep_ep_support import BF16, Batch, check_tokens, normal_dispatch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from reference import assert_same_bits
from variants import TIMEOUT_SEC

from ep_backends.deep_ep import Buffer
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

MOST, HIDDEN = 5, 64
KINDS = ("dispatch", "combine", "hook", "mask", "replay", "route", "resend", "sum", "nap")
#: A kind, which of the earlier results it takes, and a bit for each rank that asks for a hook.
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(KINDS), st.integers(0, 7), st.integers(0, 63)),
    min_size=8,
    max_size=24,
)
EVERY_KIND = [(kind, turn, turn + 5) for turn in range(3) for kind in ("dispatch", *KINDS)]
BEFORE_ITS_HOOK = [("dispatch", 0, 5), ("combine", 0, 6)]


class Life:
    """Each method takes a step of the model, and returns the call that the buffer must get."""

    def __init__(self, context, shrinks):
        self.context, self.rank, self.shrinks = context, context.rank, shrinks
        self.ranks, self.experts = context.world_size, 2 * context.world_size
        size = Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, self.ranks, self.experts)
        options = {"enable_shrink": shrinks, "device": context.device}
        self.buffer = Buffer(context.comm, 1 << 20, size, True, **options)
        self.active, self.seeds = list(range(self.ranks)), iter(range(1000))
        self.captured = []
        self.dispatched, self.routed, self.hooks, self.checks = [], [], [], []

    def batch(self, active=None, seed=None):
        seed = next(self.seeds) if seed is None else seed
        batch = Batch(self.context, seed, HIDDEN, 3, MOST, active, self.experts)
        batch.seed = seed
        return batch

    def dispatch(self, _, hooks):
        batch = self.batch(self.active)
        self.dispatched.append(batch)

        def call():
            rows, counts, batch.handle, _, hook = batch.dispatch(
                self.buffer, return_recv_hook=hooks >> self.rank & 1
            )
            self.hooks.append(hook)
            batch.x.fill_(-7)
            self.checks.append(lambda: batch.check_received(rows, counts))

        return call

    def combine(self, which, hooks):
        if not self.dispatched:
            return self.dispatch(which, hooks)
        sent = self.dispatched[which % len(self.dispatched)]
        summed = self.batch([it for it in sent.active if it in self.active], sent.seed)
        outputs, picks = sent.expert_outputs(), sent.ids.cpu().roll(which, 1)
        picks[which::2, 0] = -1
        ids = picks.to(self.context.device)

        def call():
            combined, _, hook = self.buffer.low_latency_combine(
                outputs, ids, sent.weights, sent.handle, return_recv_hook=hooks >> self.rank & 1
            )
            self.hooks.append(hook)
            outputs.fill_(-7)
            self.expect(combined, summed.combined(picks=picks))

        return call

    def hook(self, which, _):
        def call():
            if self.hooks and (hook := self.hooks[-1 - which % len(self.hooks)]):
                hook()

        return call

    def mask(self, which, _):
        """One rank and the others mask each other, or all are unmasked."""
        if not self.shrinks:
            return self.hook(which, 0)
        self.active = active = [
            it for it in range(self.ranks) if (it == which) == (self.rank == which)
        ]

        def call():
            for rank in range(self.ranks):
                self.buffer.low_latency_update_mask_buffer(rank, rank not in active)

        return call

    def replay(self, _, replaying):
        """A round of each mode: some ranks replay it, beside others that make the calls."""
        low, normal, results = self.batch(self.active), self.batch(), []
        outputs, partials = low.expert_outputs(), self.in_worst_case(normal)

        def step():
            handle = low.dispatch(self.buffer)[2]
            weighted, _, hook = low.combine(self.buffer, outputs, handle, return_recv_hook=True)
            handle = self.send(normal, num_worst_tokens=self.ranks * MOST)[4]
            results[:] = weighted, self.buffer.combine(partials, handle)[0]
            hook()

        launch = step
        if self.context.device.type == "cuda":
            graph = capture_graph(self.context, step)
            self.captured.append(step)  # It holds the inputs.
            launch = graph.replay if replaying >> self.rank & 1 else step

        def call():
            self.finish_hooks()
            launch(), launch()
            self.expect(results[0], low.combined())
            self.expect(results[1], normal.combined(False))

        return call

    def route(self, which, _):
        batch, worst = self.batch(), self.ranks * MOST * (which % 2)
        batch.count, batch.is_padded = len(batch.sent_to(batch.local)), bool(worst)
        self.routed.append(batch)

        def call():
            *got, _, batch.handle, _ = self.send(batch, num_worst_tokens=worst)
            self.checks.append(lambda: check_tokens(batch, *(it[: batch.count] for it in got)))
            self.expect(got[1][batch.count :], torch.full((max(worst - batch.count, 0), 3), -1))

        return call

    def resend(self, which, hooks):
        if not self.routed:
            return self.route(which, hooks)
        batch = self.routed[which % len(self.routed)]

        def call():
            rows = self.buffer.dispatch(batch.x, batch.handle)[0]
            self.expect(rows[: batch.count], batch.sent_to(batch.local))

        return call

    def sum(self, which, hooks):
        if not self.routed:
            return self.route(which, hooks)
        batch = self.routed[which % len(self.routed)]
        partials = self.in_worst_case(batch) if batch.is_padded else batch.partials()
        return lambda: self.expect(
            self.buffer.combine(partials, batch.handle)[0], batch.combined(False)
        )

    def nap(self, which, _):
        return lambda: time.sleep(0.02 * (which % self.ranks == self.rank))

    def send(self, batch, **options):
        return normal_dispatch(
            self.buffer, batch.x, batch.ids, self.experts, batch.weights, **options
        )

    def in_worst_case(self, batch):
        partials, rows = batch.partials().cpu(), torch.full((self.ranks * MOST, HIDDEN), torch.nan)
        rows[: len(partials)] = partials
        return rows.to(BF16).to(self.context.device)

    def expect(self, got, expected):
        self.checks.append(lambda: assert_same_bits(got.cpu(), expected, "a result"))

    def finish_hooks(self):
        for hook in filter(None, self.hooks):
            hook()


def live(context, program, shrinks):
    life = Life(context, shrinks)
    life.batch().x.new_empty(MOST, HIDDEN).fill_(0)  # Loads its kernel while no rank waits.
    calls = [getattr(life, kind)(which, hooks) for kind, which, hooks in program]
    context.synchronize()
    for call in calls:
        call()
    life.finish_hooks()
    context.synchronize()
    for check in life.checks:
        check()
    life.buffer.destroy()


@pytest.mark.parametrize(
    ("device", "examples"),
    [
        ("cpu", 4),
        pytest.param("cpu", 60, marks=pytest.mark.slow),
        pytest.param("cuda", 4, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("shrinks", [False, True])
@pytest.mark.parametrize("ranks", [3])
def test_any_order_of_calls_gives_the_models_results(device, shrinks, examples, monkeypatch, ranks):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", str(TIMEOUT_SEC))

    @settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    @given(PROGRAMS)
    @example(EVERY_KIND)
    @example(BEFORE_ITS_HOOK)
    def run(program):
        run_ranks(live, ranks, program, shrinks, device=device)

    run()
