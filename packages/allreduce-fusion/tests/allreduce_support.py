"""What the tests of this package share."""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import torch

from allreduce_fusion import allreduce_fusion, create_allreduce_fusion_workspace
from allreduce_fusion._channels import choose
from allreduce_fusion._cli.conformance import warm_allocator
from allreduce_fusion._round import abi
from mnnvl_memory import PeerMemory

STAND_IN_LIBRARY = dataclasses.replace(abi.LIBRARY, defines={"MNNVL_MULTICAST_STAND_IN": 1})
BF16 = torch.bfloat16


class StandInMemory(PeerMemory):
    multicast_ptr = 16  # The stand-ins never use it, and the real instructions would fault.


@contextmanager
def multicast_stand_ins():
    with (
        mock.patch.object(choose, "MulticastMemory", StandInMemory),
        mock.patch.object(abi, "LIBRARY", STAND_IN_LIBRARY),
    ):
        yield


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
