"""The CFT kernels cannot run here, so at least their instructions are checked."""

import dataclasses

import pytest

from mnnvl_memory import BuildError
from moe_a2a import kernels


def test_every_cft_kernel_holds_the_real_instructions():
    library = dataclasses.replace(kernels.CFT, sources=kernels.CFT.sources[1:])
    try:
        ptx = library.ptx("sm_100a")
    except BuildError as error:
        if "needs nvcc" not in str(error):
            raise
        pytest.skip("needs nvcc 13.4, which ./run test installs")
    entries = ptx.split(".entry ")[1:]
    assert len(entries) == 4
    for entry in entries:
        assert "fabric.try_put.async" in entry
        assert ".counted::bytes" in entry
        assert "mbarrier.init.layout::v1" in entry
        assert "fence.proxy.generic::fabric" in entry
