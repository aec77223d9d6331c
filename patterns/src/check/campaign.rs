//! Checks one rule: finds programs for each of its arms, varies them, and asks what each guard is there for.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::Effort;
use super::attempt::{Application, Attempt, Maker, Progress, SMALL_WORK};
use super::choices::{Choices, Quantity, Topic};
use super::coverage::Coverage;
use super::goals::{Arm, Goal};
use super::inputs::Trial;
use super::random::Random;
use super::report::{Flaw, GuardRole, RuleCheck};
use super::trial::Outcome;
use crate::Rule;

/// Attempts for each program that is asked for.
const ATTEMPTS_PER_PROGRAM: usize = 10;
/// How many programs are run for a goal that only large ones meet, whatever the effort.
const LEAST_LARGE_PROGRAMS: usize = 3;
/// The programs for such a goal take up to this many times the work of the least that was found.
const GROWTH: u64 = 4;
/// How many of the latest programs for a goal are varied, so that the search wanders away from the first.
const RECENT: usize = 8;

/// The state of one rule's check.
pub(super) struct Campaign<'r> {
    pub maker: Maker<'r>,
    pub effort: Effort,
    pub random: Random,
    pub coverage: Coverage,
    arms: Vec<Arm>,
}

/// The programs that meet one goal.
pub(super) struct Pool {
    pub goal: Goal,
    pub members: Vec<Choices>,
    /// The least work of one that has elements.
    least_work: u64,
    /// The work that those which are not small may still take.
    budget: u64,
    compared: usize,
}

impl Pool {
    fn new(goal: Goal, first: &Attempt, budget: u64) -> Pool {
        Pool { goal, members: vec![first.choices.clone()], least_work: first.work(), budget, compared: 0 }
    }

    /// The most work of the next program.
    fn ceiling(&self) -> u64 {
        let has_budget = self.budget > 0 || self.compared < LEAST_LARGE_PROGRAMS;
        if has_budget { self.least_work.saturating_mul(GROWTH).max(SMALL_WORK) } else { SMALL_WORK }
    }

    fn is_open(&self) -> bool {
        self.least_work <= self.ceiling()
    }
}

pub(super) fn check(rule: &Rule, effort: Effort) -> RuleCheck {
    let maker = Maker::new(rule);
    let arms = maker.conditions.arms();
    let coverage = Coverage::new(arms.iter().map(|arm| arm.text.clone()));
    let mut campaign = Campaign { maker, effort, random: Random(0), coverage, arms };
    let result = campaign.run();
    RuleCheck::new(rule, campaign.coverage, result)
}

