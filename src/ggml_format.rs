//! ggml's quantized formats, as arithmetic on their bytes.
//!
//! Each comes out as `(codes - zero) * scale` or `table[codes] * scale`, in which the compiler finds the codes
//! again, so that it can keep them narrow.

use std::fmt;

use tensmith_ir::{BlockFormat, DType, Dim, Expr, Tensor, dims};

/// One of the ways in which ggml and GGUF files store a row of weights in blocks.
///
/// ```
/// use tensmith::{DType, GgmlFormat, Model};
///
/// let format = GgmlFormat::from_name("q4_K").unwrap();
/// Model::build(|g| {
///     let blocks = g.input("blocks", DType::U8, [3, 2 * format.block_bytes()]);
///     g.output("rows_of_512", format.expand(blocks));
/// })?;
/// # Ok::<(), tensmith::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GgmlFormat {
    position: usize,
}

struct Layout {
    /// Among ggml's types.
    number: u32,
    name: &'static str,
    values: usize,
    bytes: usize,
    expansion: Expansion,
}

/// From `[blocks, bytes]` to `[groups, values of a group]`.
type Spelling = fn(Expr<'_>) -> Expr<'_>;

enum Expansion {
    Native(BlockFormat),
    Spelled(Spelling),
}

const fn spelled(number: u32, name: &'static str, values: usize, bytes: usize, expand: Spelling) -> Layout {
    Layout { number, name, values, bytes, expansion: Expansion::Spelled(expand) }
}

const fn native(number: u32, name: &'static str, format: BlockFormat) -> Layout {
    let expansion = Expansion::Native(format);
    Layout { number, name, values: BlockFormat::VALUES, bytes: format.block_bytes(), expansion }
}

static LAYOUTS: [Layout; 12] = [
    native(2, "q4_0", BlockFormat::Q4_0),
    spelled(3, "q4_1", 32, 20, q4_1),
    spelled(6, "q5_0", 32, 22, q5_0),
    spelled(7, "q5_1", 32, 24, q5_1),
    native(8, "q8_0", BlockFormat::Q8_0),
    spelled(10, "q2_K", 256, 84, q2_k),
    spelled(11, "q3_K", 256, 110, q3_k),
    spelled(12, "q4_K", 256, 144, q4_k),
    spelled(13, "q5_K", 256, 176, q5_k),
    spelled(14, "q6_K", 256, 210, q6_k),
    spelled(20, "iq4_nl", 32, 18, iq4_nl),
    spelled(23, "iq4_xs", 256, 136, iq4_xs),
];

impl GgmlFormat {
    /// The format with this number among ggml's types, as a GGUF file gives it, if it is supported.
    pub fn from_number(number: u32) -> Option<GgmlFormat> {
        LAYOUTS.iter().position(|layout| layout.number == number).map(|position| GgmlFormat { position })
    }

    /// The format that ggml calls so, such as `q4_K`, if it is supported.
    pub fn from_name(name: &str) -> Option<GgmlFormat> {
        LAYOUTS.iter().position(|layout| layout.name == name).map(|position| GgmlFormat { position })
    }

    /// How many values a block holds.
    pub fn block_values(self) -> usize {
        self.layout().values
    }

    /// How many bytes a block takes.
    pub fn block_bytes(self) -> usize {
        self.layout().bytes
    }

    /// The compiler's name for it, if every device's products read it as it is.
    pub fn native(self) -> Option<BlockFormat> {
        if let Expansion::Native(format) = self.layout().expansion { Some(format) } else { None }
    }

    /// The `f32` values of `u8` rows of whole blocks, which lie along the last axis.
    #[track_caller]
    pub fn expand(self, rows: Expr<'_>) -> Expr<'_> {
        match self.layout().expansion {
            Expansion::Native(format) => rows.dequantize(format),
            Expansion::Spelled(expand) => {
                let mut shape = rows.shape();
                let row_bytes = shape.pop().unwrap_or(Dim::ONE);
                if rows.dtype() != DType::U8 || row_bytes.exact_div(self.block_bytes()).is_none() {
                    return rows.fail(format!("{} is not rows of whole blocks of {self:?}", rows.ty()));
                }
                let per_row = row_bytes.floor_div(self.block_bytes());
                let blocks = rows.reshape(dims![Dim::product(&shape) * per_row, self.block_bytes()]);
                shape.push(per_row * self.block_values());
                expand(blocks).reshape(shape)
            }
        }
    }

    fn layout(self) -> &'static Layout {
        &LAYOUTS[self.position]
    }
}

impl fmt::Debug for GgmlFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.layout().name)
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
