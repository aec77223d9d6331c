//! The arguments of every command that compiles.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use tensmith::{Bytes, Device, Model, Numerics, Options, Rules, ThreadPool};

use crate::Failure;
use crate::inputs::named_file;
use crate::output::Output;

/// The model, and its inputs.
#[derive(clap::Args)]
pub(crate) struct Subject {
    /// A .onnx or .tir file, or hf:OWNER/REPO/FILE
    model: PathBuf,

    /// A .npz, .safetensors or .npy file, or NAME=FILE.npy [default: seeded random values]
    #[arg(long, value_name = "FILE")]
    pub(crate) inputs: Vec<PathBuf>,

    /// Compute only this output
    #[arg(long, value_name = "NAME")]
    select: Vec<String>,

    /// Map the weights: quicker, but a write to the model's files meanwhile gives wrong results or SIGBUS
    #[arg(long)]
    map_weights: bool,

    /// The same seed makes the model's random ops draw the same numbers
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Keep an output as an input of the next run, such as 'present.*=past_key_values.*'
    #[arg(long, value_name = "OUTPUT=INPUT", value_parser = carried_pair)]
    carry: Vec<(String, String)>,

    /// The most positions that what is carried may grow to
    #[arg(long, value_name = "N", requires = "carry")]
    capacity: Option<usize>,
}

impl Subject {
    pub(crate) fn seeded(&self, options: Options) -> Options {
        self.seed.into_iter().fold(options, Options::seed)
    }

    pub(crate) fn carrying(&self, options: Options) -> Options {
        let options =
            self.carry.iter().fold(options, |options, (output, input)| options.carry(output, input));
        self.capacity.into_iter().fold(options, Options::capacity)
    }

    pub(crate) fn carries(&self) -> bool {
        !self.carry.is_empty()
    }

    pub(crate) fn open(&self) -> tensmith::Result<Model> {
        self.selected(self.open_at(&self.model)?)
    }

    #[allow(unsafe_code)]
    fn open_at(&self, path: &std::path::Path) -> tensmith::Result<Model> {
        match self.map_weights {
            // SAFETY: the user has taken on what the flag's help says.
            true => unsafe { Model::map(path) },
            false => Model::open(path),
        }
    }

    /// As [`Subject::open`], for a command that may write `output`, which must be none of the files that it reads.
    pub(crate) fn open_sparing(
        &self,
        output: Option<Output>,
        flags: &CompileFlags,
    ) -> Result<Model, Failure> {
        let Some(output) = output else { return Ok(self.open()?) };
        let path = match self.model.to_str().and_then(|text| text.strip_prefix("hf:")) {
            Some(address) => tensmith::hub::download_model(address)?,
            None => self.model.clone(),
        };
        output.must_spare(&path, "the model")?;
        for argument in &self.inputs {
            output.must_spare(named_file(argument).1, "a file of --inputs")?;
        }
        for file in &flags.rules {
            output.must_spare(file, "a file of --rules")?;
        }
        let model = self.open_at(&path)?;
        for location in model.external_files() {
            output.must_spare(&path.with_file_name(location), "the model's external data")?;
        }
        Ok(self.selected(model)?)
    }

    fn selected(&self, model: Model) -> tensmith::Result<Model> {
        let names: Vec<&str> = self.select.iter().map(String::as_str).collect();
        if names.is_empty() { Ok(model) } else { model.select_outputs(&names) }
    }
}

