//! What the step for a product reads, and how that becomes a [`Product`] once each value has a place.
//!
//! A step may read other values than its node's operands: their narrow storage, or for attention the
//! queries and keys. That is kept here, beside the graph, so the graph itself stays well typed.

use tensmith_ir::{DType, Dim, Graph, Layer, NanRows, Op, Origins, Type, Value, View};
use tensmith_schedule::{
    BufferId, Encoding, Gate, KeyBound, Kind, Load, Need, Operand, Product, Scaling, Weighting, Windows,
};

/// The values that the step for a matmul, a biased matmul or a convolution reads.
#[derive(Clone, Debug)]
pub(crate) struct Sources {
    /// The operands of [`Product::loads`]. A matmul's right one may be one matrix for the whole batch.
    pub loads: Vec<(Value, Encoding)>,
    /// The scaling of each of the first two loads, if it has one.
    pub scalings: [Option<Scaling<Value>>; 2],
    /// What stands between the two products, if the node is the second one of attention.
    pub attention: Option<Attention>,
    /// Every value that the step reads from memory, the loads first, and the layout that it needs of each.
    pub reads: Vec<Value>,
    pub needs: Vec<Need>,
    /// Whether the pointwise ops that follow may join the step.
    pub takes_epilogue: bool,
    /// [`Windows::skips_padding`], for a convolution.
    pub skips_padding: bool,
}

/// [`tensmith_schedule::Attention`], in terms of values.
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub scale: f64,
    pub score: Option<Score>,
    pub first_key: Bound,
    pub end_key: Bound,
    pub nan_rows: NanRows,
    pub weighting: Weighting,
    /// Those of its gate, if it has one. The gate's operands are the last two loads.
    pub gate_offsets: Option<Value>,
    /// The values of the size of the scores that the step makes needless, unless something else reads them.
    pub absorbed: Vec<Value>,
    /// The user's nodes that those stand for.
    pub origins: Origins,
    /// Whether the model spells it out, instead of having an op for it.
    pub is_found: bool,
}

/// A pointwise expression on `[batch.., queries, keys]`.
#[derive(Clone, Debug)]
pub(crate) struct Score {
    pub root: Value,
    /// The value that is the scaled product.
    pub tile: Value,
    /// The values under the root that are computed for each score.
    pub inlined: Vec<Value>,
    /// Those that are read from memory, each as a view of the shape of the scores.
    pub leaves: Vec<Value>,
}

/// [`KeyBound`], in terms of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bound {
    Open,
    Diagonal(Dim),
    Stored(Value),
}

/// Where a value is, and whether it is the same in every run.
pub(crate) type Place = (Operand, bool);

impl Sources {
    pub fn new(loads: Vec<(Value, Encoding)>, attention: Option<Attention>) -> Sources {
        let reads: Vec<Value> = loads.iter().map(|&(value, _)| value).collect();
        Sources {
            needs: vec![Need::Strided; reads.len()],
            loads,
            scalings: [None, None],
            attention,
            reads,
            takes_epilogue: false,
            skips_padding: false,
        }
    }

    pub fn also_read(&mut self, value: Value, need: Need) {
        self.reads.push(value);
        self.needs.push(need);
    }

    /// The product of a node with this op and result dtype, without its score kernel.
    pub fn product(&self, op: &Op, out: DType, locate: &mut dyn FnMut(Value, Need) -> Place) -> Product {
        let mut loads = Vec::with_capacity(self.loads.len());
        for (&(value, encoding), &need) in self.loads.iter().zip(&self.needs) {
            let (Operand { buffer, layout }, is_constant) = locate(value, need);
            loads.push(Load { buffer, layout, encoding, scaling: None, is_constant });
        }
        for (load, scaling) in loads.iter_mut().zip(&self.scalings) {
            let located = |scaling: &Scaling<Value>| scaling.try_map(|&x| Some(locate(x, Need::RowMajor).0));
            load.scaling = scaling.as_ref().and_then(located).map(Box::new);
        }
        let attention = self.attention.as_ref().map(|attention| {
            let gate = attention.gate_offsets.map(|offsets| Gate {
                keys: loads.remove(4),
                queries: loads.remove(3),
                offsets: locate(offsets, Need::Strided).0,
            });
            let mut locate_bound = |bound: Bound| match bound {
                Bound::Open => KeyBound::Open,
                Bound::Diagonal(offset) => KeyBound::Diagonal(offset),
                Bound::Stored(value) => KeyBound::Stored(locate(value, Need::Strided).0),
            };
            tensmith_schedule::Attention {
                values: loads.remove(2),
                scale: attention.scale.into(),
                score: None,
                first_key: locate_bound(attention.first_key),
                end_key: locate_bound(attention.end_key),
                nan_rows: attention.nan_rows,
                weighting: attention.weighting,
                gate,
            }
        });
        let right = loads.remove(1);
        let mut product = assemble(op, out, loads.remove(0), right, attention, self.needs[0]);
        if let Kind::Convolution(windows) = &mut product.kind {
            windows.skips_padding = self.skips_padding;
        }
        product
    }

