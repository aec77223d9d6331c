//! Finds the first product of attention, and the pointwise ops that lead from it to the scores.

use rustc_hash::FxHashMap;
use tensmith_ir::{Expr, Op, Value};

use super::{Decomposer, as_scaled, is_scale, is_whole, pointwise_parts, splat, under_view};

/// The most expressions that are looked at, which also bounds every recursion over the spine.
const MOST_VISITS: usize = 96;

/// The expressions that depend on the first product.
pub(super) struct Spine<'g> {
    /// What the softmax is given.
    pub scores: Expr<'g>,
    pub product: Expr<'g>,
    /// The product times `scale`. Every way from the product to the scores leads through it.
    pub tile: Expr<'g>,
    pub scale: f64,
    /// The values under the expressions.
    pub absorbed: Vec<Value>,
    /// The op and operands of each expression but the product.
    parts: FxHashMap<Value, (Op, Vec<Expr<'g>>)>,
}

impl<'g> Spine<'g> {
    pub fn of(decomposer: &Decomposer<'g, '_>, scores: Expr<'g>) -> Option<Spine<'g>> {
        let mut search = Search { decomposer, product: None, seen: FxHashMap::default(), found: Vec::new() };
        search.visit(scores);
        let product = search.product?;

        let (mut tile, mut scale) = (product, 1.0);
        loop {
            let reads_tile = |operand: &Expr<'g>| operand.value() == tile.value();
            let mut users = search.found.iter().filter(|(_, _, operands)| operands.iter().any(reads_tile));
            let (Some((user, op, _)), None) = (users.next(), users.next()) else { break };
            let is_widening = matches!(op, Op::Cast(dtype) if *dtype == tile.dtype().widened());
            let factor = if is_widening { Some(1.0) } else { as_scaled(*user).map(|(_, factor)| factor) };
            let Some(factor) = factor.filter(|factor| is_scale(scale * factor)) else { break };
            tile = *user;
            scale *= factor;
        }

        let expressions = search.found.iter().map(|&(x, ..)| x).chain([product]);
        let absorbed = expressions.filter_map(|x| under_view(x).0.value()).collect();
        let parts =
            search.found.into_iter().filter_map(|(x, op, operands)| Some((x.value()?, (op, operands))));
        Some(Spine { scores, product, tile, scale, absorbed, parts: parts.collect() })
    }

    pub fn is_tile(&self, x: Expr<'g>) -> bool {
        x.value() == self.tile.value()
    }

    /// The op and operands of `x`, if it lies between the tile and the scores.
    pub fn parts(&self, x: Expr<'g>) -> Option<(Op, Vec<Expr<'g>>)> {
        self.parts.get(&x.value()?).filter(|_| !self.is_tile(x)).cloned()
    }

    /// Whether `x` depends on the product.
    pub fn holds(&self, x: Expr<'g>) -> bool {
        self.is_tile(x) || x.value().is_some_and(|value| self.parts.contains_key(&value))
    }
}

struct Search<'g, 's, 'a> {
    decomposer: &'s Decomposer<'g, 'a>,
    product: Option<Expr<'g>>,
    /// Whether each expression that was visited depends on the product.
    seen: FxHashMap<Value, bool>,
    /// Those that do, with their ops and operands.
    found: Vec<(Expr<'g>, Op, Vec<Expr<'g>>)>,
}

impl<'g> Search<'g, '_, '_> {
    /// What this misses is read from memory. If that depends on the product, the product stays alive, and
    /// the attention is then left unfused.
    fn visit(&mut self, x: Expr<'g>) -> bool {
        let Some(value) = x.value() else { return false };
        if let Some(&known) = self.seen.get(&value) {
            return known;
        }
        self.seen.insert(value, false);
        let (base, view) = under_view(x);
        if self.seen.len() > MOST_VISITS || !is_whole(x) || !self.decomposer.is_here(base) {
            return false;
        }
        let parts = match base.definition() {
            Some((Op::MatMul { out }, _)) if out.is_float() && self.product.is_none() => {
                self.product = Some(x);
                self.seen.insert(value, true);
                return true;
            }
            // A device that takes no epilogue keeps this op whole.
            Some((op @ (Op::AddMm { .. } | Op::BAddBmm { .. }), operands)) => {
                let wide = self.decomposer.product_in_parts(&op, &operands);
                wide.map(|wide| (Op::Cast(x.dtype()), vec![wide.view(view)]))
            }
            _ => pointwise_parts(x).filter(|(op, operands)| !can_fault(op, operands)),
        };
        let Some((op, operands)) = parts else { return false };
        let mut depends = false;
        for &operand in &operands {
            depends |= self.visit(operand);
        }
        if depends {
            self.found.push((x, op, operands));
        }
        self.seen.insert(value, depends);
        depends
    }
}

/// Whether this is a division of integers by what may be 0.
pub(super) fn can_fault(op: &Op, operands: &[Expr<'_>]) -> bool {
    divides_integers(op, operands) && splat(operands[1]).is_none_or(|divisor| divisor == 0.0)
}

pub(super) fn divides_integers(op: &Op, operands: &[Expr<'_>]) -> bool {
    matches!(op, Op::Binary(op) if op.refuses_zero(operands[0].dtype()))
}
