"""Starts vLLM on two ranks, offline or as a server, and ends every process that it started."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tiny_moe import REQUESTS

HERE = Path(__file__).parent
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 64]}
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.02,
    "enable_prefix_caching": False,
    "disable_custom_all_reduce": True,
    "attention_backend": "TRITON_ATTN",
    "moe_backend": "triton",
    "kernel_config": dict.fromkeys(
        ["enable_flashinfer_autotune", "enable_cutedsl_warmup", "enable_jit_warmup"], False
    ),
    "compilation_config": GRAPHS,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, *processes):
    """pytest's timeout bounds the wait, and a process that fails ends it."""
    while not (result := condition()):
        statuses = [it.poll() for it in processes]
        assert not any(statuses), f"vLLM ended with {statuses}"
        time.sleep(0.2)
    return result


class Launcher(contextlib.ExitStack):
    """All processes write to one log, which pytest shows if the test fails."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self.freeze_file = folder, folder / "freeze"
        self._output = self.enter_context((folder / "log").open("a"))
        self.callback(lambda: sys.stdout.write(self.log))

    @property
    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def generate(self, model, **options):
        """Answer `REQUESTS` with the offline `LLM`, launched as torchrun would."""
        options = OPTIONS | options | {"model": model}
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
        shared["VLLM_ENABLE_V1_MULTIPROCESSING"] = 0
        reports = [self._folder / f"rank{rank}.json" for rank in range(2)]
        command = HERE / "vllm_worker.py", json.dumps(options, default=str)
        ranks = [
            self._start(*command, report, RANK=rank, LOCAL_RANK=rank, **shared)
            for rank, report in enumerate(reports)
        ]
        wait_for(lambda: all(it.poll() == 0 for it in ranks), *ranks)
        return Run([json.loads(it.read_bytes()) for it in reports], "data_parallel_size" in options)

    def serve(self, model, **options):
        """Start `vllm serve`, without waiting for it."""
        port, flags = free_port(), []
        options |= {"host": "127.0.0.1", "port": port, "api_server_count": 1}
        options |= {"worker_extension_cls": "vllm_worker.Freezable"}
        for name, value in (OPTIONS | options).items():
            if isinstance(value, bool):
                flags.append(f"--{'' if value else 'no-'}{name.replace('_', '-')}")
            else:
                text = json.dumps(value) if isinstance(value, dict) else str(value)
                flags += [f"--{name.replace('_', '-')}", text]
        command = "-m", "vllm.entrypoints.cli.main", "serve", model, *flags
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
        process = self._start(*command, FREEZE_FILE=self.freeze_file, PYTHONFAULTHANDLER=1)
        return Server(process, self.enter_context(client))

    def export_metrics(self, server):
        """Start `mnnvl-memory metrics` for its workers. The result adds up a metric's series."""
        pids = [f"--pid={it.pid}" for it in psutil.Process(server.process.pid).children(True)]
        exporter = self._start("-m", "mnnvl_memory", "metrics", "--port=0", *pids)
        url = wait_for(lambda: re.search(r"Serving (http\S+/metrics)", self.log), exporter)[1]

        def total(metric, **labels):
            families = text_string_to_metric_families(httpx.get(url, trust_env=False).text)
            samples = (it for family in families for it in family.samples if it.name == metric)
            return sum(it.value for it in samples if labels.items() <= it.labels.items())

        return total

    def _start(self, *arguments, **variables):
        variables["PYTHONPATH"] = os.pathsep.join([str(HERE), *sys.path])
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        # Our pytest plugin raises it for ranks that are threads, and it makes contexts costly.
        environment.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
        output = {"stdout": self._output, "stderr": self._output}
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, env=environment, start_new_session=True, **output)

        @self.callback
        def end():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        return process


class Run:
    """The answers in the order of `REQUESTS`, and what rank 0 did to give them."""

    def __init__(self, reports, is_data_parallel):
        first, second = reports
        self.answers = list(first["answers"])
        if is_data_parallel:
            self.answers = [None] * len(REQUESTS)
            self.answers[::2], self.answers[1::2] = first["answers"], second["answers"]
        else:
            assert first["answers"] == second["answers"]
        self.replays, self.overlapped_steps = first["replays"], first["overlapped_steps"]
        self._kernels = first["kernels"]

    def launches(self, pattern):
        """How often the GPU ran a kernel whose name matches, also inside graphs."""
        return sum(count for name, count in self._kernels.items() if re.search(pattern, name))


def _is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class Server:
    def __init__(self, process, client):
        self.process, self._client = process, client

    @contextlib.contextmanager
    def ending_within(self, seconds):
        """It must end, with all its processes. Those that are late log their stacks and abort."""
        root = psutil.Process(self.process.pid)
        processes, late = [root, *root.children(True)], []

        def running():
            return [it for it in processes if _is_running(it)]

        def abort():
            late.extend(running())
            for it in late:  # All at once, or one's end would release the others.
                with contextlib.suppress(psutil.Error):
                    it.rlimit(resource.RLIMIT_CORE, (0, 0))
                    it.suspend()
            for it in late:
                with contextlib.suppress(psutil.Error):
                    it.send_signal(signal.SIGABRT)
                    it.resume()
                time.sleep(0.3)  # Keeps the stacks apart.

        deadline = threading.Timer(seconds, abort)
        deadline.start()
        try:
            yield
            wait_for(lambda: not running())
        finally:
            deadline.cancel()
            deadline.join()
            assert not late, f"still running after {seconds} s: {late}"

    def is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self._client.get("/health").is_success

    def answer(self, request):
        prompt, count = request
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        response = self._client.post("/v1/completions", json=body)
        if response.is_error:
            raise httpx.HTTPError(f"{response.status_code}: {response.text}")
        (choice,) = response.json()["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def health(self):
        """What `--enable-fault-tolerance` says of this server's engine."""
        return self._client.get("/v1/fault_tolerance/status").json()["engines"][0]

    def retry(self):
        body = {"instruction": "retry", "request_id": "first"}
        self._client.post("/v1/fault_tolerance/apply", json=body).raise_for_status()


def answer_all(*servers):
    """Send `REQUESTS` at once, to the servers in turn."""
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(Server.answer, servers * len(REQUESTS), REQUESTS))
