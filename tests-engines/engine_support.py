"""Inputs and references. Values are small whole numbers, so that sums are exact in any order."""

import torch

RANKS, HIDDEN, EXPERTS, TOP_K = 2, 256, 8, 2
BF16 = torch.bfloat16


def rows_of(seed, tokens, hidden=HIDDEN):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-3, 4, (tokens, hidden), generator=generator).to(BF16)


def routed_tokens(rank, tokens, hidden=HIDDEN):
    generator = torch.Generator().manual_seed(rank)
    ids = torch.rand(tokens, EXPERTS, generator=generator).argsort()[:, :TOP_K].int().contiguous()
    weights = torch.randint(1, 3, (tokens, TOP_K), generator=generator).float()
    return rows_of(rank, tokens, hidden), ids, weights


def run_experts(rows, ids, weights, rank=None):
    """Expert e multiplies by e + 1. This runs the experts of `rank`, or all of them."""
    runs = (ids >= 0) & (ids < EXPERTS)
    if rank is not None:
        runs &= ids // (EXPERTS // RANKS) == rank
    gain = torch.where(runs, weights * (ids + 1), 0).sum(1, keepdim=True)
    return (rows.float() * gain).to(BF16)


def summed_rows(tokens):
    """The sum over ranks of `rows_of(rank, tokens)`."""
    return sum(rows_of(rank, tokens) for rank in range(RANKS))


def assert_normed(actual, rows, gamma, eps=1e-6):
    expected = torch.nn.functional.rms_norm(rows.float(), (HIDDEN,), gamma.float(), eps)
    torch.testing.assert_close(actual, expected.to(BF16))
