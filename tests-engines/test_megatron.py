"""Megatron's own DeepEP wrappers, unedited, through chained layers and back.

It loads no plugin, so its `import deep_ep` also shows that the start-up finder works.
"""

import importlib.metadata
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from engine_support import EXPERTS, HIDDEN, RANKS, TOP_K

from ep_backends import deep_ep
from mnnvl_memory.local import run_ranks

LAYERS, LOCAL, MOST = 3, EXPERTS // RANKS, 9
#: For each micro-batch, each rank's tokens.
TOKENS = [(MOST, 4), (5, 0)]


def load_wrappers():
    """The fakes: the rest of Megatron, from which the file takes a decorator and a registry."""
    file = "megatron/core/transformer/moe/fused_a2a.py"
    rest = {f"megatron.core.{it}": mock.Mock() for it in ("parallel_state", "utils")}
    rest["megatron.core.utils"].internal_api = lambda decorated: decorated
    sys.modules.update(rest)
    path = importlib.metadata.distribution("megatron-core").locate_file(file)
    wrappers = SimpleNamespace(**runpy.run_path(str(path)))
    assert (wrappers.Buffer, wrappers.ElasticBuffer) == (deep_ep.Buffer, deep_ep.ElasticBuffer)
    return wrappers


def version_1(megatron, group, is_async):
    def exchange(x, ids, probs):
        *received, counts, handle = megatron.fused_dispatch(x, ids, probs, EXPERTS, group, is_async)
        return *received, counts, lambda y: megatron.fused_combine(y, group, handle, is_async)[0]

    return exchange


def version_2(megatron, group, is_async):
    zeros = torch.zeros  # It warms the group up with a tensor that it asks a GPU for.
    with mock.patch.object(torch, "zeros", lambda *size, device=None, **kind: zeros(*size, **kind)):
        buffer = megatron.get_elastic_buffer(group, MOST, HIDDEN, TOP_K)
    assert megatron.get_elastic_buffer(group, MOST, HIDDEN, TOP_K) is buffer
    options = {"async_finish": is_async, "allocate_on_comm_stream": is_async}

    def exchange(x, ids, probs):
        *received, counts, handle = megatron.deepepv2_dispatch(
            buffer, x, ids, probs, EXPERTS, MOST, **options
        )
        return (
            *received,
            counts,
            lambda y: megatron.deepepv2_combine(buffer, y, handle, **options)[0],
        )

    return exchange


def run_experts(rows, ids, probs, gains):
    """Expert e is tanh(gains[e] · row). The id -1 names none."""
    outputs = torch.tanh(gains[ids.clamp(min=0)] * rows[:, None])
    return (outputs * torch.where(ids >= 0, probs, 0)[..., None]).sum(1)


def parameters():
    """For each layer, its router and its experts."""
    generator = torch.Generator().manual_seed(0)
    return [
        [
            torch.randn(EXPERTS, HIDDEN, generator=generator).div(4).requires_grad_()
            for _ in range(2)
        ]
        for _ in range(LAYERS)
    ]


def inputs(rank):
    generator = torch.Generator().manual_seed(1 + rank)
    return [torch.randn(it[rank], HIDDEN, generator=generator).requires_grad_() for it in TOKENS]


def train(batches, layers, moe):
    """All micro-batches go forward before any goes back, so that all handles are live at once."""
    losses = []
    for x in batches:
        for router, gains in layers:
            probs, ids = (x @ router.T / 4).softmax(1).topk(TOP_K)
            x = x + moe(x, ids, probs, gains)
        losses.append(x.square().sum())
    for loss in losses:
        loss.backward()


def on_rank(context, version):
    megatron, rank = load_wrappers(), context.rank
    own = slice(rank * LOCAL, (rank + 1) * LOCAL)
    expected_layers, expected_batches = parameters(), [inputs(it) for it in range(RANKS)]
    for batches in expected_batches:
        train(batches, expected_layers, run_experts)

    for is_async in (False, True):
        exchange = version(megatron, context.process_group, is_async)

        def moe(x, ids, probs, gains, exchange=exchange):
            rows, ids, probs, counts, combine = exchange(x, ids, probs)
            assert counts.tolist() == ids[ids >= 0].bincount(minlength=LOCAL).tolist()
            return combine(run_experts(rows, ids, probs, gains[own]))

        layers, batches = parameters(), inputs(rank)
        train(batches, layers, moe)
        for got, expected in zip(batches, expected_batches[rank], strict=True):
            torch.testing.assert_close(got.grad, expected.grad, rtol=1e-4, atol=1e-4)
        for got, expected in zip(sum(layers, []), sum(expected_layers, []), strict=True):  # noqa: RUF017
            torch.distributed.all_reduce(got.grad, group=context.process_group)
            assert expected.grad.abs().max() > 0.1
            torch.testing.assert_close(got.grad, expected.grad, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("version", [version_1, version_2])
@pytest.mark.parametrize("domain_size", [RANKS, 1])
def test_gradients_through_chained_layers_match_one_process(version, domain_size, monkeypatch):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", str(domain_size))
    run_ranks(on_rank, RANKS, version, mode="processes", device="cpu")
