"""A mock of FlashInfer 0.7.8 for CPU ranks. It takes only arguments that the real one takes.

`MOCK_FLASHINFER` names a way for it to misbehave.
"""

import os

from mnnvl_memory.commands import _peers

__version__ = "0.7.8+mock"
FAULT = os.environ.get("MOCK_FLASHINFER")

_peers._FLASHINFER_DEVICES = ("cpu",)
