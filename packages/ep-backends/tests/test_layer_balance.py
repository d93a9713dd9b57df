"""Redundant experts: the placement function, and rebalances that finish or fail."""

import cProfile
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from layer_support import GRANITE_RECORDING, Model, Replayed, imbalance, run
from safetensors import safe_open

import ep_backends as ep
from mnnvl_memory import SetupError
from mnnvl_memory.local import run_ranks

SIXTEEN = Model.random(16, 64, 32, 4)
HOT = (0, 1, 2)


def plain_placement(experts, ranks, spare):
    held = [(*range(rank, experts, ranks), *[-1] * spare) for rank in range(ranks)]
    shares = [tuple(float(it >= 0) for it in slots) for slots in held]
    return ep.SlotPlacement(tuple(held), tuple(shares))


def served(load, placement):
    return [
        sum(load[expert] * share for expert, share in zip(*slots, strict=True))
        for slots in zip(*placement, strict=True)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_placement_serves_every_pick_and_never_raises_the_peak(seed):
    draw = random.Random(seed)
    experts, ranks = draw.randint(1, 40), draw.randint(1, 8)
    old = plain_placement(experts, ranks, draw.randint(0, 3))
    for _ in range(3):
        load = [int(draw.paretovariate(1) * 50) * (draw.random() < 0.8) for _ in range(experts)]
        new = ep.place_experts(load, old)
        assert new == ep.place_experts(torch.tensor(load), old)
        assert max(served(load, new)) <= max(*served(load, old), 1.05 * sum(load) / ranks) + 1e-3
        whole = Counter()
        for before, held, shares in zip(old.experts, *new, strict=True):
            assert len(held) == len(before)
            assert all(held.count(it) == 1 for it in held if it >= 0)
            assert all(held.index(it) == before.index(it) for it in {*held} & {*before} - {-1})
            whole.update(dict(zip(held, shares, strict=True)))
        assert [whole[it] for it in range(experts)] == pytest.approx([1] * experts)
        old = new


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ((256, 8, 1), (2560, 8, 10)),
        pytest.param((800, 25, 1), (8000, 250, 1), marks=pytest.mark.slow),
    ],
    ids=["on the same ranks", "on more ranks"],
)
def test_ten_times_the_experts_take_about_ten_times_the_steps(small, large):
    def steps(experts, ranks, spare):
        draw, old = random.Random(0), plain_placement(experts, ranks, spare)
        load = [draw.uniform(1, 2 if it % ranks % 8 else 10) for it in range(experts)]
        with cProfile.Profile() as profile:
            new = ep.place_experts(load, old)
        assert max(served(load, new)) < 1.06 * sum(load) / ranks
        return sum(it.callcount for it in profile.getstats())

    assert steps(*large) < 15 * steps(*small)


@pytest.mark.parametrize(
    ("load", "message"),
    [([1, -1], "not negative"), ([1, torch.nan], "finite"), ([1], r"none for experts \[1\]")],
)
def test_a_bad_load_is_refused(load, message):
    with pytest.raises(ValueError, match=message):
        ep.place_experts(load, plain_placement(2, 2, 1))


@pytest.mark.quick
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_one_rebalance_evens_out_three_hot_experts_and_a_graph_follows(device, fp8):
    model = Model.random(16, 128, 128, 4, fp8=fp8)

    def on_rank(context):
        first, second = (model.batch(96, 10 * seed + context.rank, HOT) for seed in range(2))
        with model.create(context, 96, redundant_experts=8) as layer:
            replayed = Replayed(context, layer, first)
            results = [replayed(context, first)]
            before = layer.expert_load()
            assert before.shape == (4, 6)
            assert before.sum() == 4 * first.ids.numel()
            assert imbalance(before) > 3
            assert layer.rebalance() == layer.placement
            assert not layer.expert_load().any()
            results.append(replayed(context, second))
            after = layer.expert_load()
            assert after.sum() == before.sum()
            assert imbalance(after) < 1.15
            assert len(set(context.comm.allgather(layer.placement))) == 1
            return results

    model.verify([it for results in run_ranks(on_rank, 4, device=device) for it in results])


