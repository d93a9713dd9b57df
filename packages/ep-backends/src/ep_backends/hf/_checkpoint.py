"""Fills a model on the meta device from a checkpoint, reading only one rank's experts.

Every stored tensor is first given its place in the model, from the files' headers alone. Quantised
matrices are then read as they are. The rest goes to transformers' loader, which renames, fuses,
casts and ties it, and is shown a checkpoint from which the other ranks' experts are absent.
"""

from __future__ import annotations

import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnnvl_memory.settings import whole_number

from ._assembly import Assembly, Piece
from ._experts import shardable_experts
from ._files import StoredTensor, folder_or_name, open_tensors, read_json
from ._publishers import NOT_COMPUTED_WITH, Publisher, StoredMatrix
from ._shares import Share, cut, share_of

MODELOPT_CONFIG = "hf_quant_config.json"
_EXPERT_NUMBER = re.compile(r"experts\.(\d+)\.")
_PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")
# The loader patches `torch.nn.init` while it runs, and ranks can be threads.
_loading = threading.Lock()


class Origin(NamedTuple):
    """What a save needs to write the quantised weights as they were published."""

    #: By the parameter's name.
    assemblies: dict[str, Assembly]
    #: Small tensors that no module holds, by their stored name. Other ranks have their experts'.
    extras: dict[str, Tensor]
    modelopt_config: dict[str, Any] | None


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that gives `model` back the modules and tensors that it has now."""
    tables = [vars(module) for module in model.modules()]
    tables += [it for table in tables for it in table.values() if isinstance(it, dict)]
    copies = [table.copy() for table in tables]

    def restore() -> None:
        for table, before in zip(tables, copies, strict=True):
            table.clear()
            table.update(before)

    return restore


def quantization_of(model: Any) -> Mapping[str, Any] | None:
    """The model's `quantization_config`."""
    for config in (model.config, model.config.get_text_config(decoder=True)):
        if settings := getattr(config, "quantization_config", None):
            return settings if isinstance(settings, Mapping) else settings.to_dict()
    return None


