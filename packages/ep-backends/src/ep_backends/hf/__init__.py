"""Expert parallelism for Hugging Face transformers models: docs/transformers.md."""

from ._checkpoint import bytes_per_rank
from ._interface import register
from ._shard_experts import shard_experts
from ._sharded import ShardedExperts

__all__ = ["ShardedExperts", "bytes_per_rank", "register", "shard_experts"]
