"""Stored results of the all-to-all's benchmark keep opening."""

import json

import pytest
import typer

from benchmarks import report

TIMES = {"in_place": 4.0, "copied": 5.0}
BASELINE = {"fence": {"in_place": 6.0, "copied": 10.0, "bytes": 1, "our_bytes": 2}}


@pytest.mark.parametrize(
    ("name", "lane", "label"),
    [("1 x 132", {}, "1 × ?"), ("1 rank", {"ranks": 1, "lane_sms": 128}, "1 × 128")],
)
def test_a_lane_is_labelled_with_the_sms_that_were_recorded(name, lane, label, tmp_path, capsys):
    row = {**lane, "tokens": 8, "ours": TIMES, "peer": BASELINE}
    stored = tmp_path / "results.json"
    stored.write_text(json.dumps({"version": 1, "lanes": {name: [row]}}), encoding="utf-8-sig")
    report.main(stored, tmp_path)
    assert f"| {label} | Ratio | 1.50× / 2.00× |" in capsys.readouterr().out


def test_a_file_that_is_cut_short_is_named(tmp_path):
    stored = tmp_path / "results.json"
    stored.write_text('{"version": 1, "lan')
    with pytest.raises(typer.BadParameter, match=r"results\.json is not whole"):
        report.main(stored, tmp_path)
