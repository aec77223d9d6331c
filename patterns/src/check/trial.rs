//! Runs one rewrite of one program on several kinds of input, and makes a failure small enough to read.

use tensmith_ir::{Case, Graph, Numerics, Tensor};

use super::attempt::{Application, Maker, Program, SMALL_WORK};
use super::choices::{Choices, Quantity, Topic};
use super::coverage::Coverage;
use super::field::{self, Identity};
use super::inputs::Trial;
use super::judge::{Finding, Standard};
use super::report::Counterexample;

/// A smaller tensor is less likely to hold the value that matters, so more inputs are tried on a small program.
const SHRINKING_SEEDS: u64 = 64;
/// The work after which a failure is shrunk no further.
const SHRINKING_WORK: u64 = 1 << 23;
/// One small program in so many is tested in the finite field, as every other is.
const FIELD_PERIOD: u64 = 4;

pub(super) enum Outcome {
    /// No inputs were found that the program accepts and that the class covers.
    Nothing,
    Agree,
    Differ(Failure),
}

pub(super) struct Failure {
    /// `None` if the failure lies in no inputs: the rewrite is ill-typed, or differs in the finite field.
    trial: Option<Trial>,
    seed: u64,
    inputs: Vec<Tensor>,
    symptom: String,
}

impl Maker<'_> {
    /// What the rewrite does on inputs of each of `trials`, from successive seeds. With `coverage`, it is tested in the finite field too.
    pub fn outcome(
        &self,
        program: &Program,
        found: &Application,
        trials: &[Trial],
        seed: u64,
        mut coverage: Option<&mut Coverage>,
    ) -> Outcome {
        let after = match verified(found) {
            Ok(after) => after,
            Err(symptom) => return Outcome::Differ(self.on_any_inputs(program, seed, symptom)),
        };
        let mut outcome = Outcome::Nothing;
        for (seed, &trial) in (seed..).zip(trials) {
            let Some(inputs) = self.inputs(program, trial, seed) else { continue };
            match self.standard(found).judge(&program.graph, after, &inputs) {
                Finding::Nothing => continue,
                Finding::Agree => outcome = Outcome::Agree,
                Finding::Differ(symptom) => {
                    return Outcome::Differ(Failure { trial: Some(trial), seed, inputs, symptom });
                }
            }
            coverage.iter_mut().for_each(|coverage| coverage.add_inputs(&inputs));
        }
        let (Some(coverage), Outcome::Agree) = (coverage, &outcome) else { return outcome };
        coverage.add_program(&program.graph, &program.sizes);
        if !program.is_empty && (program.work > SMALL_WORK || seed.is_multiple_of(FIELD_PERIOD)) {
            match self.identity(program, after, seed) {
                Identity::Broken(symptom) => {
                    return Outcome::Differ(self.on_any_inputs(program, seed, symptom));
                }
                identity => coverage.add_identity(identity),
            }
        }
        outcome
    }

    fn standard<'a>(&self, found: &'a Application) -> Standard<'a> {
        Standard { numerics: self.rule.numerics, bound: self.rule.bound, operands: Some(&found.operands) }
    }

    fn inputs(&self, program: &Program, trial: Trial, seed: u64) -> Option<Vec<Tensor>> {
        trial.inputs(&program.graph, &program.sizes, self.rule.numerics, seed)
    }

    fn on_any_inputs(&self, program: &Program, seed: u64, symptom: String) -> Failure {
        Failure {
            trial: None,
            seed,
            inputs: self.inputs(program, Trial::Plain, seed).unwrap_or_default(),
            symptom,
        }
    }

    fn identity(&self, program: &Program, after: &Graph, seed: u64) -> Identity {
        match self.inputs(program, Trial::Plain, seed) {
            _ if self.rule.numerics == Numerics::Approximate => {
                Identity::Beyond("the rule is approximate".into())
            }
            Some(inputs) => field::compare(&program.graph, after, &inputs, &program.sizes),
            None => Identity::Undecided,
        }
    }

    /// The simplest program near that of `choices` which the rule also gets wrong, with the plainest inputs.
    pub fn shrunk(&self, choices: &Choices, first: Failure) -> Counterexample {
        let Failure { trial, seed, .. } = first;
        let mut smallest = choices.clone();
        // Each step, for the last that a thorough run confirms to be shown.
        let mut steps = vec![smallest.clone()];
        let (mut budget, mut has_changed) = (SHRINKING_WORK, true);
        while std::mem::take(&mut has_changed) {
            for topic in smallest.topics() {
                let most_work = self.attempt(&smallest, None).work().max(SMALL_WORK);
                let mut candidates = simpler(&smallest, topic).into_iter().map(|x| self.attempt(&x, None));
                let smaller = candidates.find(|attempt| {
                    let Ok(program) = &attempt.program else { return false };
                    if program.work > most_work || program.work > budget {
                        return false;
                    }
                    budget -= program.work;
                    attempt.matches.iter().any(|found| self.may_fail(program, found, trial, seed))
                });
                if let Some(smaller) = smaller {
                    (smallest, has_changed) = (smaller.choices, true);
                    steps.push(smallest.clone());
                }
            }
        }
        let last_steps = steps.iter().skip(1).rev().take(2);
        let confirmed = last_steps.filter_map(|choices| self.example(choices, None, trial, seed)).next();
        confirmed
            .or_else(|| self.example(choices, Some(first), trial, seed))
            .expect("the same choices fire again")
    }

    /// The same as [`Maker::failure`], but for a large program only by a plain tolerance, which takes one run.
    fn may_fail(&self, program: &Program, found: &Application, trial: Option<Trial>, seed: u64) -> bool {
        match (verified(found), trial) {
            (Ok(after), Some(trial)) if program.work > SMALL_WORK => {
                let inputs = self.inputs(program, trial, seed);
                inputs.is_some_and(|inputs| self.standard(found).suspects(&program.graph, after, &inputs))
            }
            _ => self.failure(program, found, trial, seed).is_some(),
        }
    }

    /// A failure on inputs of the kind of `trial`, or with none one that lies in no inputs.
    fn failure(
        &self,
        program: &Program,
        found: &Application,
        trial: Option<Trial>,
        seed: u64,
    ) -> Option<Failure> {
        found.rewrite.as_ref()?;
        let Some(trial) = trial else {
            return match verified(found).map(|after| self.identity(program, after, seed)) {
                Err(symptom) | Ok(Identity::Broken(symptom)) => {
                    Some(self.on_any_inputs(program, seed, symptom))
                }
                Ok(_) => None,
            };
        };
        let seeds = (SMALL_WORK / program.work.max(1)).clamp(1, SHRINKING_SEEDS);
        (seed..seed + seeds).find_map(|seed| match self.outcome(program, found, &[trial], seed, None) {
            Outcome::Differ(failure) => Some(failure),
            _ => None,
        })
    }

    /// The report of the program of `choices`, if it fails. `known` is how, if that is known.
    fn example(
        &self,
        choices: &Choices,
        known: Option<Failure>,
        trial: Option<Trial>,
        seed: u64,
    ) -> Option<Counterexample> {
        let attempt = self.attempt(choices, None);
        let program = attempt.program.as_ref().ok()?;
        let admitted = || attempt.matches.iter().filter(|found| found.rewrite.is_some());
        let (found, failure) = match known {
            Some(failure) if admitted().count() == 1 => (admitted().next()?, failure),
            _ => admitted().find_map(|found| Some((found, self.failure(program, found, trial, seed)?)))?,
        };
        let after = verified(found).ok();
        let symptom_of = |case: &Case| match self.standard(found).judge(&case.graph, after?, &case.inputs) {
            Finding::Differ(symptom) => Some(symptom),
            _ => None,
        };
        let mut case = Case { graph: program.graph.clone(), inputs: failure.inputs };
        let mut symptom = failure.symptom;
        if program.work <= SMALL_WORK && (after.is_none() || failure.trial.is_some()) {
            case = case.with_plainer_inputs(&mut |case| after.is_none() || symptom_of(case).is_some());
            symptom = symptom_of(&case).unwrap_or(symptom);
        }
        let place = format!("on {}", program.device);
        Some(Counterexample {
            place,
            program: case.to_string(),
            rewritten: after.map(Graph::to_string),
            symptom,
        })
    }
}

/// The choices that are simpler in `topic`. A lower rank may drop the one axis that mattered, so each is also tried
/// with two elements on every axis.
fn simpler(choices: &Choices, topic: Topic) -> Vec<Choices> {
    let simpler = choices.simpler(topic);
    if topic != Topic::general("rank") {
        return simpler;
    }
    let with_pairs = |choices: Choices| {
        let sizes = choices.numbers().filter(|number| number.quantity == Quantity::Size);
        let paired = sizes.fold(choices.clone(), |paired, size| paired.with_number(size.topic, 2.0));
        [choices, paired]
    };
    simpler.into_iter().flat_map(with_pairs).collect()
}

fn verified(found: &Application) -> Result<&Graph, String> {
    let after = found.rewrite.as_ref().ok_or("it has no replacement")?.as_ref()?;
    after.verify().map(|()| after).map_err(|error| error.to_string())
}
