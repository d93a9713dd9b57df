"""One rank's share of a layer's experts, which must pass neither for another's nor for the whole.

A state dict says which experts it holds, in a key `local_experts` beside their weights.
"""

from __future__ import annotations

from functools import partial
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from moe_a2a import ExpertPlacement

from ._quantized import SUFFIXES, encodings_of

LABEL = "local_experts"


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


def share_of(experts: Any, rank: int, ranks: int) -> Share:
    """This rank's share. An attempt that failed half way may have cut `experts` down to it."""
    held: Share | None = getattr(experts, "_share", None)
    count = len(experts.down_proj) if held is None else held.num_experts
    kept = ExpertPlacement(count, ranks).experts_of(rank)
    if held is None:
        weights = experts.named_parameters()
        return Share(
            kept, count, tuple(n for n, it in weights if it.dim() > 1 and len(it) == count)
        )
    if held.kept != kept:
        raise ValueError(f"an earlier attempt has left this rank only {held}: load the model again")
    return held


@torch.inference_mode(False)  # Its tensors could not be trained.
def cut(experts: Any, share: Share) -> None:
    """Drop the other ranks' experts. If memory runs out, nothing has changed."""
    if hasattr(experts, "_share") or len(share.kept) == share.num_experts:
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
        experts.forward = MethodType(_refuse_to_run, experts)
        experts.register_state_dict_post_hook(_add_label)
        experts.register_load_state_dict_pre_hook(_take_own_share)
        path = name.split(".")
        for depth in range(len(path)):
            parent: Any = model.get_submodule(".".join(path[:depth]))
            # A parent's hook runs before any weight below it is written.
            parent.register_load_state_dict_pre_hook(partial(_check_early, share, path[depth:]))
            if hasattr(parent, "save_pretrained"):
                parent.save_pretrained = partial(_refuse_to_save, share)


def guard_quantized_weights(model: nn.Module) -> None:
    """Make `load_state_dict` refuse, before it writes, a cast to or from a quantised dtype."""
    for parent in model.modules():
        if any(encodings_of(it) or hasattr(it, "_share") for it in parent.modules()):
            parent.register_load_state_dict_pre_hook(_check_dtypes)


def _check_dtypes(parent: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for path, module in parent.named_modules(prefix=prefix[:-1]):
        names = [name + it for name in encodings_of(module) for it in SUFFIXES]
        for name in (*names, *getattr(getattr(module, "_share", None), "names", ())):
            key = f"{path}.{name}".lstrip(".")
            if key not in state or (held := getattr(module, name, None)) is None:
                continue
            dtypes = {state[key].dtype, held.dtype}
            is_exact = (state[key].dtype, held.dtype) == (torch.float8_e8m0fnu, torch.float32)
            if len(dtypes) > 1 and any(it.itemsize == 1 for it in dtypes) and not is_exact:
                raise ValueError(
                    f"{key} is {state[key].dtype}, but the model holds it as {held.dtype}: a state "
                    "dict must be quantised as the model is"
                )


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
    state[prefix + LABEL] = torch.tensor(experts._share.label, device="cpu")


def _check(share: Share, state: dict[str, Any], prefix: str) -> None:
    if (label := state.get(prefix + LABEL)) is not None:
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
                f"does not say which. If they are this rank's, add {prefix + LABEL!r}: "
                f"torch.tensor({share.label})"
            )


def _check_early(
    share: Share, path: list[str], parent: Any, state: dict[str, Any], prefix: str, *_: object
) -> None:
    _check(share, state, f"{prefix}{'.'.join(path)}.")


def _take_own_share(experts: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    share: Share = experts._share
    _check(share, state, prefix)
    if state.pop(prefix + LABEL, None) is None:
        for key in state.keys() & {prefix + name for name in share.names}:
            state[key] = share.of(state[key]).clone()  # With `assign`, a view would keep the whole.
