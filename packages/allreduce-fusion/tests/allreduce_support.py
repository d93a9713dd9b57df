"""What the tests of this package share."""

import dataclasses
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from allreduce_fusion import allreduce_fusion, create_allreduce_fusion_workspace
from allreduce_fusion._channels import choose
from allreduce_fusion._cli.conformance import warm_allocator
from allreduce_fusion._round import abi
from mnnvl_memory import PeerMemory
from mnnvl_memory.local import run_ranks

STAND_IN_LIBRARY = dataclasses.replace(abi.LIBRARY, defines={"MNNVL_MULTICAST_STAND_IN": 1})
BF16 = torch.bfloat16
WAYS = [
    "cpu",
    pytest.param("peer", marks=pytest.mark.gpu),
    pytest.param("multicast", marks=pytest.mark.gpu),
    pytest.param("in_switch", marks=pytest.mark.gpu),
]


class StandInMemory(PeerMemory):
    multicast_ptr = 16  # The stand-ins never use it, and the real instructions would fault.


@contextmanager
def multicast_stand_ins():
    with (
        mock.patch.object(choose, "MulticastMemory", StandInMemory),
        mock.patch.object(abi, "LIBRARY", STAND_IN_LIBRARY),
    ):
        yield


def on_ranks(way, ranks, function):
    """Run `function(context, options)`, where the options give a workspace of that way."""
    device = "cpu" if way == "cpu" else "cuda"
    multicast = way in ("multicast", "in_switch")
    options = {
        "backend": "mnnvl" if multicast else "trtllm",
        "in_switch_reduction": way == "in_switch",
    }
    with multicast_stand_ins() if multicast else nullcontext():
        return run_ranks(function, ranks, options, device=device)


def create(context, tokens, hidden, dtype=BF16, **options):
    warm_allocator(context.device)
    defaults = {"comm_backend": context.comm, "device": context.device}
    defaults["timeout_sec"] = 5 if context.device.type == "cuda" else 60
    return create_allreduce_fusion_workspace(
        max_token_num=tokens, hidden_dim=hidden, dtype=dtype, **{**defaults, **options}
    )


def randn(seed, *shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def ordered_sum(parts):
    total = torch.zeros_like(parts[0], dtype=torch.float32)
    for part in parts:
        total = total + part.float()
    return total.to(parts[0].dtype)


def special_values(dtype):
    """Every 16-bit pattern in both halves of a word, beside +0.0 and beside itself."""
    if dtype == torch.float32:
        words = [-(2**31), 1 - 2**31, 0, 1, -1, 2**31 - 1, 0x7F800000, -(2**23)]
        return torch.tensor(words * 256, dtype=torch.int32).view(dtype).view(1, -1)
    patterns = torch.arange(-(2**15), 2**15).short()
    pairs = [(patterns, patterns * 0), (patterns * 0, patterns), (patterns, patterns)]
    return torch.cat([torch.stack(pair, 1) for pair in pairs]).view(dtype).view(-1, 2048)


def same_bits(left, right):
    """Any NaN equals any other."""
    left, right = left.cpu(), right.cpu()
    bits = torch.int32 if left.itemsize == 4 else torch.int16
    return bool(((left.view(bits) == right.view(bits)) | (left.isnan() & right.isnan())).all())


class Sum:
    """A plain all-reduce of fresh data. Create, synchronise, run, synchronise, verify."""

    def __init__(self, context, seed, tokens, hidden, dtype=BF16):
        self.parts = randn(seed, context.world_size, tokens, hidden, dtype=dtype)
        self.input = self.parts[context.rank].to(context.device, copy=True)
        self.output = torch.full_like(self.parts[0], 7).to(context.device)

    def run(self, workspace, **options):
        allreduce_fusion(self.input, workspace, 0, output=self.output, **options)

    def verify(self):
        assert same_bits(self.output, ordered_sum(self.parts))


def run_sums(context, workspace, sums, **options):
    context.synchronize()
    for it in sums:
        it.run(workspace, **options)
    context.synchronize()
    workspace.check()
    for it in sums:
        it.verify()
    context.synchronize()
