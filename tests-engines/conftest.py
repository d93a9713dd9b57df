"""Keeps the engines offline and out of the home folder. It runs before any of them is imported."""

import os
import tempfile

_HOME = tempfile.TemporaryDirectory(prefix="mnnvl-engines-")

# The server test's model stays where it is usually kept.
_CACHE = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
os.environ.setdefault("HF_HOME", os.path.join(_CACHE, "huggingface"))
os.environ.update(
    dict.fromkeys(("FLASHINFER_WORKSPACE_BASE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), _HOME.name),
    DO_NOT_TRACK="1",
    FLASHINFER_DISABLE_JIT="1",
    FLASHINFER_NO_DOWNLOAD="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    CUDA_VISIBLE_DEVICES="",
    MNNVL_ENGINE_PLUGIN="1",
)
