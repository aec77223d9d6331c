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
    /// `None` for an epilogue.
    out: Option<Layout>,
}

const PLAIN: Case = Case {
    batch: [1, 1],
    mkn: [1, 1, 1],
    a: (DType::F32, Layout::Rows),
    b: (DType::F32, Layout::Rows),
    packed: true,
    out: None,
};

fn check_case(case: Case, random: &mut Random) {
    let Case { batch: [outer, inner], mkn: [m, k, n], .. } = case;
    let mut operand = |(dtype, layout): (DType, Layout), count: usize, rows: usize, cols: usize| {
        let strides = layout.strides(rows, cols);
        let step = (rows * strides[0]).max(cols * strides[1]);
        (random.data(dtype, count * step), strides, step)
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
    check(&case, &expected, 1e-6 * k as f64, |library| {
        let (a, b) = (a.matrix(signed(a_strides)), b.matrix(signed(b_strides)));
        let b_batch = [BatchAxis { size: outer, strides: [b_step as isize] }];
        // SAFETY: the operands were made with these sizes and strides.
        let packed = case.packed.then(|| unsafe { library.pack(b, &b_batch, k, n) }.unwrap());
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
        match out_strides {
            Some(strides) => through_memory(rows, n, strides, call),
            None => through_epilogue(rows, n, call),
        }
    });
}

#[test]
fn every_tile_shape_in_every_format() {
    let mut random = Random(1);
    for dtype in FLOATS {
        for m in 1..=7 {
            check_case(Case { mkn: [m, 11, 150], b: (dtype, Layout::Columns), ..PLAIN }, &mut random);
        }
    }
}

#[test]
fn sizes_that_span_several_blocks() {
    let mut random = Random(2);
    for mkn in [[600, 20, 40], [14, 1700, 130], [1, 900, 700], [30, 9, 1100]] {
        for (packed, out) in [(true, None), (true, Some(Layout::Rows)), (false, Some(Layout::Rows))] {
            check_case(Case { mkn, packed, out, ..PLAIN }, &mut random);
        }
    }
}

#[test]
fn random_layouts_and_sizes() {
    use Layout::*;
    let mut random = Random(3);
    for _ in 0..300 {
        let case = Case {
            batch: [(); 2].map(|()| random.pick(&[0, 1, 1, 1, 1, 2, 2, 3])),
            mkn: [(); 3].map(|()| random.pick(&[0, 1, 1, 2, 3, 7, 8, 13, 16, 32, 33, 47, 64])),
            a: (random.pick(&FLOATS), random.pick(&[Rows, Rows, Columns, Spaced, Broadcast])),
            b: (random.pick(&FLOATS), random.pick(&[Rows, Rows, Columns, Spaced, Broadcast])),
            packed: random.pick(&[true, false]),
            out: random.pick(&[None, None, Some(Rows), Some(Columns), Some(Spaced)]),
        };
        check_case(case, &mut random);
    }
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
fn the_callers_code_keeps_its_subnormals() {
    let halve = || std::hint::black_box(f32::MIN_POSITIVE) / 2.0;
    let one = Data::new(DType::F32, &[1.0]);
    let (a, b) = (one.matrix([1, 1]), Rhs::Strided(one.matrix([1, 1])));
    let out = Destination::Epilogue { scratch_bytes: 0, run: &|_, _| assert_ne!(halve().to_bits(), 0) };
    // SAFETY: both operands have their one element.
    unsafe { LIBRARIES[0][0].matmul(&Matmul { batch: &[], m: 1, k: 1, n: 1, a, b, out }) };
    assert_ne!(halve().to_bits(), 0);
}
