"""The scope and order of every release and acquire, in the PTX of each protocol.

No run on one GPU can tell `.gpu` from `.sys`. `mutate_fences.py` shows that these tests fail.
"""

import dataclasses
import functools
import os
import re
from pathlib import Path

import pytest
from ptx_flow import kernels_in

from allreduce_fusion._round import abi
from moe_a2a import two_sided
from moe_a2a.one_launch._variants import Product, Variant
from moe_a2a.one_sided._kernels import CFT, GENERAL
from moe_a2a.one_sided._routed.abi import ROUTED

RELEASE, ACQUIRE = "fence.release.sys", "fence.acquire.sys"
FAULT = "st.release.sys.global.u32"  # The watchdog's record.
PUBLISH = "st.release.sys.global.u64"
RELAY = {"st.release.gpu.global.u64", "ld.acquire.gpu.global.u64"}
WAVES = {"st.release.cta.shared.s32", "ld.acquire.cta.shared.s32"}
ARRIVE = "atom.acq_rel.gpu.global.inc.u32"
TILES = {"red.release.gpu.global.add.u32", "ld.acquire.gpu.global.u32"}
ASYNC, ASYNC_SHARED, ALIAS = (f"fence.proxy.{it}" for it in ("async", "async.shared::cta", "alias"))
PUTS = {
    "fence.proxy.fabric::generic.alias.release.sys",
    "fence.proxy.fabric::generic.alias.acquire.sys",
    "fence.proxy.generic::fabric.alias.acquire.sys",
    "mbarrier.try_wait.parity.phase_type::primary.acquire.cta.shared::cta.b64",
    ASYNC_SHARED,
}
#: The one-launch kernel with each unpacker and multiplier, and with tiles of a shared expert.
LAYERS = {
    "layer": Variant(Product("BlockFp8", 8)),
    "layer_bf16": Variant(Product("Bf16", 16)),
    "layer_channel_fp8": Variant(Product("ChannelFp8", 16), "situ", Product("ChannelFp8", 8)),
    "layer_tensor_fp8": Variant(Product("TensorFp8", 8), "geglu", Product("TensorFp8", 16)),
    "layer_mxfp4": Variant(Product("Mxfp4", 16, has_bias=True)),
    "layer_mxfp4_fp8": Variant(Product("Mxfp4", 8), shared=Product("BlockFp8", 8)),
    "layer_int4": Variant(Product("Int4By32", 16), shared=Product("Bf16", 16)),
    "layer_int4_128": Variant(Product("Int4By128", 16)),
    "layer_nvfp4": Variant(Product("Nvfp4", 16), "relu2"),
}
ALL_REDUCE = {"pipelined.*TwoShot": {PUBLISH, ACQUIRE, ALIAS}, "": {ALIAS}}
#: For each source, the ordering instructions of its kernels, by the first name that matches.
ORDERINGS = {
    "roll_call": {"": set()},
    "sentinel": {"sentinel_dispatch": {ACQUIRE, RELEASE}, "sentinel_combine": {ACQUIRE}},
    "fence_dispatch": {
        "CopyEngine": {ACQUIRE, RELEASE, *RELAY, ASYNC, ASYNC_SHARED},
        "": {ACQUIRE, RELEASE, *RELAY},
    },
    "fence_combine": {
        "in_place": {ACQUIRE, ARRIVE},
        "": {ACQUIRE, RELEASE, *RELAY, *WAVES, ARRIVE},
    },
    "by_expert_dispatch": {"": {ACQUIRE, RELEASE, ARRIVE}},
    "by_expert_combine": {"": {ACQUIRE, RELEASE, ARRIVE}},
    "compact_routes": {"announce_routes": {ACQUIRE, RELEASE, *RELAY, ARRIVE}, "": set()},
    "compact_dispatch": {"": {ACQUIRE, RELEASE, *RELAY, *WAVES, ARRIVE}},
    "compact_combine": {"": {ACQUIRE, RELEASE, *RELAY, *WAVES, ARRIVE}},
    "cft": {"cft_dispatch": {ACQUIRE, RELEASE, *PUTS, ASYNC}, "": {ACQUIRE, *PUTS, ARRIVE}},
    "two_sided": {"8exchange": {PUBLISH, "ld.acquire.sys.global.u64"}, "": set()},
    **{it: {"": {ACQUIRE, RELEASE, ARRIVE, ASYNC_SHARED, *TILES}} for it in LAYERS},
    "all_reduce_bfloat16": ALL_REDUCE,
    "bfloat16_only": ALL_REDUCE,
    "by_token": ALL_REDUCE,
}
#: Sources whose kernels are those of a listed source, for another dtype.
TWINS = {"all_reduce_half", "all_reduce_float"}
#: Sources with no kernel, or with kernels that wait for no peer and publish nothing.
LOCAL = {"bindings", "trial", "rail", "received_rows", "activate", "gradients", "route", "shared"}
SLOW = set(LAYERS) - {"layer", "layer_bf16"}  # `mnnvl-memory build` leaves the PTX of the rest.
ARCHITECTURE = os.environ.get("MNNVL_TEST_ARCHITECTURE", "sm_90a")
SOURCES = {
    "two_sided" if library.name.endswith("two_sided") else source.stem: dataclasses.replace(
        library, sources=[source]
    )
    for library in (
        GENERAL,
        CFT,
        ROUTED,
        *two_sided.kernel_libraries(),
        abi.LIBRARY,
    )
    for source in library.sources
} | {
    name: dataclasses.replace(it.library(), sources=it.library().sources[1:])
    for name, it in LAYERS.items()
}
BY_EXPERT = ("by_expert_dispatch", "by_expert_combine")
STREAMS = ("compact_dispatch", "compact_combine")
FLAGGED = ["sentinel", "fence_dispatch", "fence_combine", "cft", *LAYERS, *BY_EXPERT, *STREAMS]
FLAG_STORE, FLAG_POLL = r"^st\..*// flag", r"^ld\..*// flag"
BLOCK_BARRIER = r"\bbar(rier)?\.(sync|arrive|red)"
DATA_STORE = r"^st\.(?!param|local)(?!.*// flag)"


