//! Reads rule files.
//!
//! ```text
//! op NAME(parameter, ..) { .. }
//!
//! rule NAME: CLASS [within BOUND] {
//!   each    name, ..
//!   match   [name =] pattern, ..
//!   when    condition, ..
//!   let     name = expression
//!   rewrite expression, ..
//! }
//! ```
//!
//! Invariant: in a rule that was read, every name is bound and every call fits its function.

mod pattern;
mod structure;

use std::path::Path;
use std::sync::Arc;

use pattern::{Resolver, check_repeatable};
use tensmith_ir::Numerics;
use tensmith_ir::registry::Language;
use tensmith_ir::text::{Definitions, Diagnostic, Parser, Syntax, Token};

use crate::{Clause, FOLD_CONSTANTS, Rule, RuleError, RuleSet};

/// The rules in `text`, resolved against the guards of `set`, and the ops of both.
pub(crate) fn rules(file: &str, text: &str, set: &RuleSet) -> Result<(Vec<Rule>, Definitions), RuleError> {
    let family = Path::new(file).file_stem().and_then(|stem| stem.to_str()).unwrap_or(file);
    let definitions = set.definitions().clone();
    let mut reader =
        Reader { set, definitions, file: file.into(), family: family.into(), source: text.into() };
    let rules = reader.rules(text).map_err(|mistake| RuleError(mistake.locate(file, text).to_string()))?;
    Ok((rules, reader.definitions))
}

struct Reader<'a> {
    set: &'a RuleSet,
    definitions: Definitions,
    file: Arc<str>,
    family: Arc<str>,
    source: Arc<str>,
}

impl Reader<'_> {
    fn rules(&mut self, text: &str) -> Result<Vec<Rule>, Diagnostic> {
        let mut parser = Parser::new(text)?;
        let mut taken: rustc_hash::FxHashSet<Arc<str>> =
            self.set.rules().iter().filter(|rule| !rule.is_built_in).map(|rule| rule.name.clone()).collect();
        taken.insert(FOLD_CONSTANTS.into());
        let mut rules = Vec::new();
        while *parser.token() != Token::End {
            if parser.at("op") {
                self.definitions.read(&mut parser)?;
                continue;
            }
            let reason = comment_above(&text[parser.previous_span().end..parser.span().start]);
            parser.expect("rule")?;
            let name = parser.name()?;
            if !taken.insert(name.text.as_str().into()) {
                let error = name.span.error(format!("there is already a rule named `{}`", name.text));
                return Err(error.with_help("give this one another name; `--disable` turns the other off"));
            }
            rules.push(self.rule(&mut parser, &name.text, reason)?);
        }
        Ok(rules)
    }

    fn rule(&self, parser: &mut Parser<'_>, name: &str, reason: String) -> Result<Rule, Diagnostic> {
        let (numerics, bound) = class(parser)?;
        parser.expect("{")?;
        let own = if parser.eat("each")? { list(parser, Parser::name)? } else { Vec::new() };
        parser.expect("match")?;
        let mut resolver = Resolver::default();
        let mut items = list(parser, Parser::argument)?;
        for item in &mut items {
            self.definitions.inline(&mut item.value, &check_repeatable)?;
        }
        let roots = resolver.roots(&items)?;
        let joins = structure::joins(&roots)?;
        let repetition = structure::repetition(&own, &resolver, &roots)?;
        let variables = resolver.variables;
        let mut names: Vec<String> = variables.iter().map(|variable| variable.name.clone()).collect();

        let mut guards = Vec::new();
        while parser.eat("when")? {
            for condition in list(parser, Parser::expression)? {
                guards.push(Clause::resolve(&condition, &self.source, &variables, self.set.guards())?);
            }
        }
        let mut lets = Vec::new();
        while parser.eat("let")? {
            let name = parser.name()?;
            if names.contains(&name.text) {
                return Err(name
                    .span
                    .error(format!("`{}` is bound already", name.text))
                    .with_help("choose another name"));
            }
            parser.expect("=")?;
            let mut value = parser.expression()?;
            self.definitions.inline(&mut value, &|_| Ok(()))?;
            check_names(&value, &names)?;
            names.push(name.text.clone());
            lets.push((name, value));
        }
        if !parser.eat("rewrite")? {
            return Err(parser.expected(if lets.is_empty() {
                "`,`, `when`, `let` or `rewrite`"
            } else {
                "`let` or `rewrite`"
            }));
        }
        let keyword = parser.previous_span();
        let mut replacements = list(parser, Parser::expression)?;
        for replacement in &mut replacements {
            self.definitions.inline(replacement, &|_| Ok(()))?;
            check_names(replacement, &names)?;
        }
        if replacements.len() != roots.len() {
            let counts = format!(
                "the number of replacements is {}, and that of roots is {}",
                replacements.len(),
                roots.len()
            );
            return Err(keyword
                .error(counts)
                .with_help("a root is an item of `match` that no later item uses"));
        }
        parser.expect("}")?;
        Ok(Rule {
            name: name.into(),
            family: self.family.clone(),
            is_built_in: false,
            numerics,
            bound,
            reason,
            variables,
            depth: roots.iter().map(structure::depth).max().unwrap_or(0),
            roots,
            guards,
            lets,
            replacements,
            joins,
            repetition,
            file: self.file.clone(),
            source: self.source.clone(),
        })
    }
}

fn class(parser: &mut Parser<'_>) -> Result<(Numerics, Option<f64>), Diagnostic> {
    let help =
        "say what the rule does to numbers: `exact`, `reassociate`, `finite` or `approximate within BOUND`";
    parser.expect(":").map_err(|error| error.with_help(help))?;
    let name = parser.name().map_err(|error| error.with_help(help))?;
    let unknown = || name.span.unknown("class of numerics", &name.text, []).with_help(help);
    let numerics = Numerics::from_name(&name.text).ok_or_else(unknown)?;
    if numerics != Numerics::Approximate {
        return Ok((numerics, None));
    }
    parser
        .expect("within")
        .map_err(|error| error.with_help("state the error that it may add: `approximate within 1e-3`"))?;
    match *parser.token() {
        Token::Float(bound) => parser.advance().map(|_| (numerics, Some(bound))),
        Token::Integer(bound) => parser.advance().map(|_| (numerics, Some(bound as f64))),
        _ => Err(parser.expected("a number")),
    }
}

fn list<'s, T>(
    parser: &mut Parser<'s>,
    item: fn(&mut Parser<'s>) -> Result<T, Diagnostic>,
) -> Result<Vec<T>, Diagnostic> {
    let mut items = vec![item(parser)?];
    while parser.eat(",")? {
        items.push(item(parser)?);
    }
    Ok(items)
}

/// The comment lines that end `gap`, with no blank line after them, as one line.
fn comment_above(gap: &str) -> String {
    let lines = gap.trim_start_matches('\u{feff}').trim_end_matches([' ', '\t']).lines().rev();
    let mut lines: Vec<&str> = lines.map_while(|line| line.trim().strip_prefix('#')).map(str::trim).collect();
    lines.reverse();
    lines.join(" ")
}

/// Checks that an expression names only what is bound, and calls functions as they ask.
pub(crate) fn check_names(syntax: &Syntax, bound: &[String]) -> Result<(), Diagnostic> {
    tensmith_ir::text::check_names(syntax, bound, Language::Rules)
}
