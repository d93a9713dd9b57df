"""A transformer block with tensor-parallel attention and an expert-parallel MoE."""

from types import SimpleNamespace

import torch
from torch.nn import functional

from allreduce_fusion import (
    AllReduceFusionPattern,
    allreduce_fusion,
    create_allreduce_fusion_workspace,
)
from ep_backends import BootstrapConfig, MoEEpCommParams, NVLinkOneSidedConfig, create_communication
from mnnvl_memory.commands import run_on_ranks
from mnnvl_memory.timing import capture_graph

TOKENS, HIDDEN, HEADS, HEAD_SIZE, EXPERTS, EXPERT_SIZE, TOP_K, EPS = 13, 256, 8, 16, 9, 32, 3, 1e-6


def seeded(seed, device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def make_weights(device):
    return SimpleNamespace(
        qkv=seeded(1, device, 3, HEADS, HIDDEN, HEAD_SIZE) / HIDDEN**0.5,
        out=seeded(2, device, HEADS, HEAD_SIZE, HIDDEN) / HEAD_SIZE**0.5,
        router=seeded(3, device, HIDDEN, EXPERTS) / HIDDEN**0.5,
        up=seeded(4, device, EXPERTS, HIDDEN, EXPERT_SIZE) / HIDDEN**0.5,
        down=seeded(5, device, EXPERTS, EXPERT_SIZE, HIDDEN) / EXPERT_SIZE**0.5,
        gammas=1 + seeded(6, device, 2, HIDDEN) / 4,
    )


def attention(weights, x, heads):
    """The share of the attention output that `heads` contribute."""
    query, key, value = x @ weights.qkv[:, heads]
    future = torch.full((TOKENS, TOKENS), -torch.inf, device=x.device).triu(1)
    scores = (query @ key.mT / HEAD_SIZE**0.5 + future).softmax(dim=-1)
    return (scores @ value @ weights.out[heads]).sum(dim=0)


def route(weights, x):
    logits, ids = (x @ weights.router).topk(TOP_K)
    return ids.int(), logits.softmax(dim=-1)


def experts(weights, x, ids, gates, held):
    """The weighted sum over the experts in `held`. Dense, so that a graph can capture it."""
    total = torch.zeros_like(x)
    for expert in held:
        gate = torch.where(ids == expert, gates, 0).sum(dim=1, keepdim=True)
        total += gate * (functional.silu(x @ weights.up[expert]) @ weights.down[expert])
    return total


def unsharded_block(weights, x):
    residual = x + attention(weights, x, slice(None))
    normed = functional.rms_norm(residual, [HIDDEN], weights.gammas[0], EPS)
    residual = residual + experts(weights, normed, *route(weights, normed), range(EXPERTS))
    return functional.rms_norm(residual, [HIDDEN], weights.gammas[1], EPS)


class ShardedBlock:
    """Each rank holds some heads and some experts, and routes some of the tokens."""

    def __init__(self, context, weights):
        ranks, rank, comm, device = context.world_size, context.rank, context.comm, context.device
        self.weights = weights
        self.heads = slice(HEADS * rank // ranks, HEADS * (rank + 1) // ranks)
        self.own_tokens = slice(TOKENS * rank // ranks, TOKENS * (rank + 1) // ranks)
        self.workspace = create_allreduce_fusion_workspace(
            "auto",
            ranks,
            rank,
            TOKENS,
            HIDDEN,
            torch.float32,
            comm_backend=comm,
            device=device,
            timeout_sec=20,
        )
        self.backend = create_communication(
            BootstrapConfig(ranks, rank, device=device),
            MoEEpCommParams(EXPERTS, TOP_K, TOKENS, HIDDEN, torch.float32),
            NVLinkOneSidedConfig(comm_backend=comm, timeout_sec=20),
        )

    def add_and_norm(self, partial, residual_in, gamma):
        normed, residual = torch.empty_like(partial), torch.empty_like(partial)
        allreduce_fusion(
            partial,
            self.workspace,
            AllReduceFusionPattern.kARResidualRMSNorm,
            residual_in=residual_in,
            residual_out=residual,
            norm_out=normed,
            rms_gamma=gamma,
            rms_eps=EPS,
        )
        return normed, residual

    def __call__(self, x):
        weights, backend = self.weights, self.backend
        normed, residual = self.add_and_norm(
            attention(weights, x, self.heads), x, weights.gammas[0]
        )
        own = normed[self.own_tokens]
        got = backend.dispatch(own, *route(weights, own))
        arrived = (got.hidden_states, got.topk_ids, got.topk_weights)
        partial = torch.zeros_like(x)  # The next all-reduce also gathers the tokens.
        backend.combine(
            experts(weights, *arrived, backend.local_experts), output=partial[self.own_tokens]
        )
        return self.add_and_norm(partial, residual, weights.gammas[1])[0]


def run_block_over_a_checkpoint(context):
    weights = make_weights(context.device)
    block = ShardedBlock(context, weights)
    x = seeded(10, context.device, TOKENS, HIDDEN)
    output = torch.empty_like(x)

    def step():
        output.copy_(block(x))

    step()
    run = capture_graph(context, step).replay if context.device.type == "cuda" else step

    def run_on(seed):
        x.copy_(seeded(seed, context.device, TOKENS, HIDDEN))
        run()
        torch.testing.assert_close(output, unsharded_block(weights, x), atol=1e-4, rtol=1e-4)
        return output.tolist()

    before = [run_on(seed) for seed in (11, 12, 13)]
    for part in (block.workspace, block.backend):
        part.checkpoint_prepare()
    for part in (block.workspace, block.backend):
        part.checkpoint_restore(context.comm)
    after = [run_on(seed) for seed in (11, 12, 13)]
    context.synchronize()
    for part in (block.workspace, block.backend):
        part.destroy()
    assert after == before
    return after


def test_the_block_matches_one_process_on_every_rank_over_a_checkpoint(device):
    outputs = run_on_ranks(
        run_block_over_a_checkpoint, default_ranks=3, device=device, processes=True
    )
    assert all(output == outputs[0] for output in outputs)
