"""Random programs, held to eager mode: values, dtypes, gradients and errors, at two sizes.

`TENSMITH_DIFFERENTIAL=100` runs a hundred times as many. A test's number is its seed.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import pytest
import torch
from harness import compiled
from random_programs import PARAMETERS, Case, Generator
from torch import Tensor

import tensmith

PROGRAMS = 4 * int(os.environ.get("TENSMITH_DIFFERENTIAL", "1"))
# By the number of calls. Tracing has a fixed cost, which the cases of a program share. With
# the symbols that a second call brings, each case costs five times as much.
CASES_IN_A_PROGRAM = {1: 14, 2: 5}
# Relative and absolute, for a result that was computed in this dtype. A sum may cancel.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# What eager mode says of bad data, as opposed to an op that does not exist for a dtype.
REFUSALS = ("overflow", "ZeroDivision", "out of bounds", "out of range", "Clamp m", "negative integer powers")

Program = Callable[[list[list[Any]]], list[Tensor]]


@pytest.mark.filterwarnings("ignore::tensmith.FallbackWarning")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_does_what_eager_mode_does(seed: int) -> None:
    generator = Generator(seed)
    calls = 2 if seed % 4 == 0 else 1
    with_gradients = seed % 3 == 2
    valid: list[Case] = []
    refused: list[Case] = []
    while len(valid) < CASES_IN_A_PROGRAM[calls]:
        case = generator.case(calls)
        *earlier, last = [_eager_error(case, arguments) for arguments in case.calls]
        if any(earlier) or _is_disputed(case, last):
            continue
        if any(words in last for words in REFUSALS):
            refused.append(case)
        elif not last and (not with_gradients or _has_gradient(case)):
            valid.append(case)

    print(*valid, sep="\n")
    faults = _differences(valid, with_gradients)
    faults += [f"{case}: no error" for case in refused[:2] if not _is_refused_at_last_call(case)]
    assert not faults, "\n".join(faults)


def _program(cases: Sequence[Case]) -> Program:
    lines = ["def program(arguments):", "    results = []"]
    for position, case in enumerate(cases):
        lines.append(f"    {', '.join(PARAMETERS)} = arguments[{position}]")
        lines.append(f"    results.append({case.expression})")
    lines.append("    return results")
    scope: dict[str, Any] = {"torch": torch, "F": torch.nn.functional, "math": math}
    exec("\n".join(lines), scope)
    return scope["program"]


def _eager_error(case: Case, arguments: list[Any]) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _program([case])([arguments])
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        return str(error)
    return ""


def _is_disputed(case: Case, error: str) -> bool:
    """Whether eager mode is no measure of the case, for a cause that is known."""
    expression = case.expression
    x, y, _, _, number, _ = case.calls[-1]
    if error:
        # Tracing makes a tensor of a bound that has changed, so no back end can tell that it was a number.
        return len(case.calls) > 1 and isinstance(number, float) and "clamp" in expression
    return (
        # Eager mode sums these in `bf16`.
        (x.dtype == torch.bfloat16 and "conv_transpose" in expression)
        # It rounds the weights of pixels too, which shows beside an integer's limit.
        or (x.dtype == torch.bfloat16 and "interpolate" in expression and not y.is_floating_point())
        # Its fused multiply-add has no product to overflow.
        or ("alpha=s" in expression and any(1e38 < abs(call[4]) < math.inf for call in case.calls))
        # PyTorch cannot trace these.
        or (x.dtype == torch.bool and ("<<" in expression or ">>" in expression))
    )


def _has_gradient(case: Case) -> bool:
    """Eager mode rounds the steps of a gradient in half floats, and so is no measure of one."""
    if case.calls[0][0].dtype not in (torch.float32, torch.float64):
        return False
    # Whether a sum that cancels is just over zero is a matter of rounding, and ReLU's gradient jumps there.
    if case.expression.endswith(".relu()"):
        return False
    try:
        _observe(_program([case]), [case.calls[0]], with_gradients=True)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    return True


def _observe(program: Program, arguments: list[list[Any]], with_gradients: bool) -> list[list[Tensor]]:
    """For each case its result, and perhaps the gradient of `x`."""
    if not with_gradients:
        return [[result] for result in program(arguments)]
    arguments = [[x.detach().requires_grad_(), *others] for x, *others in arguments]
    results = program(arguments)
    incoming = [torch.arange(y.numel()).remainder(7).sub(2.5).view(y.shape).to(y.dtype) for y in results]
    gradients = torch.autograd.grad(results, [x for x, *_ in arguments], incoming)
    # At a NaN itself, many of eager mode's gradients differ between its vector and its scalar loops.
    gradients = [each.masked_fill(x.isnan(), 0) for each, (x, *_) in zip(gradients, arguments, strict=True)]
    return [[result.detach(), gradient] for result, gradient in zip(results, gradients, strict=True)]


def _differences(cases: Sequence[Case], with_gradients: bool) -> list[str]:
    """A second call compiles again, with symbols for the sizes and numbers that changed."""
    program = _program(cases)
    ours = compiled(program)
    faults = []
    for call in range(len(cases[0].calls)):
        arguments = [case.calls[call] for case in cases]
        expected = _observe(program, arguments, with_gradients)
        actual = _observe(ours, arguments, with_gradients)
        for case, got, wanted in zip(cases, actual, expected, strict=True):
            x, y, *_ = case.calls[call]
            tolerance = max(TOLERANCES.get(each.dtype, 0) for each in (x, y, wanted[0]))
            if wanted[0].is_floating_point() and not x.is_floating_point():
                tolerance = max(tolerance, TOLERANCES[torch.float32])
            for what, a, b in zip(("result", "gradient"), got, wanted, strict=False):
                if difference := _difference(a, b, tolerance if b.is_floating_point() else 0):
                    faults.append(f"{case}: the {what} of call {call}: {difference}")
    return faults


def _difference(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype} {list(actual.shape)} for {expected.dtype} {list(expected.shape)}"
    wrong = (
        ~actual.isclose(expected, tolerance, tolerance, equal_nan=True) if tolerance else actual != expected
    )
    if not wrong.any():
        return None
    return (
        f"{int(wrong.sum())} differ, such as {actual[wrong][:3].tolist()} for {expected[wrong][:3].tolist()}"
    )


def _is_refused_at_last_call(case: Case) -> bool:
    ours = compiled(_program([case]))
    *earlier, last = case.calls
    for arguments in earlier:
        ours([arguments])
    try:
        ours([last])
    except (RuntimeError, IndexError, tensmith.Error):
        return True
    return False
