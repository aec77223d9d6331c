//! Seeded random programs with their inputs, to test every stage against the interpreter.
//!
//! Invariant: a seed gives the same case on every host, and the interpreter accepts it.

mod control;
mod draft;
mod steps;
mod style;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use style::Style;
use tensmith_ir::interpret::{self, Values};
use tensmith_ir::{Case, Tensor, distinct};

/// The case for `seed`: up to a dozen steps over any dtypes, at small, odd, empty and symbolic
/// sizes. One case in three has NaN and infinity among its inputs.
pub fn small_case(seed: u64) -> Case {
    in_style(seed, Style::SMALL)
}

/// As [`small_case`], at sizes that take several tiles and several threads.
pub fn large_case(seed: u64) -> Case {
    in_style(seed, Style::LARGE)
}

/// A longer program of views, reductions and arithmetic that uses its values many times over, mostly at
/// named sizes. It is for fusion and the reuse of buffers.
pub fn tangled_case(seed: u64) -> Case {
    in_style(seed, Style::TANGLED)
}

/// Other inputs for the program, with each of its named sizes changed a little or made tiny.
/// The interpreter may refuse them. There are none if the program has no named size.
pub fn resized_inputs(case: &Case) -> Option<Vec<Tensor>> {
    let mut random = ChaCha8Rng::seed_from_u64(case.graph.len() as u64);
    let mut sizes = interpret::run(&case.graph, &case.inputs).ok()?.sizes;
    let declared = case.graph.signature().flat_map(|input| &input.ty.shape);
    let symbols = distinct(declared.filter_map(|size| size.as_symbol()).collect());
    symbols.first()?;
    for symbol in symbols {
        let size = sizes.get(symbol)?;
        let other = [0, 1, 2, size - 1, size + 1, size + 2][random.random_range(0..6)];
        sizes.bind(symbol, other.clamp(symbol.least(), symbol.greatest())).ok()?;
    }
    interpret::sample_inputs(&case.graph, &sizes, random.random(), Values::Plain).ok()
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

#[cfg(test)]
mod tests;
