//! RNN, GRU and LSTM: one product for the inputs of all steps, then a loop over the steps.

use tensmith_ir::builder::expand::{Iteration, Trips};
use tensmith_ir::{DType, Dim, Expr};

use super::control::nth;
use super::{Row, many};
use crate::import::{Node, Result};

pub const OPS: &[Row] = &[
    many("GRU", 7, |n| {
        recurrent(n, Cell::Gru { linear_before_reset: n.flag("linear_before_reset") }, given(n), None)
    }),
    many("LSTM", 7, |n| lstm(n, given(n), None)),
    many("RNN", 7, |n| recurrent(n, Cell::Rnn, given(n), None)),
];

#[derive(Clone, Copy)]
enum Cell {
    Rnn,
    Gru { linear_before_reset: bool },
    Lstm { coupled: bool },
}

/// The weights of one direction, as one step uses them.
struct Weights<'r> {
    /// `[hidden, gates · hidden]`
    recurrent: Expr<'r>,
    /// Of the product with them, if an LSTM's are quantized.
    scale: Option<Expr<'r>>,
    bias: Expr<'r>,
    peepholes: Option<Expr<'r>>,
}

pub type Activation = Box<dyn for<'r> Fn(Expr<'r>) -> Expr<'r>>;

impl Cell {
    fn default_activations(self) -> &'static [&'static str] {
        match self {
            Cell::Rnn => &["Tanh"],
            Cell::Gru { .. } => &["Sigmoid", "Tanh"],
            Cell::Lstm { .. } => &["Sigmoid", "Tanh", "Tanh"],
        }
    }

    /// The next states. `x` is the input after its weights and its bias.
    fn step<'r>(
        self,
        x: Expr<'r>,
        states: &[Expr<'r>],
        w: &Weights<'r>,
        apply: &[Activation],
        clip: Option<f64>,
    ) -> Vec<Expr<'r>> {
        let gate =
            |which: usize, sum: Expr<'r>| apply[which](clip.map_or(sum, |limit| sum.clamp(-limit, limit)));
        let h = states[0];
        let product = w
            .scale
            .map_or_else(|| h.matmul(w.recurrent), |scale| h.matmul(w.recurrent.cast(h.dtype())) * scale);
        let recurrent = product + w.bias;
        match self {
            Cell::Rnn => vec![gate(0, x + recurrent)],
            Cell::Gru { linear_before_reset } => {
                let ([xz, xr, xh], [hz, hr, hh]) = (x.chunks(1), recurrent.chunks(1));
                let (update, reset) = (gate(0, xz + hz), gate(0, xr + hr));
                let after_reset =
                    || (reset * h).matmul(w.recurrent.chunks::<3>(1)[2]) + w.bias.chunks::<3>(0)[2];
                let candidate = gate(1, xh + if linear_before_reset { reset * hh } else { after_reset() });
                vec![(1.0 - update) * candidate + update * h]
            }
            Cell::Lstm { coupled } => {
                let [input, output, forget, candidate] = (x + recurrent).chunks(1);
                let peek = |which: usize, sum: Expr<'r>, cell| {
                    gate(0, w.peepholes.map_or(sum, |p| sum + p.chunks::<3>(0)[which] * cell))
                };
                let input = peek(0, input, states[1]);
                let forget = if coupled { 1.0 - input } else { peek(2, forget, states[1]) };
                let cell = forget * states[1] + input * gate(1, candidate);
                vec![peek(1, output, cell) * apply[2](cell), cell]
            }
        }
    }
}

/// The weights on the inputs and on the state, as `[directions, gates · hidden, features]`.
fn given<'g>(n: &Node<'_, 'g>) -> [Expr<'g>; 2] {
    [n.input(1), n.input(2)]
}

/// The weights on the state count `scale` times, which has one element for each direction or for each of their rows.
pub fn lstm<'g>(n: &Node<'_, 'g>, weights: [Expr<'g>; 2], scale: Option<Expr<'g>>) -> Result<Vec<Expr<'g>>> {
    recurrent(n, Cell::Lstm { coupled: n.flag("input_forget") }, weights, scale)
}

