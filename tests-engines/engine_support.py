"""Inputs and references. Values are small whole numbers, so that sums are exact in any order."""

import contextlib
import logging
import os
import subprocess
import sys
import time
from logging.handlers import BufferingHandler
from unittest import mock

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
    expected = torch.nn.functional.rms_norm(rows.float(), gamma.shape, gamma.float(), eps)
    torch.testing.assert_close(actual, expected.to(BF16))


def run_script(script, **environment):
    """Run `script` in a new interpreter, as an engine's first process."""
    options = {"env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", script], timeout=600, **options)


@contextlib.contextmanager
def one_rank_late(rank):
    """Gives a function that delays rank 1 for long enough to be logged."""
    log = BufferingHandler(1000)
    logging.getLogger("mnnvl_memory").addHandler(log)
    with mock.patch.dict("os.environ", MNNVL_WARN_SEC="0.5"):
        yield lambda: time.sleep(3 * rank)
    if rank == 0:
        assert any("waited over 0.5 s for rank 1" in it.getMessage() for it in log.buffer)


def assert_batch_invariant(rank, all_reduce, fused, tokens, hidden):
    """A token has the same bits alone, in a small batch and among `tokens`.

    `fused(rows, residual, gamma)` returns the norm and the sum. Both may overwrite their inputs.
    """
    generator = torch.Generator().manual_seed(0)
    *parts, residual = torch.randn(RANKS + 1, tokens, hidden, generator=generator).to(BF16)
    gamma = torch.randn(hidden, generator=generator).to(BF16)

    def results(span):
        rows = parts[rank][span]
        return all_reduce(rows.clone()), *fused(rows.clone(), residual[span].clone(), gamma)

    _, normed, total = whole = results(slice(None))
    assert torch.equal(whole[0], sum(parts))
    assert torch.equal(total, sum(parts) + residual)
    assert_normed(normed, total, gamma)
    for span in slice(0, 1), slice(tokens - 37, tokens):
        assert all(torch.equal(a, b[span]) for a, b in zip(results(span), whole, strict=True))


def run_batched_experts(rows, counts, rank):
    """The same, unweighted, on `[local experts, rows, hidden]`. NaN where there is no row."""
    gains = torch.arange(len(rows))[:, None, None] + 1 + rank * len(rows)
    is_filled = torch.arange(rows.shape[1])[:, None] < counts[:, None, None]
    return torch.where(is_filled, rows.float() * gains, torch.nan).to(BF16)


def dequantized(values, scales):
    """Rows in block FP8. Those of `rows_of` come back whole, if their largest value is 3."""
    return (values.float() * scales.repeat_interleave(128, -1)).round()
