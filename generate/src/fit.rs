//! Adds up the bytes on each device, and finds the longest context at which none is over its limit.
//!
//! Invariant: the draft is counted at the context that is being tried, so one search fits both models.

use std::fmt;
use std::ops::Range;

use tensmith::Bytes;

use crate::blueprint::Blueprint;
use crate::network::Part;
use crate::{CacheFormat, Error, Result, Settings, WeightFormat};

/// A fitted context is a multiple of this.
pub(crate) const GRANULE: usize = 256;

/// The context, and where the bytes go. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The number of positions in the cache, the draft's too.
    pub context: usize,
    /// Whether the devices overlap their work on a prompt.
    pub is_pipelined: bool,
    /// The host, then each other device in the order of [`Settings::devices`].
    pub devices: Vec<DeviceBytes>,
    /// The position in `devices` of one that has no room for a longer context, if a longer one was wanted.
    pub limiting_device: Option<usize>,
}

/// The bytes on one device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceBytes {
    /// The device's name, numbered from 1 if several have it.
    pub name: String,
    /// The model's layers that it runs.
    pub layers: Range<usize>,
    /// The model's weights.
    pub weights: u64,
    /// The model's keys and values.
    pub cache: u64,
    /// The model's intermediate values, logits included.
    pub workspace: u64,
    /// All three of those for the draft.
    pub draft: u64,
    /// The further buffers of a pipeline.
    pub pipeline: u64,
    /// The most that is held at once: the sum of the above, or what loading takes if that is more.
    pub total: u64,
    /// The most that may be held.
    pub limit: u64,
}

impl DeviceBytes {
    fn running(&self) -> u64 {
        [self.cache, self.workspace, self.draft, self.pipeline]
            .into_iter()
            .fold(self.weights, u64::saturating_add)
    }
}

/// What is to be fitted, and into what.
pub(crate) struct Fitter<'a> {
    pub target: &'a Blueprint,
    pub draft: Option<&'a Blueprint>,
    /// The rows of the table, with only their names and limits.
    pub devices: &'a [DeviceBytes],
    /// The row of each of [`Settings::devices`].
    pub rows: &'a [usize],
}

impl Fitter<'_> {
    /// The plan for `wanted` if that fits, or else for the largest multiple of [`GRANULE`] that does.
    /// If none does, it is the plan for the shortest context, and is over a limit.
    pub fn fit(&self, wanted: usize, is_pipelined: bool) -> Result<MemoryPlan> {
        let at = |step: usize| self.count((step * GRANULE).min(wanted), is_pipelined);
        let steps = wanted.div_ceil(GRANULE);
        let (mut low, mut high) = (1, steps);
        while low < high {
            let middle = (low + high).div_ceil(2);
            if at(middle)?.overfull().is_none() { low = middle } else { high = middle - 1 }
        }
        let limiting_device = if low < steps { at(low + 1)?.overfull() } else { None };
        Ok(MemoryPlan { limiting_device, ..at(low)? })
    }

    fn count(&self, context: usize, is_pipelined: bool) -> Result<MemoryPlan> {
        let mut devices = self.devices.to_vec();
        // Every program is loaded before any cache or workspace is allocated.
        let mut loaded = vec![0u64; devices.len()];
        for (blueprint, is_draft) in
            [(self.target, false)].into_iter().chain(self.draft.map(|draft| (draft, true)))
        {
            let mut add = |row: usize, [weights, cache, workspace]: [u64; 3], loading: u64| {
                let device = &mut devices[row];
                if is_draft {
                    device.draft += weights + cache + workspace;
                } else {
                    device.weights += weights;
                    device.cache += cache;
                    device.workspace += workspace;
                }
                device.total = device.total.max(loaded[row] + loading);
                loaded[row] += weights;
            };
            for stage in &blueprint.stages {
                // A program's output lies in one of the buffers that are counted below.
                for (used, row) in
                    blueprint.bytes(stage, context)?.into_iter().zip([0, self.rows[stage.device]])
                {
                    add(row, [used.weights, used.state, used.workspace], used.loading);
                }
            }
            let floats = blueprint.buffer_count(false) * blueprint.buffer_len(context)
                + blueprint.logit_rows * blueprint.vocabulary;
            add(0, [0, 0, (floats * size_of::<f32>()) as u64], 0);
        }
        let further = self.target.buffer_count(is_pipelined) - self.target.buffer_count(false);
        devices[0].pipeline = (further * self.target.buffer_len(context) * size_of::<f32>()) as u64;
        for stage in &self.target.stages {
            if let Part::Layers(layers) = &stage.part {
                devices[self.rows[stage.device]].layers = layers.clone();
            }
        }
        devices.iter_mut().for_each(|device| device.total = device.total.max(device.running()));
        Ok(MemoryPlan { context, is_pipelined, devices, limiting_device: None })
    }
}

