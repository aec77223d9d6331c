//! Builds a program from a rule's pattern, by giving its variables values.
//!
//! Each part is asked for a type, which is only a hint: a name that is bound already keeps its own.
//! A program that comes out ill-typed, or that the pattern does not match, is simply not used.

use tensmith_ir::registry::{Datum, Item};
use tensmith_ir::{Bindings, Builder, DType, Dim, Expr, Graph, Type};

use super::choices::{Chooser, Quantity, Topic};
use super::palette::Palette;
use crate::{Part, Pattern, Rule};

/// How many siblings or operands a rule with `each` is tried on.
const MEMBERS: [usize; 4] = [2, 2, 3, 5];

/// A program under construction.
pub(super) struct Instance<'a, 'c, 'g> {
    pub g: &'g Builder,
    pub choose: &'a mut Chooser<'c>,
    /// What each variable of the rule stands for so far.
    pub bound: Vec<Option<Item<'g>>>,
    pub palette: &'a Palette,
    rule: &'a Rule,
    /// How many calls have been built.
    pub calls: usize,
}

/// A verified program and sizes for its symbols, or how many calls were built before one did not fit.
pub(super) fn program(
    rule: &Rule,
    palette: &Palette,
    choose: &mut Chooser<'_>,
) -> Result<(Graph, Bindings), usize> {
    let unrolled = rule.unrolled(choose.pick(Topic::general("members"), &MEMBERS));
    let rule = unrolled.as_ref().unwrap_or(rule);
    let g = Builder::new();
    g.set_origins(Default::default());
    let mut instance =
        Instance { g: &g, choose, bound: vec![None; rule.variables.len()], palette, rule, calls: 0 };
    instance.roots().ok_or(instance.calls)
}

/// Each as often as it is drawn.
const RANKS: [usize; 24] = [0, 0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 5, 5, 6, 7, 8];

impl<'g> Instance<'_, '_, 'g> {
    fn roots(&mut self) -> Option<(Graph, Bindings)> {
        let rank = self.choose.pick(Topic::general("rank"), &RANKS);
        let shape: Vec<Dim> = (0..rank).map(|axis| self.size(Topic::general("shape").nth(axis))).collect();
        let mut wanted = Type::new(self.dtype(Topic::general("dtype")), shape);
        for (position, root) in self.rule.roots.iter().enumerate() {
            let result = self.part(root, &wanted)?;
            // Guards about users need a root with a user. This one loses no information.
            let is_used = self.choose.rarely(Topic::general("user").nth(position), 2);
            let used = if result.dtype() == DType::Bool { !result } else { -result };
            let name = if self.rule.roots.len() == 1 { "result".into() } else { format!("result{position}") };
            self.g.output(&name, if is_used { used } else { result });
            if let Some(last) = wanted.shape.last_mut() {
                *last = self.same_or_other(Topic::new(root.span, "next root"), *last);
            }
        }
        let shared = self
            .choose
            .below(Topic::general("shared"), 8 * self.bound.len())
            .checked_sub(7 * self.bound.len());
        if let Some(Some(Item::Tensor(shared))) = shared.and_then(|variable| self.bound.get(variable)) {
            self.g.output("shared", *shared);
        }
        let sizes = self.bind_symbols();
        Some((self.g.finish().ok()?, sizes))
    }

    /// Gives each symbol a value, and an input that has it as a whole axis.
    fn bind_symbols(&mut self) -> Bindings {
        let mut sizes = Bindings::new();
        for symbol in self.g.inspect(Graph::symbols) {
            let size = self.choose.whole(Topic::general(symbol.name()), Quantity::Size, &[1, 2, 3, 4, 0]);
            sizes
                .bind(symbol, (size as i64).clamp(symbol.least(), symbol.greatest()))
                .expect("the size is in range");
            if !self.g.inspect(|graph| graph.signature().any(|input| input.ty.shape.contains(&symbol.into())))
            {
                self.g.input(&self.g.unique_name("sizes"), DType::Bool, [symbol]);
            }
        }
        sizes
    }

