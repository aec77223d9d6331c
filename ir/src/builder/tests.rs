use super::*;
use crate::{DimCheck, dims};

#[test]
fn a_shape_error_points_at_the_callers_line() {
    type Mistake = for<'g> fn(Expr<'g>, Expr<'g>) -> Expr<'g>;
    #[rustfmt::skip]
    let cases: [(u32, Mistake, &str); 5] = [
        (line!(), |x, w| x.matmul(w), "matmul(f32[2, 3], f32[4, 5]): the inner sizes 3 and 4 differ"),
        (line!(), |x, w| (x + w).gelu(), "add: the shapes [2, 3] and [4, 5] do not broadcast"),
        (line!(), |x, _| x.softmax(2), "f32[2, 3] has no axis 2"),
        (line!(), |x, _| x.reshape([4, -1]), "cannot reshape f32[2, 3] to [4, -1]"),
        (line!(), |x, _| x.cast(DType::I32) * 0.5, "0.5 is not a value of i32; cast the other operand first"),
    ];
    for (line, mistake, cause) in cases {
        let g = Builder::new();
        g.output("y", mistake(g.input("x", DType::F32, [2, 3]), g.input("w", DType::F32, [4, 5])).relu());
        let error = g.finish().unwrap_err();
        assert!(error.place().starts_with(&format!("{}:{line}:", file!())), "{error}");
        assert_eq!(error.cause(), cause);
    }
}

#[test]
fn an_equality_that_cannot_be_proved_becomes_a_check() {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims!["length", 8]);
    let table = g.input("table", DType::F32, [512, 8]);
    let y = x + table.slice(0, 0, x.dim(0).minimum(512));
    assert_eq!(y.ty().to_string(), "f32[length, 8]");
    g.output("y", y);
    let checks: Vec<String> = g.finish().unwrap().checks.iter().map(DimCheck::to_string).collect();
    assert_eq!(checks, ["length <= 512"]);
}

#[test]
fn views_that_cancel_leave_no_node() {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims!["n", 6]);
    g.output("y", x.reshape([-1, 2, 3]).transpose(0, 2).transpose(2, 0).reshape([-1, 6]));
    assert_eq!(g.finish().unwrap().len(), 1);
}

#[test]
fn the_last_row_of_a_tensor_of_any_size_broadcasts() {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims!["n", 1]);
    g.output("y", x / x.slice_clamped(0, Dim::from(-1), i64::MAX.into(), 1));
    let x = Tensor::new(&[3, 1], &[1f32, 2.0, 4.0]).unwrap();
    let y = crate::interpret::run(&g.finish().unwrap(), &[x]).unwrap().outputs.remove(0);
    assert_eq!(y.to_vec::<f32>().unwrap(), [0.25, 0.5, 1.0]);
}
