//! What the optimizer asks of a back end: what it can do, how, and at what cost.
//!
//! Invariant: the answers are pure functions of the questions. No back end opens a device to give one.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use tensmith_ir::{Answer, Arrange, Bindings, DType, Dim, Numerics};

use crate::{Costs, Kernel, Kind, Need, Product};

/// Each takes up to a second to compile.
const MOST_RIVALS: usize = 9;

/// The part of a device that planning sees.
pub trait Backend: fmt::Debug + Send + Sync {
    /// Its rates.
    fn costs(&self) -> Costs;

    /// Whether the pointwise ops that follow a product of this kind may join its epilogue.
    fn fuses_epilogue(&self, kind: &Kind) -> bool;

    /// The layout in which it must be given the operand at this position of [`Product::loads`].
    /// The layouts in `product` are not yet the final ones.
    fn layout_for(&self, product: &Product, position: usize) -> Need;

    /// The layout that suits a tensor of `[.., queries, keys]` which a score kernel loads.
    /// Any other must work too.
    fn layout_for_scores(&self) -> Need;

    /// Every way in which it can do a product. With none, the optimizer gives it the operands in plainer
    /// encodings, and then the product in simpler parts.
    ///
    /// Whether there is any must depend only on the kind, shapes and encodings, on whether one matrix serves
    /// the batch, and on the numerics. If there is any, one has no guards.
    fn candidates(&self, query: &Query<'_>) -> Vec<Candidate>;

    /// The methods that its device could time against each other, if it can.
    fn alternatives(&self, _query: &Query<'_>) -> Vec<Candidate> {
        Vec::new()
    }

    /// The scratch memory that it needs to sort keys of this shape along their last axis.
    fn sort_scratch_bytes(&self, _shape: &[Dim], _dtype: DType) -> Dim {
        Dim::ZERO
    }
}

/// A product that a back end is asked about.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    /// The product. Until there is an `epilogue`, its layouts are guesses and it has no score kernel.
    pub product: &'a Product,
    /// The epilogue, once it has been written. Before that the optimizer is only comparing graphs.
    pub epilogue: Option<&'a Kernel>,
    /// What a method may do to the numbers.
    pub numerics: Numerics,
    /// The sizes to price it at.
    pub typical: &'a Bindings,
}

/// A way to do a product.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// A method with guards claims to be the best wherever they hold.
    pub choice: Choice,
    /// The time of the main loop. The launch, one pass over each operand and the generated kernels are
    /// priced apart.
    pub picoseconds: u64,
    /// The size of [`crate::Contraction::scratch`].
    pub scratch_bytes: Dim,
}

/// A method, and the sizes at which to use it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Choice {
    pub method: Method,
    pub guards: Vec<AtMost>,
}

/// The condition that the first size is at most the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtMost(pub Dim, pub Dim);

/// How a back end does a product. It is a value of the back end's own, which others can only print.
#[derive(Clone, Debug)]
pub struct Method(Arc<dyn Described>);

trait Described: Any + fmt::Debug + fmt::Display + Send + Sync {}

impl<T: Any + fmt::Debug + fmt::Display + Send + Sync> Described for T {}

impl Method {
    /// The method as its back end's type, if that is `T`.
    pub fn downcast<T: Any>(&self) -> Option<&T> {
        (&*self.0 as &dyn Any).downcast_ref()
    }
}

impl Candidate {
    /// A method for any size, which needs no scratch memory.
    pub fn new(method: impl Any + fmt::Debug + fmt::Display + Send + Sync, picoseconds: u64) -> Candidate {
        let choice = Choice { method: Method(Arc::new(method)), guards: Vec::new() };
        Candidate { choice, picoseconds, scratch_bytes: Dim::ZERO }
    }

    /// This method, for use only where `size` is at most `limit`.
    pub fn when_at_most(mut self, size: impl Into<Dim>, limit: impl Into<Dim>) -> Candidate {
        self.choice.guards.push(AtMost(size.into(), limit.into()));
        self
    }
}

impl Query<'_> {
    /// The typical value of a size.
    pub fn count(&self, size: Dim) -> u64 {
        crate::cost::typical_count(size, self.typical)
    }

    /// The candidates that a run may need, in the order in which it tries their guards: those whose guards
    /// can hold, and then the cheapest that has none.
    pub fn shortlist(&self, backend: &dyn Backend) -> Vec<Candidate> {
        let (guarded, general): (Vec<Candidate>, Vec<Candidate>) =
            backend.candidates(self).into_iter().partition(|candidate| !candidate.choice.guards.is_empty());
        let mut listed = Vec::new();
        for mut candidate in guarded {
            let guards = &mut candidate.choice.guards;
            if guards.iter().any(|guard| guard.answer() == Answer::No) {
                continue;
            }
            guards.retain(|guard| guard.answer() == Answer::Unknown);
            let is_certain = guards.is_empty();
            listed.push(candidate);
            if is_certain {
                return listed;
            }
        }
        listed.extend(general.into_iter().min_by_key(|candidate| candidate.picoseconds));
        listed
    }

    /// The most promising methods besides `chosen`, of those that are right at every size.
    pub fn rivals(&self, backend: &dyn Backend, chosen: &Method) -> Vec<Candidate> {
        let mut rivals = backend.alternatives(self);
        rivals.retain(|rival| rival.choice.guards.iter().all(|guard| guard.answer().is_yes()));
        rivals.retain(|rival| format!("{:?}", rival.choice.method) != format!("{chosen:?}"));
        rivals.arrange_by_key(|rival| rival.picoseconds);
        rivals.truncate(MOST_RIVALS);
        rivals
    }

    /// The time of the method that runs at the typical sizes, if there is one.
    pub fn picoseconds(&self, backend: &dyn Backend) -> Option<u64> {
        let holds = |&AtMost(size, limit): &AtMost| self.count(size) <= self.count(limit);
        let mut listed = self.shortlist(backend).into_iter();
        listed.find(|candidate| candidate.choice.guards.iter().all(holds)).map(|found| found.picoseconds)
    }
}

impl AtMost {
    fn answer(self) -> Answer {
        self.0.at_most(self.1)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.method)?;
        for (position, AtMost(size, limit)) in self.guards.iter().enumerate() {
            write!(f, " {} {size} <= {limit}", if position == 0 { "if" } else { "and" })?;
        }
        Ok(())
    }
}
