"""What a whole MoE layer does on one rank, around its exchange. Nothing here waits for a peer."""

from ._experts import Experts, SwiGlu
from ._kernels import EXPERTS
from ._routes import Routes

__all__ = ["EXPERTS", "Experts", "Routes", "SwiGlu"]
