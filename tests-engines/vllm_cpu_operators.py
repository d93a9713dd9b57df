"""The operators of vLLM's CPU extension that a greedy MoE model needs, in torch.

vLLM's published wheel has only the CUDA extension. These know no drafts, windows or sampling. A
row's result does not depend on its batch, so two servers agree however they batch the requests.
"""

import itertools

import torch
from torch.nn.functional import linear as torch_linear
from torch.nn.functional import pad, scaled_dot_product_attention, silu

TILE_ROWS = 8


def linear(rows, weight, bias=None):
    """In tiles of one height, since torch chooses its kernel by the number of rows."""
    matrix = rows.flatten(0, -2)
    tiles = pad(matrix, (0, 0, 0, -len(matrix) % TILE_ROWS)).split(TILE_ROWS)
    products = torch.cat([torch_linear(tile, weight, bias) for tile in tiles])
    return products[: len(matrix)].view(*rows.shape[:-1], len(weight))


def run_experts(output, rows, gate_and_up, down, weights, ids, expert_map):
    """Unlike vLLM's CPU experts, this skips the experts of other ranks, and padding."""
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in ids.unique().tolist():
        if 0 <= expert < len(expert_map) and (local := int(expert_map[expert])) >= 0:
            tokens, picks = torch.where(ids == expert)
            gate, up = linear(rows[tokens], gate_and_up[local]).chunk(2, dim=1)
            result = linear(silu(gate) * up, down[local])
            total.index_add_(0, tokens, result * weights[tokens, picks, None].float())
    output.copy_(total)


def _requests(states, starts):
    """Each request's index in the runner's tables, and its slice of the batch."""
    spans = itertools.starmap(slice, itertools.pairwise(starts.tolist()))
    return zip(states.tolist(), spans, strict=False)


class Operators:
    """Stand-ins for the functions of these names in `vllm._cpu_ops`."""

    def cpu_prepack_moe_weight(weight, isa):
        return weight

    def cpu_attn_get_scheduler_metadata(**shape):
        return torch.empty(0)

    def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **scales):
        (tokens,) = torch.where(slots >= 0)
        blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
        key_cache[blocks, :, places] = key[tokens]
        value_cache[blocks, :, places] = value[tokens]

    def cpu_attention_with_kv_cache(
        *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
    ):
        for request, span in _requests(torch.arange(len(seq_lens)), query_start_loc):
            length = int(seq_lens[request])
            blocks = block_table[request, : -(-length // key_cache.shape[2])]
            keys, values = (
                cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].double()
                for cache in (key_cache, value_cache)
            )
            queries = query[span].transpose(0, 1).double()
            visible = torch.ones(queries.shape[1], length).tril(length - queries.shape[1]).bool()
            output[span] = scaled_dot_product_attention(
                queries, keys, values, visible, scale=options["scale"], enable_gqa=True
            ).transpose(0, 1)

    def gather_block_table_cpu(table, output, states, block_counts, padded_requests):
        for request, state in enumerate(states.tolist()):
            output[request, : block_counts[state]] = table[state, : block_counts[state]]

    def compute_slot_mapping_cpu(table, slots, states, starts, positions, size, enabled, padding):
        slots.fill_(padding)
        for state, span in _requests(states, starts) if enabled else ():
            slots[span] = table[state, positions[span] // size] * size + positions[span] % size

    def prepare_prefill_inputs_cpu(ids, lookahead, states, starts, tokens, prompt_lengths, done):
        for state, span in _requests(states, starts):
            if done[state] < prompt_lengths[state]:
                ids[span] = tokens[state, done[state] :][: span.stop - span.start]

    def prepare_pos_seq_lens_cpu(states, starts, done, positions, lengths):
        lengths.zero_()
        for request, (state, span) in enumerate(_requests(states, starts)):
            lengths[request] = done[state] + span.stop - span.start
            positions[span] = torch.arange(done[state], lengths[request])

    def combine_sampled_and_draft_tokens_cpu(ids, states, last, starts, lengths, prompts, *drafts):
        ends = starts[1 : len(states) + 1].long() - 1
        is_decoding = lengths[: len(states)] > prompts[states]
        ids[ends[is_decoding]] = last[states[is_decoding]].flatten().to(ids.dtype)
        return ends

    def gumbel_sample_cpu(logits, states, temperatures, *randomness):
        assert not temperatures[states].any(), "only greedy sampling has a stand-in"
        return logits.argmax(-1)

    def post_update_cpu(states, done, last, bins, sampled, counts, rejected, starts, tokens, sizes):
        for request, (state, span) in enumerate(_requests(states, starts)):
            done[state] += span.stop - span.start
            if counts[request]:
                last[state] = tokens[state, sizes[state]] = sampled[request, 0]
                sizes[state] += 1
