//! Builds a small ResNet and a transformer block from the weights in a `.safetensors` file, and pins their
//! results and their products with insta.
//!
//! `cargo run --example layers` prints what each compiles to, and `cargo test --example layers` checks the pins.
//! The example makes up its weights. They have PyTorch's names and layouts.

use tensmith::layers::{ConvSpec, PoolAxis, RopePairs, Slide};
use tensmith::{
    AttentionSpec, Builder, DType, Expr, Model, Options, ReducedDim, Result, Tensor, Tensors, dims,
};

const EPSILON: f64 = 1e-5;
const HEADS: usize = 2;
const HEAD_WIDTH: usize = 8;
const WIDTH: usize = HEADS * HEAD_WIDTH;

/// An op of our own. `explain` names it, and a rule could match it.
const SWIGLU: &str = "op swiglu(gate, up) { return silu(gate) * up }";

/// Layers that find their weights by name.
struct Layers<'g> {
    g: &'g Builder,
    weights: &'g Tensors,
}

impl<'g> Layers<'g> {
    fn weight(&self, layer: &str, part: &str) -> Expr<'g> {
        let name = format!("{layer}.{part}");
        self.g.weight(&name, self.weights[name.as_str()].clone())
    }

    fn linear(&self, name: &str, x: Expr<'g>) -> Expr<'g> {
        self.g.set_origin(name);
        x.matmul(self.weight(name, "weight").transpose(0, 1))
    }

    fn rms_norm(&self, name: &str, x: Expr<'g>) -> Expr<'g> {
        self.g.set_origin(name);
        x.rms_norm(-1, EPSILON) * self.weight(name, "weight")
    }

    /// A convolution that is padded to keep the size, and its batch norm.
    fn conv_norm(&self, name: &str, x: Expr<'g>, stride: usize) -> Expr<'g> {
        self.g.set_origin(name);
        let filters = self.weight(name, "conv.weight");
        let slide = Slide::new(stride, filters.dim(-1).floor_div(2));
        let statistics = ["bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"];
        x.conv(filters, None, ConvSpec::new([slide; 2], x.dtype()))
            .batch_norm(statistics.map(|part| self.weight(name, part)), EPSILON)
    }

    fn residual_block(&self, name: &str, x: Expr<'g>, stride: usize) -> Expr<'g> {
        let shortcut = if stride == 1 { x } else { self.conv_norm(&format!("{name}.downsample"), x, stride) };
        let y = self.conv_norm(&format!("{name}.first"), x, stride).relu();
        let y = self.conv_norm(&format!("{name}.second"), y, 1);
        (y + shortcut).relu()
    }

    /// Causal attention with rotary positions, on `[batch, length, WIDTH]`.
    fn attention(&self, x: Expr<'g>) -> Expr<'g> {
        let [q, k, v] = ["q_proj", "k_proj", "v_proj"].map(|name| self.linear(name, x).split_heads(HEADS));
        self.g.set_origin("attention");
        let pairs = HEAD_WIDTH / 2;
        let frequencies = (self.g.iota(pairs).cast(DType::F32) * (-f64::ln(10_000.0) / pairs as f64)).exp();
        let angles = x.positions(1).cast(DType::F32) * frequencies;
        let [q, k] = [q, k].map(|x| x.rope(angles.cos(), angles.sin(), RopePairs::Halves));
        let spec = AttentionSpec::new(1.0 / (HEAD_WIDTH as f64).sqrt()).causal(true);
        self.linear("o_proj", q.attention(k, v, None, spec).merge_heads())
    }
}

fn resnet(weights: &Tensors) -> Result<Model> {
    Model::build(|g| {
        let layers = Layers { g, weights };
        let x = g.input("x", DType::F32, dims!["batch", 3, 16, 16]);
        let x = layers.conv_norm("stem", x, 1).relu().max_pool(&[PoolAxis::new(3, Slide::new(2, 1)); 2]);
        let x = layers.residual_block("block1", x, 1);
        let x = layers.residual_block("block2", x, 2);
        g.output("y", layers.linear("fc", x.mean(&[2, 3], ReducedDim::Drop)));
    })
}

fn transformer_block(weights: &Tensors) -> Result<Model> {
    Model::build(|g| {
        g.define(SWIGLU);
        let layers = Layers { g, weights };
        let x = g.input("x", DType::F32, dims!["batch", "length", WIDTH]);
        let x = x + layers.attention(layers.rms_norm("input_norm", x));
        let normed = layers.rms_norm("mlp_norm", x);
        let halves = ["gate_proj", "up_proj"].map(|name| layers.linear(name, normed));
        g.set_origin("mlp");
        let hidden = g.call("swiglu", &halves, &[]);
        g.output("y", x + layers.linear("down_proj", hidden));
    })
}

/// Numbers within 0.5 of `centre` that are the same on every machine.
fn made_up(shape: &[usize], centre: f32, seed: usize) -> Result<Tensor> {
    let element = |at: usize| centre + ((at * at + 31 * at + 17 * seed) % 101) as f32 / 100.0 - 0.5;
    Ok(Tensor::new(shape, &(0..shape.iter().product()).map(element).collect::<Vec<_>>())?)
}

/// Writes a checkpoint, as training would have, and opens it.
fn checkpoint() -> Result<Tensors> {
    let mut parts: Vec<(String, Vec<usize>, f32)> = Vec::new();
    for (name, inputs, outputs, taps) in [
        ("stem", 3, 8, 3),
        ("block1.first", 8, 8, 3),
        ("block1.second", 8, 8, 3),
        ("block2.downsample", 8, 16, 1),
        ("block2.first", 8, 16, 3),
        ("block2.second", 16, 16, 3),
    ] {
        parts.push((format!("{name}.conv.weight"), vec![outputs, inputs, taps, taps], 0.0));
        for (part, centre) in [("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 9.0)] {
            parts.push((format!("{name}.bn.{part}"), vec![outputs], centre));
        }
    }
    for name in ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"] {
        parts.push((format!("{name}.weight"), vec![WIDTH, WIDTH], 0.0));
    }
    parts.push(("fc.weight".into(), vec![4, 16], 0.0));
    parts.extend(["input_norm", "mlp_norm"].map(|name| (format!("{name}.weight"), vec![WIDTH], 1.0)));

    let mut weights = Tensors::new();
    for (seed, (name, shape, centre)) in parts.into_iter().enumerate() {
        weights.insert(name, made_up(&shape, centre, seed)?);
    }
    let folder = tempfile::tempdir().expect("a temporary folder");
    let path = folder.path().join("model.safetensors");
    weights.save(&path)?;
    Tensors::open(&path)
}

/// The last four outputs on a made-up input of this shape, and then the products of a run, each with the
/// layers whose work it does.
fn report(model: Model, shape: &[usize]) -> Result<String> {
    let program = tensmith::compile(model, &Options::new())?;
    let outputs = program.run(&[("x", made_up(shape, 0.0, 0)?.as_ref())])?;
    let y = outputs["y"].as_slice::<f32>()?;
    let mut lines = vec![format!("{:.3?}", &y[y.len() - 4..])];
    for launch in program.explain()?.launches().iter().filter(|launch| launch.kind != "kernel") {
        lines.push(format!("{}: {}", launch.kind, launch.nodes.join(", ")));
    }
    Ok(lines.join("\n"))
}

fn main() -> Result<()> {
    let weights = checkpoint()?;
    println!("ResNet\n{}\n", report(resnet(&weights)?, &[2, 3, 16, 16])?);
    println!("Transformer block\n{}", report(transformer_block(&weights)?, &[2, 5, WIDTH])?);
    Ok(())
}

#[test]
fn the_resnet_is_pinned() -> Result<()> {
    insta::assert_snapshot!(report(resnet(&checkpoint()?)?, &[2, 3, 16, 16])?, @r"
    [-0.666, 0.183, -0.485, -0.024]
    conv: stem
    conv: block1.first
    conv: block1.second
    conv: block2.downsample
    conv: block2.first
    conv: block2.second
    matmul: fc
    ");
    Ok(())
}

#[test]
fn the_transformer_block_is_pinned() -> Result<()> {
    insta::assert_snapshot!(report(transformer_block(&checkpoint()?)?, &[2, 5, WIDTH])?, @r"
    [0.529, 0.647, -0.475, -1.878]
    matmul: q_proj, k_proj, v_proj
    attention: attention
    matmul: o_proj
    matmul: gate_proj
    matmul: up_proj, mlp, swiglu in mlp
    matmul: down_proj
    ");
    Ok(())
}
