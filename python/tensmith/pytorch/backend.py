"""The function that Dynamo calls with each graph that it captures.

Invariant: compiling starts at a graph's first call, when tracing is over. So it cannot add a guard,
and a backward graph that never runs costs nothing.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node

from tensmith import _native
from tensmith.errors import FallbackWarning, OptionsError, UnsupportedError
from tensmith.explanation import Explanation
from tensmith.options import Options, check_names, portable

from .cuda import options_for, tf32_options
from .decompositions import decompositions, training_decompositions
from .driver import build_driver
from .freezing import Driver, Frozen, freezable_inputs
from .mutation import mutated_inputs
from .partition import Partition
from .saving import split_passes
from .tracing import faithful_tracing, keep_masks_exact
from .weights import Weight

# Inductor's modes choose how hard it tries and how it launches, and never what a program computes.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# A region holds nothing from call to call.
_PROGRAM_OPTIONS = [name for name in Options.__annotations__ if name not in ("carry", "capacity")]

aten = torch.ops.aten
# The ops that PyTorch's TF32 settings apply to.
_PRODUCTS = (
    aten.mm.default,
    aten.bmm.default,
    aten.addmm.default,
    aten.baddbmm.default,
    aten.addbmm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph for `torch.compile`.

    `options` takes those of `tensmith.compile`, and `freeze` and `fallback`. The `max-autotune` modes
    set `tune`, and the others compile alike.
    """
    if mode is not None and mode not in _MODES:
        raise OptionsError(f"there is no mode named `{mode}`\nhelp: use {', '.join(_MODES)}")
    options = dict(options or {})
    if mode is not None and mode.startswith("max-autotune"):
        options.setdefault("tune", True)
    check_names(options, ["freeze", "fallback", *_PROGRAM_OPTIONS])
    freeze = options.pop("freeze", False)
    fallback = options.pop("fallback", True)
    settings = _Settings(portable(options), fallback)

    def compile_live(aten_module: GraphModule, _: object) -> _CompiledGraph:
        return _CompiledGraph(aten_module, settings, {}, {})

    def compile_inference(aten_module: GraphModule, _: object) -> _CompiledGraph:
        frozen = freezable_inputs(aten_module) if freeze else {}
        # Another device holds state in memory of its own.
        mutated = mutated_inputs(aten_module) if settings.options.get("device", ["cpu"]) == ["cpu"] else {}
        return _CompiledGraph(aten_module, settings, frozen, mutated)

    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs)
    compile_aten = aot_autograd(
        fw_compiler=compile_live,
        inference_compiler=compile_inference,
        decompositions=training_decompositions() if trains else decompositions(),
        partition_fn=split_passes,
    )
    keep_masks_exact(module)
    with faithful_tracing():
        return compile_aten(module, example_inputs)


@dataclass
class Record:
    """What the back end compiled during `record()`."""

    #: One for each compiled region, in order.
    regions: list[Explanation] = field(default_factory=list)
    #: The ops that were left to PyTorch, each with the reason.
    fallbacks: dict[str, str] = field(default_factory=dict)


_records: list[Record] = []


@contextlib.contextmanager
def record() -> Iterator[Record]:
    """Collects what is compiled inside the `with` block, on any thread."""
    _records.append(current := Record())
    try:
        yield current
    finally:
        _records[:] = [other for other in _records if other is not current]


@dataclass(frozen=True)
class _Settings:
    options: dict[str, Any]
    fallback: bool


class _CompiledGraph:
    def __init__(
        self,
        module: GraphModule,
        settings: _Settings,
        frozen_inputs: dict[int, Node],
        mutated: dict[Node, Node],
    ) -> None:
        self._module, self._settings, self._frozen_inputs = module, settings, frozen_inputs
        self._mutated = mutated
        self._follows_tf32 = settings.options.get("numerics") != "exact" and _may_use_tf32(module.graph)
        # By the TF32 options. Dynamo does not guard cuDNN's, so each call looks.
        self._forms: dict[tuple[str, ...], Frozen] = {}
        self._lock = threading.Lock()
        # Makes AOTAutograd pass the arguments as one list. Its wrappers copy only an instance's attributes.
        self._boxed_call = True

    def __call__(self, arguments: list[Any]) -> Any:
        tf32 = tf32_options() if self._follows_tf32 else ()
        with self._lock:
            if tf32 not in self._forms:
                self._forms[tf32] = Frozen(self._frozen_inputs, functools.partial(self._build, tf32))
            driver = self._forms[tf32].driver(arguments)
        return driver(*arguments)

    def _build(self, tf32: Sequence[str], parameters: Mapping[Node, Weight]) -> Driver:
        compiler = functools.partial(self._compile, tf32)
        weights = {**self._constants, **parameters}
        return build_driver(self._module, self._partition, weights, self._mutated, compiler)

    @functools.cached_property
    def _constants(self) -> dict[Node, Weight]:
        values = {
            node: getattr(self._module, node.target) for node in self._module.graph.find_nodes(op="get_attr")
        }
        return {node: Weight(value) for node, value in values.items() if isinstance(value, torch.Tensor)}

    @functools.cached_property
    def _partition(self) -> Partition:
        partition = Partition(self._module.graph, self._constants)
        reasons = {str(node.target): reason for node, reason in partition.unsupported.items()}
        for current in _records:
            current.fallbacks |= reasons
        if reasons:
            listed = "".join(f"\n  {op}: {reason}" for op, reason in sorted(reasons.items()))
            if not self._settings.fallback:
                raise UnsupportedError(f"tensmith cannot compile these ops:{listed}\nhelp: allow `fallback`")
            warnings.warn(f"tensmith leaves these ops to PyTorch:{listed}", FallbackWarning, stacklevel=2)
        return partition

    def _compile(
        self,
        tf32: Sequence[str],
        model: _native.Model,
        typical_dims: dict[str, int],
        gpu: torch.device | None,
    ) -> _native.Program:
        options: dict[str, Any] = {"typical_dims": typical_dims} | self._settings.options
        if gpu is not None:
            options = options_for(gpu, dict.fromkeys(tf32, True) | options)
        options["threads"] = _pool(options.get("threads") or torch.get_num_threads(), os.getpid())
        program = _native.compile(model, options)
        for note in program.notes():
            warnings.warn(f"tensmith: {note}", FallbackWarning, stacklevel=2)
        for current in _records:
            current.regions.append(Explanation(program.explain()))
        return program


def _may_use_tf32(graph: torch.fx.Graph) -> bool:
    operands = (x for node in graph.nodes if node.target in _PRODUCTS for x in node.all_input_nodes)
    values = (operand.meta.get("val") for operand in operands)
    return any(isinstance(x, torch.Tensor) and x.is_cuda and x.dtype == torch.float32 for x in values)


@functools.cache
def _pool(threads: int, _process: int) -> _native.ThreadPool:
    """The pool that a process's regions share. A forked child inherits no threads, so it starts its own."""
    return _native.ThreadPool(threads)
