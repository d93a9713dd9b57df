"""vLLM's command line, with stand-ins for what its CUDA wheel lacks on CPUs.

The engine's processes are spawned, so each imports this file and gets the same stand-ins. The
plugins are not touched here: vLLM finds them by itself.
"""

import os
import signal
import socket
import sys
from unittest import mock

import torch
import vllm_cpu_operators
from vllm.platforms import CpuArchEnum, Platform


def replace(owner, name, value):
    mock.patch.object(owner, name, value, create=True).start()


def supply_operators():
    # On x86, vLLM would run its GPU kernels through a CPU build of Triton. Elsewhere it has a
    # model runner that needs only the extension.
    replace(Platform, "get_cpu_architecture", classmethod(lambda cls: CpuArchEnum.OTHER))
    replace(torch.cpu, "_is_amx_tile_supported", lambda: False)
    replace(torch.ops._C, "init_cpu_memory_env", lambda nodes: None)
    replace(torch.nn.functional, "linear", vllm_cpu_operators.linear)
    from vllm import _cpu_ops

    for name, operator in vars(vllm_cpu_operators.Operators).items():
        if not name.startswith("_"):
            replace(_cpu_ops, name, operator)


def supply_experts():
    from vllm.distributed import get_ep_group
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    def apply(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
        # Stopping here, between dispatch and combine, leaves no doubt about who waits for it.
        if get_ep_group().rank_in_group == 1 and os.path.exists(os.environ["FREEZE_FILE"]):
            os.kill(os.getpid(), signal.SIGSTOP)
        tensors = (output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map)
        vllm_cpu_operators.run_experts(*tensors)

    replace(CPUUnquantizedExperts, "apply", apply)


def supply_stock_collectives():
    """The stock all-to-all needs these, and vLLM has them only for GPUs."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def all_gatherv(self, tensors, dim, sizes):
        everyone = [None] * self.world_size
        own = [tensor.clone() for tensor in tensors]  # A view would take its storage along.
        torch.distributed.all_gather_object(everyone, own, self.cpu_group)
        return [torch.cat(parts, dim) for parts in zip(*everyone, strict=True)]

    def reduce_scatterv(self, rows, dim, sizes):
        return self.all_reduce(rows.clone()).split(sizes, dim)[self.rank_in_group]

    replace(CpuCommunicator, "all_gatherv", all_gatherv)
    replace(CpuCommunicator, "reduce_scatterv", reduce_scatterv)


def allow_one_sided():
    from vllm.distributed.device_communicators import all2all
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.utils import flashinfer

    original = CpuCommunicator.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)  # It takes the stock manager, whatever is asked for.
        if self.use_all2all and self.all2all_backend == "flashinfer_nvlink_one_sided":
            replace(flashinfer, "has_flashinfer", lambda: True)
            replace(torch.accelerator, "current_device_index", lambda: None)
            self.all2all_manager = all2all.FlashInferNVLinkOneSidedManager(self.cpu_group)

    replace(CpuCommunicator, "__init__", init)


def share_one_host():
    from vllm.distributed import utils
    from vllm.utils import cpu_resource_utils

    replace(cpu_resource_utils, "get_worker_memory_nodes", lambda devices: [0])

    def store(host_name, port, **options):
        """torch's own would listen on every interface."""
        if options.get("is_master") and options.get("master_listen_fd") is None:
            listener = socket.create_server(("127.0.0.1", port))
            port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        return torch.distributed.TCPStore(host_name, port, **options)

    for module in utils, sys.modules["torch.distributed.rendezvous"]:
        replace(module, "TCPStore", store)


supply_operators()
share_one_host()
supply_experts()
supply_stock_collectives()
allow_one_sided()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
