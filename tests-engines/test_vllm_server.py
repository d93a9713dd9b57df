"""A real vLLM server on CPUs: data parallelism 2, expert parallelism and a real MoE model."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TIMEOUT_SEC = 30
STORY = "The train left the station late, and it lost more time at every stop along the coast. "
# The data-parallel rank, the prompt and the tokens to generate. A step takes at most 64 tokens, so
# the long prompt is split, and rank 1 goes on idle after its requests have ended.
REQUESTS = [
    (0, "The capital of France is", 24),
    (0, STORY * 4 + "In short,", 6),
    (0, "def fibonacci(n):", 12),
    (1, "1, 1, 2, 3, 5, 8,", 10),
    (1, "Why", 3),
]

pytestmark = pytest.mark.timeout(1800)


class Server:
    def __init__(self, folder, backend, **environment):
        self.freeze_file, self._log_file = folder / "freeze", folder / "log"
        socket = str(folder / "http")
        command = [sys.executable, Path(__file__).with_name("vllm_on_cpus.py"), "serve", MODEL]
        command += ["--uds", socket, "--api-server-count=1", "--data-parallel-size=2"]
        command += ["--enable-expert-parallel", "--all2all-backend", backend, "--enforce-eager"]
        command += ["--max-model-len=256", "--max-num-batched-tokens=64", "--max-num-seqs=8"]
        command += ["--kv-cache-memory-bytes=256M", '-cc={"custom_ops": ["none"]}']
        environment |= {"FREEZE_FILE": str(self.freeze_file), "VLLM_TARGET_DEVICE": "cpu"}
        environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
        environment |= {"TORCHDYNAMO_DISABLE": "1"}
        environment |= {"CUDA_VISIBLE_DEVICES": "-1"}  # If it were empty, vLLM would use Triton.
        with self._log_file.open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        transport = httpx.HTTPTransport(uds=socket)
        self.client = httpx.Client(transport=transport, base_url="http://localhost", timeout=600)

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_until_ready(self):
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    return
            time.sleep(1)
        pytest.fail("the server ended while it started")

    def complete(self, rank, prompt, tokens):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "logprobs": 0}
        headers = {"X-data-parallel-rank": str(rank)}
        response = self.client.post("/v1/completions", json=body, headers=headers)
        return response.raise_for_status().json()["choices"][0]

    def complete_all(self):
        with ThreadPoolExecutor(len(REQUESTS)) as pool:
            return list(pool.map(lambda request: self.complete(*request), REQUESTS))

    def stop(self):
        self.client.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def serving(backend, **environment):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket.
        server = Server(Path(folder), backend, TMPDIR=folder, **environment)
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.stop()
            sys.stdout.write(server.log)  # pytest shows it if the test fails.


@pytest.fixture(scope="module", autouse=True)
def model():
    script = f"import huggingface_hub as hub; hub.snapshot_download({MODEL!r})"
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-c", script], env=online, check=True)


def test_our_all_to_all_gives_the_tokens_of_the_stock_one():
    with serving("allgather_reducescatter", MNNVL_ENGINE_PLUGIN="0") as server:
        stock = server.complete_all()
        assert "mnnvl-stack" not in server.log
    with serving("flashinfer_nvlink_one_sided") as server:
        ours = server.complete_all()
        assert server.log.count("mnnvl-stack replaced NVLinkOneSidedAlltoAll") >= 2
        assert "Using FlashInferNVLinkOneSidedPrepareAndFinalize" in server.log
    assert "Paris" in stock[0]["text"], "the stand-ins do not compute the model"
    assert [len(it["token_ids"]) for it in stock] == [tokens for *_, tokens in REQUESTS]
    assert [it["token_ids"] for it in ours] == [it["token_ids"] for it in stock]
    # Both add two BF16 rows and round once, so even the probabilities have the same bits.
    assert [it["logprobs"] for it in ours] == [it["logprobs"] for it in stock]


def test_a_frozen_worker_is_named_and_the_server_stops():
    with serving("flashinfer_nvlink_one_sided", MNNVL_TIMEOUT_SEC=str(TIMEOUT_SEC)) as server:
        assert server.complete(0, "The capital of France is", 2)["token_ids"]
        server.freeze_file.touch()
        started = time.monotonic()
        with pytest.raises(httpx.HTTPError):
            server.complete(0, "The capital of Italy is", 8)
        assert time.monotonic() - started < 3 * TIMEOUT_SEC
        server.process.wait(180)
        reason = r"mnnvl-stack ends this process .*rank 1.* combine phase of round \d+"
        assert re.search(reason, server.log)
