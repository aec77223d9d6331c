//! Recognises the matmuls that cuBLASLt can do whole, epilogue and all.
//!
//! Invariant: it is offered only aligned operands, for which it has an algorithm with any of its epilogues.

use tensmith_ir::{BinaryOp, DType, Dim, Layer, Numerics, Real, UnaryOp};
use tensmith_schedule::kernel::{Address, InstrKind, Reg};
use tensmith_schedule::{BufferId, Contraction, Encoding, Kernel, Kind, Matrices, Product, Query, Schedule};

use super::product::Guards;

/// Some of the library's kernels lay the batch along an axis of the grid that ends at 65,535.
const LARGEST_BATCH: i64 = 1 << 15;
/// Its sizes and pitches are 32 bits with a sign.
const LARGEST_SIZE: i64 = 1 << 30;

/// `out = activation(alpha · a @ b + addend)`, with `a` as `[m, k]` and `b` as `[k, n]`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct LibraryCall {
    /// The number of products, and `m`, `n` and `k`.
    pub sizes: [Dim; 4],
    pub a: MatrixBatch,
    pub b: MatrixBatch,
    pub out: MatrixBatch,
    pub alpha: Real,
    pub addend: Option<Addend>,
    pub activation: Option<UnaryOp>,
    pub allows_tf32: bool,
}

/// An operand of the library.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct MatrixBatch {
    pub buffer: BufferId,
    pub dtype: DType,
    pub offset: Dim,
    pub layout: Matrices,
}

/// What is added to the product. If its pitch is 0, it is a row of biases and `beta` is 1.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Addend {
    pub beta: Real,
    pub matrices: MatrixBatch,
}

impl LibraryCall {
    /// What the library needs of the sizes, if it can do the step at all.
    pub(super) fn guards(query: &Query<'_>) -> Option<Guards> {
        let epilogue = query.epilogue?;
        let unnamed = vec![BufferId(0); epilogue.buffers.len()];
        let call = LibraryCall::recognise(query.product, epilogue, &unnamed, query.numerics)?;

        let [count, m, n, k] = call.sizes;
        let mut guards = Guards::default();
        guards.at_most(count, LARGEST_BATCH)?;
        guards.at_most(1, k)?;
        [m, n, k].into_iter().try_for_each(|size| guards.at_most(size, LARGEST_SIZE))?;
        for batch in [call.a, call.b, call.out].into_iter().chain(call.addend.map(|addend| addend.matrices)) {
            guards.aligned([batch.offset, batch.layout.pitch, batch.layout.stride], batch.dtype)?;
            guards.at_most(batch.layout.pitch, LARGEST_SIZE)?;
        }
        Some(guards)
    }

    pub(super) fn of(schedule: &Schedule, contraction: &Contraction) -> Option<LibraryCall> {
        let launch = &contraction.epilogue;
        let epilogue = &schedule.kernels[launch.kernel.0];
        LibraryCall::recognise(&contraction.product, epilogue, &launch.buffers, schedule.numerics)
    }

