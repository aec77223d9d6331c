//! One model, cut into programs for the devices but not yet loaded.
//!
//! Invariant: the sizes at which a stage's bytes are counted are those that it reserves when loaded.

use tensmith::{BlockFormat, Explanation, Instance, Launch, MemoryUse, Numerics};

use crate::checkpoint::{Checkpoint, Weight};
use crate::config::{Config, Family};
use crate::network::{self, CONTEXT, Formats, KEPT, PAST, Part, SHOWN, TOKENS};
use crate::ranks::{CUT, DRAWN};
use crate::storage::Storage;
use crate::{Result, Settings};

/// Where a model's parts go, by position in [`Settings::devices`].
pub(crate) struct Layout {
    /// The number of layers on each device.
    layers: Vec<usize>,
    head: usize,
}

impl Layout {
    /// The head follows the last layer.
    pub fn fixed(layers: Vec<usize>) -> Layout {
        Layout { head: layers.iter().rposition(|&count| count > 0).unwrap_or(0), layers }
    }

    /// Gives each device about its share of the weights, the head's included.
    pub fn in_proportion(config: &Config, shares: &[u64]) -> Layout {
        let head = shares.iter().rposition(|&share| share > 0).unwrap_or(0);
        let head_layers = config.vocabulary as f64 * config.hidden as f64 / config.layer_weights();
        let whole: f64 = shares.iter().map(|&share| share as f64).sum();
        let (mut covered, mut placed) = (0.0, 0);
        let count = |(device, &share): (usize, &u64)| {
            covered += share as f64 / whole;
            let end = (covered * (config.layers as f64 + head_layers)).round() as usize;
            let end = if device >= head { config.layers } else { end.clamp(placed, config.layers) };
            end - std::mem::replace(&mut placed, end)
        };
        Layout { layers: shares.iter().enumerate().map(count).collect(), head }
    }
}

pub(crate) struct Blueprint {
    /// The head, then the layers in order. They are loaded so, since the head's matrix is the largest
    /// and needs room to be converted in.
    pub stages: Vec<PlannedPart>,
    pub embeddings: Weight,
    pub hidden: usize,
    pub vocabulary: usize,
    /// The number of positions that the model can tell apart, if that has a limit.
    pub learned_positions: Option<usize>,
    /// The most rows that the layers take at once.
    pub chunk: usize,
    /// The most rows that the head takes at once.
    pub logit_rows: usize,
    pub notes: Vec<String>,
}

/// One program.
pub(crate) struct PlannedPart {
    pub part: Part,
    /// The position in [`Settings::devices`].
    pub device: usize,
    pub has_last_layer: bool,
    explanation: Explanation,
}

impl Blueprint {
    pub fn new(
        checkpoint: &Checkpoint,
        layout: &Layout,
        settings: &Settings,
        logit_rows: usize,
        choices: usize,
    ) -> Result<Blueprint> {
        let config = &checkpoint.config;
        let ranked = settings.has_tensor_cores(layout.head)?.then_some(choices.min(config.vocabulary));
        let mut parts = vec![(Part::Head { ranked }, layout.head)];
        let mut first = 0;
        for (device, &count) in layout.layers.iter().enumerate().filter(|(_, count)| **count > 0) {
            parts.push((Part::Layers(first..first + count), device));
            first += count;
        }
        let stage = |(part, device): (Part, usize)| {
            let (weights, cache) = (Storage::from(settings.weights), Storage::from(settings.cache));
            let is_rounded = settings.rounds_activations
                && weights != Storage::AsGiven
                && settings.has_tensor_cores(device)?;
            let model = network::build(checkpoint, &part, Formats { weights, cache, is_rounded })?;
            let has_last_layer = matches!(&part, Part::Layers(layers) if layers.end == config.layers);
            let mut options = settings.options.clone().device(settings.devices[device].clone());
            if is_rounded {
                options = options.numerics(Numerics::Approximate);
            }
            let mut typical_tokens = TYPICAL_TOKENS;
            if settings.has_tensor_cores(device)? {
                // Each range of rows has methods of its own, which take time to compile and scratch memory.
                let chunk = settings.chunk.unwrap_or(Settings::GPU_CHUNK);
                let most = if let Part::Head { .. } = part { logit_rows } else { chunk };
                options = options.max_dim(TOKENS, most);
                if has_last_layer {
                    options = options.max_dim(KEPT, most);
                }
                if let Part::Head { .. } = part {
                    options = options.max_dim(DRAWN, most).max_dim(CUT, most);
                }
                typical_tokens = typical_tokens.min(most);
            }
            for (name, size) in sizes(&part, typical_tokens, 4 * TYPICAL_TOKENS) {
                options = options.typical_dim(name, size);
            }
            let explanation = tensmith::explain(&model, &options)?;
            Ok(PlannedPart { part, device, has_last_layer, explanation })
        };
        let mut blueprint = Blueprint {
            embeddings: checkpoint.embeddings()?,
            stages: parts.into_iter().map(stage).collect::<Result<_>>()?,
            hidden: config.hidden,
            vocabulary: config.vocabulary,
            learned_positions: matches!(config.family, Family::Gpt2).then_some(config.positions),
            chunk: settings.least_chunk(),
            logit_rows,
            notes: Vec::new(),
        };
        blueprint.notes = blueprint.general_paths(checkpoint, settings);
        blueprint.notes.iter_mut().for_each(|note| *note = format!("`{}`: {note}", checkpoint.name));
        Ok(blueprint)
    }

