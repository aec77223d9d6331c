//! Writes the list of rules and guards for the manual.

use std::fmt::Write;

use crate::RuleSet;

impl RuleSet {
    /// The rules by family, and then the guards, as Markdown tables.
    pub fn reference(&self) -> String {
        let mut page = String::new();
        let cell = |text: &str| text.replace('|', "\\|");
        for family in self.rules().chunk_by(|a, b| a.family == b.family) {
            let _ = write!(
                page,
                "### `{}`\n\n| Rule | Class | Reason |\n| --- | --- | --- |\n",
                family[0].family
            );
            for rule in family {
                let bound = rule.bound.map_or(String::new(), |bound| format!(" within {bound}"));
                let _ =
                    writeln!(page, "| `{}` | {}{bound} | {} |", rule.name, rule.numerics, cell(&rule.reason));
            }
            page.push('\n');
        }
        page.push_str("### Guards\n\n| Guard | Passes when |\n| --- | --- |\n");
        for guard in self.guards() {
            let _ = writeln!(page, "| `{}` | {} |", guard.signature(), cell(guard.about()));
        }
        page
    }
}
