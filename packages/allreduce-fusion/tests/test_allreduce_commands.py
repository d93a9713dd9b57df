import json
import re
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch

from allreduce_fusion import allreduce_fusion, create_allreduce_fusion_workspace
from allreduce_fusion._cli import app
from allreduce_fusion._cli.cases import Case
from allreduce_fusion._cli.reference import WrongResultError, verify_peer
from allreduce_fusion._round import epilogues

HERE = Path(__file__).parent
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


@pytest.fixture
def against(command, monkeypatch):
    """The peers' results of `bench --against`, with a mock of FlashInfer that may have a fault."""
    monkeypatch.syspath_prepend(HERE / "mock_peer")

    def run(*options, fault=""):
        monkeypatch.setenv("MOCK_FLASHINFER", fault)
        arguments = [*SMALL, "--device=cpu", "--against", "--json", *options]
        status, output, errors = command("bench", *arguments)
        assert status == 0, errors
        report = json.loads(output)
        assert report["workload"]["validate"]
        return report["against"]

    return run


def test_against_times_both_peers(against, command, tmp_path):
    flashinfer, distributed = against("--save", tmp_path / "result.json")
    assert flashinfer["path"] == "0.7.8+mock, backend trtllm"
    assert distributed["path"] == f"{torch.__version__}, all_reduce over gloo"
    _, table, _ = command("show", tmp_path / "result.json")
    for peer in (flashinfer, distributed):
        assert (len(peer["microseconds"]), peer["reason"]) == (2, "")
        assert f"{peer['microseconds'][1]:.1f} (" in table


@pytest.mark.parametrize(
    ("pattern", "fault", "sizes_timed", "reason"),
    [
        (1, "wrong", [1, 2], "norm_out is off"),
        (0, "overlay", [0, 2], "not FlashInfer's own, but from allreduce_fusion"),
        (3, "", [2, 0], "only for patterns 0 and 1"),
        (7, "", [0, 0], "the MoE patterns are not compared"),
    ],
)
def test_against_says_why_a_time_is_missing(against, pattern, fault, sizes_timed, reason):
    peers = against(f"--pattern={pattern}", fault=fault)
    assert [len(it["microseconds"]) for it in peers] == sizes_timed
    assert reason in "".join(it["reason"] for it in peers)


@pytest.mark.parametrize("pattern", [2, 3, 8, 10, 13])
def test_a_peers_quantised_rows_are_checked(pattern):
    case, cpu = Case(pattern, ranks=1, tokens=9, hidden=512, varied=False), torch.device("cpu")
    outputs = case.outputs(cpu, every=False)
    sizes = {"max_token_num": case.tokens, "hidden_dim": case.hidden, "dtype": case.dtype}
    with create_allreduce_fusion_workspace(world_size=1, rank=0, **sizes, device=cpu) as workspace:
        allreduce_fusion(workspace=workspace, pattern=pattern, **case.arguments(0), **outputs)
    verify_peer(case, outputs)
    outputs["quant_out"].view(torch.uint8)[-1, -64:] = 0
    with pytest.raises(WrongResultError, match="a row of quant_out is off"):
        verify_peer(case, outputs)


@pytest.mark.parametrize("ranks", [8, 72])
def test_a_peer_may_round_after_each_rank_but_not_drop_one(ranks):
    case = Case(0, ranks, tokens=9, hidden=512, varied=False)
    inputs = [case.arguments(rank)["input"] for rank in range(ranks)]
    verify_peer(case, {"output": sum(inputs)})
    with pytest.raises(WrongResultError, match="output is off"):
        verify_peer(case, {"output": sum(inputs[1:])})


def test_json_of_0_1_0_loads(command):
    status, output, _ = command("show", HERE / "data/bench_0.1.0.json")
    assert status == 0
    assert "kARResidualRMSNorm, hidden 256, bfloat16, backend trtllm" in output
    assert re.search(r"│ +9 │ +958.2 │ +0.005 │ +oneshot │", output)
