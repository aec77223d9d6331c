//! The one list of cases behind conformance, per-op benchmarks and the support table.
//!
//! A case is one op on one dtype, from the samples in the registry. Its outputs apply the op to several layouts, and it runs at each of
//! [`SIZES`].

use tensmith_ir::registry::{Function, Language, sample_program};
use tensmith_ir::text::parse;
use tensmith_ir::{Arrange, BinaryOp, CompareOp, DType, Graph, Scalar, Tensor, UnaryOp};

/// Values of `m` and `n`: a vector body with a tail, one element, nothing, and whole vectors.
const SIZES: &[[i64; 2]] = &[[3, 67], [1, 1], [0, 5], [2, 0], [4, 16]];

/// Sizes that take several tiles or blocks. The interpreter is slow, so only some cases run at them.
const LARGE_SIZES: &[[i64; 2]] = &[[2, 1100], [70, 24]];

/// The sizes at which a case is timed.
pub(super) const TIMED_SIZES: [i64; 2] = [256, 1024];

/// The ops that are statements, and so have no entry in the registry. Each gives `r`.
#[rustfmt::skip]
const STATEMENTS: &[(&str, &str)] = &[
    ("if", "r = if(flag, x, y) (a: T[m, n], b: T[m, n]) { return flip(a, 1) } else (a: T[m, n], b: T[m, n]) { return b }"),
    ("loop", "r, all: T[trips, m, n] = loop(3, true, x, y, carried = 1) (i: i64[], a: T[m, n], b: T[m, n]) { return true, select(a < b, b, flip(a, 1)), a }\n r = concat(unsqueeze(r, 0), all)"),
];

/// One op on one dtype.
#[derive(Clone, Debug)]
pub struct OpCase {
    op: &'static str,
    dtype: DType,
    program: Program,
}

#[derive(Clone, Debug)]
enum Program {
    Text(String),
    Pooling(Pooling),
}

/// A pooling along the last axis.
#[derive(Clone, Copy, Debug)]
struct Pooling {
    shape: [usize; 4],
    taps: usize,
    stride: usize,
    padding: usize,
}

impl Pooling {
    fn all() -> Vec<Pooling> {
        let mut all = Vec::new();
        for shape in [[1, 2, 3, 10], [2, 3, 1, 11], [3, 1, 2, 128]] {
            for taps in 1..=3 {
                for stride in 1..=3 {
                    all.extend((0..=3).map(|padding| Pooling { shape, taps, stride, padding }));
                }
            }
        }
        all
    }
}

impl OpCase {
    /// Every primitive and composite on every dtype that it takes, and 216 poolings.
    pub fn all() -> Vec<OpCase> {
        let mut cases = Vec::new();
        for function in Function::all(Language::Programs) {
            for sample in &function.samples {
                for &dtype in DType::ALL {
                    let program = sample.body(function.name, dtype).map(Program::Text);
                    cases.extend(program.map(|program| OpCase { op: function.name, dtype, program }));
                }
            }
        }
        for &(op, statements) in STATEMENTS {
            let program = Program::Text(format!("{statements}\n return r"));
            cases.extend(DType::ALL.iter().map(|&dtype| OpCase { op, dtype, program: program.clone() }));
        }
        for op in ["average_pool", "max_pool"] {
            let programs = Pooling::all().into_iter().map(Program::Pooling);
            cases.extend(programs.map(|program| OpCase { op, dtype: DType::F32, program }));
        }
        cases.arrange_by_key(|case| case.op);
        cases
    }

    /// The name of the op, as in the text form.
    pub fn op(&self) -> &'static str {
        self.op
    }

    /// The dtype that it computes on.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The values of `m` and `n` that the case runs at. A pooling has its own sizes, and ignores them.
    pub(super) fn sizes(&self) -> Vec<[i64; 2]> {
        let shares_its_loops = UnaryOp::from_name(self.op).is_some()
            || CompareOp::from_name(self.op).is_some()
            || BinaryOp::from_name(self.op).is_some_and(|op| op != BinaryOp::Add);
        match self.program {
            Program::Pooling(_) => SIZES[..1].to_vec(),
            _ if matches!(self.dtype, DType::F32 | DType::BF16) && !shares_its_loops => {
                [SIZES, LARGE_SIZES].concat()
            }
            _ => SIZES.to_vec(),
        }
    }

    /// The expression behind the output at `position`, where there is one.
    pub(super) fn expression(&self, position: usize) -> Option<&str> {
        let Program::Text(body) = &self.program else { return None };
        let mut depth = 0;
        let separates = |c: char| {
            depth += i32::from("([".contains(c)) - i32::from(")]".contains(c));
            c == ',' && depth == 0
        };
        body.strip_prefix("return ")?.split(separates).nth(position).map(str::trim)
    }

    pub(super) fn graph(&self) -> Graph {
        let source = match &self.program {
            Program::Text(body) => sample_program(body, self.dtype),
            Program::Pooling(Pooling { shape, taps, stride, padding }) => {
                let window =
                    format!("[1, {taps}], [1, {stride}], before = [0, {padding}], after = [0, {padding}]");
                format!("fn main(x: {}{shape:?}) {{ return y = {}(x, {window}) }}", self.dtype, self.op)
            }
        };
        parse(&source).expect("the cases are well-formed")
    }

    /// A pooling's result from its definition, since the interpreter only sees what the builder made of it.
    pub(super) fn defined_result(&self, x: &Tensor) -> Option<Tensor> {
        let Program::Pooling(Pooling { mut shape, taps, stride, padding }) = self.program else {
            return None;
        };
        let (size, windows) = (shape[3], (shape[3] + 2 * padding - taps) / stride + 1);
        shape[3] = windows;
        let pooled = |position: usize| {
            let (row, first) = (position / windows, position % windows * stride);
            let inside =
                (first..first + taps).filter_map(|at| at.checked_sub(padding)).filter(|&at| at < size);
            let elements: Vec<f64> = inside.map(|at| x.at(row * size + at).to_f64()).collect();
            let result = match self.op {
                "max_pool" => elements.into_iter().fold(Scalar::least_finite(self.dtype).to_f64(), f64::max),
                _ => elements.iter().sum::<f64>() / elements.len().max(1) as f64,
            };
            Scalar::from_f64(self.dtype, result)
        };
        Tensor::from_fn(self.dtype, &shape, pooled).ok()
    }
}

impl std::fmt::Display for OpCase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.op, self.dtype)?;
        let Program::Pooling(Pooling { shape, taps, stride, padding }) = self.program else { return Ok(()) };
        write!(f, "{shape:?}, kernel {taps}, stride {stride}, padding {padding}")
    }
}
