//! ggml's quantized formats, as arithmetic on their bytes.
//!
//! Each comes out as `(codes - zero) * scale` or `table[codes] * scale`, in which the compiler finds the codes
//! again, so that it can keep them narrow.

use tensmith::{BlockFormat, DType, Dim, Expr, Tensor, dims};

/// A way to store a row in blocks.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    /// Its number among ggml's types.
    kind: u32,
    pub values: usize,
    pub bytes: usize,
    expansion: Expansion,
}

#[derive(Clone, Copy)]
enum Expansion {
    Native(BlockFormat),
    /// From `[blocks, bytes]` to `[groups, values of a group]`.
    Spelled(fn(Expr<'_>) -> Expr<'_>),
}

const fn spelled(kind: u32, values: usize, bytes: usize, expand: fn(Expr<'_>) -> Expr<'_>) -> Format {
    Format { kind, values, bytes, expansion: Expansion::Spelled(expand) }
}

const fn native(kind: u32, format: BlockFormat) -> Format {
    Format {
        kind,
        values: BlockFormat::VALUES,
        bytes: format.block_bytes(),
        expansion: Expansion::Native(format),
    }
}

const FORMATS: [Format; 12] = [
    native(2, BlockFormat::Q4_0),
    spelled(3, 32, 20, q4_1),
    spelled(6, 32, 22, q5_0),
    spelled(7, 32, 24, q5_1),
    native(8, BlockFormat::Q8_0),
    spelled(10, 256, 84, q2_k),
    spelled(11, 256, 110, q3_k),
    spelled(12, 256, 144, q4_k),
    spelled(13, 256, 176, q5_k),
    spelled(14, 256, 210, q6_k),
    spelled(20, 32, 18, iq4_nl),
    spelled(23, 256, 136, iq4_xs),
];

impl Format {
    pub fn of_kind(kind: u32) -> Option<Format> {
        FORMATS.into_iter().find(|format| format.kind == kind)
    }

    /// The compiler's name for it, if every device's products read it as it is.
    pub fn native(self) -> Option<BlockFormat> {
        if let Expansion::Native(format) = self.expansion { Some(format) } else { None }
    }

    /// The `f32` values of rows of blocks.
    pub fn expand(self, rows: Expr<'_>) -> Expr<'_> {
        match self.expansion {
            Expansion::Native(format) => rows.dequantize(format),
            Expansion::Spelled(expand) => {
                let per_row = rows.dim(1).floor_div(self.bytes);
                let blocks = rows.reshape(dims![rows.dim(0) * per_row, self.bytes]);
                expand(blocks).reshape(dims![rows.dim(0), per_row * self.values])
            }
        }
    }
}

fn q4_1(b: Expr<'_>) -> Expr<'_> {
    less_minimum(fields(b.slice(1, 4, 16), 4, 16), half(b, 0), -half(b, 2))
}

fn q5_0(b: Expr<'_>) -> Expr<'_> {
    scaled(float(five_bits(b, 2)) - 16, half(b, 0))
}

fn q5_1(b: Expr<'_>) -> Expr<'_> {
    less_minimum(five_bits(b, 4), half(b, 0), -half(b, 2))
}

/// Four bytes of highest bits from `start` on, and then the other bits.
fn five_bits(b: Expr<'_>, start: usize) -> Expr<'_> {
    fields(b.slice(1, start + 4, 16), 4, 16) | (fields(b.slice(1, start, 4), 1, 1) << 4)
}

fn q2_k(b: Expr<'_>) -> Expr<'_> {
    let factors = b.slice(1, 0, 16);
    less_minimum(
        fields(b.slice(1, 16, 64), 2, 32),
        half(b, 80) * float(factors & 15),
        half(b, 82) * float(factors >> 4),
    )
}

fn q3_k(b: Expr<'_>) -> Expr<'_> {
    // The mask changes nothing, but shows that a code has three bits.
    let codes = (fields(b.slice(1, 32, 64), 2, 32) | (fields(b.slice(1, 0, 32), 1, 32) << 2)) & 7;
    let factors = fields(b.slice(1, 96, 8), 4, 8) | (fields(b.slice(1, 104, 4), 2, 4) << 4);
    scaled(float(codes) - 4, half(b, 108) * (float(factors) - 32))
}

fn q4_k(b: Expr<'_>) -> Expr<'_> {
    with_six_bit_factors(b, fields(b.slice(1, 16, 128), 4, 32))
}

fn q5_k(b: Expr<'_>) -> Expr<'_> {
    with_six_bit_factors(b, fields(b.slice(1, 48, 128), 4, 32) | (fields(b.slice(1, 16, 32), 1, 32) << 4))
}

/// Twelve bytes hold a factor of the scale and one of the minimum for each of eight groups. The first four of
/// each have a byte, whose two spare bits are the highest of the last four.
fn with_six_bit_factors<'g>(b: Expr<'g>, codes: Expr<'g>) -> Expr<'g> {
    let shared = b.slice(1, 12, 4);
    let factors = |start: usize, low_bits: Expr<'g>| {
        let own = b.slice(1, start, 4);
        float(b.builder().concat(1, &[own & 63, low_bits | ((own >> 6) << 4)]))
    };
    less_minimum(codes, half(b, 0) * factors(4, shared & 15), half(b, 2) * factors(8, shared >> 4))
}

fn q6_k(b: Expr<'_>) -> Expr<'_> {
    let codes = fields(b.slice(1, 0, 128), 4, 64) | (fields(b.slice(1, 128, 64), 2, 32) << 4);
    scaled(float(codes) - 32, half(b, 208) * float(b.slice(1, 192, 16).bitcast(DType::I8)))
}

fn iq4_nl(b: Expr<'_>) -> Expr<'_> {
    scaled(uneven_levels(b.slice(1, 2, 16)), half(b, 0))
}

fn iq4_xs(b: Expr<'_>) -> Expr<'_> {
    let factors = fields(b.slice(1, 4, 4), 4, 1) | (fields(b.slice(1, 2, 2), 2, 1) << 4);
    scaled(uneven_levels(b.slice(1, 8, 128)), half(b, 0) * (float(factors) - 32))
}

fn uneven_levels(bytes: Expr<'_>) -> Expr<'_> {
    const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let table = Tensor::new(&[LEVELS.len()], &LEVELS.map(f32::from)).expect("the shape is that of the list");
    bytes.builder().weight("levels", table).take(0, fields(bytes, 4, 16))
}

/// The fields of `bits` bits in each row: for each run of `run` bytes, the lowest field of each, then the next.
fn fields(bytes: Expr<'_>, bits: usize, run: usize) -> Expr<'_> {
    let (rows, width, per_byte) = (bytes.dim(0), bytes.dim(1), 8 / bits);
    let shifts = (bytes.builder().iota(per_byte) * bits as i64).cast(DType::U8).unsqueeze(1);
    let runs = bytes.reshape(dims![rows, width.floor_div(run), 1, run]);
    ((runs >> shifts) & ((1i64 << bits) - 1)).reshape(dims![rows, width * per_byte])
}

/// The `f16` at this place in each block, as `[blocks, 1]`.
fn half(b: Expr<'_>, start: usize) -> Expr<'_> {
    let byte = |position: usize| b.slice(1, position, 1).cast(DType::U16);
    float((byte(start) | (byte(start + 1) << 8)).bitcast(DType::F16))
}

fn float(x: Expr<'_>) -> Expr<'_> {
    x.cast(DType::F32)
}

/// `[blocks, values]` with a row for each of the groups that `parameter` has.
fn in_groups<'g>(x: Expr<'g>, parameter: Expr<'g>) -> Expr<'g> {
    x.reshape([Dim::product(&parameter.shape()), x.dim(1).floor_div(parameter.dim(1))])
}

fn scaled<'g>(levels: Expr<'g>, scales: Expr<'g>) -> Expr<'g> {
    in_groups(levels, scales) * in_groups(scales, scales)
}

/// `codes * scale - minimum`, with the minimum as a zero point. That rounds about as much as the subtraction would.
fn less_minimum<'g>(codes: Expr<'g>, scales: Expr<'g>, minima: Expr<'g>) -> Expr<'g> {
    /// A zero point that no code changes in `f32`. It stands in for the infinite one of a scale of 0.
    const SWAMPING: f64 = (1u32 << 30) as f64;
    let is_flat = scales.eq(0);
    let zeros = scales.ne(0).select(minima / scales, SWAMPING);
    let scales = is_flat.select(minima / SWAMPING, scales);
    (in_groups(float(codes), scales) - in_groups(zeros, scales)) * in_groups(scales, scales)
}

#[cfg(test)]
mod tests {
    use tensmith::{DType, Model, Options, Tensor};

    use super::Format;

    /// For a block of arbitrary bytes, by llama.cpp's `gguf` package: the sum of each value times the sine of its
    /// position, over the mean size of a value; and that mean.
    const EXPECTED: [(u32, f64, f64); 12] = [
        (2, 2.62966, 1.624878e+00),
        (3, 1.79319, 4.171967e+00),
        (6, -7.36316, 3.655975e+00),
        (7, 5.15760, 7.659851e+00),
        (8, 7.64246, 3.048047e+01),
        (10, 3.61076, 2.076063e+04),
        (11, 12.47071, 3.052899e+03),
        (12, -14.59641, 1.190499e+02),
        (13, 4.85768, 2.701411e+02),
        (14, -1.37035, 1.618373e+01),
        (20, 1.95375, 2.242612e+01),
        (23, -55.05190, 3.400005e+02),
    ];

    /// The weights of a matrix whose blocks are all `block`, as a product gives them, and how that reads them.
    fn through_a_product(format: Format, block: &[u8]) -> (Vec<f64>, &'static str) {
        const ROWS: usize = 32;
        let model = Model::build(|g| {
            let blocks = g.weight("w", Tensor::new(&[ROWS, format.bytes], &block.repeat(ROWS)).unwrap());
            let x = g.input("x", DType::F32, [format.values; 2]);
            g.output("y", x.matmul(format.expand(blocks).transpose(0, 1)));
        });
        let program = tensmith::compile(model.unwrap(), &Options::new().threads(1)).unwrap();
        let identity: Vec<f32> =
            (0..format.values.pow(2)).map(|at| f32::from(at % (format.values + 1) == 0)).collect();
        let y = program.run(&[("x", Tensor::new(&[format.values; 2], &identity).unwrap().as_ref())]).unwrap();
        let values = y["y"].iter().step_by(ROWS).map(|value| value.to_f64()).collect();
        (values, program.explain().unwrap().launches()[0].encodings[1])
    }

    #[test]
    fn each_format_has_the_values_of_ggml_and_stays_narrow() {
        for (kind, sum, mean) in EXPECTED {
            let format = Format::of_kind(kind).unwrap();
            let block: Vec<u8> =
                (0..format.bytes).map(|at| ((at * at * 37 + at * 102 + 44) % 251) as u8).collect();
            let (values, encoding) = through_a_product(format, &block);
            let own: f64 =
                values.iter().zip(1..).map(|(value, position)| value * f64::from(position).sin()).sum();
            assert!((own / mean - sum).abs() < 1e-4, "type {kind}: {}", own / mean);
            assert_ne!(encoding, "f32", "type {kind}");
        }
    }

    #[test]
    fn a_scale_of_zero_leaves_the_minimum() {
        let block = [&[0, 0][..], &tensmith::f16::from_f32(-2.5).to_le_bytes(), &[0xf7; 16]].concat();
        assert_eq!(through_a_product(Format::of_kind(3).unwrap(), &block).0, [-2.5; 32]);
    }
}
