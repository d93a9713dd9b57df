"""Every operation against float64 and an independent quantiser."""

import pytest
import torch
from allreduce_support import multicast_stand_ins

from allreduce_fusion._cli.cases import DUAL_NORM, MOE_FINALIZE, NORM_QUANT, Case, every_operation
from allreduce_fusion._cli.conformance import check_cases
from allreduce_fusion._cli.reference import WrongResultError, _in_float64, require_close, verify
from allreduce_fusion._round import abi
from mnnvl_memory import formats
from mnnvl_memory.local import run_ranks

HIDDEN_SIZES = (64, 2880, 7168, 16384)
# With 4 SMs, a row of 7168 then gets four blocks, two, one, and a share of one with cache hints.
TOKENS = (1, 2, 5, 19)


def check(cases, device, *, runs_as="trtllm", **options):
    options = {"timeout_sec": 5 if device == "cuda" else 100, **options}
    verdicts = run_ranks(
        lambda it: check_cases(it, cases, **options), cases[0].ranks, device=device
    )[0]
    assert [(it.case, it.problem) for it in verdicts if it.problem] == []
    assert [it.backend for it in verdicts] == [runs_as] * len(cases)
    return [it.digests for it in verdicts]


@pytest.mark.parametrize(
    ("ranks", "hidden_sizes"),
    [
        *((it, [64]) for it in (1, 3, 4)),
        *(
            pytest.param(*it, marks=pytest.mark.slow)
            for it in ((2, [16384]), (3, [2880, 7168]), (8, [64]))
        ),
    ],
)
def test_every_operation_on_the_host(ranks, hidden_sizes):
    check(every_operation(ranks, hidden_sizes, (1, 5, 2)), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.quick), 3, 4, 8])
def test_every_operation_on_peer_memory_and_multicast_stand_ins(ranks):
    cases = every_operation(ranks, HIDDEN_SIZES, TOKENS)
    by_peer_memory = check(cases, "cuda", backend="trtllm", num_sms=4)
    with multicast_stand_ins():
        assert check(cases, "cuda", runs_as="mnnvl", num_sms=4) == by_peer_memory


@pytest.mark.gpu
def test_every_operation_on_one_rank():
    """compute-sanitizer runs one kernel at a time, so this is the case that it can check."""
    check(every_operation(1, HIDDEN_SIZES, TOKENS), "cuda", backend="trtllm", num_sms=4)


@pytest.mark.gpu
@pytest.mark.quick
def test_in_switch_reduction_on_stand_ins():
    cases = every_operation(4, HIDDEN_SIZES, TOKENS)
    patterns = [case for case in cases if isinstance(case.operation, int)]
    with multicast_stand_ins():
        check(patterns, "cuda", runs_as="mnnvl", in_switch=True, num_sms=4)


@pytest.mark.gpu
def test_host_and_gpu_give_the_same_bits():
    cases = every_operation(3, (64, 2880, 16384), (2, 3))
    assert check(cases, "cuda", backend="trtllm") == check(cases, "cpu")


def _check_two_backends(context, cases):
    return [
        [
            (it.backend, it.problem, it.digests)
            for it in check_cases(context, cases, backend=backend)
        ]
        for backend in ("trtllm", "torch_distributed")
    ]


@pytest.mark.slow
def test_processes_give_the_same_bits_over_shared_memory_and_torch_distributed(device):
    cases = [*every_operation(2, [96], (3, 1)), Case(1, 2, 0, 96), Case(1, 2, 3, 7168)]
    shared, gathered = run_ranks(_check_two_backends, 2, cases, device=device, mode="processes")[0]
    assert [it[:2] for it in shared] == [("trtllm", "")] * len(cases)
    assert gathered == [("torch_distributed", "", digests) for *_, digests in shared]


def test_no_tokens(device):
    check(every_operation(3, [192], [0]), device)


@pytest.mark.parametrize("ranks", [1, 6, 12])
def test_odd_rank_counts_and_tiny_rows(device, ranks):
    cases = [Case(1, ranks, 5, 8), Case(0, ranks, 70, 4, torch.float32), Case(1, ranks, 2, 2888)]
    check([*cases, Case(MOE_FINALIZE, ranks, 3, 1032)], device)


@pytest.mark.slow
def test_64_ranks_on_the_host():
    check([Case(1, 64, 2, 64)], "cpu")


def test_rows_too_long_for_shared_memory(device):
    operations = (1, 10, DUAL_NORM, NORM_QUANT)
    check([Case(operation, 2, 2, 49152 + 32) for operation in operations], device)


def test_scale_layouts_beyond_one_tile(device):
    cases = [
        Case(pattern, 2, 133, 96, dtype, seed=layout)
        for pattern in (3, 8, 13)
        for layout, dtype in enumerate(abi.DTYPES)
    ]
    check(cases, device)


@pytest.mark.parametrize("dtype", abi.DTYPES)
def test_the_tolerance_catches_a_scale_error_of_one_percent(dtype):
    exact = torch.randn(3, 64, dtype=torch.float64)
    require_close("x", exact.to(dtype), exact)
    for wrong in (exact * 1.01, exact * 0.99, exact.index_fill(1, torch.tensor(0), torch.nan)):
        with pytest.raises(WrongResultError):
            require_close("x", wrong.to(dtype), exact)


def test_a_scale_error_of_one_percent_shows_in_fp4():
    case = Case(NORM_QUANT, 2, 3, 2880)
    normed = _in_float64(case)["norm_out"]

    def outputs(factor):
        values, scales = formats.quantize_nvfp4((normed * factor).bfloat16(), 300.0)
        return {"quant_out": values, "scale_out": scales.view(torch.uint8)}

    verify(case, outputs(1))
    with pytest.raises(WrongResultError):
        verify(case, outputs(1.01))
