//! Writes the layers of the families that are built like Llama.

use tensmith::{DType, Dim, Expr, Tensor, dims};

use super::{Network, PAST, TOKENS, positive, width};
use crate::Result;
use crate::config::{Config, Llama, Rotary};

/// The cosine and the sine for each feature of a head that turns, as `[tokens, 1, features]`.
type Rotation<'g> = [Expr<'g>; 2];

impl<'g> Network<'g> {
    pub(super) fn llama_layer(
        &self,
        x: Expr<'g>,
        layer: usize,
        llama: &Llama,
        rotation: Option<Rotation<'g>>,
    ) -> Result<Expr<'g>> {
        let Config { hidden, inner, activation, .. } = *self.config;
        let name = |part: &str| format!("layers.{layer}.{part}");
        let mixed = self.llama_attention(self.norm(x, &name("input_layernorm"))?, layer, llama, rotation)?;
        let [x, mixed] = [x, mixed].map(|rows| self.needed_rows(rows, layer));
        let change = self.linear(mixed, &name("self_attn.o_proj"), hidden, llama.output_bias)?;
        let (x, normed) = if llama.is_gemma {
            let x = x + self.norm(change, &name("post_attention_layernorm"))?;
            (x, self.norm(x, &name("pre_feedforward_layernorm"))?)
        } else {
            let x = x + change;
            (x, self.norm(x, &name("post_attention_layernorm"))?)
        };

        let [gate, up] = if llama.has_joined_matrices {
            let both = self.linear(normed, &name("mlp.gate_up_proj"), 2 * inner, llama.mlp_bias)?;
            [0, inner].map(|first| both.slice(1, first, inner))
        } else {
            let gate = self.linear(normed, &name("mlp.gate_proj"), inner, llama.mlp_bias)?;
            [gate, self.linear(normed, &name("mlp.up_proj"), inner, llama.mlp_bias)?]
        };
        let change = self.linear(activation(gate) * up, &name("mlp.down_proj"), hidden, llama.mlp_bias)?;
        Ok(x + if llama.is_gemma { self.norm(change, &name("post_feedforward_layernorm"))? } else { change })
    }

    fn llama_attention(
        &self,
        x: Expr<'g>,
        layer: usize,
        llama: &Llama,
        rotation: Option<Rotation<'g>>,
    ) -> Result<Expr<'g>> {
        let Config { heads, kv_heads, head_size, .. } = *self.config;
        let name = |part: &str| format!("layers.{layer}.self_attn{part}");
        let join = || self.linear(x, &name(".qkv_proj"), (heads + 2 * kv_heads) * head_size, llama.qkv_bias);
        let joined = llama.has_joined_matrices.then(join).transpose()?;
        let project = |role: &str, first: usize, heads: usize| -> Result<Expr<'g>> {
            let flat = match joined {
                Some(all) => all.slice(1, first * head_size, heads * head_size),
                None => self.linear(x, &name(&format!(".{role}_proj")), heads * head_size, llama.qkv_bias)?,
            };
            Ok(flat.reshape(dims![x.dim(0), heads, head_size]))
        };
        let turned = |role: &str, mut rows: Expr<'g>| -> Result<Expr<'g>> {
            if llama.turns_neighbours {
                rows = rows
                    .reshape(dims![rows.dim(0), rows.dim(1), head_size / 2, 2])
                    .transpose(2, 3)
                    .reshape(rows.shape());
            }
            if llama.normalizes_heads {
                rows = self.norm(rows, &name(&format!(".{role}_norm")))?;
            }
            Ok(rotation.map_or(rows, |rotation| self.turn(rows, rotation)))
        };
        let q = turned("q", project("q", 0, heads)?)?;
        let k = turned("k", project("k", heads, kv_heads)?)?;
        let v = project("v", heads + kv_heads, kv_heads)?;
        Ok(self.attend(&name(""), [q, k, v], llama.score_scale, llama.layers[layer].window))
    }

    /// Turns the features of `[tokens, heads, features]` by the tokens' positions.
    fn turn(&self, rows: Expr<'g>, [cos, sin]: Rotation<'g>) -> Expr<'g> {
        let size = width(cos);
        let turned = self.g.call("turn_pairs", &[rows.slice(2, 0, size), cos, sin], &[]);
        match self.config.head_size - size {
            0 => turned,
            rest => self.g.concat(2, &[turned, rows.slice(2, size, rest)]),
        }
    }

    pub(super) fn rotation(&self, rotary: &Rotary) -> Result<Rotation<'g>> {
        let g = self.g;
        let tokens = positive(TOKENS);
        g.set_origin("rotary_emb");
        // The first half turns the other way, and only the sine tells that.
        let both: Vec<f32> =
            rotary.frequencies.iter().map(|angle| -angle).chain(rotary.frequencies.clone()).collect();
        let positions = (g.iota(tokens) + Dim::named(PAST)).cast(DType::F32).reshape(dims![tokens, 1, 1]);
        let angles = positions * g.weight("frequencies", Tensor::new(&[both.len()], &both)?);
        let with_gain = |x: Expr<'g>| if rotary.gain == 1.0 { x } else { x * rotary.gain };
        Ok([angles.cos(), angles.sin()].map(with_gain))
    }
}
