//! `tensmith check`.

use std::path::PathBuf;

use tensmith::{Rules, counted};

use crate::flags::positive;
use crate::{Failure, say};

#[derive(clap::Args)]
pub(crate) struct Check {
    /// Files of rules [default: the built-in library]
    #[arg(value_name = "FILE.rules")]
    files: Vec<PathBuf>,

    /// Only this rule, or this family of rules
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    rule: Vec<String>,

    /// How many programs to test each rule on
    #[arg(long, value_name = "N", value_parser = positive(), default_value_t = Rules::CHECKED_PROGRAMS)]
    programs: usize,
}

impl Check {
    pub(crate) fn execute(self) -> Result<(), Failure> {
        // Files stand alone here, so that an edited copy of a built-in family can be checked.
        let start = if self.files.is_empty() { Rules::builtin() } else { Rules::empty() };
        let mut rules = self.files.iter().try_fold(start, Rules::with_file)?;
        if !self.rule.is_empty() {
            rules = rules.only(self.rule.iter().map(String::as_str))?;
        }
        let checks = rules.check_on(self.programs);
        checks.iter().try_for_each(say)?;
        let failed: Vec<&str> = checks.iter().filter(|check| !check.passed()).map(|x| x.rule()).collect();
        let total = counted(checks.len(), "rule");
        if failed.is_empty() {
            return say(format_args!("{total} passed"));
        }
        Err(format!("{} of {total} failed: {}", failed.len(), failed.join(", ")).into())
    }
}
