"""SM120 and SM121 give a block 99 KB of shared memory, where SM90 and SM100 give it 227."""

import pytest
import torch

import ep_backends as ep
from allreduce_fusion._channels import kernel as all_reduce
from allreduce_fusion._cli.cases import DUAL_NORM, NORM_QUANT, Case
from allreduce_fusion._cli.conformance import check_cases
from allreduce_fusion._round import abi
from mnnvl_memory import devices
from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.local import run_ranks
from moe_a2a.one_sided import DispatchShape, Options, _kernels
from moe_a2a.one_sided._protocols import fence

SMALL, LARGE = 99 << 10, 227 << 10


def pretend(monkeypatch, size):
    monkeypatch.setattr(devices, "shared_bytes_per_block", lambda device: size)


def test_what_is_asked_for_fits_the_gpu(monkeypatch):
    def asked(size):
        pretend(monkeypatch, size)
        stages = _kernels.max_shared_bytes(None)
        options = Options(4, budgeted=True, most_buffers=stages // 4096)
        shape = DispatchShape(1024, 1024, 1, 8, (14336,), (torch.uint8,))
        assert 0 < fence.cut_dispatch(shape, 2, options).launch.grid.shared_bytes <= stages
        return stages, all_reduce.max_stash_bytes(None) + abi.MAX_KEPT_BYTES

    assert asked(LARGE) == (124 << 10, 128 << 10)
    assert asked(SMALL) == (91 << 10, 83 << 10)


@pytest.mark.gpu
def test_no_kernel_declares_more_than_is_left_for_it():
    device = torch.device("cuda", 0)
    whole = devices.shared_bytes_per_block(device)
    for library, part in ((_kernels.GENERAL, _kernels), (abi.LIBRARY, all_reduce)):
        LoadedKernels(library, device, max_shared_bytes=whole - part.STATIC_SHARED_BYTES)


@pytest.fixture
def launched(monkeypatch):
    """Makes this GPU pass for a small one, and lists each launch's dynamic shared memory."""
    pretend(monkeypatch, SMALL)
    sizes, describe = [], LoadedKernels._describe

    def recording(*arguments):
        launch = describe(*arguments)
        sizes.append(launch.shared_bytes)
        return launch

    monkeypatch.setattr(LoadedKernels, "_describe", recording)
    return sizes


@pytest.mark.gpu
def test_a_bulk_dispatch_delivers_through_fewer_buffers(launched):
    x = torch.randn(1024, 7168).bfloat16()

    def on_rank(context):
        config = ep.NVLinkOneSidedConfig(comm_backend=context.comm, num_sms=4, timeout_sec=5)
        bootstrap = ep.BootstrapConfig(2, context.rank, device=context.device)
        params = ep.MoEEpCommParams(2, 2, *x.shape)
        rows, ids = x.cuda(), torch.tensor([[0, 1]], dtype=torch.int32).repeat(len(x), 1).cuda()
        with ep.create_communication(bootstrap, params, config) as backend:
            context.synchronize()
            received = backend.dispatch(rows, ids)
            context.synchronize()
            backend.check()
            arrived = received.hidden_states.cpu()
            context.synchronize()
        assert torch.equal(arrived, x.repeat(2, 1))

    run_ranks(on_rank, 2, device="cuda")
    assert max(launched) == 22 * 4096


@pytest.mark.gpu
def test_long_rows_of_an_all_reduce_wait_in_memory_instead(launched):
    cases = [
        Case(operation, 2, 9, hidden)
        for operation in (1, 10, DUAL_NORM, NORM_QUANT)
        for hidden in (7168, 16384, 49152)
    ]
    options = {"backend": "trtllm", "num_sms": 4, "timeout_sec": 5}
    verdicts = run_ranks(lambda it: check_cases(it, cases, **options), 2, device="cuda")[0]
    assert [(it.case, it.problem) for it in verdicts if it.problem] == []
    assert 0 < max(launched) <= SMALL - all_reduce.STATIC_SHARED_BYTES
