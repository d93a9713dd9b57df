"""What a layer has on one rank: its slots with their weights, and the table of routes to them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from mnnvl_memory.devices import resolve_device
from mnnvl_memory.settings import whole_number
from moe_a2a import ExpertPlacement
from moe_a2a.experts import Activation, Experts, ExpertSpec, MoEWeightPack, Routes, SharedExpert
from moe_a2a.grouping import MAX_LOCAL_EXPERTS
from moe_a2a.tensors import check_device

from .._params import ROW_FORMAT_OF, BootstrapConfig, MoEEpCommParams, QuantFormat, as_quant_format
from .placement import SlotPlacement, shares_by_expert
from .slots import Slots

# A round's buffers have room for every pick of every rank. A batch that would need more than this
# goes in several rounds, each of which still gives the experts some 100,000 rows to share.
_SCRATCH_BYTES = 4 << 30
#: Before the names of the shared expert's tensors, where they stand among the others.
SHARED_PREFIX = "shared_expert."
#: Stands for the shared expert among the numbers of slots.
SHARED_SLOT = -1


class LocalExperts:
    """Checks a layer's arguments and sets up all that needs no other rank."""

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        weights: MoEWeightPack,
        shared_expert: MoEWeightPack | None,
        activation: Activation,
        redundant_experts: int,
    ) -> None:
        self.rank, self.ranks, self.params = bootstrap.rank, bootstrap.world_size, params
        self.device = resolve_device(getattr(bootstrap, "device", None))
        #: Which rank is given which experts' weights.
        self.homes = ExpertPlacement(params.num_experts, self.ranks)
        self.own_experts = self.homes.experts_of(self.rank)
        self.spec = _spec_of(params, weights, activation)
        tensors = self.spec.check(weights, len(self.own_experts))
        for name, tensor in tensors.items():
            check_device(name, tensor, self.device)

        spare = whole_number("redundant_experts", redundant_experts, 0, 1 << 30)
        #: The slots of all ranks are numbered as experts would be.
        self.slot_ids = ExpertPlacement(params.num_experts + spare, self.ranks)
        if (most := len(self.slot_ids.experts_of(0))) > MAX_LOCAL_EXPERTS:
            raise ValueError(
                f"a rank can hold {MAX_LOCAL_EXPERTS} experts and spare slots together, not {most}"
            )
        count = len(self.slot_ids.experts_of(self.rank)) if spare else None
        self.slots = Slots(tensors, self.own_experts, count)
        #: None without spare slots, where each expert is its own slot.
        self.routes = Routes(params.num_experts, self.rank, self.device) if spare else None

        picks_per_token = self.ranks * params.top_k
        fitting = max(_SCRATCH_BYTES // (self.spec.scratch_bytes_per_row * picks_per_token), 1)
        #: What one round needs of its exchange, whose experts are the slots.
        self.round = dataclasses.replace(
            params,
            num_experts=self.slot_ids.num_experts,
            max_tokens_per_rank=min(params.max_tokens_per_rank, fitting),
            dtype=torch.bfloat16,
            dispatch_format=self.spec.row_format and QuantFormat.DeepSeekFp8,
            invalid_expert_id=-1,
        )
        most_rows = picks_per_token * self.round.max_tokens_per_rank
        self.experts = Experts(self.spec, self.slots.tensors, most_rows)

        self.shared: SharedExpert | None = None
        self.shared_slot: Slots | None = None
        if shared_expert is not None:
            with _about_the_shared_expert():
                spec = self.spec.for_shared(shared_expert)
                tensors = spec.check(shared_expert, 1)
                for name, tensor in tensors.items():
                    check_device(name, tensor, self.device)
                self.shared_slot = slot = Slots(tensors, range(1), 1 if spare else None)
                self.shared = SharedExpert(spec, slot.tensors, self.round.max_tokens_per_rank)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that a call reads, named as by `tensors_of`."""
        return _together(self.slots.tensors, self.shared.tensors if self.shared else {})

    def check_shared(self, pack: MoEWeightPack) -> dict[str, Tensor]:
        """The tensors of `pack`, as `tensors` names them, if it can be the shared expert."""
        if self.shared is None or self.shared_slot is None:
            raise ValueError("the layer was created without a shared_expert")
        with _about_the_shared_expert():
            self.shared_slot.require_unmoved()
            return _together({}, self.shared.spec.check(pack, 1))

    def overwrite(self, parts_by_slot: Mapping[int, Sequence[Tensor]]) -> None:
        """`Slots.overwrite`, which also takes the `SHARED_SLOT`."""
        routed = dict(parts_by_slot)
        if (shared := routed.pop(SHARED_SLOT, None)) is not None:
            assert self.shared_slot is not None
            self.shared_slot.overwrite({0: shared})
        self.slots.overwrite(routed)

    def set_trusted(self, trusted: bool) -> None:
        """Experts that are not trusted give NaN, in captured graphs too."""
        self.experts.set_trusted(trusted)
        if self.shared is not None:
            self.shared.set_trusted(trusted)

    def settings(self) -> dict[str, object]:
        """What must be equal on all ranks."""
        names = "num_experts", "top_k", "max_tokens_per_rank"
        return {
            **self.spec.settings(),
            "shared_expert": self.shared and self.shared.spec.settings(),
            **{name: getattr(self.params, name) for name in names},
            "world_size": self.ranks,
            "redundant_experts": self.slot_ids.num_experts - self.params.num_experts,
        }

    def route_by(self, placement: SlotPlacement) -> None:
        """From now on, in captured graphs too, picks go to these slots."""
        if self.routes is None:
            return
        shares = shares_by_expert(placement)
        self.routes.write(
            [
                {
                    self.slot_ids.experts_of(rank)[placement.experts[rank].index(expert)]: share
                    for rank, share in shares.get(expert, {}).items()
                }
                for expert in range(self.params.num_experts)
            ]
        )


def tensors_of(weights: MoEWeightPack, shared_expert: MoEWeightPack | None) -> dict[str, Tensor]:
    """The caller's own tensors, by the names that messages use."""
    return _together(weights.tensors(), {} if shared_expert is None else shared_expert.tensors())


def _together(routed: Mapping[str, Tensor], shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {**routed, **{SHARED_PREFIX + name: it for name, it in shared.items()}}


@contextmanager
def _about_the_shared_expert() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as refusal:
        raise type(refusal)(f"shared_expert: {refusal}") from None


def _spec_of(params: MoEEpCommParams, weights: MoEWeightPack, activation: Activation) -> ExpertSpec:
    if params.token_dtype != torch.bfloat16:
        raise ValueError(f"an MoELayer takes bfloat16 tokens, but params.dtype is {params.dtype}")
    asked = params.dispatch_format
    row_format = None if asked is None else ROW_FORMAT_OF[as_quant_format(asked)].name
    return ExpertSpec.of(weights, params.hidden_size, activation, row_format=row_format)
