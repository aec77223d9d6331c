//! What the modules of the suite have in common.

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