    pub fn size(&mut self, topic: Topic) -> Dim {
        self.choose.size(topic, &self.palette.sizes)
    }

    pub fn same_or_other(&mut self, topic: Topic, size: Dim) -> Dim {
        if self.choose.rarely(topic, 2) { self.size(topic.nth(0)) } else { size }
    }

    pub fn dtype(&mut self, topic: Topic) -> DType {
        use DType::*;
        let weighted = [
            F32, F32, F32, F32, F32, F32, F32, I32, I32, F16, F16, BF16, F64, Bool, I8, U8, I64, I16, U16,
            U32, U64,
        ];
        self.choose.pick(topic, &weighted)
    }

    /// A shape that broadcasts to `shape`.
    pub fn narrowed(&mut self, topic: Topic, shape: &[Dim]) -> Vec<Dim> {
        let (rank, kept) = (shape.len(), self.choose.below(topic, 2 * shape.len()));
        // Half of the time one axis alone varies, as in a bias or a scale.
        let mut varies = |axis: usize| {
            if kept < rank { axis == rank - 1 - kept } else { self.choose.rarely(topic.nth(axis), 2) }
        };
        let narrow: Vec<Dim> =
            (0..rank).map(|axis| if varies(axis) { shape[axis] } else { Dim::ONE }).collect();
        let drops = self.choose.rarely(topic.nth(rank), 2);
        narrow.into_iter().skip_while(|&size| drops && size == Dim::ONE).collect()
    }

    /// A number, which may be one of the sizes of `beside` or its reciprocal, as in a mean.
    pub fn number(&mut self, topic: Topic, beside: &[Dim]) -> f64 {
        let size = self
            .choose
            .rarely(topic.nth(0), 6)
            .then(|| beside.iter().rev().nth(self.choose.below(topic.nth(1), beside.len())));
        match size.flatten().and_then(|size| size.as_const()) {
            Some(size) if self.choose.rarely(topic.nth(2), 3) => 1.0 / size as f64,
            Some(size) => size as f64,
            None => self.choose.real(topic, &self.palette.numbers),
        }
    }

    pub fn part(&mut self, pattern: &Pattern, wanted: &Type) -> Option<Expr<'g>> {
        let topic = |topic| Topic::new(pattern.span, topic);
        let splat =
            |number: &Datum| Some(number.to_expr(self.g, wanted.dtype, "").ok()?.broadcast(&wanted.shape));
        let (variable, made) = match &pattern.part {
            Part::Any => return self.leaf(pattern, "any", wanted),
            Part::Literal(number) => return splat(number),
            Part::Either(parts) => {
                let chosen = self.choose.below(topic("either"), parts.len());
                return self.part(&parts[chosen], wanted);
            }
            Part::Call(function, operands, attributes) => {
                if let Some((rest, ..)) = pattern.as_optional_step()
                    && !self.choose.rarely(topic("present"), 2)
                {
                    return self.part(rest, wanted);
                }
                return self.call(pattern.span, function, operands, attributes, wanted);
            }
            Part::Tensor(variable)
            | Part::Optional(variable)
            | Part::Named(variable, _)
            | Part::Number(variable)
                if let Some(known) = &self.bound[*variable] =>
            {
                return match known {
                    Item::Tensor(tensor) => Some(*tensor),
                    Item::Datum(number) => splat(number),
                };
            }
            Part::Number(variable) => {
                let widest = self
                    .bound
                    .iter()
                    .flatten()
                    .find_map(|item| if let Item::Tensor(x) = item { Some(x.shape()) } else { None });
                let number = self.number(topic("number"), &widest.unwrap_or_default());
                self.bound[*variable] = Some(Item::Datum(number.into()));
                return self.part(pattern, wanted);
            }
            Part::Named(variable, inner) => (*variable, self.part(inner, wanted)?),
            Part::Tensor(variable) | Part::Optional(variable) => {
                (*variable, self.leaf(pattern, &self.rule.variables[*variable].name, wanted)?)
            }
        };
        self.bound[variable] = Some(Item::Tensor(made));
        Some(made)
    }
}
