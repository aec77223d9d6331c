//! Imports a model: declares its inputs, walks its nodes, and names its outputs.
//!
//! Ops build IR and nothing else. Where one needs a value at import time, [`known`] evaluates that
//! IR on symbolic sizes, so no op has a second, symbolic definition.

mod attributes;
mod guesses;
mod keys;
mod known;
mod late;
mod node;
mod order;
mod scope;
mod survey;

use std::cell::Cell;
use std::collections::BTreeSet;

use guesses::Guesses;
pub use known::{Quantized, short_fraction};
pub use late::Sign;
pub use node::Node;
pub use order::free_names;
use rustc_hash::FxHashMap;
pub use scope::{Item, Scope};
use tensmith_ir::builder::Broadcasting;
use tensmith_ir::{Answer, Builder, DType, Dim, Expr, Symbol, distinct};

use crate::proto::{FunctionProto, NodeProto, canonical_domain};
use crate::{ImportError, ImportOptions, Imported, Model, NEWEST_OPSET, RANDOM_KEYS, ValueInfo};

pub type Result<T> = std::result::Result<T, ImportError>;

const NEWEST_IR_VERSION: i64 = 14;
/// How many nodes one import may visit, counting those of functions and loops each time.
const NODE_LIMIT: usize = 2_000_000;

/// What every graph of one import shares.
pub struct Context<'m> {
    model: &'m Model,
    /// By domain, name and overload.
    functions: FxHashMap<(&'m str, &'m str, &'m str), &'m FunctionProto>,
    /// The inputs of the main graph that have named sizes, with each name.
    sized_inputs: Vec<(&'m str, Symbol)>,
    nodes_left: Cell<usize>,
    guesses: &'m Guesses<'m>,
    inlines_switches: bool,
    rounds_activations: bool,
    carried_inputs: &'m BTreeSet<String>,
}

impl<'m> Context<'m> {
    fn function(&self, node: &NodeProto) -> Option<&'m FunctionProto> {
        if self.functions.is_empty() {
            return None;
        }
        let functions: &FxHashMap<(&str, &str, &str), &'m FunctionProto> = &self.functions;
        functions.get(&(canonical_domain(&node.domain), &node.op_type, &node.overload)).copied()
    }
}

pub fn import_model(model: &Model, options: &ImportOptions) -> Result<Imported> {
    check_options(model, options)?;
    let guesses = Guesses::new(&options.wrong_guesses, false);
    match import_guessing(model, options, &guesses) {
        // The nodes after a `Squeeze` may fit only the rank that it gives when a size is 1.
        Err(error @ ImportError::Node { .. }) if guesses.has_compared_sizes.get() => {
            match import_guessing(model, options, &Guesses::new(&options.wrong_guesses, true)) {
                Err(ImportError::Node { .. }) => Err(error),
                outcome => outcome,
            }
        }
        outcome => outcome,
    }
}

fn import_guessing(model: &Model, options: &ImportOptions, guesses: &Guesses<'_>) -> Result<Imported> {
    let wanted: Vec<&str> = match &options.outputs {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => model.graph.output_names(),
    };
    let functions = model.proto.functions.iter();
    let functions = functions.map(|f| ((canonical_domain(&f.domain), &*f.name, &*f.overload), f)).collect();
    let mut context = Context {
        model,
        functions,
        sized_inputs: Vec::new(),
        nodes_left: Cell::new(NODE_LIMIT),
        guesses,
        inlines_switches: options.inlines_switches,
        rounds_activations: options.rounds_activations,
        carried_inputs: &options.carried_inputs,
    };
    let survey = survey::survey(&context, &wanted)?;

    let g = Builder::new();
    g.set_broadcasting(if options.broadcasts_at_run_time {
        Broadcasting::AtRunTime
    } else {
        Broadcasting::Lenient
    });
    let inputs = declare_inputs(&g, model, options)?;
    for &(name, input) in &inputs {
        context
            .sized_inputs
            .extend(input.shape().iter().flat_map(|dim| dim.symbols()).map(|&symbol| (name, symbol)));
    }
    // Sizes that are bound later must not take these names.
    context.sized_inputs.iter().for_each(|(_, symbol)| drop(g.unique_name(symbol.name())));

    let facts = known::Facts::new(&g);
    let scope = Scope::main(&context, &facts);
    inputs.iter().for_each(|&(name, input)| scope.define(name, Item::Tensor(input)));
    if survey.has_random_ops {
        g.set_origin(RANDOM_KEYS);
        scope.define(RANDOM_KEYS, Item::Tensor(g.input(RANDOM_KEYS, DType::U64, [2])));
    }
    let mut warnings = version_warnings(model);
    for (position, (&name, item)) in wanted.iter().zip(scope.run(&model.graph, &wanted)?).enumerate() {
        let Some(value) = item.tensor() else {
            return Err(ImportError::Graph(format!(
                "the output `{name}` is not a tensor, and only tensors can be"
            )));
        };
        if wanted[..position].contains(&name) {
            warnings.push(format!("the output `{name}` is listed twice, and is given once"));
        } else {
            g.output(name, value);
        }
    }
    let mut graph = g.finish().map_err(|error| ImportError::Graph(error.to_string()))?;
    // The keys are the last input. A `Dropout` that is not for training leaves them unread.
    if survey.has_random_ops && graph.inputs.last().is_some_and(|keys| graph.users()[keys.0].is_empty()) {
        graph.inputs.pop();
        graph = graph.compacted();
    }
    Ok(Imported { graph, warnings, guesses: guesses.names.take() })
}

