"""The set of active ranks changes while rounds are in flight, with no barrier from the caller."""

import random
import time

import pytest
import torch
from variants import PROTOCOLS, create, every

from ep_backends import MoEEpCommParams
from mnnvl_memory.local import run_ranks

PARAMS = MoEEpCommParams(3, 3, 2, 64)
EVERYONE = (0, 1, 2)
both_ways = pytest.mark.parametrize("by_argument", [False, True], ids=["set", "argument"])


class Layer:
    """Round n sends one token of n + 1 to all three experts. Expert e multiplies by e + 1."""

    def __init__(self, context, backend, by_argument, rounds):
        self.backend, self.by_argument, self.rank = backend, by_argument, context.rank
        like = {"dtype": torch.bfloat16, "device": context.device}
        self.tokens = torch.arange(1, rounds + 1, **like).view(-1, 1, 1).repeat(1, 1, 64)
        self.ids = torch.tensor([EVERYONE], dtype=torch.int32, device=context.device)
        self.outputs = torch.zeros_like(self.tokens)
        self.partials = torch.zeros(6, 64, **like).mul_(2)
        context.synchronize()

    def run(self, index, active, *, late_before_combine=0.0, late_before_wait=None):
        options = {}
        if self.by_argument:
            options["active_rank_mask"] = self.backend.active_rank_mask(active)
        else:
            self.backend.set_active_ranks(active)
        received = self.backend.dispatch(self.tokens[index], self.ids, **options)
        time.sleep(late_before_combine)
        torch.mul(received.hidden_states, self.rank + 1, out=self.partials)
        wait = late_before_wait is None
        self.backend.combine(self.partials, output=self.outputs[index], wait=wait, **options)
        if not wait:
            time.sleep(late_before_wait)
            self.backend.wait()


def sums_of(variant, device, by_argument, rounds, script):
    def on_rank(context):
        with create(context, variant, PARAMS, enable_rank_mask=by_argument) as backend:
            layer = Layer(context, backend, by_argument, rounds)
            script(layer)
            context.synchronize()
            backend.check()
            outputs = layer.outputs.cpu()
            assert (outputs == outputs[:, :, :1]).all()
            return outputs[:, 0, 0].tolist()

    return run_ranks(on_rank, 3, device=device)


@every(PROTOCOLS)
@both_ways
def test_a_rank_returns_while_the_others_are_still_in_a_round_without_it(
    variant, device, by_argument
):
    def script(layer):
        if layer.rank < 2:
            time.sleep(0.3)
            layer.run(0, (0, 1))
        layer.run(1, EVERYONE)

    assert sums_of(variant, device, by_argument, 2, script) == [[3, 12], [3, 12], [0, 12]]


@every(PROTOCOLS)
@both_ways
def test_a_rank_is_dropped_while_it_still_waits_for_its_last_combine(variant, device, by_argument):
    def script(layer):
        layer.run(0, EVERYONE, late_before_wait=0.3 if layer.rank == 2 else None)
        if layer.rank < 2:
            for index in (1, 2, 3):
                layer.run(index, (0, 1))

    stayers = [6, 6, 9, 12]
    assert sums_of(variant, device, by_argument, 4, script) == [stayers, stayers, [6, 0, 0, 0]]


@every(PROTOCOLS)
@both_ways
def test_any_schedule_with_anyone_late(variant, device, by_argument):
    draw = random.Random(12)
    # Whoever is left out of a round runs one alone, or none.
    schedule = [sorted(draw.sample(EVERYONE, draw.randint(1, 3))) for _ in range(40)]

    def group_of(rank, index):
        return schedule[index] if rank in schedule[index] else [rank] * (index % 2)

    def script(layer):
        delays = random.Random(layer.rank)
        for index in range(len(schedule)):
            if group := group_of(layer.rank, index):
                time.sleep(delays.choice([0, 0, 0.01]))
                layer.run(
                    index,
                    group,
                    late_before_combine=delays.choice([0, 0, 0.01]),
                    late_before_wait=delays.choice([None, 0, 0.01]),
                )

    assert sums_of(variant, device, by_argument, len(schedule), script) == [
        [(index + 1) * sum(it + 1 for it in group_of(rank, index)) for index in range(40)]
        for rank in EVERYONE
    ]
