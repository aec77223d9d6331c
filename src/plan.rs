//! The order of the stages, from a model to a schedule with its memory plan.
//!
//! Invariant: planning sees the machine only through its targets, so the same model, options and targets give
//! the same plan everywhere.

use std::sync::Arc;

use tensmith_ir::{Bindings, Dim, Graph, Numerics, Symbol};
use tensmith_onnx::ImportOptions;
use tensmith_passes::carry::{Carried, Carry, carry};
use tensmith_passes::lower::{Fusion, LowerOptions, Tf32, lower};
use tensmith_passes::padding::{typical_sizes, zero_padded_outputs};
use tensmith_passes::rewrite::{NO_EMPTY_INPUT, RewriteOptions, Trace, optimize};
use tensmith_passes::{PlacementOptions, insert_transfers, place, plan_memory};
use tensmith_patterns::{FUSE_ATTENTION, RuleSet};
use tensmith_schedule::{DeviceId, MemoryPlan, Schedule};

use crate::device::{DeviceSet, Purpose};
use crate::model::{Import, ImportFailure};
use crate::{Error, ErrorKind, Model, Options, Result};

/// What each stage made of one graph.
pub(crate) struct Compilation {
    pub(crate) source: Graph,
    pub(crate) optimized: Graph,
    pub(crate) trace: Trace,
    /// The rules in force that the user wrote.
    pub(crate) own_rules: Vec<Arc<str>>,
    pub(crate) schedule: Arc<Schedule>,
    pub(crate) memory: MemoryPlan,
    pub(crate) typical: Bindings,
    /// Each op that left the requested device, with the reason.
    pub(crate) fallbacks: Vec<String>,
    /// All that the user should be told, the fallbacks included.
    pub(crate) notes: Vec<String>,
    /// The checks on sizes that test a guess of the importer's or of the rules'.
    pub(crate) guesses: Vec<String>,
    /// Each size along which carried values grow, with its value in the next run.
    pub(crate) lengths: Vec<(Symbol, Dim)>,
}

/// A model, with options that have been checked against it.
pub(crate) struct Planner {
    pub(crate) model: Model,
    pub(crate) options: Options,
    pub(crate) machine: DeviceSet,
    pub(crate) rules: RuleSet,
    carries: Vec<Carry>,
}

impl Planner {
    pub(crate) fn new(model: Model, options: &Options, purpose: Purpose) -> Result<Planner> {
        let rules = match &options.rules {
            Some(rules) => rules.0.clone(),
            None => RuleSet::builtin(),
        };
        for name in options.disabled.iter().chain(&options.forced).chain(&options.allowed) {
            rules.find(name)?;
        }
        let symbols = model.symbols();
        for (name, &size) in options.fixed_dims.iter().chain(&options.typical_dims).chain(&options.dim_maxima)
        {
            // One name may be declared with several ranges, and all of them hold.
            let ranges = symbols.iter().filter(|symbol| symbol.name() == name);
            let Some(least) = ranges.clone().map(|symbol| symbol.least()).max() else {
                return Err(Error::unknown("dim", name, symbols.iter().map(|symbol| symbol.name())));
            };
            let maximum = options.dim_maxima.get(name).copied();
            let most = ranges.map(|symbol| symbol.greatest()).fold(maximum.unwrap_or(i64::MAX), i64::min);
            let only_caps = maximum == Some(size) && options.fixed_dims.get(name) != Some(&size);
            if size < least || (size > most && !only_caps) {
                let limits = format!("`{name}` is {size}, outside its limits of {least} to {most}");
                return Err(Error::new(ErrorKind::Options, limits));
            }
        }
        if let Some((prefix, device)) =
            options.pins.iter().find(|(_, device)| *device >= options.devices.len())
        {
            let count = options.devices.len();
            let cause = format!(
                "`{prefix}` is pinned to device {device}, but the list has {count}\nhelp: count from 0"
            );
            return Err(Error::new(ErrorKind::Options, cause));
        }
        let carries = crate::carry::resolve(&model, &options.carries)?;
        if carries.is_empty() && options.capacity.is_some() {
            let cause = "there is a capacity, but nothing is carried\nhelp: name an output and its input with `carry`";
            return Err(Error::new(ErrorKind::Options, cause));
        }
        Ok(Planner {
            machine: DeviceSet::new(options, purpose)?,
            model,
            options: options.clone(),
            rules,
            carries,
        })
    }

