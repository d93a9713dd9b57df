"""Times rounds of one backend, for `bench` and its `--tune`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch

from mnnvl_memory.commands import ranks_take_turns
from mnnvl_memory.domains import find_domains
from mnnvl_memory.formats import BLOCK_FP8_SIZE
from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import time_step
from mnnvl_memory.votes import vote
from moe_a2a import ExpertPlacement

from .. import MoEEpCommParams, MoEEpCommunication, MoELayer
from .backends import (
    BackendName,
    chosen_by_auto,
    config_of,
    create_backend,
    create_layer,
    experts_for,
    protocols_of,
)
from .experts import GroupedMmExperts, relative_error
from .workload import QUANT_FORMATS, Format, KnownRound, Tokens, no_pause

_Round = Callable[[Callable[[], None]], None]  # Given what to do between its steps.


@dataclass(frozen=True)
class BenchSpec:
    backend: BackendName
    tokens: tuple[int, ...]
    hidden_size: int
    num_experts: int
    top_k: int
    format: Format
    extra_payload_bytes: int
    #: The inner size of the experts that run between dispatch and combine; 0 for none.
    expert_size: int
    #: Whether combine has to copy the expert output into the workspace.
    copied: bool
    validate: bool
    #: Whether an `MoELayer` runs the round and its experts.
    layer: bool = False

    def __post_init__(self) -> None:
        if self.extra_payload_bytes and self.backend == BackendName.TWO_SIDED:
            raise ValueError(f"{self.backend} takes no --extra-payload-bytes")
        is_fp8_layer = self.layer and self.format == Format.BLOCK_FP8
        takes_format = is_fp8_layer or self.format == Format.BF16
        if self.expert_size and (not takes_format or self.extra_payload_bytes):
            raise ValueError(
                "the experts of --expert-size take BF16 rows with no extra payload, or with "
                f"--layer {Format.BLOCK_FP8}"
            )
        if is_fp8_layer and (
            self.hidden_size % BLOCK_FP8_SIZE or self.expert_size % BLOCK_FP8_SIZE
        ):
            raise ValueError(f"{self.format} needs sizes that divide by {BLOCK_FP8_SIZE}")
        if self.layer and (not self.expert_size or self.copied):
            raise ValueError("--layer needs --expert-size, and takes no --copied")
        self.params  # noqa: B018 (it checks the sizes)

    def __str__(self) -> str:
        parts = [f"{self.backend}, {self.format}, hidden {self.hidden_size}"]
        parts += [f"top-{self.top_k} of {self.num_experts}"]
        parts += [f"{self.extra_payload_bytes} extra bytes"] * bool(self.extra_payload_bytes)
        parts += [f"with experts of size {self.expert_size}"] * bool(self.expert_size)
        parts += ["as an MoELayer"] * self.layer
        return ", ".join(parts + ["combine copies"] * self.copied)

    @property
    def params(self) -> MoEEpCommParams:
        dtype = torch.float16 if self.format == Format.FP16 else torch.bfloat16
        sizes = (self.num_experts, self.top_k, max(self.tokens), self.hidden_size)
        return MoEEpCommParams(*sizes, dtype, QUANT_FORMATS[self.format])

    def create_backend(self, context: RankContext, **options: Any) -> MoEEpCommunication:
        options["extra_payload_bytes_per_token"] = self.extra_payload_bytes
        return create_backend(context, self.backend, self.params, **options)


@dataclass(frozen=True)
class Measurement:
    tokens: int
    microseconds: float
    #: What the mean rank sends to other ranks in a round, dispatch and combine together.
    bytes_sent: int
    gigabytes_per_second: float
    protocols: str


class Timer:
    """Measures one backend at one token count after another. Collective."""

    def __init__(
        self,
        context: RankContext,
        backend: MoEEpCommunication,
        work: BenchSpec,
        layer: MoELayer | None = None,
    ) -> None:
        self._layer = layer
        self._context = context
        self.backend = backend
        self._is_one_launch = backend.backend_name == "one_launch"
        self._work = work
        self._domains = find_domains(context.comm, context.device).members
        self._dtype = backend.params.token_dtype
        self._is_slow = ranks_take_turns(context) or work.expert_size > 0
        self._experts = experts_for(work.params, work.expert_size, context.device)
        if work.expert_size and layer is None:
            if work.num_experts < context.world_size:
                raise ValueError("--expert-size needs at least one expert for each rank")
            self._local_experts = GroupedMmExperts(self._experts, backend.local_experts)

    def measure(self, count: int) -> Measurement:
        context, backend, work = self._context, self.backend, self._work
        seed = count * context.world_size + context.rank
        draw = partial(Tokens, work.params, count, seed, context.device)
        travelling = draw(work.format, work.extra_payload_bytes)
        tokens = draw() if work.layer else travelling  # A layer quantises its own.
        output = torch.empty(count, work.hidden_size, dtype=self._dtype, device=context.device)

        def call_layer() -> None:
            nonlocal output
            assert self._layer is not None
            given = tokens.rows, tokens.ids, tokens.weights
            output = self._layer(*given, runtime_max_tokens_per_rank=count)

        if self._layer is None:
            run = (self._with_experts if work.expert_size else self._bare)(tokens, output)
            run(context.synchronize)  # First launches and allocations, while no kernel waits.
            microseconds = self._time(lambda: run(no_pause), count)
        else:  # Its kernels are loaded, and a capture allocates while no kernel waits.
            microseconds = self._time(call_layer, count)
        (self._layer or backend).check()
        protocols = "one launch" if self._is_one_launch else protocols_of(backend)
        if work.validate:
            self._validate(tokens, output)
        bytes_sent = sum(context.comm.allgather(self._crossing(travelling))) // context.world_size
        return Measurement(
            count, microseconds, bytes_sent, bytes_sent / microseconds / 1e3, protocols
        )

    def _crossing(self, tokens: Tokens) -> int:
        """The bytes that this rank's tokens put on the links, out and back."""
        rank, work = self._context.rank, self._work
        placement = ExpertPlacement(work.num_experts, self._context.world_size)
        sent = placement.destinations(tokens.ids).sum(dim=0).tolist()
        out = back = int(sum(sent) - sent[rank])
        if self._is_one_launch:  # It returns a row for each pick.
            back = int((placement.owners(tokens.ids) != rank).sum())
        return out * tokens.bytes_per_token + back * work.hidden_size * self._dtype.itemsize

    def _bare(self, tokens: Tokens, output: torch.Tensor) -> _Round:
        backend, count = self.backend, len(output)
        elsewhere = output.new_zeros(backend.ep_size * count, output.shape[1])

        def run(pause: Callable[[], None]) -> None:
            pause()
            backend.dispatch(
                tokens.rows,
                tokens.ids,
                tokens.weights,
                hidden_states_scale=tokens.side,
                runtime_max_tokens_per_rank=count,
            )
            pause()
            in_place = None if self._work.copied else backend.get_combine_input_buffer(self._dtype)
            backend.combine(elsewhere if in_place is None else in_place, output=output)
            pause()

        return run

    def _with_experts(self, tokens: Tokens, output: torch.Tensor) -> _Round:
        def run(pause: Callable[[], None]) -> None:
            pause()
            grouped = self.backend.dispatch_grouped(
                tokens.rows, tokens.ids, tokens.weights, runtime_max_tokens_per_rank=len(output)
            )
            pause()
            computed = self._local_experts(grouped.hidden_states, grouped.expert_offsets)
            pause()
            self.backend.combine_grouped(computed, output=output)
            pause()

        return run

    def _time(self, step: Callable[[], None], count: int) -> float:
        context = self._context
        if context.device.type == "cpu":
            return time_step(context, step, repeats=1)
        if not self.backend.supports_cuda_graph:
            return time_step(context, step, repeats=4, eager=True)
        # Enough rounds to fill a millisecond.
        return time_step(context, step, 2 if self._is_slow else min(max(2048 // count, 4), 200))

    def _validate(self, tokens: Tokens, timed_output: torch.Tensor) -> None:
        context = self._context

        def compare_with_one_process() -> None:
            wanted = self._experts.reference(tokens.rows, tokens.ids, tokens.weights)
            if not (error := relative_error(timed_output, wanted)) <= self._experts.tolerance:
                raise RuntimeError(f"a token is off by {error:.1%} of its norm")

        verify = compare_with_one_process
        if not self._work.expert_size:
            known = KnownRound(self.backend, tokens, len(timed_output), self._domains)
            known.run(context.synchronize)
            verify = known.verify
        vote(context.comm, f"validating {len(timed_output)} tokens", verify)


@contextmanager
def timer_for(context: RankContext, work: BenchSpec, **options: Any) -> Iterator[Timer]:
    """The timer of a new backend or layer, whichever `work` asks for. Collective."""
    if work.layer:
        choice, own = config_of(context, work.backend, **options), {}
        if work.backend == chosen_by_auto(context) and all(it is None for it in options.values()):
            choice, own = "auto", {"comm_backend": context.comm}  # What users get.
        with create_layer(context, work.params, work.expert_size, choice, **own) as layer:
            yield Timer(context, cast(MoEEpCommunication, layer.exchange), work, layer)
    else:
        with work.create_backend(context, **options) as backend:
            yield Timer(context, backend, work)
