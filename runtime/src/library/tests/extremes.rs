//! Products of operands that are subnormal, huge or not finite. Each sum is held to the size of its own
//! terms, so nothing may be lost beside a larger sum, or leak from it.

use super::*;

/// A sum in f64, and the sum of its terms' sizes.
#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    size: f64,
}

impl Sum {
    fn of(terms: impl Iterator<Item = f64>) -> Sum {
        terms.fold(Sum::default(), |sum, term| Sum { value: sum.value + term, size: sum.size + term.abs() })
    }
}

/// Runs `call` on every library. No sum has over 1,000 terms, each of which may round as a subnormal.
#[track_caller]
fn check_sums(case: &dyn std::fmt::Debug, expected: &[Sum], call: impl Fn(&Library) -> Vec<f32>) {
    let unit = |sum: &Sum| if sum.size.is_finite() { sum.size + 1e7 * LEAST_SUBNORMAL } else { 1.0 };
    let in_units: Vec<f64> = expected.iter().map(|sum| sum.value / unit(sum)).collect();
    check(case, &in_units, 5e-6, |library| {
        call(library).into_iter().zip(expected).map(|(actual, sum)| f64::from(actual) / unit(sum)).collect()
    });
}

/// Random elements, each of which `change` is given with its position.
fn changed(random: &mut Random, dtype: DType, len: usize, change: impl Fn(usize, f32) -> f32) -> Data {
    let values = random.data(DType::F32, len).values.into_iter().enumerate();
    Data::new(dtype, &values.map(|(position, value)| change(position, value as f32)).collect::<Vec<_>>())
}

/// Factors on the even and the odd rows of A, and on the even and the odd columns of B.
const SIZES: [[[f32; 2]; 2]; 6] = [
    [[1e-39, 1e-39], [1e18, 1.0]],
    [[1e30, 1.0], [1e-40, 1e-40]],
    [[1.0, 1.0], [1.0, 1e-39]],
    [[1e-39, 1e35], [1.0, 1e-39]],
    [[1e-39, 1.0], [1e-39, 1e35]],
    [[1.0, f32::INFINITY], [1e-39, 1.0]],
];

#[test]
fn subnormals_count_in_a_matmul() {
    let mut random = Random(20);
    for [a_sizes, b_sizes] in SIZES {
        for ([m, k, n], dtype) in
            [([2, 40, 256], DType::F32), ([30, 800, 70], DType::F32), ([9, 70, 40], DType::BF16)]
        {
            let a = changed(&mut random, dtype, m * k, |at, value| value * a_sizes[at / k % 2]);
            let b = changed(&mut random, dtype, k * n, |at, value| value * b_sizes[at % 2]);
            let sum =
                |at: usize| Sum::of((0..k).map(|i| a.values[at / n * k + i] * b.values[i * n + at % n]));
            let expected: Vec<Sum> = (0..m * n).map(sum).collect();
            let a = a.matrix([k as isize, 1]);
            let b = b.matrix([n as isize, 1]);
            for is_packed in [false, true] {
                // SAFETY: the operands were made with these sizes and strides.
                check_sums(&(a_sizes, b_sizes, m, is_packed), &expected, |library| unsafe {
                    let packed = library.pack(b, &[], k, n, Precision::Full).unwrap();
                    let b = if is_packed { Rhs::Packed(&packed) } else { Rhs::Strided(b) };
                    through_memory(m, n, [n, 1], |out| {
                        library.matmul(&Matmul { batch: &[], m, k, n, a, b, out })
                    })
                });
            }
        }
    }
}

#[test]
fn weights_are_lifted_if_that_pays_and_loses_none() {
    let is_lifted = |tiny: usize, largest: f32| {
        let mut weights = vec![0.0; 512 * 512];
        weights[..tiny].fill(1e-40);
        weights[tiny] = largest;
        let weights = Data::new(DType::F32, &weights);
        // SAFETY: the weights were made with these sizes and strides.
        let packed =
            unsafe { LIBRARIES[0][1].pack(weights.matrix([512, 1]), &[], 512, 512, Precision::Full) };
        packed.unwrap().is_lifted
    };
    assert!(is_lifted(512, 1.0));
    assert!(!is_lifted(1, 1.0));
    assert!(!is_lifted(512, 1e30));
}

