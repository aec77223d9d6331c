//! Writes a model as graphs: one for each run of layers, and one for the head that gives the logits.
//!
//! Every graph takes `f32[tokens, hidden]` as [`INPUT`] and gives [`OUTPUT`]. All sizes that change are
//! symbolic, so each graph is compiled once.

mod llama;

use std::ops::Range;

use tensmith::{AttentionSpec, BlockFormat, Builder, DType, Dim, Expr, Model, Symbol, dims};

use crate::Result;
use crate::checkpoint::{Checkpoint, Weight};
use crate::config::{Config, Family, Llama};
use crate::gguf::Format;
use crate::ranks::{CUT, drawn_ranks, greatest_ranks};
use crate::storage::Storage;

pub(crate) const INPUT: &str = "input";
pub(crate) const OUTPUT: &str = "output";
/// A further input of a run of layers. It is empty, and its shape `[past, kept, 0]` gives those sizes.
pub(crate) const SIZES: &str = "sizes";
/// The rows of the input.
pub(crate) const TOKENS: &str = "tokens";
/// The position of the first of them. The cache holds the keys and values before it.
pub(crate) const PAST: &str = "past";
/// The positions that the cache has room for.
pub(crate) const CONTEXT: &str = "context";
/// How many rows, from the last one back, come out of the model's last layer.
pub(crate) const KEPT: &str = "kept";

/// Further outputs of a head that [ranks tokens](crate::ranks): the greatest rank of each row, and the one drawn.
pub(crate) const RANKS: &str = "ranks";
pub(crate) const DRAWN_RANKS: &str = "drawn_ranks";
/// How many rows of logits such a head gives. Its [`SIZES`] have the shape `[shown, cut, 0]`.
pub(crate) const SHOWN: &str = "shown";

/// The output matrix is converted in pieces of so many weights, so that little of its source is held at once.
const PIECE_WEIGHTS: usize = 1 << 22;

/// What one graph computes.
#[derive(Clone)]
pub(crate) enum Part {
    Layers(Range<usize>),
    /// On a GPU it also ranks the first `ranked` tokens, which are those that the tokenizer has.
    Head {
        ranked: Option<usize>,
    },
}

/// How numbers are held.
#[derive(Clone, Copy)]
pub(crate) struct Formats {
    pub weights: Storage,
    pub cache: Storage,
    /// Whether queries are rounded as a cache of half floats is, so that attention is in that dtype.
    pub is_rounded: bool,
}

/// The graph of `part`.
pub(crate) fn build(checkpoint: &Checkpoint, part: &Part, formats: Formats) -> Result<Model> {
    let Formats { weights, cache, is_rounded } = formats;
    let mut outcome = Ok(());
    let model = Model::build(|g| {
        let config = &checkpoint.config;
        let attended = if is_rounded && cache == Storage::Half { DType::F16 } else { DType::F32 };
        let network = Network { g, checkpoint, config, weights, cache, attended };
        let input = g.input(INPUT, DType::F32, dims![positive(TOKENS), config.hidden]);
        let output = match part {
            Part::Layers(layers) => network.layers(input, layers.clone()),
            Part::Head { ranked: None } => network.head(input),
            Part::Head { ranked: Some(ranked) } => network.head(input).map(|logits| {
                g.input(SIZES, DType::U8, dims![SHOWN, CUT, 0]);
                let choices = logits.slice(1, 0, *ranked);
                g.output(RANKS, greatest_ranks(choices));
                g.output(DRAWN_RANKS, drawn_ranks(choices));
                logits.slice(0, 0, Dim::named(SHOWN))
            }),
        };
        outcome = output.map(|output| g.output(OUTPUT, output));
    });
    outcome?;
    Ok(model?)
}

fn positive(name: &str) -> Dim {
    Symbol::ranged(name, 1, Symbol::LARGEST).into()
}

struct Network<'g> {
    g: &'g Builder,
    checkpoint: &'g Checkpoint,
    config: &'g Config,
    weights: Storage,
    cache: Storage,
    /// The dtype of attention.
    attended: DType,
}

