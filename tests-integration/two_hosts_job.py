"""One rank of the job that `test_two_hosts.py` starts. Rank 0 prints what all have seen."""

import json
import sys
import time

import torch
import torch.distributed as dist
from namespaces import bytes_on_the_link, set_link

import ep_backends as ep
from allreduce_fusion import allreduce_fusion, create_allreduce_fusion_workspace
from mnnvl_memory import PeerTimeoutError

EXPERTS, TOP_K, TOKENS, HIDDEN, INNER = 64, 8, 128, 1024, 32
CALLS, TIMEOUT_SEC, BF16 = 3, 20, torch.bfloat16

torch.manual_seed(0)
W13 = (torch.randn(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5).to(BF16)
W2 = (torch.randn(EXPERTS, HIDDEN, INNER) / INNER**0.5).to(BF16)

dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
torch.manual_seed(1 + RANK)


def create_layer(backend, **options):
    return ep.MoELayer(
        ep.BootstrapConfig(RANKS, RANK, process_group=dist.group.WORLD, device="cpu"),
        ep.MoEEpCommParams(EXPERTS, TOP_K, TOKENS, HIDDEN),
        ep.MoEWeightPack(W13.chunk(RANKS)[RANK].clone(), W2.chunk(RANKS)[RANK].clone()),
        backend,
        **options,
    )


def call_and_check(layer):
    x = torch.randn(TOKENS, HIDDEN).to(BF16)
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    output, expected = layer(x, ids, weights), torch.zeros(TOKENS, HIDDEN, dtype=torch.float64)
    for expert in range(EXPERTS):
        token, pick = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[token].double() @ W13[expert].double().T).chunk(2, dim=1)
        rows = (torch.nn.functional.silu(gate) * up) @ W2[expert].double().T
        expected[token] += rows * weights[token, pick, None]
    assert ((output - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()


def sum_and_check(workspace):
    parts = (torch.arange(RANKS * TOKENS * HIDDEN).view(RANKS, TOKENS, HIDDEN) % 13).to(BF16)
    assert torch.equal(allreduce_fusion(parts[RANK], workspace, 0), parts.sum(0))


def bytes_of_a_call(call, subject):
    dist.barrier()
    before = bytes_on_the_link()
    dist.barrier()
    for _ in range(CALLS):
        call(subject)
    dist.barrier()
    return (bytes_on_the_link() - before) // CALLS


def create_workspace(backend, **options):
    return create_allreduce_fusion_workspace(
        backend, max_token_num=TOKENS, hidden_dim=HIDDEN, dtype=BF16, device="cpu", **options
    )


def seconds_until_it_fails(call, subject):
    started = time.monotonic()
    try:
        call(subject)
    except PeerTimeoutError:
        return time.monotonic() - started
    raise AssertionError("a call has crossed a link that is down")


def switch_link(state, own_host):
    """The ranks of a host can meet without the link."""
    dist.barrier(own_host)
    if RANK == 0:
        set_link(state)
    dist.barrier(own_host)


def main():
    seen = {"layer bytes": {}, "all-reduce bytes": {}}
    for backend in ("auto", "torch_distributed"):
        with create_layer(backend) as layer, create_workspace(backend) as workspace:
            name = layer.exchange.backend_name
            seen["layer bytes"][name] = bytes_of_a_call(call_and_check, layer)
            seen["all-reduce bytes"][workspace.backend] = bytes_of_a_call(sum_and_check, workspace)

    own_host, _ = dist.new_subgroups(RANKS // 2)
    first_host = range(RANKS // 2)
    layer = create_layer("auto", timeout_sec=TIMEOUT_SEC, redundant_experts=EXPERTS)
    workspace = create_workspace("auto", timeout_sec=TIMEOUT_SEC)
    calls = (call_and_check, layer), (sum_and_check, workspace)
    for call in calls:
        bytes_of_a_call(*call)
    dist.barrier()
    time.sleep(2)  # Until the barrier's last words have crossed.
    switch_link("down", own_host)
    seen["seconds until the error"] = [seconds_until_it_fails(*it) for it in calls]

    if RANK in first_host:
        layer.recover(
            first_host,
            own_host,
            load_expert=lambda it: ep.MoEWeightPack(W13[it, None], W2[it, None]),
        )
        call_and_check(layer)
    switch_link("up", own_host)
    layer.recover(range(RANKS), dist.group.WORLD)
    workspace.recover()
    for call, subject in calls:
        call(subject)

    everyone = [None] * RANKS
    dist.all_gather_object(everyone, seen)
    if RANK == 0:
        json.dump({"timeout_sec": TIMEOUT_SEC, "ranks": everyone}, sys.stdout)
    layer.destroy()
    workspace.destroy()
    dist.destroy_process_group()


main()
