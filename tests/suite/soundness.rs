//! Programs whose code would reach outside its memory are refused.

use tensmith::{Builder, DType, ErrorKind, Model, Options, RunOptions, Symbol, Tensor};

use crate::harness::{compile, numbers};

const NARROWER_IN_A_BRANCH: &str = "fn main(x: f32[n], c: bool[]) {
  y = if(c, x) (x: f32[n]) where n in 1..=8 {
    return sum(x * slice(weight(f32[8], seed = 1), 0, 0, n))
  } else (x: f32[n]) { return sum(x) }
  return y
}";

fn ones(len: usize) -> Tensor {
    Tensor::new(&[len], &vec![1f32; len]).unwrap()
}

#[test]
fn a_branch_holds_a_size_to_its_own_range() {
    let program = compile(NARROWER_IN_A_BRANCH, &Options::new());
    let run = |len: usize, is_taken: bool| {
        program.run(&[("x", ones(len).as_ref()), ("c", Tensor::new(&[], &[is_taken]).unwrap().as_ref())])
    };
    assert!(run(8, true).is_ok());
    assert_eq!(numbers(&run(9, false).unwrap()["y"]), [9.0]);
    let error = run(9, true).unwrap_err();
    assert!(error.to_string().contains("`n` is 9, outside its limits of 1 to 8"), "{error}");

    let fixed = tensmith::compile(Model::parse(NARROWER_IN_A_BRANCH).unwrap(), &Options::new().dim("n", 9));
    assert_eq!(fixed.unwrap_err().kind(), ErrorKind::Options);
}

#[test]
fn inputs_and_state_hold_a_size_to_every_range_of_its_name() {
    for is_state in [false, true] {
        let model = Model::build(|g| {
            g.output("y", g.input("wide", DType::F32, [Symbol::new("n")]) + 1.0);
            let narrow = g.input("narrow", DType::F32, [Symbol::ranged("n", 1, 8)]);
            let next = narrow + g.weight("w", ones(8)).slice(0, 0, narrow.dim(0));
            if is_state { g.update_state(narrow, next) } else { g.output("z", next) }
        });
        let program = tensmith::compile(model.unwrap(), &Options::new()).unwrap();
        let x = ones(9);
        let inputs = [("wide", x.as_ref()), ("narrow", x.as_ref())];
        let given = &inputs[..if is_state { 1 } else { 2 }];
        let error = program.instance().unwrap().run_with(given, &mut [], &RunOptions::new()).unwrap_err();
        assert!(error.to_string().contains("`n` is 9, outside its limits of 1 to 8"), "{error}");
    }
}

#[test]
fn a_graph_that_was_altered_after_building_is_verified_again() {
    let g = Builder::new();
    g.output("y", g.input("x", DType::F32, [4]).exp());
    let valid = g.finish().unwrap();
    let mut altered = [valid.clone(), valid.clone(), valid];
    altered[0].outputs[0].value.0 = 99;
    altered[1].inputs.clear();
    altered[2].inputs[0].0 = 99;
    for graph in altered {
        assert_eq!(tensmith::compile(graph, &Options::new()).unwrap_err().kind(), ErrorKind::Model);
    }
}
