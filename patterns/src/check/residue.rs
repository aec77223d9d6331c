//! The integers modulo the prime 2⁶¹ − 1, and tensors of them.

use std::ops::{Add, Mul, Neg};

use tensmith_ir::{Bindings, ConvSpec, Scalar, Tensor};

const BITS: u32 = 61;
const PRIME: u64 = (1 << BITS) - 1;

/// An element of the field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Residue(u64);

/// A row-major tensor.
#[derive(Clone, PartialEq)]
pub(super) struct Residues {
    pub shape: Vec<usize>,
    pub elements: Vec<Residue>,
}

impl From<u64> for Residue {
    fn from(integer: u64) -> Residue {
        Residue(integer % PRIME)
    }
}

impl Add for Residue {
    type Output = Residue;

    fn add(self, other: Residue) -> Residue {
        Residue::from(self.0 + other.0)
    }
}

impl Mul for Residue {
    type Output = Residue;

    /// 2⁶¹ is 1, so the high bits of a product add to the low ones.
    fn mul(self, other: Residue) -> Residue {
        let wide = u128::from(self.0) * u128::from(other.0);
        Residue::from((wide as u64 & PRIME) + (wide >> BITS) as u64)
    }
}

impl Neg for Residue {
    type Output = Residue;

    fn neg(self) -> Residue {
        Residue::from(PRIME - self.0)
    }
}

impl Residue {
    pub const ZERO: Residue = Residue(0);
    pub const ONE: Residue = Residue(1);

    /// The image of a finite number, which keeps its sums and products.
    pub fn of(number: f64) -> Option<Residue> {
        const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
        const LEAST_EXPONENT: i64 = -1074;
        let bits = number.is_finite().then(|| number.abs().to_bits())?;
        let (biased, fraction) = (bits >> FRACTION_BITS, bits & ((1 << FRACTION_BITS) - 1));
        let significand = if biased == 0 { fraction } else { fraction | 1 << FRACTION_BITS };
        let exponent = LEAST_EXPONENT + biased.saturating_sub(1) as i64;
        let size = Residue::from(significand) * Residue(1 << exponent.rem_euclid(BITS.into()));
        Some(if number < 0.0 { -size } else { size })
    }

    fn of_element(element: Scalar) -> Option<Residue> {
        match element.as_int() {
            Some(integer) => Some(Residue(integer.rem_euclid(PRIME.into()) as u64)),
            None => Residue::of(element.to_f64()),
        }
    }

    pub fn power(self, exponent: u64) -> Residue {
        (0..u64::BITS - exponent.leading_zeros()).rev().fold(Residue::ONE, |result, bit| {
            if exponent >> bit & 1 == 1 { result * result * self } else { result * result }
        })
    }

    pub fn inverse(self) -> Option<Residue> {
        (self != Residue::ZERO).then(|| self.power(PRIME - 2))
    }
}

impl Residues {
    /// The image of a tensor that has no NaN or infinity.
    pub fn of(tensor: &Tensor) -> Option<Residues> {
        let elements = tensor.iter().map(Residue::of_element).collect::<Option<_>>()?;
        Some(Residues { shape: tensor.shape().to_vec(), elements })
    }

    /// A tensor of integers whose image this is.
    pub fn to_tensor(&self) -> Option<Tensor> {
        Tensor::new(&self.shape, &self.elements.iter().map(|element| element.0).collect::<Vec<u64>>()).ok()
    }

    pub fn map(&self, function: impl Fn(Residue) -> Residue) -> Residues {
        Residues { shape: self.shape.clone(), elements: self.elements.iter().map(|&x| function(x)).collect() }
    }

    pub fn zip(&self, other: &Residues, function: impl Fn(Residue, Residue) -> Residue) -> Residues {
        let elements = self.elements.iter().zip(&other.elements).map(|(&a, &b)| function(a, b)).collect();
        Residues { shape: self.shape.clone(), elements }
    }

