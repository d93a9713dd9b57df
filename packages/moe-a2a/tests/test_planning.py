"""The pure functions that lay out a workspace, choose a protocol and cut a step into tasks."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_a2a import ExpertPlacement, Thresholds
from moe_a2a.one_sided import (
    CombineShape,
    DispatchShape,
    Options,
    WorkspaceLayout,
    _abi,
    sentinel_limit,
)
from moe_a2a.one_sided._protocols import combine_protocol, dispatch_protocol, fence
from moe_a2a.quantization import Quantization

BF16 = torch.bfloat16
seeded = settings(derandomize=True, database=None, deadline=None)


def test_the_first_ranks_hold_the_extra_experts():
    placement = ExpertPlacement(10, 4)
    assert [placement.experts_of(rank) for rank in range(4)] == [
        range(3),
        range(3, 6),
        range(6, 8),
        range(8, 10),
    ]
    assert placement.owners(torch.arange(-1, 11)).tolist() == [-1, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3, -1]
    assert ExpertPlacement(2, 4).owners(torch.arange(3)).tolist() == [0, 1, -1]


@seeded
@given(st.integers(1, 256), st.integers(1, 60_000), st.integers(1, 70_000), st.integers(0, 200))
def test_regions_are_aligned_and_apart(ranks, tokens, row_bytes, inbox):
    layout = WorkspaceLayout(
        ranks,
        tokens,
        row_bytes,
        row_bytes,
        stats_count=5,
        sentinel_tokens=inbox,
        cft_combine_tokens=inbox,
    )
    regions = list(layout.regions.values())
    assert all(region.offset % 256 == 0 for region in regions)
    assert all(sum(one) <= other.offset for one, other in itertools.pairwise(regions))
    assert sum(regions[-1]) <= layout.size
    assert layout.regions["dispatch"].offset < 2**31  # Kernels hold these offsets in 32 bits.
    eighths = [ranks * tokens * (row_bytes // 8)] * 8
    assert layout.place_payloads(eighths) is not None
    assert layout.place_payloads([layout.regions["dispatch"].size + 1]) is None


@seeded
@given(st.integers(1, 64), st.integers(1, 5000), st.integers(1, 70_000))
def test_a_layout_is_found_again_from_its_size(ranks, tokens, row_bytes):
    size = WorkspaceLayout(ranks, tokens, row_bytes, row_bytes).size
    found = WorkspaceLayout.filling(size, ranks, tokens, 0)
    assert found.size <= size
    assert found.dispatch_row_bytes >= row_bytes


@seeded
@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplying_is_exact(value, dividend):
    divisor = _abi.divisor(value)
    for number in (dividend, dividend // value * value, max(dividend // value * value - 1, 0)):
        assert ((number * divisor.multiplier >> 32) + number) >> divisor.shift == number // value


LAYOUT = WorkspaceLayout(
    8, 512, 14400, 14336, sentinel_tokens=128, cft_dispatch_tokens=128, cft_combine_tokens=64
)


@pytest.mark.parametrize(
    ("rows", "row_bytes", "quantization", "expected"),
    [
        (16, (12, 14336), None, "cft"),
        (17, (12, 14336), None, "sentinel"),
        (33, (12, 14336), None, "fence"),
        (16, (12, 1001), None, "sentinel"),
        (1, (32, 7168), Quantization("mxfp8", BF16, 7168), "fence"),
    ],
)
def test_dispatch_protocols(rows, row_bytes, quantization, expected):
    for tokens in (0, rows):
        shape = DispatchShape(
            tokens, rows, 3, 64, row_bytes, (torch.uint8,) * 2, quantization=quantization
        )
        assert dispatch_protocol(shape, LAYOUT, Thresholds(32, 16, 16), 132) == expected


@pytest.mark.parametrize(
    ("rows", "shape", "expected"),
    [
        (64, CombineShape(7168, BF16), "cft"),
        (65, CombineShape(7168, BF16), "sentinel"),
        (129, CombineShape(7168, BF16), "fence"),
        (64, CombineShape(7168, torch.float32), "sentinel"),
        (65, CombineShape(7168, torch.float32), "fence"),
        (1, CombineShape(45, BF16), "fence"),
        (1, CombineShape(7168, BF16, low_precision=True), "fence"),
        (1, CombineShape(7168, BF16, grouped=True), "fence"),
    ],
)
def test_combine_protocols_stay_within_their_inboxes(rows, shape, expected):
    assert combine_protocol(shape, rows, LAYOUT, Thresholds(500, 500, 500), 132) == expected


def test_the_default_sentinel_limit_grows_with_the_sms():
    limits = [sentinel_limit(LAYOUT, Thresholds(), sms, "dispatch") for sms in (1, 16, 132)]
    assert limits == sorted(set(limits))
    assert limits[0] == 1


@seeded
@given(
    st.lists(st.integers(1, 40_000), min_size=1, max_size=8),
    st.integers(1, 5000),
    st.integers(1, 160),
)
def test_a_fence_grid_fits_its_sms_and_ignores_the_own_token_count(row_bytes, rows, sms):
    payloads = tuple(row_bytes), (torch.uint8,) * len(row_bytes)
    shapes = [DispatchShape(tokens, rows, 1, 8, *payloads) for tokens in (0, rows)]
    grids = [fence.cut_dispatch(shape, 8, Options(sms)).launch.grid for shape in shapes]
    assert grids[0].blocks == grids[1].blocks <= sms
    assert all(64 <= grid.threads <= 1024 for grid in grids)


def staging_of(shape, ranks, rows, top_k):
    dispatched = DispatchShape(rows, rows, top_k, 256, (16,), (torch.uint8,))
    return fence.cut_combine(shape, dispatched, ranks, Options(16)).launch


def test_only_a_large_group_looks_for_the_picks_to_skip():
    shape = CombineShape(7168, BF16, grouped=True)
    for ranks, top_k, variant in (16, 32, "grouped"), (32, 8, "grouped"), (33, 8, "sparse"):
        assert staging_of(shape, ranks, 8, top_k).kernel == f"fence_combine_{variant}_bfloat16"


def test_copied_rows_get_small_blocks_where_that_adds_no_wave():
    shape = CombineShape(2880, BF16)
    workers = [staging_of(shape, 8, rows, 4).grid.workers for rows in (18, 19, 29, 30, 37, 38)]
    assert workers == [14, 22, 22, 14, 14, 22]
