//! The models' arithmetic, written out in `f64` with no graph.

use std::collections::HashMap;

use crate::tiny::Tiny;

type Row = Vec<f64>;

/// The logits after each of `tokens`.
pub fn logits(model: &Tiny, tokens: &[u32]) -> Vec<Row> {
    let widened =
        model.weights.iter().map(|(name, tensor)| (name, tensor.iter().map(|x| x.to_f64()).collect()));
    let mut state = State { model, weights: widened.collect(), cache: HashMap::new() };
    let step = if model.config["model_type"] == "gpt2" { State::gpt2 } else { State::llama };
    tokens.iter().enumerate().map(|(position, &token)| step(&mut state, token as usize, position)).collect()
}

struct State<'a> {
    model: &'a Tiny,
    weights: HashMap<&'a str, Row>,
    /// For each layer, the keys and values at each position.
    cache: HashMap<usize, Vec<(Row, Row)>>,
}

impl State<'_> {
    fn llama(&mut self, token: usize, position: usize) -> Row {
        let (head, mut x) = (self.size("head_dim"), self.row("model.embed_tokens", token));
        let base = self.model.config["rope_theta"].as_f64().unwrap();
        for layer in 0..self.size("num_hidden_layers") {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            let normed = self.norm(&name("input_layernorm"), &x);
            let project = |role: &str| self.linear(&name(&format!("self_attn.{role}_proj")), &normed);
            let turned = |role: &str| {
                let mut all = project(role);
                for row in all.chunks_mut(head) {
                    if self.model.config["model_type"] == "qwen3" {
                        let normed = self.norm(&name(&format!("self_attn.{role}_norm")), row);
                        row.copy_from_slice(&normed);
                    }
                    for pair in 0..head / 2 {
                        let (sin, cos) =
                            (position as f64 / base.powf(2.0 * pair as f64 / head as f64)).sin_cos();
                        let (a, b) = (row[pair], row[pair + head / 2]);
                        (row[pair], row[pair + head / 2]) = (a * cos - b * sin, b * cos + a * sin);
                    }
                }
                all
            };
            let (q, k, v) = (turned("q"), turned("k"), project("v"));
            let mixed = self.attend(layer, head, &q, (k, v));
            x = add(&x, &self.linear(&name("self_attn.o_proj"), &mixed));
            let normed = self.norm(&name("post_attention_layernorm"), &x);
            let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|part| self.linear(&name(part), &normed));
            let gated: Row =
                gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            x = add(&x, &self.linear(&name("mlp.down_proj"), &gated));
        }
        let is_tied = self.model.config["tie_word_embeddings"] == true;
        self.linear(if is_tied { "model.embed_tokens" } else { "lm_head" }, &self.norm("model.norm", &x))
    }

    fn gpt2(&mut self, token: usize, position: usize) -> Row {
        let mut x = add(&self.row("wte", token), &self.row("wpe", position));
        let (hidden, head) = (x.len(), x.len() / self.size("n_head"));
        for layer in 0..self.size("n_layer") {
            let name = |part: &str| format!("h.{layer}.{part}");
            let all = self.linear(&name("attn.c_attn"), &self.norm(&name("ln_1"), &x));
            let [q, k, v] = [0, 1, 2].map(|part| all[part * hidden..][..hidden].to_vec());
            let mixed = self.attend(layer, head, &q, (k, v));
            x = add(&x, &self.linear(&name("attn.c_proj"), &mixed));
            let gelu = |x: f64| {
                0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            };
            let wide = self.linear(&name("mlp.c_fc"), &self.norm(&name("ln_2"), &x));
            x = add(&x, &self.linear(&name("mlp.c_proj"), &wide.into_iter().map(gelu).collect::<Row>()));
        }
        self.linear("wte", &self.norm("ln_f", &x))
    }

    fn attend(&mut self, layer: usize, head: usize, queries: &[f64], entry: (Row, Row)) -> Row {
        let (sharing, cache) = (queries.len() / entry.0.len(), self.cache.entry(layer).or_default());
        cache.push(entry);
        let mut mixed = Vec::new();
        for (index, query) in queries.chunks(head).enumerate() {
            let first = index / sharing * head;
            let weights: Row = cache
                .iter()
                .map(|(keys, _)| (dot(query, &keys[first..]) / (head as f64).sqrt()).exp())
                .collect();
            let column = |at: usize| cache.iter().map(|(_, values)| values[at]).collect::<Row>();
            mixed.extend(
                (first..first + head).map(|at| dot(&weights, &column(at)) / weights.iter().sum::<f64>()),
            );
        }
        mixed
    }

    fn norm(&self, name: &str, x: &[f64]) -> Row {
        let is_gpt2 = self.model.config["model_type"] == "gpt2";
        let (mean, epsilon) =
            if is_gpt2 { (x.iter().sum::<f64>() / x.len() as f64, 1e-5) } else { (0.0, 1e-6) };
        let centred: Row = x.iter().map(|x| x - mean).collect();
        let spread = (dot(&centred, &centred) / x.len() as f64 + epsilon).sqrt();
        self.biased(name, centred.iter().zip(self.weight(name)).map(|(x, gain)| x / spread * gain).collect())
    }

    /// The layers of GPT-2 have a column for each output, and all else has a row.
    fn linear(&self, name: &str, x: &[f64]) -> Row {
        let (weight, outputs) = (self.weight(name), self.weight(name).len() / x.len());
        let (across, along) = if name.starts_with("h.") { (1, outputs) } else { (x.len(), 1) };
        let output =
            |at: usize| (0..x.len()).map(|input| x[input] * weight[at * across + input * along]).sum();
        self.biased(name, (0..outputs).map(output).collect())
    }

    fn biased(&self, name: &str, x: Row) -> Row {
        self.weights.get(&*format!("{name}.bias")).map(|bias| add(&x, bias)).unwrap_or(x)
    }

    fn row(&self, name: &str, index: usize) -> Row {
        self.weight(name)
            .chunks(self.model.weights[&format!("{name}.weight")].shape()[1])
            .nth(index)
            .unwrap()
            .to_vec()
    }

    fn weight(&self, name: &str) -> &[f64] {
        &self.weights[&*format!("{name}.weight")]
    }

    fn size(&self, name: &str) -> usize {
        self.model.config[name].as_u64().unwrap() as usize
    }
}

fn add(a: &[f64], b: &[f64]) -> Row {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
