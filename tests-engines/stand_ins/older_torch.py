"""What vLLM uses of torch 2.14 and torch 2.11 lacks."""

import operator
import os

from wrapt import when_imported

os.environ.update(VLLM_DISABLE_COMPILE_CACHE="1", VLLM_USE_AOT_COMPILE="0", VLLM_USE_LAYERNAME="0")


@when_imported("torch")
def supply_empty_host_cache(torch):
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)


@when_imported("vllm.model_executor.layers.fused_moe.experts.fused_batched_moe")
def avoid_stream_is_capturing(module):
    torch = module.torch
    module._is_capturing_or_compiling = lambda: (
        torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()
    )


@when_imported("torch.fx.passes.split_module")
def supply_tuple_return(module):
    original = module.split_module

    def split_module(*args, tuple_return=False, **kwargs):
        model = original(*args, **kwargs)
        if tuple_return:
            for call in [it for it in model.graph.nodes if it.op == "call_module"]:
                return_a_tuple(model.get_submodule(call.target), call)
            model.recompile()
        return model

    module.split_module = split_module


def return_a_tuple(piece, call):
    end = piece.graph.output_node()
    (value,) = end.args
    if isinstance(value, tuple | list):
        return
    end.update_arg(0, () if value is None else (value,))
    piece.recompile()
    if call.users:
        with call.graph.inserting_after(call):
            item = call.graph.call_function(operator.getitem, (call, 0))
        call.replace_all_uses_with(item, lambda user: user is not item)
