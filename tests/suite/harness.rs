//! What the modules of the suite have in common.

use std::io::Write;
use std::process::Command;

use tensmith::{Model, Options, Program, Tensor};

/// Compiles a program in the text form.
#[track_caller]
pub fn compile(text: &str, options: &Options) -> Program {
    tensmith::compile(Model::parse(text).unwrap(), options).unwrap()
}

/// The elements of a tensor of any dtype.
pub fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.iter().map(|element| element.to_f64()).collect()
}

/// Compares `contents` with `snapshots/{name}.snap`.
#[track_caller]
pub fn snapshot(name: &str, contents: &str) {
    insta::with_settings!({ snapshot_path => "../../snapshots", prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, contents);
    });
}

/// Reports a test that lacks `what`. `TENSMITH_REQUIRE` names what must not be skipped.
pub fn skip(what: &str, cause: impl std::fmt::Display) {
    assert!(!std::env::var("TENSMITH_REQUIRE").is_ok_and(|required| required.contains(what)), "{cause}");
    // This goes past the test runner, which would hide it.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let _ = writeln!(std::io::stderr(), "skipped {test}, which needs {what}");
}

/// Whether the calling test has its process to itself. If not, it has now passed in another that it had.
#[track_caller]
pub fn is_alone() -> bool {
    const ALONE: &str = "TENSMITH_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let alone = command.args(["--exact", &test, "--test-threads=1"]).env(ALONE, "1").output().unwrap();
    let printed = [alone.stdout, alone.stderr].concat();
    assert!(String::from_utf8_lossy(&printed).contains("1 passed"), "{}", String::from_utf8_lossy(&printed));
    false
}
