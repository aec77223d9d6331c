use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

#[test]
fn expressions_simplify() {
    let (n, m) = (Dim::named("n"), Dim::named("m"));
    let cases = [
        ((n + 1) * (n - 1) - n * n, "-1"),
        ((n * m * 12 + m * 4).floor_div(m * 4), "3*n + 1"),
        ((n * n - 1).floor_div(n + 1), "n - 1"),
        (((n - 1).floor_div(2) + 1 - 1).floor_div(2) + 1, "((n + 3) / 4)"),
        (n.minimum(i64::MAX), "n"),
        (n.minimum(512).minimum(n), "min(n, 512)"),
        ((n + i64::MIN).maximum(0), "0"),
        (n.floor_div(2).minimum(n), "(n / 2)"),
        (Dim::from(i64::MAX) + 1, "<overflow>"),
        (n.floor_div(0), "<overflow>"),
    ];
    for (dim, text) in cases {
        assert_eq!(dim.to_string(), text);
    }
}

#[test]
fn a_failed_check_names_the_limit() {
    let length = Symbol::new("length");
    let check = DimCheck::new(Dim::from(length).minimum(512), Relation::Equal, length.into(), "add".into());
    let mut bindings = Bindings::new();
    bindings.bind(length, 513).unwrap();
    let message = check.test(&bindings).unwrap_err().to_string();
    assert_eq!(message, "node `add` needs length <= 512, but length = 513");
}

/// A random dim, with its values at `points` worked out by plain arithmetic.
fn random_dim(rng: &mut ChaCha8Rng, symbols: &[Symbol], points: &[Bindings], depth: u32) -> (Dim, Vec<i64>) {
    if depth == 0 {
        let leaf = if rng.random() {
            symbols[rng.random_range(0..2)].into()
        } else {
            rng.random_range(-4..9).into()
        };
        return (leaf, points.iter().map(|point| point.eval(leaf).unwrap()).collect());
    }
    let (a, left) = random_dim(rng, symbols, points, depth - 1);
    let other_depth = rng.random_range(0..depth);
    let (b, right) = random_dim(rng, symbols, points, other_depth);
    let (dim, op): (Dim, fn(i64, i64) -> i64) = match rng.random_range(0..7) {
        0 => (a * b, |a, b| a * b),
        1 => (a - b, |a, b| a - b),
        2 => (a.minimum(b), i64::min),
        3 => (a.maximum(b), i64::max),
        4 | 5 if b.equals(0) == Answer::No => (a.floor_div(b), |a, b| (a as f64 / b as f64).floor() as i64),
        _ => (a + b, |a, b| a + b),
    };
    (dim, left.into_iter().zip(right).map(|(a, b)| op(a, b)).collect())
}

#[test]
fn simplification_and_proofs_hold_at_every_point() {
    let symbols = [Symbol::ranged("n", 0, 9), Symbol::ranged("m", 1, 5)];
    let point = |index: i64| {
        let mut bindings = Bindings::new();
        bindings.bind(symbols[0], index % 10).unwrap();
        bindings.bind(symbols[1], index / 10 + 1).unwrap();
        bindings
    };
    let points: Vec<Bindings> = (0..50).map(point).collect();
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..1500 {
        let (dim, values) = random_dim(&mut rng, &symbols, &points, 4);
        let answer = dim.at_least(0);
        for (point, value) in points.iter().zip(values) {
            assert_eq!(point.eval(dim), Ok(value), "{dim} at {point}");
            assert!((dim.range().0..=dim.range().1).contains(&value.into()), "range of {dim} at {point}");
            assert_ne!(answer, if value >= 0 { Answer::No } else { Answer::Yes }, "{dim} at {point}");
        }
    }
}

#[test]
fn factors_and_offsets_of_any_size_are_kept_exactly() {
    let symbol = Symbol::ranged("n", 0, 1);
    let n = Dim::from(symbol);
    let mut one = Bindings::new();
    one.bind(symbol, 1).unwrap();
    let numbers =
        [1, -1, 6, (1 << 15) - 1, 1 << 15, -(1 << 15), 1 << 31, -(1 << 31), 3 << 40, i64::MIN, i64::MAX];
    for factor in numbers {
        for offset in numbers {
            let dim = n * factor + offset;
            assert_eq!(one.eval(dim).ok(), factor.checked_add(offset), "{dim}");
            assert_eq!(dim.substitute(&|_| Some(Dim::ZERO)), offset.into(), "{dim}");
            let ends = [i128::from(offset), i128::from(factor) + i128::from(offset)];
            assert_eq!(dim.range(), (ends[0].min(ends[1]), ends[0].max(ends[1])), "{dim}");
        }
    }
    assert_eq!(size_of::<Dim>(), 16);
}

#[test]
fn a_program_with_other_constants_interns_nothing_more() {
    let parse = |width: usize| {
        let text = format!(
            "fn main(x: f32[counted, s, {width}]) {{
               t = tanh(x @ weight(f32[{width}, {width}], seed = 1))
               return softmax(concat(t, t, axis = 0))
             }}"
        );
        crate::text::parse(&text).unwrap();
        base::Base::count_with("counted")
    };
    let first = parse(8);
    assert!(first <= 8, "{first} bases");
    assert_eq!([parse(12), parse(20)], [first; 2]);
}

#[test]
fn a_pooled_row_fits_in_the_one_before_at_any_stride() {
    let [h, w] = ["h", "w"].map(Dim::named);
    let margin = h.floor_div(2) - h.floor_div(4) * 2;
    for stride in [8.into(), w.floor_div(2), w.floor_div(2) * 16] {
        assert!((margin * stride).at_least(0).is_yes(), "{stride}");
        assert!(!(margin * stride).at_least(1).is_yes(), "{stride}");
    }
    let last_row = (margin + 1) * w.floor_div(2) - w.floor_div(4) * 2;
    assert!(last_row.at_least(0).is_yes() && !last_row.at_least(1).is_yes());
}