    fn recognise(
        product: &Product,
        epilogue: &Kernel,
        buffers: &[BufferId],
        numerics: Numerics,
    ) -> Option<LibraryCall> {
        let (Kind::Matmul, Encoding::Plain(dtype), [store]) =
            (&product.kind, product.left.encoding, &epilogue.stores[..])
        else {
            return None;
        };
        let out_dtype = epilogue.buffers[store.address.buffer];
        if product.right.encoding != product.left.encoding || store.combine.is_some() {
            return None;
        }
        let reader = Reader { epilogue, skips_rounding: (numerics > Numerics::Exact).then_some(out_dtype) };
        let (activation, sum) = reader.activation(reader.unrounded(store.value, out_dtype));
        let (alpha, added) = reader.sum(sum)?;
        // Its tanh is the hardware's, which has the precision of a half float.
        let is_too_rough = !out_dtype.is_half() && numerics < Numerics::Approximate;
        let widens = dtype.is_half() && out_dtype == DType::F32 && activation.is_none() && added.is_none();
        if (out_dtype != dtype && !widens) || (activation == Some(UnaryOp::GeluTanh) && is_too_rough) {
            return None;
        }

        let accessed = |address: &Address, layout_of: fn(&Layer) -> Option<Matrices>| {
            let layer = product.layout_of(epilogue, address)?;
            let layout = layout_of(&layer).filter(|layout| !layout.is_column_major)?;
            let batch = MatrixBatch {
                buffer: buffers[address.buffer],
                dtype: out_dtype,
                offset: layer.offset,
                layout,
            };
            (epilogue.buffers[address.buffer] == out_dtype).then_some(batch)
        };
        let addend = match added {
            Some((beta, address)) => Some(Addend { beta, matrices: accessed(address, Matrices::of_addend)? }),
            None => None,
        };
        if addend.is_some_and(|addend| addend.matrices.layout.pitch == Dim::ZERO && addend.beta != Real::ONE)
        {
            return None;
        }

        let [a, mut b] = [&product.left, &product.right].map(|load| {
            let layout = Matrices::of(&load.layout)?;
            Some(MatrixBatch { buffer: load.buffer, dtype, offset: load.layout.offset, layout })
        });
        // The right operand is given as `[n, k]`.
        b.as_mut()?.layout.is_column_major ^= true;
        let shape = product.result_shape();
        let [batch @ .., m, n] = &shape[..] else { return None };
        Some(LibraryCall {
            sizes: [Dim::product(batch), *m, *n, product.depth()],
            a: a?,
            b: b?,
            out: accessed(&store.address, Matrices::of)?,
            alpha,
            addend,
            activation,
            allows_tf32: product.allows_tf32 || numerics >= Numerics::Approximate,
        })
    }
}

/// Takes an epilogue apart, from its store back to the sum.
struct Reader<'k> {
    epilogue: &'k Kernel,
    /// The dtype to which a value on the way may be left unrounded.
    skips_rounding: Option<DType>,
}

impl<'k> Reader<'k> {
    fn kind(&self, value: Reg) -> &'k InstrKind {
        &self.epilogue.body[value.0].kind
    }

    /// The `f32` that `value` is, before any rounding to `dtype`.
    fn unrounded(&self, value: Reg, dtype: DType) -> Reg {
        let dtype_of = |value: Reg| self.epilogue.body[value.0].dtype;
        match *self.kind(value) {
            InstrKind::Cast(wide) if dtype_of(value) == dtype && dtype_of(wide) == DType::F32 => wide,
            _ => value,
        }
    }

    /// `value` without a cast to `f32`, or a round trip that may be skipped.
    fn plain(&self, value: Reg) -> Reg {
        match *self.kind(value) {
            InstrKind::Cast(narrow) if self.epilogue.body[value.0].dtype == DType::F32 => {
                self.skips_rounding.map_or(narrow, |dtype| self.unrounded(narrow, dtype))
            }
            _ => value,
        }
    }

    /// The last function, if the library has it, and its operand.
    fn activation(&self, value: Reg) -> (Option<UnaryOp>, Reg) {
        match *self.kind(self.plain(value)) {
            InstrKind::Unary(op @ (UnaryOp::Relu | UnaryOp::GeluTanh), operand) => (Some(op), operand),
            _ => (None, value),
        }
    }

    /// `value` as `alpha` times the tile, and perhaps `beta` times a load.
    fn sum(&self, value: Reg) -> Option<(Real, Option<(Real, &'k Address)>)> {
        let InstrKind::Binary(BinaryOp::Add, first, second) = *self.kind(self.plain(value)) else {
            let (alpha, InstrKind::Tile) = self.scaled(value) else { return None };
            return Some((alpha, None));
        };
        match [self.scaled(first), self.scaled(second)] {
            [(alpha, InstrKind::Tile), (beta, InstrKind::Load(address))]
            | [(beta, InstrKind::Load(address)), (alpha, InstrKind::Tile)] => {
                Some((alpha, Some((beta, address))))
            }
            _ => None,
        }
    }

    /// `value` as a constant times something else. It is never 0, since the library would then lose NaNs.
    fn scaled(&self, value: Reg) -> (Real, &'k InstrKind) {
        let kind = self.kind(self.plain(value));
        if let InstrKind::Binary(BinaryOp::Mul, first, second) = *kind {
            for (factor, other) in [(first, second), (second, first)] {
                if let InstrKind::Const(factor) = self.kind(factor)
                    && factor.dtype() == DType::F32
                    && factor.to_f64().is_normal()
                {
                    return (Real::from(factor.to_f64()), self.kind(self.plain(other)));
                }
            }
        }
        (Real::ONE, kind)
    }
}
