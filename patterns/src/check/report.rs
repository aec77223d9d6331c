//! What checking a rule found, and how it reads.

use std::fmt;
use std::sync::Arc;

use tensmith_ir::Numerics;

use super::coverage::Coverage;
use crate::Rule;

/// The result of checking one rule. It prints as a short report, which says what was covered.
#[derive(Clone, Debug)]
pub struct RuleCheck {
    pub(super) rule: Arc<str>,
    pub(super) numerics: Numerics,
    pub(super) coverage: Coverage,
    pub(super) guards: Vec<(Arc<str>, GuardRole)>,
    pub(super) flaw: Option<Flaw>,
    /// For a check in a model, the number of places where the rule fires.
    pub(super) places: Option<usize>,
}

/// What happened when one guard was left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GuardRole {
    /// Without it the rule gives a wrong answer, or an ill-typed one.
    Protects,
    /// Without it the rule was still right on every program that was tried.
    Policy,
    /// No program was found that it alone refuses, and for which the rule has a replacement.
    Untested,
}

#[derive(Clone, Debug)]
pub(super) enum Flaw {
    /// With how far the search got.
    NeverFires(String),
    UntriedArm {
        arm: Arc<str>,
        obstacle: String,
    },
    Wrong(Counterexample),
}

#[derive(Clone, Debug)]
pub(super) struct Counterexample {
    /// Where it was found, such as `on cpu`.
    pub place: String,
    /// The program as `.tir`, with its inputs in comments.
    pub program: String,
    pub rewritten: Option<String>,
    pub symptom: String,
}

impl RuleCheck {
    /// `result` has the role of each guard, if that was asked.
    pub(super) fn new(rule: &Rule, coverage: Coverage, result: Result<Vec<GuardRole>, Flaw>) -> RuleCheck {
        let (roles, flaw) = match result {
            Ok(roles) => (roles, None),
            Err(flaw) => (Vec::new(), Some(flaw)),
        };
        let guards = rule.guards.iter().map(|clause| clause.text.clone()).zip(roles).collect();
        RuleCheck { rule: rule.name.clone(), numerics: rule.numerics, coverage, guards, flaw, places: None }
    }

    /// The name of the rule.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// Whether the rule fired, by every arm of its guards, and kept to its class of numerics each time.
    /// In a model, a rule that does not fire passes.
    pub fn passed(&self) -> bool {
        self.flaw.is_none()
    }

    /// On how many programs the rule fired and was compared, those with a number set far out aside. In a model, at
    /// how many places.
    pub fn programs(&self) -> usize {
        self.coverage.programs
    }

    /// Whether the rule passed, and was also shown to be an identity by exact arithmetic in a finite field.
    pub fn is_identity(&self) -> bool {
        self.passed() && self.coverage.identities > 0
    }

    /// For a rule that passed, each item of `when` as it is spelled, and what it is there for.
    pub fn guards(&self) -> impl Iterator<Item = (&str, GuardRole)> {
        self.guards.iter().map(|(text, role)| (&**text, *role))
    }

    /// Each side of an `or` and each alternative of an `either`, and in how many programs it held.
    pub fn arms(&self) -> impl Iterator<Item = (&str, usize)> {
        self.coverage.arms.iter().map(|(text, count)| (&**text, *count))
    }

    /// A `.tir` program that the rule gets wrong, with its inputs in comments.
    pub fn counterexample(&self) -> Option<&str> {
        if let Some(Flaw::Wrong(example)) = &self.flaw { Some(&example.program) } else { None }
    }

    fn fmt_passed(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RuleCheck { rule, numerics, coverage, guards, places, .. } = self;
        let Coverage { programs, stretched, .. } = *coverage;
        match *places {
            None if stretched == 0 => write!(f, "ok      {rule}: {numerics} on {programs} programs")?,
            None => write!(
                f,
                "ok      {rule}: {numerics} on {programs} programs, and {stretched} more at extremes"
            )?,
            Some(0) => return write!(f, "unused  {rule}: it does not fire in the model"),
            Some(places) if programs == 0 => {
                return write!(
                    f,
                    "unused  {rule}: its class does not cover the values at its {places} places"
                );
            }
            Some(places) => {
                write!(f, "ok      {rule}: {numerics} at {programs} of {places} places in the model")?
            }
        }
        let roles = guards.iter().map(|(text, role)| match role {
            GuardRole::Protects => format!("`{text}` protects the answer"),
            GuardRole::Policy => format!("`{text}` is only policy"),
            GuardRole::Untested => format!("`{text}` was never the only one to refuse"),
        });
        coverage.lines().into_iter().chain(roles).try_for_each(|line| write!(f, "\n          {line}"))
    }
}

fn indented(text: &str) -> String {
    /// A large weight is spelled out in the program, for that to run, but would flood a terminal.
    const WIDTH: usize = 2000;
    let shown = |line: &str| match line.char_indices().nth(WIDTH) {
        Some((end, _)) => format!("\n    {} ...", &line[..end]),
        None => format!("\n    {line}"),
    };
    text.lines().map(shown).collect()
}

impl fmt::Display for RuleCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RuleCheck { rule, numerics, .. } = self;
        match &self.flaw {
            None => self.fmt_passed(f),
            Some(Flaw::NeverFires(closest)) => write!(f, "FAILED  {rule}: it never fired\n  {closest}"),
            Some(Flaw::UntriedArm { arm, obstacle }) => write!(
                f,
                "FAILED  {rule}: it never fired by the arm `{arm}`\n  the closest attempt: {obstacle}\n  \
                 help: drop the arm if it cannot hold, or test the rule where it does with `--on MODEL`"
            ),
            Some(Flaw::Wrong(Counterexample { place, program, rewritten, symptom })) => {
                let claim = if rewritten.is_some() {
                    format!("it is not `{numerics}`")
                } else {
                    "its replacement does not fit".into()
                };
                write!(f, "FAILED  {rule}: {claim}\n  {place}, this program{}", indented(program))?;
                match rewritten {
                    Some(rewritten) => write!(f, "\n  becomes{}\n  and then {symptom}", indented(rewritten)),
                    None => write!(f, "\n  gives{}", indented(symptom)),
                }
            }
        }
    }
}