    /// What the model is imported with before any run has shown its inputs.
    pub(crate) fn import_options(&self) -> ImportOptions {
        ImportOptions {
            fixed_dims: self.options.fixed_dims.clone(),
            dim_maxima: self.options.dim_maxima.clone(),
            inlines_switches: true,
            carried_inputs: self.carries.iter().map(|carry| carry.input.clone()).collect(),
            // Only the host has the integer products that this is for.
            rounds_activations: self.options.numerics > Numerics::Exact && !self.machine.requested().is_gpu(),
            ..ImportOptions::default()
        }
    }

    pub(crate) fn plan(&self, import: &ImportOptions) -> Result<Compilation, ImportFailure> {
        self.plan_after(import, &mut |_| {})
    }

    /// The same, which first shows the graph to `on_import`.
    pub(crate) fn plan_after(
        &self,
        import: &ImportOptions,
        on_import: &mut dyn FnMut(&Graph),
    ) -> Result<Compilation, ImportFailure> {
        let (Import { graph: mut source, mut warnings, mut guesses }, lengths) = self.import(import)?;
        on_import(&source);
        if self.options.zero_padding {
            match zero_padded_outputs(&source).map_err(|cause| Error::new(ErrorKind::Unsupported, cause))? {
                Some(zeroed) => source = zeroed,
                None => warnings
                    .push("no output was found to have rows for padded tokens, so none is zeroed".into()),
            }
        }
        self.check_pins(&source).map_err(ImportFailure::Failed)?;
        let aligned = self.options.rewrite.then(|| source.with_aligned_sizes()).flatten();
        let (mut optimized, mut trace) = self.optimized(aligned.as_ref().unwrap_or(&source), &source, import);
        let (mut schedule, mut memory, mut fallbacks) = self.schedule(&optimized, &source)?;
        // Aligned sizes are longer expressions. A check on them that has grown too long would fail every run.
        if aligned.is_some()
            && !schedule.checks.iter().all(|check| check.left.is_valid() && check.right.is_valid())
        {
            (optimized, trace) = self.optimized(&source, &source, import);
            (schedule, memory, fallbacks) = self.schedule(&optimized, &source)?;
        }
        guesses.push(NO_EMPTY_INPUT.into());
        Ok(Compilation {
            notes: [&self.machine.notes[..], &warnings, &trace.warnings, &fallbacks].concat(),
            typical: typical_sizes(&optimized, &self.typical_dims()),
            schedule: Arc::new(schedule),
            own_rules: self.own_rules(),
            source,
            optimized,
            trace,
            memory,
            fallbacks,
            guesses,
            lengths,
        })
    }

    /// `graph` is `source`, or that with other spellings of its sizes.
    fn optimized(&self, graph: &Graph, source: &Graph, import: &ImportOptions) -> (Graph, Trace) {
        if !self.options.rewrite {
            return (graph.clone(), Trace::default());
        }
        self.rewrite(
            graph,
            &RewriteOptions { nonempty: self.nonempty(source, import), ..self.rewrite_options() },
        )
    }

