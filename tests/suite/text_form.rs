//! The manual of the text form is true: its programs load, and it has every function.

use tensmith_ir::registry::{Function, Language};
use tensmith_ir::text::parse;

const MANUAL: &str = include_str!("../../docs/tir.md");

#[test]
fn the_manuals_programs_load() {
    let programs: Vec<&str> = MANUAL.split("```").filter_map(|block| block.strip_prefix("tir")).collect();
    assert!(!programs.is_empty());
    for program in programs {
        parse(program).unwrap();
    }
}

#[test]
fn the_manual_has_every_function() {
    for function in Function::all(Language::Programs) {
        let spellings = [function.signature(), function.name.into()].map(|text| format!("`{text}`"));
        assert!(spellings.iter().any(|spelling| MANUAL.contains(spelling)), "{}", function.signature());
    }
}
