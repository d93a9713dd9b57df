"""Puts a sharded model's layers into the graphs that `generate` compiles for a static cache.

A layer is one operator there, with no meeting before it. The ranks meet once before each run of a
graph instead: after it has been compiled, and knowing which layers it holds.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ._layers import layers_in_graphs
from ._sharded import ShardedExperts


class CompiledCalls:
    """Stands in for transformers' `get_compiled_call`."""

    def __init__(self, model: Any, sharded: ShardedExperts) -> None:
        self._model, self._sharded = model, sharded
        self._config: dict[str, Any] | None = None
        self._compiled: Callable[..., Any] = model.__call__
        self._has_run = False

    def __call__(self, compile_config: Any = None) -> Callable[..., Any]:
        config = (compile_config or self._model._default_compile_config()).to_dict()
        if config != self._config:
            own = {"backend": partial(self._compile, config), "mode": None, "options": None}
            self._compiled = torch.compile(self._model.__call__, **config | own)
            self._config, self._has_run = config, False
        return self._run

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_run:  # Tracing takes long too.
            self._sharded._announce_compilation()
        self._has_run = self._sharded._is_in_compiled_call = True
        try:
            return self._compiled(*args, **kwargs)
        finally:
            self._sharded._is_in_compiled_call = False

    def _compile(
        self, config: dict[str, Any], graph: torch.fx.GraphModule, inputs: list[Any]
    ) -> Callable[..., Any]:
        sharded, operator = self._sharded, torch.ops.ep_backends.sharded_experts.default
        sharded._announce_compilation()
        held = [it.args[4:] for it in graph.graph.nodes if it.target == operator]
        indices = {it.build_name: index for index, it in enumerate(sharded._layers)}
        calls = tuple((indices[build], top_k) for build, top_k in held)
        layers = {build: sharded._layers[indices[build]] for build, _ in held}
        layers_in_graphs.update(layers)
        uncompiled = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        compiled = _compile_as(config, graph, inputs)

        def run(*args: Any) -> Any:
            # A layer that the meeting has built anew has other addresses than those captured. The
            # next call then fails its guard on the name, and is compiled again.
            is_current = all(it.build_name == build for build, it in layers.items())
            return (compiled if is_current else uncompiled)(*args)

        return (lambda *args: sharded._run_graph(calls, partial(run, *args))) if calls else compiled


def _compile_as(
    config: dict[str, Any], graph: torch.fx.GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    """As `torch.compile` would with these arguments."""
    from torch._dynamo import lookup_backend
    from torch._inductor import list_mode_options

    backend, mode, options = (config[it] for it in ("backend", "mode", "options"))
    keywords = {}
    if backend == "inductor":
        keywords["config_patches"] = list_mode_options(mode or "default") | (options or {})
    compiled: Callable[..., Any] = lookup_backend(backend)(graph, inputs, **keywords)
    return compiled
