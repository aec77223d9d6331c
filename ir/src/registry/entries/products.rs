//! Matrix products.

use super::*;
use crate::Type;
use crate::registry::Batching;
use crate::registry::reading::ReadOp;

const MATMULS: &[&str] = &[
    "x @ w",
    "transpose(turned) @ w",
    "x @ turned",
    "batch @ other_batch",
    "gapped @ transpose(y)",
    "wide @ weight(T[64, 19], seed = 1)",
];
const BY_BLOCKS: &[&str] =
    &["wide @ transpose(dequantize(quantize(weight(T[19, 64], seed = 1), q8_0), q8_0))"];
const OF_HALVES: &[&str] = &["matmul(x, w, out = f32)"];
const OF_BYTES: &[&str] =
    &["matmul(x, w, out = i32)", "matmul(u8(wide), weight(T[64, 19], seed = 1), out = i32)"];
const ADDMMS: &[&str] =
    &["addmm(bias, x, w)", "addmm(column, x, w, 0.8, 0.2)", "addmm(bias, x, w, beta = 0)"];
const BADDBMMS: &[&str] =
    &["baddbmm(column, batch, other_batch, 0.8, 0.2)", "baddbmm(column, batch, other_batch, beta = 0)"];

pub(super) fn entries() -> Vec<Function> {
    let out = [may("out", Kind::DType)];
    let biased = &["bias", "a", "b"];
    let factors = [real("alpha", 1.0), real("beta", 1.0)];
    let read_matmul: ReadOp = read!(Op::MatMul { out }, first => [unless_same(*out, first)]);
    vec![
        Function::new("matmul", &["a", "b"], &out, matmul)
            .op(Fit::Product(Batching::Sometimes), read_matmul)
            .sample(OnEach(Domain::Number, MATMULS))
            .sample(On(DType::F32, BY_BLOCKS))
            .sample(On(DType::F16, OF_HALVES))
            .sample(On(DType::BF16, OF_HALVES))
            .sample(On(DType::I8, OF_BYTES)),
        Function::new("bmm", &["a", "b"], &out, matmul).covering(
            |op| matches!(op, Op::MatMul { .. }),
            Fit::Product(Batching::Always),
            read_matmul,
        ),
        Function::new("addmm", biased, &factors, |c| {
            c.x[0].addmm(c.x[1], c.x[2], c.real("alpha"), c.real("beta"))
        })
        .op(Fit::Product(Batching::Never), read!(Op::AddMm { alpha, beta } => [*alpha, *beta]))
        .sample(OnEach(Domain::Float, ADDMMS)),
        Function::new("baddbmm", biased, &factors, |c| {
            c.x[0].baddbmm(c.x[1], c.x[2], c.real("alpha"), c.real("beta"))
        })
        .op(Fit::Product(Batching::Always), read!(Op::BAddBmm { alpha, beta } => [*alpha, *beta]))
        .sample(OnEach(Domain::Float, BADDBMMS)),
    ]
}

fn matmul<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    c.x[0].matmul_to(c.x[1], c.dtype("out"))
}

/// The dtype of a result, unless it is that of the first operand.
pub(super) fn unless_same(out: DType, first: Option<&Type>) -> Option<DType> {
    first.is_none_or(|first| first.dtype != out).then_some(out)
}
