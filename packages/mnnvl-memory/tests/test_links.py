"""Which GPUs NVLink joins, on the fake driver and a fake NVML."""

import uuid

import pynvml
import pytest
from fake_cuda_driver import FakeDriver

from mnnvl_memory import Link, NoSharedMemoryError, PeerGroup, find_links
from mnnvl_memory._cli.doctor import check_pairs
from mnnvl_memory._memory import group
from mnnvl_memory.local import run_ranks

LETTERS = {"LOCAL": ".", "NVLINK": "N", "PCIE": "p", "NETWORK": "x", "UNKNOWN": "?"}


@pytest.fixture
def fake(monkeypatch):
    driver = FakeDriver(monkeypatch)
    group._warn_once_of_pcie.cache_clear()
    yield driver
    driver.shut_down()


def install_nvml(monkeypatch, fake, *, joined, links_up=True, sees_peers=True, clique_of=None):
    """`joined(a, b)` and `clique_of(a)` take device indices."""

    def handle(name):
        gpu = uuid.UUID(name.removeprefix("GPU-")).int - 1
        owner = next(it for it in fake.processes if it.device == gpu)
        if owner.host != fake.process.host or not (sees_peers or owner is fake.process):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return gpu

    def pair_status(a, b, capability):
        assert capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        return pynvml.NVML_P2P_STATUS_OK if joined(a, b) else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    def fabric_info(gpu, reference):
        if clique_of is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        info = reference._obj
        info.state, info.cliqueId = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, clique_of(gpu)
        info.clusterUuid[0] = 1

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": handle,
        "nvmlDeviceGetNvLinkCapability": lambda gpu, link, capability: link < 4,
        "nvmlDeviceGetNvLinkState": lambda gpu, link: links_up,
        "nvmlDeviceGetP2PStatus": pair_status,
        "nvmlDeviceGetGpuFabricInfoV": fabric_info,
    }.items():
        monkeypatch.setattr(pynvml, name, function)


def drawn(results):
    (links,) = set(results)
    return " ".join("".join(LETTERS[link.name] for link in row) for row in links)


@pytest.mark.parametrize(
    ("machine", "expected", "verdict"),
    [
        ({"joined": lambda a, b: True}, ".NNN N.NN NN.N NNN.", "yes"),
        ({"joined": lambda a, b: a // 2 == b // 2}, ".Npp N.pp pp.N ppN.", "no"),
        ({"joined": None, "sees_peers": False}, ".??? ?.?? ??.? ???.", "untested"),
        ({"joined": None, "sees_peers": False, "links_up": False}, ".ppp p.pp pp.p ppp.", "no"),
    ],
    ids=["switch", "bridged pairs", "containers", "containers without links"],
)
def test_each_pair_is_asked_about_and_pcie_is_named_once(
    fake, monkeypatch, caplog, machine, expected, verdict
):
    install_nvml(monkeypatch, fake, **machine)
    for _ in range(2):
        fake.boot(4, imex=False)
        assert drawn(fake.run(lambda comm, gpu: PeerGroup(comm, device=gpu).links)) == expected
    assert caplog.text.count("cross PCIe") == ("p" in expected)
    assert ("ranks 0 and 2, 0 and 3, 1 and 2, 1 and 3," in caplog.text) == ("Np" in expected)
    assert {it.status for it in fake.run(check_pairs)} == {verdict}


@pytest.mark.parametrize(
    ("clique_of", "expected"),
    [
        (lambda gpu: 7, ".NNN N.NN NN.N NNN."),
        (lambda gpu: gpu // 2, ".Nxx N.xx xx.N xxN."),
        (None, ".Nxx N.xx xx.N xxN."),
    ],
)
def test_hosts_are_joined_only_within_a_clique(fake, monkeypatch, clique_of, expected):
    install_nvml(monkeypatch, fake, joined=lambda a, b: True, clique_of=clique_of)
    fake.boot(4)
    fake.processes[2].host = fake.processes[3].host = 1
    assert drawn(fake.run(find_links)) == expected


@pytest.mark.parametrize("imex", [True, False])
def test_a_mapping_that_loses_writes_is_refused_on_every_rank(fake, imex):
    def rank_main(comm, device):
        with pytest.raises(NoSharedMemoryError, match=r"writes of ranks \[1\] did not arrive.*ACS"):
            PeerGroup(comm, device=device)

    fake.boot(3, imex=imex)
    fake.processes[1].writes_reach_peers = False
    fake.run(rank_main)


def test_ranks_on_one_device_need_no_link(device, caplog):
    results = run_ranks(lambda it: PeerGroup(it.comm, device=it.device).links, 2, device=device)
    assert results == [((Link.LOCAL,) * 2,) * 2] * 2
    assert "PCIe" not in caplog.text
