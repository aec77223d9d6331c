//! Compares a program's answer with the reference interpreter's.

mod blame;
mod sites;

use std::fmt;

use tensmith_ir::interpret::{self, Comparison, Tolerance, Values, compare_tensors};
use tensmith_ir::{DType, Graph, Numerics, Tensor};
use tensmith_patterns::check::Leeway;

use self::blame::{Blame, Inquiry};
use crate::plan::Compilation;
use crate::versions::find;
use crate::{Bytes, Error, ErrorKind, Inputs, Program, Result, Tensors};

/// How a program's outputs compare with the interpreter's. It prints as a short report.
#[derive(Clone, Debug)]
pub struct Verification {
    outputs: Vec<(String, Comparison)>,
    blame: Option<Blame>,
}

impl Program {
    /// Runs the model as it was given in the interpreter, which is slow, and compares the program with it.
    ///
    /// On a mismatch it finds the first value that diverges, and the rule or the kernel at fault.
    /// State starts at zero, what is carried starts empty, and only outputs are compared.
    pub fn verify(&self, inputs: Inputs<'_>) -> Result<Verification> {
        let keys = self.0.keys.for_run();
        let (version, actual) = self.run_version(inputs, &keys, |version, inputs| {
            version.instance()?.run(inputs, &mut [], &Default::default())
        })?;
        version.with_inputs(inputs, &keys, |inputs| {
            let (planner, plan) = (&self.0.planner, &version.plan);
            let tensors = interpreter_inputs(plan, inputs)?;
            let expected = interpret::run(&plan.source, &tensors).map_err(interpreter_failed)?.outputs;
            let tolerance = tolerance(&plan.source, planner.options.numerics);
            let compare = |((output, actual), expected): ((&tensmith_ir::Output, &Tensor), &Tensor)| {
                (output.name.clone(), compare_tensors(actual, expected, tolerance))
            };
            let outputs = plan.source.outputs.iter().zip(&actual).zip(&expected).map(compare).collect();
            let mut verification = Verification { outputs, blame: None };
            let mut leeway = None;
            if !verification.matches() && planner.options.numerics > Numerics::Exact {
                leeway = Leeway::new(&plan.source, &tensors);
                if let Some(leeway) = &leeway {
                    verification.allow(&leeway.excused(&actual), leeway.expected(), tolerance);
                }
                verification.allow_skipped_roundings(&plan.source, &tensors, &actual, tolerance)?;
            }
            if !verification.matches() {
                let compile_and_run = |graph: &Graph| {
                    let (schedule, memory, _) = planner.schedule(graph, graph)?;
                    let mut instance = self.load(schedule, memory)?.instance()?;
                    version.empty_carried(&mut instance)?;
                    Ok(instance.run(inputs, &mut [], &Default::default())?)
                };
                let inquiry =
                    Inquiry { planner, plan, inputs: &tensors, expected: &expected, leeway, tolerance };
                verification.blame = Some(inquiry.blame(&compile_and_run)?);
            }
            Ok(verification)
        })
    }
}

impl Verification {
    /// Accepts the outputs that are what the graph gives if no rounding to half is done between its ops.
    fn allow_skipped_roundings(
        &mut self,
        graph: &Graph,
        inputs: &[Tensor],
        actual: &[Tensor],
        tolerance: Tolerance,
    ) -> Result<()> {
        if self.matches() || !graph.nodes().any(|(_, node)| node.ty.dtype.is_half()) {
            return Ok(());
        }
        // Without the roundings an index may go astray, and then there is no second answer.
        let unrounded = interpret::unrounded(graph)?;
        let Ok(wide) = interpret::run(&unrounded, inputs) else { return Ok(()) };
        self.allow(actual, &wide.outputs, tolerance);
        if let Some(leeway) = (!self.matches()).then(|| Leeway::new(&unrounded, inputs)).flatten() {
            self.allow(&leeway.excused(actual), leeway.expected(), tolerance);
        }
        Ok(())
    }

    /// Accepts the outputs that agree with another right answer.
    fn allow(&mut self, actual: &[Tensor], expected: &[Tensor], tolerance: Tolerance) {
        for (((_, comparison), actual), expected) in self.outputs.iter_mut().zip(actual).zip(expected) {
            let other = compare_tensors(actual, expected, tolerance);
            if !comparison.agrees() && other.agrees() {
                *comparison = other;
            }
        }
    }

    /// Whether every output is right: integers exactly, and floats to within rounding.
    pub fn matches(&self) -> bool {
        self.outputs.iter().all(|(_, comparison)| comparison.agrees())
    }

    /// The largest `‖actual - expected‖ / ‖expected‖` of any output.
    pub fn relative_error(&self) -> f64 {
        self.outputs.iter().map(|(_, comparison)| comparison.relative_error).fold(0.0, f64::max)
    }

