//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use tensmith_ir::{DType, Dim, Expr};

use super::{Row, one};
use crate::import::{Node, Result, Sign};

pub const OPS: &[Row] = &[
    one("BlackmanWindow", 17, |n| window(n, [0.42, 0.5, 0.08])),
    one("DFT", 17, dft),
    one("HammingWindow", 17, hamming_window),
    one("HannWindow", 17, |n| window(n, [0.5, 0.5, 0.0])),
    one("MelWeightMatrix", 17, mel_weight_matrix),
    one("STFT", 17, stft),
];

fn output_dtype(n: &Node<'_, '_>) -> DType {
    n.dtype("output_datatype").unwrap_or(DType::F32)
}

fn hamming_window<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let stated = || [n.float_or("alpha", 0.54), n.float_or("beta", 0.46), 0.0];
    window(n, if n.opset < 29 { [25.0 / 46.0, 21.0 / 46.0, 0.0] } else { stated() })
}

/// `a - b·cos(φ) + c·cos(2φ)`, over one turn.
fn window<'g>(n: &Node<'_, 'g>, [a, b, c]: [f64; 3]) -> Result<Expr<'g>> {
    let size = n.size(n.input(0), Sign::Unsigned)?;
    let angle =
        n.g.iota(size).cast(DType::F64) * TAU / if n.int("periodic") == Some(0) { size - 1 } else { size };
    Ok((a - angle.cos() * b + (angle * 2).cos() * c).cast(output_dtype(n)))
}

fn dft<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let axis =
        if n.opset < 20 { n.axis(1) } else { n.optional(2).map_or(Ok(-2), |axis| n.integer(axis))? as isize };
    let (x, is_inverse, is_onesided) =
        (n.input(0).move_axis(axis, -2), n.flag("inverse"), n.flag("onesided"));
    let given = x.dim(-2);
    let default = if is_inverse && is_onesided { (given - 1) * 2 } else { given };
    let period = n.optional(1).map_or(Ok(default), |length| n.size(length, Sign::Unsigned))?;
    let half = period.floor_div(2) + 1;
    let first = |count: Dim| x.slice(-2, 0, given.minimum(count));
    let transformed = match (is_inverse, is_onesided) {
        (false, _) => first(period).fourier_sum(period, if is_onesided { half } else { period }, -1.0),
        (true, false) => first(period).fourier_sum(period, period, 1.0) / period,
        (true, true) => {
            // Every bin but the ends also stands for its conjugate, which adds the same real part.
            let (x, bin) = (first(half), first(half).positions(-2));
            let doubled = (bin.eq(0) | (bin * 2).eq(period)).select(x, x * 2);
            doubled.fourier_sum(period, period, 1.0).slice(-1, 0, 1) / period
        }
    };
    Ok(transformed.move_axis(-2, axis))
}

fn stft<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (signal, step, window) = (n.input(0), n.integer(n.input(1))?, n.optional(2));
    // PyTorch leaves out the last axis of a real signal.
    let signal = if signal.rank() == 2 { signal.unsqueeze(2) } else { signal };
    let default = window.map_or(signal.dim(1), |window| window.dim(0));
    let length = n.optional(3).map_or(Ok(default), |length| n.size(length, Sign::Unsigned))?;
    let frames = signal.windows(1, length, n.fixed(step.into())?, 1).transpose(2, 3);
    let frames = window.map_or(frames, |window| frames * window.unsqueeze(1));
    Ok(frames.fourier_sum(
        length,
        if n.int("onesided") == Some(0) { length } else { length.floor_div(2) + 1 },
        -1.0,
    ))
}

fn mel_weight_matrix<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (bands, length) = (n.size(n.input(0), Sign::Unsigned)?, n.size(n.input(1), Sign::Unsigned)?);
    // The mel scale is a multiple of this logarithm, and the factor cancels.
    let [low, high] = [3, 4].map(|position| (n.scalar(position).cast(DType::F64) / 700).log1p());
    let hertz = (n.g.iota(bands + 2).cast(DType::F64) * ((high - low) / (bands + 2)) + low).expm1() * 700;
    let edges = (hertz * (length + 1) / n.scalar(2).cast(DType::F64)).floor();
    // From here on the operands are small integers.
    let dtype = if output_dtype(n) == DType::F64 { DType::F64 } else { DType::F32 };
    let [left, centre, right] = [0, 1, 2].map(|start| edges.cast(dtype).slice(0, start, bands));
    let bin = n.g.iota(length.floor_div(2) + 1).cast(dtype).unsqueeze(1);
    let rises = bin.lt(centre);
    let slope = rises.select(bin - left, right - bin) / rises.select(centre - left, right - centre);
    Ok(bin.ne(centre).select(slope.relu(), 1).cast(output_dtype(n)))
}
