"""Every package over each kind of communicator, on local ranks or on a launcher's."""

import pytest
import torch

import ep_backends
from allreduce_fusion import (
    AllReduceFusionPattern,
    allreduce_fusion,
    create_allreduce_fusion_workspace,
)
from mnnvl_memory import PeerGroup, PeerMemory
from mnnvl_memory.commands import run_on_ranks

HIDDEN = 64


class BareCommunicator:
    """All that the engines' own adapters can be trusted with."""

    def __init__(self, comm):
        self.Get_rank, self.Get_size = comm.Get_rank, comm.Get_size
        self.allgather, self.barrier = comm.allgather, comm.barrier


def share_memory(context, comm):
    memory = PeerMemory(PeerGroup(comm, device=context.device), 4096)
    rows = memory.as_torch_strided_tensor(torch.int32)
    rows[:, context.rank] = context.rank + 1
    context.synchronize()
    assert rows[context.rank, : context.world_size].tolist() == [*range(1, context.world_size + 1)]
    context.synchronize()
    memory.close()


def over_a_checkpoint(context, holder, comm, check):
    check()
    context.synchronize()
    holder.checkpoint_prepare()
    holder.checkpoint_restore(comm)
    check()
    context.synchronize()
    holder.destroy()


def exchange_tokens(context, comm, config_type):
    ranks = context.world_size
    params = ep_backends.MoEEpCommParams(ranks, ranks, max_tokens_per_rank=8, hidden_size=HIDDEN)
    bootstrap = ep_backends.BootstrapConfig(ranks, context.rank, device=context.device)
    backend = ep_backends.create_communication(bootstrap, params, config_type(comm_backend=comm))
    ids = torch.arange(ranks, device=context.device).expand(context.rank % 8, -1)

    def check():
        x = torch.randint(8, (len(ids), HIDDEN), device=context.device).bfloat16()
        rows = backend.dispatch(x, ids).hidden_states
        total = backend.combine(rows * (context.rank + 1))
        assert torch.equal(total, (x.float() * sum(range(ranks + 1))).bfloat16())

    over_a_checkpoint(context, backend, comm, check)


def all_reduce(context, comm):
    ranks = context.world_size
    workspace = create_allreduce_fusion_workspace(
        "auto",
        ranks,
        context.rank,
        8,
        HIDDEN,
        torch.float32,
        comm_backend=comm,
        device=context.device,
    )
    x = torch.arange(3.0 * HIDDEN, device=context.device).view(3, HIDDEN)

    def check():
        total = allreduce_fusion(x + context.rank, workspace, AllReduceFusionPattern.kAllReduce)
        assert torch.equal(total, ranks * x + sum(range(ranks)))

    over_a_checkpoint(context, workspace, comm, check)


def use_every_package(context, kind):
    given = {"own": context.comm, "bare": BareCommunicator(context.comm)}[kind]
    share_memory(context, given)
    for config_type in (
        ep_backends.NVLinkOneSidedConfig,
        ep_backends.CakeAlltoAllConfig,
        ep_backends.NVLinkTwoSidedConfig,
    ):
        exchange_tokens(context, given, config_type)
    all_reduce(context, given)


@pytest.mark.parametrize("kind", ["own", "bare"])
def test_every_package_works_over_a_checkpoint(kind):
    run_on_ranks(use_every_package, kind, default_ranks=3, device="cpu")


def use_the_world_unasked(context):
    ranks = context.world_size
    params = ep_backends.MoEEpCommParams(ranks, ranks, max_tokens_per_rank=1, hidden_size=HIDDEN)
    bootstrap = ep_backends.BootstrapConfig(ranks, context.rank, device="cpu")
    with ep_backends.create_communication(bootstrap, params, "auto") as backend:
        x = torch.ones(1, HIDDEN, dtype=torch.bfloat16)
        rows = backend.dispatch(x, torch.arange(ranks)[None]).hidden_states
        assert torch.equal(backend.combine(rows), ranks * x)


@pytest.mark.slow
def test_the_world_is_the_default_communicator():
    run_on_ranks(use_the_world_unasked, default_ranks=2, device="cpu", processes=True)
