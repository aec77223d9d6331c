use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{Symbol, dims};

#[test]
fn splitting_heads_and_taking_the_last_token_stay_affine() {
    let heads = View::contiguous(&dims!["b", "n", 12, 64]);
    let moved = heads.then(&View::permutation(heads.shape(), &[0, 2, 1, 3]));
    assert_eq!(moved.to_string(), "[b, 12, n, 64] by [768*n, 64, 768, 1]");
    let last = moved.then(&View::slice(moved.shape(), 2, Span::new(Dim::named("n") - 1, 1)));
    assert_eq!(last.to_string(), "[b, 12, 1, 64] by [768*n, 64, 0, 1] from 768*n - 768");
    let merged = moved.then(&View::contiguous(&dims![Dim::named("b") * 12, "n", 64]));
    assert_eq!(merged.axis_to_split(), Some((0, Dim::from(12))));
    assert!(merged.then(&View::contiguous(moved.shape())) == moved);
}

fn random_step(rng: &mut ChaCha8Rng, shape: &[Dim]) -> View {
    let axis = rng.random_range(0..shape.len());
    let mut changed = shape.to_vec();
    match rng.random_range(0..6) {
        0 => {
            let mut order: Vec<usize> = (0..shape.len()).collect();
            order.shuffle(rng);
            let view = View::permutation(shape, &order);
            assert_eq!(View::permutation(shape, &view.as_permutation(shape).unwrap()), view);
            return view;
        }
        1 => return View::slice(shape, axis, Span { start: shape[axis] - 1, len: shape[axis], step: -1 }),
        2 => {
            return View::slice(
                shape,
                axis,
                Span { start: Dim::ONE, len: shape[axis].floor_div(2), step: 2 },
            );
        }
        3 if shape.len() < 4 => return View::broadcast(shape, &[&dims![2], shape].concat()),
        4 if axis > 0 => changed[axis - 1] = changed.remove(axis) * shape[axis - 1],
        _ => changed.shuffle(rng),
    }
    View::contiguous(&changed)
}

#[test]
fn composed_and_inverted_views_pick_the_same_elements_as_their_steps() {
    let (mut rng, mut splits) = (ChaCha8Rng::seed_from_u64(2), 0);
    for _ in 0..1500 {
        let mut sizes = Bindings::new();
        sizes.bind(Symbol::new("n"), rng.random_range(0..5)).unwrap();
        sizes.bind(Symbol::new("m"), rng.random_range(2..9)).unwrap();
        let choices = dims![1, 2, 3, 4, 6, "n", Dim::named("m").floor_div(2) - 1];
        let source: Vec<Dim> = (0..3).map(|_| choices[rng.random_range(0..choices.len())]).collect();
        let positions = |view: &View| view.positions(&sizes).unwrap().collect::<Vec<i64>>();
        let mut view = View::contiguous(&source);
        let mut expected = positions(&view);
        for _ in 0..4 {
            let step = random_step(&mut rng, view.shape());
            expected = positions(&step).into_iter().map(|position| expected[position as usize]).collect();
            view = view.then(&step);
            assert_eq!(positions(&view), expected, "{view} at {sizes}");
            if let Some(inverse) = view.inverse(&source) {
                assert_eq!(positions(&view.then(&inverse)), positions(&View::contiguous(&source)), "{view}");
            }
            if let Some((start, within)) = view.split_off_runs() {
                let steps = positions(&View::strided(within.shape, within.strides, within.offset));
                let sums: Vec<i64> = positions(&start).iter().zip(&steps).map(|(a, b)| a + b).collect();
                assert_eq!(sums, expected, "{view} at {sizes}");
                splits += usize::from(steps.iter().any(|&step| step != steps[0]));
            }
        }
    }
    assert!(splits >= 10, "only {splits} views had runs to split off");
}

#[test]
fn views_merge_over_a_size_that_could_be_negative() {
    let (n, m) = (Dim::named("n"), Dim::named("m"));
    let row_starts = |rows: Dim| View::broadcast(&dims!["b", rows, 1], &dims!["b", rows, 16]);
    let unchanged = View::contiguous(&dims!["b", n - m, 16]);
    assert_eq!(row_starts(n - m).then(&unchanged), row_starts(n - m));

    let rows = n.floor_div(5) - 1;
    let swapped = row_starts(rows).then(&View::permutation(&dims!["b", rows, 16], &[2, 0, 1]));
    assert_eq!(swapped.as_strided().unwrap().strides, dims![0, rows, 1]);
}
