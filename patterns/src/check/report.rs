//! What checking a rule found, and how it reads.

use std::fmt;
use std::sync::Arc;

use tensmith_ir::Numerics;

/// The result of checking one rule. It prints as a short report.
#[derive(Clone, Debug)]
pub struct RuleCheck {
    pub(super) rule: Arc<str>,
    pub(super) numerics: Numerics,
    pub(super) programs: usize,
    pub(super) guards: Vec<(Arc<str>, GuardRole)>,
    pub(super) flaw: Option<Flaw>,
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
    Wrong(Counterexample),
}

#[derive(Clone, Debug)]
pub(super) struct Counterexample {
    pub device: String,
    /// The program as `.tir`, with its inputs in comments.
    pub program: String,
    pub rewritten: Option<String>,
    pub symptom: String,
}

impl RuleCheck {
    /// The name of the rule.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// Whether the rule fired, and kept to its class of numerics each time.
    pub fn passed(&self) -> bool {
        self.flaw.is_none()
    }

    /// On how many programs the rule fired and was compared.
    pub fn programs(&self) -> usize {
        self.programs
    }

    /// For a rule that passed, each item of `when` as it is spelled, and what it is there for.
    pub fn guards(&self) -> impl Iterator<Item = (&str, GuardRole)> {
        self.guards.iter().map(|(text, role)| (&**text, *role))
    }

    /// A small `.tir` program that the rule gets wrong, with its inputs in comments.
    pub fn counterexample(&self) -> Option<&str> {
        if let Some(Flaw::Wrong(example)) = &self.flaw { Some(&example.program) } else { None }
    }
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("\n    {line}")).collect()
}

impl fmt::Display for RuleCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RuleCheck { rule, numerics, programs, guards, flaw } = self;
        match flaw {
            None => {
                write!(f, "ok      {rule}: {numerics} on {programs} programs")?;
                guards.iter().try_for_each(|(text, role)| {
                    let role = match role {
                        GuardRole::Protects => "protects the answer",
                        GuardRole::Policy => "is only policy",
                        GuardRole::Untested => "was never the only one to refuse",
                    };
                    write!(f, "\n          `{text}` {role}")
                })
            }
            Some(Flaw::NeverFires(closest)) => write!(f, "FAILED  {rule}: it never fired\n  {closest}"),
            Some(Flaw::Wrong(Counterexample { device, program, rewritten, symptom })) => {
                let claim = if rewritten.is_some() {
                    format!("it is not `{numerics}`")
                } else {
                    "its replacement does not fit".into()
                };
                write!(f, "FAILED  {rule}: {claim}\n  on {device}, this program{}", indented(program))?;
                match rewritten {
                    Some(rewritten) => write!(f, "\n  becomes{}\n  and then {symptom}", indented(rewritten)),
                    None => write!(f, "\n  gives{}", indented(symptom)),
                }
            }
        }
    }
}
