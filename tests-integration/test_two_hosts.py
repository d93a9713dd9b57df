"""Jobs that torchrun starts on two hosts, which are namespaces on this machine."""

import contextlib
import json
import logging
import os
from pathlib import Path

import pytest
from namespaces import TwoHosts

pytestmark = [
    pytest.mark.skipif(not os.environ.get("MNNVL_TEST_NAMESPACES"), reason="makes namespaces"),
    pytest.mark.timeout(1200),
]
ON_THE_CPU = "--device=cpu"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield TwoHosts(tmp_path_factory.mktemp("hosts"), cleanup)


@pytest.fixture(scope="module")
def job(hosts):
    """It checks every result itself, also after each recovery."""
    return json.loads(hosts.torchrun(4, Path(__file__).with_name("two_hosts_job.py")))


@pytest.mark.parametrize("what", ["layer bytes", "all-reduce bytes"])
def test_two_tiers_put_at_most_half_the_bytes_on_the_link(job, what):
    counted = job["ranks"][0][what]
    logging.getLogger(__name__).info("%s of a call: %s", what, counted)
    assert 0 < counted["two_tier"] <= counted["torch_distributed"] / 2


def test_a_cut_link_is_an_error_on_every_rank_within_the_timeout(job):
    seconds = [it for rank in job["ranks"] for it in rank["seconds until the error"]]
    assert len(seconds) == 16
    assert max(seconds) < job["timeout_sec"] + 5


def test_doctor_shows_the_domains_and_advises_no_daemon(hosts):
    report = json.loads(hosts.torchrun(2, "-m", "mnnvl_memory", "doctor", "--json", ON_THE_CPU))
    checks = {it["name"]: it for it in report["checks"]}
    assert (report["usable"], report["domains"]) == (True, [[0, 1], [2, 3]])
    assert {checks[it]["status"] for it in ("NVLink domains", "shared memory", "network")} == {
        "yes"
    }
    assert "nvidia-imex" not in json.dumps(report)


@pytest.mark.parametrize("package", ["ep_backends", "allreduce_fusion"])
def test_the_demos_take_two_tiers(hosts, package):
    output = hosts.torchrun(2, "-m", package, "demo", ON_THE_CPU)
    assert "2 domains of 2" in output
    assert "backend two_tier" in output


@pytest.mark.parametrize(
    ("package", "inside"), [("ep_backends", "one-sided"), ("allreduce_fusion", "peer memory")]
)
def test_the_selftests_try_each_domain_and_both_tiers(hosts, package, inside):
    report = json.loads(hosts.torchrun(2, "-m", package, "selftest", "--json", ON_THE_CPU))
    passed = {it["path"] for it in report["paths"] if it["result"] == "passed"}
    assert passed >= {f"{inside}, in each domain", "two tiers", "torch.distributed"}


@pytest.mark.parametrize("package", ["ep_backends", "allreduce_fusion"])
def test_the_benchmarks_time_two_tiers_beside_torch(hosts, package):
    options = "--tokens=1,16", "--hidden-size=256", "--against", "--json", ON_THE_CPU
    report = json.loads(hosts.torchrun(2, "-m", package, "bench", *options))
    assert {**report["workload"], **report}["backend"] == "two_tier"
    assert report["hardware"]["domains"] == [[0, 1], [2, 3]]
    assert len(report["against"][-1]["microseconds"]) == len(report["results"]) == 2
