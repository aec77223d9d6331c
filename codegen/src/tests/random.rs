//! Seeded random kernels: any loops, layouts and dtypes, with reductions, scans, gathers and scatters.
//!
//! Only operations with one right answer are used, and floats are summed only when they are small integers.

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tensmith_ir::{BinaryOp, CompareOp, DType, Dim, ReduceOp, Scalar};
use tensmith_schedule::kernel::{Address, Affine, InstrKind, Reg, Store};

use super::operations::{EXACT_UNARY, awkward};
use super::{Case, check, size, unknown};

#[test]
fn random_kernels_agree_with_the_naive_evaluator() {
    let count = std::env::var("TENSMITH_RANDOM_KERNELS").map_or(150, |count| count.parse().unwrap());
    for seed in 0..count {
        let case = Generator::case(seed);
        println!("seed {seed}\n{}", case.kernel);
        check(&case);
    }
}

pub(super) struct Generator {
    random: ChaCha8Rng,
    case: Case,
    dtypes: &'static [DType],
    /// The order of the loops in most buffers, innermost first.
    order: Vec<usize>,
}

impl Generator {
    pub fn case(seed: u64) -> Case {
        use DType::*;
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (parallel, serial) = (random.random_range(1..=3), *[0, 0, 1, 1, 2].choose(&mut random).unwrap());
        let mut order: Vec<usize> = (0..parallel + serial).rev().collect();
        if random.random_bool(0.4) {
            order.rotate_left(serial);
        }
        let mut extents = vec![1; order.len()];
        for (depth, &position) in order.iter().enumerate() {
            let choices: &[i64] =
                [&[1, 7, 16, 33, 70, 131, 290][..], &[1, 2, 3, 5, 9], &[1, 2, 3], &[1, 2]][depth.min(3)];
            extents[position] =
                if random.random_bool(0.02) { 0 } else { *choices.choose(&mut random).unwrap() };
        }
        let dtypes =
            [&[F32][..], &[F32, F32, I32, F16, BF16, U8, I8, I16, U16, U32], DType::ALL][seed as usize % 3];
        let mut generator = Generator { random, case: Case::new(&[], &[]), dtypes, order };
        let extents: Vec<Dim> = extents.into_iter().map(|extent| generator.dim(extent)).collect();
        generator.case = Case::new(&extents[..parallel], &extents[parallel..]);
        generator.leaf();
        for _ in 0..generator.random.random_range(2..30) {
            generator.instr();
        }
        for _ in 0..generator.random.random_range(1..4) {
            generator.store();
        }
        generator.case
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    fn dim(&mut self, value: i64) -> Dim {
        if self.random.random_bool(0.3) { unknown(value) } else { value.into() }
    }

    /// A layout whose elements are `gap` apart or more, and distinct along the loops that `varies` picks.
    fn layout(&mut self, gap: i64, varies: &dyn Fn(&mut Self, usize) -> bool) -> Affine {
        let extents: Vec<i64> = self.case.kernel.extents().map(size).collect();
        let mut order = self.order.clone();
        if self.random.random_bool(0.2) {
            order.shuffle(&mut self.random);
        }
        let (mut strides, mut offset, mut stride) =
            (vec![Dim::ZERO; extents.len()], self.pick(&[0, 0, 3]), gap);
        for position in order {
            if varies(self, position) {
                let is_reversed = self.random.random_bool(0.05);
                offset += if is_reversed { stride * (extents[position] - 1).max(0) } else { 0 };
                strides[position] = if is_reversed {
                    self.dim(-stride)
                } else if stride == 1 {
                    Dim::ONE
                } else {
                    self.dim(stride)
                };
                stride = stride * extents[position].max(1) + self.pick(&[0, 0, 1]);
            }
        }
        Affine { strides, offset: self.dim(offset) }
    }

    fn broadcast_layout(&mut self) -> Affine {
        self.layout(1, &|this, _| this.random.random_bool(0.8))
    }

    fn filled(&mut self, dtype: DType, affine: Affine, spare: i64) -> Address {
        let (awkward, random) = (awkward(dtype), &mut self.random);
        self.case.buffer(dtype, affine, spare, &mut |_| match random.random_bool(0.03) {
            true => *awkward.choose(random).unwrap(),
            false => Scalar::from_f64(dtype, random.random_range(-90.0..90.0)),
        })
    }

    fn checked_index(&mut self, length: i64) -> Reg {
        let (layout, random) = (self.layout(1, &|this, _| this.random.random_bool(0.5)), &mut self.random);
        let index = self.case.load(DType::I64, layout, &mut |_| {
            Scalar::from_int(DType::I64, random.random_range(-length..length).into())
        });
        let size = self.dim(length);
        self.case.push(DType::I64, InstrKind::CheckedIndex { index, size })
    }

    fn leaf(&mut self) -> Reg {
        let (dtype, layout) = (self.pick(self.dtypes), self.broadcast_layout());
        match self.random.random_range(0..14) {
            0 => self.case.push(DType::I64, InstrKind::Index(layout)),
            1 => {
                let value = self.pick(&awkward(dtype));
                self.case.constant(value)
            }
            2 => {
                let address =
                    Address { indirect: Some(self.checked_index(5)), ..self.filled(dtype, layout, 4) };
                self.case.push(dtype, InstrKind::Load(address))
            }
            3 if self.case.kernel.serial.is_empty() => {
                let count: i64 = self.case.kernel.extents().map(size).product();
                self.case.tile =
                    (0..count).map(|at| Scalar::from_int(DType::F32, (at * 7 % 101).into())).collect();
                self.case.push(DType::F32, InstrKind::Tile)
            }
            _ => {
                let address = self.filled(dtype, layout, 0);
                self.case.push(dtype, InstrKind::Load(address))
            }
        }
    }

    /// An earlier value, often a recent one, as `dtype`.
    fn operand(&mut self, dtype: DType) -> Reg {
        let count = self.case.kernel.body.len();
        let value = match self.random.random_range(0..5) {
            0 => self.leaf(),
            1 => Reg(self.random.random_range(0..count)),
            _ => Reg(self.random.random_range(count.saturating_sub(3)..count)),
        };
        if self.case.dtype(value) == dtype { value } else { self.case.cast(value, dtype) }
    }

    fn instr(&mut self) -> Reg {
        let stored = self.pick(self.dtypes);
        let dtype = stored.widened();
        let a = self.operand(dtype);
        match self.random.random_range(0..10) {
            0 => {
                let op = self.pick(
                    &EXACT_UNARY.into_iter().filter(|op| op.domain().contains(dtype)).collect::<Vec<_>>(),
                );
                self.case.unary(op, a)
            }
            1 => {
                let comparison = InstrKind::Compare(self.pick(CompareOp::ALL), a, self.operand(dtype));
                let select = InstrKind::Select(
                    self.case.push(DType::Bool, comparison),
                    self.operand(stored),
                    self.operand(stored),
                );
                self.case.push(stored, select)
            }
            2 | 3 => self.total(a),
            _ => {
                use BinaryOp::*;
                let ops = [Add, Add, Sub, Mul, Mul, Div, Max, Min, And, Or, Xor, Shl, Shr];
                let op =
                    self.pick(&ops.into_iter().filter(|op| op.domain().contains(dtype)).collect::<Vec<_>>());
                let b = self.operand(dtype);
                self.case.binary(op, a, b)
            }
        }
    }

    fn total(&mut self, mut x: Reg) -> Reg {
        let dtype = self.case.dtype(x);
        let op = match dtype {
            DType::Bool => self.pick(&[ReduceOp::Max, ReduceOp::Min]),
            DType::F32 | DType::F64 => self.pick(&[ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min]),
            _ => self.pick(ReduceOp::ALL),
        };
        if dtype.is_float() && op == ReduceOp::Sum {
            let small = self.case.cast(x, DType::I8);
            x = self.case.cast(small, dtype);
        } else if dtype.is_float() {
            // This leaves one kind of zero.
            let zero = self.case.constant(Scalar::from_int(dtype, 0));
            x = self.case.binary(BinaryOp::Add, x, zero);
        }
        let kind =
            if self.random.random_bool(0.2) { InstrKind::Scan(op, x) } else { InstrKind::Reduce(op, x) };
        self.case.push(dtype, kind)
    }

    fn store(&mut self) {
        let dtype = self.pick(self.dtypes);
        let value = self.operand(dtype);
        let parallel = self.case.kernel.parallel.len();
        let (varies, indirect) = match self.random.random_range(0..8) {
            0 => (parallel, Some(self.checked_index(4))),
            1 | 2 => (parallel, None),
            _ => (usize::MAX, None),
        };
        let layout = self.layout(if indirect.is_some() { 4 } else { 1 }, &|_, position| position < varies);
        let address =
            Address { indirect, ..self.filled(dtype, layout, if indirect.is_some() { 3 } else { 0 }) };
        let op = self.pick(ReduceOp::ALL);
        let combine = (self.random.random_bool(0.2) && op.domain().contains(dtype)).then_some(op);
        self.case.kernel.stores.push(Store { address, value, combine, is_sorted: false });
    }
}
