"""A forked child shares its parent's workspaces, so its rounds would pass for the parent's."""

import gc
import multiprocessing
import os

import pytest
import torch

import allreduce_fusion as ar
import ep_backends as ep
import moe_a2a
from mnnvl_memory import (
    PeerGroup,
    PeerMemory,
    SetupError,
    ThreadBackend,
    TorchDistBackend,
    all_ranks_agree,
    unmap_mnnvl_memory,
)
from mnnvl_memory.local import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

BF16, HIDDEN = torch.bfloat16, 64
PARAMS = ep.MoEEpCommParams(2, 1, 4, HIDDEN)


def inputs(device):
    x = torch.arange(4.0 * HIDDEN, device=device).view(4, HIDDEN).to(BF16) / 256
    return x, torch.tensor([[0], [1], [1], [0]], dtype=torch.int32, device=device)


def recovery_of(made):
    return lambda: made.recover([0], ThreadBackend.create(1)[0])


def backend(name, device):
    made = ep.create_communication(ep.BootstrapConfig(1, 0, device=device), PARAMS, name)
    x, ids = inputs(device)
    others = [made.check, recovery_of(made), made.checkpoint_prepare]
    return lambda: made.combine(made.dispatch(x, ids).hidden_states), others, made.destroy


def layer(_, device):
    sizes = ((2, 2 * HIDDEN, HIDDEN), (2, HIDDEN, HIDDEN))
    pack = ep.MoEWeightPack(*(torch.randn(it).to(device, BF16) / 8 for it in sizes))
    made = ep.MoELayer(ep.BootstrapConfig(1, 0, device=device), PARAMS, pack)
    batch = (*inputs(device), torch.ones(4, 1, device=device))
    return lambda: made(*batch), [made.check, recovery_of(made)], made.destroy


def all_reduce(_, device):
    made = ar.create_allreduce_fusion_workspace("auto", 1, 0, 4, HIDDEN, BF16, device=device)
    x, _ = inputs(device)
    others = [made.check, made.recover, made.checkpoint_prepare, lambda: made.check_support(True)]
    return lambda: ar.allreduce_fusion(x, made, 0), others, made.destroy


def raw_memory(size, device):
    memory = PeerMemory(PeerGroup(ThreadBackend.create(1)[0], device=device), size)
    return memory, memory.as_torch_strided_tensor(torch.uint8)


def one_sided_functions(_, device):
    size = moe_a2a.moe_a2a_get_workspace_size_per_rank(1, 4, 4 * HIDDEN, 2 * HIDDEN)
    (memory, rows), (x, ids) = raw_memory(size, device), inputs(device)
    place = (rows, moe_a2a.moe_a2a_initialize(rows, 0, 1, 4), 4, 0, 1, 1)

    def call():
        (received,), offset, _ = moe_a2a.moe_a2a_dispatch(ids, [x], *place, 2)
        return moe_a2a.moe_a2a_combine(received, 4, *place, offset)

    others = [lambda: moe_a2a.moe_a2a_check(*place[:2]), lambda: unmap_mnnvl_memory(memory)]
    return call, others, memory.close


def two_sided_functions(_, device):
    memory, rows = raw_memory(moe_a2a.get_moe_prepare_workspace_size_per_rank(1), device)
    end, (_, ids) = moe_a2a.moe_initialize_workspace(rows, 0, 1), inputs(device)
    others = [end.check, end.reset]
    return (
        lambda: moe_a2a.moe_prepare(ids, None, None, rows, 4, 0, 1, 2, 2, 1)[0],
        others,
        memory.close,
    )


@pytest.mark.parametrize(
    ("create", "name"),
    [
        *((backend, name) for name in ("nvlink_one_sided", "nvlink_two_sided")),
        *((it, "") for it in (layer, all_reduce, one_sided_functions, two_sided_functions)),
    ],
)
def test_a_child_is_refused_and_leaves_its_parent_unharmed(create, name, device):
    call, others, destroy = create(name, device)
    before = call().clone()

    def child():
        for use in (call, *others):
            with pytest.raises(RuntimeError, match="forked"):
                use()
        destroy()
        gc.collect(0)
        if device == "cpu":  # What it creates itself is its own.
            create(name, device)[0]()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert torch.equal(call(), before)
    destroy()


def fork_beside_a_peer(context):
    group = context.process_group
    shape = (2, context.rank, 4, HIDDEN, BF16)
    workspace = ar.create_allreduce_fusion_workspace("auto", *shape, group=group, device="cpu")
    if context.rank == 0:
        if not (child := os.fork()):
            try:
                all_ranks_agree(TorchDistBackend(group), False)
            except SetupError as error:
                os._exit("forked" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert workspace.check_support(True)


def test_a_child_does_not_speak_on_its_parents_process_group():
    run_ranks(fork_beside_a_peer, 2, mode="processes", device="cpu", timeout_sec=120)
