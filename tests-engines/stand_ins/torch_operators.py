"""The compiled operators of vLLM that the test's model needs, in torch.

None waits for the GPU, so graphs can capture them. The others are only declared, and raise.
"""

import torch
from torch.nn.functional import silu

FP8_LIMIT = 448
_LIBRARIES = []  # torch forgets a library's operators with it.


def declare(signatures):
    """`signatures` has a list for each of vLLM's namespaces."""
    limit = "get_max_shared_memory_per_block_device_attribute(int device_id) -> int"
    for space, schemas in (signatures | {"_C_cuda_utils": [limit]}).items():
        _LIBRARIES.append(library := torch.library.Library(space, "FRAGMENT"))
        for name, schema in {it.partition("(")[0].strip(): it for it in schemas}.items():
            library.define(schema)
            if function := vars(Operators).get(name):
                takes_tensors = "Tensor" in schema.partition("->")[0]
                for key in ("CPU", "CUDA") if takes_tensors else ("CompositeExplicitAutograd",):
                    library.impl(name, function, key)


def _seen_from_the_gpu(tensor, owner):
    """The same address as a CUDA tensor, which keeps only `owner` alive."""
    device = torch.device("cuda", 0)
    result = torch.empty(0, dtype=tensor.dtype, device=device)
    if not tensor.numel():
        return result.view(tensor.shape)
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    alias.owner = owner
    return result.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _swiglu(x):
    width = x.shape[-1] // 2
    return silu(x[..., :width]) * x[..., width:]


def _quantize(x, values, scales, group, least=1e-10):
    groups = x.float().reshape(*x.shape[:-1], x.shape[-1] // group, group)
    scale = groups.abs().amax(-1, keepdim=True).clamp_min(least) / FP8_LIMIT
    values.copy_((groups / scale).clamp(-FP8_LIMIT, FP8_LIMIT).view(x.shape).to(values.dtype))
    scales.copy_(scale.view(scales.shape))


def _local_experts(ids, expert_map):
    """-1 for padding, and for the experts of other ranks."""
    if expert_map is None:
        return ids
    inside = ids.clamp(0, len(expert_map) - 1)
    return expert_map[inside.long()].masked_fill(inside != ids, -1)


class Operators:
    def _unsupported(capability):
        return False

    cutlass_group_gemm_supported = cutlass_scaled_mm_supports_block_fp8 = _unsupported
    cutlass_scaled_mm_supports_fp4 = cutlass_scaled_mm_supports_fp8 = _unsupported

    def get_max_shared_memory_per_block_device_attribute(device):
        return torch.cuda.get_device_properties(0).shared_memory_per_block_optin

    def get_cuda_view_from_cpu_tensor(tensor):
        pinned = tensor.pin_memory()  # It is the tensor itself, if that is pinned.
        return _seen_from_the_gpu(pinned, owner=pinned)

    def weak_ref_tensor(tensor):
        return _seen_from_the_gpu(tensor, owner=None) if tensor.is_cuda else tensor.detach()

    def vocab_parallel_embedding(output, ids, table, start, end, padding, added_start, added_end):
        assert added_start == added_end
        inside = ids.clamp(start, end - 1)
        output.copy_(table[(inside - start).long()].masked_fill((inside != ids)[:, None], 0))

    def rms_norm(output, x, gamma, epsilon):
        wide = x.float()
        output.copy_(wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt())
        if gamma is not None:
            output.mul_(gamma)

    def fused_add_rms_norm(x, residual, gamma, epsilon):
        Operators.rms_norm(x, residual.add_(x), gamma, epsilon)

    def rotary_embedding_out(positions, query, key, new_query, new_key, head, table, is_neox):
        assert is_neox
        assert table.shape[1] == head
        cos, sin = table[positions.view(-1)].float().view(-1, 1, 2, head // 2).unbind(2)
        for old, new in [(query, new_query)] + [(key, new_key)] * (key is not None):
            low, high = old.float().reshape(len(cos), -1, 2, head // 2).unbind(2)
            turned = torch.stack([low * cos - high * sin, low * sin + high * cos], 2)
            new.copy_(turned.view(new.shape))

    def rotary_embedding(positions, query, key, head, table, is_neox, offset=0, inverse=False):
        assert (offset, inverse) == (0, False)
        Operators.rotary_embedding_out(positions, query, key, query, key, head, table, is_neox)

    def silu_and_mul(output, x):
        output.copy_(_swiglu(x))

    def masked_moe_activation(output, x, counts, activation, *constants):
        assert activation == "silu"
        output.copy_(_swiglu(x))

    def silu_and_mul_per_block_quant(values, x, scales, group, bound=None, is_transposed=False):
        _quantize(_swiglu(x.float()), values, scales, group)

    def per_token_group_fp8_quant(x, values, scales, group, least, low, high, is_e8m0, *layout):
        assert not is_e8m0
        _quantize(x, values, scales, group, least)

    def topk_softmax(weights, ids, sources, logits, renormalize, bias=None, is_padding=None):
        assert renormalize
        assert bias is None
        best = logits.float().nan_to_num(0, 0, 0).topk(ids.shape[1])  # Padding may hold NaN.
        weights.copy_(best.values.softmax(1))
        ids.copy_(best.indices)
        if is_padding is not None:
            ids.masked_fill_(is_padding[: len(ids)].bool().unsqueeze(1), -1)

    def moe_sum(picks, output, ids=None, expert_map=None):
        if ids is not None:
            picks = picks.masked_fill(_local_experts(ids, expert_map).unsqueeze(2) < 0, 0)
        output.copy_(picks.sum(1, dtype=torch.float32))

    def moe_align_block_size(ids, experts, block, order, owners, total, expert_map, scatter=None):
        """Lists the picks by expert, and pads each expert's to whole blocks with `ids.numel()`."""
        assert scatter is None
        picks, places = ids.numel(), torch.arange(len(order), device=ids.device)
        numbers = torch.arange(experts, device=ids.device)
        is_its = _local_experts(ids.flatten(), expert_map) == numbers.unsqueeze(1)
        counts = is_its.sum(1)
        padded = (counts + block - 1) // block * block
        total.copy_(padded.sum(0, keepdim=True))
        # Count every expert's picks from its first place. A place holds the pick that passes it.
        reached = (padded.cumsum(0) - padded).unsqueeze(1) + is_its.cumsum(1)
        found = torch.searchsorted(reached.flatten(), places, right=True)
        expert, pick = (found // picks).clamp_max(experts - 1), found % picks
        is_real = is_its[expert, pick] & (reached[expert, pick] == places + 1)
        order.copy_(pick.masked_fill(~is_real, picks))
        firsts = expert.masked_fill(~is_real, -1)[::block]
        owners.fill_(-1)[: len(firsts)] = firsts[: len(owners)]
