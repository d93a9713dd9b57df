"""The low-latency mode across NVLink domains, as `_tiers.py` describes.

A call starts all of its use of the network, so ranks need not call their hooks alike.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.formats import ROW_FORMATS
from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import ceil_div
from moe_a2a.one_sided import ByExpertExchange, ExpertRows
from moe_a2a.tensors import MAX_TOP_K, check_output, check_rows

from ._low_latency import Handle, HeldByExpert, Hook, Shape
from ._ranks import Ranks
from ._tiers import Tiers


class _Beside:
    """A stream for the network's part of a call, beside what the caller launches until the hook.

    It serves one call at a time. Its work begins after the caller's and ends before the caller's
    later work, so neither stream's memory is used again too early.
    """

    def __init__(self, tiers: Tiers) -> None:
        device, self._follow = tiers.ranks.device, tiers.follow
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._caller: torch.cuda.Stream | None = None
        self._calls = 0
        self._unfinished: tuple[Hook, object] | None = None

    def begin(self) -> None:
        """Each call does this first."""
        self._finish(self._calls)
        self._calls += 1
        self._follow()
        if self._stream is not None:
            self._caller = torch.cuda.current_stream(self._stream.device)

    def stream(self) -> contextlib.AbstractContextManager[object]:
        if self._stream is None or self._caller is None:
            return contextlib.nullcontext()
        self._stream.wait_stream(self._caller)
        return torch.cuda.stream(self._stream)

    def hook(self, rest: Hook, inputs: object) -> Callable[[], None]:
        """It runs the `rest` of the call. Until then the `inputs` stay alive."""
        self._unfinished = rest, inputs
        return functools.partial(self._finish, self._calls)

    def _finish(self, call: int) -> None:
        if call != self._calls or self._unfinished is None:
            return
        (rest, _inputs), self._unfinished = self._unfinished, None
        if rest is not None:
            with self.stream():  # It takes every SM while it waits, so it must not start early.
                rest()
        if self._stream is not None and self._caller is not None:
            self._caller.wait_stream(self._stream)
        self._follow()


class _TieredHandle(Handle):
    """No call needs its first two fields, so they are worked out when they are read."""

    tiers: Tiers
    hook: Hook

    def __getitem__(self, index: Any) -> Any:
        return self._fields()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields())

    def _fields(self) -> tuple[Any, ...]:
        """An expert's rows are in order of their sources' places, and then of their domains."""
        if self.hook is not None:
            self.hook()
        origins, ranges, most = self.routes.origins, self.routes.ranges, self.shape[0]
        members, domains = self.tiers.members, self.tiers.domains.count

        def first_above(rising: Tensor, count: int, less: int = 0) -> Tensor:
            values = torch.arange(-less, count - less, device=rising.device)
            return torch.searchsorted(rising, values.repeat(len(rising), 1), right=True)

        places = first_above((ranges >> 32) + (ranges & 0xFFFFFFFF), origins.shape[1])
        runs = places * domains + (origins // most).clamp(0, domains - 1)
        starts = first_above(runs, members.numel() + 1, less=1)
        by_rank = (starts[:, :-1] << 32 | starts.diff())[:, members.T.flatten().argsort()]
        return origins % most, by_rank, *self.shape


class TieredByExpert(HeldByExpert):
    """Its first dispatch allocates, since the sums that a rank relays need room for each pick."""

    def __init__(self, ranks: Ranks, size: int) -> None:
        super().__init__(ranks, 0, shrinks=False)
        self._size, self._tiers = size, Tiers(ranks)
        self._beside = _Beside(self._tiers)

    def dispatch(
        self, x: Tensor, ids: Tensor, shape: Shape, wait: bool, **options: Any
    ) -> tuple[ExpertRows, Handle, Hook]:
        ranks, tiers, (most, _, experts) = self._ranks, self._tiers, shape
        _refuse_stats("dispatch", options.get("waited_ns"))
        check_rows("topk_idx", ids, len(x), ranks.device)
        if len(x) > whole_number("num_max_dispatch_tokens_per_rank", most, 1, 1 << 31):
            raise ValueError(f"{len(x)} tokens exceed the maximum of {most}")
        each, domains = ranks.experts_of_each(experts), tiers.domains
        relayed = domains.count * most, domains.size * each
        exchange = self.ready(lambda: self._size_for(shape, ids.shape[1]))
        if (scales := options.get("global_scales")) is not None and scales.numel() != 1:
            by_rank = scales.reshape(ranks.size, each) if scales.numel() == experts else None
            options["global_scales"] = scales = scales if by_rank is None else by_rank[ranks.rank]
            if scales.numel() != each:
                raise ValueError(f"x_global_scale has one value, or one per local expert ({each})")
        if options.get("quantize") not in (None, "nvfp4"):  # Fewer bytes then cross the network.
            x, options["scales"] = ROW_FORMATS[options.pop("quantize")].quantize(x.detach(), 1.0)
        elif not wait:  # The caller's tensors are free when this returns.
            x = x.detach().clone()
            for name in ("scales", "token_scales"):
                if options.get(name) is not None:
                    options[name] = options[name].detach().clone()
        ids = ids if wait else ids.clone()

        def relay(own: list[Tensor]) -> list[Tensor]:
            parts = [own[0].long(), *own[1:]]
            all_ids, *payloads = self.rail.gather(experts, parts, most, tokens=len(x))
            return [tiers.ids_in_domain(all_ids, each), *payloads]

        self._beside.begin()
        with contextlib.nullcontext() if wait else self._beside.stream():
            got, rest = exchange.dispatch(x, ids, *relayed, wait=wait, relay=relay, **options)
        hook = None if wait else self._beside.hook(rest, (x, ids, options))
        handle = _TieredHandle.of(got.routes, shape, len(x))
        handle.tiers, handle.hook = tiers, hook
        return got, handle, hook

    def combine(
        self,
        handle: Handle,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        output: Tensor | None,
        wait: bool,
        waited_ns: Tensor | None,
    ) -> tuple[Tensor, Hook]:
        """The ids and weights cross first, so that one row of each token comes back."""
        _refuse_stats("combine", waited_ns)
        if self.owner is None:
            raise ValueError("the handle comes from another buffer")
        exchange, rail, device = self.ready(lambda: self._size), self.rail, self._ranks.device
        (most, _, experts), label = handle.shape, handle.routes.labels[:1]
        check_rows("topk_idx", ids, handle.tokens, device)
        if output is None:
            output = x.new_empty(handle.tokens, x.shape[-1])
        check_output("output", output, (handle.tokens, x.shape[-1]), x.dtype, device)

        def relay(own: list[Tensor]) -> list[Tensor]:
            all_ids, all_weights = rail.gather(0, [own[0].long(), own[1]], most, device_label=label)
            return [self._tiers.ids_in_domain(all_ids, experts // self._ranks.size), all_weights]

        self._beside.begin()
        partials, _ = exchange.combine(handle.routes, x, ids, weights, relay=relay)
        with contextlib.nullcontext() if wait else self._beside.stream():
            rail.sum(0, partials, output)
        return output, None if wait else self._beside.hook(None, (partials, output))

    def _size_for(self, shape: Shape, top_k: int) -> int:
        """The hint may be for a larger shape than the first, so it grows as the picks do."""
        (most, hidden, experts), ranks, domains = shape, self._ranks, self._tiers.domains
        relayed = domains.count * most, hidden, experts // domains.count
        needed = ByExpertExchange.size_for(domains.size, *relayed, top_k)
        hinted_picks = max(ranks.size, min(experts, MAX_TOP_K))
        return max(needed, self._size, ceil_div(self._size * domains.count * top_k, hinted_picks))


def _refuse_stats(step: str, waited_ns: Tensor | None) -> None:
    if waited_ns is not None:
        raise NotImplementedError(
            f"{step}_wait_recv_cost_stats needs ranks in one NVLink domain, since NCCL does not "
            "say for whom it waits"
        )
