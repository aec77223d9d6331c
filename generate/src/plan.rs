//! Everything that is decided before a matrix is read: the graphs, their devices and the context.

use tensmith::Device;

use crate::blueprint::{Blueprint, Layout};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::decoder::Decoder;
use crate::fit::{Fitter, GRANULE};
use crate::source::Source;
use crate::{DeviceBytes, Error, Generator, MemoryPlan, Pipelining, Result, Settings, Tokenizer};

/// A model that is known to fit, and has taken none of its memory yet.
pub struct Plan {
    tokenizer: Tokenizer,
    target: Blueprint,
    draft: Option<Blueprint>,
    memory: MemoryPlan,
    notes: Vec<String>,
}

impl Plan {
    /// Plans the model in a folder, or the one with this name on the Hugging Face Hub.
    pub fn new(model: &str, settings: &Settings) -> Result<Plan> {
        let source = Source::new(model)?;
        let config = Checkpoint::read_config(&source)?;
        check(settings, &config)?;
        let tokenizer = Tokenizer::open(&source, &config)?;
        let missing_files = source.note_on_missing_files();
        let open_draft = |name: &String| {
            let source = Source::new(name)?;
            let config = Checkpoint::read_config(&source)?;
            tokenizer.check_draft(&source, &config)?;
            Checkpoint::open(&source, config)
        };
        let draft = settings.draft.as_ref().map(open_draft).transpose()?;
        let checkpoint = Checkpoint::open(&source, config)?;

        let (devices, rows) = table_rows(&settings.devices)?;
        let (layout, shares): (_, Vec<u64>) = match &settings.split {
            Some(split) => (Layout::fixed(split.clone()), split.iter().map(|&count| count as u64).collect()),
            None => {
                let shares: Vec<u64> = rows.iter().map(|&row| devices[row].limit).collect();
                (Layout::in_proportion(&checkpoint.config, &shares), shares)
            }
        };
        let logit_rows = if draft.is_some() { settings.draft_tokens + 1 } else { 1 };
        let mut target = Blueprint::new(&checkpoint, &layout, settings, logit_rows, tokenizer.size)?;
        let plan_draft = |draft: Checkpoint| {
            Blueprint::new(
                &draft,
                &Layout::in_proportion(&draft.config, &shares),
                settings,
                1,
                tokenizer.size,
            )
        };
        let mut draft = draft.map(plan_draft).transpose()?;
        let mut notes: Vec<String> =
            [&target].into_iter().chain(&draft).flat_map(|model| model.notes.clone()).collect();
        notes.extend(missing_files);

        let trained = checkpoint.config.positions;
        let whole_granules = if trained < GRANULE { trained } else { trained - trained % GRANULE };
        let wanted = settings.context.map_or(whole_granules, |context| context.min(trained));
        if settings.chunk.is_none() && settings.devices.len() == 1 && settings.has_tensor_cores(0)? {
            for chunk in [Settings::GPU_CHUNK, Settings::CHUNK] {
                [&mut target].into_iter().chain(&mut draft).for_each(|model| model.chunk = chunk);
                let fitter =
                    Fitter { target: &target, draft: draft.as_ref(), devices: &devices, rows: &rows };
                let memory = fitter.fit(wanted, false)?;
                if memory.context == wanted && memory.overfull().is_none() {
                    break;
                }
            }
        }
        let fitter = Fitter { target: &target, draft: draft.as_ref(), devices: &devices, rows: &rows };
        let can_overlap = target.stages.len() > 2;
        let mut memory = fitter.fit(wanted, can_overlap && settings.pipelining != Pipelining::Off)?;
        if settings.pipelining == Pipelining::Auto && memory.is_pipelined {
            let plain = fitter.fit(wanted, false)?;
            if plain.context > memory.context || memory.overfull().is_some() {
                memory = plain;
            }
        }
        let memory = memory.within_limits(settings)?;

        if settings.pipelining == Pipelining::On && !can_overlap {
            notes.push("all layers are on one device, so there is nothing to pipeline".into());
        }
        if let Some(asked) = settings.context.filter(|&asked| asked > memory.context) {
            let why = match memory.limiting_device {
                Some(row) => format!("{} has no room for more", memory.devices[row].name),
                None => "the model was trained for no more".into(),
            };
            notes.push(format!("the context is {}, not {asked}: {why}", memory.context));
        }
        Ok(Plan { tokenizer, target, draft, memory, notes: distinct(notes) })
    }

