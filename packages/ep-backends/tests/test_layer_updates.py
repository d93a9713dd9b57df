"""A layer serves the weights that it was last given, or says that it cannot."""

import contextlib
import itertools
import time
import weakref

import pytest
import torch
from layer_support import Model, Replayed, among, run
from torch import nn

import ep_backends as ep
from mnnvl_memory import SetupError
from mnnvl_memory.local import run_ranks
from moe_a2a import ExpertPlacement

OLD, NEW = (Model.random(6, 64, 64, 2, seed=seed) for seed in range(2))
OLD_FP8, NEW_FP8 = (Model.random(6, 128, 128, 2, fp8=True, seed=seed) for seed in range(2))


def own_pack(model, context, device=None):
    own = ExpertPlacement(model.experts, context.world_size).experts_of(context.rank)
    return model.pack(own, device or context.device)


@pytest.mark.parametrize("spare", [0, 6])
@pytest.mark.parametrize(("old", "new"), [(OLD, NEW), (OLD_FP8, NEW_FP8)], ids=["bf16", "fp8"])
def test_an_update_reaches_every_copy_and_keeps_placement_and_graphs(device, old, new, spare):
    def on_rank(context):
        batch = old.batch(32, context.rank, hot=[0])
        with old.create(context, redundant_experts=spare) as layer:
            replayed = Replayed(context, layer, batch)
            old.verify([replayed(context, batch)])
            if spare:
                layer.rebalance()
                assert sum(0 in it for it in layer.placement.experts) > 1
            placement = layer.placement
            layer.checkpoint_prepare()  # Trainers update a server that sleeps.
            layer.update_weights(own_pack(new, context, "cpu"))
            layer.checkpoint_restore(context.comm)
            assert layer.placement == placement
            new.verify([replayed(context, batch), run(context, layer, batch)])
            if spare:  # Copies that stood by now serve.
                other = new.batch(32, context.rank, hot=[5])
                run(context, layer, other)
                layer.rebalance()
                new.verify([replayed(context, other)])

    run_ranks(on_rank, 3, device=device)


def rebind(weights, new):
    weights.w13.data, weights.w2.data = new.w13, new.w2


def copy_in_place(weights, new):
    with torch.no_grad():
        weights.w13.copy_(new.w13), weights.w2.copy_(new.w2)


@pytest.mark.parametrize(("change", "spare"), [(rebind, 0), (rebind, 2), (copy_in_place, 2)])
def test_a_change_that_the_layer_would_miss_raises_until_an_update(device, change, spare):
    def on_rank(context):
        batch, pack = OLD.batch(8, context.rank), own_pack(OLD, context)
        weights = ep.MoEWeightPack(nn.Parameter(pack.w13), nn.Parameter(pack.w2))
        with (
            OLD.create(context, weights=weights, redundant_experts=spare) as layer,
            torch.no_grad(),
        ):
            assert not layer.weights_changed
            change(weights, own_pack(NEW, context))
            assert layer.weights_changed
            with pytest.raises(RuntimeError, match=r"w13 has been .* call update_weights"):
                layer(*batch.to(context.device))
            layer.update_weights(weights)
            NEW.verify([run(context, layer, batch)])
            copy_in_place(weights, own_pack(OLD, context))
            assert layer.weights_changed == bool(spare)
            if not spare:  # They are again the very tensors that it reads.
                OLD.verify([run(context, layer, batch)])

    run_ranks(on_rank, 2, device=device)


def test_a_transpose_at_the_same_address_and_a_change_through_another_view_are_noticed():
    def on_rank(context):
        pack = own_pack(OLD, context)
        with OLD.create(context, weights=pack) as layer:
            pack.w2.data = pack.w2.mT
            assert layer.weights_changed
            layer.update_weights(pack)
            transposed = Model(OLD.whole._replace(w2=OLD.whole.w2.mT), OLD.top_k)
            transposed.verify([run(context, layer, OLD.batch(8, 0))])
        views = ep.MoEWeightPack(pack.w13[:], pack.w2[:])
        with OLD.create(context, weights=views, redundant_experts=1) as layer:
            del views
            pack.w2.mul_(2)
            assert layer.weights_changed

    run_ranks(on_rank, 1, device="cpu")


