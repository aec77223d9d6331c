//! ONNX models whose structure depends on their inputs, and editing ONNX models.

use tensmith::{ErrorKind, Model, Options, ReducedDim, Tensor, TensorRef};

use crate::harness::numbers;
use crate::onnx_files::{FLOAT, INT64, initializer, input, model, node, output};

const X: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

fn x() -> (&'static str, TensorRef<'static>) {
    ("x", TensorRef::new(&[2, 3], &X).unwrap())
}

#[test]
fn an_input_that_picks_an_axis_gets_a_version_for_each_value() {
    let sum = node("ReduceSum", &["x", "axes"], "y", &[("keepdims", &[0])]);
    let file = model(&[input("x", FLOAT, &["n", "3"]), input("axes", INT64, &["1"]), sum, output("y")]);
    for kept in [0, 1, 16] {
        let options = Options::new().max_specializations(kept);
        let program = tensmith::compile(Model::from_bytes(file.clone()).unwrap(), &options).unwrap();
        assert!(program.explain().unwrap_err().to_string().contains("the value of `axes`"));
        let mut instance = program.instance().unwrap();
        for (axis, expected) in [(0i64, &[5.0, 7.0, 9.0][..]), (1, &[6.0, 15.0]), (0, &[5.0, 7.0, 9.0])] {
            let axes = Tensor::new(&[1], &[axis]).unwrap();
            let inputs = [("axes", axes.as_ref()), x()];
            assert_eq!(numbers(&program.run(&inputs).unwrap()["y"]), expected);
            assert_eq!(numbers(&instance.run(&inputs).unwrap()["y"]), expected);
            assert!(program.verify(&inputs).unwrap().matches());
        }
        let narrow = program.run(&[x(), ("axes", TensorRef::new(&[1], &[0i32]).unwrap())]).unwrap_err();
        assert_eq!(narrow.to_string(), "input `axes` is i32[1], but the model declares `axes: i64[1]`");
        assert_eq!(program.run(&[x()]).unwrap_err().kind(), ErrorKind::Input);
    }
}

#[test]
fn an_import_that_needs_an_input_names_its_node() {
    let sum = node("ReduceSum", &["x", "axes"], "y", &[]);
    let file = model(&[input("x", FLOAT, &["n", "3"]), input("axes", INT64, &["1"]), sum, output("y")]);
    assert_eq!(Model::from_bytes(file).unwrap().extend(|_| {}).unwrap_err().node(), Some("y"));
}

#[test]
fn output_shapes_are_told_only_if_no_other_version_will_run() {
    let add = node("Add", &["a", "b"], "y", &[]);
    let file = model(&[input("a", FLOAT, &["n"]), input("b", FLOAT, &["m"]), add, output("y")]);
    let program = tensmith::compile(Model::from_bytes(file).unwrap(), &Options::new()).unwrap();
    let (one, six) = (TensorRef::new(&[1], &X[..1]).unwrap(), TensorRef::new(&[6], &X).unwrap());
    assert_eq!(program.output_shapes(&[("a", six), ("b", six)]), Some(vec![vec![6]]));
    assert_eq!(program.output_shapes(&[("a", one), ("b", six)]), None);
    assert_eq!(program.output_shapes(&[("a", x().1), ("b", six)]), None);
    assert_eq!(program.output_shapes(&[("a", six)]), None);
}

fn scaled_and_negated() -> Vec<u8> {
    model(&[
        input("x", FLOAT, &["n", "3"]),
        input("scale", FLOAT, &["3"]),
        initializer("scale", &Tensor::new(&[3], &[1f32, 10.0, 100.0]).unwrap()),
        node("Mul", &["x", "scale"], "scaled", &[]),
        node("Neg", &["scaled"], "y", &[]),
        output("y"),
    ])
}

#[test]
fn an_input_with_a_default_may_be_given() {
    let program =
        tensmith::compile(Model::from_bytes(scaled_and_negated()).unwrap(), &Options::new()).unwrap();
    assert_eq!(
        format!("{:?} {:?}", program.inputs(), program.outputs()),
        "[x: f32[n, 3], scale: f32[3]] [y: f32[n, 3]]"
    );
    for (scale, last) in [(None, -600.0), (Some([2f32; 3]), -12.0), (Some([3.0; 3]), -18.0), (None, -600.0)] {
        let scale = scale.as_ref().map(|scale| ("scale", TensorRef::new(&[3], scale).unwrap()));
        let inputs: Vec<_> = scale.into_iter().chain([x()]).collect();
        assert_eq!(numbers(&program.run(&inputs).unwrap()["y"])[5], last);
    }
}

