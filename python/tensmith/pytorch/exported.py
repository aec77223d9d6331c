"""A `torch.export` program as a model of `tensmith.compile`.

Invariant: the program compiles whole or not at all, and has its own copy of the parameters.
"""

from __future__ import annotations

import collections
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia, _is_cia_op
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensmith.errors import InputError, ModelError, UnsupportedError
from tensmith.source import Source

from .decompositions import decompositions
from .partition import Partition, Region
from .scalars import conversions
from .symbols import as_function, expression
from .tracing import faithful_tracing
from .translate import Translation
from .weights import Weight

aten = torch.ops.aten

_LARGEST_SIZE = 1 << 48
# Tracing takes each dynamic size to be at least this, but an exported program runs on a size of 1 too.
_LEAST_TRACED_SIZE = 2

_Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class _Exported(Source):
    program: ExportedProgram
    #: Those of the inputs that runs pass.
    ranks: Mapping[str, int]
    #: The sizes that are no input's axis, by the name of the empty input that carries each.
    derived: Mapping[str, Callable[[_Shapes], int]]
    guards: Callable[[_Shapes], None] | None

    def hidden_inputs(self) -> list[str]:
        return list(self.derived)

    def complete(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.derived and self.guards is None:
            return inputs
        shapes = {name: tuple(np.shape(inputs[name])) for name in self.ranks if name in inputs}
        # The run itself says what is missing or of the wrong rank.
        if {name: len(shape) for name, shape in shapes.items()} != self.ranks:
            return inputs
        if self.guards is not None:
            self.guards(shapes)
        sizes = {name: np.empty((max(size(shapes), 0), 0), np.uint8) for name, size in self.derived.items()}
        return {**inputs, **sizes}

    def __reduce__(self) -> tuple[Any, ...]:
        saved = io.BytesIO()
        torch.export.save(self.program, saved)
        return _load_saved, (saved.getvalue(),)


def _load_saved(saved: bytes) -> Source:
    return _translated(torch.export.load(io.BytesIO(saved)))


def load_exported(original: ExportedProgram) -> Source:
    with faithful_tracing():
        program = original.run_decompositions(_composites() | decompositions())
    # These tables are the new program's own, but their tensors are still the module's.
    for table in (program.state_dict, program.constants):
        _copy_tensors(table)
    return _translated(program)


def _translated(program: ExportedProgram) -> Source:
    """`program` has been decomposed."""
    _check_signature(program)
    weights = _weights(program)
    partition = Partition(program.graph, weights)
    _check_ops(partition)

    translation = Translation(partition.symbols, weights, partition.floating)
    given = [node for node in program.graph.find_nodes(op="placeholder") if _is_input(node, weights)]
    _name_sizes(translation, program, given)
    for node in given:
        translation.value(node)
    for step in partition.steps:
        for node in step.nodes if isinstance(step, Region) else []:
            translation.lower(node)
            _check_numbers(node)
    for name, result in _results(program):
        value = translation.value(result) if isinstance(result, Node) else result
        dtype = getattr(value, "dtype", torch.float64 if isinstance(value, float) else torch.int64)
        translation.graph.builder.output(name, translation.graph.operand(value, dtype).handle)
    sizes = translation.declare_sizes()
    if stray := [node.name for node in translation.inputs if node not in given]:
        raise UnsupportedError(f"tensmith cannot compute `{stray[0]}`\nhelp: use `torch.compile`")

    return _Exported(
        translation.graph.builder.finish(),
        "",
        typical_dims=translation.dims.typical,
        program=program,
        ranks={node.name: node.meta["val"].ndim for node in given},
        derived={name: _from_shapes(size, given) for name, size in sizes.items()},
        guards=_guards(program, weights),
    )


def _composites() -> dict[Any, Callable[..., Any]]:
    """An export keeps ops such as `linear` and `conv2d` whole, which `torch.compile` always takes apart."""
    return {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops() if _is_cia_op(op)}


def _copy_tensors(table: dict[str, Any]) -> None:
    """Tied parameters stay one tensor."""
    copies: dict[int, torch.Tensor] = {}
    for name, value in list(table.items()):
        if isinstance(value, torch.Tensor):
            if id(value) not in copies:
                copy = value.detach().clone()
                is_parameter = isinstance(value, torch.nn.Parameter)
                copies[id(value)] = torch.nn.Parameter(copy, value.requires_grad) if is_parameter else copy
            table[name] = copies[id(value)]


def _is_input(node: Node, weights: Mapping[Node, Weight]) -> bool:
    """Arguments that are not tensors were fixed by the export."""
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise UnsupportedError(f"the input `{node.name}` is a dynamic number\nhelp: pass it as a tensor")
    return isinstance(value, torch.Tensor) and node not in weights


def _check_signature(program: ExportedProgram) -> None:
    for output in program.graph_signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            raise UnsupportedError(
                f"the program writes to `{output.target or output.arg.name}`\n"
                "help: export the module in `eval()` mode, or use `torch.compile`"
            )


def _weights(program: ExportedProgram) -> dict[Node, Weight]:
    tensors = {**program.state_dict, **program.constants}
    nodes = program.graph.find_nodes(op="placeholder")
    by_tensor: dict[int, Weight] = {}
    weights = {}
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            tensor = tensors.get(spec.target or "")
            if not isinstance(tensor, torch.Tensor):
                raise UnsupportedError(f"`{node.name}` is not a tensor\nhelp: use `torch.compile`")
            weights[node] = by_tensor.setdefault(id(tensor), Weight(tensor))
    return weights


def _check_ops(partition: Partition) -> None:
    # An op with no result is a check, and only those on what the types already say may be dropped.
    checks = [
        step
        for step in partition.steps
        if isinstance(step, Node) and step.op == "call_function" and step.meta.get("val") is None
    ]
    reasons = {str(node.target): "it checks data" for node in checks if not _checks_types(node)}
    reasons |= {str(node.target): reason for node, reason in partition.unsupported.items()}
    if reasons:
        listed = "".join(f"\n  {op}: {reason}" for op, reason in sorted(reasons.items()))
        raise UnsupportedError(
            f"tensmith cannot compile these ops:{listed}\nhelp: `torch.compile` leaves them to PyTorch"
        )


def _checks_types(node: Node) -> bool:
    return node.target is aten._assert_tensor_metadata.default


def _check_numbers(node: Node) -> None:
    for number, conversion in conversions(node):
        if not isinstance(number, Node) and not conversion.accepts(number):
            raise ModelError(f"{conversion.argument} is {number}, which does not fit {conversion.dtype}")


def _name_sizes(translation: Translation, program: ExportedProgram, given: list[Node]) -> None:
    """Names each symbol after the first axis that it is, and gives it the range of the export."""
    for node in given:
        for axis, size in enumerate(node.meta["val"].shape):
            symbol = expression(size)
            if symbol.is_Symbol and symbol in program.range_constraints:
                limits = program.range_constraints[symbol]
                least = int(limits.lower) if limits.lower > _LEAST_TRACED_SIZE else 1
                greatest = int(min(limits.upper, _LARGEST_SIZE))
                translation.dims.declare(symbol, f"{node.name}_{axis}", least, greatest)


def _results(program: ExportedProgram) -> list[tuple[str, Any]]:
    """Each by its path in what the module returns, such as `logits` or `output_0`. `None` is left out."""
    (results,) = program.graph.output_node().args
    assert isinstance(results, tuple | list)
    returned = pytree.tree_unflatten(range(len(results)), program.call_spec.out_spec)
    uses: collections.Counter[str] = collections.Counter()
    named = []
    for path, position in pytree.tree_leaves_with_path(returned):
        keys = [getattr(key, "key", getattr(key, "name", getattr(key, "idx", key))) for key in path]
        name = "_".join(map(str, keys if keys and isinstance(keys[0], str) else ["output", *keys]))
        uses[name] += 1
        if results[position] is not None:
            named.append((name if uses[name] == 1 else f"{name}_{position}", results[position]))
    return named


def _from_shapes(size: sympy.Expr, given: list[Node]) -> Callable[[_Shapes], int]:
    """Computes `size` from the shapes of the inputs. An axis is a symbol, scaled and shifted."""
    axes = {}
    for node in given:
        for axis, length in enumerate(node.meta["val"].shape):
            if isinstance(length, torch.SymInt):
                shift, term = length.node.expr.as_coeff_Add()
                scale, symbol = term.as_coeff_Mul()
                axes[symbol] = (node.name, axis, int(scale), int(shift))
    symbols = sorted(size.free_symbols, key=str)
    if not all(symbol in axes for symbol in symbols):
        raise UnsupportedError(f"the size {size} cannot be worked out from the shapes of the inputs")
    function, sources = as_function(size, symbols), [axes[symbol] for symbol in symbols]
    return lambda shapes: function(*((shapes[x][axis] - shift) // scale for x, axis, scale, shift in sources))


def _guards(program: ExportedProgram, weights: Mapping[Node, Weight]) -> Callable[[_Shapes], None] | None:
    """Checks what the traced code assumed of the sizes beyond their ranges, such as that one is even."""
    if not program._guards_code:
        return None
    check = getattr(program.module(), "_guards_fn", None)
    if check is None:
        raise UnsupportedError("the program has guards, but no example inputs\nhelp: keep `example_inputs`")
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node not in weights]

    def test(shapes: _Shapes) -> None:
        stand_ins = [
            torch.empty(shapes[node.name], device="meta") if node.name in shapes else node.meta.get("val")
            for node in nodes
        ]
        try:
            check(*stand_ins)
        except AssertionError as failure:
            raise InputError(f"the program was not exported for these shapes: {failure}") from None

    return test
