"""Layers live through random calls, ranks out of step, updates, rebalances and recoveries.

Each step must give the model's answer or the model's error. Every set of weights has a stamp of its
own, which shows exactly in the output, as does a mixture of two.
"""

import itertools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from random_ranks import OnRanks, choices, groups, in_both_tiers

import ep_backends as ep
from ep_backends._layer import local
from mnnvl_memory import PeerMismatchError, SetupError
from moe_a2a import ExpertPlacement

HIDDEN, CAPACITY = 8, 4
UNFINISHED = RuntimeError, "must call recover"

#: A backend, and whether there are spare slots with which each rank can hold every expert.
kinds = st.tuples(st.sampled_from(["nvlink_one_sided", "nvlink_two_sided"]), st.booleans())


def homes_among(ranks):
    return ExpertPlacement(ranks + 1, ranks)


def gain_of(stamp):
    return 2 ** (stamp % 3)


def pack_of(stamp, experts):
    """For the input (1, 0, ...), expert e puts `stamp * gain_of(stamp)` in column e."""
    w13, w2 = torch.zeros(HIDDEN, 2 * HIDDEN, HIDDEN), torch.zeros(HIDDEN, HIDDEN, HIDDEN)
    w13[:, 0, 0], w13[:, HIDDEN, 0] = 64, gain_of(stamp) / 64  # The sigmoid of 64 is 1.
    w2[range(HIDDEN), range(HIDDEN), 0] = stamp
    return ep.MoEWeightPack(*(it[list(experts)].bfloat16() for it in (w13, w2)))


def picks_of(seed, rank, most=CAPACITY):
    generator = torch.Generator().manual_seed(3 * seed + rank)
    tokens = torch.randint(most + 1, (), generator=generator)
    # Ids beyond the layer's experts go nowhere.
    return torch.rand(tokens, HIDDEN, generator=generator).argsort()[:, :2] - 1


def call(layer, ids, most=None):
    x = torch.zeros(len(ids), HIDDEN, dtype=torch.bfloat16)
    x[:, 0] = 1
    return layer(x, ids, torch.ones(ids.shape), runtime_max_tokens_per_rank=most)


@dataclass
class Life:
    """The model of a workspace. It says nothing of ranks that are not connected."""

    connected: tuple
    error: tuple | None = None


@dataclass(eq=False)
class Instance:
    kind: tuple
    ends: list
    given: list
    #: Of each rank's weights.
    stamps: list
    life: Life
    own_error: tuple | None = None

    @property
    def error(self):
        return self.life.error or self.own_error

    @property
    def stamp(self):
        return self.stamps[self.life.connected[0]]

    def answer(self, ids):
        ranks = range(len(self.ends)) if self.kind[1] else self.life.connected
        served = [it for rank in ranks for it in homes_among(len(self.ends)).experts_of(rank)]
        picked = (ids[:, :, None] == torch.arange(HIDDEN)).sum(1)
        picked *= torch.isin(torch.arange(HIDDEN), torch.tensor(served))
        return (picked * self.stamp * gain_of(self.stamp)).bfloat16()