    /// The context, and the bytes on each device.
    pub fn memory(&self) -> &MemoryPlan {
        &self.memory
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// What a user should be told: a context shorter than was asked for, and any general path that is taken.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Fails as [`Generator::generate`] would for a prompt that is empty or too long.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        crate::generator::check_prompt(prompt, &self.memory)
    }

    /// Compiles the programs, converts the weights, and allocates every cache and workspace at its full size.
    pub fn load(self) -> Result<Generator> {
        let (Plan { tokenizer, target, draft, memory, .. }, mut notes) = (self, Vec::new());
        let instances = target.compile(&mut notes)?;
        let draft =
            draft.map(|draft| draft.compile(&mut notes).map(|instances| (draft, instances))).transpose()?;
        let target = Decoder::new(&target, instances, memory.context, memory.is_pipelined)?;
        let draft = draft.map(|(draft, instances)| Decoder::new(&draft, instances, memory.context, false));
        Ok(Generator { tokenizer, target, draft: draft.transpose()?, memory, notes: distinct(notes) })
    }
}

fn check(settings: &Settings, config: &Config) -> Result<()> {
    let (Settings { draft_tokens, devices, .. }, chunk) = (settings, settings.least_chunk());
    let cause = match &settings.split {
        _ if devices.is_empty() => "there is no device to run on".into(),
        _ if chunk == 0 || settings.context == Some(0) => {
            "a chunk and a context need at least one token".into()
        }
        _ if settings.draft.is_some() && !(1..chunk).contains(draft_tokens) => {
            format!(
                "a draft cannot propose {draft_tokens} tokens\nhelp: use at least 1, and fewer than the --chunk of {chunk}"
            )
        }
        Some(split) if split.len() != devices.len() => {
            format!(
                "the split has {} parts for {} devices\nhelp: give a number of layers for each",
                split.len(),
                devices.len()
            )
        }
        Some(split)
            if split.iter().try_fold(0usize, |sum, &count| sum.checked_add(count)) != Some(config.layers) =>
        {
            format!("the split {split:?} does not add up to the model's {} layers", config.layers)
        }
        _ => return Ok(()),
    };
    Err(Error::Settings(cause))
}

/// A row for the host and for each other device, and the row of each of `devices`.
fn table_rows(devices: &[Device]) -> Result<(Vec<DeviceBytes>, Vec<usize>)> {
    let row = |device: &Device| -> Result<DeviceBytes> {
        Ok(DeviceBytes { name: device.to_string(), limit: device.usable_bytes()?, ..DeviceBytes::default() })
    };
    let (mut table, mut rows) = (vec![row(&Device::cpu())?], Vec::new());
    let names: Vec<String> =
        devices.iter().map(|device| Ok(device.resolved()?.to_string())).collect::<Result<_>>()?;
    for (position, (device, name)) in devices.iter().zip(&names).enumerate() {
        let mut own = DeviceBytes { name: name.clone(), ..row(device)? };
        if names.iter().filter(|other| *other == name).count() > 1 {
            // Each soft device has memory of its own. Real ones would have theirs counted twice.
            if !name.starts_with("soft") {
                return Err(Error::Settings(format!("the device {name} is listed twice")));
            }
            own.name = format!("{name}#{}", position + 1);
        }
        if *name == table[0].name {
            rows.push(0);
            table[0] = own;
        } else {
            rows.push(table.len());
            table.push(own);
        }
    }
    Ok((table, rows))
}

fn distinct(mut notes: Vec<String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    notes.retain(|note| seen.insert(note.clone()));
    notes
}
