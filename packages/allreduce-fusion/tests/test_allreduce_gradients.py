"""Gradients against FP64 autograd of all ranks in one process, whose losses are summed."""

import pytest
import torch
from allreduce_support import BF16, create, randn
from torch.utils.checkpoint import checkpoint

from allreduce_fusion import all_gather, allreduce_fusion, reduce_scatter
from mnnvl_memory import PeerMismatchError
from mnnvl_memory.local import run_ranks

HIDDEN = 64


def block(workspace, x, tokens):
    """Each collective, with results allocated, in place, and in a part of another tensor."""
    scale = 1 + workspace.rank / 4
    total = allreduce_fusion(x * scale, workspace, 0)
    total += x
    share = reduce_scatter(total.tanh(), workspace)
    gathered = all_gather(share * scale, workspace, num_tokens=tokens)
    both = torch.stack([gathered * scale, gathered])
    allreduce_fusion(both[0], workspace, 0, output=both[1])
    last = both.sum(0) * scale
    allreduce_fusion(last, workspace, 0, output=last)
    return last


def reference(xs):
    ranks = len(xs)
    scales = 1 + torch.arange(ranks, dtype=xs.dtype)[:, None, None] / 4
    totals = (xs * scales).sum(0) + xs
    shares = totals.tanh().sum(0).tensor_split(ranks)
    gathered = torch.cat([share * scale for share, scale in zip(shares, scales, strict=True)])
    scaled = gathered * scales
    return ((scaled + scaled.sum(0)) * scales).sum(0)


def compare(context, workspace, run, tokens, dtype=torch.float32, tolerance=1e-5):
    shape = (context.world_size, tokens, HIDDEN)
    xs, weights = (randn(seed, *shape, dtype=dtype) / 4 for seed in range(2))
    wide = xs.double().requires_grad_()
    (reference(wide) * weights).sum().backward()
    x = xs[context.rank].to(context.device, copy=True).requires_grad_()
    result = run(workspace, x, tokens)
    (result * weights[context.rank].to(context.device)).sum().backward()
    expected = wide.grad[context.rank]
    assert (x.grad.cpu() - expected).norm() <= tolerance * expected.norm()
    workspace.check()
    return result


def _eager(context, backend):
    def checkpointed(*arguments):
        return checkpoint(block, *arguments, use_reentrant=False)

    with create(context, 8, HIDDEN, torch.float32, backend=backend, timeout_sec=60) as workspace:
        for tokens in 7, 1, 0:  # Shares are uneven, and then empty.
            compare(context, workspace, block, tokens)
        compare(context, workspace, checkpointed, 8)
        compare(context, workspace, block, 5, BF16, 0.02)

        rows = randn(context.rank, 2, 2, HIDDEN).to(context.device)
        with torch.inference_mode():
            plain = allreduce_fusion(rows, workspace, 0)
        tracked = allreduce_fusion(rows.requires_grad_(), workspace, 0)
        assert torch.equal(tracked, plain)
        tracked.sum().backward()  # Its gradient has strides of 0.
        assert rows.grad.unique().tolist() == [context.world_size]

        if context.world_size > 1:
            results = [allreduce_fusion(rows, workspace, 0) for _ in range(2)]

            def backward_of_another_call():
                torch.autograd.grad(results[context.rank > 0].sum(), rows)[0].cpu()
                workspace.check()

            with pytest.raises(PeerMismatchError):
                backward_of_another_call()
            workspace.recover()
            compare(context, workspace, block, 3)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_gradients_on_cpu_ranks(ranks):
    run_ranks(_eager, ranks, "auto", device="cpu")


@pytest.mark.slow
def test_gradients_over_torch_distributed():
    run_ranks(_eager, 2, "torch_distributed", mode="processes", device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 8])
def test_gradients_on_the_gpu(ranks):
    """As processes: threads would share autograd's one worker for the device."""
    run_ranks(_eager, ranks, "auto", mode="processes", device="cuda")


def _compiled(context, backend):
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    with create(context, 8, HIDDEN, torch.float32, timeout_sec=200) as workspace:
        for tokens in 7, 5, 8:  # Rank 1 stays eager, and would notice a lost or moved round.
            compare(context, workspace, block if context.rank else compiled, tokens)


@pytest.mark.slow
def test_compiled_gradients(device):
    torch.compiler.reset()
    if device == "cpu":
        run_ranks(_compiled, 2, "aot_eager", device=device)
    else:
        run_ranks(_compiled, 2, "inductor", mode="processes", device=device)


@pytest.fixture
def workspace():
    return run_ranks(create, 1, 16, HIDDEN, device="cpu")[0]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_has_no_gradient_says_why(workspace, compiled):
    def normed(x):
        return reduce_scatter(x, workspace, 1, residual_in=x.detach(), rms_gamma=x[0].detach())

    def with_scales(x):
        return all_gather(x, workspace, scale_in=torch.ones(4, 1), scale_out=torch.ones(4, 1))

    def quantised(x):
        return all_gather(x.to(torch.float8_e4m3fn), workspace).float()

    for run in normed, with_scales, quantised:
        run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
        with pytest.raises(RuntimeError, match="without a fused norm or quantised rows"):
            run(randn(0, 4, HIDDEN).requires_grad_()).sum().backward()


def test_what_autograd_cannot_follow_raises(workspace):
    x = randn(0, 4, HIDDEN).requires_grad_()
    loss = allreduce_fusion(x, workspace, 0).square().sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()
    with pytest.raises(RuntimeError, match="leave that argument out"):
        allreduce_fusion(x, workspace, 0, output=x).sum().backward()
    saved = x.exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        allreduce_fusion(saved, workspace, 0, output=saved).sum().backward()
