"""Backends and all-reduce workspaces live through random sequences of calls.

Each step must give the model's answer or the model's error.
"""

import itertools
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from random_ranks import OnRanks, choices, groups, in_both_tiers

import ep_backends as ep
from allreduce_fusion import allreduce_fusion, create_allreduce_fusion_workspace
from mnnvl_memory import PeerMismatchError, PeerTimeoutError, SetupError
from mnnvl_memory.faults import FaultMonitor

HIDDEN, CAPACITY = 32, 4
ONE_SIDED, ALL_REDUCE = ("nvlink_one_sided", "cake"), "all_reduce"
STYLES = ["plain", "split", "grouped", "refused"]
# A kernel's timeout cannot be hurried, so a GPU has a short one.
TIMEOUT_SEC = {"cpu": 20, "cuda": 3}

kinds = st.sampled_from([*ONE_SIDED, "nvlink_two_sided", ALL_REDUCE])


@dataclass
class Life:
    """The model of a workspace. It says nothing of ranks that are not connected."""

    connected: tuple
    active: tuple
    asleep: bool = False
    errors: dict = field(default_factory=dict)  # What each failed rank raises.

    def refusals(self):
        asleep = dict.fromkeys(self.connected if self.asleep else (), (RuntimeError, "suspended"))
        return asleep | self.errors


@dataclass
class Instance:
    kind: str
    ends: list
    life: Life
    device: str


def data_of(seed, ranks):
    """Small whole numbers, whose sums are exact: every rank's rows, and picks with -1 for none."""
    generator = torch.Generator().manual_seed(seed)
    counts = torch.randint(CAPACITY + 1, (ranks,), generator=generator).tolist()
    rows = torch.randint(-99, 99, (ranks, CAPACITY, HIDDEN), generator=generator).float()
    ids = torch.rand(ranks, CAPACITY, ranks + 1, generator=generator).argsort()[..., :2] - 1
    return counts, rows, ids


def run_round(instance, rank, seed, style="plain"):
    total = launch_round(instance, rank, seed, style)
    if instance.device == "cuda":
        torch.cuda.current_stream().synchronize()
        instance.ends[rank].check()
    return None if total is None else total.cpu()


def launch_round(instance, rank, seed, style):
    counts, *tensors = data_of(seed, len(instance.ends))
    end, (rows, ids) = instance.ends[rank], (it.to(instance.device) for it in tensors)
    if instance.kind == ALL_REDUCE:
        return allreduce_fusion(rows[rank, : counts[0]], end, 0, use_oneshot=style == "plain")
    x, ids = rows[rank, : counts[rank]], ids[rank, : counts[rank]]
    if style == "grouped":
        grouped = end.dispatch_grouped(x, ids, x.new_ones(ids.shape), alignment=2)
        return end.combine_grouped(grouped.hidden_states * (rank + 1))
    received = end.dispatch(x, ids, wait=style != "split")
    if style == "unfinished":
        return None
    if style == "split":
        end.wait()
    if style == "refused":
        with pytest.raises(ValueError, match="must be"):
            end.combine(received.hidden_states[1:])
    total = end.combine(received.hidden_states * (rank + 1), wait=style != "split")
    if style == "split":
        end.wait()
    return total


def answer(instance, rank, seed):
    counts, rows, ids = data_of(seed, len(instance.ends))
    if instance.kind == ALL_REDUCE:
        return rows[:, : counts[0]].sum(0)
    factors = torch.isin(ids[rank], torch.tensor(instance.life.active)) * (ids[rank] + 1)
    return (rows[rank] * factors.sum(1, keepdim=True))[: counts[rank]]


