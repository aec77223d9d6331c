//! Attention over sizes, dtypes and masks, and on scores that are not finite.

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    None,
    /// One row for all heads and queries.
    Keys,
    /// One matrix for all heads.
    Shared,
    /// A matrix for each head, in which every third row and some other scores get this value.
    Full(f32),
    /// One matrix for all heads, with this value for the keys after a query, and for the last fifth.
    Future(f32),
}

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    heads: [usize; 2],
    lq: usize,
    lk: usize,
    d: usize,
    dv: usize,
    kv_dtype: DType,
    mask: Mask,
    masking: Masking,
    visibility: Visibility,
    nan_rows: NanRows,
    /// Replaces the first element of the first value.
    first_value: f32,
    /// Replace the first elements of the last key and of the last value.
    last: [f32; 2],
    /// Factors on all the queries, keys and values.
    sizes: [f32; 3],
}

const PLAIN: Case = Case {
    batch: 1,
    heads: [2, 1],
    lq: 1,
    lk: 1,
    d: 16,
    dv: 16,
    kv_dtype: DType::F32,
    mask: Mask::None,
    masking: Masking::Add,
    visibility: Visibility::Full,
    nan_rows: NanRows::Propagate,
    first_value: 0.5,
    last: [0.5; 2],
    sizes: [1.0; 3],
};

const SCALE: f32 = 0.7;

/// Softmax's weights, as the unfused operations give them.
fn weights(scores: Vec<f64>, nan_rows: NanRows) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    let weight = |score: &f64| (score - max).exp() / sum;
    scores
        .iter()
        .map(weight)
        .map(|w| if w.is_nan() && nan_rows == NanRows::ZeroWeights { 0.0 } else { w })
        .collect()
}

/// The operands are `[batch, length, heads, size]`, as they come from a projection.
fn check_case(case: Case, random: &mut Random) {
    let Case { batch, heads: [heads, kv_heads], lq, lk, d, dv, visibility, nan_rows, .. } = case;
    let q = random.data(DType::F32, batch * lq * heads * d).times(case.sizes[0]);
    let [k, v] = [(d, 0.5, case.last[0]), (dv, case.first_value, case.last[1])].map(|(size, first, last)| {
        let values = random.data(DType::F32, batch * lk * kv_heads * size).values;
        let mut values: Vec<f32> = values.iter().map(|&value| value as f32).collect();
        values.iter_mut().rev().skip(size.saturating_sub(1)).take(1).for_each(|value| *value = last);
        values.iter_mut().take(1).for_each(|value| *value = first);
        Data::new(case.kv_dtype, &values)
    });
    let [k, v] = [k.times(case.sizes[1]), v.times(case.sizes[2])];
    let [mask_head, mask_row] = match case.mask {
        Mask::None | Mask::Keys => [0, 0],
        Mask::Shared | Mask::Future(_) => [0, lk],
        Mask::Full(_) => [lq * lk, lk],
    };
    let mask_value = |i: usize| match case.mask {
        Mask::None => 0.0,
        Mask::Future(value) if i % lk > i / lk || i % lk >= lk - lk / 5 => value,
        Mask::Future(_) => 0.0,
        Mask::Full(value) if (i / lk).is_multiple_of(3) || random.below(2 * lk) < 2 => value,
        _ => random.pick(&[0.0, 1.5, -3.0, -1e4]) * (i % lk).min(1) as f32,
    };
    let mask = Data::new(DType::F32, &(0..heads * lq * lk).map(mask_value).collect::<Vec<_>>());

    let mut expected = Vec::new();
    for index in 0..batch * lq * heads {
        let (image, query, head) = (index / heads / lq, index / heads % lq, index % heads);
        let kv_row = |key: usize| (image * lk + key) * kv_heads + head / (heads / kv_heads);
        let score = |key: usize| {
            let product: f64 = (0..d).map(|i| q.values[index * d + i] * k.values[kv_row(key) * d + i]).sum();
            let mask = mask.values[head * mask_head + query * mask_row + key] as f32;
            let is_filled = case.masking == Masking::Fill && mask != 0.0;
            f64::from(if is_filled { mask } else { (product * f64::from(SCALE)) as f32 + mask })
        };
        let seen = if visibility == Visibility::Causal { (query + 1 + lk).saturating_sub(lq) } else { lk };
        let weights = weights((0..seen).map(score).collect(), nan_rows);
        let start = if seen == 0 && lk > 0 && nan_rows == NanRows::Propagate { f64::NAN } else { 0.0 };
        let term = |key: usize, i: usize| weights[key] * v.values[kv_row(key) * dv + i];
        expected.extend((0..dv).map(|i| (0..seen).fold(start, |sum, key| sum + term(key, i))));
    }

    let split = |first: Matrix, heads: usize, size: usize| Heads {
        first: Matrix { row_stride: (heads * size) as isize, ..first },
        head_stride: size as isize,
    };
    let strides =
        [lq * heads * d, lk * kv_heads * d, lk * kv_heads * dv, 0, lq * heads * dv].map(|s| s as isize);
    let mask = Heads { first: mask.matrix([mask_row as isize, 1]), head_stride: mask_head as isize };
    check(&case, &expected, 3e-6 * f64::from(case.sizes[2]) + LEAST_SUBNORMAL, |library| {
        through_memory(batch * lq * heads, dv, [dv, 1], |out| {
            let Destination::Memory { data, .. } = out else { unreachable!() };
            let call = Attention {
                batch: &[BatchAxis { size: batch, strides }],
                heads,
                kv_heads,
                lq,
                lk,
                d,
                dv,
                q: split(q.matrix([0, 1]), heads, d),
                k: split(k.matrix([0, 1]), kv_heads, d),
                v: split(v.matrix([0, 1]), kv_heads, dv),
                mask: (case.mask != Mask::None).then_some(mask),
                out: split(Matrix::row_major(data, DType::F32, 0), heads, dv),
                masking: case.masking,
                scale: SCALE,
                visibility,
                nan_rows,
            };
            // SAFETY: the operands were made with these sizes and strides.
            unsafe { library.attention(&call) }
        })
    });
}

