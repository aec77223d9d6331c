"""The Python function that runs a partitioned graph: compiled regions, and PyTorch's ops between them.

Invariant: a region writes into tensors that PyTorch allocated, with the strides that eager mode gives.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from tensmith import _native

from .cuda import CudaLauncher
from .launch import Launcher
from .mutation import written_in_place
from .partition import Partition, Region
from .scalars import conversions
from .symbols import as_function, expression
from .translate import Translation
from .weights import Weight

aten = torch.ops.aten

#: Compiles a region's model, given the typical value of each named size, and its GPU if it has one.
Compiler = Callable[[_native.Model, dict[str, int], torch.device | None], _native.Program]


def build_driver(
    module: GraphModule,
    partition: Partition,
    weights: Mapping[Node, Weight],
    mutated: Mapping[Node, Node],
    compiler: Compiler,
) -> Callable[..., Any]:
    """A function with the arguments and results of `module`, in which `weights` are constants.

    It may write the results in `mutated` over the inputs that they are the new values of.
    """
    driver = _Driver(partition, weights, compiler)
    for step in partition.steps:
        if isinstance(step, Node):
            driver.value(step)
        elif step.outputs:
            driver.add_region(step, written_in_place(partition, step, mutated))
    attributes = {
        node.target: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")
    }
    return GraphModule(attributes, driver.graph).forward


class _Driver:
    def __init__(self, partition: Partition, weights: Mapping[Node, Weight], compiler: Compiler) -> None:
        self.graph = torch.fx.Graph()
        self._partition, self._weights, self._compiler = partition, weights, compiler
        self._symbols = partition.symbols
        self._tracer = GraphAppendingTracer(self.graph)
        self._values: dict[Node, Any] = {}
        self._sizes: dict[sympy.Expr, Any] = {}

    def value(self, node: Node) -> Any:
        """The driver's node for `node`. One that floats is added when it is first needed."""
        if node not in self._values:
            if self._partition.is_known_size(node):
                self._values[node] = self._size(expression(node.meta["val"]))
            else:
                self._values[node] = copy = self.graph.node_copy(node, self.value)
                copy.meta = {}
                # PyTorch's kernels do not always give the strides that it inferred for them.
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    copy.target = aten.reshape.default
        return self._values[node]

    def add_region(self, region: Region, overwritable: Mapping[Node, Node]) -> None:
        translation = Translation(self._symbols, self._weights, self._partition.floating)
        for node in region.nodes:
            translation.lower(node)
            self._check_numbers(node)
        values = [node.meta["val"] for node in [*region.outputs, *region.nodes, *translation.inputs]]
        gpu = next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), None)
        in_place = {
            new: old for new, old in overwritable.items() if gpu is None and translation.overwrite(old, new)
        }
        outputs = [node for node in region.outputs if node not in in_place]
        for node in outputs:
            translation.output(node)
        sizes = translation.declare_sizes()
        program = self._compiler(translation.graph.builder.finish(), translation.dims.typical, gpu)
        read = [node for node in translation.inputs if node not in in_place.values()]
        names = [x.name for x in read] + list(sizes), [x.name for x in [*outputs, *in_place.values()]]
        launcher = Launcher(program, *names) if gpu is None else CudaLauncher(program, *names, gpu)
        inputs = [*map(self._tensor, read), *map(self._empty, sizes.values())]
        self._values |= {new: self.value(old) for new, old in in_place.items()}
        places = [*map(self._allocate, outputs), *map(self.value, in_place)]
        self.graph.call_function(launcher.launch, (inputs, places))
        for node in outputs:
            if node in self._partition.slices and not self._symbols.is_dense(node.meta["val"]):
                self._values[node] = self.graph.call_method(
                    "copy_", (self._strided(node), self._values[node])
                )

    def _check_numbers(self, node: Node) -> None:
        for number, conversion in conversions(node):
            if isinstance(number, Node):
                self.graph.call_function(conversion.check, (self.value(number),))
            elif not conversion.accepts(number):
                self.graph.call_function(conversion.check, (number,))

    def _empty(self, size: sympy.Expr) -> Node:
        keywords: dict[str, Any] = {"dtype": torch.uint8, "device": "cpu"}
        return self.graph.call_function(torch.empty, (self._size(size), 0), keywords)

    def _tensor(self, node: Node) -> Any:
        value = node.meta["val"]
        if isinstance(value, torch.Tensor):
            return self.value(node)
        dtype = torch.float64 if isinstance(value, torch.SymFloat) else torch.bool
        return self.graph.call_function(
            torch.scalar_tensor, (self.value(node),), {"dtype": dtype, "device": "cpu"}
        )

    def _allocate(self, node: Node) -> Node:
        """Makes the tensor for `node`, and returns the view of it whose axes are in memory order."""
        value = node.meta["val"]
        order = self._symbols.memory_order(value)
        if self._symbols.is_dense(value):
            tensor = self._strided(node)
        else:
            shape = [self._size(expression(size)) for size in value.shape]
            keywords = {"dtype": value.dtype, "device": value.device}
            tensor = self.graph.call_function(torch.empty_permuted, (shape, order), keywords)
        self._values[node] = tensor
        return tensor if order == sorted(order) else self.graph.call_method("permute", (tensor, order))

    def _strided(self, node: Node) -> Node:
        """An empty tensor with the strides that eager mode gives `node`."""
        value = node.meta["val"]
        shape, strides = (
            [self._size(expression(x)) for x in sizes] for sizes in (value.shape, value.stride())
        )
        keywords = {"dtype": value.dtype, "device": value.device}
        return self.graph.call_function(torch.empty_strided, (shape, strides), keywords)

    def _size(self, size: sympy.Expr) -> Any:
        if size.is_Integer:
            return int(size)
        if size not in self._sizes:
            self._sizes[size] = self._evaluate(size).node
        return self._sizes[size]

    def _evaluate(self, size: sympy.Expr) -> Any:
        if size.is_Symbol:
            source = self._symbols.sources[size]
            read = source.read(Proxy(self.value(source.node), self._tracer))
            return read if (source.scale, source.shift) == (1, 0) else (read - source.shift) // source.scale
        symbols = sorted(size.free_symbols, key=str)
        value = self.graph.call_function(as_function(size, symbols), tuple(map(self._size, symbols)))
        return Proxy(value, self._tracer)
