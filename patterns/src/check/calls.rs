//! Builds one call of a pattern: what to ask of its operands, and values for its attributes.

use tensmith_ir::registry::{AttributeKind, Batching, Datum, Fit, Function, Item};
use tensmith_ir::text::SourceSpan;
use tensmith_ir::{Arrange, BlockFormat, DType, Dim, Expr, Type};

use super::choices::{Quantity, Topic};
use super::instance::Instance;
use crate::{AttributePattern, Part, Pattern};

/// A call, and the values of its attributes so far.
pub(super) struct Site<'p> {
    pub span: SourceSpan,
    pub function: &'static Function,
    pub operands: &'p [Pattern],
    attributes: &'p [AttributePattern],
    values: Vec<Option<Datum>>,
}

impl Site<'_> {
    pub fn topic(&self, topic: &'static str) -> Topic {
        Topic::new(self.span, topic)
    }

    /// What the pattern says of each item of a list, if it spells the list out.
    pub fn items(&self, name: &str) -> Option<Vec<Option<Dim>>> {
        let position = self.function.attributes.iter().position(|attribute| attribute.name == name)?;
        let AttributePattern::List(items) = &self.attributes[position] else { return None };
        let size = |item: &AttributePattern| match item {
            AttributePattern::Literal(size) => size.as_size(),
            _ => None,
        };
        Some(items.iter().map(size).collect())
    }
}

fn is_number(pattern: &Pattern) -> bool {
    matches!(pattern.part, Part::Literal(_) | Part::Number(_))
}

/// `ty` with another size on one axis.
pub(super) fn resized(ty: &Type, axis: usize, size: Dim) -> Option<Type> {
    let mut ty = ty.clone();
    *ty.shape.get_mut(axis)? = size;
    Some(ty)
}

