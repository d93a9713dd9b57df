"""The worst case of the grouped rows is large, so a caller is told of it, and of the remedy."""

import logging
from unittest import mock

import pytest
import torch

import ep_backends as ep
from mnnvl_memory.local import run_ranks
from moe_a2a.grouping import GroupLayout, Groups


def create(context, tokens):
    bootstrap = ep.BootstrapConfig(2, context.rank, device="cpu")
    params = ep.MoEEpCommParams(32, 32, tokens, 8192)
    return ep.create_communication(bootstrap, params, "auto", comm_backend=context.comm)


def test_creation_says_once_what_large_grouped_rows_take(caplog):
    def on_rank(context):
        for tokens in 8, 1536, 1536:
            create(context, tokens).destroy()

    with caplog.at_level(logging.INFO):
        run_ranks(on_rank, 2, device="cpu")
    (said,) = (it for it in caplog.messages if "max_rows" in it)
    assert "at 1536 tokens per rank, 1.5 GiB" in said


def test_rows_that_do_not_fit_name_the_remedy():
    rows, ids = torch.zeros(4, 8), torch.zeros(4, 2, dtype=torch.int32)
    rows.new_empty = mock.Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError, match=r"\[8\] grouped rows. A lower max_rows"):
        Groups(GroupLayout(range(2)), rows, None, ids, None)
