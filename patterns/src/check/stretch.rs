//! Takes programs in which a rule fires to where small ones do not go: long axes, wide windows and rare constants.
//!
//! Mostly one number is set at a time and the rest stay small, so a long axis costs no more than its length.

use std::collections::BTreeMap;

use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom, SliceRandom};
use tensmith_ir::{Node, Op};

use super::attempt::{Attempt, Program, Progress, SMALL_WORK, terms};
use super::campaign::{Campaign, Pool};
use super::choices::{Choices, Number, Quantity, Topic};
use super::inputs::{SCALES, Trial};
use super::palette::LONGEST_SIZE;
use super::report::Flaw;
use super::solve::Keep;

/// The work that a program may take for each element of its long axis.
const WORK_PER_ELEMENT: u64 = 24;
/// The lengths that several axes have at once.
const MEDIUM_SIZES: [f64; 4] = [40.0, 70.0, 20.0, 140.0];
/// From this length an axis is only worth its work if it is summed over or indexed, in a program that does either.
const COSTLY_SIZE: f64 = 2000.0;
/// Attempts for each program that a value is due, since a guard or the pattern may refuse it in most places.
const TRIES: usize = 4;

/// The work that a program is brought down to for extreme values. One element that overflows takes the whole
/// program out of the class, so it must have few.
const FEW_ELEMENTS: u64 = 24;
/// One program is swept, and one broadened, for so many that are drawn.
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

    /// Runs programs in which as many axes are long as the effort allows.
    pub fn broaden(&mut self, pools: &[Pool]) -> Result<(), Flaw> {
        let programs = self.effort.programs / PROGRAMS_PER_SWEEP;
        for (pool, &length) in pools.iter().cycle().zip(MEDIUM_SIZES.iter().cycle()).take(programs) {
            let Some(base) = pool.members.choose(&mut self.random) else { continue };
            let mut sizes: Vec<Number> = base.numbers().filter(|x| x.quantity == Quantity::Size).collect();
            sizes.shuffle(&mut self.random);
            let attempt = self.maker.attempt(base, None);
            let mut attempt = self.maker.squeezed(&pool.goal, attempt, FEW_ELEMENTS, Keep::Kinds);
            let most_work = self.effort.work / programs as u64;
            for size in sizes.into_iter().filter(|size| size.value < length) {
                let choices = attempt.choices.with_number(size.topic, length);
                let longer =
                    self.maker.mended_attempt(&pool.goal, &choices, Progress::Reached, &mut self.random);
                if longer.progress(&pool.goal) == Progress::Reached && longer.work() <= most_work {
                    attempt = longer;
                }
            }
            if attempt.work() <= most_work {
                self.coverage.stretched += usize::from(self.test(&attempt, &[Trial::Plain])?);
            }
        }
        Ok(())
    }

    pub fn stretch(&mut self, pools: &[Pool]) -> Result<(), Flaw> {
        use Trial::{Edges, Large, Offset, Plain, Tiny};
        let kinds: [(&[Quantity], &[Trial]); 3] = [
            (&[Quantity::Real], &[Plain, Edges, Large, Large, Large, Large, Tiny, Tiny, Tiny]),
            (&[Quantity::Count, Quantity::Margin], &[Plain]),
            (&[Quantity::Size], &[Plain, Offset, Offset]),
        ];
        for (quantities, trials) in kinds {
            let wanted = self.effort.programs.div_ceil(3);
            let values: Vec<f64> =
                self.maker.palette.notable(quantities[0]).iter().copied().take(wanted).collect();
            let programs = wanted.div_ceil(values.len());
            for &value in &values {
                // An even share would give the longest axis a single program.
                let shares = if quantities == [Quantity::Size] && value == LONGEST_SIZE {
                    1
                } else {
                    values.len() as u64
                };
                self.stretch_to(
                    &Stretch { quantities, value, trials, programs },
                    pools,
                    self.effort.work / shares,
                )?;
            }
        }
        Ok(())
    }

    fn stretch_to(&mut self, stretch: &Stretch<'_>, pools: &[Pool], mut budget: u64) -> Result<(), Flaw> {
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
        Ok(())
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
        if !is_size && random.random_ratio(1, 4) {
            let other = base.numbers().filter(|other| other.quantity == number.quantity).choose(random)?;
            choices = choices.with_number(other.topic, value);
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
            Quantity::Size => (value as u64 * WORK_PER_ELEMENT).min(budget / 16).max(SMALL_WORK),
            Quantity::Count | Quantity::Margin => SMALL_WORK,
        };
        let attempt = self.maker.squeezed(&pool.goal, attempt, work, Keep::Number(number.topic));
        let longest_row = longest_row(attempt.program.as_ref().ok()?);
        let is_worthwhile = !is_size
            || value < COSTLY_SIZE
            || longest_row.is_none_or(|length| 2.0 * length as f64 >= value)
            || random.random_ratio(1, 4);
        (is_worthwhile && attempt.work() <= budget.max(SMALL_WORK)).then_some(attempt)
    }
}

/// The longest axis that is summed over or indexed.
fn longest_row(Program { graph, sizes, .. }: &Program) -> Option<u64> {
    let row = |node: &Node| match node.op {
        Op::Gather { axis } | Op::Scatter { axis, .. } => {
            sizes.eval(graph[node.operands[0]].ty.shape[axis]).ok().map(i64::unsigned_abs)
        }
        _ => terms(graph, node, sizes),
    };
    graph.nodes().filter_map(|(_, node)| row(node)).max()
}

/// One value for some kinds of number, and how it is tried.
struct Stretch<'a> {
    quantities: &'a [Quantity],
    value: f64,
    trials: &'a [Trial],
    programs: usize,
}