    /// On a mismatch, the node of the model whose value is the first to diverge.
    pub fn diverging_node(&self) -> Option<&str> {
        self.blame.as_ref().map(|(Blame::Rule { node, .. } | Blame::Kernel { node, .. })| node.as_str())
    }

    /// On a mismatch that rewriting brought in, the rule that did it.
    pub fn rule_at_fault(&self) -> Option<&str> {
        match &self.blame {
            Some(Blame::Rule { rule, .. }) => Some(rule),
            _ => None,
        }
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(blame) = &self.blame else {
            return match self.relative_error() {
                0.0 => write!(f, "matches the interpreter (no error)"),
                error => write!(f, "matches the interpreter (relative error {error:.1e})"),
            };
        };
        writeln!(f, "the answer differs from the interpreter's")?;
        for (name, comparison) in self.outputs.iter().filter(|(_, comparison)| !comparison.agrees()) {
            writeln!(f, "  output `{name}`: {comparison}")?;
        }
        match blame {
            Blame::Rule { rule, node } => write!(
                f,
                "  the first value to diverge is `{node}`, where the rule `{rule}` changes the answer\n\
                 help: disable `{rule}`, and test it with `tensmith check`"
            ),
            Blame::Kernel { node, op, step, comparison } => write!(
                f,
                "  the first value to diverge is `{node}` ({op}): {comparison}\n  it is computed by {step}\n\
                 help: no rule is at fault; either this value magnifies rounding, or the step has a bug"
            ),
        }
    }
}

pub(crate) fn sample_inputs(plan: &Compilation, seed: u64, limit_bytes: u64) -> Result<Tensors> {
    let (graph, mut bytes) = (&plan.source, 0u64);
    for input in graph.signature() {
        let len = plan.typical.eval_size(input.ty.element_count().maximum(input.layout().top().reach().1))?;
        bytes = bytes.saturating_add((len as u64).saturating_mul(input.ty.dtype.size_bytes() as u64));
    }
    if bytes > limit_bytes {
        let cause =
            format!("sample inputs would take {}, and the limit is {}", Bytes(bytes), Bytes(limit_bytes));
        return Err(Error::new(ErrorKind::OutOfMemory, format!("{cause}\nhelp: use smaller sizes")));
    }
    let tensors = interpret::sample_inputs(graph, &plan.typical, seed, Values::Plain);
    let tensors = tensors.map_err(|cause| match cause {
        interpret::InterpretError::Input { fault: interpret::Fault::Tensor(cause), .. } => cause.into(),
        _ => Error::new(ErrorKind::Input, cause),
    })?;
    let inputs = graph.signature().zip(&graph.inputs).zip(tensors);
    Ok(inputs
        .filter(|((input, value), _)| !is_state(graph, **value) && !crate::model::is_hidden(&input.name))
        .map(|((input, _), x)| (&input.name, x))
        .collect())
}

fn is_state(graph: &Graph, input: tensmith_ir::Value) -> bool {
    graph.updates.iter().any(|&(state, _)| state == input)
}

/// A run has accepted `inputs`, so whatever they lack is state.
fn interpreter_inputs(plan: &Compilation, inputs: Inputs<'_>) -> Result<Vec<Tensor>> {
    let graph = &plan.source;
    let mut sizes = tensmith_ir::Bindings::new();
    for &(length, _) in &plan.lengths {
        sizes.bind(length, 0)?;
    }
    for input in graph.signature() {
        for (dim, &size) in
            input.ty.shape.iter().zip(find(inputs, &input.name).map_or(&[][..], |x| x.shape()))
        {
            dim.as_symbol().map(|symbol| sizes.bind(symbol, crate::options::signed(size))).transpose()?;
        }
    }
    let tensor = |input: &std::sync::Arc<tensmith_ir::Input>| match find(inputs, &input.name) {
        Some(given) => Ok(given.to_tensor()?),
        None => Ok(Tensor::zeros(input.ty.dtype, &sizes.eval_shape(&input.ty.shape)?)?),
    };
    graph.signature().map(tensor).collect()
}

/// A result is only as precise as the coarsest float that it went through.
fn tolerance(graph: &Graph, numerics: Numerics) -> Tolerance {
    let floats = graph.nodes().map(|(_, node)| node.ty.dtype).filter(|dtype| dtype.is_float());
    let approximation = (numerics == Numerics::Approximate).then_some(DType::BF16);
    let coarsest = floats.chain(approximation).min_by_key(|dtype| dtype.significand_bits());
    Tolerance::of(coarsest.unwrap_or(DType::F32))
}

fn interpreter_failed(cause: interpret::InterpretError) -> Error {
    if let interpret::InterpretError::Node { fault: interpret::Fault::Tensor(cause), .. } = cause {
        return cause.into();
    }
    Error::new(ErrorKind::Input, format!("the interpreter refuses these inputs: {cause}"))
}
