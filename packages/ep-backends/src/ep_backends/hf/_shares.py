"""One rank's share of a layer's experts, which must pass neither for another's nor for the whole.

A state dict says which experts it holds, in a key `local_experts` beside their weights.
"""

from __future__ import annotations

import copy
from functools import partial
from os import PathLike
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from mnnvl_memory import CommBackend
from mnnvl_memory.votes import gather, vote
from moe_a2a import ExpertPlacement

from ._experts import experts_by_name

_LABEL = "local_experts"


class Share(NamedTuple):
    kept: range
    num_experts: int
    #: The parameters that have a row for each expert.
    names: tuple[str, ...]

    def __str__(self) -> str:
        return _describe(self.label)

    @property
    def label(self) -> list[int]:
        return [self.kept.start, self.kept.stop, self.num_experts]

    def of(self, whole: Any) -> torch.Tensor:
        return whole[self.kept.start : self.kept.stop]  # type: ignore[no-any-return]


def _describe(label: list[int]) -> str:
    start, stop, total = label
    return f"experts {start}-{stop - 1} of {total}" if stop > start else f"none of {total} experts"


def share_of(experts: Any, comm: CommBackend) -> Share:
    """This rank's share. An attempt that failed half way may have cut `experts` down to it."""
    held: Share | None = getattr(experts, "_share", None)
    count = len(experts.down_proj) if held is None else held.num_experts
    kept = ExpertPlacement(count, comm.Get_size()).experts_of(comm.Get_rank())
    if held is None:
        weights = experts.named_parameters()
        return Share(
            kept, count, tuple(n for n, it in weights if it.dim() > 1 and len(it) == count)
        )
    if held.kept != kept:
        raise ValueError(f"an earlier attempt has left this rank only {held}: load the model again")
    return held


def cut(experts: Any, share: Share) -> None:
    """Drop the other ranks' experts. If memory runs out, nothing has changed."""
    if hasattr(experts, "_share"):
        return
    wholes = {name: experts.get_parameter(name) for name in share.names}
    parts = {name: share.of(whole.detach()).clone() for name, whole in wholes.items()}
    for name, part in parts.items():
        owner, _, leaf = name.rpartition(".")
        setattr(experts.get_submodule(owner), leaf, nn.Parameter(part, wholes[name].requires_grad))


def keep(model: nn.Module, shares: dict[str, Share], *, is_cut: bool) -> None:
    """Make each layer hold its share and say so. After an error, it can be called again."""
    for name, share in shares.items():
        experts: Any = model.get_submodule(name)
        if hasattr(experts, "_share"):
            continue
        if not is_cut:
            cut(experts, share)
        experts._share, experts.local_experts = share, share.kept
        experts.forward = _refuse_to_run
        experts.register_state_dict_post_hook(_add_label)
        experts.register_load_state_dict_pre_hook(_take_own_share)
        path = name.split(".")
        for depth in range(len(path)):
            parent: Any = model.get_submodule(".".join(path[:depth]))
            # A parent's hook runs before any weight below it is written.
            parent.register_load_state_dict_pre_hook(partial(_check_early, share, path[depth:]))
            if hasattr(parent, "save_pretrained"):
                parent.save_pretrained = partial(_refuse_to_save, share)


def _refuse_to_run(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "sharding this model failed half way: all ranks must call shard_experts again"
    )


def _refuse_to_save(share: Share, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        f"this rank holds only {share}. To save the whole model, all ranks call "
        "`save_pretrained` of the ShardedExperts that shard_experts returned"
    )


def _add_label(experts: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    state[prefix + _LABEL] = torch.tensor(experts._share.label, device="cpu")


def _check(share: Share, state: dict[str, Any], prefix: str) -> None:
    if (label := state.get(prefix + _LABEL)) is not None:
        if label.tolist() != share.label:
            raise ValueError(
                f"the state dict has {_describe(label.tolist())} in {prefix[:-1]}, but this rank "
                f"holds {share}: load this rank's own state dict, or the whole model's"
            )
        return
    for key in (prefix + name for name in share.names):
        if key in state and len(state[key]) != share.num_experts:
            raise ValueError(
                f"{key} has {len(state[key])} of {share.num_experts} experts, and the state dict "
                f"does not say which. If they are this rank's, add {prefix + _LABEL!r}: "
                f"torch.tensor({share.label})"
            )


def _check_early(
    share: Share, path: list[str], parent: Any, state: dict[str, Any], prefix: str, *_: object
) -> None:
    _check(share, state, f"{prefix}{'.'.join(path)}.")


def _take_own_share(experts: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    share: Share = experts._share
    _check(share, state, prefix)
    if state.pop(prefix + _LABEL, None) is None:
        for key in state.keys() & {prefix + name for name in share.names}:
            state[key] = share.of(state[key]).clone()  # With `assign`, a view would keep the whole.


def _gather_on_first_rank(
    comm: CommBackend, part: torch.Tensor, num_experts: int
) -> torch.Tensor | None:
    """An expert of each rank at a time, since a communicator gives everything to every rank."""
    placement, is_first = ExpertPlacement(num_experts, comm.Get_size()), comm.Get_rank() == 0
    shape = (num_experts if is_first else 0, *part.shape[1:])
    step = "gathering the experts"
    whole = vote(comm, step, lambda: torch.empty(shape, dtype=part.dtype, device="cpu"))

    def bytes_of(slot: int) -> torch.Tensor:
        # A view would be pickled with all of its storage.
        return part[slot : slot + 1].to("cpu", copy=True).contiguous().view(torch.uint8)

    for slot in range(len(placement.experts_of(0))):
        for rank, piece in enumerate(gather(comm, step, partial(bytes_of, slot))):
            if is_first and len(piece):
                whole[placement.experts_of(rank)[slot]] = piece[0].view(part.dtype)
    return whole if is_first else None


def save_whole(
    comm: CommBackend, model: Any, directory: str | PathLike[str], options: dict[str, Any]
) -> None:
    """Collective. Rank 0 writes."""
    state, absent = model.state_dict(), 0
    for name, experts in experts_by_name(model).items():
        share: Share = experts._share
        del state[f"{name}.{_LABEL}"]
        for key in (f"{name}.{it}" for it in share.names):
            absent += (share.num_experts - len(share.kept)) * state[key].shape[1:].numel()
            state[key] = _gather_on_first_rank(comm, state[key], share.num_experts)

    def write() -> None:
        if comm.Get_rank() != 0:
            return
        # transformers ignores `state_dict=` for a quantised model, and writes only on rank 0 of
        # the world, which need not be one of ours.
        whole = copy.copy(model)
        whole.state_dict = lambda *_, **__: state
        whole.num_parameters = lambda: model.num_parameters() + absent
        whole.should_save_on_this_rank = bool
        type(model).save_pretrained(whole, directory, **options)

    vote(comm, "saving the model", write)
