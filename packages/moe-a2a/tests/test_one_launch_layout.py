"""The one-launch kernel's workspace and variants, which need no GPU to check."""

import ctypes
import itertools

import pytest
from one_launch_support import KINDS, Kind, Model, libraries

from moe_a2a.one_launch import LayerLayout, Variant, _abi, kernel_libraries
from moe_a2a.one_launch._layout import RowLines

LINES = RowLines(2, 2)


@pytest.mark.parametrize(
    "layout",
    [
        LayerLayout(1, 1, 1, 1, 128, LINES),
        LayerLayout(3, 7, 2, 50, 384, RowLines(4, 3), RowLines(6, 10)),
        LayerLayout(4, 2, 2, 129, 128, RowLines(2, 6), LINES),
        LayerLayout(72, 288, 8, 8192, 7168, RowLines(58, 17)),
    ],
    ids=["least", "uneven", "ranks without experts", "beyond 32 bits"],
)
def test_each_region_holds_the_worst_routing_and_begins_on_a_line(layout):
    offsets, shared = layout.offsets, layout.shared or RowLines(0, 0)
    sizes = {name: offsets[after] - offsets[name] for name, after in itertools.pairwise(offsets)}
    tokens = layout.world_size * layout.max_tokens
    picks, own_tokens = tokens * layout.top_k, layout.max_tokens * bool(layout.shared)
    # Every pick comes here, and each expert's last unit has one row.
    used = min(layout.most_local, picks)
    units = used + (picks - used) // _abi.LEAST_UNIT_ROWS
    shared_units = len(range(0, own_tokens, _abi.LEAST_UNIT_ROWS))
    ring_rows = min(units, layout.ring_units) * _abi.TILE_ROWS
    needed = {
        "control": ctypes.sizeof(_abi.Control),
        "starts": layout.world_size * (layout.most_local + 1) * 4,
        "progress": (units + shared_units) * 4,
        "lists": picks * 4,
        "sorted": picks * 4,
        "rows": tokens * layout.routed.token * _abi.LINE_BYTES,
        "inner": ring_rows * layout.routed.inner * _abi.LINE_BYTES,
        "results": (layout.max_tokens * layout.top_k + own_tokens) * layout.hidden * 2,
        "shared_rows": own_tokens * shared.token * _abi.LINE_BYTES,
        "shared_inner": shared_units * _abi.TILE_ROWS * shared.inner * _abi.LINE_BYTES,
    }
    assert sizes.keys() == needed.keys()
    assert [name for name in sizes if sizes[name] < needed[name]] == []
    assert [it for it in offsets.values() if it % _abi.LINE_BYTES] == []
    assert layout.shape.share * layout.world_size + layout.shape.larger_ranks == layout.slots
    assert not layout.excess()


def test_deepseek_v3_takes_under_2_gib_for_8192_tokens_and_memory_grows_no_faster_than_tokens():
    tenth, whole, tenfold = (
        LayerLayout(8, 256, 8, it, 7168, RowLines(58, 17)).size for it in (819, 8192, 81920)
    )
    assert whole < 2 << 30
    assert tenfold < 10 * whole < 100 * tenth


def test_rows_have_room_for_whole_blocks_and_their_scales():
    spec = Model(Kind("mxfp4"), 1, 128, 128, device="cpu").spec
    assert RowLines.of(spec._replace(hidden=2880, intermediate=64)) == (46, 2)
    in_fp8 = spec._replace(hidden=4224, intermediate=4096, row_format="block_fp8")
    assert RowLines.of(in_fp8) == (33 + 2, 32 + 1)


@pytest.mark.parametrize(
    ("within", "beyond", "limit"),
    [
        ((256, 256, 1, 1), (257, 257, 1, 1), "256 ranks"),
        ((2, 512, 1, 1), (2, 513, 1, 1), "256 experts per rank"),
        ((16, 2032, 1, 1), (16, 2033, 1, 1), "2048 experts and ranks together"),
        ((1, 64, 32, 1), (1, 64, 33, 1), "32 picks per token"),
        ((1, 8, 8, 2**21), (1, 8, 8, 2**21 + 1), "16777216 picks per rank"),
        ((64, 64, 8, 2**16), (64, 64, 8, 2**16 + 1), "33554432 picks of all ranks"),
    ],
)
def test_a_shape_just_past_a_limit_names_that_limit(within, beyond, limit):
    assert LayerLayout(*within, 128, LINES).excess() == ""
    assert LayerLayout(*beyond, 128, LINES).excess() == f"at most {limit}"


def test_each_kind_has_a_build_of_its_own_whatever_its_sizes():
    builds = libraries()
    assert len({str(it.defines) for it in builds}) == len(KINDS)
    assert builds[:2] == kernel_libraries()
    assert Variant.of(Model(KINDS[1], 2, 192, 64, 8, device="cpu").spec).library() == builds[1]
