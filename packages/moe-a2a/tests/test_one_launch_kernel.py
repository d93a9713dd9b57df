"""The one-launch kernel against FP64, in every format, and its labels."""

import logging

import pytest
import torch
from one_launch_support import KINDS, Kind, Model, Ranks

from mnnvl_memory import PeerMismatchError
from moe_a2a.one_launch import _abi, _rounds

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _only_on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def sizes_for(kind):
    """Hidden, intermediate and gate run: one step, more steps than stages, and half blocks."""
    run = (lambda it: it) if kind.activation != "relu2" else (lambda it: None)
    sizes = [(128, 128, None), (2176, 384, None), (384, 256, run(8))]
    return sizes + [(320, 192, None), (704, 64, run(1))] * kind.takes_ragged_sizes


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_tiles_of_every_width_are_right_and_give_a_token_the_same_bits(kind):
    for sizes in sizes_for(kind):
        model = Model(kind, 2, *sizes)
        batch, ranks = model.batch(300, 2), Ranks(model, 1, 2, 300)
        counts = 300, 1, *range(16, 129, 16), 17, 113
        ((whole, *parts),) = ranks.run([[batch.part(300 - it, 300) for it in counts]])
        ranks.check()
        model.verify(batch, whole)
        for part in parts:
            assert torch.equal(part, whole[-len(part) :]), (sizes, len(part))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_token_has_the_same_bits_at_any_number_of_ranks(kind, monkeypatch):
    monkeypatch.setattr(_rounds, "_SPLIT_VALUES", 100 * 256)
    model = Model(kind, 7, *((448, 320) if kind.takes_ragged_sizes else (384, 256)))
    batch = model.batch(700, 3)._replace(shared_weights=None)
    batch.ids[::5, 1] = -1
    # With three blocks, the two GEMMs take many turns.
    ((whole,),) = Ranks(model, 1, 3, 700).run([[batch]], blocks=3)
    model.verify(batch, whole)
    for count in 2, 4, 8:
        spans = [
            [(40 * rank, 40 * rank + (150, 0, 9)[(rank + turn) % 3]) for turn in range(3)]
            for rank in range(count)
        ]
        ranks = Ranks(model, count, 3, 150)
        outputs = ranks.run([[batch.part(*it) for it in own] for own in spans])
        ranks.check()
        for own, results in zip(spans, outputs, strict=True):
            assert all(map(torch.equal, results, (whole[a:b] for a, b in own))), count


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[-1]], ids=str)
def test_a_batch_whose_activations_go_round_the_ring_has_the_bits_of_small_ones(kind):
    model = Model(kind, 5, 128, 2048)
    batches, ranks = [model.batch(it, 3) for it in (20_000, 15_001)], Ranks(model, 2, 3, 20_000)
    assert 2 * ranks.layout.ring_units * _abi.TILE_ROWS < 35_001 * 3 * 3 / 5
    starts = range(0, 20_000, 2500)
    outputs = ranks.run([[it, it, *(it.part(at, at + 2500) for at in starts)] for it in batches])
    ranks.check()
    for batch, (whole, again, *parts) in zip(batches, outputs, strict=True):
        assert torch.equal(whole, again)
        assert torch.equal(whole, torch.cat(parts))
        model.verify(batch.part(0, 300), whole[:300])


@pytest.mark.parametrize("kind", [KINDS[0], Kind("int4", shared="bf16")], ids=str)
@pytest.mark.parametrize("labels", [(1, 2), (5, 5, 5, 5 + 2**31), (0, 1, 2, 3, 4, 5, 6, 2**32 - 1)])
def test_ranks_whose_labels_differ_all_fail_at_once(kind, labels, caplog):
    model = Model(kind, 8, 256, 128)
    ranks = Ranks(model, len(labels), 2, 200)
    batches = [[model.batch(200 if rank else 3, 2)] * 2 for rank in range(len(labels))]
    with caplog.at_level(logging.ERROR):
        outputs = ranks.run(batches, labels)
        for rank, rounds in enumerate(ranks.rounds):
            with pytest.raises(PeerMismatchError, match="dispatch phase of round 1"):
                rounds.check()
            assert all(it.isnan().all() for it in outputs[rank])
            assert f"a round has failed on rank {rank}" in caplog.text
    ranks.reset()
    for own, results in zip(batches, ranks.run(batches), strict=True):
        model.verify(own[1], results[1])


def test_rounds_go_on_when_the_number_in_their_flags_wraps():
    model = Model(KINDS[0], 4, 128, 128)
    ranks, control = Ranks(model, 2, 2, 9), _abi.Control
    words = ranks.memory.view(torch.int64)
    words[:, : control.flags.size // 8] = words[:, control.finished_rounds.offset // 8] = 2**32 - 3
    batches = [[model.batch(9, 2) for _ in range(5)] for _ in range(2)]
    for own, results in zip(batches, ranks.run(batches), strict=True):
        for batch, output in zip(own, results, strict=True):
            model.verify(batch, output)


@pytest.mark.parametrize(("kind", "row_bytes"), [(KINDS[0], 256 + 8), (KINDS[1], 512)], ids=str)
def test_rounds_count_their_tokens_their_bytes_and_the_wait_for_a_late_rank(kind, row_bytes):
    model = Model(kind, 8, 256, 128)
    ranks, batches = Ranks(model, 4, 3, 300), [model.batch(it, 3) for it in (300, 0, 1, 77)]
    batches[0].ids[::3, 0] = -1
    ranks.run([[it, it] for it in batches], late_rank=2)
    ranks.check()
    picks = [it.ids.cpu()[..., None] // 2 == torch.arange(4) for it in batches]
    for rank, rounds in enumerate(ranks.rounds):
        counts, rows = rounds.monitor.tally.read(), 2 * picks[rank].any(1).sum(0)
        results = 2 * torch.stack([it[..., rank].sum() for it in picks])
        assert sum(counts.steps.values()) == 2
        assert counts.tokens == 2 * len(batches[rank].x)
        assert [counts.rows[it] for it in range(4)] == rows.tolist()
        assert [counts.bytes[it] for it in range(4)] == (rows * row_bytes + results * 512).tolist()
        assert counts.waited_sec[rank] == 0
        assert rank == 2 or counts.waited_sec[2] > 0.1
