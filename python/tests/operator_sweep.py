"""Runs samples from PyTorch's own database of operators through the back end, and holds them to eager mode.

As a script it tries every operator, or those that are named, and prints how many compile.
"""

from __future__ import annotations

import argparse
import collections
import enum
import itertools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tensmith.pytorch import record

DTYPES = [torch.float32, torch.bfloat16, torch.int64]
OPERATORS = {op.full_name: op for op in op_db if not op.has_nondeterministic_output}
# Relative and absolute. For `bf16` that is two units in the last place.
TOLERANCES = {torch.float32: (2e-5, 2e-5), torch.bfloat16: (1.6e-2, 1e-3), torch.float16: (2e-3, 1e-4)}
# Among equal elements, these may give the index of any.
UNSTABLE = {"topk", "kthvalue"}
# By default a chain of products may be regrouped, after which other intermediates are rounded to `bf16`.
OPTIONS = {("linalg.multi_dot", torch.bfloat16): {"numerics": "exact"}}
# Some operators have thousands of samples, which take long to make.
MOST_CANDIDATES = 60


class Outcome(enum.Enum):
    COMPILED = "compiled whole"
    LEFT = "left to PyTorch, wholly or in part"
    UNTRACEABLE = "not traceable by PyTorch"
    ABSENT = "without samples of this dtype"


def check(name: str, dtype: torch.dtype, count: int = 3) -> Outcome:
    """Compiles `count` samples as one graph. It raises if a result is wrong."""
    op = OPERATORS[name]
    if dtype not in op.supported_dtypes("cpu"):
        return Outcome.ABSENT
    torch.manual_seed(0)
    candidates = list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), MOST_CANDIDATES))
    # Counted from the end, since the first samples tend to be the trivial ones.
    chosen = candidates[:: -max(len(candidates) // count, 1)][:count]
    calls, function = [((x.input, *x.args), x.kwargs) for x in chosen], op.op
    if not calls:
        return Outcome.ABSENT

    def apply(calls: list[Any]) -> list[Any]:
        results = [function(*arguments, **keywords) for arguments, keywords in calls]
        if name in UNSTABLE:
            results = [_looked_up(result, *call) for result, call in zip(results, calls, strict=True)]
        flat = [x for result in results for x in (result if isinstance(result, list | tuple) else [result])]
        # PyTorch would make a view that is only returned. Its copy is tensmith's to make.
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in flat]

    with warnings.catch_warnings(), record() as compiles:
        warnings.simplefilter("ignore")
        try:
            _compare(apply, calls, backend="tensmith", options=OPTIONS.get((name, dtype)))
        except Exception:
            try:
                _compare(apply, calls, backend="aot_eager")
            except Exception:
                return Outcome.UNTRACEABLE
            raise
    return Outcome.COMPILED if compiles.regions and not compiles.fallbacks else Outcome.LEFT


def _looked_up(result: Any, arguments: Any, keywords: Any) -> list[torch.Tensor]:
    """The values, and the elements that the indices point to."""
    values, indices = result
    x, axis = arguments[0], arguments[2] if len(arguments) > 2 else keywords.get("dim", -1)
    return [values, x.gather(axis, indices if indices.ndim == x.ndim else indices.unsqueeze(axis))]


def _compare(apply: Callable[[Any], list[Any]], calls: list[Any], **settings: Any) -> None:
    torch.compiler.reset()
    expected = apply(calls)
    actual = torch.compile(apply, fullgraph=True, dynamic=False, **settings)(calls)
    for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        rtol, atol = TOLERANCES.get(getattr(theirs, "dtype", None), (None, None))
        try:
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as mismatch:
            # Eager mode rounds between the steps of an operator, so a result may be nearer the truth.
            if rtol is None or ours.dtype != theirs.dtype:
                raise
            precise = apply(pytree.tree_map_only(torch.Tensor, _in_double, calls))[at].to(theirs.dtype)
            # Where a long sum cancels, it may be off by about as much as eager mode's own is.
            if theirs.dtype == torch.float32:
                atol += 2 * float((theirs - precise).nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(ours, precise, rtol=rtol, atol=atol, equal_nan=True, msg=str(mismatch))


def _in_double(x: torch.Tensor) -> torch.Tensor:
    return x.double() if x.is_floating_point() else x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype")
    options = parser.parse_args()
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, dtype in itertools.product(options.names, DTYPES):
        try:
            verdict = check(name, dtype, options.samples).value
            print(name, dtype, verdict, flush=True)
        except Exception as error:
            verdict = "WRONG"
            print(name, dtype, verdict, repr(error)[:400], flush=True)
        counts[verdict][str(dtype)] += 1
    for verdict, by_dtype in sorted(counts.items()):
        print(f"{verdict}: {dict(by_dtype)}")
    sys.exit("WRONG" in counts)


if __name__ == "__main__":
    main()
