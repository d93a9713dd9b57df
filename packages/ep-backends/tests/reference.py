"""One round as a test describes it, its data, and what a single process says it must yield.

Every rank draws the whole group's data from one seed, so each can check itself. Nothing here uses
the packages' routing, grouping or summing.
"""

import os
import time
from dataclasses import dataclass

import torch

from ep_backends import QuantFormat, SfLayout
from ep_backends._checks import quantization_for
from mnnvl_memory import formats

E4M3 = torch.float8_e4m3fn
GLOBAL_SCALE = 3.5
# Row dtype, values in an element, scale dtype, and values for each scale.
_WIRE = {
    "BF16": (torch.bfloat16, 1, None, 1),
    "FP16": (torch.float16, 1, None, 1),
    "FP32": (torch.float32, 1, None, 1),
    "FP8PerTensor": (E4M3, 1, None, 1),
    "DeepSeekFp8": (E4M3, 1, torch.float32, 128),
    "MXFP8": (E4M3, 1, torch.uint8, 32),
    "NVFP4": (torch.uint8, 2, E4M3, 16),
    "MXFP4": (torch.uint8, 2, torch.uint8, 32),
}
FORMATS = [name for name in _WIRE if name != "FP32"]
_WIRE["DeepSeekFp8Pow2"] = _WIRE["DeepSeekFp8"]
_WIRE["DeepSeekFp8Ue8m0"] = (E4M3, 1, torch.int32, 512)


def block_fp8(x, rounds=False, packs=False):
    """Block by block, so the last may be short. No block may be all zeros."""
    values, scales = [], []
    for block in x.float().split(128, dim=1):
        scale = block.abs().amax(1, keepdim=True) / torch.full_like(block[:, :1], 448)
        if rounds:
            fraction, exponent = torch.frexp(scale)
            scale = torch.where(fraction == 0.5, scale, torch.exp2(exponent.float()))
        values.append((block / scale).clamp(-448, 448).to(E4M3).view(torch.uint8))
        scales.append((scale.view(torch.int32) >> 23).byte() if packs else scale)
    if packs:
        scales += [torch.zeros_like(scales[0])] * (-len(scales) % 4)
    scales = torch.cat(scales, dim=1)
    return torch.cat(values, dim=1).view(E4M3), scales.view(torch.int32) if packs else scales


_QUANTIZERS = {
    "DeepSeekFp8": block_fp8,
    "DeepSeekFp8Pow2": lambda x: block_fp8(x, rounds=True),
    "DeepSeekFp8Ue8m0": lambda x: block_fp8(x, rounds=True, packs=True),
    "MXFP8": formats.quantize_mxfp8,
    "MXFP4": formats.quantize_mxfp4,
    "NVFP4": lambda x: formats.quantize_nvfp4(x, GLOBAL_SCALE),
}


@dataclass(frozen=True)
class Round:
    tokens: int | tuple[int, ...]  # For each rank; a short tuple repeats.
    hidden: int = 64
    top_k: int = 4
    rows: int | None = None  # By default, the most tokens of any rank.
    format: str = "BF16"
    routing: str = "uniform"
    weights: torch.dtype | None = torch.float32
    combine: torch.dtype = torch.bfloat16
    stats: int = 0
    in_place: bool | tuple[bool, ...] = False
    quantize: bool = False
    output_format: str | None = None
    layout: SfLayout = SfLayout.layout_linear
    alignment: int | None = None  # Rows are grouped by expert if this is given.
    rows_per_expert: int | None = None
    max_rows: int | None = None
    weighs_late: bool = False
    ids: torch.dtype = torch.int32
    split: bool = False
    late: tuple[int, str] | None = None  # A rank, and the phase that it is late for.
    active: tuple[int, ...] | None = None

    def counts(self, ranks):
        tokens = self.tokens if isinstance(self.tokens, tuple) else (self.tokens,)
        return [tokens[rank % len(tokens)] for rank in range(ranks)]

    def row_count(self, ranks):
        return self.rows or max(*self.counts(ranks), 1)


