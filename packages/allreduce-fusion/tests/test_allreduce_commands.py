import json
from importlib import metadata
from unittest import mock

import pytest

from allreduce_fusion._cli import app
from allreduce_fusion._round import epilogues

SMALL = ["--hidden-size=256", "--tokens=1,9", "--ranks=2"]


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command and returns its exit status, output and errors."""
    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            app([str(it) for it in arguments])
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def norms_two_percent_off():
    right = epilogues.inverse_rms
    with mock.patch.object(epilogues, "inverse_rms", lambda *args: right(*args) * 1.02):
        yield


def test_demo(command, device):
    status, output, errors = command("demo", "--device", device)
    assert status == 0, errors + output
    assert "4 ranks" in output
    assert output.count(": yes") == 3


def test_bench(command, device):
    status, output, errors = command(
        "bench", *SMALL, "--device", device, "--pattern=13", "--validate", "--json"
    )
    assert status == 0, errors
    report = json.loads(output)
    assert report["version"] == 1
    assert [(it["tokens"], it["strategy"]) for it in report["results"]] == [
        (1, "oneshot"),
        (9, "oneshot"),
    ]


def test_bench_prints_a_table_and_plots(command, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "plot.svg"
    status, output, _ = command(
        "bench", *SMALL, "--device=cpu", "--strategy=twoshot", "--plot", plot
    )
    assert (status, output.count("twoshot")) == (0, 2)
    assert "<svg" in plot.read_text()


def test_selftest_says_what_it_could_not_run(command):
    status, output, errors = command("selftest", "--ranks=2", "--device=cpu", "--json")
    assert status == 0, errors + output
    paths = [(it["result"], it["cases_passed"]) for it in json.loads(output)["paths"]]
    assert paths == [("passed", 18), *[("not offered", 0)] * 3]


@pytest.mark.usefixtures("norms_two_percent_off")
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["demo", "--ranks=2"], "unsharded layer: 0.02"),
        (["selftest", "--ranks=2"], "norm_out is off"),
        (["bench", *SMALL, "--validate"], "norm_out is off"),
    ],
)
def test_commands_fail_on_a_wrong_result(command, arguments, complaint):
    status, output, errors = command(*arguments, "--device=cpu")
    assert status == 1
    assert complaint in output + errors


@pytest.mark.parametrize(
    ("option", "complaint"),
    [("--tokens=1,x", "positive counts"), ("--hidden-size=12", "multiple of 16 bytes")],
)
def test_bad_options_take_one_line(command, option, complaint):
    status, _, errors = command("bench", "--ranks=2", "--device=cpu", option)
    assert (status, errors.count("\n")) == (1, 1)
    assert complaint in errors


def test_the_version(command):
    line = f"allreduce-fusion {metadata.version('allreduce-fusion')}\n"
    assert command("--version") == (0, line, "")


@pytest.mark.parametrize("spelling", ["float16", "Float16", "fp16"])
def test_choices_take_any_case_and_either_name_of_a_dtype(command, spelling):
    options = ["--dtype", spelling, "--strategy=TwoShot", "--device=CPU", "--json"]
    status, output, errors = command("bench", *SMALL, *options)
    assert status == 0, errors
    workload = json.loads(output)["workload"]
    assert (workload["dtype"], workload["strategy"]) == ("float16", "twoshot")


@pytest.mark.parametrize("option", ["--timeout-sec", "--timeout"])
def test_both_spellings_of_the_timeout_are_checked(command, option):
    status, _, errors = command("selftest", option, 0)
    assert (status, errors.count("\n")) == (1, 1)
    assert "--timeout-sec" in errors