    /// The largest sizes at which a stage runs in this context.
    fn largest_sizes(&self, stage: &PlannedPart, context: usize) -> Vec<(&'static str, usize)> {
        let reach = self.learned_positions.map_or(context, |positions| positions.min(context));
        let tokens = if let Part::Head { .. } = stage.part { self.logit_rows } else { self.chunk.min(reach) };
        let mut sizes = sizes(&stage.part, tokens, reach);
        sizes.iter_mut().filter(|(name, _)| *name == CONTEXT).for_each(|(_, size)| *size = context);
        sizes
    }

    /// A stage's bytes on the host, and then on its device if that is another.
    pub fn bytes(&self, stage: &PlannedPart, context: usize) -> Result<Vec<MemoryUse>> {
        Ok(stage.explanation.planned_bytes(&self.largest_sizes(stage, context))?)
    }

    /// The length of a buffer that carries one chunk from stage to stage.
    pub fn buffer_len(&self, context: usize) -> usize {
        self.chunk.min(context) * self.hidden
    }

    /// Two take turns; a pipeline has two for each stage, so that one fills while the other is read.
    pub fn buffer_count(&self, is_pipelined: bool) -> usize {
        if is_pipelined { 2 * (self.stages.len() - 1) } else { 2 }
    }

    /// Compiles each stage, and adds what the compiler has to say to `notes`.
    pub fn compile(&self, notes: &mut Vec<String>) -> Result<Vec<Instance>> {
        // Runs look tokens up in it, whatever has become of its file.
        self.embeddings.tensor.keep()?;
        let load = |stage: &PlannedPart| {
            let program = stage.explanation.compile()?;
            notes.extend(program.notes());
            Ok(program.instance()?)
        };
        self.stages.iter().map(load).collect()
    }

    /// Allocates all that the instances of [`Blueprint::compile`] will ever need.
    pub fn reserve(&self, instances: &mut [Instance], context: usize) -> Result<()> {
        for (stage, instance) in self.stages.iter().zip(instances) {
            instance.reserve(&self.largest_sizes(stage, context))?;
        }
        Ok(())
    }

    /// Says where storage is not used as it stands.
    fn general_paths(&self, checkpoint: &Checkpoint, settings: &Settings) -> Vec<String> {
        let config = &checkpoint.config;
        let (weights, cache) = (Storage::from(settings.weights), Storage::from(settings.cache));
        let rows = [config.hidden, config.inner, config.heads * config.head_size]
            .map(|length| ("weights", weights, length));
        let mut notes = Vec::new();
        for (what, storage, length) in rows.into_iter().chain([("keys and values", cache, config.head_size)])
        {
            let (padded, block) = (storage.padded(length), BlockFormat::VALUES);
            if padded != length {
                notes.push(format!(
                    "rows of {length} {what} are not whole blocks of {block}, so they are padded to {padded}"
                ));
            }
        }
        for stage in self.stages.iter().filter(|stage| matches!(stage.part, Part::Layers(_))) {
            let launches = stage.explanation.launches();
            let of_kind = |kind: &'static str| launches.iter().filter(move |launch| launch.kind == kind);
            let is_narrow = |launch: &Launch| launch.encodings.iter().any(|&encoding| encoding != "f32");
            let Some(product) = of_kind("matmul").next() else { continue };
            let general = |what: &str| format!("{} takes the general path for {what}", product.device);
            if weights != Storage::AsGiven && !of_kind("matmul").any(is_narrow) {
                notes.push(general("narrow weights: they are rounded as asked, but held as f32"));
            }
            if weights == Storage::AsGiven && checkpoint.is_quantized() && !of_kind("matmul").all(is_narrow) {
                notes.push(general(
                    "some of the file's weights: they are held as f32, unless --weights is narrower",
                ));
            }
            if !of_kind("attention").any(|launch| cache == Storage::AsGiven || is_narrow(launch)) {
                notes.push(general(
                    "the cache: one layer's is expanded at a time, so the workspace grows with the context",
                ));
            }
        }
        notes
    }
}

/// The forms of a graph are compared at this many tokens.
const TYPICAL_TOKENS: usize = 8;

/// The sizes of a run whose `tokens` end the context.
fn sizes(part: &Part, tokens: usize, context: usize) -> Vec<(&'static str, usize)> {
    let mut sizes = vec![(TOKENS, tokens)];
    match part {
        Part::Layers(_) => sizes.extend([(PAST, context - tokens), (KEPT, tokens), (CONTEXT, context)]),
        Part::Head { ranked: Some(_) } => sizes.extend([SHOWN, DRAWN, CUT].map(|name| (name, tokens))),
        Part::Head { ranked: None } => {}
    }
    sizes
}
