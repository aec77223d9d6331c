//! The decisions that make one test program, kept so that they can be varied and simplified.
//!
//! Invariant: a decision is known by the part of the pattern that it is about, so changing one leaves
//! the others as they were. Options are listed simplest first.

use std::collections::BTreeMap;

use rand::Rng;
use rand::seq::IteratorRandom;
use tensmith_ir::text::SourceSpan;
use tensmith_ir::{Arrange, Dim};

use super::random::Random;

/// The greatest size, count or margin that can be set.
const GREATEST_WHOLE: f64 = (1 << 25) as f64;

/// What a decision is about: a part of the pattern, a topic, and an axis or the like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Topic(SourceSpan, &'static str, usize);

impl Topic {
    pub fn new(place: SourceSpan, topic: &'static str) -> Topic {
        Topic(place, topic, 0)
    }

    /// A decision about the whole program.
    pub fn general(topic: &'static str) -> Topic {
        Topic(SourceSpan::default(), topic, 0)
    }

    pub fn nth(self, index: usize) -> Topic {
        Topic(self.0, self.1, self.2 * 64 + index + 1)
    }

    pub fn is_about(self, place: SourceSpan) -> bool {
        self.0 == place
    }

    pub fn is_general(self) -> bool {
        self.0 == SourceSpan::default()
    }
}

/// What a number is for. A search can set such a number to any value, beyond the options that it is drawn from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Quantity {
    /// The length of an axis.
    Size,
    /// A stride, a dilation, a number of taps or the like, which is at least 1.
    Count,
    /// A padding or an offset, which may be 0.
    Margin,
    /// A constant, or a real attribute.
    Real,
}

/// A number that a program was made with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Number {
    pub topic: Topic,
    pub quantity: Quantity,
    /// NaN for a symbolic size.
    pub value: f64,
    /// Whether it was set, and not drawn.
    pub is_set: bool,
}

/// The option that was taken for each topic.
#[derive(Clone, Debug, Default)]
pub(super) struct Choices(BTreeMap<Topic, Choice>);

#[derive(Clone, Copy, Debug)]
struct Choice {
    option: usize,
    among: usize,
    number: Option<Number>,
}

impl Choices {
    /// These choices, with a few forgotten, to be drawn again.
    pub fn loosened(&self, random: &mut Random) -> Choices {
        let count = random.random_range(1..=1 + self.0.len() / 4);
        self.without(self.0.keys().copied().choose_multiple(random, count))
    }

    pub fn without(&self, topics: impl IntoIterator<Item = Topic>) -> Choices {
        let mut kept = self.clone();
        for topic in topics {
            kept.0.remove(&topic);
        }
        kept
    }

    /// The topics, in a fixed order.
    pub fn topics(&self) -> Vec<Topic> {
        self.0.keys().copied().collect()
    }

    pub fn option(&self, topic: Topic) -> Option<usize> {
        self.0.get(&topic).map(|choice| choice.option % choice.among)
    }

    pub fn with_option(&self, topic: Topic, option: usize) -> Choices {
        let mut choices = self.clone();
        choices.0.insert(topic, Choice { option, among: option + 1, number: None });
        choices
    }

