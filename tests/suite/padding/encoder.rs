//! Small seeded encoders in the text form, in the spellings that front ends give, and batches for them.

use tensmith::{Tensor, Tensors};

/// An encoder of two layers, with two heads of four features.
#[derive(Clone, Copy, Debug)]
pub struct Encoder {
    /// The sizes of the batch: `b` and `n`, or numbers.
    pub sizes: [&'static str; 2],
    /// Gives the first layer's `x` from `features`.
    pub embedding: &'static str,
    /// Gives `y` from `q`, `k` and `v`, which are `[b, 2, n, 4]`, and from the mask `m`, which is `[b, 1, 1, n]`.
    pub attention: &'static str,
    /// Gives the result from `x`, which is `[b, n, 8]`, and from the mask `w`, which is `[b, n, 1]`.
    pub pooling: &'static str,
    /// Whether a linear layer is a reshape, an `addmm` and a reshape.
    pub flattens: bool,
    /// Whether the last layer has the first token as its only query.
    pub slices_last: bool,
}

pub const MEAN: &str = "sum(x * w, [1]) / maximum(sum(w, [1]), 1e-9)";
pub const FIRST: &str = "tanh(slice(x, 1, 0, 1))";

pub const PLAIN: Encoder = Encoder {
    sizes: ["b", "n"],
    embedding: "layer_norm(features)",
    attention: "y = softmax(q @ transpose(k) * 0.5 + (1.0 - m) * -3.4028235e38) @ v",
    pooling: MEAN,
    flattens: false,
    slices_last: false,
};

impl Encoder {
    pub fn text(&self) -> String {
        let [b, n] = self.sizes;
        let mut body = format!("m = reshape(mask, [{b}, 1, 1, {n}]); w = unsqueeze(mask, 2)\n");
        body += &format!("x = {}\n", self.embedding);
        for layer in 0..2 {
            let linear =
                |number: usize, x: &str, widths: [usize; 2]| self.linear(10 * layer + number, x, widths);
            let heads = |x: String| format!("permute(reshape({x}, [{b}, dim({x}, 1), 2, 4]), [0, 2, 1, 3])");
            body += if self.slices_last && layer == 1 { "r = slice(x, 1, 0, 1)\n" } else { "r = x\n" };
            for (number, (name, source)) in [("q", "r"), ("k", "x"), ("v", "x")].into_iter().enumerate() {
                body += &format!(
                    "{name} = {}; {name} = {}\n",
                    linear(number, source, [8, 8]),
                    heads(name.into())
                );
            }
            body += &format!("{}\ny = reshape(permute(y, [0, 2, 1, 3]), shape(r))\n", self.attention);
            body += &format!("x = layer_norm({} + r) * weight(f32[8], seed = 7)\n", linear(3, "y", [8, 8]));
            body += &format!("h = gelu({})\n", linear(4, "x", [8, 16]));
            body += &format!("x = layer_norm({} + x) + weight(f32[8], seed = 8)\n", linear(5, "h", [16, 8]));
        }
        format!(
            "fn main(features: f32[{b}, {n}, 8], mask: f32[{b}, {n}]) {{\n{body}return output = {}\n}}",
            self.pooling
        )
    }

    fn linear(&self, seed: usize, x: &str, [from, to]: [usize; 2]) -> String {
        let matrix = format!("weight(f32[{from}, {to}], seed = {seed}, scale = 0.4)");
        let bias = format!("weight(f32[{to}], seed = {})", seed + 100);
        if !self.flattens {
            return format!("({x} @ {matrix} + {bias})");
        }
        let rows = format!("reshape({x}, [dim({x}, 0) * dim({x}, 1), {from}])");
        format!("reshape(addmm({bias}, {rows}, {matrix}), [dim({x}, 0), dim({x}, 1), {to}])")
    }
}

/// Masks for four sequences of seven tokens. A digit is that number, `h` is a half and `-` is -1.
pub const MASKS: [&str; 7] = [
    "1110000 1111111 1000000 1111100",
    "1111111 1111111 1111111 1111111",
    "0000111 1111111 0000001 0011111",
    "1010100 0110110 1000001 0001000",
    "1110000 0000000 1111111 0000000",
    "0000000 0000000 0000000 0000000",
    "1h10000 2110000 hhh0000 1-11-00",
];

/// The inputs for a mask, of which the rows are separated by spaces.
pub fn batch(mask: &str) -> Tensors {
    batch_with(mask, |_, feature| feature)
}

/// The same, with each feature changed by a function of its token's mask.
pub fn batch_with(mask: &str, change: impl Fn(f32, f32) -> f32) -> Tensors {
    let rows: Vec<&str> = mask.split(' ').collect();
    let number = |digit: char| match digit {
        'h' => 0.5,
        '-' => -1.0,
        _ => digit.to_digit(10).unwrap() as f32,
    };
    let mask: Vec<f32> = rows.concat().chars().map(number).collect();
    let feature =
        |position: usize| change(mask[position / 8], (position as f32 * 1.7).sin() + (position % 5) as f32);
    let features: Vec<f32> = (0..8 * mask.len()).map(feature).collect();
    let mut inputs = Tensors::new();
    inputs.insert("features", Tensor::new(&[rows.len(), rows[0].len(), 8], &features).unwrap());
    inputs.insert("mask", Tensor::new(&[rows.len(), rows[0].len()], &mask).unwrap());
    inputs
}