@pytest.mark.parametrize("spare", [0, 1])
def test_a_rebound_parameter_is_noticed_through_a_slice_of_it(spare):
    def on_rank(context):
        w13, w2 = (nn.Parameter(it.clone()) for it in (OLD.whole.w13, OLD.whole.w2))
        with OLD.create(
            context, weights=ep.MoEWeightPack(w13[:], w2[:]), redundant_experts=spare
        ) as layer:
            rebind(ep.MoEWeightPack(w13, w2), own_pack(NEW, context))
            assert layer.weights_changed
            layer.update_weights(ep.MoEWeightPack(w13[:], w2[:]))
            with torch.no_grad():
                NEW.verify([run(context, layer, OLD.batch(8, 0))])
                w2.mul_(2)
            assert layer.weights_changed

    run_ranks(on_rank, 1, device="cpu")


def test_weights_that_the_layer_has_copied_can_be_freed():
    def on_rank(context):
        pack = own_pack(OLD, context)
        with OLD.create(context, weights=pack, redundant_experts=1) as layer:
            w2, storage = pack.w2, weakref.ref(pack.w13.untyped_storage())
            del pack
            w2.data = w2.new_empty(0)
            assert storage() is None
            OLD.verify([run(context, layer, OLD.batch(8, 0))])
            w2.set_()
            del w2
            assert not layer.weights_changed

    run_ranks(on_rank, 1, device="cpu")


def test_a_storage_that_was_freed_under_the_layer_is_refused():
    def on_rank(context):
        pack = own_pack(OLD, context)
        with OLD.create(context, weights=pack) as layer:
            pack.w2.untyped_storage().resize_(0)
            with pytest.raises(RuntimeError, match="w2 has been rebound"):
                layer(*OLD.batch(8, 0))
            with pytest.raises(SetupError, match="create the layer anew"):
                layer.update_weights(own_pack(NEW, context))

    run_ranks(on_rank, 1, device="cpu")


def test_ranks_that_update_different_layers_or_take_different_steps_are_refused():
    def on_rank(context):
        with OLD.create(context) as first, OLD.create(context) as second:
            with pytest.raises(ValueError, match="different layers"):
                (first, second)[context.rank].update_weights(own_pack(NEW, context))
            with pytest.raises(ValueError, match="different steps"):
                first.update_weights(
                    own_pack(NEW, context)
                ) if context.rank else first.expert_load()
            OLD.verify([run(context, it, OLD.batch(8, context.rank)) for it in (first, second)])

    run_ranks(on_rank, 2, device="cpu")


def test_the_copies_of_a_lost_ranks_experts_need_load_expert():
    def on_rank(context):
        left, batch = among(context, [0, 1]), OLD.batch(32, context.rank)
        with OLD.create(context, redundant_experts=3) as layer:
            if left:
                layer.recover([0, 1], left.comm, load_expert=OLD.load_expert)
                with pytest.raises(SetupError, match=r"experts \[\d\] .* pass load_expert"):
                    layer.update_weights(own_pack(NEW, context))
                OLD.verify([run(left, layer, batch)])
                layer.update_weights(own_pack(NEW, context), load_expert=NEW.load_expert)
                NEW.verify([run(left, layer, batch)])
            with pytest.raises(SetupError, match=r"ranks \[2\] have missed an update"):
                layer.recover(range(3), context.comm)

    run_ranks(on_rank, 3, device="cpu")


@pytest.mark.parametrize("spare", [0, pytest.param(6, marks=pytest.mark.slow)])
def test_a_rank_that_loses_contact_at_any_point_leaves_the_old_weights_or_the_new(spare):
    """Rank 1 gets no answer to one exchange, which the others have completed."""

    def on_rank(context, exchanges):
        world, count = among(context, [0, 1, 2]), itertools.count()
        with OLD.create(world, redundant_experts=spare) as layer:
            allgather, new = world.comm.allgather, own_pack(NEW, context)

            def until_lost(data):
                answers = allgather(data)
                if context.rank == 1 and next(count) == exchanges:
                    time.sleep(0.05)  # An abort would also fail those who leave this exchange.
                    world.comm.abort()
                    raise ConnectionError
                return answers

            world.comm.allgather, has_finished = until_lost, False
            with contextlib.suppress(SetupError):
                layer.update_weights(new)
                has_finished = True
            new.w2.zero_()  # The caller's tensors are its own again.
            layer.recover(range(3), context.comm)
            return has_finished, run(context, layer, OLD.batch(32, context.rank))

    served = []
    for exchanges in itertools.count():
        finished, results = zip(*run_ranks(on_rank, 3, exchanges, device="cpu"), strict=True)
        batch, output = results[0]
        model = min((OLD, NEW), key=lambda it: (it.reference(batch) - output).norm())
        model.verify(results)
        if all(finished):
            break
        served.append(model is NEW)
    assert served == sorted(served)
    assert served.count(False) >= 3
    assert served.count(True) >= 1