    /// The model's graph, with what is carried as its state, and the lengths of that.
    fn import(&self, options: &ImportOptions) -> Result<(Import, Vec<(Symbol, Dim)>), ImportFailure> {
        if self.carries.is_empty() {
            return Ok((self.model.import(options)?, Vec::new()));
        }
        // State belongs to one version, so a run that needed another would lose it.
        let one_version = |cause: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::Options,
                format!("a model that carries values must have one form for all runs: {cause}"),
            )
        };
        if let Some(name) = options.given_defaults.first() {
            return Err(one_version(&format!("leave `{name}` at its default")).into());
        }
        let import = self.model.import(options).map_err(|failure| match failure {
            ImportFailure::Needs { error, .. } => one_version(&error),
            ImportFailure::Failed(error) => error,
        })?;
        let carried = carry(&import.graph, &self.carries, self.options.capacity);
        let Carried { graph, lengths } = carried.map_err(|cause| Error::new(ErrorKind::Options, cause))?;
        Ok((Import { graph, ..import }, lengths))
    }

    /// The sizes that rules may take to be at least 1. A run with an empty input then goes on to another version,
    /// which one with state or with tensors on a device cannot do.
    pub(crate) fn nonempty(&self, graph: &Graph, import: &ImportOptions) -> Vec<Symbol> {
        if import.wrong_guesses.contains(NO_EMPTY_INPUT)
            || !graph.updates.is_empty()
            || self.options.tensors_on_device
        {
            return Vec::new();
        }
        graph.signature().flat_map(|input| &input.ty.shape).filter_map(|size| size.as_symbol()).collect()
    }

    fn check_pins(&self, graph: &Graph) -> Result<()> {
        let is_used = |prefix: &str| graph.nodes().any(|(_, node)| node.origins.first().starts_with(prefix));
        let Some((prefix, _)) = self.options.pins.iter().find(|(prefix, _)| !is_used(prefix)) else {
            return Ok(());
        };
        let help = "help: `tensmith explain --emit ir` shows the names";
        Err(Error::new(
            ErrorKind::Options,
            format!("`{prefix}` is pinned, but no node's name starts so\n{help}"),
        ))
    }

    pub(crate) fn rewrite(&self, graph: &Graph, options: &RewriteOptions) -> (Graph, Trace) {
        optimize(graph, &self.rules, options)
    }

    pub(crate) fn rewrite_options(&self) -> RewriteOptions {
        let mut disabled = self.disabled_rules();
        if !self.options.fuse {
            disabled.push(FUSE_ATTENTION.into());
        }
        RewriteOptions {
            numerics: self.options.numerics,
            unfuse_half: self.options.unfuse_half,
            typical_sizes: self.typical_dims(),
            disabled,
            forced: self.options.forced.clone(),
            allowed: self.options.allowed.clone(),
            ..RewriteOptions::new(self.machine.requested().clone())
        }
    }

    /// The stages after rewriting, which made `graph` of `source`. The last result describes the ops that left the requested device.
    pub(crate) fn schedule(
        &self,
        graph: &Graph,
        source: &Graph,
    ) -> Result<(Schedule, MemoryPlan, Vec<String>)> {
        // Generated code is only as safe as its graph, and a rule may come from anybody.
        graph.verify().map_err(|cause| {
            let help = "help: find the rule with `tensmith check`, and disable it";
            Error::new(ErrorKind::Rule, format!("rewriting gave a graph that is not valid: {cause}\n{help}"))
        })?;
        let (options, targets) = (&self.options, &self.machine.targets);
        let typical = typical_sizes(graph, &self.typical_dims());
        let pin =
            |(prefix, device): &(String, usize)| (prefix.clone(), DeviceId(self.machine.positions[*device]));
        let pins = options.pins.iter().map(pin).collect();
        let preference = self.machine.positions.iter().copied().map(DeviceId).collect();
        let min_batch = if options.tensors_on_device { 0 } else { options.min_batch };
        let placing = PlacementOptions { preference, min_batch, pins, typical: typical.clone() };
        let placement = place(graph, targets, &placing);
        let fallbacks: Vec<String> = placement.fallbacks.iter().map(ToString::to_string).collect();
        if options.strict_device && !fallbacks.is_empty() {
            let help = "help: without the strict option, these ops run elsewhere";
            return Err(Error::new(ErrorKind::Unsupported, format!("{}\n{help}", fallbacks.join("\n"))));
        }

        let fusion = if options.fuse { Fusion::On } else { Fusion::Off };
        let lowering = LowerOptions {
            targets: targets.clone(),
            numerics: options.numerics,
            fusion,
            finds_attention: options.rewrite && self.rewrite_options().finds_attention(),
            typical: typical.clone(),
            tf32: Tf32::new(source, options.tf32_matmuls, options.tf32_convolutions),
            is_tuned: options.tune,
        };
        let mut schedule = lower(graph, &placement.devices, &lowering)
            .map_err(|cause| Error::new(ErrorKind::Unsupported, cause))?;
        if options.tensors_on_device {
            schedule.set_callers_device(DeviceId(self.machine.first()));
        }
        insert_transfers(&mut schedule);
        schedule.verify().map_err(|cause| Error::new(ErrorKind::Unsupported, cause))?;
        let memory = plan_memory(&schedule, &typical);
        Ok((schedule, memory, fallbacks))
    }

    fn disabled_rules(&self) -> Vec<String> {
        let mut names = self.options.disabled.clone();
        if !self.options.merge_siblings {
            let merging = self.rules.rules().iter().filter(|rule| rule.merges_siblings());
            names.extend(merging.map(|rule| rule.name.to_string()));
        }
        names
    }

    fn own_rules(&self) -> Vec<Arc<str>> {
        let disabled = self.disabled_rules();
        let own = self.rules.rules().iter().filter(|rule| {
            self.options.rewrite && !rule.is_built_in && !disabled.iter().any(|name| rule.answers_to(name))
        });
        own.map(|rule| rule.name.clone()).collect()
    }

    fn typical_dims(&self) -> Vec<(String, i64)> {
        self.options.typical_dims.clone().into_iter().collect()
    }
}
