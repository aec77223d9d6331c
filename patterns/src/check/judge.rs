//! Runs a program before and after a rewrite, and holds the two to the rule's class of numerics.

use tensmith_ir::interpret::{Comparison, Reference, Tolerance, compare_tensors};
use tensmith_ir::random_program::Case;
use tensmith_ir::{DType, Graph, Numerics, Tensor, Value};

use super::attempt::terms;
use super::leeway::{Leeway, has_sum};
use super::range::{Magnitudes, Run};

/// How many units in the last place a replacement may round away where the pattern does not round at all.
const SLACK_UNITS: f64 = 4.0;
/// An operand whose elements are all this many times greater or less than 1 sets the scale of what is negligible.
const EXTREME: f64 = 256.0;

/// What a rewrite is held to.
#[derive(Clone, Copy)]
pub(super) struct Standard<'a> {
    pub numerics: Numerics,
    /// The error that an `approximate` rule may add.
    pub bound: Option<f64>,
    /// For one rule, the values that its variables stand for. `None` if the program may be rewritten anywhere.
    pub operands: Option<&'a [Value]>,
}

/// What running both sides showed.
pub(super) enum Finding {
    /// The program refuses the inputs, or the class does not cover them.
    Nothing,
    Agree,
    /// What is wrong with the answer.
    Differ(String),
}

/// How the answer of `after`, which any number of rewrites have made of the case's program, differs from the case's by
/// more than `numerics` and `bound` allow, if it does. `None` if the case fails in the interpreter, or is outside the class.
pub fn difference(
    numerics: Numerics,
    bound: Option<f64>,
    case: &Case,
    after: &Graph,
) -> Option<Option<String>> {
    match (Standard { numerics, bound, operands: None }).judge(&case.graph, after, &case.inputs) {
        Finding::Nothing => None,
        Finding::Agree => Some(None),
        Finding::Differ(symptom) => Some(Some(symptom)),
    }
}

