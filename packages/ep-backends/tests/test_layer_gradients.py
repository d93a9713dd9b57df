"""A layer's gradients, against FP64 autograd of the same layer on one rank."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
from format_support import PackedModel, random_pack
from layer_support import Batch, among, run
from torch.utils.checkpoint import checkpoint

from ep_backends._backends.instance import workspace_owner
from ep_backends._layer import local
from mnnvl_memory import PeerMismatchError, SetupError
from mnnvl_memory.local import run_ranks
from moe_a2a import ExpertPlacement

SITU = {"activation": "situ", "activation_alpha": 1.5, "activation_beta": 2.0}
CLAMPED = {"activation_clamp": 8.0, "activation_alpha": 1.7, "activation_beta": 1.0}


def model_of(hidden=64, inner=64, *, shared=False, bias=False, gate_run=None, **options):
    kind = {"gated": options.get("activation") != "relu2", "bias": bias}
    whole = random_pack("bf16", 9, hidden, inner, gate_run=gate_run, **kind)
    extra = random_pack("bf16", 1, hidden, 2 * inner, seed=1, **kind) if shared else None
    return PackedModel(whole, 3, options, shared=extra)


CASES = {
    "swiglu": {},
    "everything": {"shared": True, "bias": True, "gate_run": 8, **CLAMPED},
    "geglu": {"activation": "geglu"},
    "situ": SITU,
    "relu2": {"activation": "relu2", "shared": True},
    "odd_sizes": {"hidden": 36, "inner": 21, "gate_run": 1},
}


def leaves_of(pack, convert):
    return pack._replace(
        **{name: convert(it).requires_grad_() for name, it in pack.tensors().items()}
    )


def inputs_of(model, rank, convert, seed=0):
    """Rank 1 has no tokens, and nobody picks expert 2. The last is the output's gradient."""
    x, ids, weights = model.batch((24, 0, 7)[rank % 3], 100 * seed + rank)
    ids[ids == 2] = -1
    ids[:1, 1] = ids[:1, 0]
    x, weights, shared = (convert(it).requires_grad_() for it in (x, weights, weights[:, :1] - 1))
    return x, ids, weights, shared, convert(model.batch(len(x), 999 + rank).x)


def unsharded(model, x, ids, weights, shared_weights):
    total = x * 0 + 0 * weights.sum()
    for expert in range(model.experts):
        token, pick = (ids == expert).nonzero(as_tuple=True)
        rows = model.apply_expert(model.whole, expert, x[token]) * weights[token, pick, None]
        total = total.index_add(0, token, rows)
    if model.shared is not None:
        total = total + model.apply_expert(model.shared, 0, x) * shared_weights
    return total


def assert_near(ours, exact, what):
    """Row by row: one missing pick or router weight moves a row by a third of its norm."""
    ours, exact = (it.cpu().double().flatten(1) for it in (ours, exact))
    norms = exact.norm(dim=1)
    allowed = 0.03 * norms + 0.01 * norms.mean()
    assert ((ours - exact).norm(dim=1) <= allowed).all(), what


def create(context, model, **options):
    """A layer over leaves of its own, with its pack and its shared expert."""
    own = ExpertPlacement(model.experts, context.world_size).experts_of(context.rank)
    pack = leaves_of(model.pack(own, context.device), torch.clone)
    shared = model.shared and leaves_of(model.shared.to(context.device), torch.clone)
    return model.create(context, weights=pack, shared_expert=shared, **options), pack, shared


