"""Expert parallelism for Hugging Face transformers models: docs/transformers.md."""

from ._interface import register
from ._shard_experts import shard_experts
from ._sharded import ShardedExperts

__all__ = ["ShardedExperts", "register", "shard_experts"]