impl MemoryPlan {
    /// The bytes on all devices together.
    pub fn total_bytes(&self) -> u64 {
        self.devices.iter().map(|device| device.total).sum()
    }

    /// The device that is furthest over its limit, if any is.
    pub(crate) fn overfull(&self) -> Option<usize> {
        let over = self.devices.iter().enumerate().filter(|(_, device)| device.total > device.limit);
        over.max_by_key(|(_, device)| device.total - device.limit).map(|(row, _)| row)
    }

    /// Says what is needed and what would help, if a device is over its limit.
    pub(crate) fn within_limits(self, settings: &Settings) -> Result<MemoryPlan> {
        let Some(device) = self.overfull().map(|row| &self.devices[row]) else { return Ok(self) };
        let mut remedies = vec![format!("--memory {}M", device.total.div_ceil(1 << 20))];
        let mut offer = |applies: bool, remedy: &str| remedies.extend(applies.then(|| remedy.to_owned()));
        let has_model = device.weights + device.draft > 0;
        offer(has_model && matches!(settings.weights, WeightFormat::F32 | WeightFormat::F16), "--weights q8");
        offer(has_model && settings.weights != WeightFormat::Q4, "--weights q4");
        offer(has_model && settings.cache != CacheFormat::Q8, "--kv q8");
        offer(settings.least_chunk() > 1, "a smaller --chunk");
        offer(device.draft > 0, "no --draft");
        offer(device.pipeline > 0, "--pipeline-parallel off");
        offer(
            settings.devices.len() > 1 && !device.layers.is_empty(),
            "a --split that gives it fewer layers",
        );
        Err(Error::DoesNotFit(format!(
            "even a context of {} needs {} ({} bytes) on {}, whose limit is {}\n{}help: try {}",
            self.context,
            Bytes(device.total),
            device.total,
            device.name,
            Bytes(device.limit),
            self.table(),
            remedies.join(", or "),
        )))
    }

    fn table(&self) -> String {
        type Column = (&'static str, fn(&DeviceBytes) -> u64);
        const COLUMNS: [Column; 8] = [
            ("weights", |device| device.weights),
            ("cache", |device| device.cache),
            ("workspace", |device| device.workspace),
            ("draft", |device| device.draft),
            ("pipeline", |device| device.pipeline),
            ("loading", |device| device.total - device.running()),
            ("total", |device| device.total),
            ("limit", |device| device.limit),
        ];
        let columns =
            || COLUMNS.iter().filter(|(_, bytes)| self.devices.iter().any(|device| bytes(device) > 0));
        let width = self.devices.iter().map(|device| device.name.len()).fold("device".len(), usize::max);
        let line = |name: &str, layers: &str, cell: &dyn Fn(&Column) -> String| {
            let cells: String = columns().map(|column| format!("{:>12}", cell(column))).collect();
            format!("{name:width$}{layers:>8}{cells}\n")
        };
        let row = |device: &DeviceBytes| {
            let Range { start, end } = device.layers;
            let layers = if start < end { format!("{start}-{}", end - 1) } else { "-".into() };
            line(&device.name, &layers, &|(_, bytes)| match bytes(device) {
                0 => "-".into(),
                bytes => Bytes(bytes).to_string(),
            })
        };
        line("device", "layers", &|(title, _)| title.to_string())
            + &self.devices.iter().map(row).collect::<String>()
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}context {}", self.table(), self.context)?;
        if let Some(row) = self.limiting_device {
            write!(f, ", limited by {}", self.devices[row].name)?;
        }
        if self.is_pipelined { f.write_str("; prompts are pipelined") } else { Ok(()) }
    }
}
