import dataclasses
import json
from pathlib import Path

import pytest
import torch

from ep_backends import MoEEpCommParams, NVLinkOneSidedConfig
from ep_backends._backends.one_sided.config import thresholds_for
from ep_backends._backends.one_sided.tuning import load_thresholds, store_thresholds
from ep_backends._cli.tune import best_threshold, find_limits
from mnnvl_memory import SetupError, ThreadBackend
from mnnvl_memory.local import run_ranks
from moe_a2a import Thresholds

CPU = torch.device("cpu")
PARAMS = MoEEpCommParams(num_experts=8, top_k=2, max_tokens_per_rank=16, hidden_size=64)
TUNED = Thresholds(
    sentinel_max_tokens=3, cft_max_tokens_for_dispatch=0, cft_max_tokens_for_combine=7
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MNNVL_CACHE_DIR", str(tmp_path))
    return tmp_path


def load_on(ranks, params=PARAMS):
    return run_ranks(lambda it: load_thresholds(it.comm, CPU, params), ranks, device="cpu")


def test_every_rank_gets_rank_0s_table_for_that_geometry_at_any_capacity(cache):
    def store(context):
        return store_thresholds(context.comm, CPU, PARAMS, Thresholds() if context.rank else TUNED)

    paths = run_ranks(store, 3, device="cpu")
    assert set(paths) == set((cache / "tuning").iterdir())
    assert load_on(3, dataclasses.replace(PARAMS, max_tokens_per_rank=99)) == [TUNED] * 3
    assert load_on(2) == [Thresholds()] * 2
    assert load_on(3, dataclasses.replace(PARAMS, hidden_size=128)) == [Thresholds()] * 3


def test_a_table_that_0_1_0_stored_is_found_and_followed(monkeypatch):
    monkeypatch.setenv("MNNVL_CACHE_DIR", str(Path(__file__).parent / "data/cache_0.1.0"))
    assert load_on(1) == [TUNED]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_an_editor_saved_with_a_byte_order_mark_is_followed(encoding):
    path = store_thresholds(ThreadBackend.create(1)[0], CPU, PARAMS, TUNED)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert load_on(1) == [TUNED]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda table: json.dumps(table)[:-9], "JSONDecodeError"),
        (lambda table: "[]", "TypeError"),
        (lambda table: json.dumps({**table, "version": 2}), "version 2"),
        (lambda table: json.dumps({**table, "thresholds": {}}), "KeyError"),
        (lambda table: json.dumps(table).replace('tokens": 3', 'tokens": -3'), "not token counts"),
        (lambda table: json.dumps(table).replace('tokens": 3', 'tokens": "3"'), "not token counts"),
    ],
)
def test_a_damaged_or_newer_table_gives_a_warning_and_the_defaults(caplog, damage, cause):
    path = store_thresholds(ThreadBackend.create(1)[0], CPU, PARAMS, TUNED)
    path.write_text(damage(json.loads(path.read_text())))
    assert load_on(1) == [Thresholds()]
    assert str(path) in caplog.text
    assert cause in caplog.text


def test_a_cache_that_cannot_be_written_fails_on_every_rank(cache):
    (cache / "tuning").write_text("a file where the folder should be")

    def rank_main(context):
        with pytest.raises(SetupError, match=r"rank 0: .*MNNVL_CACHE_DIR"):
            store_thresholds(context.comm, CPU, PARAMS, TUNED)

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize(
    ("small_step_times", "threshold"),
    [
        ([5, 15, 45, 900], 8),
        ([11, 21, 41, 401], 0),
        ([10, 20, 40, 400], 0),
        ([5, 10, 20, 200], 512),
        ([5, 20.5, 30, 500], 32),  # One noisy size does not end the range...
        ([5, 30, 60, 390], 1),  # ...nor does a small gain at a large size extend it.
    ],
)
def test_the_threshold_is_where_the_small_step_protocol_stops_paying(small_step_times, threshold):
    assert best_threshold([1, 8, 32, 512], small_step_times, [10, 20, 40, 400]) == threshold


def test_tuning_finds_each_protocols_range_on_modelled_links():
    tokens = [1, 8, 32, 128]
    costs = {
        "fence": [10, 10, 20, 40],
        "sentinel": [5, 8, 30, 90],
        "cft_max_tokens_for_dispatch": [4, 6, 15, 50],
        "cft_max_tokens_for_combine": [4, 9, 25, 60],  # At 8 it beats only the fence.
    }

    def time(name, **options):
        limits = thresholds_for(NVLinkOneSidedConfig(**options), 128, Thresholds(0, 0, 0))

        def step(field, at):
            if tokens[at] <= getattr(limits, field):
                return costs[field][at]
            return costs["sentinel" if tokens[at] <= limits.sentinel_max_tokens else "fence"][at]

        fields = ("cft_max_tokens_for_dispatch", "cft_max_tokens_for_combine")
        return [sum(step(field, at) for field in fields) for at in range(len(tokens))]

    assert Thresholds(**find_limits(tokens, time, with_cft=True)) == Thresholds(8, 32, 1)
    assert find_limits(tokens, time, with_cft=False) == {"sentinel_max_tokens": 8}
