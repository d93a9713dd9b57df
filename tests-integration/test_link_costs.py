"""The counts that decide a round's time on a rack, which no timing on one GPU shows."""

from pathlib import Path

import pytest
import torch

import ep_backends as ep
from benchmarks.link_costs import EXPERTS, HIDDEN, TOP_K, costs
from ep_backends._backends.one_sided.config import layout_for
from mnnvl_memory.local import run_ranks
from moe_a2a import Thresholds
from moe_a2a.one_sided import _abi, sentinel_limit
from moe_a2a.one_sided._protocols import _grid


@pytest.mark.parametrize("ranks", [17, 72, 256])
@pytest.mark.parametrize("tokens", [1, 128, 2048])
def test_above_16_ranks_more_blocks_send_no_more_flags(ranks, tokens):
    few, many = (costs("fence", ranks, sms, tokens) for sms in (16, 148))
    for phase in few:
        assert many[phase].releases <= few[phase].releases
        assert many[phase].flags <= few[phase].flags
    assert many["dispatch"].flags == many["in place"].flags == 1


def test_at_72_ranks_the_sentinel_serves_32_tokens_in_both_phases():
    params = ep.MoEEpCommParams(EXPERTS, TOP_K, 2048, HIDDEN)
    layout = layout_for(72, params, ep.NVLinkOneSidedConfig(), with_cft=False)
    for phase in "dispatch", "combine":
        assert sentinel_limit(layout, Thresholds(), 148, phase) >= 32


@pytest.mark.parametrize("protocol", ["fence", "sentinel", "cft"])
def test_the_manual_has_todays_counts(protocol):
    manual = (Path(__file__).parents[1] / "docs/performance.md").read_text().lower()
    cells = (
        f"{it.crossings} / {it.releases} / {it.small_stores}"
        for it in costs(protocol, 72, 148, 32).values()
    )
    assert f"| {protocol} | {' | '.join(cells)} |" in manual


@pytest.mark.gpu
@pytest.mark.parametrize("relays", [False, True])
@pytest.mark.parametrize("place", ["in place", "copied"])
@pytest.mark.parametrize("protocol", ["fence", "sentinel"])
def test_the_kernels_write_the_flags_that_are_counted(monkeypatch, relays, place, protocol):
    monkeypatch.setattr(_grid, "MOST_RANKS_WITHOUT_RELAY", 0 if relays else 16)
    ranks, sms, tokens = 2, 12, 4

    def on_rank(context):
        config = ep.NVLinkOneSidedConfig(
            comm_backend=context.comm, sync_protocol=protocol, num_sms=sms, timeout_sec=10
        )
        bootstrap = ep.BootstrapConfig(ranks, context.rank, device=context.device)
        params = ep.MoEEpCommParams(EXPERTS, TOP_K, tokens, HIDDEN)
        rows = torch.ones(ranks * tokens, HIDDEN, dtype=torch.bfloat16, device=context.device)
        ids = torch.arange(0, EXPERTS, EXPERTS // TOP_K).repeat(tokens, 1).int().to(context.device)
        weights, output = ids.float(), rows[:tokens].clone()
        with ep.create_communication(bootstrap, params, config) as backend:
            context.synchronize()
            backend.dispatch(rows[:tokens], ids, weights)
            buffer = backend.get_combine_input_buffer(torch.bfloat16)
            backend.combine(buffer if place == "in place" else rows, output=output)
            context.synchronize()
            flags = backend._exchange._memory.region("flags")[context.rank].cpu()
        slots = flags.view(torch.int64)[: 3 * _abi.FLAG_SLOTS * ranks].view(3, -1, ranks)
        dispatch, *combine = slots[..., 1 - context.rank].count_nonzero(1).tolist()
        return dispatch, sum(combine)

    counted = costs(protocol, ranks, sms, tokens)
    expected = counted["dispatch"].flags, counted[place].flags
    assert run_ranks(on_rank, ranks, device="cuda") == [expected] * ranks
