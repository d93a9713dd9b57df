"""Fills a model on the meta device from a checkpoint, reading only one rank's experts.

transformers' own loader renames, fuses, casts and ties the weights. It is shown a checkpoint from
which the other ranks' experts are absent.
"""

from __future__ import annotations

import json
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from ._shares import Share, cut

_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
# The loader patches `torch.nn.init` while it runs, and ranks can be threads.
_loading = threading.Lock()


class _Stored:
    """A tensor in a file, or `share`'s rows of it. To the loader it is a safetensors slice.

    A file that stayed mapped would count as this rank's memory, beside the weights made from it.
    """

    def __init__(self, path: str, key: str, unmapped: Any) -> None:
        self._path, self._key, self._unmapped = path, key, unmapped
        self.share: Share | None = None

    def get_dtype(self) -> str:
        return str(self._unmapped.get_dtype())

    def get_shape(self) -> list[int]:
        shape = list(self._unmapped.get_shape())
        return shape if self.share is None else [len(self.share.kept), *shape[1:]]

    def __getitem__(self, index: Any) -> Any:
        from safetensors import safe_open

        if self.share is None:
            return self._unmapped[index]
        with safe_open(self._path, "pt") as mapped:  # Only a mapping reads part of a tensor.
            return self.share.of(mapped.get_slice(self._key))[index].clone()


def _open(checkpoint: str, files: ExitStack) -> dict[str, _Stored]:
    from safetensors import safe_open
    from transformers.utils.hub import cached_file

    def find(name: str) -> str | None:
        return cached_file(checkpoint, name, _raise_exceptions_for_missing_entries=False)  # type: ignore[no-any-return]

    if single := find(_WEIGHTS):
        paths = [single]
    elif index := find(_INDEX):
        with open(index) as text:
            names = sorted(set(json.load(text)["weight_map"].values()))
        paths = [cached_file(checkpoint, name) for name in names]
    else:
        raise ValueError(f"{checkpoint} has neither {_WEIGHTS} nor {_INDEX}")
    tensors: dict[str, _Stored] = {}
    for path in paths:
        file = files.enter_context(safe_open(path, "pt", backend="pread"))
        tensors |= {key: _Stored(path, key, file.get_slice(key)) for key in file.offset_keys()}
    return tensors


def _own_part(
    model: Any, tensors: dict[str, _Stored], shares: dict[str, Share], transforms: list[Any]
) -> dict[str, _Stored]:
    """`tensors` without other ranks' experts. `shares` has the name of each parameter to cut."""
    from transformers import core_model_loading as loader

    renamings = [it for it in transforms if isinstance(it, loader.WeightRenaming)]
    converters = [it for it in transforms if isinstance(it, loader.WeightConverter)]
    wanted, prefix = model.state_dict(), model.base_model_prefix
    pieces: Counter[tuple[str, str]] = Counter()
    own = {}
    for key in sorted(tensors, key=loader.dot_natural_key):
        stored = tensors[key]
        name, pattern = loader.rename_source_key(key, renamings, converters, prefix, wanted)
        name = key if name not in wanted and key in wanted else name
        if stored.get_dtype().startswith("F8") and name in wanted and wanted[name].itemsize > 1:
            raise ValueError(
                f"{key} is FP8, but the model's {name} is not: build the model from the "
                "checkpoint's config, with its quantization_config"
            )
        if (share := shares.get(name)) is None:
            own[key] = stored
        elif len(stored.get_shape()) < wanted[name].dim():  # One expert, numbered as they come.
            if pieces[name, pattern] % share.num_experts in share.kept:
                own[key] = stored
            pieces[name, pattern] += 1
        elif (count := stored.get_shape()[0]) != share.num_experts:
            raise ValueError(f"{key} has {count} experts, but the model has {share.num_experts}")
        elif share.kept:
            own[key], stored.share = stored, share
    for (name, pattern), count in pieces.items():
        if count % (total := shares[name].num_experts):
            raise ValueError(f"{name} needs {total} experts, but {count} match {pattern!r}")
    return own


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


def prepare(model: Any) -> None:
    """Give `model` the quantised modules that its config names, which `from_config` does not."""
    from transformers.quantizers import AutoHfQuantizer

    if not all(it.is_meta for it in model.parameters()):
        raise ValueError("a model that is given a checkpoint must be built on the meta device")
    configs = (model.config, model.config.get_text_config(decoder=True))
    settings = next(
        filter(None, (getattr(it, "quantization_config", None) for it in configs)), None
    )
    if settings is None:
        return
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
    method = quantizer.quantization_config.quant_method
    if method != "fp8" or quantizer.quantization_config.dequantize:
        raise ValueError(
            f"a checkpoint must be unquantised, or block FP8 that stays so, but this one's method "
            f"is {getattr(method, 'value', method)!r}: load it with from_pretrained"
        )
    dtype = model.dtype
    with _loading:
        quantizer.preprocess_model(model, dtype=dtype)
    for module in model.modules():
        if hasattr(module, "weight_scale_inv") and getattr(module, "bias", None) is not None:
            module.bias = nn.Parameter(module.bias.to(dtype))
    model.hf_quantizer = quantizer


def load(
    model: Any, checkpoint: str | os.PathLike[str], shares: dict[str, Share], device: torch.device
) -> None:
    """Load the dense weights and `shares` of the experts, which are named by module."""
    from transformers import GenerationConfig
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    checkpoint = os.fspath(checkpoint)
    by_parameter = {f"{name}.{leaf}": it for name, it in shares.items() for leaf in it.names}
    for name, share in shares.items():
        cut(model.get_submodule(name), share)
    for module in model.modules():  # Or buffers that no checkpoint holds would stay uninitialised.
        vars(module).pop("_is_hf_initialized", None)
    shapes = {name: it.shape for name, it in model.state_dict().items()}
    quantizer = getattr(model, "hf_quantizer", None)
    with _loading, ExitStack() as files:
        config = LoadStateDictConfig(
            pretrained_model_name_or_path=checkpoint,
            device_map={"": device},
            dtype=model.dtype,
            dtype_plan=model._get_dtype_plan(model.dtype),
            hf_quantizer=quantizer,
            weight_mapping=get_model_conversion_mapping(model, hf_quantizer=quantizer),
        )
        own = _own_part(model, _open(checkpoint, files), by_parameter, config.weight_mapping)
        for name, share in by_parameter.items():
            if not share.kept:
                own[name] = torch.empty_like(model.get_parameter(name), device="cpu")  # type: ignore[assignment]
        report, _ = model._load_pretrained_model(model, own, None, config)
        report = model._finalize_model_loading(model, config, report)
    unfit = [name for name, it in model.state_dict().items() if it.shape != shapes[name]]
    if absent := sorted(report.missing_keys) or unfit:  # transformers would make them up.
        raise ValueError(
            f"{checkpoint} has nothing that fits {len(absent)} of the model's weights, such as "
            f"{absent[0]}"
        )
    if quantizer is not None:
        quantizer.postprocess_model(model)
    if model.can_generate():
        with suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(checkpoint)
    model.eval()
