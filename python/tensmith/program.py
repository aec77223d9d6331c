"""Compiled programs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from .arrays import lend_input, lend_output, to_numpy
from .errors import FallbackWarning
from .explanation import Explanation
from .migration import FORMAT, migrated
from .options import Options, portable
from .source import ModelLike, Source, load

if TYPE_CHECKING:
    from typing_extensions import Unpack


def compile(
    model: ModelLike,
    *,
    outputs: str | Sequence[str] | None = None,
    map_weights: bool = False,
    **options: Unpack[Options],
) -> Program:
    """Compiles an ONNX model, a `.tir` program or a `torch.export` program.

    A file is given as a path, as `hf:OWNER/REPO/FILE` or as its bytes, and an ONNX model also as a
    `ModelProto`. `outputs` names the only ones to compute, which may be interior values of an ONNX model.

    The program does not depend on the model's files, unless `map_weights` maps them. That starts sooner,
    but a write to them while the program lives then gives wrong results, or ends the process.
    """
    selected = None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
    return Program(load(model, map_weights=map_weights), portable(options), FORMAT, selected)


class ValueInfo(NamedTuple):
    """An input or an output. What an ONNX file leaves out is `None`."""

    name: str
    #: `f32`, `bf16`, `i64`, `bool` and so on.
    dtype: str | None
    #: A string is a size that each run chooses, or an expression in such sizes.
    shape: tuple[int | str, ...] | None


class Program:
    """A compiled model, from `tensmith.compile`. It runs at any size, from any number of threads.

    It pickles as its source and options, and is compiled again for the processor where it lands.
    """

    def __init__(
        self,
        source: Source,
        options: dict[str, Any],
        stored_format: int = 1,
        outputs: list[str] | None = None,
    ) -> None:
        self._source = source
        self._options = migrated(options, stored_format)
        self._selected = outputs
        model = source.model if outputs is None else source.model.select_outputs(outputs)
        self._native = _native.compile(model, {"typical_dims": dict(source.typical_dims)} | self._options)
        for note in self._native.notes():
            warnings.warn(f"tensmith: {note}", FallbackWarning, stacklevel=3)

    @property
    def inputs(self) -> list[ValueInfo]:
        """What a run takes."""
        hidden = self._source.hidden_inputs()
        return [info for info in _described(self._native.inputs()) if info.name not in hidden]

    @property
    def outputs(self) -> list[ValueInfo]:
        """What a run gives."""
        return _described(self._native.outputs())

    @property
    def metadata(self) -> dict[str, str]:
        """An ONNX model's `producer`, `ir_version`, `opset` and the like, then its own properties."""
        return dict(self._source.model.metadata())

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> dict[str, Any]:
        """Runs on numpy arrays, or on anything with `__dlpack__`, and returns a numpy array for each output.

        `out` gives row-major arrays to write some outputs to; they are returned in place of new ones.
        `dims` gives the named sizes that no input's shape sets. Other threads run meanwhile, and must
        not write to these arrays.
        """
        return self._run(self._native, inputs, out, dims)

    def instance(self) -> Instance:
        """A holder for what the program carries from run to run, such as one conversation's cache."""
        return Instance(self)

    def _run(
        self,
        runner: _native.Program | _native.Instance,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        dims: Mapping[str, int] | None,
    ) -> dict[str, Any]:
        places = [(name, lend_output(name, value)) for name, value in (out or {}).items()]
        made = runner.run(self._lent(inputs), places, list((dims or {}).items()))
        results = {name: to_numpy(tensor) for name, tensor in made}
        return (
            {info.name: (out if info.name in out else results)[info.name] for info in self.outputs}
            if out
            else results
        )

    def explain(self, inputs: Mapping[str, Any] | None = None) -> Explanation:
        """What the compiler did. `inputs` is needed only if the model's structure depends on them."""
        return Explanation(self._native.explain(None if inputs is None else self._lent(inputs)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._source, self._options, FORMAT, self._selected)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<tensmith.Program ({inputs}) -> ({outputs})>"

    def _lent(self, inputs: Mapping[str, Any]) -> list[tuple[str, object]]:
        if not hasattr(inputs, "items"):
            raise TypeError(f"inputs are a mapping from names to arrays, not {type(inputs).__name__}")
        return [(name, lend_input(name, value)) for name, value in self._source.complete(inputs).items()]


class Instance:
    """A program with state of its own, from `Program.instance`. Its runs take turns."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._native = program._native.instance()

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> dict[str, Any]:
        """As `Program.run`, without the inputs and the outputs that are carried."""
        return self._program._run(self._native, inputs, out, dims)

    def reset(self) -> None:
        """Starts again, with the state at zero and nothing in what grows."""
        self._native.reset()


def _described(values: list[tuple[str, str | None, list[int | _native.Dim] | None]]) -> list[ValueInfo]:
    return [
        ValueInfo(
            name, dtype, None if shape is None else tuple(x if isinstance(x, int) else str(x) for x in shape)
        )
        for name, dtype, shape in values
    ]