class Checkpoint:
    """Checks that the checkpoint `name` fits `model`, which gets the shapes of this rank's part.

    `shares` are by the name of the experts' module. `files` holds the files open for `load`, which
    needs `download`.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        model: Any,
        shares: dict[str, Share],
        files: ExitStack,
        *,
        download: bool = True,
    ) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        if not all(it.is_meta for it in model.parameters()):
            raise ValueError("a model that is given a checkpoint must be built on the meta device")
        name = folder_or_name(name)
        self._name, self._model, self._dtype = name, model, model.dtype
        self._modelopt_config = read_json(name, MODELOPT_CONFIG)
        self._generation_config = _generation_config_in(name) if model.can_generate() else None
        settings = quantization_of(model)
        if "quant_method" not in (settings or {}) and self._modelopt_config is not None:
            settings = {"quant_method": "modelopt", **self._modelopt_config}
        publisher = None if settings is None else Publisher.of(settings)
        tensors = open_tensors(name, files, download=download)
        matrices = {} if publisher is None else publisher.matrices_in(tensors)
        self._is_quantized = publisher is not None
        self._transforms = get_model_conversion_mapping(model)
        self._plain: dict[str, StoredTensor | Tensor] = {}
        self._extras: list[StoredTensor] = []
        self._assemblies: dict[str, Assembly] = {}
        #: With the scales among their names.
        self.shares = dict(shares)

        for parameter, pieces in self._pieces_by_parameter(tensors, matrices).items():
            self._place(parameter, pieces)
        for path, share in self.shares.items():
            cut(model.get_submodule(path), share)

    def load(self, device: torch.device) -> None:
        from transformers import logging
        from transformers.modeling_utils import LoadStateDictConfig

        model = self._model
        for module in model.modules():  # Or buffers that no checkpoint holds stay uninitialised.
            vars(module).pop("_is_hf_initialized", None)
        planned = model.state_dict()
        with _loading:
            config = LoadStateDictConfig(
                pretrained_model_name_or_path=self._name,
                device_map={"": device},
                dtype=self._dtype,
                dtype_plan=model._get_dtype_plan(self._dtype),
                weight_mapping=self._transforms,
            )
            report, _ = model._load_pretrained_model(model, self._plain, None, config)
            progress = logging.tqdm if self._assemblies else lambda it, desc: it
            for name in progress(self._assemblies, desc="Loading quantised weights"):
                path, assembly = name.rpartition(".")[0], self._assemblies[name]
                kept = self.shares[path].kept if path in self.shares else None
                assembly.load(model.get_submodule(path), kept, device)
                report.missing_keys -= {f"{path}.{it}" for it in assembly.names}
            report = model._finalize_model_loading(model, config, report)
        unfit = [
            name
            for name, it in model.state_dict().items()
            if it.shape != planned[name].shape
            or (name in self._assemblies and it.dtype != planned[name].dtype)
        ]
        if absent := sorted(report.missing_keys) or unfit:  # transformers would make them up.
            raise ValueError(
                f"{self._name} has nothing that fits {len(absent)} of the model's weights, such as "
                f"{absent[0]}"
            )
        if self._assemblies or self._extras:
            extras = {it.key: it[...] for it in self._extras}
            model._checkpoint_origin = Origin(self._assemblies, extras, self._modelopt_config)
        if self._generation_config is not None:
            model.generation_config = self._generation_config
        model.eval()

    def _pieces_by_parameter(
        self, tensors: dict[str, StoredTensor], matrices: dict[str, StoredMatrix]
    ) -> dict[str, list[Piece]]:
        from transformers import core_model_loading as loader

        model = self._model
        converters = [it for it in self._transforms if isinstance(it, loader.WeightConverter)]
        by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
        wanted = model.state_dict()
        rename = _renamer(model, self._transforms, wanted)
        taken = {tensor.key for it in matrices.values() for tensor in it.tensors}
        everything: dict[str, Any] = {k: it for k, it in tensors.items() if k not in taken}
        for key in everything.keys() & matrices.keys():
            raise ValueError(f"the checkpoint holds {key} both plain and quantised")
        everything |= matrices
        pieces, unplaced = defaultdict(list), {}
        for key in sorted(everything, key=loader.dot_natural_key):
            name, pattern = rename(key)
            if name not in wanted:
                unplaced[key] = name
                continue
            stored, converter = everything[key], by_pattern.get(pattern)
            share = self.shares.get(name.rpartition(".")[0])
            expert = None if share is None else _expert_in(key)
            part = converter.source_patterns.index(pattern) if converter else 0
            if converter and share and expert is not None:
                # A converter with several targets gives each a run of the file's experts.
                target = min(expert // share.num_experts, len(converter.target_patterns) - 1)
                expert -= target * share.num_experts
                part += target * len(converter.source_patterns)
            pieces[name].append(Piece(key, stored, expert, converter, part))
            if key not in matrices and wanted[name].is_floating_point():
                self._require_plain(stored, name)
        for key, name in unplaced.items():
            self._set_aside(key, name, everything[key])
        return pieces

    def _require_plain(self, stored: StoredTensor, name: str) -> None:
        if stored.dtype in _PLAIN_DTYPES:
            return
        if self._is_quantized:
            raise ValueError(f"{stored}, and has no scale that suits the quantization_config")
        raise ValueError(
            f"{stored}, but the model's {name} is not quantised: build the model from the "
            "checkpoint's config, with its quantization_config"
        )

    def _set_aside(self, key: str, name: str, stored: Any) -> None:
        """For a tensor that no parameter takes. Whole parts may be left out: a draft layer, say."""
        if not _is_inside_a_layer(self._model, name):
            self._plain |= {key: stored} if isinstance(stored, StoredTensor) else {}
        elif NOT_COMPUTED_WITH.search(key):
            if self._is_ours(name.partition(".experts.")[0] + ".experts", _expert_in(key)):
                self._extras.append(stored)
        elif not _is_known_surplus(self._model, name):
            raise ValueError(
                f"the model has no place for {key}, and would compute without it: it is not this "
                "checkpoint's model, or the tensor is part of a format that is not implemented"
            )

    def _is_ours(self, path: str, expert: int | None) -> bool:
        return expert is None or path not in self.shares or expert in self.shares[path].kept

    def _place(self, parameter: str, pieces: list[Piece]) -> None:
        path, _, leaf = parameter.rpartition(".")
        module, share = self._model.get_submodule(path), self.shares.get(path)
        if share is not None and leaf not in share.names:
            share = None
        _require_each_once(parameter, pieces, share)
        own = [it for it in pieces if self._is_ours(path, it.expert)]
        is_quantized = [isinstance(it.stored, StoredMatrix) for it in pieces]
        if all(is_quantized):
            self._assemblies[parameter] = assembly = Assembly(module, leaf, pieces)
            assembly.reshape(module)
            if share is not None:
                self.shares[path] = share._replace(names=(*share.names, *assembly.names[1:]))
            divided = [it.stored for it in own if it.stored.layout.global_scale_divides]
            self._extras += [it.global_scale for it in divided]
        elif any(is_quantized):
            one, other = (pieces[is_quantized.index(it)].key for it in (True, False))
            raise ValueError(f"{one} is quantised and {other} is not, but both are in {parameter}")
        elif share is None or (share.kept and pieces[0].expert is not None):
            self._plain |= {it.key: it.stored for it in own}
        elif share.kept:
            self._plain |= {it.key: it.stored.only(share.kept) for it in own}
        else:
            self._plain[parameter] = torch.empty_like(module.get_parameter(leaf)[:0], device="cpu")


def bytes_per_rank(model: nn.Module, checkpoint: str | os.PathLike[str], ranks: int) -> int:
    """The bytes of weights that `shard_experts` would leave the fullest of `ranks`.

    `model` is on the meta device, and stays as it is. Only the headers of `checkpoint` are read or
    downloaded, and one that does not fit the model is refused. The workspace, the activations and
    the KV cache need memory too.
    """
    ranks = whole_number("ranks", ranks, 1, 2**31 - 1)
    with ExitStack() as undo:
        undo.callback(snapshot(model))
        shares = {name: share_of(it, 0, ranks) for name, it in shardable_experts(model).items()}
        Checkpoint(checkpoint, model, shares, undo, download=False)
        return sum(it.nbytes for it in (*model.parameters(), *model.buffers()))


def parts_left_out(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of a checkpoint's `keys` that belong to a part which `model` does not have."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    wanted = model.state_dict()
    rename = _renamer(model, get_model_conversion_mapping(model), wanted)
    names = {key: rename(key)[0] for key in sorted(keys)}
    return [k for k, it in names.items() if it not in wanted and not _is_inside_a_layer(model, it)]


def _renamer(
    model: Any, transforms: list[Any], wanted: dict[str, Tensor]
) -> Callable[[str], tuple[str, str | None]]:
    """From a stored tensor's name to the model's, and the converter's pattern that matched."""
    from transformers import core_model_loading as loader

    renamings = [it for it in transforms if isinstance(it, loader.WeightRenaming)]
    converters = [it for it in transforms if isinstance(it, loader.WeightConverter)]
    prefix = model.base_model_prefix

    def rename(key: str) -> tuple[str, str | None]:
        name, pattern = loader.rename_source_key(key, renamings, converters, prefix, wanted)
        return (key, None) if name not in wanted and key in wanted else (name, pattern)

    return rename