fn recurrent<'g>(
    n: &Node<'_, 'g>,
    cell: Cell,
    [on_inputs, on_state]: [Expr<'g>; 2],
    scale: Option<Expr<'g>>,
) -> Result<Vec<Expr<'g>>> {
    let time_first = |x: Expr<'g>| if n.flag("layout") { x.transpose(0, 1) } else { x };
    let (x, hidden, clip) = (time_first(n.input(0)), on_state.dim(2), n.float("clip"));
    let [steps, batch, _] = n.shape(x)?;
    ensure!(
        n,
        n.int("hidden_size").is_none_or(|size| n.g.unify(hidden, size.into()).is_some()),
        "its hidden_size is not {hidden}"
    );
    let backwards: &[bool] = n.choice(
        "direction",
        &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])],
    );
    let defaults = cell.default_activations();
    let activations = activations(n, defaults.repeat(backwards.len()))?;
    let (state_count, peepholes) =
        if matches!(cell, Cell::Lstm { .. }) { (2, n.optional(7)) } else { (1, None) };
    let (zero, lengths) =
        (x.scalar_like(0.0), n.optional(4).map(|lengths| lengths.cast(DType::I64).unsqueeze(1)));

    let mut outputs = vec![Vec::new(); 1 + state_count];
    for (direction, (&is_backward, apply)) in
        backwards.iter().zip(activations.chunks(defaults.len())).enumerate()
    {
        let own = |weights: Expr<'g>| weights.at(0, direction);
        let [input_bias, bias] =
            n.optional(3).map_or([zero.broadcast([on_inputs.dim(1)]); 2], |bias| own(bias).chunks(0));
        let inputs = x.matmul(own(on_inputs).transpose(0, 1)) + input_bias;
        let state = |at: usize| {
            n.optional(5 + at).map_or(zero, |state| own(time_first(state))).broadcast([batch, hidden])
        };
        let captured = [
            inputs,
            own(on_state).transpose(0, 1),
            bias,
            peepholes.map_or(zero, own),
            lengths.unwrap_or(zero),
            scale.map_or(zero, |scale| own(scale).flatten()),
        ];
        let initial: Vec<Expr<'g>> = (0..state_count).map(state).collect();
        let results = n.g.repeat(Trips::Exactly(steps), &initial, &captured, &|step, states, captured| {
            let time = if is_backward { -step + (steps - 1) } else { step };
            let weights = Weights {
                recurrent: captured[1],
                scale: scale.map(|_| captured[5]),
                bias: captured[2],
                peepholes: peepholes.map(|_| captured[3]),
            };
            let mut next = cell.step(captured[0].take(0, time), states, &weights, apply, clip);
            let mut output = next[0];
            if lengths.is_some() {
                let active = time.lt(captured[4]);
                next.iter_mut().zip(states).for_each(|(next, &state)| *next = active.select(*next, state));
                output = active.select(output, 0);
            }
            let next = next.into_iter().map(|state| state.coerce(&[batch, hidden])).collect();
            Result::Ok(Iteration { stacked: vec![output], ..Iteration::carrying(next) })
        })?;
        let stacked = nth(n, &results, state_count)?;
        outputs[0].push(if is_backward { stacked.flip(0) } else { stacked }.unsqueeze(1));
        for (output, state) in outputs[1..].iter_mut().zip(results) {
            // An empty sequence ends with zeros, not with its initial state.
            let last = lengths.map_or(state, |lengths| lengths.gt(0).select(state, 0));
            output.push(last.unsqueeze(0));
        }
    }
    let y = n.g.concat(1, &outputs[0]).unflatten(1, &[Dim::from(backwards.len())]);
    let states = outputs[1..].iter().map(|states| time_first(n.g.concat(0, states)));
    Ok([if n.flag("layout") { y.move_axis(2, 0) } else { y }].into_iter().chain(states).collect())
}

fn activations(n: &Node<'_, '_>, defaults: Vec<&str>) -> Result<Vec<Activation>> {
    let names =
        n.strings("activations").unwrap_or_else(|| defaults.iter().map(ToString::to_string).collect());
    ensure!(n, names.len() >= defaults.len(), "it needs {} activations", defaults.len());
    let [mut alphas, mut betas] =
        ["activation_alpha", "activation_beta"].map(|name| n.floats(name).unwrap_or_default().into_iter());
    names.iter().map(|name| activation(n, name, &mut || alphas.next(), &mut || betas.next())).collect()
}

/// An activation that an attribute names. It takes only the parameters that it has.
pub fn activation(
    n: &Node<'_, '_>,
    name: &str,
    alpha: &mut dyn FnMut() -> Option<f64>,
    beta: &mut dyn FnMut() -> Option<f64>,
) -> Result<Activation> {
    type Function = for<'r> fn(Expr<'r>, f64, f64) -> Expr<'r>;
    let (function, defaults): (Function, &[f64]) = match name.to_ascii_lowercase().as_str() {
        "relu" => (|x, _, _| x.relu(), &[]),
        "tanh" => (|x, _, _| x.tanh(), &[]),
        "sigmoid" => (|x, _, _| x.sigmoid(), &[]),
        "softsign" => (|x, _, _| x.softsign(), &[]),
        "softplus" => (|x, _, _| x.softplus(), &[]),
        "leakyrelu" => (|x, alpha, _| x.leaky_relu(alpha), &[0.01]),
        "thresholdedrelu" => (|x, alpha, _| x.gt(alpha).select(x, 0), &[1.0]),
        "elu" => (|x, alpha, _| x.elu(alpha), &[1.0]),
        "selu" => (|x, alpha, gamma| x.widely(|x| x.elu(alpha) * gamma), &[1.673_263_2, 1.050_701]),
        "celu" => (|x, alpha, _| x.celu(alpha), &[1.0]),
        "hardswish" => (|x, _, _| x.hard_swish(), &[]),
        "parametricsoftplus" => (|x, alpha, beta| x.widely(|x| (x * beta).softplus() * alpha), &[1.0, 1.0]),
        "affine" => (|x, alpha, beta| x * alpha + beta, &[1.0, 0.0]),
        "scaledtanh" => (|x, alpha, beta| (x * beta).tanh() * alpha, &[1.0, 1.0]),
        "hardsigmoid" => (|x, alpha, beta| x.hard_sigmoid(alpha, beta), &[0.2, 0.5]),
        "clip" => (|x, low, high| x.clamp(low, high), &[f64::NEG_INFINITY, f64::INFINITY]),
        _ => return Err(n.error(format!("the activation `{name}` is not supported"))),
    };
    let alpha = defaults.first().map_or(0.0, |&default| alpha().unwrap_or(default));
    let beta = defaults.get(1).map_or(0.0, |&default| beta().unwrap_or(default));
    Ok(Box::new(move |x| function(x, alpha, beta)))
}
