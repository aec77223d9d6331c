//! One entry of the registry, and how a call of it is built.
//!
//! Invariant: a function's `build` sees the right number of operands, and attributes of their kinds.

use super::call::Call;
use super::reading::{ReadOp, ReadView, Reader};
use super::{Attribute, Datum, Fit, Item, Movement, Sample, Spelling};
use crate::{Builder, DType, Expr, Op};

/// An op, as it is called by name.
pub struct Function {
    /// Its name.
    pub name: &'static str,
    /// The names of its tensor operands, which come first.
    pub operands: &'static [&'static str],
    /// How many times the last operand is given.
    pub arity: Arity,
    /// Its attributes, which are given by name, or in order after a fixed number of operands.
    pub attributes: Vec<Attribute>,
    /// The first language that has it.
    pub language: Language,
    /// Whether it is made of several ops. A graph holds those, and nothing of this function.
    pub is_expansion: bool,
    /// How its operands suit its result, if a pattern can match it.
    pub fit: Option<Fit>,
    /// The other function that a pattern means by it.
    pub spelling: Option<Spelling>,
    /// Calls that test it.
    pub samples: Vec<Sample>,
    pub(super) reader: Option<Reader>,
    build: Box<Build>,
}

type Build = dyn for<'g> Fn(&Call<'_, 'g>) -> Expr<'g> + Send + Sync;

/// Where a function can be called. Each language has the functions of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Language {
    Programs,
    Rules,
}

/// How many times a function's last operand is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Arity {
    Fixed,
    LastOptional,
    LastRepeats,
}

/// Writing an entry.
impl Function {
    pub(super) fn new(
        name: &'static str,
        operands: &'static [&'static str],
        attributes: &[Attribute],
        build: impl for<'g> Fn(&Call<'_, 'g>) -> Expr<'g> + Send + Sync + 'static,
    ) -> Function {
        Function {
            name,
            operands,
            arity: Arity::Fixed,
            attributes: attributes.to_vec(),
            language: Language::Programs,
            is_expansion: false,
            fit: None,
            spelling: None,
            samples: Vec::new(),
            reader: None,
            build: Box::new(build),
        }
    }

    pub(super) fn arity(self, arity: Arity) -> Function {
        Function { arity, ..self }
    }

    /// It is the op of the same name, for the printer and for patterns.
    pub(super) fn op(self, fit: Fit, read: ReadOp) -> Function {
        Function { fit: Some(fit), ..self.printed(read) }
    }

    /// It is the op of the same name, which no pattern can match.
    pub(super) fn printed(self, read: ReadOp) -> Function {
        Function { reader: Some(Reader::SameName(read)), ..self }
    }

    /// In a pattern it matches each op that `covers` picks.
    pub(super) fn covering(self, covers: fn(&Op) -> bool, fit: Fit, read: ReadOp) -> Function {
        Function { fit: Some(fit), reader: Some(Reader::Covering(covers, read)), ..self }
    }

    /// It makes a view, and stands for every view that does the same.
    pub(super) fn view(self, movement: Movement, read: ReadView) -> Function {
        Function { fit: Some(Fit::View(movement)), reader: Some(Reader::Views(read)), ..self }
    }

    pub(super) fn spelling(self, spelling: Spelling) -> Function {
        Function { spelling: Some(spelling), ..self }
    }

    /// It is made of several ops. `result` is what `call` gives, by the function's definition.
    pub(super) fn expansion(self, call: &'static str, result: &'static str) -> Function {
        Function { is_expansion: true, ..self }.sample(Sample::Worked { call, result })
    }

    pub(super) fn sample(mut self, sample: Sample) -> Function {
        self.samples.push(sample);
        self
    }
}

/// Calling it.
impl Function {
    /// How it is called, such as `softmax(x, axis = -1)`.
    pub fn signature(&self) -> String {
        let mut parts: Vec<String> = self.operands.iter().map(|&operand| operand.into()).collect();
        if let Some(last) = parts.last_mut() {
            last.push_str(["", "?", ".."][self.arity as usize]);
        }
        parts.extend(self.attributes.iter().map(|attribute| match &attribute.default {
            Some(Datum::Absent) => format!("{}?", attribute.name),
            Some(default) => format!("{} = {default}", attribute.name),
            None => attribute.name.into(),
        }));
        format!("{}({})", self.name, parts.join(", "))
    }