/// How to compile.
#[derive(clap::Args)]
#[command(next_help_heading = "Compiling")]
pub(crate) struct CompileFlags {
    /// cpu, soft, soft:xpu, soft:hopper, cuda, gpu or auto, or a list in order of preference
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "cpu")]
    device: Vec<Device>,

    /// Fail if an op would leave the requested device
    #[arg(long)]
    strict_device: bool,

    /// How many threads a run may use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = positive())]
    threads: Option<usize>,

    /// The most memory to use on each device, such as 512M or 2GiB; or a list, with a size for each --device
    #[arg(long, value_name = "SIZE", value_delimiter = ',')]
    memory: Vec<Bytes>,

    /// Fix a symbolic dim
    #[arg(long, value_name = "NAME=N", value_parser = named_size)]
    dim: Vec<(String, usize)>,

    /// Give a symbolic dim a maximum
    #[arg(long, value_name = "NAME=N", value_parser = named_size)]
    max_dim: Vec<(String, usize)>,

    /// Leave a dim symbolic, but compare costs and make random inputs at this size
    #[arg(long, value_name = "NAME=N", value_parser = named_size)]
    typical_dim: Vec<(String, usize)>,

    /// What the compiler may do to the numbers
    #[arg(long, value_name = "CLASS", default_value_t, value_parser = numerics())]
    pub(crate) numerics: Numerics,

    /// On a GPU, time the methods for each product, and keep the choices and kernels on disk
    #[arg(long)]
    tune: bool,

    /// Let a bias leave an f16 or bf16 matmul, although the result then rounds twice
    #[arg(long)]
    unfuse_half: bool,

    /// Give 0 in the outputs' rows for padded tokens, so that the work on them can be left out
    #[arg(long)]
    zero_padding: bool,

    /// Add the rules in a file to the built-in ones
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,

    /// Never apply a rule, or a family of rules
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    disable: Vec<String>,

    /// Keep a rule's results whatever they cost
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    force: Vec<String>,

    /// Apply a rule although it is beyond --numerics
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    allow: Vec<String>,

    /// Apply no rules
    #[arg(long)]
    no_rewrite: bool,

    /// Give each op a kernel of its own
    #[arg(long)]
    no_fuse: bool,
}

type Switch = fn(Options) -> Options;

impl CompileFlags {
    pub(crate) fn options(&self) -> Result<Options, Failure> {
        let options = self.options_without_devices()?.devices(self.devices()?);
        Ok(if let [Bytes(limit)] = self.memory[..] { options.memory_limit(limit) } else { options })
    }

    /// Each has its own size from `--memory`.
    pub(crate) fn devices(&self) -> Result<Vec<Device>, Failure> {
        let (sizes, devices) = (self.memory.len(), self.device.len());
        if sizes > 1 && sizes != devices {
            let help = "help: give one size, or one for each device";
            return Err(format!("--memory has {sizes} sizes, but --device names {devices}\n{help}").into());
        }
        let mut sizes = self.memory.iter().cycle();
        let limited = |device: &Device| {
            sizes.next().into_iter().fold(device.clone(), |device, size| device.memory(size.0))
        };
        Ok(self.device.iter().map(limited).collect())
    }

    /// All programs that are compiled with these share one pool of threads.
    pub(crate) fn options_without_devices(&self) -> tensmith::Result<Options> {
        let mut options = Options::new().numerics(self.numerics);
        if !self.rules.is_empty() {
            options = options.rules(self.rules.iter().try_fold(Rules::builtin(), Rules::with_file)?);
        }
        if let Some(threads) = self.threads {
            options = options.thread_pool(&ThreadPool::new(threads)?);
        }
        options = self.dim.iter().fold(options, |options, (name, size)| options.dim(name, *size));
        options = self.max_dim.iter().fold(options, |options, (name, size)| options.max_dim(name, *size));
        options =
            self.typical_dim.iter().fold(options, |options, (name, size)| options.typical_dim(name, *size));
        options = self.disable.iter().fold(options, |options, rule| options.disable_rule(rule));
        options = self.force.iter().fold(options, |options, rule| options.force_rule(rule));
        options = self.allow.iter().fold(options, |options, rule| options.allow_rule(rule));
        let switches: [(bool, Switch); 6] = [
            (self.strict_device, Options::strict_device),
            (self.tune, Options::tune),
            (self.unfuse_half, Options::unfuse_half),
            (self.zero_padding, Options::zero_padding),
            (self.no_rewrite, Options::no_rewrite),
            (self.no_fuse, Options::no_fuse),
        ];
        Ok(switches.into_iter().filter(|(on, _)| *on).fold(options, |options, (_, set)| set(options)))
    }
}

pub(crate) fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}

fn numerics() -> impl TypedValueParser<Value = Numerics> {
    let names = PossibleValuesParser::new(Numerics::ALL.iter().map(|class| class.name()));
    names.try_map(|name| Numerics::from_name(&name).ok_or("no such class"))
}

pub(crate) fn named_size(text: &str) -> Result<(String, usize), &'static str> {
    let parsed =
        text.rsplit_once('=').and_then(|(name, size)| Some((name.trim().into(), size.trim().parse().ok()?)));
    parsed.ok_or("write a name and a whole number, such as batch=8")
}

fn carried_pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').map(|(output, input)| (output.into(), input.into()));
    pair.ok_or("write an output and an input, such as present=past")
}
