//! Finds the symbolic sizes behind a graph whose shapes are all numbers.
//!
//! Every size starts as a variable. Ops say which must be equal, and fix those that they want to know
//! when they are compiled. What is left free, such as the count of tokens, becomes a symbol. Sizes are
//! never joined just because they have one value, so 64 tokens are not mistaken for 64 features.
//!
//! Invariant: each size, evaluated with the values of the free ones, gives its own value.

use tensmith::{Dim, Symbol};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Size(usize);

pub type Shape = [Size; 4];

/// A number times some free sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Product {
    factor: usize,
    free: Vec<Size>,
}

#[derive(Default)]
pub struct Sizes {
    values: Vec<usize>,
    /// None while a size is free.
    solutions: Vec<Option<Product>>,
}

impl Sizes {
    /// A new size. One of 0 or 1 is fixed, since ops treat it differently.
    pub fn add(&mut self, value: usize) -> Size {
        self.values.push(value);
        self.solutions.push((value <= 1).then(|| Product { factor: value, free: Vec::new() }));
        Size(self.values.len() - 1)
    }

    pub fn value(&self, size: Size) -> usize {
        self.values[size.0]
    }

    /// Makes constants of `sizes`.
    pub fn fix(&mut self, sizes: &[Size]) {
        for size in self.expand(sizes).free {
            self.solutions[size.0] = Some(Product { factor: self.value(size), free: Vec::new() });
        }
    }

    /// Makes each of `left` equal to its partner. Where their values differ, both are fixed.
    pub fn pair(&mut self, left: &[Size], right: &[Size]) {
        left.iter().zip(right).for_each(|(&left, &right)| self.equate(&[left], &[right]));
    }

    /// As [`Sizes::pair`], where a size of 1 in `part` fits any of `whole`.
    pub fn broadcast(&mut self, part: &[Size], whole: &[Size]) {
        for (&part, &whole) in part.iter().zip(whole) {
            if self.value(part) != 1 {
                self.equate(&[part], &[whole]);
            }
        }
    }

    /// Ties two shapes with the same elements, by the shortest runs of axes that have equal products.
    pub fn reshape(&mut self, mut from: &[Size], mut to: &[Size]) {
        let product =
            |sizes: &[Size], all: &Sizes| sizes.iter().map(|&size| all.value(size)).product::<usize>();
        while !from.is_empty() && !to.is_empty() {
            let mut runs = (1..=from.len()).flat_map(|taken| (1..=to.len()).map(move |given| (taken, given)));
            let run =
                runs.find(|&(taken, given)| product(&from[..taken], self) == product(&to[..given], self));
            let (taken, given) = run.unwrap_or((from.len(), to.len()));
            self.equate(&from[..taken], &to[..given]);
            (from, to) = (&from[taken..], &to[given..]);
        }
    }

    /// Makes two products equal, fixing as few sizes as it can, and the smallest first.
    pub fn equate(&mut self, left: &[Size], right: &[Size]) {
        let value = |sizes: &[Size]| sizes.iter().map(|&size| self.value(size)).product::<usize>();
        if value(left) != value(right) {
            return self.fix(&[left, right].concat());
        }
        loop {
            let (mut a, mut b) = (self.expand(left), self.expand(right));
            a.free.retain(|size| {
                b.free.iter().position(|other| other == size).map(|at| b.free.remove(at)).is_none()
            });
            for (one, other) in [(&b, &a), (&a, &b)] {
                if let ([size], true) = (&one.free[..], other.factor.is_multiple_of(one.factor)) {
                    self.solutions[size.0] =
                        Some(Product { factor: other.factor / one.factor, free: other.free.clone() });
                    return;
                }
            }
            let Some(&least) = a.free.iter().chain(&b.free).min_by_key(|&&size| self.value(size)) else {
                return;
            };
            self.fix(&[least]);
        }
    }

    fn expand(&self, sizes: &[Size]) -> Product {
        let (mut product, mut pending) = (Product { factor: 1, free: Vec::new() }, sizes.to_vec());
        while let Some(size) = pending.pop() {
            match &self.solutions[size.0] {
                None => product.free.push(size),
                Some(solution) => {
                    product.factor *= solution.factor;
                    pending.extend(&solution.free);
                }
            }
        }
        product.free.sort();
        product
    }

    /// What holds at every value of the free sizes.
    pub fn solve(&self) -> Solution {
        Solution((0..self.values.len()).map(|index| self.expand(&[Size(index)])).collect())
    }

    /// The name and the value of each free size.
    pub fn symbols(&self) -> Vec<(String, usize)> {
        let free = (0..self.values.len()).filter(|&index| self.solutions[index].is_none());
        free.map(|index| (name(Size(index)), self.values[index])).collect()
    }
}

#[derive(PartialEq, Eq, Hash)]
pub struct Solution(Vec<Product>);

impl Solution {
    pub fn dim(&self, size: Size) -> Dim {
        let Product { factor, free } = &self.0[size.0];
        free.iter()
            .fold(Dim::from(*factor), |dim, &size| dim * Symbol::ranged(&name(size), 1, Symbol::LARGEST))
    }
}

fn name(size: Size) -> String {
    format!("n{}", size.0)
}
