//! Conversions to and from block-quantized storage, along the last axis.

use super::{Expr, ReducedDim};
use crate::{BlockFormat, DType, Dim, Op};

impl<'g> Expr<'g> {
    /// The `f32` values that these `u8` blocks hold. A matmul by their transpose, and attention on keys
    /// and values in [`BlockFormat::Q8_0`], expand them as they load them, where the device can.
    #[track_caller]
    pub fn dequantize(self, format: BlockFormat) -> Expr<'g> {
        self.apply(Op::Dequantize(format))
    }

    /// The `u8` blocks nearest to these floats. The last axis must be a whole number of blocks.
    #[track_caller]
    pub fn quantize(self, format: BlockFormat) -> Expr<'g> {
        let (g, mut shape) = (self.builder, self.shape());
        let (Some(length), true) = (shape.pop(), self.dtype().is_float()) else {
            return self
                .fail(format!("cannot quantize {}: it takes floats with at least one axis", self.ty()));
        };
        let Some(row_bytes) = format.row_bytes(length) else {
            return self
                .fail(format!("cannot quantize {}: its last size is not a multiple of 32", self.ty()));
        };
        let blocks = [length.floor_div(BlockFormat::VALUES), BlockFormat::VALUES.into()];
        let values = self.cast(DType::F32).reshape(shape.iter().chain(&blocks));
        let (high, low) = (values.max(&[-1], ReducedDim::Keep), values.min(&[-1], ReducedDim::Keep));
        let scale = match format {
            BlockFormat::Q8_0 => high.maximum(-low) / 127.0,
            // There is one more step below zero than above, so the value of most weight goes there.
            BlockFormat::Q4_0 => high.gt(-low).select(high, low) / -8.0,
        };
        let stored = scale.cast(DType::F16);
        let step = stored.cast(DType::F32);
        let steps = (values * step.ne(0.0).select(1.0 / step, 0.0)).round();
        let integers = match format {
            BlockFormat::Q8_0 => steps.cast(DType::I8).bitcast(DType::U8),
            BlockFormat::Q4_0 => {
                let nibbles = (steps + 8.0).minimum(15.0).cast(DType::U8);
                nibbles.slice(-1, 0, 16) | (nibbles.slice(-1, 16, 16) << 4.0)
            }
        };
        let bits = stored.bitcast(DType::U16);
        let block = g.concat(-1, &[bits.cast(DType::U8), (bits >> 8.0).cast(DType::U8), integers]);
        block.reshape(shape.into_iter().chain([row_bytes]))
    }
}

/// The floats `x`, with each run of 32 along the last axis rounded to signed bytes times one scale.
#[track_caller]
pub fn round_to_scaled_bytes(x: Expr<'_>) -> Expr<'_> {
    let runs = x.unflatten(-1, &[x.dim(-1).floor_div(BlockFormat::VALUES), BlockFormat::VALUES.into()]);
    let scale = runs.abs().max(&[-1], ReducedDim::Keep) / 127.0;
    // A run of zeros gives NaN here, which the cast makes 0.
    let bytes = (runs / scale).round().cast(DType::I8);
    (bytes.cast(x.dtype()) * scale).reshape(x.shape())
}

/// [`Op::Dequantize`] in terms of primitives.
#[track_caller]
pub fn expand_blocks(bytes: Expr<'_>, format: BlockFormat) -> Expr<'_> {
    let (mut shape, block_bytes) = (bytes.shape(), format.block_bytes());
    let count = shape.pop().unwrap_or(Dim::ZERO).floor_div(block_bytes);
    let blocks = bytes.reshape(shape.iter().chain(&[count, block_bytes.into()]));
    let byte = |position: usize| blocks.slice(-1, position, 1).cast(DType::U16);
    let scale = (byte(0) | (byte(1) << 8.0)).bitcast(DType::F16).cast(DType::F32);
    let integers = blocks.slice(-1, 2, block_bytes - 2);
    let values = match format {
        BlockFormat::Q8_0 => integers.bitcast(DType::I8).cast(DType::F32) * scale,
        BlockFormat::Q4_0 => {
            let shifts = (bytes.builder.iota(2) * 4.0).cast(DType::U8).unsqueeze(1);
            (((integers.unsqueeze(-2) >> shifts) & 15.0).cast(DType::F32) - 8.0) * scale.unsqueeze(-1)
        }
    };
    values.reshape(shape.into_iter().chain([count * BlockFormat::VALUES]))
}

#[cfg(test)]
mod tests {
    use super::expand_blocks;
    use crate::interpret::run;
    use crate::{BlockFormat, Builder, DType, Scalar, Tensor};

    #[test]
    fn blocks_come_back_within_a_step_and_expand_as_specified() {
        let wave = |at: usize| if at < 32 { 0.0 } else { (at as f64 * 0.37).sin() * 3.0 };
        let x = Tensor::from_fn(DType::F32, &[3, 64], |at| Scalar::from_f64(DType::F32, wave(at))).unwrap();
        for (format, error) in [(BlockFormat::Q8_0, 3.0 / 254.0), (BlockFormat::Q4_0, 3.0 / 8.0)] {
            let g = Builder::new();
            let blocks = g.input("x", DType::F32, [3, 64]).quantize(format);
            g.output("whole", blocks.dequantize(format));
            g.output("in_parts", expand_blocks(blocks, format));
            let outputs = run(&g.finish().unwrap(), std::slice::from_ref(&x)).unwrap().outputs;
            assert_eq!(outputs[0], outputs[1]);
            let worst = x
                .iter()
                .zip(outputs[0].iter())
                .map(|(a, b)| (a.to_f64() - b.to_f64()).abs())
                .fold(0.0, f64::max);
            assert!(worst <= error * 1.01 && worst > error / 4.0, "{format:?}: {worst}");
        }
    }
}
