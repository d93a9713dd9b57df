"""Which build of the kernel a layer needs. `csrc/variant.cuh` reads the macros."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from mnnvl_memory.kernels import KernelLibrary

from ..experts import EXPERTS, Activation, ExpertSpec
from . import _abi

_UNPACKERS = {
    "bf16": "Bf16",
    "block_fp8": "BlockFp8",
    "channel_fp8": "ChannelFp8",
    "tensor_fp8": "TensorFp8",
    "mxfp4": "Mxfp4",
    "int4": "Int4By{group}",
    "nvfp4": "Nvfp4",
}
_SOURCES = [Path(__file__).with_name("csrc") / f"{it}.cu" for it in ("bindings", "layer")]


class Product(NamedTuple):
    """A weight format times a row format."""

    weights: str
    row_bits: int
    has_bias: bool = False

    @classmethod
    def of(cls, spec: ExpertSpec) -> Product:
        weights = _UNPACKERS[spec.format.name].format(group=spec.format.group)
        return cls(weights, 8 if spec.row_format else 16, spec.has_w13_bias or spec.has_w2_bias)


class Variant(NamedTuple):
    """All that the kernel is compiled for. Sizes, ranks and the activation's numbers are not."""

    routed: Product
    activation: str = "swiglu"
    shared: Product | None = None

    @classmethod
    def of(cls, spec: ExpertSpec, shared: ExpertSpec | None = None) -> Variant:
        return cls(Product.of(spec), spec.activation.kind, shared and Product.of(shared))

    @property
    def max_starts(self) -> int:
        """The scales of 4-bit weights take shared memory from this table."""
        products = self.routed, self.shared or self.routed
        has_four_bits = any(it.weights.startswith(("Mxfp4", "Int4", "Nvfp4")) for it in products)
        return _abi.MAX_STARTS // (2 if has_four_bits else 1)

    def library(self) -> KernelLibrary:
        defines: dict[str, int | str] = {
            "MOE_A2A_ACTIVATION": Activation(self.activation).code,
            "MOE_A2A_HAS_SHARED_EXPERT": int(self.shared is not None),
            "MOE_A2A_MAX_STARTS": self.max_starts,
        }
        for name, product in ("ROUTED", self.routed), ("SHARED", self.shared or self.routed):
            defines[f"MOE_A2A_{name}_WEIGHTS"] = product.weights
            defines[f"MOE_A2A_{name}_ROW_BITS"] = product.row_bits
            defines[f"MOE_A2A_{name}_HAS_BIAS"] = int(product.has_bias)
        return KernelLibrary(
            f"moe_a2a_one_launch_{self.routed.weights.lower()}",
            _SOURCES,
            defines,
            include_dirs=[EXPERTS.sources[0].parent],
            mirrors=_abi.MIRRORS,
            architectures=["sm_90a"],
            constants=_abi.CONSTANTS,
        )


def kernel_libraries() -> list[KernelLibrary]:
    """What `mnnvl-memory build` compiles. Any other variant is compiled when a layer needs it."""
    return [Variant(it).library() for it in (Product("BlockFp8", 8), Product("Bf16", 16))]
