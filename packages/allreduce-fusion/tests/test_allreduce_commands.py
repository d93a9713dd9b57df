import json
import os
import re
import sys
import weakref
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch

from allreduce_fusion import allreduce_fusion, create_allreduce_fusion_workspace
from allreduce_fusion._cli import app, peers
from allreduce_fusion._cli.cases import Case
from allreduce_fusion._cli.reference import WrongResultError, verify, verify_peer
from allreduce_fusion._round import epilogues
from mnnvl_memory.local import run_ranks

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


@pytest.mark.parametrize("pattern", [1, 3])
def test_bench_times_the_halves_beside_the_all_reduce(command, device, tmp_path, pattern):
    options = [f"--pattern={pattern}", "--scatter", "--validate", "--save", tmp_path / "it.json"]
    status, table, errors = command("bench", *SMALL, "--device", device, *options)
    assert status == 0, errors
    (halves,) = json.loads((tmp_path / "it.json").read_text())["against"]
    assert (halves["name"], len(halves["microseconds"])) == ("scatter + gather", 2)
    assert f"{halves['microseconds'][1]:.1f} (" in table


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["selftest", "--ranks=2", "--json"], "by reduce-scatter and all-gather, the bits differ"),
        (["bench", *SMALL, "--scatter", "--validate"], "output is off"),
    ],
)
def test_commands_notice_rows_that_are_gathered_out_of_order(command, arguments, complaint):
    right = epilogues.Gathered.apply
    with mock.patch.object(epilogues.Gathered, "apply", lambda it, rows: right(it, rows.flip(0))):
        status, output, errors = command(*arguments, "--device=cpu")
    assert status == 1
    assert complaint in output + errors


def test_validation_never_holds_the_inputs_of_all_ranks():
    case = Case(0, ranks=72, tokens=2, hidden=64, varied=False)
    total = sum(case.arguments(rank)["input"].float() for rank in range(case.ranks))
    made, most_alive = [], 0

    def arguments(self, rank, make=Case.arguments):
        nonlocal most_alive
        rows = make(self, rank)["input"].double()  # As wide as can be, so that it is not copied.
        made.append(weakref.ref(rows))
        most_alive = max(most_alive, sum(it() is not None for it in made))
        return {"input": rows}

    with mock.patch.object(Case, "arguments", arguments):
        verify(case, {"output": total.bfloat16()})
    assert len(made) >= case.ranks
    assert most_alive <= 4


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
    [
        ("--tokens=1,x", "positive counts"),
        ("--hidden-size=12", "multiple of 16 bytes"),
        ("--scatter --pattern=7", "no MoE pattern"),
    ],
)
def test_bad_options_take_one_line(command, option, complaint):
    status, _, errors = command("bench", "--ranks=2", "--device=cpu", *option.split())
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


@pytest.mark.slow
def test_against_times_both_peers(command, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(HERE / "mock_peer")
    options = ["--device=cpu", "--against", "--json", "--save", tmp_path / "result.json"]
    status, output, errors = command("bench", *SMALL, *options)
    assert status == 0, errors
    report = json.loads(output)
    assert report["workload"]["validate"]
    flashinfer, distributed = report["against"]
    assert flashinfer["path"] == "0.7.8+mock, backend trtllm"
    assert distributed["path"] == f"{torch.__version__}, all_reduce over gloo"
    _, table, _ = command("show", tmp_path / "result.json")
    for peer in (flashinfer, distributed):
        assert (len(peer["microseconds"]), peer["reason"]) == (2, "")
        assert f"{peer['microseconds'][1]:.1f} (" in table


# A pattern, a fault of the mock, how many sizes each peer then times, and why not more.
MISSING_TIMES = [
    (1, "wrong", [1, 2], "norm_out is off"),
    (3, "", [2, 0], "only for patterns 0 and 1"),
    (7, "", [0, 0], "the MoE patterns are not compared"),
    (0, "overlay", [0, 2], "not FlashInfer's own, but from allreduce_fusion"),
]


def _time_peers_with_each_fault(context):
    sys.path.insert(0, str(HERE / "mock_peer"))
    outcomes = []
    for pattern, fault, *_ in MISSING_TIMES:
        os.environ["MOCK_FLASHINFER"] = fault
        for name in [it for it in sys.modules if it.partition(".")[0] == "flashinfer"]:
            del sys.modules[name]
        cases = [Case(pattern, 2, tokens, 256, varied=False) for tokens in (1, 9)]
        sizes_timed, reasons = [0, 0], ""
        theirs = peers.time_flashinfer(context, cases, "auto")
        for index, times in enumerate((theirs, peers.time_torch_distributed(context, cases))):
            try:
                for _ in times:
                    sizes_timed[index] += 1
            except (RuntimeError, ValueError) as error:
                reasons += str(error)
        outcomes.append((sizes_timed, reasons))
    return outcomes


def test_against_says_why_a_time_is_missing():
    """One pair of processes serves for all. The command would start three pairs for each."""
    outcomes = run_ranks(_time_peers_with_each_fault, 2, device="cpu", mode="processes")[0]
    for (*_, sizes_timed, reason), outcome in zip(MISSING_TIMES, outcomes, strict=True):
        assert outcome[0] == sizes_timed
        assert reason in outcome[1]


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