@functools.cache
def kernels_of(source):
    library = SOURCES[source]
    target = ARCHITECTURE if library.fits(ARCHITECTURE) else library.architectures[0]
    return kernels_in(library.ptx(target))


def compiled(source, name=""):
    found = [it for it in kernels_of(source) if re.search(name, it.name)]
    assert found
    return found


def tiered(*arguments):
    return pytest.param(*arguments, marks=[pytest.mark.slow] * (arguments[0] in SLOW))


def assert_all_are(instructions, opcode):
    assert instructions
    assert [it for it in instructions if opcode not in it] == []


def test_every_source_is_checked_here_or_exempt():
    sources = Path(__file__).parents[1].glob("packages/*/src/**/*.cu")
    checked = {SOURCES[it].sources[0].stem for it in ORDERINGS}
    assert {it.stem for it in sources} == checked | TWINS | LOCAL


@pytest.mark.parametrize("source", [tiered(it) for it in ORDERINGS])
def test_each_kernel_orders_memory_at_the_scopes_of_its_protocol(source):
    for kernel in compiled(source):
        wanted = next(it for name, it in ORDERINGS[source].items() if re.search(name, kernel.name))
        found = kernel.opcodes(r"release|acquire|acq_rel|^fence|^membar")
        assert found - {FAULT} == wanted, kernel.name
        assert (FAULT in found) == bool(kernel.count("%globaltimer")), kernel.name
        # Only words that no peer writes are polled at a narrower scope.
        narrow = kernel.opcodes(r"^(ld|st|multimem|fabric)\..*(relaxed(?!\.sys)|volatile)")
        assert narrow <= {"ld.relaxed.gpu.global.u32"}, kernel.name