    pub fn numbers(&self) -> impl Iterator<Item = Number> + '_ {
        self.0.values().filter_map(|choice| choice.number)
    }

    pub fn number(&self, topic: Topic) -> Option<Number> {
        self.0.get(&topic)?.number
    }

    /// These choices with the number of `topic` set to the nearest to `value` that it can be.
    pub fn with_number(&self, topic: Topic, value: f64) -> Choices {
        let mut choices = self.clone();
        if let Some(number) = choices.0.get_mut(&topic).and_then(|choice| choice.number.as_mut()) {
            number.is_set = true;
            number.value = match number.quantity {
                Quantity::Real => value,
                _ if value.is_nan() => 1.0,
                Quantity::Count => value.ceil().clamp(1.0, GREATEST_WHOLE),
                Quantity::Size | Quantity::Margin => value.ceil().clamp(0.0, GREATEST_WHOLE),
            };
        }
        choices
    }

    /// The same for every number that equals `number` and is of its kind, as the sides of a square are.
    pub fn with_equal_numbers(&self, number: Number, value: f64) -> Choices {
        let equals = self.numbers().filter(|x| x.quantity == number.quantity && x.value == number.value);
        equals.fold(self.clone(), |choices, equal| choices.with_number(equal.topic, value))
    }

    /// These choices with each simpler option for `topic`, the simplest first. Then the same for all topics
    /// with as many options at once, since the sides of a square can only shrink together.
    pub fn simpler(&self, topic: Topic) -> Vec<Choices> {
        let Some(&own) = self.0.get(&topic) else { return Vec::new() };
        if let Some(number) = own.number.filter(|number| number.is_set) {
            return self.lesser(number, 1.0, &[]);
        }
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

    /// These choices with lesser values of a whole `number`, from `least` up: by itself, and with its equals.
    /// `thresholds` are among the values.
    pub fn lesser(&self, number: Number, least: f64, thresholds: &[f64]) -> Vec<Choices> {
        if number.quantity == Quantity::Real {
            return Vec::new();
        }
        let own = number.value;
        let near = [own / 16.0, own / 2.0, own * 0.75, own * 0.875].map(f64::floor);
        let mut values: Vec<f64> = [least, least + 1.0].into_iter().chain(near).collect();
        values.extend(thresholds);
        values.retain(|&value| least <= value && value < own);
        values.arrange_by(f64::total_cmp);
        values.dedup();
        let has_equals = self.numbers().any(|other| other.topic != number.topic && other.value == own);
        let alone = values.iter().map(|&value| self.with_number(number.topic, value));
        let together =
            values.iter().filter(|_| has_equals).map(|&value| self.with_equal_numbers(number, value));
        alone.chain(together).collect()
    }
}

/// Follows earlier choices where there are some, and draws the rest.
pub(super) struct Chooser<'a> {
    earlier: &'a Choices,
    random: Option<Random>,
    pub made: Choices,
}

impl Chooser<'_> {
    /// Without a seed, what has not been chosen before is the simplest.
    pub fn new(earlier: &Choices, seed: Option<u64>) -> Chooser<'_> {
        Chooser { earlier, random: seed.map(Random), made: Choices::default() }
    }

    /// One of `0..count`, or 0 if there are none.
    pub fn below(&mut self, topic: Topic, count: usize) -> usize {
        let (count, known) = (count.max(1), self.earlier.0.get(&topic).map(|choice| choice.option));
        let mut draw = || known.or_else(|| Some(self.random.as_mut()?.random_range(0..count))).unwrap_or(0);
        let choice = || Choice { option: draw(), among: count, number: None };
        self.made.0.entry(topic).or_insert_with(choice).option % count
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

    pub fn size(&mut self, topic: Topic, options: &[Dim]) -> Dim {
        let drawn = self.pick(topic, options);
        let value = drawn.as_const().map_or(f64::NAN, |size| size as f64);
        self.set(topic, Quantity::Size, value).map_or(drawn, |size| Dim::from(size as usize))
    }

    pub fn whole(&mut self, topic: Topic, quantity: Quantity, options: &[usize]) -> usize {
        let drawn = self.pick(topic, options);
        self.set(topic, quantity, drawn as f64).map_or(drawn, |value| value as usize)
    }

    pub fn real(&mut self, topic: Topic, options: &[f64]) -> f64 {
        let drawn = self.pick(topic, options);
        self.set(topic, Quantity::Real, drawn).unwrap_or(drawn)
    }

    /// Notes that `topic` is a number, and gives the value that it was set to, if it was.
    fn set(&mut self, topic: Topic, quantity: Quantity, drawn: f64) -> Option<f64> {
        let earlier =
            self.earlier.number(topic).filter(|number| number.is_set && number.quantity == quantity);
        let number = earlier.unwrap_or(Number { topic, quantity, value: drawn, is_set: false });
        self.made.0.get_mut(&topic)?.number = Some(number);
        earlier.map(|number| number.value)
    }
}
