//! The activations that are not primitives.

use super::*;

pub(super) fn entries() -> Vec<Function> {
    let alpha = [real("alpha", 1.0)];
    let of_elu = [real("alpha", 1.0), real("scale", 1.0), real("input_scale", 1.0)];
    let line = [needs("alpha", Kind::Real), needs("beta", Kind::Real)];
    vec![
        Function::new("leaky_relu", &["x", "slope"], &[], |c| c.x[0].leaky_relu(c.x[1]))
            .expansion("leaky_relu(f32([-2, 3, nan]), 0.25)", "f32([-0.5, 3, nan])"),
        Function::new("elu", &["x"], &of_elu, |c| {
            c.x[0].scaled_elu(c.real("alpha"), c.real("scale"), c.real("input_scale"))
        })
        .expansion("elu(f32([-2, 1, -inf]), 2, 3, 0.5)", "f32([-3.7927234, 3, -6])"),
        Function::new("hard_sigmoid", &["x"], &line, |c| {
            c.x[0].hard_sigmoid(c.real("alpha"), c.real("beta"))
        })
        .expansion("hard_sigmoid(f32([-3, 1, 3]), 0.25, 0.5)", "f32([0, 0.75, 1])"),
        Function::new("hard_swish", &["x"], &[], |c| c.x[0].hard_swish())
            .expansion("hard_swish(f32([-4, 1.5, 4]))", "f32([-0.0, 1.125, 4])"),
        Function::new("swish", &["x"], &alpha, |c| c.x[0].swish(c.real("alpha")))
            .expansion("swish(f32([2, -2]), 0.5)", "f32([1.4621172, -0.53788284])"),
        Function::new("softplus", &["x"], &[], |c| c.x[0].softplus())
            .expansion("softplus(f32([0, -1, 1000]))", "f32([0.69314718, 0.31326169, 1000])"),
        Function::new("softsign", &["x"], &[], |c| c.x[0].softsign())
            .expansion("softsign(f32([-3, 1]))", "f32([-0.75, 0.5])"),
        Function::new("mish", &["x"], &[], |c| c.x[0].mish())
            .expansion("mish(f32([1, 1000]))", "f32([0.86509839, 1000])"),
    ]
}