def owner_table(num_experts, ranks):
    shares = [num_experts // ranks + (rank < num_experts % ranks) for rank in range(ranks)]
    return [rank for rank, share in enumerate(shares) for _ in range(share)]


def raw(tensor):
    return (
        tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        if tensor.numel()
        else tensor.new_empty(0, dtype=torch.uint8)
    )


def assert_same_bits(actual, expected, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if not torch.equal(raw(actual), raw(expected)):
        wrong = (raw(actual) != raw(expected)).view(len(actual), -1).nonzero()
        raise AssertionError(f"{what}: {len(wrong)} bytes differ, first at {wrong[0].tolist()}")


def _pick(tensor, rows):
    """Indexing that works for every dtype."""
    as_bytes = raw(tensor).view(tensor.shape[:-1].numel(), tensor.shape[-1] * tensor.itemsize)
    return as_bytes[rows].view(tensor.dtype)


def _through_wire(partials, low_precision):
    values = partials.float()
    if not low_precision:
        return values
    if low_precision is True:
        return values.clamp(-448, 448).to(E4M3).float()
    pieces = []
    for piece in values.split(256, dim=1):
        scale = piece.abs().amax(1, keepdim=True) / torch.full_like(piece[:, :1], 448)
        scale = scale.clamp(min=2.0**-126)
        pieces.append((piece * (1 / scale)).clamp(-448, 448).to(E4M3).float() * scale)
    return torch.cat(pieces, dim=1)


class Play:
    """One rank's part in a round. `run` neither synchronises nor launches a kernel of torch's."""

    def __init__(self, context, backend, round, seed):
        self.backend, self.round, self.device = backend, round, context.device
        self.rank, self.ranks = context.rank, context.world_size
        self.rows, self.counts = round.row_count(self.ranks), round.counts(self.ranks)
        self.packs_rows = backend.backend_name == "nvlink_two_sided"
        #: The ranks whose rows are summed and rounded before they cross the network.
        self.domain_size = self.ranks
        if backend.backend_name == "two_tier" and backend._rail.is_even:
            self.domain_size = int(os.environ["MNNVL_DOMAIN_SIZE"])
        self.data = self._draw(seed)
        first = self.rank * self.rows
        self.own = slice(first, first + self.counts[self.rank])
        self.kept = {}

    def redraw(self, seed):
        """New data at the old addresses, for a graph's next replay."""
        for name, tensor in self._draw(seed).items():
            self.data[name].copy_(tensor)

    def load_kernels(self):
        """Torch quantises some shapes, with kernels that it picks by the rows' alignment too."""
        if self.round.quantize:
            x, wanted = self.data["x"][self.own], QuantFormat[self.round.format]
            quantization_for(x, None, wanted, self.round.layout).apply(x, GLOBAL_SCALE)

    def _draw(self, seed):
        round, device, total = self.round, self.device, self.ranks * self.rows
        experts = self.backend.params.num_experts
        generator = torch.Generator(device).manual_seed(seed)
        like = {"generator": generator, "device": device}

        def any_bits(columns, dtype):
            # Half of the bytes are 0xff, so many words look like the sentinel.
            size = (total, columns * dtype.itemsize)
            return (
                torch.randint(512, size, dtype=torch.int16, **like)
                .clamp(max=255)
                .byte()
                .view(dtype)
            )

        shape = (total, round.top_k)
        ids = {
            "uniform": lambda: torch.rand(total, experts, **like).topk(round.top_k).indices,
            "dirty": lambda: torch.randint(-2, experts + 2, shape, **like),
            "one_expert": lambda: torch.full(shape, experts - 1, device=device),
            "two_experts": lambda: torch.randint(2, shape, **like) * (experts - 1),
            "nowhere": lambda: torch.full(shape, -1, device=device),
        }[round.routing]()
        data = {
            "ids": ids.int(),
            "given_ids": ids.to(round.ids),
            "base": torch.randn(total, round.hidden, **like),
        }
        dtype, packing, scale_dtype, block = _WIRE[round.format]
        if round.quantize:
            data["x"] = (data["base"] * 10 ** torch.randn(total, 1, **like)).to(round.combine)
        else:
            data["x"] = any_bits(-(-round.hidden // packing), dtype)
            if scale_dtype:
                data["scale"] = any_bits(-(-round.hidden // block), scale_dtype)
        if round.weights:
            data["weights"] = torch.rand(shape, **like).to(round.weights)
        if round.stats:
            data["stats"] = torch.randint(1000, (self.ranks, round.stats), **like).int()
        self._route(data)
        return data

    def _route(self, data):
        """Adds each pick's owner (-1 if it goes nowhere), and this rank's expert output."""
        round, device, experts = self.round, self.device, self.backend.params.num_experts
        active = range(self.ranks) if round.active is None else round.active
        table = [rank if rank in active else -1 for rank in owner_table(experts, self.ranks)]
        ids = data["ids"].long()
        ids = torch.where((ids >= 0) & (ids < experts), ids, experts)
        counts = [count * (rank in active) for rank, count in enumerate(self.counts)]
        is_token = (
            torch.arange(self.rows, device=device) < torch.tensor(counts, device=device)[:, None]
        )
        owners = torch.tensor([*table, -1], device=device)[ids]
        data["owners"] = torch.where(is_token.view(-1, 1), owners, -1)
        if round.alignment:
            origins, slots, picked, ends = self._groups(data)
            picks = ids.numel()
            worst = picks + min(len(ends), picks) * (round.alignment - 1)
            rows = round.max_rows or -(-worst // round.alignment) * round.alignment
            if round.rows_per_expert:
                rows = len(ends) * round.rows_per_expert
            values = self._expert(data["base"][origins], picked[:, None])
        else:
            origins, slots = self._arrivals(data)
            rows, values = len(ids), self._expert(data["base"][origins], self.rank)
        data["y"] = torch.full((rows, round.hidden), torch.nan, dtype=round.combine, device=device)
        data["y"][slots] = values

    def _expert(self, base, which):
        return (base * (1 + which % 7 * 17.25)).to(self.round.combine)

    def _row_order(self):
        """The group's rows as they lie here: by the source's place in its domain, then domain."""
        rows = torch.arange(self.ranks * self.rows).view(-1, self.domain_size, self.rows)
        active = self.round.active or range(self.ranks)
        present = sorted(
            range(len(rows)), key=lambda it: not any(r // self.domain_size == it for r in active)
        )
        return rows[present].transpose(0, 1).flatten().to(self.device)

    def _arrivals(self, data):
        """The group's rows that come here, and where they land."""
        order = self._row_order()
        slots = (data["owners"][order] == self.rank).any(1).nonzero().flatten()
        packed = torch.arange(len(slots), device=self.device)
        return order[slots], packed if self.packs_rows else slots

    def _groups(self, data):
        """For each pick of a local expert its row, slot and expert; and the groups' ends."""
        table = owner_table(self.backend.params.num_experts, self.ranks)
        ids, owners = data["ids"].tolist(), data["owners"].tolist()
        groups = {expert: [] for expert, rank in enumerate(table) if rank == self.rank}
        for row in self._row_order().tolist():
            for expert, owner in zip(ids[row], owners[row], strict=True):
                if owner == self.rank:
                    groups[expert].append(row)
        picks, ends, end = [], [], 0
        for local, (expert, rows) in enumerate(groups.items()):
            end = local * self.round.rows_per_expert if self.round.rows_per_expert else end
            picks += [(row, end + index, expert) for index, row in enumerate(rows)]
            end += -(-len(rows) // self.round.alignment) * self.round.alignment
            ends.append(end)
        columns = torch.tensor(picks, dtype=torch.long, device=self.device).view(-1, 3).unbind(1)
        return *columns, ends

    def _be_late(self, phase):
        if (
            self.round.late
            and self.round.late[0] % self.ranks == self.rank
            and self.round.late[1] == phase
        ):
            torch.cuda._sleep(500_000) if self.device.type == "cuda" else time.sleep(0.01)

    def _keep(self, result):
        for name, tensor in vars(result).items():
            if isinstance(tensor, torch.Tensor):
                # Copying whole storage lines keeps this a memcpy, also for column-major scales.
                span = 1 + sum(
                    (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
                )
                flat = tensor.as_strided((span if tensor.numel() else 0,), (1,)).clone()
                tensor = flat.as_strided(tensor.shape, tensor.stride())
            self.kept[name] = tensor

    def run(self):
        self.dispatch()
        self.combine()

    def dispatch(self):
        round, backend = self.round, self.backend
        own = {
            name: self.data[name][self.own]
            for name in ("x", "given_ids", "weights", "scale")
            if name in self.data
        }
        tensors = own["x"], own["given_ids"], None if round.weighs_late else own.get("weights")
        options = {
            "hidden_states_scale": own.get("scale"),
            "runtime_max_tokens_per_rank": self.rows,
        }
        if round.quantize:
            options.update(quantize=QuantFormat[round.format], global_scale=GLOBAL_SCALE)
        if round.quantize or round.alignment:
            options["sf_layout"] = round.layout
        if round.stats:
            options["eplb_local_stats"] = self.data["stats"][self.rank]
        self._be_late("dispatch")
        if round.split:
            options["wait"] = False
        if round.alignment:
            options.update(rows_per_expert=round.rows_per_expert, max_rows=round.max_rows)
            result = backend.dispatch_grouped(*tensors, alignment=round.alignment, **options)
        else:
            result = backend.dispatch(*tensors, **options)
        if round.split:
            self._be_late("wait")
            backend.wait()
        self._be_late("experts")
        self._keep(result)

    def combine(self):
        round, backend, y = self.round, self.backend, self.data["y"]
        in_place = round.in_place if isinstance(round.in_place, tuple) else (round.in_place,)
        if in_place[self.rank % len(in_place)] and backend.backend_name in (
            "nvlink_one_sided",
            "cake",
            "two_tier",
        ):
            y = backend.get_combine_input_buffer(y.dtype, hidden_size=round.hidden).copy_(y)
        options = {"wait": False} if round.split else {}
        if round.weighs_late:
            options["topk_weights"] = self.data["weights"][self.own]
        if round.output_format:
            dtype, _, scale_dtype, block = _WIRE[round.output_format]
            count = formats.scale_count(self.counts[self.rank], round.hidden // block, round.layout)
            self.kept["output_scales"] = torch.empty(count, dtype=scale_dtype, device=self.device)
            options.update(output_dtype=dtype, output_scales=self.kept["output_scales"])
            options.update(output_scalar_scale=GLOBAL_SCALE, sf_layout=round.layout)
        self._be_late("combine")
        self.kept["output"] = (backend.combine_grouped if round.alignment else backend.combine)(
            y, **options
        )
        if round.split:
            self._be_late("wait")
            backend.wait()
        self.protocols = getattr(backend, "last_protocols", None)

    def verify(self):
        try:
            self._verify_groups() if self.round.alignment else self._verify_dispatch()
            self._verify_combine()
        except AssertionError as error:
            error.add_note(f"in {self.round}, with {self.protocols}")
            raise

    def _wire_rows(self):
        if self.round.quantize:
            return _QUANTIZERS[self.round.format](self.data["x"])
        return self.data["x"], self.data.get("scale")

    def _received_scales(self, columns):
        scales, layout = self.kept["hidden_states_scale"], self.round.layout
        laid_out = self.round.quantize or self.round.alignment
        if not laid_out or layout == SfLayout.layout_linear:
            return scales
        rows = self.kept["hidden_states"].shape[-2]
        if layout == SfLayout.layout_column_major:
            assert scales.stride()[-2:] == (1, -(-rows // 4) * 4) or columns == 1
            return scales
        matrices = scales.view(-1, scales.shape[-1])
        linear = [formats.read_scales(it, rows, columns, layout) for it in matrices]
        return torch.cat(linear).view(scales.dtype)

    def _verify_rows(self, origins, slots):
        values, scales = self._wire_rows()
        assert_same_bits(_pick(self.kept["hidden_states"], slots), _pick(values, origins), "rows")
        if scales is None:
            assert self.kept["hidden_states_scale"] is None
            return None
        received = self._received_scales(scales.shape[1])
        assert_same_bits(_pick(received, slots), _pick(scales, origins), "scales")
        return received

    def _verify_dispatch(self):
        data, kept, round = self.data, self.kept, self.round
        origins, slots = self._arrivals(data)
        assert kept["tokens_per_rank"] == self.rows
        self._verify_rows(origins, slots)
        ids = torch.full_like(data["ids"], self.backend.params.invalid_expert_id)
        ids[slots] = data["ids"][origins]
        if self.packs_rows:  # Picks of other ranks' experts may read as invalid.
            elsewhere = torch.zeros_like(ids, dtype=torch.bool)
            elsewhere[slots] = data["owners"][origins] != self.rank
            ids = torch.where(
                elsewhere & (kept["topk_ids"] == self.backend.params.invalid_expert_id),
                kept["topk_ids"],
                ids,
            )
        assert_same_bits(kept["topk_ids"], ids, "ids")
        if round.weights:
            weights = data["weights"].float() if self.packs_rows else data["weights"]
            assert_same_bits(kept["topk_weights"][slots], weights[origins], "weights")
        else:
            assert kept["topk_weights"] is None
        if round.stats:
            stats = data["stats"].clone()
            stats[
                [rank for rank in range(self.ranks) if round.active and rank not in round.active]
            ] = 0
            assert_same_bits(kept["eplb_gathered_stats"], stats, "statistics")

    def _verify_groups(self):
        origins, slots, picked, ends = self._groups(self.data)
        assert self.kept["expert_offsets"].tolist() == ends
        counts = [int((picked == expert).sum()) for expert in self.backend.local_experts]
        assert self.kept["expert_counts"].tolist() == counts
        scales = self._verify_rows(origins, slots)
        padding = [
            row
            for end, count in zip(ends, counts, strict=True)
            for row in range(end - -count % self.round.alignment, end)
        ]
        if self.round.stats:
            assert torch.equal(self.kept["eplb_gathered_stats"], self.data["stats"])
        for tensor in (self.kept["hidden_states"], scales):
            assert tensor is None or not raw(_pick(tensor, padding)).any(), "padding is not zero"

    def _partial(self, rank):
        """What `rank` adds to this rank's tokens, before it travels."""
        data, own = self.data, self.own
        if not self.round.alignment:
            return self._expert(data["base"][own], rank)
        total = torch.zeros_like(data["base"][own])
        for k in range(self.round.top_k):
            y = self._expert(data["base"][own], data["ids"][own, k, None].long())
            weighted = y.float() * (
                data["weights"][own, k, None].float() if "weights" in data else 1
            )
            total += torch.where(data["owners"][own, k, None] == rank, weighted, 0)
        return total.to(self.round.combine)

    def _verify_combine(self):
        round, owners = self.round, self.data["owners"][self.own]
        low_precision = getattr(self.backend.config, "use_low_precision_combine", False)
        total = torch.zeros_like(self.data["base"][self.own])
        sums = [total.clone() for _ in range(self.ranks // self.domain_size)]
        for rank in owners[owners >= 0].unique().tolist():
            partial = _through_wire(self._partial(rank), low_precision)
            is_picked = (owners == rank).any(1, keepdim=True)
            sums[rank // self.domain_size] += torch.where(is_picked, partial, 0)
        if len(sums) > 1:
            sums = [sum((it.to(round.combine) for it in sums), total)]
        expected = sums[0].to(round.combine)
        if round.output_format:
            expected, scales = _QUANTIZERS[round.output_format](expected)
            written = formats.read_scales(self.kept["output_scales"], *scales.shape, round.layout)
            assert_same_bits(written, scales.view(torch.uint8), "output scales")
        assert_same_bits(self.kept["output"], expected, "output")
