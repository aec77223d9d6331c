//! Transposes a matrix of 32-bit elements in squares of AVX registers.
//!
//! The function is `extern "sysv64" fn(from, from_stride, to, to_stride, rows, columns)`, with strides in bytes.
//!
//! Invariant: it has at least [`SIDE`] rows and columns. A last square that would stick out is moved back, and
//! overlaps the one before.

use iced_x86::Code::*;
use iced_x86::Register::{R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI, XMM0, YMM0};
use iced_x86::{MemoryOperand, Register};

use super::assemble::{Arg, Assembler};
use crate::plan::Direction;

pub(crate) const SIDE: i32 = 8;
/// The elements in each half of a register.
const HALF: u32 = 4;
const ELEMENT_BYTES: u32 = 4;

// The arguments, in the order of the System V convention. The last two become where the last square starts.
const FROM: [Register; 2] = [RDI, RSI];
const TO: [Register; 2] = [RDX, RCX];
const LAST_ROW: Register = R8;
const LAST_COLUMN: Register = R9;
const ROW: Register = R10;
const COLUMN: Register = R11;
const LINE: Register = RAX;

pub(super) fn emit(direction: Direction) -> Assembler {
    let mut asm = Assembler::default();
    for last in [LAST_ROW, LAST_COLUMN] {
        asm.emit(Sub_rm64_imm32, &[last.into(), SIDE.into()]);
    }
    // The inner loop runs along the lines of memory, since the tile is in the first cache anyway.
    let (outer, inner) = match direction {
        Direction::In => ([ROW, LAST_ROW], [COLUMN, LAST_COLUMN]),
        Direction::Out => ([COLUMN, LAST_COLUMN], [ROW, LAST_ROW]),
    };
    each_square(&mut asm, outer, &|asm| each_square(asm, inner, &square));
    asm.emit(VEX_Vzeroupper, &[]);
    asm.emit(Retnq, &[]);
    asm
}

fn each_square(asm: &mut Assembler, [counter, last]: [Register; 2], body: &dyn Fn(&mut Assembler)) {
    asm.emit(Xor_r64_rm64, &[counter.into(), counter.into()]);
    let (again, done) = (asm.label_here(), asm.label());
    body(asm);
    asm.emit(Cmp_r64_rm64, &[counter.into(), last.into()]);
    asm.jump(Jge_rel32_64, done);
    asm.emit(Add_rm64_imm32, &[counter.into(), SIDE.into()]);
    asm.emit(Cmp_r64_rm64, &[counter.into(), last.into()]);
    asm.emit(Cmovg_r64_rm64, &[counter.into(), last.into()]);
    asm.jump(Jmp_rel32_64, again);
    asm.place(done);
}

/// The lower rows are loaded into the registers' upper halves, so no shuffle has to cross them.
fn square(asm: &mut Assembler) {
    let vector = |number: u32| Arg::from(YMM0 + number);
    point_at(asm, FROM, ROW, COLUMN);
    for row in 0..2 * HALF {
        for side in 0..2 {
            let number = side * HALF + row % HALF;
            let memory = MemoryOperand::with_base_displ(LINE, (side * HALF * ELEMENT_BYTES).into()).into();
            if row < HALF {
                asm.emit(VEX_Vmovups_xmm_xmmm128, &[(XMM0 + number).into(), memory]);
            } else {
                let operands = [vector(number), vector(number), memory, 1.into()];
                asm.emit(VEX_Vinsertf128_ymm_ymm_xmmm128_imm8, &operands);
            }
        }
        asm.emit(Add_r64_rm64, &[LINE.into(), FROM[1].into()]);
    }

    point_at(asm, TO, COLUMN, ROW);
    let [upper, lower, column] = [0, 1, 2].map(|spare| vector(2 * HALF + spare));
    for side in 0..2 {
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| vector(side * HALF + row));
        for pair_up in [VEX_Vunpcklps_ymm_ymm_ymmm256, VEX_Vunpckhps_ymm_ymm_ymmm256] {
            asm.emit(pair_up, &[upper, a, b]);
            asm.emit(pair_up, &[lower, c, d]);
            for join in [VEX_Vunpcklpd_ymm_ymm_ymmm256, VEX_Vunpckhpd_ymm_ymm_ymmm256] {
                asm.emit(join, &[column, upper, lower]);
                asm.emit(VEX_Vmovups_ymmm256_ymm, &[MemoryOperand::with_base(LINE).into(), column]);
                asm.emit(Add_r64_rm64, &[LINE.into(), TO[1].into()]);
            }
        }
    }
}

fn point_at(asm: &mut Assembler, [first, stride]: [Register; 2], line: Register, element: Register) {
    asm.emit(Mov_r64_rm64, &[LINE.into(), line.into()]);
    asm.emit(Imul_r64_rm64, &[LINE.into(), stride.into()]);
    asm.emit(Add_r64_rm64, &[LINE.into(), first.into()]);
    let address = MemoryOperand::with_base_index_scale(LINE, element, ELEMENT_BYTES);
    asm.emit(Lea_r64_m, &[LINE.into(), address.into()]);
}