def test_one_rebalance_evens_out_the_most_skewed_layer_of_granite(device):
    ranks, model = 8, Model.random(32, 32, 16, 8)
    with safe_open(GRANITE_RECORDING, "pt") as file:
        layers = file.get_tensor("topk_ids").int()
    all_ids = max(layers, key=lambda ids: imbalance(ids.flatten().bincount().view(ranks, -1)))

    def on_rank(context):
        ids = all_ids[context.rank :: ranks].contiguous()
        batch = model.batch(len(ids), context.rank)._replace(ids=ids)
        with model.create(context, len(all_ids[::ranks]), redundant_experts=8) as layer:
            replayed = Replayed(context, layer, batch)
            results = [replayed(context, batch)]
            assert imbalance(layer.expert_load()) > 1.5
            layer.rebalance()
            results.append(replayed(context, batch))
            load = layer.expert_load()
            assert load.sum(dim=1).all()  # `imbalance` would overlook an idle rank.
            assert imbalance(load) < 1.15
            return results

    model.verify([it for results in run_ranks(on_rank, ranks, device=device) for it in results])


def test_only_slots_that_change_are_written_and_a_steady_load_moves_nothing():
    def on_rank(context):
        batch = SIXTEEN.batch(32, context.rank, HOT)
        with SIXTEEN.create(context, redundant_experts=8) as layer:
            write = layer._local.slots.write = mock.Mock(wraps=layer._local.slots.write)
            old = layer.placement.experts[context.rank]
            layer(*batch)
            new = layer.rebalance().experts[context.rank]
            moved = sum(a != b for a, b in zip(old, new, strict=True))
            assert write.call_count == moved
            for batches in (1, 0):
                [layer(*batch) for _ in range(batches)]
                assert layer.rebalance().experts[context.rank] == new
            assert write.call_count == moved
            return moved

    assert sum(run_ranks(on_rank, 4, device="cpu")) > 0


@pytest.mark.parametrize(
    ("experts", "ranks", "spare"), [(7, 3, 1), (2, 4, 1), (3, 2, 9), (4, 1, 2)]
)
def test_uneven_slots_follow_a_load_that_wanders(experts, ranks, spare):
    model = Model.random(experts, 64, 32, 2)

    def on_rank(context):
        with model.create(context, redundant_experts=spare) as layer:
            for hot in (0, experts - 1, 1, 0):
                batch = model.batch(16, 10 * hot + context.rank, [hot])
                batch.ids[0], batch.ids[1, 1] = -1, experts  # The latter is a slot's number.
                model.verify([run(context, layer, batch)])
                layer.rebalance()

    run_ranks(on_rank, ranks, device="cpu")


@pytest.mark.parametrize("step", ["read", "write"])
def test_a_rebalance_that_fails_half_way_never_mixes_weights(step):
    def on_rank(context):
        batch = SIXTEEN.batch(32, context.rank, HOT)
        with SIXTEEN.create(context, redundant_experts=8) as layer:
            layer(*batch)
            old, slots = layer.placement, layer._local.slots
            working = getattr(slots, step)

            def half_written(slot, expert, parts):
                working(slot, expert, [parts[0], None])

            if context.rank == (step == "write"):
                setattr(slots, step, half_written if step == "write" else None)
            with pytest.raises(SetupError, match="failed on rank"):
                layer.rebalance()
            setattr(slots, step, working)
            if step == "read":
                assert layer.placement == old
            else:
                for refused in (lambda: layer(*batch), layer.rebalance):
                    with pytest.raises(RuntimeError, match="must call recover"):
                        refused()
                with mock.patch.object(
                    layer._membership, "failure", ""
                ):  # As a graph's replay would.
                    assert layer(*batch).isnan().all()
                layer.recover(range(4), context.comm, load_expert=SIXTEEN.load_expert)
            for slot, expert in enumerate(layer.placement.experts[context.rank]):
                for ours, whole in zip(
                    slots.tensors.values(), SIXTEEN.whole.tensors().values(), strict=True
                ):
                    assert expert < 0 or torch.equal(ours[slot], whole[expert])  # Standbys too.
            results = [run(context, layer, batch), run(context, layer, SIXTEEN.batch(32, 9))]
            layer.rebalance()
            SIXTEEN.verify([*results, run(context, layer, batch)])

    run_ranks(on_rank, 4, device="cpu")


def test_ranks_that_rebalance_different_layers_or_one_without_spare_slots_are_refused():
    def on_rank(context):
        layers = [SIXTEEN.create(context, redundant_experts=it) for it in (2, 2, 0)]
        with pytest.raises(ValueError, match="different layers"):
            layers[context.rank].rebalance()
        with pytest.raises(ValueError, match="created with redundant_experts"):
            layers[2].rebalance()
        for layer in layers:
            SIXTEEN.verify([run(context, layer, SIXTEEN.batch(8, context.rank))])
            layer.destroy()

    run_ranks(on_rank, 2, device="cpu")
