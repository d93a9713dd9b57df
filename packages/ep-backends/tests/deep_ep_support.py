"""What one process works out from every rank's inputs, for the tests of DeepEP's interface."""

import torch
from reference import assert_same_bits, raw

from ep_backends.deep_ep import Buffer
from mnnvl_memory.local import run_ranks

BF16 = torch.bfloat16
MOST = 12


def on_ranks(function, ranks, device):
    """A first launch of torch's could block behind a peer's wait, so one rank rehearses alone.

    Torch picks a kernel by its operands' alignment too, which must not depend on the group's size.
    """
    if device == "cuda":
        run_ranks(function, 1, device=device)
    return run_ranks(function, ranks, device=device)


def experts_for(context):
    return 40 + -40 % context.world_size


class Batch:
    """Every rank's tokens, of which the second rank has none. Expert e multiplies by e + 1."""

    #: The ranks of each NVLink domain, if there are several.
    domains = None
    #: Whether compact rows come as an expert's always do: by their sources' places in the domains.
    is_by_place = False

    def __init__(self, context, seed, hidden=256, top_k=4, most=MOST, active=None, experts=0):
        self.rank, self.ranks, self.device = context.rank, context.world_size, context.device
        self.experts = experts or experts_for(context)
        self.hidden, self.top_k, self.most = hidden, top_k, most
        self.domains = self.domains or [range(self.ranks)]
        self.by_place = [rank for place in zip(*self.domains, strict=True) for rank in place]
        self.active = range(self.ranks) if active is None else active
        self.each = self.experts // self.ranks
        self.local = range(self.rank * self.each, (self.rank + 1) * self.each)
        self.x, self.ids, self.weights = (it.to(self.device, copy=True) for it in self._draw(seed))

    def redraw(self, seed):
        for tensor, new in zip((self.x, self.ids, self.weights), self._draw(seed), strict=True):
            tensor.copy_(new)

    def _draw(self, seed):
        generator, self.all = torch.Generator().manual_seed(seed), []
        for rank in range(self.ranks):
            tokens = 0 if rank == 1 else self.most - rank % 3
            x = torch.randn(tokens, self.hidden, generator=generator).to(BF16)
            ids = torch.rand(tokens, self.experts, generator=generator).topk(self.top_k).indices
            ids[torch.rand(ids.shape, generator=generator) < 0.15] = -1
            self.all.append((x, ids, torch.rand(ids.shape, generator=generator)))
        return self.all[self.rank]

    def sent_to(self, experts, column=0):
        """The rows, ids or weights of the tokens that picked one of `experts`, in order."""
        wanted = torch.tensor(experts)
        order = self.by_place if self.is_by_place or len(experts) == 1 else range(self.ranks)
        parts = [self.all[rank] for rank in order if rank in self.active]
        return torch.cat([it[column][torch.isin(it[1], wanted).any(1)] for it in parts])

    def expert_outputs(self):
        """In the low-latency layout, with NaN where there is no row."""
        shape = self.each, self.ranks * self.most, self.hidden
        outputs = torch.full(shape, torch.nan, dtype=BF16)
        for output, expert in zip(outputs, self.local, strict=True):
            rows = self.sent_to([expert])
            output[: len(rows)] = rows * (expert + 1)
        return outputs.to(self.device)

    def partials(self):
        """In the compact layout: each received token's unweighted sum over the local experts."""
        ids = self.sent_to(self.local, 1) - self.local.start
        ids[(ids < 0) | (ids >= self.each)] = -1
        return sum_locally(self.sent_to(self.local), ids, self.local.start).to(self.device)

    def combined(self, weighted=True, bias=0, picks=None):
        """Each rank's picks are summed in FP32 and rounded, then the ranks' sums in each domain,
        and then the domains'."""
        x, ids, weights = self.all[self.rank]
        ids = ids if picks is None else picks

        def of_rank(rank):
            partial = torch.zeros(x.shape)
            for pick, weight in zip(ids.split(1, 1), weights.split(1, 1), strict=True):
                term = (x.float() * (pick + 1)).to(BF16).float() * (weight if weighted else 1)
                partial += torch.where((pick >= 0) & (pick // self.each == rank), term, 0)
            return partial.to(BF16).float()

        if len(self.domains) == 1:
            return sum(map(of_rank, self.active), torch.zeros(x.shape) + bias).to(BF16)
        return (sum(sum(map(of_rank, it)).to(BF16).float() for it in self.domains) + bias).to(BF16)

    def check_received(self, rows, counts, quantize=None, scales=None):
        assert counts.dtype == torch.int32
        assert rows.shape[:2] == (self.each, self.ranks * self.most)
        for index, expert in enumerate(self.local):
            expected = self.sent_to([expert])
            assert counts[index] == len(expected)
            if quantize is not None and len(expected):
                expected, expected_scales = quantize(expected)
                got = scales(index, expected_scales.shape[1])[: len(expected)]
                assert torch.equal(raw(got), raw(expected_scales)), "scales"
            assert torch.equal(raw(rows[index].cpu()[: len(expected)]), raw(expected)), "rows"

    def check_handle(self, handle):
        origins, ranges, *shape = handle
        assert shape == [self.most, self.hidden, self.experts]
        for tokens, spans, expert in zip(origins.cpu(), ranges.tolist(), self.local, strict=True):
            start = 0
            for source in self.by_place:
                expected = (self.all[source][1] == expert).any(1).nonzero().flatten().tolist()
                assert spans[source] == start << 32 | len(expected)
                assert tokens[start : (start := start + len(expected))].tolist() == expected

    def dispatch(self, buffer, **options):
        options.setdefault("use_fp8", False)
        return buffer.low_latency_dispatch(self.x, self.ids, self.most, self.experts, **options)

    def combine(self, buffer, outputs, handle, **options):
        return buffer.low_latency_combine(outputs, self.ids, self.weights, handle, **options)


def low_latency_buffer(context, hidden=256, **options):
    size = Buffer.get_low_latency_rdma_size_hint(
        MOST, hidden, context.world_size, experts_for(context)
    )
    options.update(low_latency_mode=True, num_qps_per_rank=5, device=context.device)
    return Buffer(context.process_group or context.comm, 0, size, **options)


def sum_locally(rows, ids, first_expert):
    """What a rank's experts make of rows with local ids, unweighted."""
    total = torch.zeros(rows.shape, device=rows.device)
    for pick in ids.split(1, 1):
        total += torch.where(pick >= 0, (rows.float() * (pick + first_expert + 1)).to(BF16), 0)
    return total.to(BF16)


def check_tokens(batch, rows, ids, weights):
    expected = batch.sent_to(batch.local, 1) - batch.local.start
    is_local = (expected >= 0) & (expected < batch.each)
    assert_same_bits(rows.cpu(), batch.sent_to(batch.local), "rows")
    assert torch.equal(ids.cpu(), torch.where(is_local, expected, -1))
    assert torch.equal(weights.cpu(), batch.sent_to(batch.local, 2) * is_local)


def normal_dispatch(buffer, x, ids, experts, weights=None, **options):
    per_rank, _, per_expert, goes_to, _ = buffer.get_dispatch_layout(ids, experts)
    return buffer.dispatch(x, None, per_rank, None, goes_to, per_expert, ids, weights, **options)
