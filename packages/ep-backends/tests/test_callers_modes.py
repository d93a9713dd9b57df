"""The modes of torch that a caller has set do not reach a backend's arithmetic on CPU ranks."""

import pytest
import torch

import ep_backends as ep
from mnnvl_memory.local import run_ranks


@pytest.mark.parametrize("backend", ["nvlink_one_sided", "nvlink_two_sided", "torch_distributed"])
def test_sums_keep_subnormals_and_range_under_autocast_and_flushing(backend):
    x = torch.tensor([[2.0**-140, 2.0**20]]).repeat(1, 16)
    ids, weights, wanted = torch.tensor([[0, 1]]), torch.ones(1, 2), 2 * x

    def on_rank(context):
        params = ep.MoEEpCommParams(2, 2, 1, 32, torch.float32)
        place = ep.BootstrapConfig(1, 0, device="cpu")
        with ep.create_communication(place, params, backend, comm_backend=context.comm) as it:
            torch.set_flush_denormal(True)  # For this rank's thread, which ends here.
            with torch.autocast("cpu", torch.float16):
                grouped = it.combine_grouped(it.dispatch_grouped(x, ids, weights).hidden_states)
                return grouped, it.combine(it.dispatch(x, ids).hidden_states)

    ((grouped, plain),) = run_ranks(on_rank, 1, device="cpu")
    assert torch.equal(grouped, wanted)
    assert torch.equal(plain, x)
