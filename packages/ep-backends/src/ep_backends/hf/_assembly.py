"""A quantised parameter and the stored matrices that make it up: one, or some for each expert."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnnvl_memory.sizes import ceil_div

from ._publishers import StoredMatrix
from ._quantized import SUFFIXES, set_encoding


class Piece(NamedTuple):
    """A tensor or a quantised matrix of a checkpoint, and where it goes in its parameter."""

    key: str
    stored: Any
    #: None for a dense weight, and for a stack of all experts.
    expert: int | None
    #: transformers' `WeightConverter`, unless the piece is only renamed.
    converter: Any
    #: Which of the converter's sources it is: gate comes before up.
    part: int


class Assembly:
    """Checks that `pieces` make up the parameter `leaf` of `module`, which holds all experts."""

    def __init__(self, module: Any, leaf: str, pieces: list[Piece]) -> None:
        self._leaf, self._pieces, first = leaf, pieces, pieces[0]
        matrix: StoredMatrix = first.stored
        *stack, rows, columns = module.get_parameter(leaf).shape
        if getattr(module, "is_transposed", False):
            if matrix.layout.values != "_blocks":
                raise ValueError(f"{first.key} is quantised, which these experts cannot be")
            rows, columns = columns, rows
        self._shape = rows, columns
        parts = 1 + max(it.part for it in pieces)
        wanted = [*(stack if first.expert is None else ()), rows // parts, columns]
        self._is_transposed = _is_transposed(first, wanted)
        if self._is_transposed:
            wanted[-2:] = wanted[:-3:-1]
        for piece in pieces:
            if piece.stored.shape != wanted:
                raise ValueError(f"{piece.key} has {piece.stored.shape} weights, not {wanted}")
        encoding = matrix.encoding()
        for piece in pieces:
            if (piece.stored.encoding(), piece.stored.scale_dtype) != (
                encoding,
                matrix.scale_dtype,
            ):
                raise ValueError(f"{piece.key} and {first.key} must have the same format")
        height, width = encoding.block[:: -1 if self._is_transposed else 1]
        self._encoding = encoding._replace(block=(height, width), matrices=parts)
        is_table = isinstance(module, nn.Embedding) and (height, width) == (rows, columns)
        if not (stack or is_table or isinstance(module, nn.Linear)):
            raise ValueError(f"{first.key} is quantised, which a {type(module).__name__} cannot be")

    @property
    def names(self) -> list[str]:
        """Of the values and their scales, within the module."""
        return [self._leaf + it for it in SUFFIXES[: len(self._pieces[0].stored.tensors)]]

    def reshape(self, module: Any) -> None:
        """Give `module` meta parameters of the quantised shapes."""
        plain, encoding = module.get_parameter(self._leaf), self._encoding
        (rows, columns), (height, width), parts = self._shape, encoding.block, encoding.matrices
        grid = parts * ceil_div(rows // parts, height), ceil_div(columns, width)
        kinds = [
            ((rows, columns // encoding.values_per_byte), encoding.dtype),
            (grid, self._pieces[0].stored.scale_dtype),
            ((parts, 1), torch.float32),
        ]
        for name, (shape, dtype) in zip(self.names, kinds, strict=False):
            empty = torch.empty(*plain.shape[:-2], *shape, dtype=dtype, device="meta")
            setattr(module, name, nn.Parameter(empty, requires_grad=False))
        module._row_dtype = plain.dtype
        set_encoding(module, self._leaf, encoding)

    def load(self, module: Any, kept: range | None, device: torch.device) -> None:
        """Read the weights, or those of the `kept` experts, a matrix at a time."""
        tensors = [torch.empty_like(module.get_parameter(it), device=device) for it in self.names]
        for piece in self._pieces:
            if kept is None or (kept and (piece.expert is None or piece.expert in kept)):
                read = piece.stored.read(kept if piece.expert is None else None)
                places = self._places(tensors, piece, kept.start if kept else 0)
                for place, tensor in zip(places, read, strict=True):
                    place.copy_(tensor.reshape(place.shape))
        for name, tensor in zip(self.names, tensors, strict=True):
            parameter: Any = nn.Parameter(tensor, requires_grad=False)
            parameter._is_hf_initialized = True
            setattr(module, name, parameter)

    def as_stored(self, tensors: list[Tensor], divisors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The checkpoint's tensors for those of `names`, which hold all experts."""
        if tensors[0].dtype != self._encoding.dtype:
            raise ValueError(f"{self._pieces[0].key} was converted to {tensors[0].dtype}")
        stored: dict[str, Tensor] = {}
        for piece in self._pieces:
            stored |= piece.stored.as_stored(self._places(tensors, piece, 0), divisors)
        return stored

    def _places(self, tensors: list[Tensor], piece: Piece, first_expert: int) -> list[Tensor]:
        if piece.expert is not None:
            tensors = [it[piece.expert - first_expert] for it in tensors]
        places = [it.chunk(self._encoding.matrices, dim=-2)[piece.part] for it in tensors]
        return [it.mT for it in places] if self._is_transposed else places


def _is_transposed(piece: Piece, wanted: list[int]) -> bool:
    """Whether the file has `[inputs, outputs]`. It raises for what only plain weights survive."""
    is_transposed = False
    for operation in piece.converter.operations if piece.converter else ():
        name = type(operation).__name__
        if name == "Transpose" and piece.expert is None and piece.stored.layout.format == "fp8":
            is_transposed = not getattr(operation, "check_dims", False)
            is_transposed |= piece.stored.shape != wanted
        elif name != "MergeModulelist" and (
            name != "Concatenate" or operation.dim != len(wanted) - 2 + (piece.expert is not None)
        ):
            raise ValueError(f"{piece.key} is quantised, so transformers' {name} cannot convert it")
    return is_transposed
