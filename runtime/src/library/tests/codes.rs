//! Products by codes with scales, over bits, groups, levels and the shapes of tiles.

use super::*;

const SHAPES: [[usize; 3]; 7] =
    [[1, 0, 5], [1, 32, 1], [1, 256, 700], [2, 64, 33], [7, 128, 97], [12, 64, 16], [71, 896, 70]];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Zero,
    Zeros,
    Table,
}

/// Weights `[k, n]`, as they are stored and as their values.
struct Case {
    form: (usize, usize, Kind),
    codes: Vec<u8>,
    scales: Data,
    zeros: Data,
    table: [f32; 16],
    /// One column after another.
    values: Vec<f64>,
}

impl Case {
    fn new(random: &mut Random, (bits, group, kind): (usize, usize, Kind), k: usize, n: usize) -> Case {
        let codes: Vec<u8> = (0..n * k * bits / 8).map(|_| random.below(256) as u8).collect();
        let dtype = random.pick(&FLOATS);
        let scales = random.data(dtype, n * k / group).times(1.0 / (1 << bits) as f32);
        let zeros: Vec<f32> = (0..n * k / group).map(|_| random.below(1 << bits) as f32).collect();
        let table = std::array::from_fn(|_| random.below(33) as f32 / 4.0 - 4.0);
        let value = |at: usize| {
            let code = usize::from(codes[at * bits / 8]) >> (at * bits % 8) & ((1 << bits) - 1);
            let level = match kind {
                Kind::Zero => code as f32 - (1 << (bits - 1)) as f32,
                Kind::Zeros => code as f32 - zeros[at / group],
                Kind::Table => table[code],
            };
            f64::from(level) * scales.values[at / group]
        };
        let values = (0..n * k).map(value).collect();
        Case { form: (bits, group, kind), codes, scales, zeros: Data::new(DType::F32, &zeros), table, values }
    }

    /// Checks what `multiply` hands to an epilogue against the product of `a`.
    #[track_caller]
    fn check(
        &self,
        [m, k, n]: [usize; 3],
        a: &[f64],
        tolerance: f64,
        multiply: impl Fn(&Library, CodedWeights<'_>, Destination<'_>),
    ) {
        let (bits, group, kind) = self.form;
        let element = |at: usize| (0..k).map(|i| a[at / n * k + i] * self.values[at % n * k + i]).sum();
        check(&(self.form, m, k, n), &(0..m * n).map(element).collect::<Vec<_>>(), tolerance, |library| {
            let [scales, zeros] = [&self.scales, &self.zeros].map(|data| {
                let bytes = &bytemuck::cast_slice(&data.words)[..data.values.len() * data.dtype.size_bytes()];
                library.pack_bands(bytes, data.dtype, n, k / group).unwrap()
            });
            let codes = library.pack_bands(&self.codes, DType::U8, n, k * bits / 32).unwrap();
            let levels = match kind {
                Kind::Zero => Levels::Zero((1 << (bits - 1)) as f32),
                Kind::Zeros => Levels::Zeros(&zeros),
                Kind::Table => Levels::Table(&self.table),
            };
            let weights = CodedWeights { bits, group, codes: &codes, scales: &scales, levels };
            through_epilogue(m, n, |out| multiply(library, weights, out))
        });
    }

    #[track_caller]
    fn check_floats(&self, [m, k, n]: [usize; 3], a: &Data, tolerance: f64) {
        // SAFETY: `a` has `m * k` elements.
        self.check([m, k, n], &a.values, tolerance, |library, weights, out| unsafe {
            library.matmul(&Matmul {
                batch: &[],
                m,
                k,
                n,
                a: a.matrix([k as isize, 1]),
                b: Rhs::Codes(weights),
                out,
            })
        });
    }

    #[track_caller]
    fn check_bytes(&self, shape: [usize; 3], bytes: &[u8], scales: &[f32], tolerance: f64) {
        let value = |at: usize| f64::from(bytes[at] as i8) * f64::from(scales[at / 32]);
        let values: Vec<f64> = (0..bytes.len()).map(value).collect();
        let a = ScaledBytes { bytes, scales: bytemuck::cast_slice(scales) };
        // SAFETY: the destination is an epilogue.
        self.check(shape, &values, tolerance, |library, weights, out| unsafe {
            library.matmul_scaled_bytes(shape, a, weights, out)
        });
    }
}

#[test]
fn floats_and_scaled_bytes_by_codes() {
    let mut random = Random(21);
    let forms = [2, 4, 8].into_iter().flat_map(|bits| [(bits, Kind::Zero), (bits, Kind::Zeros)]);
    for (bits, kind) in forms.chain([(4, Kind::Table)]) {
        for [m, k, n] in SHAPES {
            let group = random.pick(&[16, 32, k.clamp(32, 64), k.max(32)]);
            let case = Case::new(&mut random, (bits, group, kind), k, n);
            let dtype = random.pick(&FLOATS);
            case.check_floats([m, k, n], &random.data(dtype, m * k), 3e-5);
            if kind != Kind::Table && group > 16 {
                let bytes: Vec<u8> = (0..m * k).map(|_| random.below(256) as u8).collect();
                let scales: Vec<f32> = (0..m * k / 32).map(|_| random.pick(&[0.0, 0.007, -0.003])).collect();
                case.check_bytes([m, k, n], &bytes, &scales, 3e-5);
            }
        }
    }
}

/// One column of the greatest code, with a zero point of 0 and this scale.
fn greatest_codes(bits: usize, scale: f32) -> Case {
    let values = vec![f64::from((1 << bits) - 1) * f64::from(scale); 32];
    let [scales, zeros] = [scale, 0.0].map(|value| Data::new(DType::F32, &[value]));
    Case {
        form: (bits, 32, Kind::Zeros),
        codes: vec![255; 4 * bits],
        scales,
        zeros,
        table: [0.0; 16],
        values,
    }
}

#[test]
fn the_largest_integers_do_not_saturate() {
    for bits in [2, 4, 8] {
        for byte in [i8::MIN, i8::MAX] {
            greatest_codes(bits, 1.0).check_bytes([1, 32, 1], &[byte as u8; 32], &[1.0], 0.0);
        }
    }
}

#[test]
fn a_small_scale_keeps_large_floats_finite() {
    let a = Data::new(DType::F32, &[2f32.powi(126); 32]);
    greatest_codes(4, 2f32.powi(-20)).check_floats([1, 32, 1], &a, 0.0);
}