#[test]
fn random_sizes_and_masks() {
    let mut random = Random(4);
    for _ in 0..120 {
        let case = Case {
            batch: random.pick(&[0, 1, 1, 1, 1, 2]),
            heads: random.pick(&[[1, 1], [2, 2], [4, 2], [3, 1], [5, 1]]),
            lq: random.pick(&[0, 1, 1, 2, 5, 16, 17, 47, 70]),
            lk: random.pick(&[0, 1, 3, 16, 47, 140]),
            d: random.pick(&[0, 3, 8, 21, 32]),
            dv: random.pick(&[1, 5, 16, 43, 136]),
            kv_dtype: random.pick(&FLOATS),
            mask: random.pick(&[
                Mask::None,
                Mask::Keys,
                Mask::Shared,
                Mask::Full(f32::MIN),
                Mask::Full(f32::NEG_INFINITY),
            ]),
            masking: random.pick(&[Masking::Add, Masking::Fill]),
            visibility: random.pick(&[Visibility::Full, Visibility::Causal]),
            nan_rows: random.pick(&[NanRows::Propagate, NanRows::ZeroWeights]),
            ..PLAIN
        };
        check_case(case, &mut random);
    }
}

#[test]
fn several_blocks_of_keys_and_queries() {
    let mut random = Random(5);
    for (lq, lk, visibility) in
        [(530, 300, Visibility::Causal), (40, 600, Visibility::Full), (290, 290, Visibility::Causal)]
    {
        check_case(Case { lq, lk, d: 8, dv: 9, mask: Mask::Shared, visibility, ..PLAIN }, &mut random);
    }
}

#[test]
fn rows_whose_softmax_is_nan() {
    let mut random = Random(6);
    for value in [f32::NEG_INFINITY, f32::INFINITY, f32::NAN, f32::MIN] {
        for nan_rows in [NanRows::Propagate, NanRows::ZeroWeights] {
            for (lq, first_value) in [(2, 0.5), (20, 0.5), (2, f32::NAN), (20, f32::NAN)] {
                check_case(
                    Case { lq, lk: 270, mask: Mask::Full(value), nan_rows, first_value, ..PLAIN },
                    &mut random,
                );
            }
        }
    }
}

#[test]
fn masked_keys_are_left_out_only_if_they_cannot_count() {
    let mut random = Random(11);
    // A key so long that it outweighs a mild mask, and keys and values that spoil a row from behind any.
    for last in [[0.5, 0.5], [3e7, 0.5], [f32::NAN, 0.5], [0.5, f32::INFINITY]] {
        for fill in [-2000.0, f32::MIN, f32::NEG_INFINITY] {
            for masking in [Masking::Add, Masking::Fill] {
                let mask = Mask::Future(fill);
                check_case(Case { lq: 70, lk: 140, d: 4, dv: 4, mask, masking, last, ..PLAIN }, &mut random);
            }
        }
    }
}

