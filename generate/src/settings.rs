//! What a user can choose before a model is loaded.

use std::str::FromStr;

use tensmith::{Device, Options};

use crate::{CacheFormat, Result, WeightFormat};

/// How to hold and run a model.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How the matrices are held.
    pub weights: WeightFormat,
    /// How keys and values are held.
    pub cache: CacheFormat,
    /// The longest context that is wanted. The default is the one that the model was trained for.
    pub context: Option<usize>,
    /// Whether a GPU may round activations to half floats for its tensor cores, if the weights are narrow anyway.
    pub rounds_activations: bool,
    /// The most tokens of a prompt that run at once. The default is [`Settings::CHUNK`], or [`Settings::GPU_CHUNK`]
    /// on a single GPU that has room for it.
    pub chunk: Option<usize>,
    /// The devices that share the layers, in order. Each is held to its own [`Device::usable_bytes`].
    pub devices: Vec<Device>,
    /// The number of layers on each device. By default the weights are shared out as the memory is.
    pub split: Option<Vec<usize>>,
    /// Whether the devices work on different chunks of a prompt at once.
    pub pipelining: Pipelining,
    /// A smaller model with the same vocabulary, which proposes tokens for the model to check.
    pub draft: Option<String>,
    /// The most tokens that it proposes at a time.
    pub draft_tokens: usize,
    /// How to compile. Its devices are replaced. Several programs are compiled, so to set the number of
    /// threads give it a [pool](Options::thread_pool).
    pub options: Options,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            weights: WeightFormat::default(),
            cache: CacheFormat::default(),
            context: None,
            rounds_activations: true,
            chunk: None,
            devices: vec![Device::cpu()],
            split: None,
            pipelining: Pipelining::default(),
            draft: None,
            draft_tokens: 3,
            options: Options::new(),
        }
    }
}

impl Settings {
    /// Enough tokens to keep a processor's multipliers busy.
    pub const CHUNK: usize = 128;
    /// The same for a GPU.
    pub const GPU_CHUNK: usize = 1024;

    /// The chunk that must fit.
    pub(crate) fn least_chunk(&self) -> usize {
        self.chunk.unwrap_or(Settings::CHUNK)
    }

    /// Whether the device at this position is planned as an NVIDIA GPU.
    pub(crate) fn has_tensor_cores(&self, device: usize) -> Result<bool> {
        let name = self.devices[device].resolved()?.to_string();
        Ok(name.starts_with("cuda") || name == Device::soft_hopper().to_string())
    }
}

/// Whether devices overlap their work on a prompt. A draft model's never do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pipelining {
    /// They do, unless the buffers for it would shorten the context.
    #[default]
    Auto,
    /// They do, if there are several.
    On,
    /// Each chunk passes through every device before the next starts.
    Off,
}

impl FromStr for Pipelining {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Pipelining, &'static str> {
        match name {
            "auto" => Ok(Pipelining::Auto),
            "on" => Ok(Pipelining::On),
            "off" => Ok(Pipelining::Off),
            _ => Err("use auto, on or off"),
        }
    }
}
