"""Puts every rank of vLLM on GPU 0. NCCL refuses that, so gloo takes its place."""

import os
import socket
import sys

from wrapt import when_imported

os.environ.update(LOCAL_RANK="0", VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_DISABLE_PYNCCL="1")


@when_imported("vllm.platforms.cuda")
def number_every_gpu_0(module):
    platform = module.CudaPlatformBase
    platform.dist_backend = "gloo"
    platform.device_count = classmethod(lambda cls: 2)
    for name in "device_id_to_physical_device_id", "logical_device_id_to_visible_device_id":
        setattr(platform, name, classmethod(lambda cls, index: 0))


@when_imported("vllm.config.parallel")
def give_every_worker_gpu_0(module):
    module.ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0


@when_imported("vllm.distributed.device_communicators.cuda_communicator")
def gather_and_scatter_through_the_host(module):
    """vLLM has these only over NCCL. No graph can hold ours."""
    torch = module.torch

    def from_each_rank(communicator, tensor):
        parts = [None] * communicator.world_size
        own = tensor.contiguous().view(torch.uint8).cpu()  # FP8 cannot be pickled.
        torch.distributed.all_gather_object(parts, own, communicator.cpu_group)
        return [it.to(tensor.device).view(tensor.dtype) for it in parts]

    def all_gather(self, given, dim=-1):
        return torch.cat(from_each_rank(self, given), dim)

    def all_gatherv(self, given, dim=0, sizes=None, **unused):
        if torch.is_tensor(given):
            return all_gather(self, given, dim)
        return [all_gather(self, it, dim) for it in given]

    def reduce_scatterv(self, given, dim=-1, sizes=None, output=None):
        total = torch.stack(from_each_rank(self, given)).sum(0)
        shares = total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim)
        share = shares[self.rank_in_group]
        return share.contiguous() if output is None else output.copy_(share)

    communicator = module.CudaCommunicator
    communicator.all_gather, communicator.all_gatherv = all_gather, all_gatherv
    communicator._reduce_scatterv = reduce_scatterv


@when_imported("torch")
def keep_stores_on_loopback(torch):
    """torch's own listen on every interface, whatever address they are given."""

    class TCPStore(torch.distributed.TCPStore):
        def __init__(self, host_name, port, world_size=None, is_master=False, *args, **options):
            if is_master and options.get("master_listen_fd") is None:
                listener = socket.create_server(("127.0.0.1", port))
                port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
            super().__init__(host_name, port, world_size, is_master, *args, **options)

    torch.distributed.TCPStore = sys.modules["torch.distributed.rendezvous"].TCPStore = TCPStore
