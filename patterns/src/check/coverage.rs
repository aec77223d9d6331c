//! What the programs on which a rule was compared had in them.

use std::sync::Arc;

use tensmith_ir::{Bindings, DType, Graph, Op, Tensor};

use super::attempt::terms;
use super::field::Identity;
use super::range::Magnitudes;

/// The extent of one rule's check.
#[derive(Clone, Debug, Default)]
pub(super) struct Coverage {
    /// The programs that were drawn, or the places in a model.
    pub programs: usize,
    /// The further ones in which a number was set far out.
    pub stretched: usize,
    /// Each arm, and in how many programs it held.
    pub arms: Vec<(Arc<str>, usize)>,
    /// The rewrites that are identities in the finite field.
    pub identities: usize,
    /// Why others could not be tested there.
    beyond_field: Option<String>,
    dtypes: Vec<DType>,
    /// The least and the greatest.
    ranks: Option<(usize, usize)>,
    has_symbols: bool,
    longest_axis: usize,
    longest_sum: u64,
    widest_stride: usize,
    widest_dilation: usize,
    constants: Option<Magnitudes>,
    values: Option<Magnitudes>,
    has_special_values: bool,
}

impl Coverage {
    pub fn new(arms: impl Iterator<Item = Arc<str>>) -> Coverage {
        Coverage { arms: arms.map(|text| (text, 0)).collect(), ..Coverage::default() }
    }

    pub fn add_program(&mut self, graph: &Graph, sizes: &Bindings) {
        if let Some(result) = graph.outputs.first().map(|output| &graph[output.value].ty) {
            if let Err(place) = self.dtypes.binary_search(&result.dtype) {
                self.dtypes.insert(place, result.dtype);
            }
            let (least, most) = self.ranks.unwrap_or((usize::MAX, 0));
            self.ranks = Some((least.min(result.rank()), most.max(result.rank())));
        }
        self.has_symbols |= sizes.iter().next().is_some();
        for (_, node) in graph.nodes() {
            let shape = sizes.eval_shape(&node.ty.shape).unwrap_or_default();
            if !shape.contains(&0) {
                self.longest_axis = shape.into_iter().fold(self.longest_axis, usize::max);
                self.longest_sum = self.longest_sum.max(terms(graph, node, sizes).unwrap_or(0));
            }
            let constants = match &node.op {
                Op::Conv(spec) | Op::ConvTransposed(spec) => {
                    for slide in &spec.slides {
                        self.widest_stride = self.widest_stride.max(slide.stride);
                        self.widest_dilation = self.widest_dilation.max(slide.dilation);
                    }
                    continue;
                }
                Op::Scalar(number) => [number.to_f64(), 0.0],
                Op::LayerNorm { epsilon, .. } | Op::RmsNorm { epsilon, .. } => [epsilon.get(), 0.0],
                Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta } => [alpha.get(), beta.get()],
                Op::Attention(spec) => [spec.scale.get(), 0.0],
                _ => continue,
            };
            widen(&mut self.constants, Magnitudes::among(constants.into_iter()));
        }
    }

    pub fn add_inputs(&mut self, inputs: &[Tensor]) {
        for input in inputs.iter().filter(|input| input.dtype().is_float()) {
            widen(&mut self.values, Magnitudes::of(input));
            self.has_special_values = self.has_special_values || !super::leeway::is_finite(input);
        }
    }

    pub fn add_identity(&mut self, identity: Identity) {
        match identity {
            Identity::Holds => self.identities += 1,
            // What stands in the way of floats tells more than that some program had none.
            Identity::Beyond(reason) if self.beyond_field.is_none() || reason.starts_with('`') => {
                self.beyond_field = Some(reason);
            }
            Identity::Undecided
                if self.beyond_field.as_ref().is_none_or(|reason| !reason.starts_with('`')) =>
            {
                self.beyond_field = Some("it rests on more than sums and products".into());
            }
            _ => {}
        }
    }

    /// A few lines for the report.
    pub fn lines(&self) -> Vec<String> {
        let dtypes: Vec<&str> = self.dtypes.iter().map(|dtype| dtype.name()).collect();
        let mut types =
            vec![if dtypes.len() == DType::ALL.len() { "every dtype".into() } else { dtypes.join(" ") }];
        types.push(match self.ranks.unwrap_or_default() {
            (least, most) if least < most => format!("ranks {least} to {most}"),
            (rank, _) => format!("rank {rank}"),
        });
        types.push(format!("axes up to {}", self.longest_axis));
        types.extend((self.longest_sum > 0).then(|| format!("rows of up to {} terms", self.longest_sum)));
        types.extend(self.has_symbols.then(|| "symbolic sizes".into()));
        if self.widest_stride > 0 {
            types.push(format!(
                "strides up to {}, dilations up to {}",
                self.widest_stride, self.widest_dilation
            ));
        }

        let span = |what: &str, Magnitudes { least, greatest }| match least < greatest {
            true => format!("{what} of {least:.0e} to {greatest:.0e}"),
            false => format!("{what} of {least:.0e}"),
        };
        let mut numbers: Vec<String> = self.values.map(|sizes| span("inputs", sizes)).into_iter().collect();
        numbers.extend(self.has_special_values.then(|| "NaN or infinity".into()));
        numbers.extend(self.constants.map(|sizes| span("constants", sizes)));

        let mut lines = vec![format!("covered {}", types.join(", "))];
        lines.extend((!numbers.is_empty()).then(|| format!("covered {}", numbers.join(", "))));
        lines.extend(self.arms.iter().map(|(arm, count)| match count {
            0 => format!("the arm `{arm}` was never reached"),
            _ => format!("the arm `{arm}` held in {count}"),
        }));
        match (self.identities, &self.beyond_field) {
            (0, None) => {}
            (0, Some(reason)) => lines.push(format!("not decided in a finite field: {reason}")),
            (count, _) => lines.push(format!("an identity in a finite field, with no tolerance, in {count}")),
        }
        lines
    }
}

fn widen(known: &mut Option<Magnitudes>, more: Option<Magnitudes>) {
    *known = known.iter().copied().chain(more).reduce(Magnitudes::or);
}
