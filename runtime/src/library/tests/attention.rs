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

/// What a mask does to a score.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Masking {
    Add,
    /// It takes the score's place, unless it is 0.
    Fill,
}

impl Masking {
    fn apply(self, mask: f32, score: f32) -> f32 {
        if self == Masking::Fill && mask != 0.0 { mask } else { score + mask }
    }
}

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Visibility {
    Full,
    Causal,
    /// So many, up to the last that a causal query sees.
    Window(isize),
    /// A random run for each query, which may be empty or stick out.
    Scattered,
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
    nan_rows: NanRows::Keep,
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
    let is_hidden = scores.iter().all(|&score| score == f64::NEG_INFINITY);
    let zeroes_nan = nan_rows == NanRows::Zero || (nan_rows == NanRows::ZeroIfHidden && is_hidden);
    scores.iter().map(weight).map(|w| if w.is_nan() && zeroes_nan { 0.0 } else { w }).collect()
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

    let ahead = lk as isize - lq as isize + 1;
    let stored = [(); 2].map(|()| Vec::from_iter((0..lq).map(|_| random.below(lk + 20) as i32 - 10)));
    let [first_key, end_key] = match visibility {
        Visibility::Full => [KeyBound::Open; 2],
        Visibility::Causal => [KeyBound::Open, KeyBound::Diagonal(ahead)],
        Visibility::Window(len) => [KeyBound::Diagonal(ahead - len), KeyBound::Diagonal(ahead)],
        Visibility::Scattered => {
            stored.each_ref().map(|all| KeyBound::Stored { first: all.as_ptr(), stride: 1 })
        }
    };
    let sees = |query: usize, key: usize| {
        let behind = query as isize + ahead - key as isize;
        match visibility {
            Visibility::Full => true,
            Visibility::Causal => behind > 0,
            Visibility::Window(len) => behind > 0 && behind <= len,
            Visibility::Scattered => (stored[0][query]..stored[1][query]).contains(&(key as i32)),
        }
    };

    let mut expected = Vec::new();
    for index in 0..batch * lq * heads {
        let (image, query, head) = (index / heads / lq, index / heads % lq, index % heads);
        let kv_row = |key: usize| (image * lk + key) * kv_heads + head / (heads / kv_heads);
        let score = |key: usize| {
            let product: f64 = (0..d).map(|i| q.values[index * d + i] * k.values[kv_row(key) * d + i]).sum();
            let mask = mask.values[head * mask_head + query * mask_row + key] as f32;
            f64::from(case.masking.apply(mask, (product * f64::from(SCALE)) as f32))
        };
        let seen: Vec<usize> = (0..lk).filter(|&key| sees(query, key)).collect();
        let weights = weights(seen.iter().copied().map(score).collect(), nan_rows);
        let start = if seen.is_empty() && lk > 0 && nan_rows == NanRows::Keep { f64::NAN } else { 0.0 };
        let term = |(&key, weight): (&usize, &f64), i: usize| weight * v.values[kv_row(key) * dv + i];
        expected
            .extend((0..dv).map(|i| seen.iter().zip(&weights).fold(start, |sum, pair| sum + term(pair, i))));
    }

    let axis = |size: usize, [q, k, v, out]: [usize; 4]| BatchAxis {
        size,
        strides: [q, k, v, 0, 0, out].map(|s| s as isize),
    };
    let sharing = heads / kv_heads;
    let axes = [
        axis(batch, [lq * heads * d, lk * kv_heads * d, lk * kv_heads * dv, lq * heads * dv]),
        axis(kv_heads, [sharing * d, d, dv, sharing * dv]),
        axis(sharing, [d, 0, 0, dv]),
    ];
    // Many queries one at a time would only repeat what a few show.
    for is_by_query in [false, true].into_iter().filter(|&is_by_query| !is_by_query || lq < 20) {
        check(
            &(case, is_by_query),
            &expected,
            3e-6 * f64::from(case.sizes[2]) + LEAST_SUBNORMAL,
            |library| {
                let [query_stride, key_stride] =
                    if is_by_query { [0, 1] } else { [1, library.score_row_stride()] };
                let run = |block: &Scores, _: &mut [u8]| {
                    for (row, query) in block.queries.clone().enumerate() {
                        for (col, key) in block.keys.clone().enumerate() {
                            let mask =
                                mask.values[block.head % heads * mask_head + query * mask_row + key] as f32;
                            // SAFETY: the block has this score, in the layout of its method.
                            let score =
                                unsafe { &mut *block.first.add(row * query_stride + col * key_stride) };
                            *score = case.masking.apply(mask, *score);
                        }
                    }
                };
                through_memory(batch * lq * heads, dv, [dv, 1], |out| {
                    let Destination::Memory { data, .. } = out else { unreachable!() };
                    let call = Attention {
                        batch: &axes,
                        lq,
                        lk,
                        d,
                        dv,
                        q: q.matrix([(heads * d) as isize, 1]),
                        k: k.matrix([(kv_heads * d) as isize, 1]),
                        v: v.matrix([(kv_heads * dv) as isize, 1]),
                        scale: SCALE,
                        score: (case.mask != Mask::None).then_some(Scorer { scratch_bytes: 0, run: &run }),
                        first_key,
                        end_key,
                        nan_rows,
                        out: Destination::Memory { data, row_stride: (heads * dv) as isize, col_stride: 1 },
                    };
                    // SAFETY: the operands were made with these sizes and strides.
                    unsafe {
                        if is_by_query {
                            library.attend_by_query(&call)
                        } else {
                            library.attend_in_blocks(&call)
                        }
                    }
                })
            },
        );
    }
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
            visibility: random.pick(&[
                Visibility::Full,
                Visibility::Causal,
                Visibility::Window(9),
                Visibility::Scattered,
            ]),
            nan_rows: random.pick(&[NanRows::Keep, NanRows::Zero]),
            ..PLAIN
        };
        check_case(case, &mut random);
    }
}

