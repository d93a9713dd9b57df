"""A caller can change backend and nothing else. The manual's table says what each one lacks."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from conformance import conform, play
from reference import Round
from variants import create, every, on

import ep_backends
from ep_backends import BootstrapConfig, MoEEpCommParams, NVLinkOneSidedConfig, SfLayout
from ep_backends._backends.one_sided.config import with_environment
from mnnvl_memory.local import run_ranks

PARAMS = MoEEpCommParams(4, 4, 4, 64)
MANUAL = Path(__file__).parents[3] / "docs/all-to-all.md"
TILED, COLUMN_MAJOR = SfLayout.layout_128x4, SfLayout.layout_column_major
ROUNDS = [
    Round((5, 0), 96, format="MXFP8", quantize=True, layout=TILED),
    Round((1, 9), 96, format="NVFP4", quantize=True, layout=SfLayout.layout_8x4, split=True),
    Round(3, 256, format="DeepSeekFp8", quantize=True, layout=COLUMN_MAJOR, stats=3),
    Round(3, 128, format="DeepSeekFp8", quantize=True, alignment=4, layout=COLUMN_MAJOR),
    Round((6, 2), 96, format="MXFP8", alignment=8, layout=TILED, routing="dirty"),
    Round((7, 2), 96, output_format="NVFP4", layout=TILED, split=True),
    Round(2, 96, output_format="MXFP8"),
]


@every(on("cpu", "auto", "cake", "two_sided", "torch_distributed") + on("cuda", "two_sided"))
def test_every_backend_quantises_groups_and_splits_to_the_same_bits(variant, device):
    # A thread's first launch of one of torch's kernels could block behind another's wait.
    mode = "processes" if variant == "torch_distributed" or device == "cuda" else "threads"
    conform(variant, device, 2, ROUNDS, mode=mode)


def alone(name, **options):
    bootstrap = BootstrapConfig(1, 0, device="cpu")
    return ep_backends.create_communication(bootstrap, PARAMS, name, **options)


def _with_a_mask(name):
    with alone(name, enable_rank_mask=True) as backend:
        x, ids = torch.ones(1, 64).bfloat16(), torch.zeros(1, 1).int()
        backend.dispatch(x, ids, active_rank_mask=backend.active_rank_mask([0]))


FEATURES = {
    "`set_active_ranks`": lambda name: alone(name).set_active_ranks([0]),
    "`active_rank_mask=`": _with_a_mask,
    "`counters`": lambda name: alone(name).counters(),
    "`use_low_precision_combine`": lambda name: alone(name, use_low_precision_combine=True),
    "`num_sms`": lambda name: alone(name, num_sms=4),
    "`timeout_sec`": lambda name: alone(name, timeout_sec=4),
    "`sync_protocol`": lambda name: alone(name, sync_protocol="fence"),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_the_manual_says_which_backend_refuses_what(feature):
    lines = [it for it in MANUAL.read_text().splitlines() if it.startswith("|")]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    (names,) = (row[1:] for row in rows if row[0] == "What it offers")
    rows = [row for row in rows if len(row) == 1 + len(names)]
    (cells,) = (row[1:] for row in rows if feature in row[0].split(", "))
    for name, cell in zip(names, cells, strict=True):
        name = name.strip("`")
        if cell == "no":
            with pytest.raises(NotImplementedError, match=f"the {name} backend does not offer"):
                FEATURES[feature](name)
        else:
            FEATURES[feature](name)


def _recover_over_a_process_group(context):
    for variant in ("auto", "two_sided", "torch_distributed"):
        with create(context, variant, PARAMS) as backend:
            backend.recover(np.arange(2), context.process_group)
            backend.checkpoint_prepare()
            backend.checkpoint_restore(context.process_group)
            play(context, backend, [Round(3)])


@pytest.mark.slow
def test_every_backend_recovers_and_restores_over_a_process_group():
    run_ranks(_recover_over_a_process_group, 2, mode="processes", device="cpu")


@pytest.mark.parametrize("name", ["auto", "NVLink_One_Sided", "cake", "nvlink_two_sided"])
def test_options_can_follow_a_name_and_counts_can_be_numpys(name):
    with alone(name, timeout_sec=5) as backend:
        assert backend.config.timeout_sec == 5
        x, ids = torch.ones(1, 64).bfloat16(), torch.zeros(1, 1).int()
        with pytest.raises(ValueError, match="runtime_max_tokens_per_rank"):
            backend.dispatch(x, ids, runtime_max_tokens_per_rank=2.5)
        rows = backend.dispatch(x, ids, runtime_max_tokens_per_rank=np.int64(3)).hidden_states
        assert len(rows) == 3
    with pytest.raises(TypeError, match=r"timeout is no option of .* takes .*timeout_sec"):
        alone(name, timeout=5)


@pytest.mark.parametrize("off", [0, False, np.False_, "0", "Off"])
def test_whatever_means_false_turns_pdl_off(off):
    with alone("auto", enable_pdl=off) as backend:
        assert backend._options.pdl is False


def test_an_argument_wins_over_the_environment(monkeypatch):
    def chosen(**arguments):
        config = with_environment(dataclasses.replace(NVLinkOneSidedConfig(**arguments)))
        with alone(config) as backend:
            timeout_sec = backend._exchange._monitor.timeout_sec
        return config.sync_protocol, config.num_sms, config.cft, timeout_sec

    assert chosen() == ("auto", None, None, 300)
    for name, value in {
        "SYNC_PROTOCOL": "Fence",
        "NUM_SMS": 7,
        "CFT": "NO",
        "TIMEOUT_SEC": 9,
    }.items():
        monkeypatch.setenv(f"MNNVL_{name}", str(value))
    assert chosen() == ("fence", 7, False, 9)
    given = {"sync_protocol": "auto", "num_sms": 3, "cft": True, "timeout_sec": 300}
    assert chosen(**given) == tuple(given.values())
    monkeypatch.setenv("MNNVL_SYNC_PROTOCOL", "lamport")
    with pytest.raises(ValueError, match=r"MNNVL_SYNC_PROTOCOL must be one of .*'sentinel'"):
        alone("auto")
