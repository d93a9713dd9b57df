"""Hidden states and routing recorded from a real model, through the NVLink backends."""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import ep_backends
from mnnvl_memory.local import run_ranks

RECORDING = Path(__file__).parents[1] / "benchmarks/data/granite_routing.safetensors"
RANKS, EXPERTS, TOP_K, HIDDEN = 4, 32, 8, 1024


def recorded_batches():
    """(hidden states, ids, weights): the samples, then whole layers' routing on sampled states."""
    with safe_open(RECORDING, "pt") as file:
        assert file.metadata()["version"] == "1"
        names = ("sample_hidden_states", "sample_topk_ids", "sample_topk_weights", "topk_ids")
        states, ids, weights, all_ids = map(file.get_tensor, names)
    reused = torch.arange(all_ids.shape[1]) % states.shape[1]
    return [
        *zip(states, ids.int(), weights, strict=True),
        *((states[1][reused], all_ids[layer].int(), weights[1][reused]) for layer in (0, 23)),
    ]


def experts_of(rank, states, ids, weights):
    """Expert e scales a row by 1 + e / 32. Picks add up in a fixed order, for equal bits."""
    terms = torch.where(ids // (EXPERTS // RANKS) == rank, weights * (1 + ids / EXPERTS), 0)
    return (states.float() * sum(terms.unbind(dim=1))[:, None]).bfloat16()


def send_recording(context, config_type, batches):
    capacity = max(len(ids) for _, ids, _ in batches) // RANKS + 1
    params = ep_backends.MoEEpCommParams(EXPERTS, TOP_K, capacity, HIDDEN)
    bootstrap = ep_backends.BootstrapConfig(RANKS, context.rank, device=context.device)
    config = config_type(comm_backend=context.comm, timeout_sec=5)
    with ep_backends.create_communication(bootstrap, params, config) as backend:
        for batch in batches:
            own = [it[context.rank :: RANKS].contiguous() for it in batch]
            sent = [it.to(context.device) for it in own]
            output = torch.empty_like(sent[0])
            context.synchronize()
            got = backend.dispatch(*sent, runtime_max_tokens_per_rank=len(batch[0]) // RANKS + 1)
            context.synchronize()
            arrived = [it.cpu() for it in (got.hidden_states, got.topk_ids, got.topk_weights)]
            partials = experts_of(context.rank, *arrived).to(context.device)
            context.synchronize()
            backend.combine(partials, output=output)
            context.synchronize()
            backend.check()
            expected = sum(experts_of(rank, *own).float() for rank in range(RANKS))
            assert torch.equal(output.cpu(), expected.bfloat16())


@pytest.mark.parametrize("config", ["NVLinkOneSidedConfig", "NVLinkTwoSidedConfig"])
def test_granites_tokens_come_back_exactly(device, config):
    run_ranks(
        send_recording, RANKS, getattr(ep_backends, config), recorded_batches(), device=device
    )