impl Campaign<'_> {
    fn run(&mut self) -> Result<Vec<GuardRole>, Flaw> {
        let (mut pools, obstacles) = self.pools()?;
        self.sample(&mut pools)?;
        if self.coverage.programs == 0 {
            return Err(Flaw::NeverFires("no inputs were found that the program accepts".into()));
        }
        self.sweep(&pools)?;
        self.stretch(&pools)?;
        self.broaden(&pools)?;
        let arms = self.arms.iter().zip(&self.coverage.arms).zip(obstacles);
        let mut untried = arms.filter(|((arm, (_, count)), _)| *count == 0 && arm.goal.alternative.is_none());
        if let Some(((arm, _), obstacle)) = untried.next() {
            return Err(Flaw::UntriedArm { arm: arm.text.clone(), obstacle });
        }
        let guards = if self.effort.inquires { self.maker.rule.guards.len() } else { 0 };
        Ok((0..guards).map(|guard| self.role(guard, &pools)).collect())
    }

    /// A pool for the rule, and one for each arm that can be reached. For each arm, what would stand in its way.
    fn pools(&mut self) -> Result<(Vec<Pool>, Vec<String>), Flaw> {
        let Campaign { maker, random, arms, .. } = self;
        let budget = self.effort.work / (1 + arms.len() as u64);
        let (goal, patience) = (maker.conditions.firing(), self.effort.patience);
        let first = maker.reach(&goal, &Choices::default(), patience, random);
        if !can_run(&first, &goal) {
            return Err(Flaw::NeverFires(format!(
                "the closest of {patience} attempts: {}",
                first.obstacle(&goal)
            )));
        }
        let mut pools = vec![Pool::new(goal, &first, budget)];
        let mut obstacles = Vec::new();
        for arm in arms.iter() {
            let mut goal = &arm.alone;
            let mut found = maker.reach(goal, &first.choices, self.effort.brief_patience(), random);
            if !can_run(&found, goal) && arm.goal.alternative.is_none() {
                goal = &arm.goal;
                found = maker.reach(goal, &found.choices, patience, random);
            }
            pools.extend(can_run(&found, goal).then(|| Pool::new(goal.clone(), &found, budget)));
            obstacles.push(found.obstacle(goal));
        }
        Ok((pools, obstacles))
    }

    /// Runs programs from each pool in turn, until there are as many as were asked for, and some from each.
    fn sample(&mut self, pools: &mut [Pool]) -> Result<(), Flaw> {
        let wanted = self.effort.programs;
        for turn in 0..wanted.saturating_mul(ATTEMPTS_PER_PROGRAM).max(pools.len()) {
            let is_first = turn < pools.len();
            let pool = &mut pools[turn % pools.len()];
            if !pool.is_open() || (self.coverage.programs >= wanted && pool.compared > 0) {
                continue;
            }
            let Some(attempt) = self.drawn(pool, is_first) else { continue };
            let rare = Trial::RARE[self.coverage.programs % Trial::RARE.len()];
            let trials = match attempt.work() > SMALL_WORK {
                true => &[[Trial::Plain, Trial::Special][pool.compared % 2], rare][..],
                false => &[Trial::Plain, Trial::Special, Trial::Edges, rare],
            };
            if self.test(&attempt, trials)? {
                pool.compared += 1;
                self.coverage.programs += 1;
            }
        }
        Ok(())
    }

    /// A new member of `pool`, if this draw gives one; or its first.
    fn drawn(&mut self, pool: &mut Pool, is_first: bool) -> Option<Attempt> {
        let random = &mut self.random;
        let parent = pool.members[pool.members.len().saturating_sub(RECENT)..].choose(random)?;
        let set = parent.numbers().filter(|number| number.is_set && number.quantity != Quantity::Real);
        let choices = match (random.random_range(0..10), set.collect::<Vec<_>>().choose(random)) {
            _ if is_first => parent.clone(),
            (0 | 1, _) => Choices::default(),
            // What was solved for lies at a threshold, and a mistake may lie well past it.
            (2 | 3, Some(number)) => {
                parent.with_number(number.topic, number.value * random.random_range(1.0..2.5))
            }
            (4 | 5, _) => parent.without([Topic::general("dtype")]).loosened(random),
            _ => parent.loosened(random),
        };
        let attempt = self.maker.mended_attempt(&pool.goal, &choices, Progress::Empty, random);
        if !can_run(&attempt, &pool.goal) || attempt.work() > pool.ceiling() {
            return None;
        }
        if attempt.work() > SMALL_WORK {
            pool.budget = pool.budget.saturating_sub(attempt.work());
        }
        if attempt.progress(&pool.goal) == Progress::Reached {
            pool.least_work = pool.least_work.min(attempt.work());
        }
        // Where only large programs have elements, the empty ones would take over.
        if attempt.progress(&pool.goal) == Progress::Reached || pool.least_work <= SMALL_WORK {
            pool.members.push(attempt.choices.clone());
        } else if !random.random_ratio(1, 8) && !is_first {
            return None;
        }
        Some(attempt)
    }

    /// Runs the rewrites that no guard refuses, and tells whether any was compared.
    pub fn test(&mut self, attempt: &Attempt, trials: &[Trial]) -> Result<bool, Flaw> {
        let Ok(program) = &attempt.program else { return Ok(false) };
        let seed = self.random.random::<u32>().into();
        let mut is_compared = false;
        let mut held = vec![false; self.arms.len()];
        for found in attempt.matches.iter().filter(|found| found.rewrite.is_some()) {
            match self.maker.outcome(program, found, trials, seed, Some(&mut self.coverage)) {
                Outcome::Nothing => continue,
                Outcome::Agree => is_compared = true,
                Outcome::Differ(failure) => {
                    return Err(Flaw::Wrong(self.maker.shrunk(&attempt.choices, failure)));
                }
            }
            for (held, arm) in held.iter_mut().zip(&self.arms) {
                *held |= arm.goal.distance(&found.testimonies, &attempt.choices) == 0;
            }
        }
        self.coverage.arms.iter_mut().zip(held).for_each(|((_, count), held)| *count += usize::from(held));
        Ok(is_compared)
    }

    /// Runs the rule on programs that `guard` alone refuses.
    fn role(&mut self, guard: usize, pools: &[Pool]) -> GuardRole {
        self.maker.questioned = Some(guard);
        let goal = self.maker.conditions.refusal(guard);
        let start = pools[0].members.last().cloned().unwrap_or_default();
        let first = self.maker.reach(&goal, &start, self.effort.brief_patience(), &mut self.random);
        if !can_run(&first, &goal) || first.work() > self.effort.work {
            return GuardRole::Untested;
        }
        let mut pool = Pool::new(goal, &first, self.effort.work / 8);
        for turn in 0..self.effort.programs {
            let attempt = pool.is_open().then(|| self.drawn(&mut pool, turn == 0)).flatten();
            let Some(Attempt { program: Ok(program), matches, choices }) = attempt else { continue };
            let trials = [Trial::Special, Trial::ALL[turn % Trial::ALL.len()]];
            let is_refused = |found: &&Application| {
                found.rewrite.is_some() && pool.goal.distance(&found.testimonies, &choices) == 0
            };
            for found in matches.iter().filter(is_refused) {
                match self.maker.outcome(&program, found, &trials, turn as u64, None) {
                    Outcome::Nothing => {}
                    Outcome::Agree => pool.compared += 1,
                    Outcome::Differ(_) => return GuardRole::Protects,
                }
            }
        }
        if pool.compared == 0 { GuardRole::Untested } else { GuardRole::Policy }
    }
}

fn can_run(attempt: &Attempt, goal: &Goal) -> bool {
    matches!(attempt.progress(goal), Progress::Empty | Progress::Reached)
}
