//! The builder's larger ops: a mistake is an error at the caller's line, and never a panic.

use tensmith::layers::{
    ConvSpec, Coordinates, Edge, Filter, PadCount, PoolAxis, ResizeAxis, ResizeSpec, RopePairs, Rounding,
    Slide,
};
use tensmith::{DType, Dim, Expr, Model, Options, ReducedDim, SortOrder, TensorRef};

type Layer = for<'g> fn(Expr<'g>) -> Expr<'g>;

fn conv(stride: usize) -> ConvSpec {
    ConvSpec::new([Slide::new(stride, 1); 2], DType::F32)
}

fn pool(taps: usize, stride: usize) -> [PoolAxis; 2] {
    [PoolAxis { rounding: Rounding::Ceil, ..PoolAxis::new(taps, Slide::new(stride, 0)) }; 2]
}

#[rustfmt::skip]
const LAYERS: &[(u32, Layer)] = &[
    (line!(), |x| x.conv(x, None, conv(1))),
    (line!(), |x| x.conv(x, Some(x), conv(0))),
    (line!(), |x| x.conv(x, None, conv(1).groups(0))),
    (line!(), |x| x.conv_transpose(x, None, conv(2))),
    (line!(), |x| x.conv_transpose(x, None, conv(2).groups(0))),
    (line!(), |x| x.max_pool(&pool(2, 2))),
    (line!(), |x| x.max_pool(&pool(2, 0))),
    (line!(), |x| x.max_pool(&pool(9, 1))),
    (line!(), |x| x.average_pool(&pool(2, 2), PadCount::Exclude)),
    (line!(), |x| x.average_pool(&pool(0, 0), PadCount::Include)),
    (line!(), |x| x.batch_norm([x.at(0, 0); 4], 1e-5)),
    (line!(), |x| x.group_norm(3, 1e-5)),
    (line!(), |x| x.group_norm(0, 1e-5)),
    (line!(), |x| x.resize(&[ResizeAxis::new(2, 7)], ResizeSpec::new(Filter::Linear))),
    (line!(), |x| x.resize(&[ResizeAxis::new(2, -1)], ResizeSpec::new(Filter::Nearest))),
    (line!(), |x| x.grid_sample(x, Filter::Linear, Edge::Zero, Coordinates::HalfPixel)),
    (line!(), |x| x.rope(x, x, RopePairs::Halves)),
    (line!(), |x| x.turn_pairs(x, x, RopePairs::Neighbours)),
    (line!(), |x| x.builder().einsum("ij,jk->ik", &[x, x])),
    (line!(), |x| x.argmax(3, ReducedDim::Drop)),
    (line!(), |x| x.top_k(1, 3, SortOrder::Descending).0),
    (line!(), |x| x.split_heads(0).merge_heads()),
    (line!(), |x| x.repeat_heads(Dim::from(3))),
    (line!(), |x| x.chunks::<2>(1)[0]),
    (line!(), |x| x.pad_edges(&[(Dim::ONE, Dim::ONE); 2], Edge::Repeat)),
    (line!(), |x| x.gather_nd(x, 1)),
    (line!(), |x| x.nonzero()),
    (line!(), |x| x.fourier_sum(Dim::ZERO, Dim::ONE, 1.0)),
    (line!(), |x| x.builder().if_else(x, [x], |_, [x]| [x], |_, [x]| [x.flatten()])[0]),
    (line!(), |x| x.builder().iterate(2, [x], [], |_, [x], []| [x.softmax(1)])[0]),
];

#[test]
fn a_mistake_is_reported_at_the_callers_line() {
    let shapes: [&[usize]; 6] = [&[], &[2], &[2, 2], &[2, 4, 2], &[2, 2, 2, 2], &[2, 0, 0, 2]];
    for &(line, layer) in LAYERS {
        for shape in shapes {
            let model =
                Model::build(|g| g.output("y", layer(g.input("x", DType::F32, shape.iter().copied()))));
            if let Err(error) = model {
                let place = format!("{}:{line}", file!());
                assert!(error.to_string().contains(&place), "{place} on {shape:?}: {error}");
            }
        }
        let after_another = Model::build(|g| g.output("y", layer(g.find_input("missing"))));
        assert!(after_another.unwrap_err().to_string().contains("no input named `missing`"), "line {line}");
    }
}

#[test]
fn only_the_chosen_branch_runs() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::I32, [1]);
        let [y] = g.if_else(x.item().eq(0), [x], |_, [x]| [x - 1], |_, [x]| [x.scalar_like(12.0) / x]);
        let [sum] = g.iterate(4, [y], [], |step, [sum], []| [sum + step.cast(DType::I32)]);
        g.output("sum", sum);
    });
    let program = tensmith::compile(model.unwrap(), &Options::new()).unwrap();
    for (x, sum) in [(0, 5), (4, 9)] {
        let outputs = program.run(&[("x", TensorRef::new(&[1], &[x]).unwrap())]).unwrap();
        assert_eq!(outputs["sum"].as_slice::<i32>().unwrap(), [sum]);
    }
}
