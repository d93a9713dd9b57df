"""The one-launch kernel's workspace, which needs no GPU to check."""

import ctypes
import itertools

import pytest

from moe_a2a.one_launch import LayerLayout, _abi


@pytest.mark.parametrize(
    "layout",
    [
        LayerLayout(1, 1, 1, 1, 128, 128),
        LayerLayout(3, 7, 2, 50, 384, 256),
        LayerLayout(4, 2, 2, 129, 128, 384),
        LayerLayout(72, 288, 8, 8192, 7168, 2048),
    ],
    ids=str,
)
def test_each_region_holds_the_worst_routing_and_begins_on_a_line(layout):
    shape, offsets = layout.shape, layout.offsets
    sizes = {name: offsets[after] - offsets[name] for name, after in itertools.pairwise(offsets)}
    tokens = layout.world_size * layout.max_tokens
    picks = tokens * layout.top_k
    # Every pick comes here, and each expert's last unit has one row.
    used = min(layout.most_local, picks)
    units = used + (picks - used) // _abi.TILE_ROWS
    needed = {
        "control": ctypes.sizeof(_abi.Control),
        "starts": layout.world_size * (layout.most_local + 1) * 4,
        "progress": units * 4,
        "lists": picks * 4,
        "rows": tokens * shape.row_lines * _abi.LINE_BYTES,
        "inner": units * _abi.TILE_ROWS * shape.inner_lines * _abi.LINE_BYTES,
        "results": layout.max_tokens * layout.top_k * layout.hidden * 2,
    }
    assert sizes.keys() == needed.keys()
    assert [name for name in sizes if sizes[name] < needed[name]] == []
    assert [it for it in offsets.values() if it % _abi.LINE_BYTES] == []
    assert shape.row_lines * _abi.LINE_BYTES >= layout.hidden * 132 // 128
    assert shape.inner_lines * _abi.LINE_BYTES >= layout.intermediate * 132 // 128
    assert shape.share * layout.world_size + shape.larger_ranks == layout.slots
    assert not layout.excess


@pytest.mark.parametrize(
    ("within", "beyond", "limit"),
    [
        ((256, 256, 1, 1), (257, 257, 1, 1), "256 ranks"),
        ((2, 512, 1, 1), (2, 513, 1, 1), "256 experts per rank"),
        ((16, 2032, 1, 1), (16, 2033, 1, 1), "2048 experts and ranks together"),
        ((1, 64, 32, 1), (1, 64, 33, 1), "32 picks per token"),
        ((1, 8, 8, 2**21), (1, 8, 8, 2**21 + 1), "16777216 picks per rank"),
    ],
)
def test_a_shape_just_past_a_limit_names_that_limit(within, beyond, limit):
    assert LayerLayout(*within, 128, 128).excess == ""
    assert LayerLayout(*beyond, 128, 128).excess == f"at most {limit}"
