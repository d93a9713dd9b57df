"""The counts that decide a round's time on a rack, which no timing on one GPU shows."""

import itertools
from pathlib import Path

import pytest
import torch

import ep_backends as ep
from benchmarks.link_costs import EXPERTS, HIDDEN, TOP_K, busiest_peer, costs, layer_costs
from benchmarks.schedule import Schedule, Tile
from ep_backends._backends.one_sided.config import layout_for
from mnnvl_memory.local import run_ranks
from moe_a2a import Thresholds
from moe_a2a.one_launch._layout import MOST_BLOCKS, LayerLayout, RowLines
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


@pytest.mark.parametrize("ranks", [8, 72])
@pytest.mark.parametrize("tokens", [1, 128, 2048])
def test_the_grouped_calls_cost_the_links_what_a_copied_round_does(ranks, tokens):
    assert costs("fence", ranks, 148, tokens, grouped=True) == costs("fence", ranks, 148, tokens)


@pytest.mark.parametrize("protocol", ["sentinel", "cft"])
def test_a_grouped_combine_is_fenced_whatever_the_protocol(protocol):
    grouped = costs(protocol, 72, 148, 4, grouped=True)
    assert grouped["dispatch"] == costs(protocol, 72, 148, 4)["dispatch"]
    assert grouped["copied"] == costs("fence", 72, 148, 4)["copied"]


@pytest.mark.parametrize(
    ("ranks", "tokens"),
    [
        (8, 2048),
        *(pytest.param(*it, marks=pytest.mark.slow) for it in ((8, 8192), (72, 2048), (72, 8192))),
    ],
)
def test_the_layer_spreads_every_turn_of_results_over_all_peers(ranks, tokens):
    manual = (Path(__file__).parents[1] / "docs/performance.md").read_text()
    busiest, (crossings, releases, _, stores) = busiest_peer(ranks, 132, tokens), layer_costs(ranks)
    assert busiest < 1.5
    assert f"| {ranks} | {tokens} | {crossings} / {releases} / {stores} | {busiest:.2f} |" in manual


@pytest.mark.parametrize("unit_rows", [96, 128])
def test_the_layers_units_hold_every_row_once(unit_rows):
    for rows in 1, 95, 96, 97, 128, 129, 383, 1024, 1025, 1153, 2500, 20_011:
        schedule = Schedule(torch.tensor([[rows]]), unit_rows)
        found = torch.cat([schedule.rows(it) for it in range(len(schedule.units))])
        assert found.sort().values.tolist() == list(range(rows))
    most = Schedule(torch.tensor([[2**25 - 1]]), unit_rows)
    for unit in 0, len(most.units) - 2, len(most.units) - 1:
        assert (most.rows(unit).diff() > 0).all()


@pytest.mark.parametrize(("across", "blocks"), [((1, 1), 144), ((1, 9), 1), ((6, 8), 132)])
def test_a_tile_of_the_layer_waits_only_for_earlier_tickets(across, blocks):
    """Half the ring must be enough. No shape has more lines for so few tiles."""
    ring = LayerLayout(1, 1, 1, 2**20, 128, RowLines(2, 4 * across[0])).ring_units // 2
    ring -= 2 * (MOST_BLOCKS - blocks) // across[0]
    sizes = itertools.islice(itertools.cycle([3, 0, 1, 25, 8, 7, 15]), ring // 3)
    schedule = Schedule(128 * torch.tensor([list(sizes)]))
    tickets = {it: ticket for ticket, it in enumerate(schedule.tiles(across, blocks))}
    firsts, seconds = (
        [[tickets[Tile(gemm, it, at)] for at in range(count)] for it in range(len(schedule.units))]
        for gemm, count in enumerate(across)
    )
    assert len(firsts) > 2 * ring
    assert all(max(a) < min(b) for a, b in zip(firsts, seconds, strict=True))
    assert all(max(a) < min(b) for a, b in zip(seconds, firsts[ring:], strict=False))


@pytest.mark.gpu
@pytest.mark.parametrize("relays", [False, True])
@pytest.mark.parametrize("place", ["in place", "copied", "grouped"])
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
            if place == "grouped":
                grouped = backend.dispatch_grouped(rows[:tokens], ids, weights)
                context.synchronize()
                backend.combine_grouped(grouped.hidden_states, output=output)
            else:
                backend.dispatch(rows[:tokens], ids, weights)
                buffer = backend.get_combine_input_buffer(torch.bfloat16)
                backend.combine(buffer if place == "in place" else rows, output=output)
            context.synchronize()
            flags = backend._exchange._memory.region("flags")[context.rank].cpu()
        slots = flags.view(torch.int64)[: 3 * _abi.FLAG_SLOTS * ranks].view(3, -1, ranks)
        dispatch, *combine = slots[..., 1 - context.rank].count_nonzero(1).tolist()
        return dispatch, sum(combine)

    counted = costs(protocol, ranks, sms, tokens, grouped=place == "grouped")
    expected = counted["dispatch"].flags, counted["copied" if place == "grouped" else place].flags
    assert run_ranks(on_rank, ranks, device="cuda") == [expected] * ranks
