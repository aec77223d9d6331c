//! The functions that rules have beyond those of programs.

use tensmith_ir::fork::Lazy;
use tensmith_ir::text::{Attribute, AttributeKind as Kind, Datum, Function, Scope};
use tensmith_ir::{BinaryOp, Builder, Dim, Expr, Op, UnaryOp, View, contiguous_strides};

pub(crate) static FUNCTIONS: Lazy<Vec<Function>> = Lazy::new(|| {
    let needs = |name, kind| Attribute { name, kind, default: None };
    let (axis, layout, op) =
        (needs("axis", Kind::Axis), [needs("layout", Kind::View)], [needs("op", Kind::Name)]);
    vec![
        Function::new("unary", &["x"], &op, |x, attributes| {
            match name(attributes[0]).and_then(UnaryOp::from_name) {
                Some(op) => x[0].apply(Op::Unary(op)),
                None => x[0].fail(format!("`{}` is not a function of one element", attributes[0])),
            }
        }),
        Function::new("binary", &["a", "b"], &op, |x, attributes| {
            match name(attributes[0]).and_then(BinaryOp::from_name) {
                Some(op) => x[0].builder().pointwise(Op::Binary(op), x),
                None => x[0].fail(format!("`{}` is not a function of two elements", attributes[0])),
            }
        }),
        Function::new("viewed", &["x"], &layout, |x, attributes| x[0].view(view(attributes[0]).clone())),
        Function::new("rows", &["x"], &layout, |x, attributes| {
            x[0].view(with_rows_of(view(attributes[0]), x[0].dim(-1)))
        }),
        Function::new("repeat", &["x"], &[axis.clone(), needs("times", Kind::Count)], |x, attributes| {
            along(x[0], attributes[0], |axis| repeated(&x[0].shape(), axis, size(attributes[1])))
        }),
        Function::new("unflatten", &["x"], &[axis.clone(), needs("parts", Kind::Count)], |x, attributes| {
            let Some(axis) = x[0].axis(integer(attributes[0])) else { return x[0].placeholder() };
            let (mut shape, parts) = (x[0].shape(), size(attributes[1]));
            shape.splice(axis..=axis, [parts, shape[axis].floor_div(parts)]);
            x[0].reshape(shape)
        }),
        Function::new("like", &["number", "other"], &[], |x, _| x[0]),
        Function::new("line", &["x"], &[axis], |x, attributes| {
            let shape = x[0].shape();
            along(x[0], attributes[0], |axis| {
                View::strided(vec![shape[axis]], vec![contiguous_strides(&shape)[axis]], Dim::ZERO)
            })
        }),
    ]
});

/// The functions that make a view, which patterns match by what the view does.
pub(crate) fn is_view(function: &Function) -> bool {
    matches!(
        function.name,
        "reshape"
            | "broadcast"
            | "permute"
            | "transpose"
            | "unsqueeze"
            | "squeeze"
            | "flip"
            | "slice"
            | "view"
            | "viewed"
            | "rows"
            | "repeat"
    )
}

/// A scope that knows these functions, and `pi`.
pub(crate) fn scope(g: &Builder) -> Scope<'_> {
    g.set_origins(Default::default());
    let mut scope = Scope::new(g);
    scope.functions = &FUNCTIONS;
    scope.data.insert("pi".into(), std::f64::consts::PI.into());
    scope
}

/// The view that picks whole rows of `width` as `picks` picks elements.
pub(crate) fn with_rows_of(picks: &View, width: Dim) -> View {
    let layers = picks.layers().iter().map(|layer| {
        let strides = layer.strides.iter().map(|&stride| stride * width).chain([Dim::ONE]);
        View::strided([&layer.shape[..], &[width]].concat(), strides.collect(), layer.offset * width)
    });
    layers.reduce(|below, above| below.then(&above)).expect("a view has a layer")
}

/// Each element along `axis` of `source`, `times` times in a row.
fn repeated(source: &[Dim], axis: usize, times: Dim) -> View {
    let (mut spread, mut strides, mut shape) = (source.to_vec(), contiguous_strides(source), source.to_vec());
    spread.insert(axis + 1, times);
    strides.insert(axis + 1, Dim::ZERO);
    shape[axis] = shape[axis] * times;
    View::strided(spread, strides, Dim::ZERO).then(&View::contiguous(&shape))
}

fn along<'g>(x: Expr<'g>, axis: &Datum, view: impl Fn(usize) -> View) -> Expr<'g> {
    x.axis(integer(axis)).map_or(x.placeholder(), |axis| x.view(view(axis)))
}

const CHECKED: &str = "the attribute has the kind that its function declares";

fn integer(datum: &Datum) -> isize {
    datum.as_integer().expect(CHECKED) as isize
}

fn size(datum: &Datum) -> Dim {
    datum.as_size().expect(CHECKED)
}

fn name(datum: &Datum) -> Option<&str> {
    if let Datum::Name(name) = datum { Some(name) } else { None }
}

fn view(datum: &Datum) -> &View {
    let Datum::View(view) = datum else { unreachable!("{CHECKED}") };
    view
}
