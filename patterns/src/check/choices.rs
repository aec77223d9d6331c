//! The decisions that make one test program, kept so that they can be varied and simplified.
//!
//! Invariant: a decision is known by the part of the pattern that it is about, so changing one leaves
//! the others as they were. Options are listed simplest first.

use std::collections::BTreeMap;

use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tensmith_ir::text::SourceSpan;

/// What a decision is about: a part of the pattern, a topic, and an axis or the like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Topic(usize, usize, &'static str, usize);

impl Topic {
    pub fn new(place: SourceSpan, topic: &'static str) -> Topic {
        Topic(place.start, place.end, topic, 0)
    }

    /// A decision about the whole program.
    pub fn general(topic: &'static str) -> Topic {
        Topic(0, 0, topic, 0)
    }

    pub fn nth(self, index: usize) -> Topic {
        Topic(self.0, self.1, self.2, self.3 * 64 + index + 1)
    }
}

/// The option that was taken for each topic.
#[derive(Clone, Debug, Default)]
pub(super) struct Choices(BTreeMap<Topic, Choice>);

#[derive(Clone, Copy, Debug)]
struct Choice {
    option: usize,
    among: usize,
}

impl Choices {
    /// These choices, with a few forgotten, to be drawn again.
    pub fn loosened(&self, random: &mut ChaCha8Rng) -> Choices {
        let (mut kept, count) = (self.0.clone(), random.random_range(1..=1 + self.0.len() / 4));
        for topic in self.0.keys().choose_multiple(random, count) {
            kept.remove(topic);
        }
        Choices(kept)
    }

    /// The topics, in a fixed order.
    pub fn topics(&self) -> Vec<Topic> {
        self.0.keys().copied().collect()
    }

    /// These choices with each simpler option for `topic`, the simplest first. Then the same for all topics
    /// with as many options at once, since the sides of a square can only shrink together.
    pub fn simpler(&self, topic: Topic) -> Vec<Choices> {
        let Some(&own) = self.0.get(&topic) else { return Vec::new() };
        let capped = |(together, cap): (bool, usize)| {
            let mut choices = self.clone();
            for (&other, choice) in &mut choices.0 {
                if other == topic || (together && choice.among == own.among) {
                    choice.option = choice.option.min(cap);
                }
            }
            choices
        };
        let caps = |together| (0..own.option).map(move |cap| (together, cap));
        caps(false).chain(caps(true)).map(capped).collect()
    }
}

/// Follows earlier choices where there are some, and draws the rest.
pub(super) struct Chooser<'a> {
    earlier: &'a Choices,
    random: Option<ChaCha8Rng>,
    pub made: Choices,
}

impl Chooser<'_> {
    /// Without a seed, what has not been chosen before is the simplest.
    pub fn new(earlier: &Choices, seed: Option<u64>) -> Chooser<'_> {
        Chooser { earlier, random: seed.map(ChaCha8Rng::seed_from_u64), made: Choices::default() }
    }

    /// One of `0..count`, or 0 if there are none.
    pub fn below(&mut self, topic: Topic, count: usize) -> usize {
        let (count, known) = (count.max(1), self.earlier.0.get(&topic).map(|choice| choice.option));
        let mut draw = || known.or_else(|| Some(self.random.as_mut()?.random_range(0..count))).unwrap_or(0);
        self.made.0.entry(topic).or_insert_with(|| Choice { option: draw(), among: count }).option % count
    }

    pub fn pick<T: Clone>(&mut self, topic: Topic, options: &[T]) -> T {
        options[self.below(topic, options.len())].clone()
    }

    /// True one time in `times`.
    pub fn rarely(&mut self, topic: Topic, times: usize) -> bool {
        self.below(topic, times) == times - 1
    }

    pub fn order(&mut self, topic: Topic, len: usize) -> Vec<usize> {
        let mut left: Vec<usize> = (0..len).collect();
        (0..len).map(|position| left.remove(self.below(topic.nth(position), len - position))).collect()
    }
}