    /// The first operand that a call with so many lacks.
    pub(crate) fn missing_operand(&self, given: usize) -> Option<&'static str> {
        let required = self.operands.len() - usize::from(self.arity == Arity::LastOptional);
        self.operands[..required].get(given).copied()
    }

    /// The dtype of an operand that does not follow its neighbours: a condition or an index.
    pub fn own_dtype(&self, operand: usize) -> Option<DType> {
        match *self.operands.get(operand)? {
            "condition" => Some(DType::Bool),
            "indices" | "labels" | "count" => Some(DType::I64),
            _ => None,
        }
    }

    /// Builds a call. Literals take the dtype of the tensors beside them, and operands broadcast.
    /// There is one entry in `attributes` for each of the function's; `Absent` asks for the default.
    /// `label` names a weight that the call makes.
    pub fn build<'g>(
        &self,
        g: &'g Builder,
        operands: &[Item<'g>],
        attributes: &[Datum],
        label: &str,
    ) -> Result<Expr<'g>, String> {
        let operands = match operands {
            [given @ .., Item::Datum(Datum::Absent)] if self.arity == Arity::LastOptional => given,
            _ => operands,
        };
        let usage = |problem: String| format!("{problem}\nhelp: call it as `{}`", self.signature());
        self.check_counts(operands.len(), attributes.len()).map_err(usage)?;
        let values = self.with_defaults(attributes).map_err(usage)?;
        let x = self.as_tensors(g, operands, label)?;
        let result = (self.build)(&Call { g, x: &x, label, declared: &self.attributes, values: &values });
        g.take_error().map_or(Ok(result), |error| Err(error.cause().into()))
    }

    fn check_counts(&self, operands: usize, attributes: usize) -> Result<(), String> {
        if let Some(missing) = self.missing_operand(operands) {
            return Err(format!("`{}` needs its operand `{missing}`", self.name));
        }
        if operands > self.operands.len() && self.arity != Arity::LastRepeats {
            return Err(format!("`{}` has no place for {operands} operands", self.name));
        }
        if attributes > self.attributes.len() {
            return Err(format!("`{}` has no place for {attributes} attributes", self.name));
        }
        Ok(())
    }

    fn with_defaults<'a>(&'a self, given: &'a [Datum]) -> Result<Vec<&'a Datum>, String> {
        let mut values = Vec::with_capacity(self.attributes.len());
        for (position, Attribute { name, kind, default, .. }) in self.attributes.iter().enumerate() {
            values.push(match given.get(position).filter(|&given| *given != Datum::Absent) {
                Some(given) if kind.admits(given) => given,
                Some(given) => return Err(format!("`{name}` must be {}, not `{given}`", kind.description())),
                None => default.as_ref().ok_or_else(|| format!("`{}` needs `{name}`", self.name))?,
            });
        }
        Ok(values)
    }

    fn as_tensors<'g>(
        &self,
        g: &'g Builder,
        operands: &[Item<'g>],
        label: &str,
    ) -> Result<Vec<Expr<'g>>, String> {
        let peers = operands.iter().enumerate().filter(|&(position, _)| self.own_dtype(position).is_none());
        // A tensor outranks every literal, and a float literal outranks an integer.
        let rank = |(_, item): (usize, &Item<'g>)| match item {
            Item::Tensor(tensor) => (false, tensor.dtype()),
            Item::Datum(datum) => (true, datum.natural_dtype()),
        };
        let shared = peers.map(rank).min().map_or(DType::F32, |(_, dtype)| dtype);
        let tensor = |(position, item): (usize, &Item<'g>)| match item {
            Item::Tensor(tensor) => Ok(*tensor),
            Item::Datum(datum) => datum.to_expr(g, self.own_dtype(position).unwrap_or(shared), label),
        };
        operands.iter().enumerate().map(tensor).collect()
    }
}
