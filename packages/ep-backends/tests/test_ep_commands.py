import importlib.util
import json
import re
from importlib import metadata
from pathlib import Path

import pytest
import torch

from ep_backends import NVLinkOneSidedAlltoAll
from ep_backends._cli import app
from mnnvl_memory.local import run_ranks

HERE = Path(__file__).parent
SMALL = ["--hidden-size=256", "--num-experts=10", "--top-k=3", "--tokens=1,9", "--ranks=3"]


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command and returns its exit status, output and errors."""
    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            app([str(it) for it in arguments])
        return end.value.code, *capsys.readouterr()

    return run


def json_of(outcome):
    status, output, errors = outcome
    assert status == 0, errors + output
    return json.loads(output)


@pytest.fixture
def one_wrong_value(monkeypatch):
    combine = NVLinkOneSidedAlltoAll.combine

    def faulty(self, *args, **kwargs):
        output = combine(self, *args, **kwargs)
        if self.ep_rank == 1:
            output[-1:, -1] += 64
        return output

    monkeypatch.setattr(NVLinkOneSidedAlltoAll, "combine", faulty)


@pytest.mark.parametrize(
    ("ranks", "backend"),
    [(4, "two_tier"), pytest.param(3, "torch_distributed", marks=pytest.mark.slow)],
)
def test_bench_takes_the_backend_that_fits_the_domains(command, monkeypatch, ranks, backend):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    options = [*SMALL, f"--ranks={ranks}", *["--processes"] * (ranks == 3)]
    report = json_of(command("bench", *options, "--validate", "--device=cpu", "--json"))
    assert report["workload"]["backend"] == backend
    assert report["hardware"]["domains"] == [[0, 1], list(range(2, ranks))]


def test_the_demo_prints_its_path_traffic_and_error(command, tmp_path):
    plot = ["--plot", tmp_path / "load.svg"] * bool(importlib.util.find_spec("matplotlib"))
    status, output, errors = command("demo", "--device=cpu", *plot)
    assert status == 0, errors
    assert "4 ranks" in output
    assert "backend nvlink_one_sided" in output
    rows = [re.findall(r"\d+", line) for line in output.splitlines() if re.match(r"│ +\d", line)]
    assert [int(row[3]) for row in rows] == [64, 17, 40, 5]
    assert sum(int(row[-1]) for row in rows) == 4 * (64 + 17 + 40 + 5)
    assert 0 < float(re.search(r"([\d.]+)% of a token's norm\. OK", output)[1]) < 1
    before, after = re.findall(r"([\d.]+)× the mean", output)
    assert float(after) < 1.15 < 2 < float(before)
    assert not plot or f"{after}× the mean" in plot[1].read_text()


@pytest.mark.slow
def test_the_demo_generates_with_a_model_folder_and_fewer_prompts_than_ranks(command, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{it}": it for it in range(32)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=2, eos_token_id=None
    )
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[3, 4]]), max_new_tokens=5)[0, 2:]
    options = ["--prompt=w3 w4", "--max-new-tokens=5", "--device=cpu"]
    status, output, errors = command("demo", "--model", tmp_path, *options)
    assert status == 0, errors
    assert "> w3 w4\n" + " ".join(f"w{it}" for it in expected.tolist()) in output
    assert re.search(r"1 . +4-7 . +[\d.]+ kB . +[\d.]+ [MG]B . +0 ", output)
    # 2 + 4 tokens pass the one layer, with two picks each.
    assert sum(map(int, re.findall(r"^ +[01] +[#█]* +(\d+)", output, re.MULTILINE))) == 12
    assert re.search(r"5 tokens in [\d.]+ s: [\d.]+ tokens per second", output)


@pytest.mark.parametrize(
    "options",
    [
        "--format=bf16 --extra-payload-bytes=5 --copied",
        pytest.param("--format=fp16 --cft=off", marks=pytest.mark.slow),
        pytest.param("--format=fp8", marks=pytest.mark.slow),
        "--format=block-fp8 --extra-payload-bytes=3",
        pytest.param("--format=mxfp8 --backend=nvlink_two_sided", marks=pytest.mark.slow),
        "--format=nvfp4 --extra-payload-bytes=16",
        pytest.param("--format=mxfp4 --backend=cake", marks=pytest.mark.slow),
        pytest.param("--backend=torch_distributed --format=nvfp4", marks=pytest.mark.slow),
        "--expert-size=32",
        "--expert-size=12 --layer --num-experts=2 --top-k=1",
        pytest.param(
            "--expert-size=32 --layer --backend=torch_distributed", marks=pytest.mark.slow
        ),
    ],
)
def test_bench_validates_every_backend_and_format(command, options):
    arguments = [*SMALL, *options.split(), "--validate", "--json", "--device=cpu"]
    report = json_of(command("bench", *arguments))
    assert [it["tokens"] for it in report["results"]] == [1, 9]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    ["--format=nvfp4 --extra-payload-bytes=5", "--expert-size=32", "--expert-size=32 --layer"],
)
def test_bench_validates_on_the_gpu(command, options):
    report = json_of(command("bench", *SMALL, *options.split(), "--validate", "--json"))
    assert report["hardware"]["gpus"] >= 1
    assert all(it["protocols"] for it in report["results"])


def test_bench_counts_the_bytes_that_leave_a_rank(command):
    # With every expert picked, each token goes to both other ranks and comes back from them.
    report = json_of(
        command("bench", *SMALL, "--top-k=10", "--format=fp8", "--json", "--device=cpu")
    )
    assert report["version"] == 1
    for it in report["results"]:
        assert it["bytes_sent"] == it["tokens"] * 2 * (256 + 8 * 10 + 2 * 256)
        assert it["gigabytes_per_second"] == pytest.approx(
            it["bytes_sent"] / it["microseconds"] / 1e3
        )


def test_bench_prints_a_table_and_draws_a_plot(command, tmp_path):
    pytest.importorskip("matplotlib")
    status, output, _ = command("bench", *SMALL, "--device=cpu", "--plot", tmp_path / "bench.svg")
    assert status == 0
    assert "3 ranks on the CPU" in output
    assert len(re.findall(r"│ +[19] │", output)) == 2
    assert "GB/s per rank" in (tmp_path / "bench.svg").read_text()


@pytest.mark.usefixtures("one_wrong_value")
def test_validation_finds_one_wrong_value(command):
    status, _, errors = command("bench", *SMALL, "--validate", "--device=cpu")
    assert status == 1
    assert "on rank 1: RuntimeError: 1 of 256 values are wrong" in errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tokens=1,x", "--tokens takes positive counts"),
        ("--tokens=0", "--tokens takes positive counts"),
        ("--tokens=1,024", "commas between counts, and none inside one"),
        ("--top-k=11", "top_k 11 exceeds num_experts 10"),
        ("--format=mxfp8 --hidden-size=200", "a multiple of 32"),
        ("--cft=on", "there is no CFT here"),
        ("--cft=on --backend=cake", "need --backend nvlink_one_sided"),
        ("--tune", "--tune needs GPUs"),
        ("--tune --against", "leave out --against and --save"),
        ("--against --against-timeout-sec=0", "--against-timeout-sec must be in"),
        ("--layer", "--layer needs --expert-size"),
        ("--expert-size=12", "divide by 8"),
        ("--expert-size=8 --num-experts=2 --top-k=1", "one expert for each rank"),
        ("--backend=nvlink_two_sided --extra-payload-bytes=4", "takes no --extra-payload-bytes"),
    ],
)
def test_bench_refuses_in_one_line(command, options, message):
    status, output, errors = command("bench", *SMALL, "--device=cpu", *options.split())
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


@pytest.mark.gpu
def test_tuning_stores_a_table_that_the_next_backend_follows(command, tmp_path, monkeypatch):
    monkeypatch.setattr("ep_backends._backends.one_sided.tuning.cache_directory", lambda: tmp_path)
    if torch.cuda.device_count() >= 3:
        pytest.skip("the ranks would be processes, which do not see the patched cache")
    tuning = json_of(command("bench", *SMALL, "--tune", "--cft=off", "--json"))
    (path,) = (tmp_path / "tuning").iterdir()
    table = json.loads(path.read_text())
    assert table["thresholds"] == tuning["thresholds"]
    assert set(tuning["microseconds"]) == {"fence", "sentinel"}
    table["thresholds"]["sentinel_max_tokens"] = 1
    path.write_text(json.dumps(table))
    results = json_of(command("bench", *SMALL, "--cft=off", "--json"))["results"]
    assert ["sentinel" in it["protocols"] for it in results] == [True, False]


def test_selftest_passes_every_path_on_offer(command, device):
    report = json_of(command("selftest", "--ranks=2", "--device", device, "--timeout=5", "--json"))
    paths = {it["path"]: it for it in report["paths"]}
    graph = ["graph"] if device == "cuda" else []
    for name in ("one-sided", "cake", "two-sided"):
        assert paths[name]["passed"] == ["eager", *graph, "checkpoint"]
    assert paths["torch.distributed"]["passed"] == ["eager", "checkpoint"]
    if device == "cuda":
        assert "sentinel" in paths["one-sided, sentinel"]["protocols"]
        assert paths["one-sided, fence"]["protocols"] == ["fence"]


@pytest.mark.usefixtures("one_wrong_value")
def test_selftest_reports_a_wrong_value_and_goes_on(command, monkeypatch):
    def on_threads(function, *args, **_):  # So that the ranks see the fault.
        return run_ranks(function, 2, *args, device="cpu")

    monkeypatch.setattr("ep_backends._cli.selftest.run_on_ranks", on_threads)
    status, output, _ = command("selftest")
    assert status == 1
    assert "one-sided: the eager stage failed on rank 1: RuntimeError: 1 of 1024 values" in output
    assert re.search(r"two-sided .* passed", output)


def test_the_version(command):
    assert command("--version") == (0, f"ep-backends {metadata.version('ep-backends')}\n", "")


@pytest.mark.parametrize("spelling", ["fp16", "FP16", "float16"])
def test_choices_take_any_case_and_either_name_of_a_dtype(command, spelling):
    options = ["--format", spelling, "--backend=Cake", "--cft=OFF", "--device=CPU", "--json"]
    workload = json_of(command("bench", *SMALL, *options))["workload"]
    assert (workload["format"], workload["backend"]) == ("fp16", "cake")


@pytest.mark.parametrize("option", ["--timeout-sec", "--timeout"])
def test_both_spellings_of_the_timeout_are_checked(command, option):
    status, _, errors = command("selftest", option, 0)
    assert (status, errors.count("\n")) == (1, 1)
    assert "--timeout-sec" in errors


@pytest.fixture
def against(command, monkeypatch):
    """Runs `bench --against` beside a mock of FlashInfer, which may have a fault."""
    monkeypatch.syspath_prepend(HERE / "stand_ins/mock_peer")

    def run(*options, fault=""):
        monkeypatch.setenv("MOCK_FLASHINFER", fault)
        return command("bench", *SMALL, "--ranks=2", "--device=cpu", "--against", *options)

    return run


@pytest.mark.slow
def test_against_writes_one_table_plot_and_json(against, command, tmp_path):
    pytest.importorskip("matplotlib")
    saved, plot = tmp_path / "result.json", tmp_path / "result.svg"
    options = ["--format=nvfp4", "--extra-payload-bytes=5", "--save", saved, "--plot", plot]
    status, output, errors = against(*options)
    assert status == 0, errors
    report = json.loads(saved.read_text())
    assert (report["version"], report["release"]) == (1, metadata.version("ep-backends"))
    assert report["workload"]["validate"]
    assert "FlashInfer: 0.7.8+mock, backend nvlink_one_sided" in output
    assert [it["name"] for it in report["against"]] == ["FlashInfer", "torch.distributed"]
    for peer in report["against"]:
        assert peer["reason"] == ""
        assert peer["name"] in plot.read_text()
        for ours, theirs in zip(report["results"], peer["microseconds"], strict=True):
            assert f"{theirs:.1f} ({theirs / ours['microseconds']:.2f}×)" in output
    assert command("show", saved) == (0, output, "")


@pytest.mark.slow
def test_against_gives_no_time_to_a_wrong_answer(against):
    status, output, _ = against("--backend=nvlink_two_sided", fault="wrong")
    assert status == 0
    assert "FlashInfer: 0.7.8+mock, backend nvlink_two_sided" in output
    assert re.search("FlashInfer stopped after 1 token: .*1 of 2304 values are wrong", output)
    assert re.search(r"│ +9 │.*│ +- │.*×\) │", output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "fault", "reason"),
    [
        ("--backend=cake", "overlay", "not FlashInfer's own, but from ep_backends._engines.moe_ep"),
        ("--backend=torch_distributed", "registry", "not FlashInfer's own, but from ep_backends"),
        ("--expert-size=32", "", "no grouped dispatch"),
    ],
)
def test_against_never_times_our_code_as_flashinfer(against, option, fault, reason):
    flashinfer, distributed = json_of(against(option, "--json", fault=fault))["against"]
    assert (flashinfer["microseconds"], len(distributed["microseconds"])) == ([], 2)
    assert reason in flashinfer["reason"]


def test_json_of_0_1_0_loads_and_todays_has_all_its_keys(command):
    path = HERE / "data/bench_0.1.0.json"
    status, output, _ = command("show", path)
    assert status == 0
    assert "nvlink_one_sided, bf16, hidden 256, top-2 of 8\n2 ranks on the CPU" in output
    assert re.search(r"│ +9 │ +4345.8 │ +0.009 │ +0.002 │ +host │", output)
    old, new = (
        json.loads(path.read_text()),
        json_of(command("bench", *SMALL, "--device=cpu", "--json")),
    )
    assert old.keys() <= new.keys()
    assert old["workload"].keys() <= new["workload"].keys()
    assert old["results"][0].keys() <= new["results"][0].keys()


def test_show_reads_a_file_with_a_byte_order_mark_and_names_one_cut_short(command, tmp_path):
    original, path = HERE / "data/bench_0.1.0.json", tmp_path / "result.json"
    for encoding in ("utf-8-sig", "utf-16"):  # As Notepad and PowerShell write them.
        path.write_text(original.read_text(), encoding)
        assert command("show", path) == command("show", original)
    path.write_bytes(path.read_bytes()[:101])
    status, _, errors = command("show", path)
    assert (status, str(path) in errors) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "it has version 2, and this release reads 1"),
        ('"results"', '"paths"', "it lacks 'results'"),
        ('"bytes_sent": 1040', '"bytes_sent": null', "NoneType"),
        ('"protocols": "host"', '"protocols": null', "NoneType"),
        ("{", "", "Extra data"),
    ],
)
def test_show_refuses_a_damaged_or_newer_file(command, tmp_path, old, new, message):
    path = tmp_path / "result.json"
    path.write_text((HERE / "data/bench_0.1.0.json").read_text().replace(old, new))
    status, output, errors = command("show", path)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert f"{path} is no result of `ep-backends bench`" in errors
    assert message in errors


@pytest.mark.parametrize(
    ("name", "message"), [("missing/result.json", "no folder"), ("result.png", "end in .json")]
)
def test_a_result_that_cannot_be_saved_is_refused_before_the_run(command, tmp_path, name, message):
    status, output, errors = command("bench", *SMALL, "--save", tmp_path / name)
    assert (status, output) == (2, "")
    assert message in errors
