"""A checkpoint's files: which tensors they hold, and reading one or some of its experts."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_ADAPTER = "adapter_config.json"


class StoredTensor:
    """A tensor in a file, or only its `rows`. To transformers' loader it is a safetensors slice.

    A file that stayed mapped would count as this rank's memory, beside the weights made from it.
    """

    def __init__(self, path: str, key: str, unmapped: Any, rows: range | None = None) -> None:
        self.key, self._path, self._unmapped, self._rows = key, path, unmapped, rows
        #: As safetensors names it.
        self.dtype = str(unmapped.get_dtype())
        shape = list(unmapped.get_shape())
        self.shape = shape if rows is None else [len(rows), *shape[1:]]

    def __str__(self) -> str:
        return f"{self.key} is {self.dtype} {self.shape}"

    def only(self, rows: range) -> StoredTensor:
        return StoredTensor(self._path, self.key, self._unmapped, rows)

    def get_dtype(self) -> str:
        return self.dtype

    def get_shape(self) -> list[int]:
        return self.shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        from safetensors import safe_open

        tensor: torch.Tensor
        if self._rows is None:
            tensor = self._unmapped[index]
        else:
            with safe_open(self._path, "pt") as mapped:  # Only a mapping reads part of a tensor.
                part = mapped.get_slice(self.key)[self._rows.start : self._rows.stop]
                tensor = part[index].clone()
        return tensor


class _Header(NamedTuple):
    """Describes a tensor of a file that has not been downloaded."""

    dtype: str
    shape: list[int]

    def get_dtype(self) -> str:
        return self.dtype

    def get_shape(self) -> list[int]:
        return self.shape


def folder_or_name(checkpoint: str | os.PathLike[str]) -> str:
    """`checkpoint` as transformers takes it. The Hub would explain a wrong path as a wrong name."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    name = os.path.expanduser(checkpoint)  # Path would turn "./a" into a Hub name.
    if Path(name).is_file():
        raise ValueError(f"{name} is a file: name the checkpoint's folder")
    if not Path(name).is_dir():
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise ValueError(f"{name} is neither a folder nor a name on the Hub") from None
    return name


def _find(checkpoint: str, name: str) -> str | None:
    """The path of a file of `checkpoint`, which is a folder or a name on the Hub."""
    from transformers.utils.hub import cached_file

    if (link := Path(checkpoint, name)).is_symlink() and not link.exists():
        raise ValueError(f"{link} is a link to {link.readlink()}, which does not exist")
    return cached_file(checkpoint, name, _raise_exceptions_for_missing_entries=False)  # type: ignore[no-any-return]


def read_json(checkpoint: str, name: str) -> dict[str, Any] | None:
    """None if there is no such file."""
    if (path := _find(checkpoint, name)) is None:
        return None
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def _keys_by_file(checkpoint: str) -> dict[str, list[str]]:
    """The files with weights, and the tensors that the index lists for each."""
    from transformers.utils.hub import has_file

    index, has_single = read_json(checkpoint, INDEX), has_file(checkpoint, WEIGHTS)
    if index is None:
        if not has_single:
            raise ValueError(f"{checkpoint} has neither {WEIGHTS} nor {INDEX}")
        return {WEIGHTS: []}
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(it, str) for it in places.values()):
        raise ValueError(f"{INDEX} of {checkpoint} has no weight_map from tensors to files")
    by_file: dict[str, list[str]] = {}
    for key, name in places.items():
        by_file.setdefault(name, []).append(key)
    if not has_single or WEIGHTS in by_file:
        return by_file
    # transformers removes old shards when it saves one file, but leaves their index. When it saves
    # shards, it leaves the one file.
    if any(has_file(checkpoint, name) for name in by_file):
        raise ValueError(
            f"{checkpoint} has both {WEIGHTS} and the shards of {INDEX}, from two different "
            "saves: delete the older of these two files"
        )
    return {WEIGHTS: []}


def _headers_on_the_hub(checkpoint: str, name: str) -> dict[str, _Header] | None:
    """None if the file is on this machine."""
    from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache

    if Path(checkpoint).is_dir() or isinstance(try_to_load_from_cache(checkpoint, name), str):
        return None
    tensors = parse_safetensors_file_metadata(checkpoint, name).tensors
    return {key: _Header(it.dtype, it.shape) for key, it in tensors.items()}


def _tensors_in(
    checkpoint: str, name: str, files: ExitStack, download: bool
) -> dict[str, StoredTensor]:
    from safetensors import SafetensorError, safe_open

    if not download and (headers := _headers_on_the_hub(checkpoint, name)) is not None:
        return {key: StoredTensor(name, key, it) for key, it in headers.items()}
    if (path := _find(checkpoint, name)) is None:
        raise ValueError(f"{checkpoint} lacks {name}, which {INDEX} names")
    try:
        file = files.enter_context(safe_open(path, "pt", backend="pread"))
        return {key: StoredTensor(path, key, file.get_slice(key)) for key in file.offset_keys()}
    except SafetensorError as error:
        raise ValueError(
            f"{path} cannot be read: {error}. It has {Path(path).stat().st_size} bytes, and may be "
            "an unfinished download or a Git LFS pointer"
        ) from error


def open_tensors(checkpoint: str, files: ExitStack, *, download: bool) -> dict[str, StoredTensor]:
    """Each tensor, from the file that the index names for it. Only headers are read here.

    One that the index does not list counts too, as it does for transformers.
    """
    if _find(checkpoint, _ADAPTER) is not None:  # transformers would apply it.
        raise ValueError(
            f"{checkpoint} has an adapter, which would be left out: merge it into the weights, or "
            f"remove {_ADAPTER} to load the base model"
        )
    by_file = _keys_by_file(checkpoint)
    homes = {key: name for name, keys in by_file.items() for key in keys}
    listed, tensors = set(homes), {}
    for name, keys in by_file.items():
        held = _tensors_in(checkpoint, name, files, download)
        for key in (it for it in keys if it not in held):
            raise ValueError(f"{name} of {checkpoint} lacks {key}, which {INDEX} places there")
        for key, tensor in held.items():
            if homes.setdefault(key, name) == name:
                tensors[key] = tensor
            elif key not in listed:
                raise ValueError(f"{homes[key]} and {name} of {checkpoint} both hold {key}")
    return tensors
