//! Compiled kernels against a naive evaluator, under every instruction set that the host has.

mod listings;
mod math;
mod naive;
mod operations;
mod random;
mod run;
mod shapes;

use tensmith_ir::{BinaryOp, DType, Dim, ReduceOp, Scalar, UnaryOp};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, Affine, Instr, InstrKind, Reg, Store};

use crate::{Module, host_isas};
use run::Split;

/// The elements of each buffer.
type Memory = Vec<Vec<Scalar>>;

/// A kernel under construction, with what it is to run on.
#[derive(Clone)]
struct Case {
    kernel: Kernel,
    memory: Memory,
    /// The library's result, row-major, if the kernel is an epilogue.
    tile: Vec<Scalar>,
}

/// A dim that is not a constant, and that [`size`] reads as `value`.
fn unknown(value: i64) -> Dim {
    Dim::named(&value.to_string())
}

fn size(dim: Dim) -> i64 {
    dim.as_const().unwrap_or_else(|| dim.as_symbol().unwrap().name().parse().unwrap())
}

fn affine(strides: &[i64]) -> Affine {
    Affine { strides: strides.iter().map(|&stride| stride.into()).collect(), offset: Dim::ZERO }
}

impl Case {
    fn new(parallel: &[Dim], serial: &[Dim]) -> Case {
        let kernel = Kernel {
            parallel: parallel.to_vec(),
            serial: serial.to_vec(),
            buffers: Vec::new(),
            body: Vec::new(),
            stores: Vec::new(),
        };
        Case { kernel, memory: Vec::new(), tile: Vec::new() }
    }

    fn dtype(&self, value: Reg) -> DType {
        self.kernel.body[value.0].dtype
    }

    fn push(&mut self, dtype: DType, kind: InstrKind) -> Reg {
        self.kernel.body.push(Instr { dtype, kind });
        Reg(self.kernel.body.len() - 1)
    }

    fn constant(&mut self, value: Scalar) -> Reg {
        self.push(value.dtype(), InstrKind::Const(value))
    }

    fn unary(&mut self, op: UnaryOp, x: Reg) -> Reg {
        self.push(self.dtype(x), InstrKind::Unary(op, x))
    }

    fn binary(&mut self, op: BinaryOp, a: Reg, b: Reg) -> Reg {
        self.push(self.dtype(a), InstrKind::Binary(op, a, b))
    }

    fn cast(&mut self, x: Reg, dtype: DType) -> Reg {
        self.push(dtype, InstrKind::Cast(x))
    }

    fn reduce(&mut self, op: ReduceOp, x: Reg) -> Reg {
        self.push(self.dtype(x), InstrKind::Reduce(op, x))
    }

    /// The address of a new buffer that ends at the last element that `affine` reaches, and `spare` more.
    fn buffer(
        &mut self,
        dtype: DType,
        affine: Affine,
        spare: i64,
        element: &mut dyn FnMut(usize) -> Scalar,
    ) -> Address {
        let reaches: Vec<(i64, i64)> = self
            .kernel
            .extents()
            .zip(&affine.strides)
            .map(|(extent, &stride)| ((size(extent) - 1) * size(stride), size(stride)))
            .collect();
        let is_empty = reaches.iter().any(|&(reach, stride)| stride != 0 && reach == -stride);
        let length =
            size(affine.offset) + reaches.iter().map(|&(reach, _)| reach.max(0)).sum::<i64>() + 1 + spare;
        self.memory.push((0..if is_empty { 0 } else { length as usize }).map(element).collect());
        self.kernel.buffers.push(dtype);
        Address { buffer: self.memory.len() - 1, affine, indirect: None }
    }

    fn load(&mut self, dtype: DType, affine: Affine, element: &mut dyn FnMut(usize) -> Scalar) -> Reg {
        let address = self.buffer(dtype, affine, 0, element);
        self.push(dtype, InstrKind::Load(address))
    }

    fn load_f32(&mut self, strides: &[i64], element: impl Fn(usize) -> f64) -> Reg {
        self.load(DType::F32, affine(strides), &mut |at| Scalar::from_f64(DType::F32, element(at)))
    }

    /// Stores to a new buffer, whose other elements must stay as they are.
    fn store(&mut self, value: Reg, affine: Affine) {
        let dtype = self.dtype(value);
        let address = self.buffer(dtype, affine, 0, &mut |_| Scalar::from_int(dtype, 77));
        self.kernel.stores.push(Store { address, value, combine: None, is_sorted: false });
    }
}

fn same(a: Scalar, b: Scalar) -> bool {
    a == b || a.to_f64().is_nan() && b.to_f64().is_nan()
}

/// Checks that the kernel gives exactly what the naive evaluator does.
#[track_caller]
fn check(case: &Case) {
    check_with(case, &|_, actual, expected| same(actual, expected));
}

/// Checks each element of each buffer with `agrees`, and that the way of splitting changes no bit.
#[track_caller]
fn check_with(case: &Case, agrees: &dyn Fn(usize, Scalar, Scalar) -> bool) {
    let expected = naive::evaluate(case);
    for isa in host_isas() {
        let module = Module::compile(std::slice::from_ref(&case.kernel), isa, 1)
            .unwrap_or_else(|error| panic!("{error}\n{}", case.kernel));
        let [whole, pieces] =
            [Split::Whole, Split::Pieces].map(|split| run::run(&module.kernels()[0], case, split));
        let (Ok(whole), Ok(pieces), Ok(expected)) = (&whole, &pieces, &expected) else {
            let errors = [&whole, &pieces].map(|result| result.as_ref().err());
            assert_eq!(errors, [expected.as_ref().err(); 2], "under {isa:?}\n{}", case.kernel);
            continue;
        };
        for (buffer, expected) in expected.iter().enumerate() {
            for (at, &expected) in expected.iter().enumerate() {
                let (whole, pieces) = (whole[buffer][at], pieces[buffer][at]);
                assert!(
                    agrees(buffer, whole, expected) && same(whole, pieces),
                    "b{buffer}[{at}] is {whole:?} (in pieces {pieces:?}), not {expected:?}, under {isa:?}\n{}",
                    case.kernel
                );
            }
        }
    }
}
