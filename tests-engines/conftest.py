"""Keeps the engines offline, on loopback and out of the home folder, before any is imported."""

import os
import tempfile

_HOME = tempfile.TemporaryDirectory(prefix="mnnvl-engines-")
_FOLDERS = ("FLASHINFER_WORKSPACE_BASE", "VLLM_CACHE_ROOT", "XDG_CONFIG_HOME")
_ADDRESSES = ("SGLANG_HOST_IP", "VLLM_DP_MASTER_IP", "VLLM_HOST_IP", "VLLM_LOOPBACK_IP")

os.environ.update(
    dict.fromkeys(_FOLDERS, _HOME.name) | dict.fromkeys(_ADDRESSES, "127.0.0.1"),
    DO_NOT_TRACK="1",
    FLASHINFER_NO_DOWNLOAD="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    NCCL_SOCKET_IFNAME="lo",
    SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="0",
    VLLM_NO_USAGE_STATS="1",
    MNNVL_ENGINE_PLUGIN="1",
)


def pytest_configure(config):
    """Only `-m gpu` sees the GPUs: the other tests drive the engines' classes on CPU ranks."""
    if config.option.markexpr != "gpu":
        os.environ.update(
            CUDA_VISIBLE_DEVICES="", FLASHINFER_DISABLE_JIT="1", XDG_CACHE_HOME=_HOME.name
        )
