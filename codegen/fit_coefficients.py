"""Derives the coefficients in src/lane/math.rs: `python fit_coefficients.py` prints each table.

Every fit is minimax in the error that the function's bound is stated in, found by Gauss-Newton steps
under Lawson's reweighting. Coefficients are rounded to f32 one at a time, and the rest fitted again.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial.polynomial import polyfit, polyval
from numpy.typing import NDArray

Array = NDArray[np.floating]


def nodes(low: float, high: float) -> Array:
    return (low + high) / 2 - (high - low) / 2 * np.cos(np.pi * (np.arange(600) + 0.5) / 600)


def minimax(name: str, error: Callable[[Array], Array], start: Array) -> None:
    best = start.copy()
    weights = np.ones_like(error(best))
    for fixed in range(len(best)):
        now = best.copy()
        for _ in range(300 if fixed == 0 else 30):
            # A complex step gives each derivative without cancellation.
            slopes = np.stack(
                [error(now + 1e-30j * unit).imag * 1e30 for unit in np.eye(len(now))[fixed:]], 1
            )
            slopes *= np.sqrt(weights)[:, None]
            scale = np.linalg.norm(slopes, axis=0)
            now[fixed:] -= (
                np.linalg.lstsq(slopes / scale, error(now) * np.sqrt(weights), rcond=None)[0] / scale
            )
            weights = weights * np.abs(error(now)) ** 0.5
            weights = weights / weights.max() + 1e-12
            if np.abs(error(now)).max() < np.abs(error(best)).max():
                best = now.copy()
        best[fixed] = np.float32(best[fixed])
    print(f"{name}: error {np.abs(error(best)).max():.2e}", [float(str(np.float32(c))) for c in best])


def series(name: str, degree: int, x: Array, head: Array, factor: Array, exact: Array) -> None:
    """`exact = head + factor * P(x)`, in relative error."""
    start = polyfit(x, (exact - head) / factor, degree, w=np.abs(factor / exact))
    minimax(name, lambda c: (head + factor * polyval(x, c)) / exact - 1, start)


def odd_ratio(name: str, above: int, below: int, x: Array, exact: Array, slope: float) -> None:
    """`exact = x * (slope + z * P(z)) / (1 + z * Q(z))` with `z = x * x`, in relative error."""
    z, ratio = x * x, exact / x
    terms = [z**k for k in range(1, above + 1)] + [-ratio * z**k for k in range(1, below + 1)]
    scale = np.linalg.norm(terms, axis=1)
    start = np.linalg.lstsq(np.stack(terms, 1) / scale, ratio - slope, rcond=None)[0] / scale
    minimax(
        name,
        lambda c: (slope + z * polyval(z, c[:above])) / (1 + z * polyval(z, c[above:])) / ratio - 1,
        start,
    )


def tail(name: str, degree: int, x: Array, exact: Array) -> None:
    """`exact = P(x) ** 8`, in absolute error, and smaller still at the far end, where it must round away."""
    start = polyfit(x, exact ** (1 / 8), degree, w=exact ** (7 / 8) + 1e-5)
    minimax(name, lambda c: (polyval(x, c) ** 8 - exact) * (1 + 15 * (x / x.max()) ** 40), start)


def main() -> None:
    erfc = np.vectorize(math.erfc)
    r = nodes(-0.3467, 0.3467)
    series("EXP", 4, r, np.ones_like(r), r, np.exp(r))
    series("EXPM1", 4, r, r, r * r, np.expm1(r))
    f = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    series("LOG", 8, f, f, f * f, np.log1p(f))
    s = nodes(1e-3, 0.1716)
    series("ATANH", 2, s * s, s + s**3 / 3, s**5, np.arctanh(s))
    r = nodes(1e-3, 1.575)
    series("SIN", 3, r * r, r, r**3, np.sin(r))
    t = nodes(1e-3, 1.0)
    series("ATAN", 7, t * t, t, t**3, np.arctan(t))
    x = nodes(1e-3, 9.0)
    odd_ratio("TANH", 4, 4, x, np.tanh(x), 1.0)
    x = nodes(1e-3, 3.9)
    odd_ratio("ERF", 5, 5, x, 1 - erfc(x), float(np.float32(2 / math.sqrt(math.pi))))
    x = nodes(0.0, 5.75)
    tail("GELU", 7, x, erfc(x / math.sqrt(2)) / 2)
    tail("GELU_TANH", 8, x, 1 / (1 + np.exp(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


if __name__ == "__main__":
    main()
