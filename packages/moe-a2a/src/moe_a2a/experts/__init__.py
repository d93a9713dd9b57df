"""What a whole MoE layer does on one rank, around its exchange. Nothing here waits for a peer."""

from ._activation import Activation
from ._convert import dequantize_experts, quantize_experts
from ._experts import Experts
from ._formats import WeightFormat
from ._gradients import ExpertGradients, why_no_gradient
from ._kernels import EXPERTS
from ._pack import MoEWeightPack
from ._routes import Routes
from ._shared import SharedExpert
from ._spec import ExpertSpec

__all__ = [
    "EXPERTS",
    "Activation",
    "ExpertGradients",
    "ExpertSpec",
    "Experts",
    "MoEWeightPack",
    "Routes",
    "SharedExpert",
    "WeightFormat",
    "dequantize_experts",
    "quantize_experts",
    "why_no_gradient",
]
