"""What is particular to the torch_distributed backend; the conformance suite has the rest."""

import pytest
import torch

from ep_backends import (
    BootstrapConfig,
    MoEEpCommParams,
    TorchDistributedConfig,
    create_communication,
)
from mnnvl_memory import PeerMismatchError, SetupError, TorchDistBackend
from mnnvl_memory.local import run_ranks

PARAMS = MoEEpCommParams(4, top_k=3, max_tokens_per_rank=4, hidden_size=3, dtype=torch.float32)


def create(context, **options):
    place = (context.world_size, context.rank)
    bootstrap = BootstrapConfig(*place, process_group=context.process_group, device=context.device)
    return create_communication(bootstrap, PARAMS, TorchDistributedConfig(**options))


def routed(context, ids):
    """Token t of rank r holds 10 r + t."""
    ids = torch.tensor(ids, dtype=torch.int64).view(-1, 3).to(context.device)
    values = torch.arange(len(ids), device=context.device) + 10.0 * context.rank
    return values[:, None].expand(-1, 3), ids


def rows_land_by_source_and_token(context):
    # Experts 0 and 1 are on rank 0, expert 2 on rank 1 and expert 3 on rank 2.
    x, ids = routed(
        context, [[[0, 1, 3], [-1, 4, 2**32]], [], [[2, 2, 2], [0, 2, 3]]][context.rank]
    )
    scales = x[:, :1].to(torch.uint8).view(torch.float8_e4m3fn)
    stats = torch.tensor([context.rank, 7], dtype=torch.int32, device=context.device)
    with create(context, eplb_stats_num_experts=4) as backend, torch.inference_mode():
        got = backend.dispatch(
            x,
            ids,
            x.bfloat16(),
            hidden_states_scale=scales,
            runtime_max_tokens_per_rank=2,
            eplb_local_stats=stats,
        )
        filled = (got.topk_ids != -1).any(dim=1)
        assert filled.nonzero().flatten().tolist() == [[0, 5], [4, 5], [0, 5]][context.rank]
        values = [[0, 21], [20, 21], [0, 21]][context.rank]
        for payload in (got.hidden_states, got.topk_weights):
            assert payload[filled, 2].tolist() == values
        assert got.hidden_states_scale.view(torch.uint8)[filled, 0].tolist() == values
        assert got.eplb_gathered_stats.tolist() == [[0, 7], [1, 7], [2, 7]]
        partials = (got.hidden_states + 1).masked_fill(~filled[:, None], float("nan"))
        assert backend.combine(partials)[:, 0].tolist() == [[2, 0], [], [21, 66]][context.rank]


def sums_are_fp32_in_rank_order_from_plus_zero(context):
    x, ids = routed(context, [[0, 2, 3]])
    tiny = 2.0**-149
    partial = [[2.0**24, -0.0, tiny], [1.0, -0.0, tiny], [-(2.0**24), -0.0, tiny]][context.rank]
    with create(context) as backend:
        backend.dispatch(x, ids)
        output = torch.empty(1, 3, device=context.device)
        backend.combine(torch.tensor(partial, device=context.device).expand(3, 4, 3), output=output)
    assert output.view(torch.int32).tolist() == [[0, 0, 3]]


def disagreement_raises_everywhere_and_leaves_it_usable(context):
    x, ids = routed(context, [[0, 2, 3]])
    odd = context.rank == 1
    with create(context) as backend:
        with pytest.raises(PeerMismatchError, match="runtime_max_tokens_per_rank is"):
            backend.dispatch(x, ids, runtime_max_tokens_per_rank=3 if odd else 4)
        with pytest.raises(PeerMismatchError, match="topk_weights is"):
            backend.dispatch(x, ids, x if odd else None)
        rows = backend.dispatch(x, ids).hidden_states
        with pytest.raises(PeerMismatchError, match="expert_output is"):
            backend.combine(rows.half() if odd else rows.bfloat16())
        assert torch.equal(backend.combine(rows), 3 * x)
        rows = backend.dispatch(x[:0], ids[:0]).hidden_states
        assert backend.combine(rows.bfloat16()).shape == (0, 3)


def only_the_given_group_is_used(context):
    comm = TorchDistBackend().Split(context.rank > 0, context.rank)
    if context.rank == 0:
        return
    x, ids = routed(context, [[0, 2, 3]])
    place = (2, comm.Get_rank())
    with pytest.raises(SetupError, match=r"the process group \(\d, 3\)"):
        create_communication(
            BootstrapConfig(*place), PARAMS, TorchDistributedConfig(comm_backend=comm)
        )
    bootstrap = BootstrapConfig(*place, process_group=comm.group, device=context.device)
    with create_communication(bootstrap, PARAMS, "torch_distributed") as backend:
        assert torch.equal(backend.combine(backend.dispatch(x, ids).hidden_states), 2 * x)


def all_scenarios(context):
    rows_land_by_source_and_token(context)
    sums_are_fp32_in_rank_order_from_plus_zero(context)
    disagreement_raises_everywhere_and_leaves_it_usable(context)
    only_the_given_group_is_used(context)


def test_three_processes_over_gloo(device):
    run_ranks(all_scenarios, 3, mode="processes", device=device)


def test_ranks_without_a_process_group_are_all_told_so():
    def rank_main(context):
        with pytest.raises(SetupError, match=r"ranks 0, 1: .*needs a process group"):
            create(context, comm_backend=context.comm)

    run_ranks(rank_main, 2, device="cpu")


def test_bad_calls_raise_and_a_single_rank_needs_no_process_group():
    def rank_main(context):
        x, ids = routed(context, [[0, 2, 3]])
        backend = create(context, eplb_stats_num_experts=2)
        with pytest.raises(RuntimeError, match="no round open"):
            backend.combine(x)
        with pytest.raises(ValueError, match=r"48 bytes .* capacity is 36"):
            backend.dispatch(x.double(), ids, x)
        with pytest.raises(ValueError, match="eplb_local_stats has 3 entries"):
            backend.dispatch(x, ids, eplb_local_stats=torch.zeros(3, dtype=torch.int32))
        rows = backend.dispatch(x + 5, ids).hidden_states
        with pytest.raises(RuntimeError, match="a round is open"):
            backend.dispatch(x, ids)
        assert backend.combine(rows).tolist() == [[5, 5, 5]]
        backend.destroy()
        with pytest.raises(RuntimeError, match="destroyed"):
            backend.dispatch(x, ids)

    run_ranks(rank_main, 1, device="cpu")
