//! The one list of cases behind conformance, per-op benchmarks and the support table.
//!
//! A case is one op on one dtype. Its outputs apply the op to several layouts, and it runs at each of
//! [`SIZES`].

use std::fmt::Write;

use tensmith_ir::builder::expand::{PadCount, PoolAxis, Rounding};
use tensmith_ir::text::parse;
use tensmith_ir::{
    BinaryOp, Builder, CompareOp, DType, Domain, Graph, Op, ReduceOp, Scalar, Slide, Tensor, UnaryOp,
};

/// Values of `m` and `n`: a vector body with a tail, one element, nothing, and whole vectors.
const SIZES: &[[i64; 2]] = &[[3, 67], [1, 1], [0, 5], [2, 0], [4, 16]];

/// Sizes that take several tiles or blocks. The interpreter is slow, so only some cases run at them.
const LARGE_SIZES: &[[i64; 2]] = &[[2, 1100], [70, 24]];

/// The sizes at which a case is timed.
pub(super) const TIMED_SIZES: [i64; 2] = [256, 1024];

/// The inputs that an expression can name. `T` is the case's dtype.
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

const ROWS: &[&str] = &["OP(x, 1)", "OP(x, 0)", "OP(transpose(turned), 1)"];
const REDUCTIONS: &[&str] = &["OP(x, [1])", "OP(x, [0])", "OP(gapped, [0, 1])", "OP(transpose(turned), [1])"];
const PAIRS: &[&str] = &["OP(x, y)", "OP(transpose(turned), row)", "OP(column, repeated)"];

#[rustfmt::skip]
const OTHERS: &[(&str, Domain, &[&str])] = &[
    ("view", Domain::Any, &["x", "transpose(turned)", "permute(batch, [2, 0, 1])", "flip(gapped, 1)", "reshape(transpose(x), [m, n])", "repeated"]),
    ("constant", Domain::Any, &["select(flags, x, 1)", "unsqueeze(x, -1) == weight(T[17], seed = 1)"]),
    ("iota", Domain::Any, &["select(flags, x, cast(iota(n), T))"]),
    ("size", Domain::Any, &["select(flags, x, cast(size(n), T))"]),
    ("select", Domain::Any, &["select(flags, x, y)", "select(flag, transpose(turned), row)"]),
    ("mean", Domain::Float, REDUCTIONS),
    ("argsort", Domain::Any, &["OP(x, 1)", "OP(x, 0, descending = true)"]),
    ("softmax", Domain::Float, ROWS),
    ("log_softmax", Domain::Float, ROWS),
    ("layer_norm", Domain::Float, ROWS),
    ("rms_norm", Domain::Float, ROWS),
    ("gather", Domain::Any, &["gather(table, indices, 1)", "take(table, picks, 1)"]),
    ("scatter", Domain::Any, &["scatter(table, indices, broadcast(column, [m, 7]), 1)", "scatter(table, indices, broadcast(column, [m, 7]), 1, max)"]),
    ("concat", Domain::Any, &["concat(x, column, transpose(turned), axis = 1)", "concat(x, repeated, axis = 0)"]),
    ("pad", Domain::Any, &["pad(x, 1, [0, 2], [0, 1])", "pad(transpose(turned), 0, [1, 0], [2, 3])"]),
    ("update", Domain::Any, &["update(table, x, 1, 1)", "update(table, column, 1, n / 2)"]),
    ("matmul", Domain::Number, &["x @ w", "transpose(turned) @ w", "x @ turned", "batch @ other_batch", "gapped @ transpose(y)", "wide @ weight(T[64, 19], seed = 1)"]),
    ("addmm", Domain::Float, &["addmm(bias, x, w)", "addmm(column, x, w, 0.8, 0.2)", "addmm(bias, x, w, beta = 0)"]),
    ("baddbmm", Domain::Float, &["baddbmm(column, batch, other_batch, 0.8, 0.2)", "baddbmm(column, batch, other_batch, beta = 0)"]),
    ("conv", Domain::Number, &["conv(image, filters, before = [1, 1], after = [1, 1])", "conv(image, depthwise, [1, 2], [2, 1], [1, 0], [0, 1], groups = 4)"]),
    ("attention", Domain::Float, &["attention(q, k, v)", "attention(q, k, v, x, zero_nan_rows = true)", "attention(q, k, v, causal = true)", "attention(q, k, v, x, causal = true)", "attention(q, k, v, minimum(x, 0), mask_fills = true)"]),
];

/// Further cases, each on one dtype.
#[rustfmt::skip]
const SINGLES: &[(&str, DType, &[&str])] = &[
    ("dequantize", DType::U8, &["dequantize(blocks, q8_0)", "dequantize(blocks, q4_0)"]),
    ("matmul", DType::F32, &["wide @ transpose(dequantize(quantize(weight(T[19, 64], seed = 1), q8_0), q8_0))"]),
    ("matmul", DType::F16, &["matmul(x, w, out = f32)"]),
    ("matmul", DType::BF16, &["matmul(x, w, out = f32)"]),
    ("matmul", DType::I8, &["matmul(x, w, out = i32)", "matmul(u8(wide), weight(T[64, 19], seed = 1), out = i32)"]),
    ("conv", DType::F32, &["conv(image, weight(T[18, 3, 3, 4], seed = 1))", "conv(image, weight(T[5, 1, 1, 4], seed = 1), [2, 2])"]),
    ("scatter", DType::F32, &["scatter(table, indices, broadcast(column, [m, 7]), 1, sum)"]),
    ("scatter", DType::I32, &["scatter(table, indices, broadcast(column, [m, 7]), 1, prod)"]),
];