impl Standard<'_> {
    pub fn judge(&self, before: &Graph, after: &Graph, inputs: &[Tensor]) -> Finding {
        let Ok(given) = Run::new(before, inputs) else { return Finding::Nothing };
        if self.numerics >= Numerics::Finite && !given.is_finite() {
            return Finding::Nothing;
        }
        let rewritten = match Run::new(after, inputs) {
            Ok(run) => run,
            Err(error) => return Finding::Differ(format!("the rewritten program fails: {error}")),
        };
        let pairs = rewritten.outputs.iter().zip(&given.outputs);
        let wrong = match self.numerics {
            _ if rewritten.outputs == given.outputs => None,
            Numerics::Exact => {
                let comparisons =
                    pairs.map(|(actual, expected)| compare_tensors(actual, expected, Tolerance::Exact));
                comparisons.enumerate().find(|(_, comparison)| !comparison.agrees())
            }
            _ if self.is_out_of_range(&given, &rewritten) => return Finding::Nothing,
            _ => self.beyond_rounding(&given, &rewritten, inputs),
        };
        match wrong {
            Some((at, comparison)) => {
                Finding::Differ(format!("in `{}`, {comparison}", before.outputs[at].name))
            }
            None => Finding::Agree,
        }
    }

    /// Whether the answers differ by more than a well-conditioned program's may. It takes no runs with noise.
    pub fn suspects(&self, before: &Graph, after: &Graph, inputs: &[Tensor]) -> bool {
        let Ok(given) = Run::new(before, inputs) else { return false };
        let Ok(rewritten) = Run::new(after, inputs) else { return true };
        let is_exact = self.numerics == Numerics::Exact;
        let differs = |(actual, expected): (&Tensor, &Tensor)| {
            let tolerance = if is_exact { Tolerance::Exact } else { Tolerance::of(expected.dtype()) };
            !compare_tensors(actual, expected, tolerance).agrees()
        };
        rewritten.outputs.iter().zip(&given.outputs).any(differs)
            && (is_exact || !self.is_out_of_range(&given, &rewritten))
    }

    /// Whether the program overflows, or comes so near a limit that the rewrite may pass it.
    fn is_out_of_range(&self, given: &Run<'_>, rewritten: &Run<'_>) -> bool {
        if given.overflows() {
            return true;
        }
        let overflows = rewritten.overflows();
        // Among ordinary numbers what underflows is negligible, and excuses nothing.
        let underflows = self.has_extreme_operand(given) && rewritten.underflows();
        if !overflows && !underflows {
            return false;
        }
        let limits = given.nears(&|value| self.is_operand(given.graph, value));
        (overflows && limits.upper) || (underflows && limits.lower)
    }

    fn is_operand(&self, graph: &Graph, value: Value) -> bool {
        self.operands.map_or(graph[value].operands.is_empty(), |operands| operands.contains(&value))
    }

    fn has_extreme_operand(&self, given: &Run<'_>) -> bool {
        let operands = given.graph.nodes().filter(|&(value, _)| self.is_operand(given.graph, value));
        let floats = operands.filter(|(_, node)| node.ty.dtype.is_float());
        let mut sizes = floats.filter_map(|(value, _)| Magnitudes::of(given.values[value.0].as_ref()?));
        sizes.any(|sizes| sizes.greatest < EXTREME.recip() || sizes.least > EXTREME)
    }

    /// The first output that neither rounding nor the leeway for NaN and infinity explains.
    fn beyond_rounding(
        &self,
        given: &Run<'_>,
        rewritten: &Run<'_>,
        inputs: &[Tensor],
    ) -> Option<(usize, Comparison)> {
        let slack = self.slack(given);
        let first_wrong =
            |graph: &Graph, actual: &[Tensor]| Reference::new(graph, inputs).ok()?.first_wrong(actual, slack);
        let leeway = match self.operands {
            _ if given.is_finite() => None,
            None => Leeway::new(given.graph, inputs),
            Some(_) => {
                let trades = has_sum(given.graph) || has_sum(rewritten.graph);
                Leeway::at_outputs(given.graph, inputs, given.outputs.clone(), trades)
            }
        };
        match leeway {
            Some(leeway) => {
                let wrong = first_wrong(leeway.program(), &leeway.excused(&rewritten.outputs))?;
                first_wrong(given.graph, &rewritten.outputs).and(Some(wrong))
            }
            None => first_wrong(given.graph, &rewritten.outputs),
        }
    }

    /// The error that is allowed beyond the noise, times 1 plus an element's magnitude. Where extreme operands give a
    /// small result, it is in proportion to that result, so that a rule cannot lose it whole.
    fn slack(&self, given: &Run<'_>) -> f64 {
        let bits = given.outputs.iter().filter_map(|output| output.dtype().significand_bits()).min();
        let rounding = bits.map_or(0.0, |bits| SLACK_UNITS / (1u64 << bits) as f64);
        let rounding = rounding.max(drift(given));
        let mut scale = 1.0;
        if self.operands.is_some() && self.has_extreme_operand(given) {
            let floats = given.outputs.iter().filter(|output| output.dtype().is_float());
            let greatest = floats.filter_map(Magnitudes::of).map(|sizes| sizes.greatest).reduce(f64::max);
            scale = greatest.unwrap_or(1.0).min(1.0);
        }
        self.bound.unwrap_or(0.0) + rounding * scale
    }
}

/// The interpreter sums in `f64`, so a sum in that dtype is itself rounded at each term.
fn drift(run: &Run<'_>) -> f64 {
    let wide = run.graph.nodes().filter(|(_, node)| node.ty.dtype == DType::F64);
    let terms: u64 = wide.filter_map(|(_, node)| terms(run.graph, node, &run.sizes)).sum();
    SLACK_UNITS * f64::EPSILON * terms as f64
}
