//! The calls that test a function, as text. Those of an op are run on each device at several values of
//! `m` and `n`, and compared with the interpreter.

use crate::{DType, Domain};

/// The inputs that an expression can name. `T` is the sample's dtype.
const INPUTS: &[(&str, &str)] = &[
    ("x", "T[m, n]"),
    ("y", "T[m, n]"),
    ("turned", "T[n, m]"),
    ("row", "T[n]"),
    ("column", "T[m, 1]"),
    ("repeated", "T[m, n] strides [0, 1]"),
    ("gapped", "T[m, n] strides [2*n + 1, 2]"),
    ("flags", "bool[m, n]"),
    ("flag", "bool[]"),
    ("table", "T[m, n + 1]"),
    ("indices", "i64[m, 7]"),
    ("picks", "i32[m]"),
    ("w", "T[n, 37]"),
    ("bias", "T[37]"),
    ("batch", "T[2, m, n]"),
    ("other_batch", "T[2, n, 5]"),
    ("image", "T[1, m + 2, n + 2, 4]"),
    ("filters", "T[6, 3, 3, 4]"),
    ("depthwise", "T[4, 2, 3, 1]"),
    ("wide", "T[m, 64]"),
    ("blocks", "T[m, 306]"),
    ("q", "T[1, 4, m, 8]"),
    ("k", "T[1, 2, n, 8]"),
    ("v", "T[1, 2, n, 5]"),
];

/// Some calls of a function. In them `OP` stands for its name, and `T` for the dtype.
#[derive(Clone, Copy, Debug)]
pub enum Sample {
    /// These outputs, on each dtype of a domain.
    OnEach(Domain, &'static [&'static str]),
    /// These outputs, on one dtype.
    On(DType, &'static [&'static str]),
    /// The body of a program, for each dtype that has one.
    Written(fn(DType) -> Option<String>),
    /// A call on literals, with its result. The interpreter is no judge of an expansion, since it sees
    /// only what the builder made of it.
    #[allow(missing_docs)]
    Worked { call: &'static str, result: &'static str },
}

impl Sample {
    /// The body of the program that tests the op `name` on `dtype`, if this sample has one.
    pub fn body(&self, name: &str, dtype: DType) -> Option<String> {
        let outputs = match *self {
            Sample::OnEach(domain, outputs) if domain.contains(dtype) => outputs,
            Sample::On(only, outputs) if only == dtype => outputs,
            Sample::Written(write) => return write(dtype),
            _ => return None,
        };
        Some(format!("return {}", outputs.join(", ").replace("OP", name)))
    }
}

/// The text of a program with this body, and the inputs that it names.
pub fn sample_program(body: &str, dtype: DType) -> String {
    let words: Vec<&str> = body.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    // `x` comes first in every program, to bind both sizes.
    let used = INPUTS.iter().filter(|(name, _)| *name == "x" || words.contains(name));
    let inputs: Vec<String> = used.map(|(name, ty)| format!("{name}: {ty}")).collect();
    format!("fn main({}) where kept in 0.. {{\n {body}\n}}", inputs.join(", ")).replace('T', dtype.name())
}