#[test]
fn a_mask_does_not_reach_behind_the_causal_one() {
    let mut random = Random(12);
    for (length, value) in [(3, f32::NAN), (50, f32::NAN), (50, f32::INFINITY)] {
        let (mask, visibility) = (Mask::Future(value), Visibility::Causal);
        check_case(Case { lq: length, lk: length, mask, visibility, ..PLAIN }, &mut random);
    }
}

#[test]
fn a_hidden_value_does_not_reach_earlier_queries() {
    let mut random = Random(13);
    for (lq, lk) in [(2, 9), (70, 70), (40, 150), (30, 20)] {
        for last in [[0.5, f32::NAN], [0.5, f32::NEG_INFINITY], [f32::NAN, f32::INFINITY]] {
            for nan_rows in [NanRows::Propagate, NanRows::ZeroWeights] {
                let visibility = Visibility::Causal;
                check_case(Case { lq, lk, last, visibility, nan_rows, ..PLAIN }, &mut random);
            }
        }
    }
}

#[test]
fn operands_at_both_ends_of_the_range() {
    let mut random = Random(14);
    let all_sizes = [
        [0.1, 0.1, 3e38],
        [1.0, 1.0, 1e-39],
        [1e-20, 1e-20, 1.0],
        [3e-39, 3e38, 1.0],
        [3e38, 3e-39, 1e-42],
        [1.0, 1e-40, 1e25],
    ];
    for sizes in all_sizes {
        for (lq, visibility) in [(2, Visibility::Full), (37, Visibility::Causal)] {
            check_case(Case { lq, lk: 200, sizes, visibility, ..PLAIN }, &mut random);
        }
    }
}

/// One head of size 1 whose queries are all 1, with its result as a `T`.
fn attend_to<T: bytemuck::Pod>(library: &Library, lq: usize, k: &Data, v: &Data, dtype: DType) -> Vec<T> {
    let q = Data::new(DType::F32, &[1.0]);
    let mut out = vec![T::zeroed(); lq];
    let heads = |first: Matrix| Heads { first, head_stride: 0 };
    let call = Attention {
        batch: &[],
        heads: 1,
        kv_heads: 1,
        lq,
        lk: k.values.len(),
        d: 1,
        dv: 1,
        q: heads(q.matrix([0, 1])),
        k: heads(k.matrix([1, 1])),
        v: heads(v.matrix([1, 1])),
        mask: None,
        out: heads(Matrix::row_major(out.as_mut_ptr().cast(), dtype, 1)),
        masking: Masking::Add,
        scale: 1.0,
        visibility: Visibility::Full,
        nan_rows: NanRows::Propagate,
    };
    // SAFETY: the operands were made with these sizes and strides.
    unsafe { library.attention(&call) };
    out
}

#[test]
fn a_subnormal_weight_counts() {
    // The greatest score comes in the same block as the small one, or in a later one.
    for (lq, greatest_at) in [(1, 1), (1, 299), (20, 1), (20, 299)] {
        let mut keys = [-500.0; 300];
        let mut values = [0.0; 300];
        keys[0] = -90.0;
        keys[greatest_at] = 0.0;
        values[0] = 1e20;
        let [k, v] = [keys, values].map(|elements| Data::new(DType::F32, &elements));
        let expected = (-90f64).exp() * 1e20;
        check(&(lq, greatest_at), &vec![expected; lq], 1e-5 * expected, |library| {
            attend_to::<f32>(library, lq, &k, &v, DType::F32)
        });
    }
}

#[test]
fn half_floats_are_written_rounded() {
    let k = Data::new(DType::F32, &[0.0; 3]);
    let v = Data::new(DType::F32, &[1.0, 0.0, 0.0]);
    for lq in [1, 70] {
        check(&lq, &vec![f16::from_f32(1.0 / 3.0).into(); lq], 0.0, |library| {
            attend_to::<f16>(library, lq, &k, &v, DType::F16)
        });
        check(&lq, &vec![bf16::from_f32(1.0 / 3.0).into(); lq], 0.0, |library| {
            attend_to::<bf16>(library, lq, &k, &v, DType::BF16)
        });
    }
}
