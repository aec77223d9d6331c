//! Sizes that break what the fastest version of a model assumes.

use tensmith::{ErrorKind, Model, Options};

use super::notation::Written;
use super::{assert_close, check, compile};

/// Compiles `nodes` once, and runs it on each case of inputs and expected outputs.
#[track_caller]
fn check_runs(nodes: &str, cases: &[&str]) {
    let program = compile(&format!("{}; {nodes}", cases[0]), &Options::new()).unwrap();
    for case in cases.iter().chain(cases) {
        let Written { inputs, expected, .. } = Written::new(case);
        assert_close(&program.run(&inputs.as_inputs()).unwrap(), &expected, &tensmith::Device::cpu());
        assert!(program.verify(&inputs.as_inputs()).unwrap().matches());
    }
}

#[test]
fn a_count_of_one_broadcasts() {
    let nodes = "some = Compress x kept; y = Sub x some";
    check_runs(
        nodes,
        &[
            "in x f32[n=3] 1 2 4; in kept bool[n=3] 0 1 0; out y f32[3] -1 0 2",
            "in x f32[n=3] 1 2 4; in kept bool[n=3] 1; out y f32[3] 0",
            "in x f32[n=1] 1; in kept bool[n=1] 0; out y f32[0]",
        ],
    );
    let invalid = "in x f32[n=3] 1; in kept bool[n=3] 1 1 0; out y f32[0]";
    let program = compile(&format!("{invalid}; {nodes}"), &Options::new()).unwrap();
    let error = program.run(&Written::new(invalid).inputs.as_inputs()).unwrap_err();
    assert_eq!(error.to_string(), "node `y` needs n == count, but n = 3, count = 2");
}

#[test]
fn either_of_two_counts_may_be_one() {
    check_runs(
        "weight x f32[3] 1 2 4; first = Compress x a; second = Compress x b; y = Sub first second",
        &[
            "in a bool[3] 1 0 0; in b bool[3] 0 1 1; out y f32[2] -1 -3",
            "in a bool[3] 1 1 1; in b bool[3] 0 1 0; out y f32[3] -1 0 2",
            "in a bool[3] 1 1 0; in b bool[3] 0 1 1; out y f32[2] -1 -2",
        ],
    );
}

#[test]
fn a_carried_value_broadcasts_in_its_first_step_alone() {
    check(
        "in x f32[3] 1 2 3; weight start f32[1] 10; weight two i64[] 2
         graph add i go sum -> on next; on = Identity go; next = Add sum x; end
         y = Loop two _ start body=@add; out y f32[3] 12 14 16",
    );
}

#[test]
fn a_short_slice_broadcasts() {
    let slice = |start: i64, end: i64| {
        format!(
            "in x f32[n=3] 1 2 3; weight start i64[1] {start}; weight end i64[1] {end}; weight c f32[4] 10
             part = Slice x start end; y = Add part c"
        )
    };
    check(&format!("{}; out y f32[4] 12", slice(-2, -1)));
    check(&format!("{}; out y f32[4] 12", slice(1, 2)));
    check(&format!("{}; out y f32[4] 13", slice(2, 5)));
}

#[test]
fn a_size_broadcasts_against_one_that_it_never_equals() {
    check(
        "in x f32[n=1] 2; weight widths i64[2] 2 0; long = Pad x widths; y = Add long x; out y f32[3] 2 2 4",
    );
}

#[test]
fn inputs_may_differ_in_a_size_of_one_name() {
    check_runs(
        "y = Gemm a b transB=1",
        &[
            "in a f32[n=2,1] 1 2; in b f32[n=2,1] 3 4; out y f32[2,2] 3 4 6 8",
            "in a f32[n=2,1] 1 2; in b f32[n=3,1] 3 4 5; out y f32[2,3] 3 4 5 6 8 10",
        ],
    );
    let invalid = "in a f32[n=2] 1; in b f32[n=3] 1; y = Add a b; out y f32[0]";
    let error = compile(invalid, &Options::new()).unwrap().run(&Written::new(invalid).inputs.as_inputs());
    assert!(error.unwrap_err().to_string().starts_with("input `b` must be f32[n] with n = 2"));
}

#[test]
fn a_count_of_one_is_squeezed() {
    let cases = [
        "in x f32[n=3] 5 0 7; out y f32[2] 5 7",
        "in x f32[n=3] 0 6 0; out y f32[] 6",
        "in x f32[n=2] 0; out y f32[0]",
    ];
    check_runs("places = NonZero x; picks = Squeeze places; y = Gather x picks", &cases);
    check_runs(
        "weight one i64[1] 1; weight first i64[1] 0; kept = Cast x to=9; some = Compress x kept
         count = Shape some; alone = Equal count one
         graph drop -> d; d = Squeeze some first; end; graph keep -> k; k = Identity some; end
         y = If alone then_branch=@drop else_branch=@keep",
        &cases,
    );
}

#[test]
fn what_follows_a_squeeze_may_need_the_count_to_be_one() {
    check(
        "in x f32[n=3] 0 6 0; weight first i64[1] 0; weight nine i64[1] 9
         places = NonZero x; place = Squeeze places; list = Unsqueeze place first; y = Concat list nine axis=0
         out y i64[2] 1 9",
    );
}

#[test]
fn a_rank_follows_a_count_that_no_output_has() {
    check_runs(
        "weight first i64[] 0; some = Compress x kept axis=0; squeezed = Squeeze some; y = Gather squeezed first",
        &[
            "in x f32[2,2] 1 2 3 4; in kept bool[2] 1 1; out y f32[2] 1 2",
            "in x f32[2,2] 1 2 3 4; in kept bool[2] 0 1; out y f32[] 3",
        ],
    );
}

#[test]
fn a_size_of_zero_does_not_divide() {
    let text = "in x f32[n=0]; weight six i64[1] 6; size = Shape x; q = Div six size; out q i64[1] 0";
    let error = compile(text, &Options::new()).unwrap().run(&Written::new(text).inputs.as_inputs());
    assert_eq!(error.unwrap_err().to_string(), "node `q` needs 1 <= n, but n = 0");
}

#[test]
fn a_model_with_a_switch_needs_no_inputs_to_be_studied() {
    let nodes = "graph negated -> m; m = Neg x; end; graph kept -> k; k = Identity x; end
                 y = If c then_branch=@negated else_branch=@kept";
    let cases =
        ["in x f32[1] 2; in c bool[] 1; out y f32[1] -2", "in x f32[1] 2; in c bool[] 0; out y f32[1] 2"];
    check_runs(nodes, &cases);

    let model = Model::from_bytes(Written::new(&format!("{}; {nodes}", cases[0])).file()).unwrap();
    let program = tensmith::compile(model.extend(|_| {}).unwrap(), &Options::new()).unwrap();
    let has_branch =
        |explanation: tensmith::Explanation| explanation.launches().iter().any(|x| x.kind == "if");
    assert!(has_branch(program.explain().unwrap()));
    let inputs = program.sample_inputs(0).unwrap();
    assert!(!has_branch(program.explain_for(&inputs.as_inputs()).unwrap()));
    assert_eq!(program.run(&[]).unwrap_err().kind(), ErrorKind::Input);
}
