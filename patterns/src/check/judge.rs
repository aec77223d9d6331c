//! Runs a program before and after a rewrite, and holds the two to the rule's class of numerics.

use tensmith_ir::interpret::{Comparison, Reference, Tolerance, compare_tensors};
use tensmith_ir::{Case, Graph, Numerics, Tensor, Value};

use super::leeway::{Leeway, has_sum};
use super::range::{Magnitudes, Run};
use super::rounding::{rounding, within_bias};

/// An operand whose elements are all this many times greater or less than 1 is large or tiny.
const EXTREME: f64 = 256.0;
/// A result whose elements are all below this would vanish in the slack.
const MINUTE: f64 = 1e-6;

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
        let underflows = self.operand_sizes(given).any(|sizes| is_tiny(sizes) || is_large(sizes))
            && rewritten.underflows();
        if !overflows && !underflows {
            return false;
        }
        let limits = given.nears(&|value| self.is_operand(given.graph, value));
        (overflows && limits.upper) || (underflows && limits.lower)
    }

    fn is_operand(&self, graph: &Graph, value: Value) -> bool {
        self.operands.map_or(graph[value].operands.is_empty(), |operands| operands.contains(&value))
    }

    fn operand_sizes(&self, given: &Run<'_>) -> impl Iterator<Item = Magnitudes> {
        let operands = given.graph.nodes().filter(|&(value, _)| self.is_operand(given.graph, value));
        let floats = operands.filter(|(_, node)| node.ty.dtype.is_float());
        floats.filter_map(|(value, _)| Magnitudes::of(given.values[value.0].as_ref()?))
    }

    /// The first output that neither rounding nor the leeway for NaN and infinity explains.
    fn beyond_rounding(
        &self,
        given: &Run<'_>,
        rewritten: &Run<'_>,
        inputs: &[Tensor],
    ) -> Option<(usize, Comparison)> {
        let slack = self.slack(given, rewritten);
        let first_wrong = |graph: &Graph, actual: &[Tensor]| {
            let mut reference = Reference::new(graph, inputs).ok()?;
            let wrong = reference.first_wrong(actual, slack)?;
            let excused = within_bias(graph, inputs, reference.expected(), actual);
            if excused == actual { Some(wrong) } else { reference.first_wrong(&excused, slack) }
        };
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
            None => {
                first_wrong(given.graph, &rewritten.outputs).or_else(|| self.lost(given, rewritten, inputs))
            }
        }
    }

    /// The first output of a minute result that is wrong in proportion, and not for the rounding of either side.
    /// The slack would let a rule clamp it or flush it to zero.
    fn lost(&self, given: &Run<'_>, rewritten: &Run<'_>, inputs: &[Tensor]) -> Option<(usize, Comparison)> {
        let is_held = self.operands.is_some() && self.bound.is_none() && given.is_finite();
        let slack =
            rounding(given) * greatest_result(given).filter(|&greatest| is_held && greatest < MINUTE)?;
        let wrong = Reference::new(given.graph, inputs).ok()?.first_wrong(&rewritten.outputs, slack)?;
        Reference::new(rewritten.graph, inputs).ok()?.first_wrong(&given.outputs, slack).and(Some(wrong))
    }

    /// The error that is allowed beyond the noise, times 1 plus an element's magnitude. Where the operands are tiny or the
    /// rewrite overflows, it is in proportion to a small result, so that a rule cannot lose that whole.
    fn slack(&self, given: &Run<'_>, rewritten: &Run<'_>) -> f64 {
        let is_scaled =
            self.operands.is_some() && (self.operand_sizes(given).any(is_tiny) || rewritten.overflows());
        let scale = greatest_result(given).filter(|_| is_scaled).map_or(1.0, |greatest| greatest.min(1.0));
        self.bound.unwrap_or(0.0) + rounding(given) * scale
    }
}

fn is_tiny(operand: Magnitudes) -> bool {
    operand.greatest < EXTREME.recip()
}

fn is_large(operand: Magnitudes) -> bool {
    operand.least > EXTREME
}

fn greatest_result(run: &Run<'_>) -> Option<f64> {
    let floats = run.outputs.iter().filter(|output| output.dtype().is_float());
    floats.filter_map(Magnitudes::of).map(|sizes| sizes.greatest).reduce(f64::max)
}
