"""Gradients through dispatch and combine, against FP64 autograd of the same layer on one rank."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from variants import create, every, on

import ep_backends as ep
from mnnvl_memory import PeerMismatchError
from mnnvl_memory.local import run_ranks

EXPERTS, HIDDEN, TOP_K = 5, 16, 3
PARAMS = ep.MoEEpCommParams(EXPERTS, TOP_K, 6, HIDDEN, torch.float32)
TOKENS = 6, 0, 3, 5


def data_of(rank, seed=0):
    """Rows, ids with -1 and repeats, weights of which one is 0, and the output's gradient."""
    generator = torch.Generator().manual_seed(10 * seed + rank)
    x, upstream = torch.randn(2, TOKENS[rank], HIDDEN, generator=generator)
    ids = torch.randint(-1, EXPERTS, (TOKENS[rank], TOP_K), generator=generator)
    weights = torch.rand(ids.shape, generator=generator)
    weights[:1, 0] = 0
    return x, ids, weights, upstream


GAINS = torch.randn(EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(0))


def unsharded(x, ids, weights, gains):
    """Expert e is `tanh(x * gains[e])`."""
    return ((x[:, None] * gains[ids]).tanh() * (weights * (ids >= 0))[..., None]).sum(1)


def plain(backend, x, ids, weights, gains):
    got, own = backend.dispatch(x, ids, weights), backend.local_experts
    local = torch.where((got.topk_ids >= own.start) & (got.topk_ids < own.stop), got.topk_ids, -1)
    return backend.combine(unsharded(got.hidden_states, local, got.topk_weights, gains))


def grouped(backend, x, ids, weights, gains):
    got = backend.dispatch_grouped(x, ids, weights, alignment=2)
    places = torch.arange(len(got.hidden_states), device=x.device)
    experts = torch.bucketize(places, got.expert_offsets[:-1], right=True)
    rows = got.hidden_states * gains[backend.local_experts.start + experts]
    return backend.combine_grouped(rows.tanh())


def by_expert_with_late_weights(backend, x, ids, weights, gains):
    got, own = (
        backend.dispatch_grouped(x, ids, rows_per_expert=len(TOKENS) * 6 * TOP_K),
        backend.local_experts,
    )
    rows = got.hidden_states * gains[own.start : own.stop, None]
    return backend.combine_grouped(rows.tanh(), topk_weights=weights)


LAYERS = plain, grouped, by_expert_with_late_weights


def loss_of(layer, rank, seed, gains, device="cpu"):
    """Two layers in a row, and the leaves that their gradients reach."""
    x, ids, weights, upstream = (it.to(device) for it in data_of(rank, seed))
    x, weights = (it.to(gains.dtype).requires_grad_() for it in (x, weights))
    once = layer(x, ids, weights, gains)
    return (layer(once, ids.flip(1), weights, gains) * upstream).sum(), x, weights


def check_gradients(context, layer, seeds=(0,)):
    """All micro-batches are in flight before the first backward pass."""
    ranks, exact = range(context.world_size), GAINS.double().requires_grad_()
    wanted = {
        (rank, seed): loss_of(unsharded, rank, seed, exact) for rank in ranks for seed in seeds
    }
    sum(loss for loss, *_ in wanted.values()).backward()

    gains = GAINS.to(context.device, copy=True).requires_grad_()
    found = [loss_of(layer, context.rank, seed, gains, context.device) for seed in seeds]
    for seed, (loss, *leaves) in zip(seeds, found, strict=True):
        loss.backward()
        for ours, theirs in zip(leaves, wanted[context.rank, seed][1:], strict=True):
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad.float(), rtol=1e-4, atol=1e-5)
    total = sum(context.comm.allgather(gains.grad.cpu()))
    torch.testing.assert_close(total, exact.grad.float(), rtol=1e-4, atol=1e-5)


def _check_every_layer(context, variant):
    with create(context, variant, PARAMS) as backend:
        dirt = torch.full((6, HIDDEN), torch.nan, device=context.device)
        everywhere = torch.tensor([[0, 2, 4]] * 6, device=context.device)
        backend.combine(backend.dispatch(dirt, everywhere, dirt[:, :3]).hidden_states)
        for layer in LAYERS:
            check_gradients(context, lambda *it, f=layer: f(backend, *it), seeds=(0, 1))


@every(on("cpu", "auto", "two_sided", "torch_distributed") + on("cuda", "auto", "two_sided"))
def test_each_is_the_others_gradient(variant, device):
    # Autograd runs all of a GPU's backward passes on one thread, so its ranks need processes.
    mode = "processes" if device == "cuda" or variant == "torch_distributed" else "threads"
    run_ranks(_check_every_layer, 3, variant, device=device, mode=mode)


