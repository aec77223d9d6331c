"""tensmith as an `onnx.backend.base.Backend`. The module itself can be given to the standard's runner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from .errors import Error, InputError
from .options import Options
from .program import Program, compile


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, program: Program, required: list[str], optional: list[str]) -> None:
        self.program, self._required, self._optional = program, required, optional
        self._outputs = base.namedtupledict("Outputs", [info.name for info in program.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes one array, a mapping, or a list: first the inputs that have no initializer, then the rest."""
        if not isinstance(inputs, Mapping):
            arrays, names = (
                inputs if isinstance(inputs, list | tuple) else [inputs],
                self._required + self._optional,
            )
            if len(arrays) > len(names):
                raise InputError(f"{len(arrays)} inputs were given, and the model takes {len(names)}")
            inputs = dict(zip(names, arrays, strict=False))
        results = self.program.run(inputs)
        return self._outputs(*(results[info.name] for info in self.program.outputs))


class Backend(base.Backend):
    """It passes on the options of `tensmith.compile`. The runner adds other keywords, such as tolerances."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        options: Any = {name: value for name, value in kwargs.items() if name in Options.__annotations__}
        program = compile(model, device=device.lower(), **options)
        defaults = {tensor.name for tensor in model.graph.initializer}
        names = [value.name for value in model.graph.input]
        return BackendRep(
            program, [x for x in names if x not in defaults], [x for x in names if x in defaults]
        )

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except NotImplementedError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        graph = helper.make_graph(
            [node],
            "node",
            declared,
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            compile(b"fn main(x: f32[1]) { return neg(x) }", device=device.lower())
        except Error:
            return False
        return True


prepare = Backend.prepare
is_compatible = Backend.is_compatible
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