fn check_options(model: &Model, options: &ImportOptions) -> Result<()> {
    let unknown = |kind: &str, name: &str, known: Vec<&str>| {
        let known = distinct(known);
        let known = if known.is_empty() { "none".into() } else { format!("`{}`", known.join("`, `")) };
        Err(ImportError::Graph(format!("the model has no {kind} named `{name}`\nhelp: it has {known}")))
    };
    let inputs: Vec<&str> = model.inputs.iter().map(|input| input.name.as_str()).collect();
    let mut named =
        options.input_shapes.keys().chain(options.input_values.keys()).chain(&options.given_defaults);
    if let Some(name) = named.find(|name| !inputs.contains(&name.as_str())) {
        return unknown("input", name, inputs);
    }
    let dims = model.inputs.iter().flat_map(|input| input.shape.iter().flatten());
    let sizes: Vec<&str> = dims.filter_map(|dim| dim.as_symbol()).map(Symbol::name).collect();
    for (name, &size) in options.fixed_dims.iter().chain(&options.dim_maxima) {
        if !sizes.contains(&name.as_str()) {
            return unknown("size", name, sizes);
        }
        let most = options.dim_maxima.get(name).map_or(Symbol::LARGEST, |&most| most.min(Symbol::LARGEST));
        if !(0..=most).contains(&size) {
            return Err(ImportError::Graph(format!(
                "the size `{name}` cannot be {size}: its limits are 0 to {most}"
            )));
        }
    }
    let graph = &model.graph;
    let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
    let values = computed.chain(graph.stored_names()).chain(inputs);
    match options.outputs.iter().flatten().find(|&name| !values.clone().any(|value| value == name)) {
        Some(name) => unknown("output", name, graph.output_names()),
        None => Ok(()),
    }
}

/// The value of each input that is not left to its initializer.
fn declare_inputs<'m, 'g>(
    g: &'g Builder,
    model: &'m Model,
    options: &ImportOptions,
) -> Result<Vec<(&'m str, Expr<'g>)>> {
    let (mut declared, mut unranked) = (Vec::new(), Vec::new());
    for input in &model.inputs {
        let (name, value) = (input.name.as_str(), options.input_values.get(&input.name));
        if input.default.is_some() && value.is_none() && !options.given_defaults.contains(name) {
            continue;
        }
        let error = |cause: &str| ImportError::Graph(format!("input `{name}`: {cause}"));
        let dtype = input.dtype.or(input.default.as_ref().map(|default| default.dtype()));
        let dtype = dtype
            .ok_or_else(|| error("only tensors of bool, or of numbers of 8 to 64 bits, can be inputs"))?;
        let concrete = value.map(|value| value.shape()).or(options.input_shapes.get(name).map(Vec::as_slice));
        let Some(shape) = input_shape(input, concrete, options).map_err(|cause| error(&cause))? else {
            unranked.push(input.name.clone());
            continue;
        };
        g.set_origin(name);
        declared.push(match value {
            Some(value) if value.dtype() != dtype => {
                return Err(error(&format!("it must be {dtype}, but is {}", value.dtype())));
            }
            Some(value) => (name, g.weight(name, value.clone())),
            None => (name, g.input(name, dtype, shape)),
        });
        g.status().map_err(|mistake| error(mistake.cause()))?;
    }
    if !unranked.is_empty() {
        return Err(ImportError::NeedsInputs {
            place: "the model".into(),
            node: None,
            values: Vec::new(),
            shapes: unranked,
        });
    }
    Ok(declared)
}

fn input_shape(
    input: &ValueInfo,
    concrete: Option<&[usize]>,
    options: &ImportOptions,
) -> std::result::Result<Option<Vec<Dim>>, String> {
    let limited = |symbol: Symbol| {
        let capped =
            options.dim_maxima.get(symbol.name()).map(|&most| Symbol::ranged(symbol.name(), 0, most));
        options.fixed_dims.get(symbol.name()).map(|&size| Dim::from(size)).or(capped.map(Dim::from))
    };
    let declared =
        input.shape.as_ref().map(|shape| shape.iter().map(|dim| dim.substitute(&limited)).collect());
    let (Some(concrete), declared): (_, Option<Vec<Dim>>) = (concrete, declared.clone()) else {
        return Ok(declared);
    };
    if let Some(declared) = declared {
        let differs = |(dim, &size): (&Dim, &usize)| dim.equals(size) == Answer::No;
        if declared.len() != concrete.len() || declared.iter().zip(concrete).any(differs) {
            let declared = tensmith_ir::dim::Dims(&declared);
            return Err(format!(
                "its shape must be {declared}, within the limits on sizes, but is {concrete:?}"
            ));
        }
    }
    Ok(Some(concrete.iter().map(|&size| size.into()).collect()))
}

fn version_warnings(model: &Model) -> Vec<String> {
    let opset = model.proto.opset_import.iter().find(|opset| canonical_domain(&opset.domain).is_empty());
    let versions = [
        ("IR version", model.proto.ir_version, NEWEST_IR_VERSION),
        ("opset", opset.map_or(0, |opset| opset.version), NEWEST_OPSET),
    ];
    let newer = versions.into_iter().filter(|(_, version, newest)| version > newest);
    newer
        .map(|(kind, version, newest)| format!("the model has {kind} {version}, and is read as {newest}"))
        .collect()
}
