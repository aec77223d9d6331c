//! Which whole vectors hold the elements that [`super::Op::LoadEvery`] reads, at any width.

/// Where each of those vectors starts, counted from the first lane's element. None reaches past the elements of
/// the first and the last lane.
pub(crate) fn covering_starts(step: i64, lanes: i64) -> impl Iterator<Item = i64> {
    let reach = step * (lanes - 1);
    let (lowest, highest) = (reach.min(0), reach.max(0));
    (0..step.abs()).map(move |vector| (lowest + vector * lanes).min(highest + 1 - lanes))
}

/// The place of a lane's element in the vector at `start`, if it is there.
pub(crate) fn place_in(start: i64, step: i64, lanes: i64, lane: i64) -> Option<i64> {
    Some(lane * step - start).filter(|place| (0..lanes).contains(place))
}