impl<'g> Network<'g> {
    fn layers(&self, mut x: Expr<'g>, layers: Range<usize>) -> Result<Expr<'g>> {
        let config = self.config;
        self.g.input(SIZES, DType::U8, dims![PAST, positive(KEPT), 0]);
        match &config.family {
            Family::Llama(llama) => {
                if llama.is_gemma && layers.start == 0 {
                    x = x * (config.hidden as f64).sqrt();
                }
                let rotations: Vec<_> =
                    llama.rotaries.iter().map(|rotary| self.rotation(rotary)).collect::<Result<_>>()?;
                layers.into_iter().try_fold(x, |x, layer| {
                    let rotation = llama.layers[layer].rotary.map(|rotary| rotations[rotary]);
                    self.llama_layer(x, layer, llama, rotation)
                })
            }
            Family::Gpt2 => {
                if layers.start == 0 {
                    let table = self.weight("wpe.weight", &[config.positions, config.hidden])?;
                    x = x + table.slice(0, PAST, x.dim(0)).cast(DType::F32);
                }
                layers.into_iter().try_fold(x, |x, layer| self.gpt2_layer(x, layer))
            }
        }
    }

    fn gpt2_layer(&self, x: Expr<'g>, layer: usize) -> Result<Expr<'g>> {
        let Config { hidden, inner, heads, head_size, activation, .. } = *self.config;
        let name = |part: &str| format!("h.{layer}.{part}");
        let all = self.linear(self.norm(x, &name("ln_1"))?, &name("attn.c_attn"), 3 * hidden, true)?;
        let [q, k, v] = [0, 1, 2]
            .map(|part| all.slice(1, part * hidden, hidden).reshape(dims![x.dim(0), heads, head_size]));
        let mixed = self.attend(&name("attn"), [q, k, v], (head_size as f64).sqrt().recip(), None);
        let [x, mixed] = [x, mixed].map(|rows| self.needed_rows(rows, layer));
        let x = x + self.linear(mixed, &name("attn.c_proj"), hidden, true)?;
        let wide = self.linear(self.norm(x, &name("ln_2"))?, &name("mlp.c_fc"), inner, true)?;
        Ok(x + self.linear(activation(wide), &name("mlp.c_proj"), hidden, true)?)
    }

    fn head(&self, x: Expr<'g>) -> Result<Expr<'g>> {
        let Config { vocabulary, hidden, .. } = *self.config;
        let normed = self.norm(x, if let Family::Gpt2 = self.config.family { "ln_f" } else { "norm" })?;
        let Weight { tensor: matrix, format } = self.checkpoint.head()?;
        let (storage, rows) = match self.weights {
            Storage::AsGiven => (self.weights, vocabulary),
            Storage::Half => (self.weights, PIECE_WEIGHTS.div_ceil(hidden)),
            Storage::Blocks(_) => (Storage::Blocks(BlockFormat::Q8_0), PIECE_WEIGHTS.div_ceil(hidden)),
        };
        let storage = storage.for_file(format);
        // Blocks that stay as they are need no converting.
        let rows = if storage.keeps(format) { vocabulary } else { rows };
        self.g.set_origin("lm_head");
        let piece = |first: usize| matrix.slice(first..vocabulary.min(first + rows));
        let pieces = (0..vocabulary).step_by(rows).filter_map(piece);
        let stored: Vec<Expr<'g>> =
            pieces.map(|piece| storage.store_from(self.g.weight("lm_head.weight", piece), format)).collect();
        let logits = multiply(normed, self.g.concat(0, &stored), storage);
        Ok(match self.config.family {
            Family::Llama(Llama { logit_cap: Some(cap), .. }) => (logits / cap).tanh() * cap,
            _ => logits,
        })
    }

    /// Appends to the cache, and attends to it, or to a window at its end. The operands are `[tokens, heads, features]`.
    fn attend(&self, name: &str, [q, k, v]: [Expr<'g>; 3], scale: f64, window: Option<usize>) -> Expr<'g> {
        let (&Config { heads, kv_heads, head_size, .. }, g, tokens) = (self.config, self.g, q.dim(0));
        g.set_origin(name);
        let [keys, values] = [("keys", k), ("values", v)].map(|(role, rows)| {
            let stored = self.cache.store(rows).transpose(0, 1);
            let shape = dims![kv_heads, positive(CONTEXT), stored.dim(2)];
            let state = g.input(&format!("{name}.{role}"), stored.dtype(), shape);
            let next = state.update(1, PAST, stored);
            g.update_state(state, next);
            let seen = next.slice(1, 0, Dim::named(PAST) + tokens);
            if seen.dtype() == self.attended { seen } else { self.cache.expand(seen) }
        });
        let mask = window.map(|window| {
            let first_seen = g.iota(tokens).unsqueeze(1) + (Dim::named(PAST) + 1 - window);
            g.iota(keys.dim(1)).ge(first_seen).select(g.scalar(self.attended, 0.0), f64::NEG_INFINITY)
        });
        let spec = AttentionSpec::new(scale).causal(true);
        let queries = self.cache.pad(q).cast(self.attended).transpose(0, 1);
        let mixed = queries.attention(keys, values, mask, spec).cast(DType::F32);
        mixed.slice(2, 0, head_size).transpose(0, 1).reshape(dims![tokens, heads * head_size])
    }

    /// After the last layer's attention, only the rows whose logits are wanted matter.
    fn needed_rows(&self, rows: Expr<'g>, layer: usize) -> Expr<'g> {
        let kept = positive(KEPT);
        if layer + 1 == self.config.layers { rows.slice(0, rows.dim(0) - kept, kept) } else { rows }
    }

    fn norm(&self, x: Expr<'g>, name: &str) -> Result<Expr<'g>> {
        self.g.set_origin(name);
        let (epsilon, gain) = (self.config.epsilon, self.vector(&format!("{name}.weight"), width(x))?);
        Ok(match self.config.family {
            Family::Llama(Llama { is_gemma: true, .. }) => x.rms_norm(-1, epsilon) * (gain + 1.0),
            Family::Llama(_) => x.rms_norm(-1, epsilon) * gain,
            Family::Gpt2 => {
                x.layer_norm(-1, epsilon) * gain + self.vector(&format!("{name}.bias"), width(x))?
            }
        })
    }

    fn linear(&self, x: Expr<'g>, name: &str, outputs: usize, has_bias: bool) -> Result<Expr<'g>> {
        let (inputs, weight) = (width(x), format!("{name}.weight"));
        self.g.set_origin(name);
        let (rows, format) = match self.config.family {
            Family::Llama(_) => self.stored(&weight, &[outputs, inputs])?,
            Family::Gpt2 => (self.weight(&weight, &[inputs, outputs])?.transpose(0, 1), None),
        };
        let storage = self.weights.for_file(format);
        let product = multiply(x, storage.store_from(rows, format), storage);
        Ok(if has_bias { product + self.vector(&format!("{name}.bias"), outputs)? } else { product })
    }

    fn vector(&self, name: &str, length: usize) -> Result<Expr<'g>> {
        Ok(self.weight(name, &[length])?.cast(DType::F32))
    }

    fn weight(&self, name: &str, shape: &[usize]) -> Result<Expr<'g>> {
        let (stored, format) = self.stored(name, shape)?;
        Ok(format.map_or(stored, |format| format.expand(stored)))
    }

    /// A weight as its file has it.
    fn stored(&self, name: &str, shape: &[usize]) -> Result<(Expr<'g>, Option<Format>)> {
        let Weight { tensor, format } = self.checkpoint.weight(name, shape)?;
        Ok((self.g.weight(name, tensor), format))
    }
}

/// `stored` has a row for each column of the result.
fn multiply<'g>(x: Expr<'g>, stored: Expr<'g>, storage: Storage) -> Expr<'g> {
    storage.pad(x).matmul(storage.expand(stored).transpose(0, 1))
}

fn width(x: Expr<'_>) -> usize {
    x.dim(-1).as_const().unwrap_or(0) as usize
}
