//! Folds a long list of rows by drawing each run of repeated layers once.

use std::ops::Range;

use serde_json::{Value, json};

/// A node or a step, in the order in which they run.
pub(super) struct Row {
    /// What it does, in words that are the same for each layer.
    pub(super) label: String,
    /// The earlier rows that it reads.
    pub(super) reads: Vec<usize>,
    pub(super) details: Value,
}

/// The longest layer that is looked for.
const MAX_PERIOD: usize = 1000;
/// A fold that hides fewer rows costs a reader more than it saves.
const MIN_HIDDEN: usize = 8;
const MAX_FOLDS: usize = 16;
const MAX_ROWS_DRAWN: usize = 2000;

/// `count` copies of the `period` rows from `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Repeat {
    start: usize,
    period: usize,
    count: usize,
}

impl Repeat {
    fn hidden(self) -> Range<usize> {
        self.start + self.period..self.start + self.period * self.count
    }
}

/// The rows to draw, each with the details of all that it stands for; the frames around repeated ones;
/// and the number of rows left out at the end.
pub(super) fn folded(rows: Vec<Row>) -> Value {
    let mut labels = indexmap::IndexSet::new();
    let keys: Vec<usize> = rows.iter().map(|row| labels.insert_full(&row.label).0).collect();
    let repeats = repeats(&keys);
    let (mut drawn, mut drawn_as) = (Vec::<(&Row, Vec<&Value>)>::new(), Vec::<usize>::new());
    for (position, row) in rows.iter().enumerate() {
        match repeats.iter().find(|repeat| repeat.hidden().contains(&position)) {
            Some(repeat) => drawn_as.push(drawn_as[position - repeat.period]),
            None => {
                drawn_as.push(drawn.len());
                drawn.push((row, Vec::new()));
            }
        }
        drawn[drawn_as[position]].1.push(&row.details);
    }
    let describe = |(row, copies): &(&Row, Vec<&Value>)| {
        let reads: Vec<usize> = row.reads.iter().map(|&read| drawn_as[read]).collect();
        json!({ "label": row.label, "reads": reads, "copies": copies })
    };
    let frames = repeats.iter().filter(|repeat| drawn_as[repeat.start] + repeat.period <= MAX_ROWS_DRAWN);
    let frames = frames.map(
        |repeat| json!({ "start": drawn_as[repeat.start], "rows": repeat.period, "count": repeat.count }),
    );
    json!({
        "rows": Value::from_iter(drawn.iter().take(MAX_ROWS_DRAWN).map(describe)),
        "frames": Value::from_iter(frames),
        "omitted": drawn.len().saturating_sub(MAX_ROWS_DRAWN),
    })
}

/// Repeats that do not overlap: the one that hides most, then the best on either side of it, and so on.
fn repeats(keys: &[usize]) -> Vec<Repeat> {
    let (mut found, mut pending) = (Vec::new(), std::collections::VecDeque::from([(0, keys.len())]));
    while let Some((start, end)) = pending.pop_front().filter(|_| found.len() < MAX_FOLDS) {
        let mut best = Repeat { start, period: 0, count: 1 };
        for period in 1..=MAX_PERIOD.min((end - start) / 2) {
            let mut matched = 0;
            for at in start + period..end {
                matched = if keys[at] == keys[at - period] { matched + 1 } else { 0 };
                if matched % period == 0 && matched > best.hidden().len() {
                    best = Repeat { start: at + 1 - matched - period, period, count: matched / period + 1 };
                }
            }
        }
        if best.hidden().len() >= MIN_HIDDEN {
            pending.extend([(start, best.start), (best.hidden().end, end)]);
            found.push(best);
        }
    }
    found
}

#[test]
fn each_run_of_layers_is_found() {
    let check = |rows: &str, expected: &[(usize, usize, usize)]| {
        let found = repeats(&rows.bytes().map(usize::from).collect::<Vec<_>>());
        assert_eq!(
            found.iter().map(|x| (x.start, x.period, x.count)).collect::<Vec<_>>(),
            expected,
            "{rows}"
        );
    };
    check("", &[]);
    check("xababy", &[]);
    check("xabcabcabcabcabcaby", &[(1, 3, 5)]);
    check("ababababab-cdefcdefcdefcdef", &[(11, 4, 4), (0, 2, 5)]);
}