#[test]
fn extreme_rows_count_against_quantized_weights() {
    const K: usize = 32;
    let mut block = f16::from_f32(1.0 / 256.0).to_le_bytes().to_vec();
    block.extend(1..=K as u8);
    for element in [1e-36, 1e-40, 1e37, f32::INFINITY] {
        let a = Data::new(DType::F32, &[element; K]);
        let expected = Sum::of((1..=K).map(|weight| f64::from(element) * weight as f64 / 256.0));
        check_sums(&element, &[expected], |library| {
            let packed = library.pack_quantized(&block, BlockFormat::Q8_0, K, 1).unwrap();
            let (a, b) = (a.matrix([0, 1]), Rhs::Packed(&packed));
            // SAFETY: `a` is one row of that length.
            through_epilogue(1, 1, |out| unsafe {
                library.matmul(&Matmul { batch: &[], m: 1, k: K, n: 1, a, b, out })
            })
        });
    }
}

/// A padded 3 by 3 convolution of one square image, with as many channels out as in.
#[derive(Clone, Copy, Debug)]
struct Square {
    side: usize,
    channels: usize,
    groups: usize,
    method: ConvMethod,
}

const LARGE_TILES: Square =
    Square { side: 18, channels: 40, groups: 1, method: ConvMethod::Winograd { tile: 4 } };
const SMALL_TILES: Square =
    Square { side: 7, channels: 100, method: ConvMethod::Winograd { tile: 2 }, ..LARGE_TILES };
const DIRECT: Square = Square { side: 6, method: ConvMethod::Direct(Precision::Full), ..LARGE_TILES };
const DEPTHWISE: Square = Square { groups: 40, method: ConvMethod::Depthwise, ..LARGE_TILES };

impl Square {
    fn input_len(self) -> usize {
        self.side * self.side * self.channels
    }

    /// The input channels of a group.
    fn depth(self) -> usize {
        self.channels / self.groups
    }

    /// The filter is `[out_channels, 3, 3, depth]`.
    fn filter_len(self) -> usize {
        self.channels * 9 * self.depth()
    }

    fn run(self, library: &Library, x: &Data, w: &Data) -> Vec<f32> {
        let Square { side, channels, groups, .. } = self;
        let axes =
            [ConvAxis { input: side, output: side, taps: 3, stride: 1, dilation: 1, pad_before: 1 }; 2];
        let shape = ConvShape { images: 1, axes: &axes, channels, out_channels: channels, groups };
        let depth = self.depth() as isize;
        let source = FilterSource { first_tap: w.matrix([9 * depth, 1]), tap_strides: [3 * depth, depth, 0] };
        // SAFETY: the operands were made with these sizes and strides.
        unsafe {
            let packed = library.pack_filter(&shape, source, self.method).unwrap();
            assert_eq!(packed.method() == "direct", matches!(self.method, ConvMethod::Direct(_)));
            let filter = Filter::Packed(&packed);
            through_memory(side * side, channels, [channels, 1], |out| {
                library.convolution(&Convolution {
                    shape,
                    x: x.words.as_ptr().cast(),
                    x_dtype: x.dtype,
                    filter,
                    out,
                })
            })
        }
    }

    #[track_caller]
    fn check(self, case: &dyn std::fmt::Debug, x: &Data, w: &Data) {
        let Square { side, channels, .. } = self;
        let depth = self.depth();
        let sum = |at: usize| {
            let (pixel, out) = (at / channels, at % channels);
            Sum::of((0..9 * depth).filter_map(|step| {
                let line = (pixel / side + step / depth / 3).checked_sub(1).filter(|&line| line < side)?;
                let col = (pixel % side + step / depth % 3).checked_sub(1).filter(|&col| col < side)?;
                let channel = out / depth * depth + step % depth;
                Some(x.values[(line * side + col) * channels + channel] * w.values[out * 9 * depth + step])
            }))
        };
        let expected: Vec<Sum> = (0..self.input_len()).map(sum).collect();
        check_sums(&(self, case), &expected, |library| self.run(library, x, w));
    }
}

