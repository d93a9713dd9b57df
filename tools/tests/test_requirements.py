"""What the test sessions install."""

import dataclasses
from pathlib import Path

import pytest

from tools.packages import read_packages
from tools.requirements import lowest_versions, split_off_incomplete, with_siblings

PACKAGES = read_packages(Path(__file__).parents[2])


def test_a_package_brings_only_the_siblings_that_it_declares():
    assert with_siblings(PACKAGES, "allreduce-fusion") == {"allreduce-fusion", "mnnvl-memory"}


@pytest.mark.parametrize("requirement", ["torch>=1", "unbounded", "capped<2"])
def test_each_library_has_one_lower_bound(requirement):
    odd = dataclasses.replace(PACKAGES["moe-a2a"], extras={"more": [requirement]})
    with pytest.raises(ValueError, match="same lower bound"):
        lowest_versions({**PACKAGES, "moe-a2a": odd})


def test_a_package_with_an_unavailable_part_gives_way_to_its_other_requirements():
    needs = {
        "engine==1": ["kernels==2", "part", "numpy", 'docs; extra == "docs"'],
        "kernels==2": ["other-part", "torch"],
    }
    unavailable = {"engine": {"part"}, "kernels": {"other-part"}}
    resolvable, alone = split_off_incomplete(["engine==1"], unavailable, needs.get)
    assert (resolvable, alone) == (["numpy", "torch"], ["engine==1", "kernels==2"])
