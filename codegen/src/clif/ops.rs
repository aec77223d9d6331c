//! One lane operation in Cranelift IR, on a scalar or on four lanes.
//!
//! Invariant: both widths give the same bits, so it does not matter which lanes fall in a tail.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, I8, I8X16, I16, I32, I32X4, I64, I64X2};
use cranelift_codegen::ir::{
    AbiParam, Block, ConstantData, Endianness, InstBuilder, MemFlagsData, Signature, Type, Value,
};

use super::{Emitter, PLAIN};
use crate::lane::{Bin, Cmp, MultiplyAdd, Node, Op, Program, Shift, Storage, Ty, Un, Val, half};
use crate::plan::Width;

pub(super) const LANES: i64 = 4;

pub(super) fn machine_type(ty: Ty, width: Width) -> Type {
    let scalar = match ty {
        Ty::F32 => F32,
        Ty::F64 => F64,
        Ty::I32 => I32,
        Ty::I64 => I64,
    };
    if width == Width::Vector { scalar.by(LANES as u32).unwrap_or(scalar) } else { scalar }
}

impl Emitter<'_> {
    /// The value of `node`. `Load` and `Store` are given the address of their element, and a store
    /// gives what it stored.
    pub(super) fn operation(&mut self, node: &Node, operands: &[Value], width: Width) -> Value {
        let ty = machine_type(node.ty, width);
        match (node.op, operands) {
            (Op::Const(bits), _) => self.constant(ty, bits),
            (Op::Field(offset), &[pointer]) => {
                self.builder.ins().load(I64, MemFlagsData::trusted().with_readonly(), pointer, offset)
            }
            (Op::Load(storage) | Op::LoadAt(storage) | Op::Reload(storage), &[address]) => {
                self.load(storage, address, width)
            }
            (Op::Store(storage) | Op::StoreAt(storage), &[address, value]) => {
                self.store(storage, address, value)
            }
            (Op::LoadEvery(step), &[address]) => self.load_every(step.into(), node.ty, address, width),
            (Op::LoadOfPair(side), &[pair]) => {
                let address = self.builder.ins().iadd_imm_s(pair, 4 * i64::from(side));
                self.load_every(2, node.ty, address, width)
            }
            (Op::Interleave, &[address, ref values @ ..]) => self.interleave(address, values, width),
            (Op::CheckIndex(instr), &[index, size]) => self.check_index(instr, index, size),
            (Op::CheckDivisor(instr), &[divisor]) => self.check_divisor(instr, divisor),
            (Op::Fold(total, op) | Op::Scan(total, op), &[value]) => self.fold(total, op, value),
            (Op::Un(op), &[x]) => self.unary(op, x, ty, width),
            (Op::Bin(op), &[a, b]) => self.binary(op, a, b),
            (Op::Cmp(op), &[a, b]) => {
                let truth = self.compare(op, a, b);
                if ty.is_vector() { truth } else { self.builder.ins().bmask(I32, truth) }
            }
            (Op::Fma, &[a, b, c]) => self.builder.ins().fma(a, b, c),
            (Op::Fnma, &[a, b, c]) => {
                let negated = self.builder.ins().fneg(a);
                self.builder.ins().fma(negated, b, c)
            }
            (Op::Select, &[mask, a, b]) if ty.is_vector() => self.choose(mask, a, b),
            (Op::Select, &[mask, a, b]) => {
                // Choosing between floats would be a branch on x86.
                let [a, b] = [a, b].map(|x| self.bitcast(ty.as_int(), x));
                let chosen = self.choose(mask, a, b);
                self.bitcast(ty, chosen)
            }
            (Op::CallIf(name), &[mask, otherwise, ref arguments @ ..]) => {
                self.call_if(name, mask, otherwise, arguments)
            }
            _ => unreachable!("{node:?} is supplied by its loop"),
        }
    }

    pub(super) fn type_of(&self, value: Value) -> Type {
        self.builder.func.dfg.value_type(value)
    }

    pub(super) fn constant(&mut self, ty: Type, bits: u64) -> Value {
        match ty {
            F32 => self.builder.ins().f32const(f32::from_bits(bits as u32)),
            F64 => self.builder.ins().f64const(f64::from_bits(bits)),
            I32 | I64 => self.builder.ins().iconst(ty, bits as i64),
            _ => {
                let bytes = (bits as u32).to_le_bytes().repeat(LANES as usize);
                let constant = self.builder.func.dfg.constants.insert(ConstantData::from(bytes));
                self.builder.ins().vconst(ty, constant)
            }
        }
    }

    pub(super) fn bitcast(&mut self, ty: Type, x: Value) -> Value {
        if self.type_of(x) == ty {
            return x;
        }
        let flags = MemFlagsData::new();
        self.builder.ins().bitcast(
            ty,
            if ty.is_vector() { flags.with_endianness(Endianness::Little) } else { flags },
            x,
        )
    }

    fn choose(&mut self, truth: Value, a: Value, b: Value) -> Value {
        let ty = self.type_of(a);
        if !ty.is_vector() {
            return self.builder.ins().select(truth, a, b);
        }
        let mask = self.bitcast(ty, truth);
        self.builder.ins().bitselect(mask, a, b)
    }

    pub(super) fn load(&mut self, storage: Storage, address: Value, width: Width) -> Value {
        let ins = self.builder.ins();
        match (storage, width) {
            (Storage::Whole(ty), Width::Scalar) => ins.load(machine_type(ty, width), PLAIN, address, 0),
            (Storage::Whole(ty), Width::Vector) => {
                // Cranelift would merge a load of the right type into SSE's `cmpps`, which faults on
                // an address that is not aligned. It merges none through a bitcast.
                let bytes = ins.load(I8X16, PLAIN, address, 0);
                self.bitcast(machine_type(ty, width), bytes)
            }
            (Storage::U8, Width::Scalar) => ins.uload8(I32, PLAIN, address, 0),
            (Storage::I8, Width::Scalar) => ins.sload8(I32, PLAIN, address, 0),
            (Storage::U16, Width::Scalar) => ins.uload16(I32, PLAIN, address, 0),
            (Storage::I16, Width::Scalar) => ins.sload16(I32, PLAIN, address, 0),
            (Storage::U16, Width::Vector) => ins.uload16x4(PLAIN, address, 0),
            (Storage::I16, Width::Vector) => ins.sload16x4(PLAIN, address, 0),
            (Storage::U8 | Storage::I8, Width::Vector) => {
                let word = ins.load(I32, PLAIN, address, 0);
                let vector = self.builder.ins().scalar_to_vector(I32X4, word);
                let bytes = self.bitcast(I8X16, vector);
                let mut widen = |x| {
                    if storage == Storage::U8 {
                        self.builder.ins().uwiden_low(x)
                    } else {
                        self.builder.ins().swiden_low(x)
                    }
                };
                let halves = widen(bytes);
                widen(halves)
            }
        }
    }

    pub(super) fn store(&mut self, storage: Storage, address: Value, value: Value) -> Value {
        let size = storage.bytes();
        let stored = match size {
            4.. => value,
            _ if !self.type_of(value).is_vector() => {
                self.builder.ins().ireduce(if size == 1 { I8 } else { I16 }, value)
            }
            _ => {
                let low_bytes = self.shuffle(value, value, &|byte| (byte / size * 4 + byte % size) % 16);
                let words = self.bitcast(if size == 1 { I32X4 } else { I64X2 }, low_bytes);
                self.builder.ins().extractlane(words, 0)
            }
        };
        self.builder.ins().store(PLAIN, stored, address, 0);
        value
    }

    /// The vector whose each byte is the byte of `a` and then `b` that `source` names.
    pub(super) fn shuffle(&mut self, a: Value, b: Value, source: &dyn Fn(usize) -> usize) -> Value {
        let bytes: Vec<u8> = (0..16).map(|byte| source(byte) as u8).collect();
        let mask = self.builder.func.dfg.immediates.push(ConstantData::from(bytes));
        let [a, b] = [a, b].map(|x| self.bitcast(I8X16, x));
        self.builder.ins().shuffle(a, b, mask)
    }

    fn check_index(&mut self, instr: usize, index: Value, size: Value) -> Value {
        // Most indices count from the start, and take one comparison.
        let [other, after] = [(); 2].map(|()| self.new_block());
        let position = self.new_parameter(after, I64);
        let is_plain = self.builder.ins().icmp(IntCC::UnsignedLessThan, index, size);
        self.builder.ins().brif(is_plain, after, &[index.into()], other, &[]);
        self.builder.func.layout.set_cold(other);
        self.enter(other);
        let from_end = self.builder.ins().iadd(index, size);
        let inside = self.builder.ins().icmp(IntCC::UnsignedLessThan, from_end, size);
        let fields = [self.builder.ins().iconst(I64, instr as i64), index, size].map(Into::into);
        let fault = self.fault_block();
        self.builder.ins().brif(inside, after, &[from_end.into()], fault, &fields);
        self.enter(after);
        position
    }

    /// The block that ends the call with a [`crate::FailedCheck`] of the fields that it is passed.
    fn fault_block(&mut self) -> Block {
        if let Some(block) = self.fault {
            return block;
        }
        let block = self.new_block();
        for _field in 0..3 {
            self.new_parameter(block, I64);
        }
        self.builder.func.layout.set_cold(block);
        *self.fault.insert(block)
    }

    fn check_divisor(&mut self, instr: usize, divisor: Value) -> Value {
        let fields = [instr as i64, 0, 0].map(|field| self.builder.ins().iconst(I64, field).into());
        let (fault, next) = (self.fault_block(), self.new_block());
        self.builder.ins().brif(divisor, next, &[], fault, &fields);
        self.enter(next);
        divisor
    }

    /// Combines a scalar into a total, and gives the new total.
    pub(super) fn fold(&mut self, total: usize, op: Bin, value: Value) -> Value {
        let variable = self.totals[&total];
        let so_far = self.read(variable);
        let value = if self.type_of(so_far) == self.type_of(value) {
            value
        } else {
            self.builder.ins().fpromote(F64, value)
        };
        let total = self.binary(op, so_far, value);
        self.assign(variable, total);
        total
    }

    fn call_if(&mut self, name: &str, mask: Value, otherwise: Value, arguments: &[Value]) -> Value {
        let mut signature = Signature::new(self.builder.func.signature.call_conv);
        signature.params.extend(arguments.iter().map(|_| AbiParam::new(F64)));
        signature.returns.push(AbiParam::new(F64));
        let callee = self.callee(name, signature);
        let [call, after] = [(); 2].map(|()| self.new_block());
        let result = self.new_parameter(after, F64);
        self.builder.ins().brif(mask, call, &[], after, &[otherwise.into()]);
        self.enter(call);
        let call = self.builder.ins().call(callee, arguments);
        let value = self.builder.func.dfg.inst_results(call)[0];
        self.builder.ins().jump(after, &[value.into()]);
        self.enter(after);
        result
    }

    fn unary(&mut self, op: Un, x: Value, ty: Type, width: Width) -> Value {
        let ins = self.builder.ins();
        match op {
            Un::Sqrt => ins.sqrt(x),
            Un::Floor => ins.floor(x),
            Un::Ceil => ins.ceil(x),
            Un::Trunc => ins.trunc(x),
            Un::Nearest => ins.nearest(x),
            Un::Bitcast => self.bitcast(ty, x),
            Un::Resize if ty == F64 => ins.fpromote(ty, x),
            Un::Resize if ty == F32 => ins.fdemote(ty, x),
            Un::Resize if ty == I64 => ins.sextend(ty, x),
            Un::Resize => ins.ireduce(ty, x),
            Un::ZeroExtend => ins.uextend(ty, x),
            Un::FromSigned => ins.fcvt_from_sint(ty, x),
            Un::FromUnsigned => ins.fcvt_from_uint(ty, x),
            Un::ToInt | Un::ToSignedSaturating => ins.fcvt_to_sint_sat(ty, x),
            Un::ToUnsignedSaturating => ins.fcvt_to_uint_sat(ty, x),
            Un::FromHalf => self.expand(half::from_f16, Ty::I32, x, width),
            Un::ToHalf => self.expand(half::to_f16, Ty::F32, x, width),
            Un::Shift(shift, count) => {
                let count = ins.iconst(I32, i64::from(count));
                self.binary(Bin::Shift(shift), x, count)
            }
        }
    }

    /// Emits a function of one value that is written as a lane program.
    fn expand(&mut self, function: fn(Val) -> Val, ty: Ty, x: Value, width: Width) -> Value {
        let program = Program::new(MultiplyAdd::Separate);
        let result = function(program.given(ty)).id;
        let mut values = vec![x];
        for node in &program.nodes()[1..] {
            let operands: Vec<Value> = node.args.iter().map(|&arg| values[arg]).collect();
            values.push(self.operation(node, &operands, width));
        }
        values[result]
    }

    pub(super) fn binary(&mut self, op: Bin, a: Value, b: Value) -> Value {
        if self.type_of(a).lane_type().is_float() {
            return self.float_binary(op, a, b);
        }
        let ins = self.builder.ins();
        match op {
            Bin::Add => ins.iadd(a, b),
            Bin::Sub => ins.isub(a, b),
            Bin::Mul => ins.imul(a, b),
            Bin::Div => ins.sdiv(a, b),
            Bin::Rem => ins.srem(a, b),
            Bin::DivUnsigned => ins.udiv(a, b),
            Bin::RemUnsigned => ins.urem(a, b),
            Bin::And => ins.band(a, b),
            Bin::Or => ins.bor(a, b),
            Bin::Xor => ins.bxor(a, b),
            Bin::Max | Bin::Greatest => ins.smax(a, b),
            Bin::Min | Bin::Least => ins.smin(a, b),
            Bin::MaxUnsigned => ins.umax(a, b),
            Bin::MinUnsigned => ins.umin(a, b),
            Bin::Shift(Shift::Left) => ins.ishl(a, b),
            Bin::Shift(Shift::RightSigned) => ins.sshr(a, b),
            Bin::Shift(Shift::RightUnsigned) => ins.ushr(a, b),
        }
    }

    fn float_binary(&mut self, op: Bin, a: Value, b: Value) -> Value {
        let ins = self.builder.ins();
        match op {
            Bin::Add => ins.fadd(a, b),
            Bin::Sub => ins.fsub(a, b),
            Bin::Mul => ins.fmul(a, b),
            Bin::Div => ins.fdiv(a, b),
            // x86 has one instruction for each of these two shapes, and many for `fmax` and `fmin`.
            Bin::Max | Bin::Min => {
                let truth =
                    if op == Bin::Max { self.compare(Cmp::Lt, b, a) } else { self.compare(Cmp::Lt, a, b) };
                self.choose(truth, a, b)
            }
            Bin::Greatest | Bin::Least => {
                let ty = self.type_of(a);
                let unless_b_is_nan =
                    self.float_binary(if op == Bin::Greatest { Bin::Max } else { Bin::Min }, b, a);
                let truth = self.compare(Cmp::Unordered, b, b);
                let mask = if ty.is_vector() { truth } else { self.builder.ins().bmask(ty.as_int(), truth) };
                let mask = self.bitcast(ty, mask);
                self.builder.ins().bor(unless_b_is_nan, mask)
            }
            _ => unreachable!("{op:?} is for integers"),
        }
    }

    fn compare(&mut self, op: Cmp, a: Value, b: Value) -> Value {
        if !self.type_of(a).lane_type().is_float() {
            return self.builder.ins().icmp(
                if op == Cmp::Eq { IntCC::Equal } else { IntCC::SignedLessThan },
                a,
                b,
            );
        }
        let condition = match op {
            Cmp::Eq => FloatCC::Equal,
            Cmp::Lt => FloatCC::LessThan,
            Cmp::Le => FloatCC::LessThanOrEqual,
            Cmp::Unordered => FloatCC::Unordered,
        };
        self.builder.ins().fcmp(condition, a, b)
    }
}
