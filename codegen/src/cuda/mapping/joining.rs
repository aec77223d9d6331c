//! Joins a short loop to the one that goes on from it in memory, so that vectors and teams can span both.
//!
//! Only a small operand keeps such loops apart, as a group norm's statistics do its groups and their channels. After
//! joining, that operand works out its own position.

use tensmith_ir::{BinaryOp, DType, Dim, Scalar};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, Affine, Analysis, Instr, InstrKind, Reg, Store};

use super::choice::runs_in_order;
use super::traffic::Traffic;
use super::{extent_of, scans};

/// A loop of this many points fills a cache line.
const LINE_POINTS: i64 = 64;
const VECTOR_POINTS: i64 = 8;

/// `kernel` with fewer loops, if any should be joined. Its checks would lose their positions, so it must have none.
pub fn join_short_loops(kernel: &Kernel) -> Option<Kernel> {
    let facts = Analysis::new(kernel);
    if kernel.can_fault() || scans(kernel) || runs_in_order(kernel, &facts) {
        return None;
    }
    let joined = Join::find(kernel, &Traffic::of(kernel, &facts))?.apply(kernel);
    Some(join_short_loops(&joined).unwrap_or(joined))
}

struct Join {
    outer: usize,
    inner: usize,
    inner_extent: i64,
}

impl Join {
    fn find(kernel: &Kernel, traffic: &Traffic<'_>) -> Option<Join> {
        let rank = kernel.parallel.len();
        let join_to_outer = |inner: usize| {
            let alike = if inner < rank { 0..rank } else { rank..rank + kernel.serial.len() };
            let inner_extent =
                extent_of(kernel, inner).as_const().filter(|extent| (2..LINE_POINTS).contains(extent))?;
            // Neighbouring teams go on where the last loop ends.
            let is_good_as_it_is = inner + 1 == alike.end && inner_extent % VECTOR_POINTS == 0;
            let is_contiguous = traffic.large().any(|address| address.affine.strides[inner] == Dim::ONE);
            if is_good_as_it_is || !is_contiguous {
                return None;
            }
            let stores = || kernel.stores.iter().map(|store| &store.address);
            let mut joins =
                alike.filter(|&outer| outer != inner).map(|outer| Join { outer, inner, inner_extent });
            joins.find(|join| {
                let fits = (extent_of(kernel, join.outer) * inner_extent).at_most(i32::MAX).is_yes();
                fits && traffic.large().chain(stores()).all(|address| join.runs_through(&address.affine))
            })
        };
        (0..rank + kernel.serial.len()).find_map(join_to_outer)
    }

    fn runs_through(&self, affine: &Affine) -> bool {
        affine.strides[self.outer] == affine.strides[self.inner] * self.inner_extent
    }

    fn apply(&self, kernel: &Kernel) -> Kernel {
        let mut extents: Vec<Dim> = kernel.extents().collect();
        extents[self.inner] = extents[self.outer] * self.inner_extent;
        extents.remove(self.outer);
        let serial =
            extents.split_off(kernel.parallel.len() - usize::from(self.outer < kernel.parallel.len()));

        let mut body = Body(Vec::new());
        let mut renamed: Vec<Reg> = Vec::with_capacity(kernel.body.len());
        for Instr { dtype, kind } in &kernel.body {
            renamed.push(match kind.with_operands(&|operand| renamed[operand.0]) {
                InstrKind::Index(affine) => {
                    let (affine, rest) = self.split(&affine, &mut body);
                    let linear = body.push(*dtype, InstrKind::Index(affine));
                    rest.map_or(linear, |rest| body.binary(BinaryOp::Add, linear, rest))
                }
                InstrKind::Load(address) => {
                    let address = self.address(&address, &mut body);
                    body.push(*dtype, InstrKind::Load(address))
                }
                other => body.push(*dtype, other),
            });
        }
        let store = |store: &Store| {
            let indirect = store.address.indirect.map(|index| renamed[index.0]);
            let address = self.address(&Address { indirect, ..store.address.clone() }, &mut body);
            Store { address, value: renamed[store.value.0], ..*store }
        };
        let stores = kernel.stores.iter().map(store).collect();
        Kernel { parallel: extents, serial, buffers: kernel.buffers.clone(), body: body.0, stores }
    }

    fn address(&self, address: &Address, body: &mut Body) -> Address {
        let (affine, rest) = self.split(&address.affine, body);
        let indirect =
            [address.indirect, rest].into_iter().flatten().reduce(|a, b| body.binary(BinaryOp::Add, a, b));
        Address { buffer: address.buffer, affine, indirect }
    }

    /// `affine` over the joined loops, and what has to be added to that, if anything.
    fn split(&self, affine: &Affine, body: &mut Body) -> (Affine, Option<Reg>) {
        let without_outer = |mut strides: Vec<Dim>, inner_stride: Dim, offset: Dim| {
            strides[self.inner] = inner_stride;
            strides.remove(self.outer);
            Affine { strides, offset }
        };
        let [outer_stride, inner_stride] = [self.outer, self.inner].map(|axis| affine.strides[axis]);
        if self.runs_through(affine) {
            return (without_outer(affine.strides.clone(), inner_stride, affine.offset), None);
        }
        let index = |body: &mut Body, stride: Dim, offset: Dim| {
            let affine = without_outer(vec![Dim::ZERO; affine.strides.len()], stride, offset);
            body.push(DType::I64, InstrKind::Index(affine))
        };
        let counter = index(body, Dim::ONE, Dim::ZERO);
        let counter = body.push(DType::U32, InstrKind::Cast(counter));
        let base =
            body.push(DType::U32, InstrKind::Const(Scalar::from_int(DType::U32, self.inner_extent.into())));
        let digits = [(BinaryOp::Div, outer_stride), (BinaryOp::Rem, inner_stride)];
        let mut rest = None;
        for (op, stride) in digits.into_iter().filter(|&(_, stride)| stride != Dim::ZERO) {
            let digit = body.binary(op, counter, base);
            let digit = body.push(DType::I64, InstrKind::Cast(digit));
            let stride = index(body, Dim::ZERO, stride);
            let step = body.binary(BinaryOp::Mul, digit, stride);
            rest = Some(rest.map_or(step, |rest| body.binary(BinaryOp::Add, rest, step)));
        }
        (without_outer(affine.strides.clone(), Dim::ZERO, affine.offset), rest)
    }
}

struct Body(Vec<Instr>);

impl Body {
    fn push(&mut self, dtype: DType, kind: InstrKind) -> Reg {
        self.0.push(Instr { dtype, kind });
        Reg(self.0.len() - 1)
    }

    fn binary(&mut self, op: BinaryOp, a: Reg, b: Reg) -> Reg {
        self.push(self.0[a.0].dtype, InstrKind::Binary(op, a, b))
    }
}
