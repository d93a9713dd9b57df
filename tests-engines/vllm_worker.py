"""What runs in vLLM's own processes: a rank of the offline `LLM`, and a way to freeze a worker."""

import collections
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from tiny_moe import REQUESTS


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def generate(options, report):
    """Answer this rank's requests, and report which kernels did the work."""
    from vllm import LLM, SamplingParams

    reloaded = options.pop("then_reload", None)
    llm = LLM(**options, distributed_executor_backend="external_launcher")
    if reloaded:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reloaded})
    from vllm.v1.worker.gpu.ubatch_utils import UBatchRunner

    replicas = options.get("data_parallel_size", 1)
    requests = REQUESTS[int(os.environ["RANK"]) % replicas :: replicas]
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    greedy = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    settings = [SamplingParams(max_tokens=count, **greedy) for _, count in requests]
    with (
        spy(torch.cuda.CUDAGraph, "replay") as replays,
        spy(UBatchRunner, "prepare") as overlapped_steps,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
    ):
        outputs = [it.outputs[0] for it in llm.generate(prompts, settings, use_tqdm=False)]
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()  # `profile.events()` takes far longer.
    on_gpu = (it.name() for it in events if it.device_type() == torch.autograd.DeviceType.CUDA)
    result = {
        "answers": [
            (
                list(it.token_ids),
                [
                    step[token].logprob
                    for token, step in zip(it.token_ids, it.logprobs, strict=True)
                ],
            )
            for it in outputs
        ],
        "kernels": collections.Counter(on_gpu),
        "replays": replays.call_count,
        "overlapped_steps": overlapped_steps.call_count,
    }
    report.write_text(json.dumps(result))


class Freezable:
    """vLLM's worker extension: while FREEZE_FILE exists, rank 1 stops before it replays a graph.

    By then it has agreed on the step with its peer, which therefore waits in one of our kernels.
    """


def replay_unless_frozen(graph, replay=torch.cuda.CUDAGraph.replay):
    while torch.distributed.get_rank() == 1 and Path(os.environ["FREEZE_FILE"]).exists():
        time.sleep(0.1)
    replay(graph)


if __name__ == "__main__":
    generate(json.loads(sys.argv[1]), Path(sys.argv[2]))
elif "FREEZE_FILE" in os.environ:
    torch.cuda.CUDAGraph.replay = replay_unless_frozen