def check_gradients(context, model, wrap=lambda layer: layer, seeds=(0,), **options):
    """All micro-batches are in flight before the first backward pass. Gives all gradients."""
    exact = dataclasses.replace(model, whole=leaves_of(model.whole, torch.Tensor.double))
    exact.shared = model.shared and leaves_of(model.shared, torch.Tensor.double)
    wanted = {}
    for rank in range(context.world_size):
        for seed in seeds:
            *arguments, upstream = wanted[rank, seed] = inputs_of(
                model, rank, torch.Tensor.double, seed
            )
            unsharded(exact, *arguments).backward(upstream)

    layer, pack, shared = create(context, model, **options)
    call, results, gradients = wrap(layer), [], []
    for seed in seeds:
        x, ids, weights, by_token, upstream = inputs_of(
            model, context.rank, lambda it: it.to(context.device, copy=True), seed
        )
        extra = {"shared_weights": by_token} if shared else {}
        output = call(x, ids.to(context.device), weights, **extra)
        with torch.inference_mode():
            assert torch.equal(output, layer(x, ids.to(context.device), weights, **extra))
        results.append((output, upstream, {0: x, 2: weights, **({3: by_token} if shared else {})}))
    for seed, (output, upstream, leaves) in zip(seeds, results, strict=True):
        output.backward(upstream)
        for index, leaf in leaves.items():
            # A dot product's error does not shrink with its value, so take a rank's together.
            ours, theirs = leaf.grad, wanted[context.rank, seed][index].grad
            assert_near(*((it[None] if index else it) for it in (ours, theirs)), index)
            gradients.append(ours.cpu())
    own = list(layer.local_experts)
    for name, leaf in pack.tensors().items():
        assert_near(leaf.grad, getattr(exact.whole, name).grad[own], name)
        gradients.append(leaf.grad.cpu())
    for name, leaf in shared.tensors().items() if shared else ():
        total = sum(context.comm.allgather(leaf.grad.cpu().double()))
        assert_near(total, getattr(exact.shared, name).grad, f"the shared {name}")
    layer.check()
    layer.destroy()
    return gradients


@pytest.mark.parametrize(("case", "ranks"), list(zip(CASES, (4, 3, 2, 1, 2, 3), strict=True)))
def test_every_gradient_on_cpu_ranks(case, ranks):
    run_ranks(check_gradients, ranks, model_of(**CASES[case]), device="cpu")


def _check_cases(context, cases):
    for case in cases:
        for backend in "auto", "nvlink_one_sided":
            first, again = (
                check_gradients(context, model_of(**CASES[case]), backend=backend) for _ in range(2)
            )
            assert all(map(torch.equal, first, again))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "cases"), [(1, list(CASES)), (2, ["everything"]), (8, ["swiglu"])]
)
def test_every_gradient_with_ranks_as_processes(ranks, cases):
    """Autograd runs all of a GPU's backward passes on one thread, so lanes would wait for ever."""
    run_ranks(_check_cases, ranks, cases, device="cuda", mode="processes")


def test_a_trainer_computes_the_bits_that_a_server_does_in_another_batch(device):
    model = model_of(**CASES["everything"])
    batch = model.batch(30, 0)
    has_kernel = device == "cuda" and torch.cuda.get_device_capability()[0] == 9

    def on_rank(context, is_training):
        own = torch.arange(30)[context.rank :: context.world_size] if is_training else slice(None)
        with create(context, model)[0] as layer, torch.inference_mode(not is_training):
            assert (layer.exchange.backend_name == "one_launch") == has_kernel
            _, output = run(context, layer, Batch(*(it[own] for it in batch)))
        assert output.requires_grad == is_training
        return own, output.detach()

    _, served = run_ranks(on_rank, 4 if has_kernel else 2, False, device=device)[0]
    model.verify([(batch, served)])
    for own, trained in run_ranks(on_rank, 2, True, device=device):
        assert torch.equal(trained, served[own])


@pytest.mark.slow
def test_every_gradient_across_two_domains(device, monkeypatch):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    mode = "processes" if device == "cuda" else "threads"
    run_ranks(check_gradients, 4, model_of(**CASES["everything"]), device=device, mode=mode)


def test_micro_batches_accumulate_over_several_rounds_alike_in_every_run(monkeypatch):
    monkeypatch.setattr(local, "_SCRATCH_BYTES", 10 * 3 * 3 * 640)

    def on_rank(context):
        model = model_of(**CASES["everything"])
        first, again = (check_gradients(context, model, seeds=(0, 1)) for _ in range(2))
        assert all(map(torch.equal, first, again))

    run_ranks(on_rank, 3, device="cpu")


def under_checkpoint(layer):
    return lambda *it, **named: checkpoint(layer, *it, use_reentrant=False, **named)


def under_autocast(layer):
    return torch.autocast("cpu", torch.float16)(
        lambda x, *it, **named: layer(x.float(), *it, **named)
    )


@pytest.mark.parametrize("wrap", [under_checkpoint, under_autocast])
def test_torchs_wrappers(wrap):
    run_ranks(check_gradients, 2, model_of(**CASES["everything"]), wrap, device="cpu")