@pytest.mark.parametrize("source", [tiered(it) for it in (*FLAGGED, "compact_routes")])
def test_a_release_stands_between_every_flag_and_what_it_publishes(source):
    publishers = [it for it in compiled(source) if it.count(RELEASE) or it.count(FLAG_STORE)]
    assert publishers
    for kernel in publishers:
        published = rf"{DATA_STORE}|{BLOCK_BARRIER}|^ld\.acquire"
        assert_all_are(kernel.last_before(FLAG_STORE, f"{RELEASE}|{published}"), RELEASE)
        assert_all_are(kernel.last_before(RELEASE, rf"bar\.warp|{published}"), "bar.warp.sync")


@pytest.mark.parametrize(
    ("source", "name"),
    [tiered(it, "") for it in FLAGGED]
    + [("compact_routes", "announce_routes"), ("all_reduce_bfloat16", "pipelined.*TwoShot")],
)
def test_an_acquire_follows_every_poll_before_another_warp_is_told(source, name):
    for kernel in compiled(source, name):
        telling = rf"{BLOCK_BARRIER}|^st\.release\.(cta|gpu)|{FLAG_STORE}"
        assert_all_are(kernel.first_after(FLAG_POLL, f"{ACQUIRE}|{telling}"), ACQUIRE)


def test_fence_dispatch_releases_after_its_workers_have_stored():
    for kernel in compiled("fence_dispatch"):
        releases = rf"{RELEASE}|^st\.release\.gpu"
        assert_all_are(kernel.last_before(releases, BLOCK_BARRIER), "barrier.sync")
    (bulk,) = compiled("fence_dispatch", "CopyEngine")
    assert_all_are(bulk.last_before(f"{ASYNC};", r"cp\.async"), "wait_group 0")
    assert_all_are(bulk.first_after(f"{ASYNC};", rf"{BLOCK_BARRIER}|cp\.async"), "barrier.sync")


def test_fence_combine_releases_what_its_workers_have_released():
    for kernel in compiled("fence_combine", "13fence_combineI"):
        releases = rf"{RELEASE}|^st\.release\.gpu"
        assert_all_are(kernel.last_before(releases, r"^ld\.acquire\.cta"), "ld.acquire.cta")
        # A worker passes a wave to the gate, and the control warp passes one to the workers.
        assert kernel.count(r"^st\.release\.cta") == 2
        # The compiler may repeat a loop's load, so the two acquires are known by what uses them.
        uses = kernel.first_after(r"^ld\.acquire\.cta", r"^redux|^setp")
        assert {it.partition(".")[0] for it in uses} == {"redux", "setp"}


@pytest.mark.parametrize("source", BY_EXPERT)
def test_a_team_releases_after_all_its_blocks_have_stored(source):
    for kernel in compiled(source):
        stored = rf"{BLOCK_BARRIER}|^st\.global"
        assert_all_are(kernel.last_before(f"{RELEASE}|{ARRIVE}", stored), "bar.sync")
        assert_all_are(kernel.first_after(ARRIVE, rf"{RELEASE}|{FLAG_STORE}|vote\."), "vote.sync")


@pytest.mark.parametrize("source", STREAMS)
def test_a_stream_passes_each_wave_through_the_gate_and_the_control_warp(source):
    for kernel in compiled(source):
        releases = rf"{RELEASE}|^st\.release\.gpu"
        assert_all_are(kernel.last_before(releases, r"^ld\.acquire\.cta"), "ld.acquire.cta")
        given = kernel.last_before(r"^st\.release\.cta", r"bar\.warp|^st\.(global\.)?v4")
        assert_all_are(given, "bar.warp.sync")