    /// The product, if each value were row-major and varied.
    pub fn plain_product(&self, graph: &Graph, op: &Op, out: DType) -> Product {
        self.product(op, out, &mut |value, _| (row_major(&graph[value].ty.shape), false))
    }
}

/// The product of an op whose operands are row-major and vary, if the op is one.
pub(crate) fn product_of_types(op: &Op, operands: &[&Type], result: &Type) -> Option<Product> {
    let load = |ty: &Type| {
        let Operand { buffer, layout } = row_major(&ty.shape);
        Load { buffer, layout, encoding: Encoding::Plain(ty.dtype), scaling: None, is_constant: false }
    };
    let (left, right, attention) = match (op, operands) {
        (Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. }, [.., a, b]) => {
            let mut transposed = (*b).clone();
            transposed.shape.swap(b.rank() - 2, b.rank() - 1);
            (load(a), load(&transposed), None)
        }
        (Op::Conv(_), [x, weights]) => (load(x), load(weights), None),
        (Op::Attention(spec), [q, k, v, ..]) => {
            let positions = q.rank() - 2;
            let diagonal = KeyBound::Diagonal(k.shape[positions] - q.shape[positions] + 1);
            let attention = tensmith_schedule::Attention {
                values: load(v),
                scale: spec.scale,
                score: None,
                first_key: KeyBound::Open,
                end_key: if spec.causal { diagonal } else { KeyBound::Open },
                nan_rows: NanRows::from(*spec),
                weighting: Weighting::Softmax,
                gate: None,
            };
            (load(q), load(k), Some(attention))
        }
        _ => return None,
    };
    Some(assemble(op, result.dtype, left, right, attention, Need::Strided))
}

/// An operand that is in no buffer yet.
pub(crate) fn unplaced(layout: Layer) -> Operand {
    Operand { buffer: BufferId(0), layout }
}

pub(crate) fn row_major(shape: &[Dim]) -> Operand {
    unplaced(View::contiguous(shape).top().clone())
}

fn assemble(
    op: &Op,
    out: DType,
    mut left: Load,
    mut right: Load,
    attention: Option<tensmith_schedule::Attention>,
    left_need: Need,
) -> Product {
    let kind = match (attention, op) {
        (Some(attention), _) => Kind::Attention(Box::new(attention)),
        (None, Op::Conv(spec)) => Kind::Convolution(Windows {
            slides: spec.slides.clone(),
            groups: spec.groups,
            skips_padding: false,
        }),
        (None, _) => {
            share_matrix(&mut left.layout, &mut right.layout, left_need);
            Kind::Matmul
        }
    };
    Product { kind, left, right, accumulator: out.widened(), allows_tf32: false }
}

/// Where one right operand serves every leading index, folds the leading axes into the rows if the strides
/// allow it, and otherwise gives the right operand those axes with stride 0.
fn share_matrix(left: &mut Layer, right: &mut Layer, left_need: Need) {
    let own_batch = right.shape.len() - 2;
    let is_shared = right.strides[..own_batch].iter().all(|&stride| stride == Dim::ZERO);
    // An empty tensor has strides of 0 whether or not it repeats.
    if !is_shared || (own_batch > 0 && right.shape.contains(&Dim::ZERO)) {
        return;
    }
    let (&depth, rows) = left.shape.split_last().expect("an operand is a matrix");
    let unfolded = View::strided(left.shape.clone(), left.strides.clone(), left.offset);
    let folded = unfolded.then(&View::contiguous(&[Dim::product(rows), depth]));
    if let Some(layer) = folded.as_strided().filter(|_| left_need.is_met_by(&folded)) {
        *left = layer.clone();
    }
    let batch = &left.shape[..left.shape.len() - 2];
    right.shape.splice(..own_batch, batch.iter().copied());
    right.strides.splice(..own_batch, batch.iter().map(|_| Dim::ZERO));
}
