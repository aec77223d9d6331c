//! Rewrite rules, and the guards that users add in Rust.

use std::path::Path;

use tensmith_ir::Refusal;
use tensmith_patterns::guards::{Arguments, Parameter};
use tensmith_patterns::{RuleSet, check};

use crate::{Error, ErrorKind, Inputs, Program, Result, RuleCheck, read_text};

/// A set of rewrite rules, for [`Options::rules`](crate::Options::rules). Cloning is cheap.
///
/// ```
/// use tensmith::{Model, Options, Rules};
///
/// let rules = Rules::builtin().with_text(
///     "rule relu_of_exp: exact {
///        match   relu(exp(x))
///        rewrite exp(x)
///      }",
/// )?;
/// let model = Model::parse("fn main(x: f32[n]) { return relu(exp(x)) }")?;
/// let explanation = tensmith::explain(model, &Options::new().rules(rules))?;
/// assert_eq!(explanation.kept()["relu_of_exp"], 1);
/// # Ok::<(), tensmith::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rules(pub(crate) RuleSet);

impl Rules {
    /// How many programs [`Rules::check`] tests each rule on.
    pub const CHECKED_PROGRAMS: usize = 500;

    /// The library that every compilation uses by default.
    pub fn builtin() -> Rules {
        Rules(RuleSet::builtin())
    }

    /// No rules. The built-in guards are there.
    pub fn empty() -> Rules {
        Rules(RuleSet::empty())
    }

    /// Adds the rules in a file, which must have at least one, or define an op for the rules of later files.
    pub fn with_file(mut self, path: impl AsRef<Path>) -> Result<Rules> {
        let name = path.as_ref().display().to_string();
        let ops = self.0.definitions().names().count();
        if self.0.add_text(&name, &read_text(path)?)?.is_empty()
            && self.0.definitions().names().count() == ops
        {
            let help = "help: a rule starts with `rule NAME: CLASS {`";
            return Err(Error::new(ErrorKind::Rule, format!("{name} holds no rule\n{help}")));
        }
        Ok(self)
    }

    /// Adds the rules in `text`. The [ops that it defines](crate::Builder::define) serve later texts too.
    pub fn with_text(self, text: &str) -> Result<Rules> {
        self.with_named_text("<text>", text)
    }

    /// Adds the rules in `text`, which errors say came from `file`.
    pub fn with_named_text(mut self, file: &str, text: &str) -> Result<Rules> {
        self.0.add_text(file, text)?;
        Ok(self)
    }

    /// Adds a guard that rules added afterwards can name. It passes, or refuses with the reason.
    pub fn with_guard(
        mut self,
        name: &str,
        parameters: &[Parameter],
        test: impl Fn(&Arguments<'_>) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Result<Rules> {
        self.0.add_guard(name, parameters, test)?;
        Ok(self)
    }

    /// Keeps only the rules, or the families of rules, with these names.
    pub fn only<'a>(self, names: impl IntoIterator<Item = &'a str>) -> Result<Rules> {
        Ok(Rules(self.0.only(names)?))
    }

    /// Tests each rule by itself, using every core: makes programs that it matches, runs them in the
    /// interpreter before and after, and holds the answers to the rule's class of numerics. Each result prints what
    /// was covered.
    ///
    /// ```
    /// let rules = tensmith::Rules::empty().with_text("rule times_zero: exact { match x * 0  rewrite 0 }")?;
    /// let check = &rules.check()[0];
    /// assert!(!check.passed(), "NaN times 0 is NaN");
    /// println!("{check}");
    /// # Ok::<(), tensmith::Error>(())
    /// ```
    pub fn check(&self) -> Vec<RuleCheck> {
        self.check_on(Rules::CHECKED_PROGRAMS)
    }

    /// As [`Rules::check`], on up to this many programs for each rule, and on extremes in proportion.
    pub fn check_on(&self, programs: usize) -> Vec<RuleCheck> {
        check::check(self.0.rules(), programs.max(1))
    }

    /// Tests each rule wherever it fires in the model of `program`: at its sizes, on its weights, and on the values
    /// that the interpreter computes from `inputs`, which is slow.
    ///
    /// These rules join those that the program was compiled with, so one that fires only on the results of others is
    /// tested too. They fire whatever their class, and whether or not they pay.
    ///
    /// ```
    /// use tensmith::{Model, Options, Rules, TensorRef};
    ///
    /// let program = tensmith::compile(Model::parse("fn main(x: f32[n]) { return abs(x) }")?, &Options::new())?;
    /// let rules = Rules::empty().with_text("rule no_sign: exact { match abs(x)  rewrite x }")?;
    /// let checks = rules.check_in(&program, &[("x", TensorRef::new(&[2], &[1f32, -2.0])?)])?;
    /// assert!(!checks[0].passed());
    /// # Ok::<(), tensmith::Error>(())
    /// ```
    pub fn check_in(&self, program: &Program, inputs: Inputs<'_>) -> Result<Vec<RuleCheck>> {
        program.check_rules(&self.0, inputs)
    }

    /// The names of the rules, in the order in which they were added.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.rules().iter().map(|rule| &*rule.name)
    }
}
