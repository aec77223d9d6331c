//! Compares a tensor with the one that was expected.
//!
//! Invariant: no tolerance excuses a NaN or an infinity in the wrong place, or a wrong integer.

use std::fmt;

use super::ops::unravel;
use super::type_of;
use crate::{DType, Scalar, Tensor};

/// How far floats may differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tolerance {
    /// The same bits, except that all NaNs are alike.
    Exact,
    /// This fraction of the expected element's magnitude plus the tensor's median magnitude.
    /// The median allows for cancellation, and a few huge elements cannot inflate it.
    Relative(f64),
}

impl Tolerance {
    /// What rounding in another order can do to a well-conditioned program that computes in `dtype`.
    pub fn of(dtype: DType) -> Tolerance {
        match dtype {
            DType::F64 => Tolerance::Relative(1e-10),
            DType::F32 => Tolerance::Relative(2e-4),
            DType::F16 => Tolerance::Relative(1e-2),
            DType::BF16 => Tolerance::Relative(6e-2),
            _ => Tolerance::Exact,
        }
    }
}

/// One element that differs.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Difference {
    pub index: Vec<usize>,
    pub actual: Scalar,
    pub expected: Scalar,
}

/// How a tensor compares with the expected one. It prints as one line.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The actual and the expected type, if they differ. No element is compared then.
    pub types: Option<(String, String)>,
    /// The number of elements outside the tolerance.
    pub mismatches: usize,
    /// The element that uses most of its tolerance, unless all are the same.
    pub worst: Option<Difference>,
    /// `‖actual - expected‖ / ‖expected‖` over the elements that are finite in both.
    pub relative_error: f64,
}

impl Comparison {
    /// Whether the types are equal and every element is within the tolerance.
    pub fn agrees(&self) -> bool {
        self.types.is_none() && self.mismatches == 0
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.types, &self.worst) {
            (Some((actual, expected)), _) => write!(f, "it is {actual}, but should be {expected}"),
            (None, None) => f.write_str("identical"),
            (None, Some(_)) if self.agrees() => write!(f, "relative error {:.1e}", self.relative_error),
            (None, Some(Difference { index, actual, expected })) => write!(
                f,
                "element {index:?} is {actual}, but should be {expected} ({} wrong in all, relative error {:.1e})",
                self.mismatches, self.relative_error
            ),
        }
    }
}

/// Compares two tensors element by element.
pub fn compare_tensors(actual: &Tensor, expected: &Tensor, tolerance: Tolerance) -> Comparison {
    let typical = if tolerance == Tolerance::Exact { 0.0 } else { median_magnitude(expected) };
    compare_by(actual, expected, &|_, actual, expected| match tolerance {
        Tolerance::Relative(fraction) if expected.dtype().is_float() => {
            let spacing = Scalar::from_bits(expected.dtype(), 1).to_f64();
            let allowed = fraction * expected.to_f64().abs() + fraction * typical + spacing;
            (actual.to_f64() - expected.to_f64()).abs() / allowed
        }
        _ => f64::INFINITY,
    })
}

/// `excess(position, actual, expected)` is the share of its tolerance that an element uses, and is
/// asked only where the bits differ. More than 1, or NaN, is a mismatch.
pub(super) fn compare_by(
    actual: &Tensor,
    expected: &Tensor,
    excess: &dyn Fn(usize, Scalar, Scalar) -> f64,
) -> Comparison {
    let mut comparison = Comparison::default();
    if type_of(actual) != type_of(expected) {
        comparison.types = Some((type_of(actual).to_string(), type_of(expected).to_string()));
        return Comparison { relative_error: f64::INFINITY, ..comparison };
    }
    let (mut error, mut norm, mut worst) = (0.0, 0.0, (-1.0, 0.0));
    for (position, (actual_element, expected_element)) in actual.iter().zip(expected.iter()).enumerate() {
        let (a, e) = (actual_element.to_f64(), expected_element.to_f64());
        if a.is_finite() && e.is_finite() {
            (error, norm) = (libm::hypot(error, a - e), libm::hypot(norm, e));
        }
        if actual_element == expected_element || (a.is_nan() && e.is_nan()) {
            continue;
        }
        let excess = excess(position, actual_element, expected_element);
        let severity = (if excess.is_nan() { f64::INFINITY } else { excess }, (a - e).abs());
        comparison.mismatches += usize::from(severity.0 > 1.0);
        if severity > worst {
            let index = unravel(position, expected.shape());
            comparison.worst = Some(Difference { index, actual: actual_element, expected: expected_element });
            worst = severity;
        }
    }
    Comparison { relative_error: if error == 0.0 { 0.0 } else { error / norm }, ..comparison }
}

fn median_magnitude(tensor: &Tensor) -> f64 {
    let mut magnitudes: Vec<f64> =
        tensor.iter().map(|x| x.to_f64().abs()).filter(|x| x.is_normal()).collect();
    match magnitudes.len() {
        0 => 0.0,
        len => *magnitudes.select_nth_unstable_by((len - 1) / 2, f64::total_cmp).1,
    }
}