def test_a_compact_dispatch_releases_its_peers_after_it_has_pulled_from_them():
    for kernel in compiled("compact_dispatch"):
        pulled = r"^ld\.global\.L1::no_allocate\.v4"
        assert_all_are(kernel.first_after(pulled, rf"bar\.warp|{BLOCK_BARRIER}"), "bar.warp.sync")
        # The control warp passes a wave on, and a worker both a wave and the end of its takes.
        assert kernel.count(r"^st\.release\.cta") == 3


def test_routes_are_released_after_the_whole_block_has_announced_them():
    (kernel,) = compiled("compact_routes", "announce_routes")
    stored = rf"{BLOCK_BARRIER}|^st\.global"
    assert_all_are(kernel.last_before(rf"{RELEASE}|^st\.release\.gpu", stored), "bar.sync")


def test_cft_orders_its_puts_with_ordinary_accesses():
    for kernel in compiled("cft"):
        assert kernel.count(r"fabric\.try_put\.async.*\.counted::bytes")
        for barrier in "mbarrier.init.shared", "mbarrier.init.layout::v1":
            assert_all_are(kernel.first_after(barrier, r"^fence|cp\.async|^bar"), ASYNC_SHARED)
    (dispatch,) = compiled("cft", "cft_dispatch")
    record = r"^st\.shared\.v4"
    assert_all_are(dispatch.first_after(record, r"^fence|^fabric|^bar"), ASYNC_SHARED)


@pytest.mark.parametrize("source", [tiered(it) for it in LAYERS])
def test_one_launch_passes_rows_between_warps_blocks_and_proxies(source):
    (kernel,) = compiled(source)
    signal, multiply = r"^mbarrier\.arrive\.", r"wgmma\.mma_async"
    # A flag follows the arrival of every block, and that a barrier of the block's own warps.
    assert_all_are(kernel.first_after(ARRIVE, rf"{RELEASE}|{FLAG_STORE}|vote\."), "vote.sync")
    assert_all_are(kernel.last_before(ARRIVE, rf"{BLOCK_BARRIER}|^st\.global"), ".sync")
    assert_all_are(kernel.first_after(FLAG_POLL, f"{ACQUIRE}|{signal}"), ACQUIRE)
    assert_all_are(kernel.last_before(r"^red\.release", "mbarrier"), "test_wait")
    assert_all_are(kernel.last_before(multiply, rf"{ASYNC_SHARED}|mbarrier\.try"), ASYNC_SHARED)
    sorted_picks = kernel.first_after(r"^atom\.shared", rf"{ASYNC_SHARED}|cp\.async\.bulk")
    assert_all_are(sorted_picks, ASYNC_SHARED)


def test_two_sided_links_release_and_acquire_for_the_whole_warp():
    (kernel,) = compiled("two_sided", "8exchange")
    assert_all_are(kernel.last_before(PUBLISH, rf"bar\.warp|{DATA_STORE}"), "bar.warp.sync")
    assert_all_are(kernel.first_after(r"^ld\.acquire", r"bar\.warp|\.v4\."), "bar.warp.sync")
    # Each end acquires once at first sight, and once after polling.
    assert kernel.count(r"^ld\.acquire") == 2 * kernel.count(PUBLISH) == 4
    assert kernel.count(r"^ld\.relaxed\.sys\.global\.u32"), "the stamps"


def test_all_reduce_in_the_switch_releases_and_acquires_whole_rows():
    for kernel in compiled("all_reduce_bfloat16", "pipelined.*TwoShot"):
        assert_all_are(kernel.last_before(PUBLISH, rf"{BLOCK_BARRIER}|\.v4\."), "barrier.red")
        assert_all_are(kernel.first_after(ACQUIRE, rf"{ALIAS}|{BLOCK_BARRIER}"), ALIAS)
        assert kernel.count(r"multimem\.st\.relaxed\.sys")
        assert kernel.count(r"multimem\.ld_reduce\.relaxed\.sys")
