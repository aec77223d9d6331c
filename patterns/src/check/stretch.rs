//! Takes programs in which a rule fires to where small ones do not go: long axes, wide windows and rare constants.
//!
//! One number is set at a time and the rest stay small, so a long axis costs no more than its length.

use std::collections::BTreeMap;

use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::attempt::{Attempt, Progress, SMALL_WORK, terms};
use super::campaign::{Campaign, Pool};
use super::choices::{Choices, Number, Quantity, Topic};
use super::inputs::{SCALES, Trial};
use super::report::Flaw;
use super::solve::Keep;

/// The work that a program may take for each element of its long axis.
const WORK_PER_ELEMENT: u64 = 24;
/// Up to this length, several axes are sometimes long at once.
const MEDIUM_SIZE: f64 = 130.0;
/// From this length an axis is only worth its work if it is summed over, in a program that sums.
const COSTLY_SIZE: f64 = 2000.0;
/// Attempts for each program that a value is due, since a guard or the pattern may refuse it in most places.
const TRIES: usize = 4;

/// The work that a program is brought down to for extreme values. One element that overflows takes the whole
/// program out of the class, so it must have few.
const FEW_ELEMENTS: u64 = 24;
/// One program is swept for so many that are drawn.
const PROGRAMS_PER_SWEEP: usize = 16;

impl Campaign<'_> {
    /// Runs programs with few elements on inputs of every magnitude.
    pub fn sweep(&mut self, pools: &[Pool]) -> Result<(), Flaw> {
        let trials = [[Trial::Large; SCALES.len()], [Trial::Tiny; SCALES.len()]].concat();
        for pool in pools.iter().cycle().take(self.effort.programs / PROGRAMS_PER_SWEEP) {
            let Some(base) = pool.members.choose(&mut self.random) else { continue };
            let attempt =
                self.maker.squeezed(&pool.goal, self.maker.attempt(base, None), FEW_ELEMENTS, Keep::Kinds);
            if attempt.work() <= SMALL_WORK {
                self.coverage.stretched += usize::from(self.test(&attempt, &trials)?);
            }
        }
        Ok(())
    }

    pub fn stretch(&mut self, pools: &[Pool]) -> Result<(), Flaw> {
        use Trial::{Edges, Large, Offset, Plain, Tiny};
        let kinds: [(&[Quantity], &[Trial]); 3] = [
            (&[Quantity::Real], &[Plain, Edges, Large, Large, Large, Large, Tiny, Tiny, Tiny]),
            (&[Quantity::Count, Quantity::Margin], &[Plain]),
            (&[Quantity::Size], &[Plain, Offset]),
        ];
        for (quantities, trials) in kinds {
            let wanted = self.effort.programs.div_ceil(3);
            let values: Vec<f64> =
                self.maker.palette.notable(quantities[0]).iter().copied().take(wanted).collect();
            let programs = wanted.div_ceil(values.len());
            let mut unspent = 0;
            for (position, &value) in values.iter().enumerate() {
                // What a short axis leaves of its share goes to the longer ones.
                let share =
                    self.effort.work / values.len() as u64 + unspent / (values.len() - position) as u64;
                unspent -= unspent / (values.len() - position) as u64;
                let stretch = Stretch { quantities, value, trials, programs };
                unspent += self.stretch_to(&stretch, pools, share)?;
            }
        }
        Ok(())
    }

    /// Gives what is left of `budget`.
    fn stretch_to(&mut self, stretch: &Stretch<'_>, pools: &[Pool], mut budget: u64) -> Result<u64, Flaw> {
        let mut visits: BTreeMap<Topic, usize> = BTreeMap::new();
        let mut compared = 0;
        for turn in 0..stretch.programs * TRIES {
            let is_size = stretch.quantities == [Quantity::Size];
            if compared == stretch.programs || (is_size && (budget as f64) < 2.0 * stretch.value) {
                break;
            }
            let pool = &pools[turn % pools.len()];
            let Some(base) = pool.members.choose(&mut self.random) else { continue };
            // The number that has been tried least goes first, so that each gets its turn.
            let numbers = base.numbers().filter(|number| stretch.quantities.contains(&number.quantity));
            let rank = |number: &Number| (visits.get(&number.topic).copied(), self.random.random::<u32>());
            let Some(number) = numbers.min_by_key(rank) else { continue };
            *visits.entry(number.topic).or_default() += 1;

            let Some(attempt) = self.stretched(pool, base, number, stretch.value, budget) else { continue };
            if attempt.work() > SMALL_WORK {
                budget -= attempt.work();
            }
            if self.test(&attempt, stretch.trials)? {
                compared += 1;
                self.coverage.stretched += 1;
            }
        }
        Ok(budget)
    }

    /// The program of `base` with `number` at `value` or near it, if the rule fires there and `budget` allows.
    fn stretched(
        &mut self,
        pool: &Pool,
        base: &Choices,
        number: Number,
        value: f64,
        budget: u64,
    ) -> Option<Attempt> {
        let random = &mut self.random;
        let is_size = number.quantity == Quantity::Size;
        let mut choices = base.with_number(number.topic, value);
        let mut elements = if is_size { value } else { 0.0 };
        if (!is_size || value <= MEDIUM_SIZE) && random.random_ratio(1, 4) {
            let other = base.numbers().filter(|other| other.quantity == number.quantity).choose(random)?;
            choices = choices.with_number(other.topic, value);
            elements *= value / 4.0;
        }
        // An axis that is empty would leave nothing of the others.
        for empty in base.numbers().filter(|other| other.quantity == Quantity::Size && other.value == 0.0) {
            choices =
                if empty.topic == number.topic { choices } else { choices.with_number(empty.topic, 2.0) };
        }
        let wanted = if is_size && value == 0.0 { Progress::Empty } else { Progress::TooLarge };
        let attempt = self.maker.mended_attempt(&pool.goal, &choices, wanted, random);
        let kept = attempt.choices.number(number.topic)?;
        if attempt.progress(&pool.goal) < wanted || !kept.is_set {
            return None;
        }
        let work = match number.quantity {
            Quantity::Real => 4 * FEW_ELEMENTS,
            _ => (elements as u64 * WORK_PER_ELEMENT).min(budget / 4).max(SMALL_WORK),
        };
        let attempt = self.maker.squeezed(&pool.goal, attempt, work, Keep::Number(number.topic));
        let program = attempt.program.as_ref().ok()?;
        let longest_sum =
            program.graph.nodes().filter_map(|(_, x)| terms(&program.graph, x, &program.sizes)).max();
        let is_worthwhile = !is_size
            || value < COSTLY_SIZE
            || longest_sum.is_none_or(|terms| 2.0 * terms as f64 >= value)
            || random.random_ratio(1, 4);
        (is_worthwhile && attempt.work() <= budget.max(SMALL_WORK)).then_some(attempt)
    }
}

/// One value for some kinds of number, and how it is tried.
struct Stretch<'a> {
    quantities: &'a [Quantity],
    value: f64,
    trials: &'a [Trial],
    programs: usize,
}