def _generation_config_in(checkpoint: str) -> Any:
    from transformers import GenerationConfig

    settings = read_json(checkpoint, "generation_config.json")
    try:
        return None if settings is None else GenerationConfig.from_dict(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"generation_config.json of {checkpoint} is invalid: {error}") from error


def _expert_in(key: str) -> int | None:
    found = _EXPERT_NUMBER.search(key)
    return None if found is None else int(found[1])


def _require_each_once(parameter: str, pieces: list[Piece], share: Share | None) -> None:
    """transformers would take experts as they come, and the last of two tensors for one place."""
    first = pieces[0]
    if share is None and first.converter is not None and isinstance(first.stored, StoredTensor):
        return  # A converter may merge any number of dense tensors.
    seen: dict[tuple[int | None, int], str] = {}
    for piece in pieces:
        other = seen.setdefault((piece.expert, piece.part), piece.key)
        if other != piece.key or (piece.expert is None) != (first.expert is None):
            other = first.key if other == piece.key else other
            raise ValueError(f"both {other} and {piece.key} hold the model's {parameter}")
        if share is None:
            continue
        if piece.expert is None and piece.stored.shape[:1] != [share.num_experts]:
            raise ValueError(
                f"{piece.key} has the shape {piece.stored.shape}, but the model has "
                f"{share.num_experts} experts"
            )
        if piece.expert is not None and piece.expert >= share.num_experts:
            raise ValueError(
                f"there is a {piece.key}, but the model has {share.num_experts} experts"
            )
    patterns = first.converter.source_patterns if first.converter else [parameter]
    if first.converter and first.expert is not None:
        patterns = patterns * len(first.converter.target_patterns)
    experts = [None] if share is None or first.expert is None else range(share.num_experts)
    for part, pattern in enumerate(patterns):
        for expert in (it for it in experts if (it, part) not in seen):
            which = "" if expert is None else f" for expert {expert}"
            raise ValueError(f"{parameter} lacks a tensor that matches {pattern!r}{which}")


def _is_inside_a_layer(model: nn.Module, name: str) -> bool:
    """Whether `name` would belong to a module of `model`, or lie below one of its layers."""
    module = model
    for step in name.split(".")[:-1]:
        if (child := module._modules.get(step)) is None:
            return False
        if isinstance(module, nn.ModuleList):
            return True
        module = child
    return module is not model


def _is_known_surplus(model: Any, name: str) -> bool:
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"inv_freq$|position_ids$"]
    return any(re.search(it, name) for it in patterns)