@pytest.mark.slow
def test_compiled_as_one_graph():
    def compiled(layer):
        return torch.compile(
            lambda *it, **named: layer(*it, **named), backend="aot_eager", fullgraph=True
        )

    run_ranks(check_gradients, 1, model_of(**CASES["everything"]), compiled, (0, 1), device="cpu")


def test_it_keeps_only_its_inputs_and_follows_an_optimiser_with_frozen_weights():
    model = model_of()

    def on_rank(context):
        layer, pack, _ = create(context, model)
        pack.w13.requires_grad_(False)
        batch, optimiser = model.batch(16, context.rank), torch.optim.SGD([pack.w2], 3e-4)
        losses, keep = [], mock.Mock(side_effect=lambda it: it)
        for _ in range(3):
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda it: it):
                output = layer(*batch)
            losses.append(output.float().square().sum())
            losses[-1].backward()
            optimiser.step()
            optimiser.zero_grad()
        kept = {call.args[0].data_ptr() for call in keep.call_args_list}
        assert kept == {it.data_ptr() for it in (*batch, pack.w13, pack.w2)}
        assert losses[0] > losses[1] > losses[2]
        assert pack.w13.grad is None

        output = layer(*batch)
        layer.update_weights(model.pack(layer.local_experts))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()
        layer.destroy()

    run_ranks(on_rank, 2, device="cpu")


def test_backward_passes_in_different_orders_get_an_error_until_a_recovery():
    model = model_of()

    def on_rank(context):
        layer, *_ = create(context, model)
        for _ in range(2):  # The first backward pass makes an exchange, which later ones use.
            outputs = [layer(*model.batch(4, seed)) for seed in range(3)]
            with pytest.raises(PeerMismatchError):
                outputs[context.rank].sum().backward()
            with contextlib.suppress(PeerMismatchError):
                outputs[2].sum().backward()
        with pytest.raises(PeerMismatchError):
            layer.check()
        layer.recover([0, 1], context.comm)
        layer(*model.batch(4, 0)).sum().backward()
        layer.destroy()

    run_ranks(on_rank, 2, device="cpu")


def test_the_first_backward_pass_keeps_to_the_timeout():
    model = model_of()

    def on_rank(context):
        world = among(context, [0, 1])
        layer, *_ = create(world, model, timeout_sec=2)
        output = layer(*model.batch(4, 0))
        if context.rank == 0:
            with pytest.raises(SetupError, match="within 2 s"):
                output.sum().backward()
            world.comm.abort()
        context.comm.barrier()
        layer.destroy()

    run_ranks(on_rank, 2, device="cpu")


def test_one_layers_checkpoint_frees_the_workspace_of_all_backward_passes():
    model = model_of()

    def on_rank(context):
        (first, *_), (second, *_) = (create(context, model) for _ in range(2))
        with first, second:
            second(*model.batch(4, 0)).sum().backward()
            workspace = workspace_owner(second._backward._exchange).workspace
            first.checkpoint_prepare()
            assert not workspace.has_memory
            first.checkpoint_restore(context.comm)
            second(*model.batch(4, 0)).sum().backward()

    run_ranks(on_rank, 1, device="cpu")


def test_what_has_no_gradient_says_why():
    model, packed = model_of(), PackedModel(random_pack("mxfp4", 9, 64, 64), 3)

    def on_rank(context):
        x, ids, weights = model.batch(4, 0)

        def refused(reason, result):
            with pytest.raises(RuntimeError, match=reason):
                result.sum().backward()

        pack = model.pack(range(9))
        with model.create(context, weights=pack, redundant_experts=1) as layer:
            pack.w2.requires_grad_()
            refused("redundant_experts", layer(x, ids, weights))
        with model.create(context, weights=pack._replace(w2=pack.w2.float().bfloat16())) as layer:
            refused("w2 was computed from other tensors", layer(x, ids, weights))
        with model.create(context, weights=pack) as layer:
            pack.w2.data = 2 * pack.w2.data
            layer.update_weights(model.whole)
            refused("was not passed to update_weights", layer(x, ids, weights))
        x.requires_grad_()
        with packed.create(context) as layer:
            refused("mxfp4 weights have no gradient", layer(x, ids, weights))
        with model.create(context) as layer:
            refused("output=", layer(x, ids, weights, output=torch.empty_like(x)))
            (first,) = torch.autograd.grad(layer(x, ids, weights).sum(), x, create_graph=True)
            refused("second derivative", first)

    run_ranks(on_rank, 1, device="cpu")