@pytest.mark.slow
@every(on("cpu", "2x2") + on("cuda", "2x2"))
def test_across_two_domains(variant, device):
    mode = "processes" if device == "cuda" else "threads"
    run_ranks(_check_every_layer, 4, variant, device=device, mode=mode)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_activation_checkpointing(layer, use_reentrant):
    def on_rank(context):
        with create(context, "auto", PARAMS) as backend:
            options = {"use_reentrant": use_reentrant}
            check_gradients(context, lambda *it: checkpoint(layer, backend, *it, **options))

    run_ranks(on_rank, 3, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_compiled_as_one_graph(layer):
    def on_rank(context):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        with create(context, "auto", PARAMS) as backend:
            check_gradients(context, lambda *it: compiled(backend, *it), seeds=(0, 1))

    torch.compiler.reset()
    run_ranks(on_rank, 1, device="cpu")


def test_a_rank_whose_experts_do_not_run_still_takes_part():
    def on_rank(context):
        x, ids = torch.ones(2, HIDDEN, requires_grad=True), torch.zeros(2, 1, dtype=torch.int32)
        with create(context, "auto", PARAMS) as backend:
            rows = backend.dispatch(x, ids).hidden_states
            backend.combine(torch.zeros(rows.shape) if context.rank else 3 * rows).sum().backward()
        return x.grad.unique().tolist()

    assert run_ranks(on_rank, 2, device="cpu") == [[3], [3]]


def test_backward_passes_in_different_orders_get_an_error():
    def on_rank(context):
        with create(context, "auto", PARAMS) as backend:
            layer = lambda *it: grouped(backend, *it)  # noqa: E731
            losses = [loss_of(layer, 0, seed, GAINS)[0] for seed in range(2)]
            with pytest.raises(PeerMismatchError):
                losses[context.rank].backward()
            backend.recover([0, 1], context.comm)
            check_gradients(context, layer)

    run_ranks(on_rank, 2, device="cpu")


def _reach_two_instances_in_different_orders(context, variant):
    with create(context, variant, PARAMS) as first, create(context, variant, PARAMS) as second:
        losses = [loss_of(functools.partial(plain, it), 0, 0, GAINS)[0] for it in (first, second)]
        with pytest.raises(PeerMismatchError):
            losses[context.rank].backward()


@every(on("cpu", "auto", "two_sided", "torch_distributed"))
def test_so_do_backward_passes_through_different_instances(variant, device):
    mode = "processes" if variant == "torch_distributed" else "threads"
    run_ranks(_reach_two_instances_in_different_orders, 2, variant, device=device, mode=mode)


def test_weights_count_as_they_were_at_the_dispatch():
    def on_rank(context):
        x, ids, weights = (
            torch.ones(1, HIDDEN, requires_grad=True),
            torch.zeros(1, 1).int(),
            torch.ones(1, 1),
        )
        with create(context, "auto", PARAMS) as backend:
            rows = backend.dispatch_grouped(x, ids, weights).hidden_states
            weights.fill_(7)
            backend.combine_grouped(rows).sum().backward()
        assert x.grad.unique().tolist() == [1]

    run_ranks(on_rank, 1, device="cpu")


def test_what_has_no_gradient_says_why():
    def on_rank(context):
        x, ids, weights, _ = data_of(0)
        x = x.repeat(1, 2).bfloat16().requires_grad_()

        @contextlib.contextmanager
        def refused(reason):
            results = []
            yield results.append
            with pytest.raises(RuntimeError, match=reason):
                results[0].float().sum().backward()

        with create(context, "auto", PARAMS) as backend:
            with refused("quantize=") as give:
                got = backend.dispatch(x, ids, quantize=ep.QuantFormat.MXFP8)
                give(backend.combine(got.hidden_states.bfloat16()))
            with refused("quantised rows") as give:
                got = backend.dispatch_grouped(x[:, :8], ids, hidden_states_scale=weights)
                give(backend.combine_grouped(got.hidden_states))
            with refused("wait=False") as give:
                got = backend.dispatch(x, ids, wait=False)
                backend.wait()
                give(backend.combine(got.hidden_states))
            with refused("output=") as give:
                rows = backend.dispatch(x, ids).hidden_states
                give(backend.combine(rows, output=torch.empty_like(x)))
            with refused("requires_grad_") as give:
                give(backend.combine(backend.dispatch(x.detach(), ids).hidden_states * x[0]))
            with refused("second derivative") as give:
                total = backend.combine(backend.dispatch(x, ids).hidden_states.square())
                give(torch.autograd.grad(total.sum(), x, create_graph=True)[0])
            with refused("a rank is left out") as give:
                backend.set_active_ranks([context.rank])
                give(backend.combine(backend.dispatch(x, ids).hidden_states))
                backend.set_active_ranks([0, 1])
        rounding = create(context, "auto", PARAMS, use_low_precision_combine=True)
        with rounding as backend, refused("use_low_precision_combine") as give:
            give(backend.combine(backend.dispatch(x, ids).hidden_states))

    run_ranks(on_rank, 2, device="cpu")