/// Ops that are statements, with the outputs that follow them.
#[rustfmt::skip]
const STATEMENTS: &[(&str, &str)] = &[
    ("if", "r = if(flag, x, y) (a: T[m, n], b: T[m, n]) { return flip(a, 1) } else (a: T[m, n], b: T[m, n]) { return b }"),
    ("loop", "r, all: T[trips, m, n] = loop(3, true, x, y, carried = 1) (i: i64[], a: T[m, n], b: T[m, n]) { return true, select(a < b, b, flip(a, 1)), a }\n r = concat(unsqueeze(r, 0), all)"),
    ("bind_dim", "count = bind_dim(sum(i64(flags), keep = false), kept)\n r = slice(reshape(x, [m * n]), 0, 0, kept)"),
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

impl OpCase {
    /// Every primitive and composite on every dtype that it takes, and 216 poolings.
    pub fn all() -> Vec<OpCase> {
        let mut rows: Vec<(&str, Domain, &[&str])> = Vec::new();
        rows.extend(
            UnaryOp::ALL.iter().map(|op| (op.name(), op.domain(), &["OP(x)", "OP(transpose(turned))"][..])),
        );
        rows.extend(BinaryOp::ALL.iter().map(|op| (op.name(), op.domain(), PAIRS)));
        rows.extend(CompareOp::ALL.iter().map(|op| (op.name(), op.domain(), PAIRS)));
        rows.extend(ReduceOp::ALL.iter().map(|op| (op.name(), op.domain(), REDUCTIONS)));
        rows.extend(ReduceOp::ALL.iter().map(|&op| (Op::Scan { op, axis: 0 }.name(), op.domain(), ROWS)));
        rows.extend(OTHERS);

        let mut cases = Vec::new();
        let mut add =
            |op, dtype, body: String| cases.push(OpCase { op, dtype, program: Program::Text(body) });
        let returning =
            |op: &str, outputs: &[&str]| format!("return {}", outputs.join(", ").replace("OP", op));
        for &dtype in DType::ALL {
            for &(op, _, outputs) in rows.iter().filter(|row| row.1.contains(dtype)) {
                add(op, dtype, returning(op, outputs));
            }
            STATEMENTS
                .iter()
                .for_each(|&(op, statements)| add(op, dtype, format!("{statements}\n return r")));
            let to_each = |op: &str, fits: &dyn Fn(DType) -> bool| {
                let others = DType::ALL.iter().filter(|&&other| other != dtype && fits(other));
                format!(
                    "return {}",
                    others.map(|other| format!("{op}(x, {other})")).collect::<Vec<_>>().join(", ")
                )
            };
            add("cast", dtype, to_each("cast", &|_| true));
            if dtype != DType::Bool {
                add(
                    "bitcast",
                    dtype,
                    to_each("bitcast", &|to| to != DType::Bool && to.size_bytes() == dtype.size_bytes()),
                );
            }
        }
        SINGLES.iter().for_each(|&(op, dtype, outputs)| add(op, dtype, returning(op, outputs)));
        for op in ["average_pool", "max_pool"] {
            for shape in [[1, 2, 3, 10], [2, 3, 1, 11], [3, 1, 2, 128]] {
                let windows = (1..=3).flat_map(|taps| {
                    (1..=3).flat_map(move |stride| (0..=3).map(move |padding| (taps, stride, padding)))
                });
                let program =
                    |(taps, stride, padding)| Program::Pooling(Pooling { shape, taps, stride, padding });
                cases.extend(windows.map(|window| OpCase {
                    op,
                    dtype: DType::F32,
                    program: program(window),
                }));
            }
        }
        cases.sort_by_key(|case| case.op);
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
        match &self.program {
            Program::Text(body) => {
                let is_word = |c: char| c.is_alphanumeric() || c == '_';
                // `x` comes first in every case, to bind both sizes.
                let used = INPUTS.iter().filter(|(name, _)| {
                    *name == "x" || body.split(|c| !is_word(c)).any(|word| word == *name)
                });
                let mut source =
                    used.fold("fn main(".to_owned(), |source, (name, ty)| format!("{source}{name}: {ty}, "));
                write!(source, ") where kept in 0.. {{\n {body}\n}}").expect("a string takes any text");
                parse(&source.replace('T', self.dtype.name())).expect("the cases are well-formed")
            }
            Program::Pooling(Pooling { shape, taps, stride, padding }) => {
                let axis = |taps, slide| PoolAxis { taps, slide, rounding: Rounding::Floor };
                let slide = Slide {
                    stride: *stride,
                    dilation: 1,
                    pad: (padding.to_owned().into(), padding.to_owned().into()),
                };
                let (g, axes) = (Builder::new(), [axis(1, Slide::DENSE), axis(*taps, slide)]);
                let x = g.input("x", self.dtype, *shape);
                g.output(
                    "y",
                    if self.op == "max_pool" {
                        x.max_pool(&axes)
                    } else {
                        x.average_pool(&axes, PadCount::Exclude)
                    },
                );
                g.finish().expect("the cases are well-formed")
            }
        }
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