class Lives(OnRanks):
    @initialize(kind=kinds)
    def start(self, kind):
        self.create(kind)

    @rule(kind=kinds | st.just("the same"))
    def create(self, kind):
        kind = self.instances[-1].kind if kind == "the same" else kind
        kind = "two_tier" if self.is_tiered and kind != ALL_REDUCE else kind
        fresh = Life(self.everyone, self.everyone)

        def create(rank):
            comm, device = self.comms[self.everyone][rank], self.device
            options = {"comm_backend": comm, "timeout_sec": TIMEOUT_SEC[device]}
            if kind == ALL_REDUCE:
                shape = (self.size, rank, CAPACITY, HIDDEN, torch.float32)
                backend = "two_tier" if self.is_tiered else "trtllm"
                return create_allreduce_fusion_workspace(backend, *shape, device=device, **options)
            place = ep.BootstrapConfig(self.size, rank, device=device)
            # Expert r is on rank r.
            params = ep.MoEEpCommParams(self.size, 2, CAPACITY, HIDDEN, dtype=torch.float32)
            return ep.create_communication(place, params, kind, **options)

        new = Instance(kind, self.on(self.everyone, create), fresh, self.device)
        for old in self.instances:
            if (
                ALL_REDUCE not in (kind, old.kind)
                and old.ends[0]._owner.workspace is new.ends[0]._owner.workspace
            ):
                assert old.life == fresh, "a new instance joined a workspace that is not intact"
                new.life = old.life
        self.instances.append(new)
        self.round(-1, len(self.instances), "plain")

    @rule(choice=choices, seed=st.integers(0, 999), style=st.sampled_from(STYLES))
    def round(self, choice, seed, style):
        it = self.pick(choice)
        if errors := it.life.refusals():
            self.refused(errors, lambda rank: run_round(it, rank, seed, style))
            return
        totals = self.on(it.life.active, lambda rank: run_round(it, rank, seed, style))
        for rank, total in zip(it.life.active, totals, strict=True):
            assert torch.equal(total, answer(it, rank, seed))

    @rule(choice=choices, who=choices)
    def one_rank_makes_a_bad_call(self, choice, who):
        it, too_many = self.pick(choice), torch.ones(4096, HIDDEN, device=self.device)
        rank = it.life.connected[who % len(it.life.connected)]

        def call(rank):
            if it.kind == ALL_REDUCE:
                allreduce_fusion(too_many.repeat(8, 8), it.ends[rank], 0)
            else:
                it.ends[rank].dispatch(too_many, too_many[:, :2].int())

        self.refused({rank: it.life.refusals().get(rank, (ValueError, None))}, call)

    @rule(choice=choices, who=choices)
    def one_rank_calls_another_instance(self, choice, who):
        it, life = self.pick(choice), self.pick(choice).life
        other = next((o for o in self.instances if o.life is life and o is not it), None)
        odd = self.odd_ones(life.active, who)
        if other is None or life.refusals() or not odd:
            return
        life.errors = dict.fromkeys(life.active, (PeerMismatchError, "disagrees"))
        self.refused(life.errors, lambda rank: run_round(other if rank in odd else it, rank, 1))

    @rule(choice=choices, group=groups)
    def mask(self, choice, group):
        it, group = self.pick(choice), self.group(group)

        def call(rank):
            it.ends[rank].set_active_ranks(group)

        if it.kind in ("nvlink_two_sided", "two_tier"):
            self.refused(dict.fromkeys(group, (NotImplementedError, "does not offer")), call)
        elif it.kind == ALL_REDUCE:
            return
        elif not set(group) <= set(it.life.connected):
            self.refused(dict.fromkeys(it.life.connected, (ValueError, "left out")), call)
        elif errors := it.life.refusals():
            self.refused(errors, call)
        else:
            self.on(group, call)
            it.life.active = group
            self.round(choice, len(group), "split")

    @rule(choice=choices)
    def checkpoint(self, choice):
        it, life = self.pick(choice), self.pick(choice).life
        if life.asleep:
            comms = self.comms[life.connected]
            self.on(life.connected, lambda rank: it.ends[rank].checkpoint_restore(comms[rank]))
            life.asleep = False
        elif life.errors:
            errors = dict.fromkeys(life.connected, (SetupError, "preparing a checkpoint"))
            self.refused(errors, lambda rank: it.ends[rank].checkpoint_prepare())
        else:
            self.on(life.connected, lambda rank: it.ends[rank].checkpoint_prepare())
            life.asleep = True

    @rule(choice=choices, who=choices)
    def time_out(self, choice, who):
        it, life = self.pick(choice), self.pick(choice).life
        if life.refusals():
            return
        absent = life.active[who % len(life.active)]
        # Over tiers, a rank may name one that itself waits for the absent one.
        error = PeerTimeoutError, "did not arrive" if self.is_tiered else f"rank {absent} "
        life.errors = {rank: error for rank in life.active if rank != absent}
        note_wait = FaultMonitor.note_wait

        def hurry(monitor, waited_sec, peer, *where):
            note_wait(monitor, waited_sec + 99 * (peer == absent), peer, *where)

        hurried = mock.patch.object(FaultMonitor, "note_wait", hurry)
        if self.is_tiered:
            short = property(lambda _: 0.1)
            hurried = mock.patch.object(FaultMonitor, "timeout_sec", short, create=True)
        with hurried:
            self.refused(life.errors, lambda rank: run_round(it, rank, 1))

    @rule(choice=choices, group=groups)
    def recover(self, choice, group):
        it, group = self.pick(choice), self.group(group)
        if it.kind == ALL_REDUCE:
            group = self.everyone
            self.on(group, lambda rank: it.ends[rank].recover())
        else:
            self.on(group, lambda rank: it.ends[rank].recover(group, self.comms[group][rank]))
        vars(it.life).update(vars(Life(group, group)))
        self.round(choice, len(group), "plain")

    @rule(choice=choices, mid_round=st.booleans())
    def destroy(self, choice, mid_round):
        it = self.pick(choice)
        if mid_round and it.kind != ALL_REDUCE and not it.life.refusals():
            self.on(it.life.active, lambda rank: run_round(it, rank, 2, "unfinished"))
            if it.kind in (*ONE_SIDED, "two_tier"):
                it.life.errors = dict.fromkeys(it.life.active, (RuntimeError, "middle of a round"))
        self.on(self.everyone, lambda rank: it.ends[rank].destroy())
        errors = dict.fromkeys(self.everyone, (RuntimeError, "destroyed"))
        self.refused(errors, lambda rank: run_round(it, rank, 3))
        self.instances = [other for other in self.instances if other is not it]
        if not self.instances:
            self.create(it.kind)

    @invariant()
    def check_raises_exactly_the_faults(self):
        for it in self.instances:
            self.refused(it.life.errors, lambda rank, it=it: it.ends[rank].check())
            for rank in set(it.life.connected) - it.life.errors.keys():
                it.ends[rank].check()


@in_both_tiers(12, 50)
def test_in_one_domain(count):
    Lives.run(count)


@pytest.mark.slow
@pytest.mark.parametrize(("domains", "domain_size"), [(2, 2), (3, 2), (2, 3)])
def test_over_two_tiers(domains, domain_size):
    Lives.run_over_tiers(domains, domain_size, 8)


def load_torch_kernels():
    """A first launch could block behind a peer's kernel, and in a domain of one none waits."""
    with Lives.over_tiers(2, 1, "cuda") as machine:
        lives = machine()
        for kind in "two_tier", ALL_REDUCE:
            lives.create(kind)
            for seed, style in itertools.product(range(4), STYLES):
                lives.round(-1, seed, style)
        lives.teardown()


@pytest.mark.gpu
@pytest.mark.parametrize("domain_size", [2, 4])
def test_over_two_tiers_on_lanes(domain_size):
    load_torch_kernels()
    Lives.run_over_tiers(2, domain_size, 4, "cuda")