#[test]
fn a_file_that_was_read_can_be_replaced_and_its_model_edited() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(&path, scaled_and_negated()).unwrap();
    let model = Model::read(&path).unwrap();
    std::fs::write(&path, "gone").unwrap();
    assert!(model.metadata().contains(&("licence".into(), "MIT".into())));

    let pooled = model.select_outputs(&["scaled"]).unwrap().extend(|g| {
        let (_, scaled) = g.take_outputs()[0];
        g.output("pooled", scaled.mean(&[0], ReducedDim::Drop));
    });
    let program = tensmith::compile(pooled.unwrap(), &Options::new().dim("n", 2)).unwrap();
    assert_eq!(program.inputs()[0].to_string(), "x: f32[2, 3]");
    assert_eq!(numbers(&program.run(&[x()]).unwrap()["pooled"]), [2.5, 35.0, 450.0]);
    let ones = ("scale", TensorRef::new(&[3], &[1f32; 3]).unwrap());
    assert_eq!(numbers(&program.run(&[x(), ones]).unwrap()["pooled"]), [2.5, 3.5, 4.5]);
}

#[test]
fn a_named_size_that_turns_out_to_be_one_broadcasts() {
    let add = node("Add", &["x", "row"], "y", &[]);
    let file = model(&[input("x", FLOAT, &["n", "3"]), input("row", FLOAT, &["m", "3"]), add, output("y")]);
    let program = tensmith::compile(Model::from_bytes(file).unwrap(), &Options::new()).unwrap();
    let mut instance = program.instance().unwrap();
    for (rows, last) in [(1, 9.0), (2, 12.0), (1, 9.0)] {
        let shape = [rows, 3];
        let inputs = [x(), ("row", TensorRef::new(&shape, &X[..3 * rows]).unwrap())];
        assert_eq!(numbers(&program.run(&inputs).unwrap()["y"])[5], last);
        assert_eq!(numbers(&instance.run(&inputs).unwrap()["y"])[5], last);
        assert!(program.verify(&inputs).unwrap().matches());
    }
    // The other size stays a symbol, so no version is for one set of shapes.
    let (six, one) =
        (TensorRef::new(&[6, 3], &[0f32; 18]).unwrap(), TensorRef::new(&[1, 3], &X[..3]).unwrap());
    assert_eq!(numbers(&program.run(&[("x", six), ("row", one)]).unwrap()["y"])[17], 3.0);
    assert_eq!(numbers(&program.run(&[("x", one), ("row", six)]).unwrap()["y"])[17], 3.0);
    assert!(program.notes().is_empty());
    let error = program.run(&[x(), ("row", TensorRef::new(&[3, 3], &[0f32; 9]).unwrap())]).unwrap_err();
    assert_eq!(error.to_string(), "node `y` needs n == m, but n = 2, m = 3");
}

#[test]
fn a_rule_that_needs_elements_serves_symbolic_sizes_and_an_empty_run_does_without_it() {
    let model = Model::parse("fn main(x: f32[2, n]) { y = max(exp(x), [1]); return y }").unwrap();
    let program = tensmith::compile(model, &Options::new()).unwrap();
    assert_eq!(program.explain().unwrap().kept()["extreme_before_increasing"], 1);
    let empty = [("x", TensorRef::new(&[2, 0], &[0f32; 0]).unwrap())];
    let zeros = [("x", TensorRef::new(&[2, 1], &[0f32; 2]).unwrap())];
    let mut instance = program.instance().unwrap();
    for (inputs, expected) in [(&empty, f64::NEG_INFINITY), (&zeros, 1.0), (&empty, f64::NEG_INFINITY)] {
        assert_eq!(numbers(&program.run(inputs).unwrap()["y"]), [expected; 2]);
        assert_eq!(numbers(&instance.run(inputs).unwrap()["y"]), [expected; 2]);
        assert!(program.verify(inputs).unwrap().matches());
    }
}