#[test]
fn subnormals_count_in_a_convolution() {
    let mut random = Random(21);
    for square in [LARGE_TILES, DIRECT, DEPTHWISE] {
        for [x_sizes, w_sizes] in &SIZES[..4] {
            let x_size = |at: usize| x_sizes[2 * at / square.input_len()];
            let w_size = |at: usize| w_sizes[at / (9 * square.depth()) % 2];
            let x = changed(&mut random, DType::F32, square.input_len(), |at, value| value * x_size(at));
            let w = changed(&mut random, DType::F32, square.filter_len(), |at, value| value * w_size(at));
            square.check(&(x_sizes, w_sizes), &x, &w);
        }
    }
}

#[test]
fn a_pixel_without_data_stays_in_its_window() {
    let mut random = Random(22);
    for square in [LARGE_TILES, SMALL_TILES] {
        let Square { side, channels, .. } = square;
        let w = changed(&mut random, DType::F32, square.filter_len(), |_, value| value / 128.0);
        for marker in [f32::NAN, f32::INFINITY, -3.4e38, 1e20, -9999.0] {
            // In all channels of one pixel, in the last channel of another, and in the last element.
            let pixels = [(); 2].map(|()| random.below(side * side));
            let is_marked = |at: usize| {
                at / channels == pixels[0]
                    || [pixels[1] + 1, side * side].map(|end| end * channels - 1).contains(&at)
            };
            let x = changed(&mut random, DType::F32, square.input_len(), |at, value| {
                if is_marked(at) { marker } else { value }
            });
            square.check(&(marker, pixels), &x, &w);
        }
    }
}

#[test]
fn a_marker_is_seen_beside_a_channel_in_a_larger_unit() {
    let mut random = Random(23);
    let square = LARGE_TILES;
    let unit = |at: usize| if at.is_multiple_of(square.channels) { 1e5 } else { 1.0 };
    let w = changed(&mut random, DType::F32, square.filter_len(), |at, value| value / unit(at));
    let marked = 100 * square.channels + 3;
    let x = changed(&mut random, DType::F32, square.input_len(), |at, value| {
        if at == marked { -99999.0 } else { value * unit(at) }
    });
    square.check(&"units", &x, &w);
}

#[test]
fn the_transforms_do_not_overflow_a_finite_sum() {
    let mut random = Random(24);
    let x = changed(&mut random, DType::F32, LARGE_TILES.input_len(), |_, value| value * 3e38);
    let w = changed(&mut random, DType::F32, LARGE_TILES.filter_len(), |_, value| value / 1000.0);
    LARGE_TILES.check(&"huge", &x, &w);
}

#[test]
fn sparse_activations_spoil_no_tile() {
    let mut random = Random(25);
    let square = LARGE_TILES;
    // Three in four are zero, and the rest have a long tail.
    let rectified = |_, value: f32| if value > 0.5 { -(2.0 - 2.0 * value).ln() } else { 0.0 };
    let x = changed(&mut random, DType::F32, square.input_len(), rectified);
    let w = random.data(DType::F32, square.filter_len());
    let library = &LIBRARIES[0][0];
    let plain = square.run(library, &x, &w);
    // A NaN in each tile spoils them all. The pixels that it misses then have the direct method's bits.
    let mut values: Vec<f32> = x.values.iter().map(|&value| value as f32).collect();
    for line in (0..square.side).step_by(4) {
        for col in (0..square.side).step_by(4) {
            values[(line * square.side + col) * square.channels] = f32::NAN;
        }
    }
    let direct = square.run(library, &Data::new(DType::F32, &values), &w);
    for (plain, direct) in plain.chunks(square.channels).zip(direct.chunks(square.channels)) {
        assert_ne!(plain, direct);
    }
}
