"""DeepEP's interface: docs/deep-ep.md."""

import torch

from . import utils as utils
from ._buffer import Buffer
from ._elastic import ElasticBuffer, EPHandle
from ._events import EventHandle, EventOverlap
from ._normal import Config

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
]

topk_idx_t = torch.int64