    /// The inverse of each element, from that of their product alone (Montgomery's trick).
    pub fn inverses(&self) -> Option<Residues> {
        let mut inverses = self.clone();
        let mut product = Residue::ONE;
        for (earlier, &element) in inverses.elements.iter_mut().zip(&self.elements) {
            (*earlier, product) = (product, product * element);
        }
        let mut inverse = product.inverse()?;
        for (earlier, &element) in inverses.elements.iter_mut().zip(&self.elements).rev() {
            (*earlier, inverse) = (*earlier * inverse, inverse * element);
        }
        Some(inverses)
    }

    /// Combines the elements along each axis that has size 1 in `shape`.
    pub fn reduced(
        &self,
        shape: Vec<usize>,
        identity: Residue,
        combine: fn(Residue, Residue) -> Residue,
    ) -> Residues {
        let mut elements = vec![identity; shape.iter().product()];
        for (position, &element) in self.elements.iter().enumerate() {
            let index = unravel(position, &self.shape);
            let at = index.iter().zip(&shape).fold(0, |at, (&index, &size)| at * size + index % size);
            elements[at] = combine(elements[at], element);
        }
        Residues { shape, elements }
    }

    pub fn running_sums(&self, axis: usize) -> Residues {
        let step: usize = self.shape[axis + 1..].iter().product();
        let mut sums = self.clone();
        for position in
            (0..sums.elements.len()).filter(|position| !(position / step).is_multiple_of(self.shape[axis]))
        {
            sums.elements[position] = sums.elements[position] + sums.elements[position - step];
        }
        sums
    }
}

fn unravel(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (digit, &size) in index.iter_mut().zip(shape).rev() {
        (*digit, position) = (position % size, position / size);
    }
    index
}

pub(super) fn matmul(a: &Residues, b: &Residues, shape: Vec<usize>) -> Residues {
    let mut elements = vec![Residue::ZERO; shape.iter().product()];
    if let (false, &[.., rows, depth], &[.., columns]) = (b.elements.is_empty(), &a.shape[..], &shape[..]) {
        for (row, sums) in elements.chunks_mut(columns).enumerate() {
            let matrix = &b.elements[row / rows * depth * columns % b.elements.len()..];
            for (&factor, terms) in a.elements[row * depth..][..depth].iter().zip(matrix.chunks(columns)) {
                sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = *sum + factor * term);
            }
        }
    }
    Residues { shape, elements }
}

pub(super) fn conv(
    x: &Residues,
    filters: &Residues,
    spec: &ConvSpec,
    shape: Vec<usize>,
    sizes: &Bindings,
) -> Option<Residues> {
    let before = sizes.eval_shape(&spec.slides.iter().map(|slide| slide.pad.0).collect::<Vec<_>>()).ok()?;
    let (&outputs, pixels) = shape.split_last()?;
    let (&depth, window) = filters.shape[1..].split_last()?;
    let (channels, taps) = (*x.shape.last()?, window.iter().product::<usize>());
    let source = |pixel: &[usize], tap: &[usize]| {
        spec.slides.iter().enumerate().try_fold(pixel[0], |position, (axis, slide)| {
            let index =
                (pixel[axis + 1] * slide.stride + tap[axis] * slide.dilation).checked_sub(before[axis])?;
            (index < x.shape[axis + 1]).then_some(position * x.shape[axis + 1] + index)
        })
    };
    let mut elements = vec![Residue::ZERO; shape.iter().product()];
    for (pixel, sums) in elements.chunks_mut(outputs.max(1)).enumerate() {
        let pixel = unravel(pixel, pixels);
        for tap in 0..taps {
            let Some(source) = source(&pixel, &unravel(tap, window)) else { continue };
            for (output, sum) in sums.iter_mut().enumerate() {
                let group = output / (outputs / spec.groups);
                let values = &x.elements[source * channels + group * depth..][..depth];
                let weights = &filters.elements[(output * taps + tap) * depth..][..depth];
                *sum = values.iter().zip(weights).fold(*sum, |sum, (&value, &weight)| sum + value * weight);
            }
        }
    }
    Some(Residues { shape, elements })
}
