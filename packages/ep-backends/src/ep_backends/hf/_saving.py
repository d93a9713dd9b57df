"""Saves a sharded model whole. Rank 0 gathers the experts in host memory, and writes."""

from __future__ import annotations

import copy
import json
import re
import tempfile
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory import CommBackend
from mnnvl_memory.votes import allgather, gather, vote
from moe_a2a import ExpertPlacement

from ._checkpoint import MODELOPT_CONFIG, Origin, parts_left_out
from ._experts import experts_by_name
from ._shares import LABEL, Share

_STEP = "gathering the experts"


def _gather_on_first_rank(comm: CommBackend, part: Tensor, num_experts: int) -> Tensor | None:
    """An expert of each rank at a time, since a communicator gives everything to every rank."""
    placement, is_first = ExpertPlacement(num_experts, comm.Get_size()), comm.Get_rank() == 0
    shape = (num_experts if is_first else 0, *part.shape[1:])
    whole = vote(comm, _STEP, lambda: torch.empty(shape, dtype=part.dtype, device="cpu"))
    if len(set(kinds := allgather(comm, _STEP, (part.dtype, part.shape[1:])))) > 1:
        raise ValueError(f"the ranks' experts differ in dtype or shape: {kinds}")

    def bytes_of(slot: int) -> Tensor:
        # A view would be pickled with all of its storage.
        return part[slot : slot + 1].to("cpu", copy=True).contiguous().view(torch.uint8)

    for slot in range(len(placement.experts_of(0))):
        for rank, piece in enumerate(gather(comm, _STEP, partial(bytes_of, slot))):
            if is_first and len(piece):
                whole[placement.experts_of(rank)[slot]] = piece[0].view(part.dtype)
    return whole if is_first else None


def _as_published(
    model: Any, state: dict[str, Tensor], origin: Origin, renames_plain_weights: bool
) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    stored = dict(origin.extras)
    for name, assembly in origin.assemblies.items():
        path = name.rpartition(".")[0]
        tensors = [state.pop(f"{path}.{it}") for it in assembly.names]
        stored |= assembly.as_stored(tensors, origin.extras)
    state = remove_tied_weights_from_state_dict(state, model)
    return (revert_weight_conversion(model, state) if renames_plain_weights else state) | stored


def _files_of_save(folder: Path, tag: str) -> list[Path]:
    """What a loader looks for, and then the shards, which publishers name in many ways."""
    index = folder / f"model.safetensors.index{tag}.json"
    listed: set[str] = set()
    with suppress(
        OSError, ValueError, LookupError, TypeError, AttributeError
    ):  # It may be damaged.
        listed = set(json.loads(index.read_bytes())["weight_map"].values())
    usual = re.compile(rf"model{re.escape(tag)}-\d+-of-\d+\.safetensors")
    shards = [
        it for it in folder.glob("*.safetensors") if usual.fullmatch(it.name) or it.name in listed
    ]
    return [index, folder / f"model{tag}.safetensors", *shards]


def _keys_in(files: list[Path]) -> set[str]:
    from safetensors import SafetensorError, safe_open

    keys: set[str] = set()
    for path in files:
        with suppress(FileNotFoundError, SafetensorError), safe_open(path, "pt") as file:
            keys.update(file.keys())
    return keys


def _replace_save(model: Any, folder: Path, written: Path, variant: str | None) -> None:
    """Move the files of `written` into `folder`, in place of an earlier save's.

    What a loader looks for goes first and comes last. So wherever this stops, the folder holds the
    old weights, the new ones, or none that load.
    """
    tag = f".{variant}" if variant else ""
    old, new = _files_of_save(folder, tag), _files_of_save(written, tag)
    if not any(it.exists() for it in new):
        raise RuntimeError("transformers has written no weights: leave out is_main_process")
    if lost := parts_left_out(model, _keys_in(old[1:]) - _keys_in(new[1:])):
        raise ValueError(
            f"replacing the checkpoint in {folder} would lose {lost[0]} and {len(lost) - 1} more "
            "tensors of parts that this model does not have: save to another folder"
        )
    if not variant:  # It describes the main weights.
        old.append(folder / MODELOPT_CONFIG)
    for file in old:
        file.unlink(missing_ok=True)
    for file in sorted(written.iterdir(), key=lambda it: it in new[:2]):
        file.replace(folder / file.name)


def save_whole(
    comm: CommBackend, model: Any, directory: str | PathLike[str], options: dict[str, Any]
) -> None:
    """Collective. `options` are those of transformers' `save_pretrained`."""
    state, absent = vote(comm, _STEP, model.state_dict), 0
    for name, experts in experts_by_name(model).items():
        share: Share = experts._share
        del state[f"{name}.{LABEL}"]
        for key in (f"{name}.{it}" for it in share.names):
            absent += (share.num_experts - len(share.kept)) * state[key].shape[1:].numel()
            state[key] = _gather_on_first_rank(comm, state[key], share.num_experts)
    origin: Origin | None = getattr(model, "_checkpoint_origin", None)
    if origin is not None:
        everyone = allgather(comm, _STEP, origin.extras)
        origin = origin._replace(extras={k: it for own in everyone for k, it in own.items()})

    def write() -> None:
        if comm.Get_rank() != 0:
            return
        folder, tensors, chosen = Path(directory).expanduser(), state, dict(options)
        if origin is not None:
            tensors = _as_published(model, state, origin, chosen.get("save_original_format", True))
            chosen["save_original_format"] = False
        if chosen.get("push_to_hub"):
            chosen.setdefault("repo_id", folder.name)
        # transformers ignores `state_dict=` for a quantised model, and writes only on rank 0 of
        # the world, which need not be one of ours.
        whole = copy.copy(model)
        whole.state_dict = lambda *_, **__: tensors
        whole.num_parameters = lambda: model.num_parameters() + absent
        whole.should_save_on_this_rank = bool
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            type(model).save_pretrained(whole, scratch, **chosen)
            if origin is not None and origin.modelopt_config is not None:
                Path(scratch, MODELOPT_CONFIG).write_text(json.dumps(origin.modelopt_config))
            _replace_save(model, folder, Path(scratch), chosen.get("variant"))

    vote(comm, "saving the model", write)
