//! Seeded random programs with their inputs, to test every stage against the interpreter.
//!
//! Invariant: a seed gives the same case on every host, and the interpreter accepts it.

mod draft;
mod shrink;
mod steps;

use std::fmt;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::interpret::{self, Values};
use crate::text::{Datum, Detail, print};
use crate::{Graph, Tensor};

/// A program, and one tensor for each of its inputs. It prints as `.tir`, with the inputs in comments.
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
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        loop {
            let Some((graph, sizes)) = draft::program(&mut random) else { continue };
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
        for (input, tensor) in self.graph.signature().zip(&self.inputs) {
            let (name, elements) = (Datum::Name(input.name.clone()), Datum::list(tensor.iter()));
            writeln!(f, "# {name}: {}{:?} = {elements}", tensor.dtype(), tensor.shape())?;
        }
        f.write_str(&print(&self.graph, Detail::Weights))
    }
}

#[cfg(test)]
mod tests;
