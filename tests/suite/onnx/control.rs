//! Functions, control flow, and sizes that only a run knows.

use super::check;

#[test]
fn a_function_takes_the_attributes_of_each_call() {
    check(
        "function Leak v -> r; r = LeakyRelu v alpha=$slope; end
         function Twice v -> r; once = local.Leak v slope=$k; r = local.Leak once slope=$k; end
         in x f32[2] -8 3; a = local.Twice x k=0.5; b = local.Leak x slope=2.0; c = local.Leak x
         out a f32[2] -2 3; out b f32[2] -16 3; out c f32[2] -0.08 3",
    );
}

#[test]
fn branches_capture_values_and_may_differ_in_size() {
    for (values, result) in [("1 2", "f32[4] 1 2"), ("1 -2", "f32[2] -1 2")] {
        check(&format!(
            "in x f32[n=2] {values}; weight zero f32[] 0; sum = ReduceSum x keepdims=0; up = Greater sum zero
             graph joined -> j; j = Concat x x axis=0; end; graph negated -> m; m = Neg x; end
             y = If up then_branch=@joined else_branch=@negated; out y {result}"
        ));
    }
}

#[test]
fn a_branch_that_the_shapes_rule_out_is_not_imported() {
    check(
        "in x f32[2,3] 5; weight three i64[1] 3; width = Shape x start=1; fits = Equal width three
         graph kept -> k; k = Neg x; end; graph impossible -> p; p = MatMul x x; end
         y = If fits then_branch=@kept else_branch=@impossible; out y f32[2,3] -5",
    );
}

#[test]
fn a_loop_ends_at_its_count_or_its_condition() {
    for (most, last, sums) in
        [(9, "f32[4] 2", "f32[3] 4 6 8"), (1, "f32[2] 2", "f32[1] 4"), (0, "f32[1] 2", "f32[0]")]
    {
        check(&format!(
            "in x f32[1] 2; in most i64[] {most}; weight yes bool[] 1; weight limit f32[] 7
             graph grow step go rows -> more longer total
               longer = Concat rows x axis=0; total = ReduceSum longer keepdims=0; more = Less total limit
             end
             y sums = Loop most yes x body=@grow; out y {last}; out sums {sums}"
        ));
    }
}

#[test]
fn a_scan_runs_in_either_direction() {
    check(
        "in x f32[n=3,1] 1 2 3; weight start f32[1] 10
         graph add sum row -> next seen; next = Add sum row; seen = Identity next; end
         y all = Scan start x body=@add num_scan_inputs=1 scan_input_directions=1,
         out y f32[1] 16; out all f32[3,1] 13 15 16",
    );
}

#[test]
fn a_count_of_data_is_a_size_like_any_other() {
    for (values, found) in
        [("0 5 0 7", "out y f32[2] 5 8; out n i64[1] 2"), ("0", "out y f32[0]; out n i64[1] 0")]
    {
        check(&format!(
            "in x f32[4] {values}; weight first i64[1] 0; weight zero f32[] 0; weight one f32[] 1
             places = NonZero x; flat = Squeeze places first; kept = Gather x flat; n = Shape kept
             count = Squeeze n first; end = Cast count to=1; steps = Range zero end one; y = Add kept steps
             {found}"
        ));
    }
}

#[test]
fn any_scale_resizes_a_size_from_data() {
    check(
        "in x f32[8] 1 2 3 0 4 5 0 6; kept = Cast x to=9; some = Compress x kept; weight third f32[1] 0.33333334
         y = Resize some _ third; out y f32[2] 2 5",
    );
}

#[test]
fn a_reshape_takes_0_and_minus_1_from_an_input_or_from_data() {
    for (target, shape) in [("3 2", "3,2"), ("0 -1", "2,3"), ("-1 1", "6,1")] {
        let source = "in x f32[2,3] 1 2 3 4 5 6; y = Reshape x target";
        let result = format!("out y f32[{shape}] 1 2 3 4 5 6");
        check(&format!("in target i64[2] {target}; {source}; {result}"));
        check(&format!(
            "in many i64[n=3,2] {target}; weight rows i64[1] 0; target = ReduceMax many rows keepdims=0
             {source}; {result}"
        ));
    }
}
