//! `tensmith check`.

use std::path::{Path, PathBuf};

use tensmith::{Device, Model, Options, RuleCheck, Rules, counted};

use crate::flags::{named_size, positive};
use crate::inputs::{InputFiles, or_random};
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

    #[command(flatten)]
    model: InModel,
}

/// A model to test the rules in.
#[derive(clap::Args)]
#[command(next_help_heading = "In a model")]
struct InModel {
    /// Test each rule wherever it fires in this .onnx or .tir file, and not on programs that are made up
    #[arg(long, value_name = "MODEL", conflicts_with = "programs")]
    on: Option<PathBuf>,

    /// A .npz, .safetensors or .npy file, or NAME=FILE.npy [default: seeded random values]
    #[arg(long, value_name = "FILE", requires = "on")]
    inputs: Vec<PathBuf>,

    /// The device that guards see [default: cpu]
    #[arg(long, value_name = "NAME", requires = "on")]
    device: Option<Device>,

    /// Fix a symbolic dim
    #[arg(long, value_name = "NAME=N", value_parser = named_size, requires = "on")]
    dim: Vec<(String, usize)>,

    /// Leave a dim symbolic, but make random inputs at this size
    #[arg(long, value_name = "NAME=N", value_parser = named_size, requires = "on")]
    typical_dim: Vec<(String, usize)>,
}

impl InModel {
    fn check(&self, path: &Path, rules: &Rules) -> Result<Vec<RuleCheck>, Failure> {
        let files = InputFiles::read(&self.inputs)?;
        let model = Model::open(path)?;
        let mut options = Options::new().devices(vec![self.device.clone().unwrap_or_else(Device::cpu)]);
        options = self.dim.iter().fold(options, |options, (name, size)| options.dim(name, *size));
        options =
            self.typical_dim.iter().fold(options, |options, (name, size)| options.typical_dim(name, *size));
        let program = tensmith::compile(&model, &options)?;
        let inputs = or_random(files.fitted_to(&model)?, &program)?;
        Ok(rules.check_in(&program, &inputs.as_inputs())?)
    }
}

impl Check {
    pub(crate) fn execute(self) -> Result<(), Failure> {
        // Files stand alone here, so that an edited copy of a built-in family can be checked.
        let start = if self.files.is_empty() { Rules::builtin() } else { Rules::empty() };
        let mut rules = self.files.iter().try_fold(start, Rules::with_file)?;
        if !self.rule.is_empty() {
            rules = rules.only(self.rule.iter().map(String::as_str))?;
        }
        let mut checks = match &self.model.on {
            Some(path) => self.model.check(path, &rules)?,
            None => rules.check_on(self.programs),
        };
        // Most of the library has no place in any one model, which is no news.
        let is_tested = |check: &RuleCheck| !check.passed() || check.programs() > 0;
        let is_named = !self.files.is_empty() || !self.rule.is_empty();
        checks.iter().filter(|check| is_named || is_tested(check)).try_for_each(say)?;
        checks.retain(is_tested);
        if checks.is_empty() && self.model.on.is_some() {
            let help = "help: `tensmith explain MODEL --rules FILE` says why a rule does not fire";
            return Err(format!("no rule was tested in the model\n{help}").into());
        }
        let identities: Vec<&str> = checks.iter().filter(|x| x.is_identity()).map(RuleCheck::rule).collect();
        if !identities.is_empty() {
            say(format_args!("identities in a finite field: {}", identities.join(", ")))?;
        }
        let failed: Vec<&str> = checks.iter().filter(|check| !check.passed()).map(|x| x.rule()).collect();
        let total = counted(checks.len(), "rule");
        if failed.is_empty() {
            return say(format_args!("{total} passed"));
        }
        Err(format!("{} of {total} failed: {}", failed.len(), failed.join(", ")).into())
    }
}
