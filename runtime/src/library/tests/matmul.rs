//! Matmul over sizes, dtypes, layouts and destinations.

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Rows,
    Columns,
    /// Gaps between both rows and columns.
    Spaced,
    /// The same row over and over.
    Broadcast,
}

impl Layout {
    fn strides(self, rows: usize, cols: usize) -> [usize; 2] {
        match self {
            Layout::Rows => [cols, 1],
            Layout::Columns => [1, rows],
            Layout::Spaced => [2 * cols + 3, 2],
            Layout::Broadcast => [0, 1],
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// Two batch axes. A is broadcast along the outer one, and B along the inner.
    batch: [usize; 2],
    mkn: [usize; 3],
    a: (DType, Layout),
    b: (DType, Layout),
    packed: bool,
    precision: Precision,
    /// `None` for an epilogue.
    out: Option<Layout>,
}

const BYTES: [DType; 2] = [DType::I8, DType::U8];

const PLAIN: Case = Case {
    batch: [1, 1],
    mkn: [1, 1, 1],
    a: (DType::F32, Layout::Rows),
    b: (DType::F32, Layout::Rows),
    packed: true,
    precision: Precision::Full,
    out: None,
};

fn check_case(case: Case, random: &mut Random) {
    let Case { batch: [outer, inner], mkn: [m, k, n], .. } = case;
    let mut operand = |(dtype, layout): (DType, Layout), count: usize, rows: usize, cols: usize| {
        let strides = layout.strides(rows, cols);
        let step = (rows * strides[0]).max(cols * strides[1]);
        (random.data_for(case.precision, dtype, count * step), strides, step)
    };
    let (a, a_strides, a_step) = operand(case.a, inner, m, k);
    let (b, b_strides, b_step) = operand(case.b, outer, k, n);
    let rows = outer * inner * m;
    let element = |index: usize| {
        let (batch, row, col) = (index / n / m, index / n % m, index % n);
        let (a_at, b_at) =
            (batch % inner * a_step + row * a_strides[0], batch / inner * b_step + col * b_strides[1]);
        (0..k).map(|i| a.values[a_at + i * a_strides[1]] * b.values[b_at + i * b_strides[0]]).sum()
    };
    let expected: Vec<f64> = (0..rows * n).map(element).collect();
    let signed = |strides: [usize; 2]| strides.map(|stride| stride as isize);
    let out_strides = case.out.map(|layout| layout.strides(rows, n));
    let integers = !case.a.0.is_float();
    check(&case, &expected, if integers { 0.0 } else { 1e-6 * k as f64 }, |library| {
        let (a, b) = (a.matrix(signed(a_strides)), b.matrix(signed(b_strides)));
        let b_batch = [BatchAxis { size: outer, strides: [b_step as isize] }];
        let packed = case.packed.then(|| {
            // SAFETY: the operands were made with these sizes and strides.
            unsafe { library.pack(b, &b_batch, k, n, precision_on(library, case.precision)) }.unwrap()
        });
        let (b, b_step) =
            packed.as_ref().map_or((Rhs::Strided(b), b_step), |packed| (Rhs::Packed(packed), 1));
        let out_step = m * out_strides.map_or(0, |strides| strides[0]);
        let batch = [
            BatchAxis { size: outer, strides: [0, b_step as isize, (inner * out_step) as isize] },
            BatchAxis { size: inner, strides: [a_step as isize, 0, out_step as isize] },
        ];
        // SAFETY: likewise.
        let call =
            |out: Destination<'_>| unsafe { library.matmul(&Matmul { batch: &batch, m, k, n, a, b, out }) };
        let sums = match out_strides {
            Some(strides) => through_memory(rows, n, strides, call),
            None => through_epilogue(rows, n, call),
        };
        sums.into_iter()
            .map(|sum| if integers { f64::from(sum.to_bits() as i32) } else { sum.into() })
            .collect()
    });
}

#[test]
fn every_tile_shape_in_every_format() {
    let mut random = Random(1);
    for dtype in FLOATS.into_iter().chain(BYTES) {
        let a = (if dtype.is_float() { DType::F32 } else { dtype }, Layout::Rows);
        for m in 1..=7 {
            check_case(Case { mkn: [m, 11, 150], a, b: (dtype, Layout::Columns), ..PLAIN }, &mut random);
        }
    }
}

#[test]
fn few_rows_by_columns_that_are_not_packed() {
    let mut random = Random(11);
    for (m, dtype) in (1..=4).flat_map(|m| FLOATS.map(|dtype| (m, dtype))) {
        for (batch, k, n) in [([1, 1], 64, 1), ([2, 1], 77, 50), ([1, 1], 4200, 100)] {
            let (a, b) = ((dtype, Layout::Rows), (dtype, Layout::Columns));
            let out = random.pick(&[None, Some(Layout::Rows), Some(Layout::Spaced)]);
            check_case(Case { batch, mkn: [m, k, n], a, b, packed: false, out, ..PLAIN }, &mut random);
        }
    }
}

#[test]
fn last_panels_of_every_width() {
    let mut random = Random(10);
    for (m, n) in [1, 2, 5, 131].into_iter().flat_map(|m| (4..=144).step_by(4).map(move |n| (m, n))) {
        for out in [None, Some(Layout::Rows)] {
            check_case(Case { mkn: [m, 3, n], out, ..PLAIN }, &mut random);
        }
    }
}

#[test]
fn sizes_that_span_several_blocks() {
    let mut random = Random(2);
    for mkn in [[600, 20, 40], [14, 1700, 130], [1, 900, 700], [30, 9, 1100], [700, 4, 400]] {
        for (packed, out) in [(true, None), (true, Some(Layout::Rows)), (false, Some(Layout::Rows))] {
            let b = (random.pick(&FLOATS), random.pick(&[Layout::Rows, Layout::Columns]));
            check_case(Case { mkn, packed, out, b, ..PLAIN }, &mut random);
            let [a, b] = [(); 2].map(|()| (random.pick(&BYTES), Layout::Rows));
            check_case(Case { mkn, packed, out, a, b, ..PLAIN }, &mut random);
        }
    }
}

#[test]
fn random_layouts_and_sizes() {
    use Layout::*;
    let mut random = Random(3);
    for _ in 0..400 {
        let dtypes = random.pick(&[&FLOATS[..], &FLOATS, &BYTES]);
        let case = Case {
            batch: [(); 2].map(|()| random.pick(&[0, 1, 1, 1, 1, 2, 2, 3])),
            mkn: [(); 3].map(|()| random.pick(&[0, 1, 1, 2, 3, 7, 8, 13, 16, 32, 33, 47, 64])),
            a: (random.pick(dtypes), random.pick(&[Rows, Rows, Columns, Spaced, Broadcast])),
            b: (random.pick(dtypes), random.pick(&[Rows, Rows, Columns, Spaced, Broadcast])),
            packed: random.pick(&[true, false]),
            precision: random.pick(&[Precision::Full, Precision::Bf16]),
            out: random.pick(&[None, None, Some(Rows), Some(Columns), Some(Spaced)]),
        };
        check_case(case, &mut random);
    }
}

#[test]
fn approximate_products_of_every_shape() {
    let (mut random, precision) = (Random(11), Precision::Bf16);
    let small = (1..=7).map(|m| [m, 31 + m, 150]);
    for mkn in small.chain([[300, 65, 40], [14, 3301, 130], [1, 900, 700]]) {
        for (dtype, layout) in FLOATS.into_iter().zip([Layout::Rows, Layout::Columns, Layout::Rows]) {
            let b = (random.pick(&FLOATS), random.pick(&[Layout::Rows, Layout::Columns]));
            let out = random.pick(&[None, Some(Layout::Rows)]);
            check_case(Case { mkn, a: (dtype, layout), b, precision, out, ..PLAIN }, &mut random);
        }
    }
}

#[test]
fn products_round_their_operands_only_if_asked() {
    // In bf16, the first rounds up and the second down.
    let [a, b] = [1.0 + 3.0 / 512.0, 1.0 + 1.0 / 512.0].map(|value| Data::new(DType::F32, &[value]));
    let (precise, rounded) = (a.values[0] * b.values[0], 1.0 + 1.0 / 128.0);
    for [library, _] in LIBRARIES.iter() {
        for (k, wanted) in [(32, Precision::Full), (31, Precision::Bf16), (32, Precision::Bf16)] {
            let precision = precision_on(library, wanted);
            // SAFETY: both operands repeat their one element.
            let sums = through_epilogue(1, 1, |out| unsafe {
                let packed = library.pack(b.matrix([0, 0]), &[], k, 1, precision).unwrap();
                let (a, b) = (a.matrix([0, 0]), Rhs::Packed(&packed));
                library.matmul(&Matmul { batch: &[], m: 1, k, n: 1, a, b, out })
            });
            let each = if precision == Precision::Bf16 { rounded } else { precise };
            assert_eq!(f64::from(sums[0]), k as f64 * each, "{k}, {precision:?}, {:?}", library.machine);
        }
    }
}

#[test]
fn a_long_sum_keeps_its_digits() {
    let (k, tenth) = (300_000, Data::new(DType::F32, &[0.1]));
    let expected = k as f64 * tenth.values[0].powi(2);
    check(&"a long sum", &[expected], 2e-5 * expected, |library| {
        let (a, b) = (tenth.matrix([0, 0]), Rhs::Strided(tenth.matrix([0, 0])));
        // SAFETY: both operands repeat their one element.
        through_epilogue(1, 1, |out| unsafe {
            library.matmul(&Matmul { batch: &[], m: 1, k, n: 1, a, b, out })
        })
    });
}

#[test]
fn negative_strides_nan_and_infinity() {
    let a = Data::new(DType::F32, &[1.0, 2.0, f32::INFINITY, 0.0, f32::NAN, 1.0]);
    let b = Data::new(DType::F32, &[1.0, 0.0, 3.0, 4.0]);
    check(&"flipped rows", &[f64::NAN, f64::NAN, f64::INFINITY, f64::NAN, 7.0, 8.0], 0.0, |library| {
        let (a, b) = (a.matrix([-2, 1]).offset(4), Rhs::Strided(b.matrix([2, 1])));
        // SAFETY: `a` starts at its last row and steps back to its first.
        through_epilogue(3, 2, |out| unsafe {
            library.matmul(&Matmul { batch: &[], m: 3, k: 2, n: 2, a, b, out })
        })
    });
}

#[test]
fn extreme_bytes_do_not_saturate() {
    let extremes = [(DType::U8, 255.0), (DType::I8, -128.0), (DType::I8, 127.0)];
    for (a, b) in extremes.into_iter().flat_map(|a| extremes.map(|b| (a, b))) {
        let [left, right] = [a, b].map(|(dtype, value)| Data::new(dtype, &[value; 200]));
        check(&(a, b), &[f64::from(200.0 * a.1 * b.1)], 0.0, |library| {
            let (a, b) = (left.matrix([0, 1]), Rhs::Strided(right.matrix([1, 0])));
            // SAFETY: both operands have 200 elements.
            let call = |out: Destination<'_>| unsafe {
                library.matmul(&Matmul { batch: &[], m: 1, k: 200, n: 1, a, b, out })
            };
            vec![through_epilogue(1, 1, call)[0].to_bits() as i32]
        });
    }
}

#[test]
fn quantized_weights() {
    let mut random = Random(9);
    for format in [BlockFormat::Q8_0, BlockFormat::Q4_0] {
        let few_rows = [2, 3, 4, 5, 11].map(|m| [m, 96, 97]);
        for [m, k, n] in [[1, 0, 5], [1, 32, 1], [1, 864, 150], [13, 864, 70]].into_iter().chain(few_rows) {
            let (mut blocks, mut b) = (Vec::new(), Vec::new());
            for _ in 0..n * k / 32 {
                let scale = f16::from_f32(random.pick(&[0.0, 0.007, -0.003, 1e-6]));
                let bytes: Vec<u8> = (2..format.block_bytes()).map(|_| random.below(256) as u8).collect();
                let integer = |i: usize| match format {
                    BlockFormat::Q8_0 => bytes[i] as i8,
                    _ => (bytes[i % 16] >> (i / 16 * 4) & 15) as i8 - 8,
                };
                b.extend((0..32).map(|i| f64::from(scale) * f64::from(integer(i))));
                blocks.extend(scale.to_le_bytes().into_iter().chain(bytes));
            }
            let a = random.data(DType::F32, m * k);
            let element = |at: usize| (0..k).map(|i| a.values[at / n * k + i] * b[at % n * k + i]).sum();
            check(&(format, m, k, n), &(0..m * n).map(element).collect::<Vec<_>>(), 2e-5, |library| {
                let packed = library.pack_quantized(&blocks, format, k, n).unwrap();
                let (a, b) = (a.matrix([k as isize, 1]), Rhs::Packed(&packed));
                // SAFETY: `a` has `m * k` elements.
                through_epilogue(m, n, |out| unsafe {
                    library.matmul(&Matmul { batch: &[], m, k, n, a, b, out })
                })
            });
        }
    }
}

/// Weights like a real model's, of which a few pairs would saturate a 16-bit sum.
#[test]
fn small_weights_with_a_few_large_ones() {
    let mut random = Random(10);
    let (k, n) = (3300, 70);
    for (m, a_dtype, b_dtype) in
        [(1, DType::U8, DType::I8), (8, DType::I8, DType::U8), (9, DType::U8, DType::I8)]
    {
        let zero = if b_dtype == DType::U8 { 128.0 } else { 0.0 };
        let mut b: Vec<f32> = (0..k * n).map(|_| zero + random.below(129) as f32 - 64.0).collect();
        for _ in 0..150 {
            let at = random.below(k * n / 2) * 2;
            b[at..at + 2].fill(zero + random.pick(&[-128.0, -65.0, 65.0, 127.0]));
        }
        let (a, b) = (random.data(a_dtype, m * k), Data::new(b_dtype, &b));
        let element = |at: usize| (0..k).map(|i| a.values[at / n * k + i] * b.values[at % n * k + i]).sum();
        check(&(m, a_dtype, b_dtype), &(0..m * n).map(element).collect::<Vec<_>>(), 0.0, |library| {
            // SAFETY: `b` has `k * n` elements.
            let packed =
                unsafe { library.pack(b.matrix([1, k as isize]), &[], k, n, Precision::Full) }.unwrap();
            let narrow = library.machine.has_dot_narrow_quads() && !library.machine.has_dot_quads();
            assert_eq!(packed.remainders.is_some(), narrow);
            let (a, b) = (a.matrix([k as isize, 1]), Rhs::Packed(&packed));
            // SAFETY: `a` has `m * k` elements.
            let sums = through_epilogue(m, n, |out| unsafe {
                library.matmul(&Matmul { batch: &[], m, k, n, a, b, out })
            });
            sums.into_iter().map(|sum| sum.to_bits() as i32).collect()
        });
    }
}