class Layers(OnRanks):
    def __init__(self):
        super().__init__()
        self.stamps, self.homes = itertools.count(1), homes_among(self.size)

    def all_raise(self, it, error, action):
        self.refused(dict.fromkeys(it.life.connected, error), action)

    @initialize(kind=kinds)
    def start(self, kind):
        self.create(kind)
        self.create(kind)

    @rule(kind=kinds)
    def create(self, kind):
        backend, stamp = "two_tier" if self.is_tiered else kind[0], next(self.stamps)
        experts = self.homes.num_experts
        params, spare = (
            ep.MoEEpCommParams(experts, 2, CAPACITY, HIDDEN),
            self.size * experts - experts,
        )
        given = [pack_of(stamp, self.homes.experts_of(rank)) for rank in self.everyone]

        def create(rank):
            options = {"comm_backend": self.comms[self.everyone][rank], "timeout_sec": 20}
            place = ep.BootstrapConfig(self.size, rank, device="cpu")
            return ep.MoELayer(
                place, params, given[rank], backend, redundant_experts=spare * kind[1], **options
            )

        with mock.patch.object(local, "_SCRATCH_BYTES", 2 * self.size * 2 * 80):
            ends = self.on(self.everyone, create)
        new = Instance(kind, ends, given, [stamp] * self.size, Life(self.everyone))
        assert new.ends[0].exchange.params.max_tokens_per_rank == 2
        for old in self.instances:
            if old.ends[0]._owner.workspace is new.ends[0]._owner.workspace:
                assert old.life == Life(self.everyone), (
                    "a new layer joined a workspace that is not intact"
                )
                new.life = old.life
        self.instances.append(new)
        self.serve(-1, stamp)

    @rule(choice=choices, seed=st.integers(0, 999))
    def serve(self, choice, seed):
        it = self.pick(choice)

        def serve(rank):
            ids = picks_of(seed, rank)
            assert torch.equal(call(it.ends[rank], ids), it.answer(ids))

        self.all_raise(it, it.error, serve) if it.error else self.on(it.life.connected, serve)

    @rule(choice=choices, other=choices, who=choices)
    def fall_out_of_step(self, choice, other, who):
        """A rank or a domain calls another layer, or this one for fewer rounds."""
        it = self.pick(choice)
        siblings, ranks = [s for s in self.instances if s.life is it.life], it.life.connected
        odd_layer, odd = siblings[other % len(siblings)], self.odd_ones(ranks, who)
        if it.error or odd_layer.error or not odd:
            return

        def serve(rank):
            if rank not in odd:
                call(it.ends[rank], picks_of(0, rank))
            else:
                call(odd_layer.ends[rank], picks_of(0, rank, 2), 2 if odd_layer is it else None)

        it.life.error = PeerMismatchError, "disagrees"
        self.all_raise(it, it.life.error, serve)

    @rule(
        choice=choices,
        who=choices,
        style=st.sampled_from(["plain", "rebound", "refused", "interrupted"]),
    )
    def update(self, choice, who, style):
        it, stamp = self.pick(choice), next(self.stamps)
        odd = it.life.connected[who % len(it.life.connected)]

        def update(rank):
            pack, slots = pack_of(stamp, self.homes.experts_of(rank)), it.ends[rank]._local.slots
            if rank == odd and style == "rebound" and not it.error:
                it.given[rank].w13.data, it.given[rank].w2.data = pack.w13, pack.w2
                with pytest.raises(RuntimeError, match="must call update_weights"):
                    call(it.ends[rank], picks_of(0, rank))
                pack = it.given[rank]
            elif rank == odd and style == "refused":
                pack = pack._replace(w2=pack.w2[:, 1:])
            overwrite = slots.overwrite

            def only_w13(parts):
                overwrite({slot: [w13, None] for slot, (w13, _) in parts.items()})

            is_broken = rank == odd and style == "interrupted"
            with mock.patch.object(slots, "overwrite", only_w13 if is_broken else overwrite):
                it.ends[rank].update_weights(pack, load_expert=lambda e: pack_of(stamp, [e]))

        if it.error or style == "refused":
            self.all_raise(it, (SetupError, "failed on rank"), update)
        else:
            if style == "interrupted":
                self.all_raise(it, (SetupError, "writing the weights"), update)
                it.own_error = UNFINISHED
            else:
                self.on(it.life.connected, update)
            for rank in it.life.connected:
                it.stamps[rank] = stamp
        self.serve(choice, stamp)

    @rule(choice=choices)
    def rebalance(self, choice):
        it = self.pick(choice)

        def rebalance(rank):
            it.ends[rank].rebalance()

        if not it.kind[1]:
            self.all_raise(it, (ValueError, "redundant_experts"), rebalance)
        elif it.error:
            self.all_raise(it, (SetupError, "rebalancing"), rebalance)
        else:
            self.on(it.life.connected, rebalance)
            self.serve(choice, 1)

    @rule(choice=choices, group=groups)
    def recover(self, choice, group):
        life, group = self.pick(choice).life, self.group(group)
        siblings = [it for it in self.instances if it.life is life]

        def recover(it, rank):
            it.ends[rank].recover(
                group,
                self.comms[group][rank],
                load_expert=lambda expert: pack_of(it.stamps[rank], [expert]),
                allow_missing=not it.kind[1],
            )

        for it in siblings:
            if len({it.stamps[rank] for rank in group}) > 1:
                errors = dict.fromkeys(group, (SetupError, "missed an update"))
                self.refused(errors, lambda rank, it=it: recover(it, rank))
                return
        life.connected, life.error = group, None
        for it in siblings:
            self.on(group, lambda rank, it=it: recover(it, rank))
            it.own_error = None
        for it in siblings:
            self.serve(self.instances.index(it), len(group))

    @invariant()
    def check_raises_exactly_the_faults(self):
        for it in self.instances:
            if it.error:
                self.all_raise(it, it.error, lambda rank, it=it: it.ends[rank].check())
            else:
                self.on(it.life.connected, lambda rank, it=it: it.ends[rank].check())


@in_both_tiers(4, 15)
def test_in_one_domain(count):
    Layers.run(count)


@pytest.mark.slow
@pytest.mark.parametrize(("domains", "domain_size"), [(2, 2), (3, 2), (2, 3)])
def test_over_two_tiers(domains, domain_size):
    Layers.run_over_tiers(domains, domain_size, 4)
