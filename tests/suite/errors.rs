//! Each mistake gets an error of the right kind that names it, and leaves the program usable.

use tensmith::{DType, Device, Error, ErrorKind, Model, Options, Rules, Tensor, TensorRef};

use crate::harness::{compile, numbers, snapshot};
use crate::onnx_files::{FLOAT, input, model, node, output};

const LOOKUP: &str = "fn main(table: f32[3, 2], ids: i64[n], weights: f32[n, 1]) {
  rows = take(table, ids)
  return y = rows * weights
}";

#[track_caller]
fn check(name: &str, cases: Vec<(ErrorKind, Error)>) {
    cases.iter().for_each(|(kind, error)| assert_eq!(error.kind(), *kind, "{error}"));
    snapshot(name, &cases.iter().map(|(kind, error)| format!("{kind:?}: {error}\n\n")).collect::<String>());
}

#[test]
fn mistakes_in_a_model_or_its_options() {
    let lookup = Model::parse(LOOKUP).unwrap();
    let with = |options: Options| tensmith::compile(&lookup, &options).unwrap_err();
    let unsupported = model(&[
        input("x", FLOAT, &["2"]),
        node("Frobnicate", &["x"], "a", &[]),
        node("Frobnicate", &["a"], "b", &[]),
        node("Twiddle", &["b"], "y", &[]),
        output("y"),
    ]);
    let unsupported =
        Model::from_bytes(unsupported).and_then(|model| tensmith::compile(model, &Options::new()));
    let cases = vec![
        (ErrorKind::Model, Model::parse("fn main(x: f32[2]) {\n  return relu(x\n}").unwrap_err()),
        (ErrorKind::Model, Model::parse("fn main(x: f32[2, 3]) {\n  return matmul(x, x)\n}").unwrap_err()),
        (ErrorKind::Model, Model::from_bytes("version https://git-lfs.github.com/spec/v1\n").unwrap_err()),
        (ErrorKind::Unsupported, unsupported.unwrap_err()),
        (ErrorKind::Options, lookup.select_outputs(&["z"]).unwrap_err()),
        (ErrorKind::Options, "tpu".parse::<Device>().unwrap_err()),
        (ErrorKind::Options, with(Options::new().dim("m", 2))),
        (ErrorKind::Options, with(Options::new().dim("n", 9).max_dim("n", 8))),
        (ErrorKind::Options, with(Options::new().threads(0))),
        (ErrorKind::Options, with(Options::new().pin("rows", 1))),
        (ErrorKind::Rule, with(Options::new().disable_rule("unfuse_badbmm_bias"))),
        (
            ErrorKind::Rule,
            Rules::empty().with_text("rule r: exact {\n  match -x\n  rewrite y\n}").unwrap_err(),
        ),
    ];
    check("errors_in_models", cases);
    assert_eq!(Model::open("no/such.onnx").unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn a_mistake_in_the_builder_points_at_its_line() {
    let line = line!() + 3;
    let built = Model::build(|g| {
        let x = g.input("x", DType::F32, [2, 3]);
        g.output("y", x.matmul(x));
    });
    assert!(built.unwrap_err().to_string().starts_with(&format!("{}:{line}:", file!())));
}

#[test]
fn mistakes_in_a_run() {
    let program = compile(LOOKUP, &Options::new().max_dim("n", 4));
    let table = ("table", TensorRef::new(&[3, 2], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap());
    let ids = ("ids", TensorRef::new(&[2], &[2i64, 0]).unwrap());
    let weights = ("weights", TensorRef::new(&[2, 1], &[1f32, 10.0]).unwrap());
    let with_ids = |tensor: Tensor| program.run(&[table, ("ids", tensor.as_ref()), weights]).unwrap_err();
    let cases = vec![
        (ErrorKind::Input, program.run(&[table, ("id", ids.1), weights]).unwrap_err()),
        (ErrorKind::Input, program.run(&[table, weights]).unwrap_err()),
        (ErrorKind::Input, program.run(&[table, ids, ids, weights]).unwrap_err()),
        (ErrorKind::Input, with_ids(Tensor::zeros(DType::F32, &[2]).unwrap())),
        (ErrorKind::Input, with_ids(Tensor::zeros(DType::I64, &[1, 2]).unwrap())),
        (ErrorKind::Input, with_ids(Tensor::zeros(DType::I64, &[3]).unwrap())),
        (ErrorKind::Input, with_ids(Tensor::zeros(DType::I64, &[5]).unwrap())),
        (ErrorKind::Index, with_ids(Tensor::new(&[2], &[0i64, 3]).unwrap())),
    ];
    check("errors_in_runs", cases);
    assert_eq!(numbers(&program.run(&[table, ids, weights]).unwrap()["y"]), [5.0, 6.0, 10.0, 20.0]);
}

#[test]
fn a_run_beyond_the_memory_limit_is_refused_before_it_allocates() {
    let program = compile(
        "fn main(x: f32[n]) { return y = unsqueeze(x, 1) * x }",
        &Options::new().memory_limit(1 << 20),
    );
    let run = |n: usize| program.run(&[("x", TensorRef::strided(DType::F32, &[n], &[0], &[0; 4]).unwrap())]);
    for n in [1000, 1 << 24, 1 << 40] {
        let error = run(n).unwrap_err();
        assert!(error.kind() == ErrorKind::OutOfMemory || error.to_string().contains("overflows"), "{error}");
    }
    assert_eq!(run(100).unwrap()["y"].shape(), [100, 100]);
}
