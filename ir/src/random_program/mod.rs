//! Seeded random programs with their inputs, to test every stage against the interpreter.
//!
//! Invariant: a seed gives the same case on every host, and the interpreter accepts it.

mod control;
mod draft;
mod shrink;
mod steps;
mod style;

use std::fmt;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::style::Style;
use crate::interpret::{self, Values};
use crate::registry::Datum;
use crate::text::{Detail, print};
use crate::{Graph, Tensor, distinct};

/// A program, and one tensor for each of its inputs. It prints as `.tir`, with the inputs' first elements in comments.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
}

impl Case {
    /// The case for `seed`: up to a dozen steps over any dtypes, at small, odd, empty and symbolic
    /// sizes. One case in three has NaN and infinity among its inputs.
    pub fn random(seed: u64) -> Case {
        Case::in_style(seed, Style::SMALL)
    }

    /// As [`Case::random`], at sizes that take several tiles and several threads.
    pub fn large(seed: u64) -> Case {
        Case::in_style(seed, Style::LARGE)
    }

    /// A longer program of views, reductions and arithmetic that uses its values many times over, mostly at
    /// named sizes. It is for fusion and the reuse of buffers.
    pub fn tangled(seed: u64) -> Case {
        Case::in_style(seed, Style::TANGLED)
    }

    /// Other inputs for the program, with each of its named sizes changed a little or made tiny.
    /// The interpreter may refuse them. There are none if the program has no named size.
    pub fn resized_inputs(&self) -> Option<Vec<Tensor>> {
        let mut random = ChaCha8Rng::seed_from_u64(self.graph.len() as u64);
        let mut sizes = interpret::run(&self.graph, &self.inputs).ok()?.sizes;
        let declared = self.graph.signature().flat_map(|input| &input.ty.shape);
        let symbols = distinct(declared.filter_map(|size| size.as_symbol()).collect());
        symbols.first()?;
        for symbol in symbols {
            let size = sizes.get(symbol)?;
            let other = [0, 1, 2, size - 1, size + 1, size + 2][random.random_range(0..6)];
            sizes.bind(symbol, other.clamp(symbol.least(), symbol.greatest())).ok()?;
        }
        interpret::sample_inputs(&self.graph, &sizes, random.random(), Values::Plain).ok()
    }

    fn in_style(seed: u64, style: Style) -> Case {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        loop {
            let Some((graph, sizes)) = draft::program(&mut random, style) else { continue };
            let values = if random.random_ratio(1, 3) { Values::Special } else { Values::Plain };
            let Ok(inputs) = interpret::sample_inputs(&graph, &sizes, random.random(), values) else {
                continue;
            };
            if interpret::run(&graph, &inputs).is_ok() {
                return Case { graph, inputs };
            }
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 100;
        for (input, tensor) in self.graph.signature().zip(&self.inputs) {
            let (name, elements) = (Datum::Name(input.name.clone()), Datum::list(tensor.iter().take(SHOWN)));
            writeln!(f, "# {name}: {}{:?} = {elements}", tensor.dtype(), tensor.shape())?;
        }
        f.write_str(&print(&self.graph, Detail::Weights))
    }
}

#[cfg(test)]
mod tests;
