//! A program with inputs, and how one that fails is made small enough to read.
//!
//! Invariant: every case that is tried is one that the interpreter accepts.

use std::fmt;
use std::sync::Arc;

use crate::interpret;
use crate::registry::Datum;
use crate::text::{Detail, print};
use crate::{Graph, Input, Node, Op, Output, Scalar, Tensor, Value};

/// The most elements that are simplified one at a time.
const FEW: usize = 48;

/// A program, and one tensor for each of its inputs. It prints as `.tir`, with the inputs' first elements in comments.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 100;
        for (input, tensor) in self.graph.signature().zip(&self.inputs) {
            let (name, elements) = (Datum::Name(input.name.clone()), Datum::list(tensor.iter().take(SHOWN)));
            writeln!(f, "# {name}: {}{:?} = {elements}", tensor.dtype(), tensor.shape())?;
        }
        f.write_str(&print(&self.graph, Detail::Weights))
    }
}

impl Case {
    /// A case that still `fails`, with as few nodes and as plain inputs as local changes reach.
    pub fn shrunk(self, fails: &mut dyn FnMut(&Case) -> bool) -> Case {
        let size = |case: &Case| (case.graph.len() - case.inputs.len(), case.graph.outputs.len());
        let mut case = self;
        'smaller: loop {
            let mut values = vec![None; case.graph.len()];
            let _ = interpret::run_observed(&case.graph, &case.inputs, &mut |value, x| {
                values[value.0] = Some(x.clone())
            });
            let tensors = || values.iter().enumerate().filter_map(|(at, x)| Some((Value(at), x.as_ref()?)));
            let ends = tensors().map(|(value, _)| case.ending_at(value));
            let cuts = tensors().rev().map(|(value, tensor)| case.given(value, tensor));
            let mut candidates = ends.chain(cuts).flatten().filter(|candidate| size(candidate) < size(&case));
            match candidates.find(|candidate| fails(candidate)) {
                Some(smaller) => case = smaller,
                None => break 'smaller,
            }
        }
        case.with_plainer_inputs(fails)
    }

    /// The same program, with each element 0 or 1 where the case then still `fails`.
    pub fn with_plainer_inputs(mut self, fails: &mut dyn FnMut(&Case) -> bool) -> Case {
        let is_strided: Vec<bool> = self.graph.signature().map(|input| input.strides.is_some()).collect();
        for input in (0..self.inputs.len()).filter(|&input| !is_strided[input]) {
            let len = self.inputs[input].len();
            for position in (0..len).filter(|_| len <= FEW) {
                let before = self.inputs[input].clone();
                let plain = [0, 1].map(|number| Scalar::from_int(before.dtype(), number));
                for element in plain.into_iter().take_while(|&element| element != before.at(position)) {
                    let pick = |at| if at == position { element } else { before.at(at) };
                    self.inputs[input] =
                        Tensor::from_fn(before.dtype(), before.shape(), pick).expect("a small tensor");
                    if interpret::run(&self.graph, &self.inputs).is_ok() && fails(&self) {
                        break;
                    }
                    self.inputs[input] = before.clone();
                }
            }
        }
        self
    }

    fn ending_at(&self, value: Value) -> Option<Case> {
        let mut case = self.clone();
        case.graph.outputs = vec![Output { name: "result".into(), value }];
        case.tidied()
    }

    /// The case in which `value` is an input that holds `tensor`.
    fn given(&self, value: Value, tensor: &Tensor) -> Option<Case> {
        let name = (0..)
            .map(|n| format!("given{n}"))
            .find(|name| self.graph.signature().all(|input| input.name != *name))?;
        let mut graph = Graph::default();
        for (at, node) in self.graph.nodes() {
            let op = Op::Input(Arc::new(Input { name: name.clone(), ty: node.ty.clone(), strides: None }));
            graph.push_typed(if at == value {
                Node { op, operands: Vec::new(), ..node.clone() }
            } else {
                node.clone()
            });
        }
        let old = |input: &Value| self.graph.inputs.iter().position(|old| old == input);
        let inputs = graph
            .inputs
            .iter()
            .map(|input| old(input).map_or(tensor, |at| &self.inputs[at]).clone())
            .collect();
        (graph.outputs, graph.checks) = (self.graph.outputs.clone(), self.graph.checks.clone());
        Case { graph, inputs }.tidied()
    }

    /// Without dead nodes, and without the inputs that neither are read nor bind a size.
    fn tidied(self) -> Option<Case> {
        let mut case = Case { graph: self.graph.compacted(), ..self };
        for position in (0..case.inputs.len()).rev() {
            let mut fewer = case.clone();
            fewer.graph.inputs.remove(position);
            fewer.inputs.remove(position);
            fewer.graph = fewer.graph.compacted();
            if fewer.graph.inputs.len() == fewer.inputs.len() && fewer.graph.verify().is_ok() {
                case = fewer;
            }
        }
        (case.graph.verify().is_ok() && interpret::run(&case.graph, &case.inputs).is_ok()).then_some(case)
    }
}