#[test]
fn several_blocks_of_keys_and_queries() {
    let mut random = Random(5);
    for (lq, lk, visibility) in [
        (530, 300, Visibility::Causal),
        (40, 600, Visibility::Full),
        (290, 290, Visibility::Causal),
        (420, 420, Visibility::Window(130)),
        (100, 300, Visibility::Scattered),
    ] {
        check_case(Case { lq, lk, d: 8, dv: 9, mask: Mask::Shared, visibility, ..PLAIN }, &mut random);
    }
}

#[test]
fn rows_whose_softmax_is_nan() {
    let mut random = Random(6);
    for value in [f32::NEG_INFINITY, f32::INFINITY, f32::NAN, f32::MIN] {
        for nan_rows in [NanRows::Keep, NanRows::ZeroIfHidden, NanRows::Zero] {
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
fn masked_keys_within_the_bounds_still_count() {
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
            for nan_rows in [NanRows::Keep, NanRows::ZeroIfHidden, NanRows::Zero] {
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

/// One head of size 1 whose queries are all 1, through an epilogue.
fn attend_to(library: &Library, lq: usize, k: &Data, v: &Data) -> Vec<f32> {
    let q = Data::new(DType::F32, &[1.0]);
    through_epilogue(lq, 1, |out| {
        let call = Attention {
            batch: &[],
            lq,
            lk: k.values.len(),
            d: 1,
            dv: 1,
            q: q.matrix([0, 1]),
            k: k.matrix([1, 1]),
            v: v.matrix([1, 1]),
            scale: 1.0,
            score: None,
            first_key: KeyBound::Open,
            end_key: KeyBound::Open,
            nan_rows: NanRows::Keep,
            out,
        };
        // SAFETY: the operands were made with these sizes and strides.
        unsafe { if lq == 1 { library.attend_by_query(&call) } else { library.attend_in_blocks(&call) } }
    })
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
            attend_to(library, lq, &k, &v)
        });
    }
}