impl<'g> Instance<'_, '_, 'g> {
    pub fn call(
        &mut self,
        span: SourceSpan,
        function: &'static Function,
        operands: &[Pattern],
        attributes: &[AttributePattern],
        wanted: &Type,
    ) -> Option<Expr<'g>> {
        let site = &mut Site { span, function, operands, attributes, values: vec![None; attributes.len()] };
        let built = match function.fit? {
            _ if function.name == "pool" => self.pooled(site, wanted)?,
            Fit::Elementwise | Fit::Converting => self.elementwise(site, wanted)?,
            Fit::View(movement) => vec![self.viewed(site, movement, wanted)?],
            Fit::Product(batching) => self.factors(site, batching, wanted)?,
            Fit::Convolution => self.convolved(site, wanted)?,
            Fit::Attention => self.attended(site, wanted)?,
            Fit::Blocks => vec![self.blocks(site, wanted)?],
            Fit::Pad => self.padded(site, wanted)?,
            fit @ (Fit::Concat | Fit::Gather | Fit::Scatter | Fit::Update) => {
                self.moved(site, fit, wanted)?
            }
        };
        let first = built.first().map_or(wanted.clone(), |first| first.ty());
        for (position, attribute) in function.attributes.iter().enumerate() {
            if site.values[position].is_none() {
                let proposal = self.proposal(site, position, &first, wanted);
                self.attribute(site, attribute.name, proposal);
            }
        }
        let built: Vec<Item<'g>> = built.into_iter().map(Item::Tensor).collect();
        let values: Vec<Datum> = site.values.drain(..).flatten().collect();
        let result = function.build(self.g, &built, &values, "").ok()?;
        self.calls += 1;
        Some(result)
    }

    /// The value of an attribute: what the pattern says, or else `proposal`.
    pub fn attribute(&mut self, site: &mut Site<'_>, name: &str, proposal: Datum) -> Datum {
        let Some(position) = site.function.attributes.iter().position(|attribute| attribute.name == name)
        else {
            return proposal;
        };
        let value = match (&site.values[position], &site.attributes[position]) {
            (Some(settled), _) => settled.clone(),
            (None, AttributePattern::Default) => {
                site.function.attributes[position].default.clone().unwrap_or(Datum::Absent)
            }
            (None, pattern) => self.settle(pattern, proposal),
        };
        site.values[position].insert(value).clone()
    }

    fn settle(&mut self, pattern: &AttributePattern, proposal: Datum) -> Datum {
        match pattern {
            AttributePattern::Any | AttributePattern::Default => proposal,
            AttributePattern::Literal(value) => value.clone(),
            AttributePattern::Variable(variable) => {
                match self.bound[*variable].get_or_insert(Item::Datum(proposal)) {
                    Item::Datum(value) => value.clone(),
                    Item::Tensor(_) => Datum::Absent,
                }
            }
            AttributePattern::List(items) => {
                // A list that is too short gives its last item again.
                let proposed = proposal.as_list().unwrap_or(&[]);
                let item =
                    |at: usize| proposed.get(at).or(proposed.last()).cloned().unwrap_or(Datum::Integer(1));
                Datum::List(
                    items.iter().enumerate().map(|(at, pattern)| self.settle(pattern, item(at))).collect(),
                )
            }
        }
    }

    /// An axis among `rank`, counted from the front.
    pub fn axis(&mut self, site: &mut Site<'_>, name: &'static str, rank: usize) -> Option<usize> {
        let proposal = rank.checked_sub(1 + self.choose.below(site.topic(name), rank))?;
        let axis = self.attribute(site, name, proposal.into()).as_integer()?;
        usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&axis| axis < rank)
    }

    /// A value for an attribute that the operands do not have to suit.
    fn proposal(&mut self, site: &Site<'_>, position: usize, first: &Type, wanted: &Type) -> Datum {
        let (attribute, rank) = (&site.function.attributes[position], first.rank());
        let topic = site.topic(attribute.name);
        let spatial = rank.saturating_sub(2);
        match attribute.kind {
            AttributeKind::Counts => Datum::list(self.wholes(topic, spatial, Quantity::Count, &[1, 1, 1, 2])),
            AttributeKind::Sizes => Datum::list(self.wholes(topic, spatial, Quantity::Margin, &[0, 0, 0, 1])),
            AttributeKind::Axis => rank.saturating_sub(1 + self.choose.below(topic, rank)).into(),
            AttributeKind::Axes => {
                let one = rank.saturating_sub(1 + self.choose.below(topic, rank));
                Datum::list((0..rank).filter(|&axis| axis == one || self.choose.rarely(topic.nth(axis), 5)))
            }
            AttributeKind::Size => wanted.shape.last().copied().unwrap_or_else(|| self.size(topic)).into(),
            AttributeKind::Real if attribute.name == "epsilon" => {
                self.choose.real(topic, &[1e-5, 0.5, 0.0]).abs().into()
            }
            AttributeKind::Real => self.number(topic, &[]).into(),
            AttributeKind::Flag => Datum::Bool(attribute.name == "keep" || self.choose.rarely(topic, 2)),
            AttributeKind::DType => Datum::DType(wanted.dtype),
            AttributeKind::Name => {
                let is_given = attribute.default.is_none() || self.choose.rarely(topic.nth(0), 2);
                (is_given && !attribute.choices.is_empty())
                    .then(|| self.choose.pick(topic, &attribute.choices))
                    .into()
            }
            AttributeKind::Window => self.window(topic, &first.shape),
            AttributeKind::Run => self.run(topic, first.dtype),
            _ => Datum::Integer(1),
        }
    }

    /// Pointwise ops, and those that work along an axis. Numbers come last, to take the others' dtype.
    fn elementwise(&mut self, site: &Site<'_>, wanted: &Type) -> Option<Vec<Expr<'g>>> {
        let mut asked = wanted.clone();
        if site.function.fit == Some(Fit::Converting) {
            asked.dtype = self.dtype(site.topic("operand"));
        }
        let mut built = vec![None; site.operands.len()];
        let tensors = site.operands.iter().filter(|operand| !is_number(operand)).count().max(1);
        let mut order: Vec<usize> = (0..built.len()).collect();
        order.arrange_by_key(|&position| {
            (is_number(&site.operands[position]), site.function.own_dtype(position).is_some())
        });
        for (turn, position) in order.into_iter().enumerate() {
            let (pattern, own_dtype) = (&site.operands[position], site.function.own_dtype(position));
            let shape = match pattern.part {
                _ if turn == 0 && tensors == 1 => asked.shape.clone(),
                Part::Literal(_) | Part::Number(_) => Vec::new(),
                Part::Call(..) | Part::Named(..) | Part::Either(_)
                    if self.choose.rarely(site.topic("smaller").nth(position), 5) =>
                {
                    self.narrowed(site.topic("narrow").nth(position), &asked.shape)
                }
                _ => asked.shape.clone(),
            };
            let operand = self.part(pattern, &Type::new(own_dtype.unwrap_or(asked.dtype), shape))?;
            if turn == 0 {
                // The others follow the first, unless that is smaller than was asked and can be broadcast.
                let is_smaller = operand.rank() <= asked.rank()
                    && operand
                        .shape()
                        .iter()
                        .rev()
                        .zip(asked.shape.iter().rev())
                        .all(|(a, b)| a == b || *a == Dim::ONE);
                let shape = if is_smaller && !self.choose.rarely(site.topic("follow"), 4) {
                    asked.shape
                } else {
                    operand.shape()
                };
                asked = Type::new(if own_dtype.is_some() { asked.dtype } else { operand.dtype() }, shape);
            }
            built[position] = Some(operand);
        }
        built.into_iter().collect()
    }

    /// The type to ask of the first operand of a product, whose dtype may differ from the result's.
    pub fn multiplied(&mut self, site: &Site<'_>, wanted: &Type, depth: Dim) -> Option<Type> {
        let out = site
            .function
            .attributes
            .iter()
            .zip(site.attributes)
            .find(|(attribute, _)| attribute.name == "out");
        let differs = out.is_some_and(|(_, pattern)| !matches!(pattern, AttributePattern::Default))
            && self.choose.rarely(site.topic("mixed"), 4);
        let mut asked = resized(wanted, wanted.rank().checked_sub(1)?, depth)?;
        asked.dtype = if differs { self.dtype(site.topic("operand")) } else { wanted.dtype };
        Some(asked)
    }

    fn factors(&mut self, site: &Site<'_>, batching: Batching, wanted: &Type) -> Option<Vec<Expr<'g>>> {
        let [bias @ .., a, b] = site.operands else { return None };
        let depth = self.size(site.topic("depth"));
        let asked = self.multiplied(site, wanted, depth).filter(|asked| asked.rank() >= 2)?;
        let a = self.part(a, &asked)?;
        let [ref batch @ .., _, depth] = a.shape()[..] else { return None };
        let is_batched = match batching {
            Batching::Never => false,
            Batching::Sometimes => self.choose.rarely(site.topic("batched"), 2),
            Batching::Always => true,
        };
        let columns = [depth, *wanted.shape.last()?];
        let b = self.part(b, &Type::new(a.dtype(), batch.iter().filter(|_| is_batched).chain(&columns)))?;
        let product = resized(&a.ty(), a.rank() - 1, *b.shape().last()?)?;
        bias.iter().map(|bias| self.part(bias, &product)).chain([Some(a), Some(b)]).collect()
    }

    fn attended(&mut self, site: &Site<'_>, wanted: &Type) -> Option<Vec<Expr<'g>>> {
        let depth = self.same_or_other(site.topic("depth"), *wanted.shape.last()?);
        let q = self.part(&site.operands[0], &resized(wanted, wanted.rank() - 1, depth)?)?;
        let [ref batch @ .., heads, queries, depth] = q.shape()[..] else { return None };
        let of = |tail: [Dim; 3]| Type::new(q.dtype(), batch.iter().chain(&tail));
        let divisors = [heads, heads, Dim::ONE, heads.exact_div(2).unwrap_or(heads)];
        let groups = self.choose.size(site.topic("groups"), &divisors);
        let keys = self.same_or_other(site.topic("keys"), queries);
        let k = self.part(&site.operands[1], &of([groups, keys, depth]))?;
        let [.., groups, keys, _] = k.shape()[..] else { return None };
        let mut built = vec![q, k, self.part(&site.operands[2], &of([groups, keys, *wanted.shape.last()?]))?];
        let is_there = |mask: &&Pattern| {
            !matches!(mask.part, Part::Optional(_)) || self.choose.rarely(site.topic("masked"), 2)
        };
        if let Some(mask) = site.operands.get(3).filter(is_there) {
            built.push(self.part(mask, &of([heads, queries, keys]))?);
        }
        Some(built)
    }

    /// One block for each row that is wanted.
    fn blocks(&mut self, site: &mut Site<'_>, wanted: &Type) -> Option<Expr<'g>> {
        let spelled = |format: &BlockFormat| Datum::Name(format.name().into());
        let proposal = self.choose.pick(site.topic("format"), BlockFormat::ALL);
        let name = self.attribute(site, "format", spelled(&proposal));
        let bytes = BlockFormat::ALL.iter().find(|format| spelled(format) == name)?.block_bytes();
        let rows = resized(wanted, wanted.rank().checked_sub(1)?, bytes.into())?;
        self.part(&site.operands[0], &Type::new(DType::U8, rows.shape))
    }

    fn padded(&mut self, site: &mut Site<'_>, wanted: &Type) -> Option<Vec<Expr<'g>>> {
        let [x, fill] = site.operands else { return None };
        let x = self.part(x, wanted)?;
        for side in ["before", "after"] {
            let widths = self.wholes(site.topic(side), x.rank(), Quantity::Margin, &[0, 0, 0, 1, 2]);
            self.attribute(site, side, Datum::list(widths));
        }
        Some(vec![x, self.part(fill, &Type::scalar(x.dtype()))?])
    }

    /// The ops whose operands agree on every axis but one.
    fn moved(&mut self, site: &mut Site<'_>, fit: Fit, wanted: &Type) -> Option<Vec<Expr<'g>>> {
        let (first, rest) = site.operands.split_first()?;
        let axis = self.axis(site, "axis", wanted.rank())?;
        let whole = wanted.shape[axis];
        let pieces = site.operands.len();
        // The size on that axis of the first operand, and of the others.
        let (own, other) = match fit {
            Fit::Gather => (self.size(site.topic("data")), whole),
            Fit::Concat
                if let Some(share) =
                    whole.exact_div(pieces).filter(|_| !self.choose.rarely(site.topic("uneven"), 3)) =>
            {
                (share, share)
            }
            Fit::Concat => {
                let other = Dim::from(self.choose.whole(site.topic("piece"), Quantity::Size, &[1, 1, 2, 3]));
                ((whole - other * (pieces - 1)).maximum(1), other)
            }
            Fit::Update => (whole, whole.floor_div(2)),
            _ => (whole, self.size(site.topic("count"))),
        };
        let start = self.choose.pick(site.topic("start"), &[Dim::ZERO, own - other]);
        self.attribute(site, "start", start.into());
        let mut built = vec![self.part(first, &resized(wanted, axis, own)?)?];
        for (position, pattern) in (1..).zip(rest) {
            let mut asked = resized(&built[0].ty(), axis, other)?;
            if site.function.own_dtype(position).is_some() {
                asked.dtype = self.choose.pick(site.topic("index"), &[DType::I64, DType::I64, DType::I32]);
            }
            built.push(self.part(pattern, &asked)?);
        }
        Some(built)
    }
}
