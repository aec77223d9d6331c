//! Lays out a wide loop: its stack frame, its loop over records, and its loops over lanes.
//!
//! Invariant: the stack holds whole vectors, aligned: the staging slot, the tail mask, each input that
//! is a value, and then spills. The last vector registers are pinned for the whole call.

use std::cmp::Reverse;

use iced_x86::Code::*;
use iced_x86::Register::{
    R8, R9, R9D, R9L, R9W, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP,
};
use iced_x86::{MemoryOperand, Register};
use tensmith_ir::{Arrange, distinct};

use super::assemble::{Arg, Assembler};
use super::memory::{LOAD, STORE, TAIL};
use super::select::{self, Extent};
use super::step::{Elements, Value, WideStep, pressure};
use super::{Extension, LaneSize, WideLoop, allocate, input_offset, record_bytes, result_offset};
use crate::lane::Op;
use crate::plan::{Caching, LaneStage};

// The arguments, in the order of the System V convention.
const RECORD: Register = RDI;
const LAST_RECORD: Register = RSI;
const START: Register = RDX;
const END: Register = RCX;
pub(super) const LANE: Register = RAX;
/// Its low half.
pub(super) const NARROW_LANE: Register = Register::EAX;
/// The bound of a loop, or the counter of a tail's copy.
const LIMIT: Register = R10;
/// A pointer that has no register of its own.
const BORROWED: Register = R11;
/// The lane's position in bytes, where no address can scale it so. A tail's copy uses it too.
const SCALED_LANE: Register = R9;
/// The registers of the first pointers. All but the first must be saved.
const POINTERS: [Register; 6] = [R8, RBX, R12, R13, R14, R15];

pub(super) const STAGING_SLOT: usize = 0;
const TAIL_MASK_SLOT: usize = 1;

/// How many vectors the loops over lanes take at a time. Each runs what the one before it left.
const COPIES: [usize; 3] = [4, 2, 1];
/// Copies of a body are made only while their instructions stay under this count.
const MOST_STEPS: usize = 400;
/// Registers for operands that pass through on their way from memory.
const SPARE_REGISTERS: usize = 1;
/// One instruction can need this many registers.
const LEAST_REGISTERS: usize = 4;
const PAGE_BYTES: usize = 4096;

pub(super) struct Function<'s> {
    pub asm: Assembler,
    pub extension: Extension,
    /// The value in each pinned register, counting down from the last.
    pub pinned: Vec<Value>,
    /// How many stack slots are needed.
    pub slots: usize,
    wide: &'s WideLoop,
    /// The positions of the inputs that are pointers, and of those that are values. One may be both.
    pointers: Vec<usize>,
    uniforms: Vec<usize>,
}

pub(super) fn emit(wide: &WideLoop) -> Assembler {
    let (stage, extension) = (&wide.stage, wide.extension);
    let single = select::body(wide, Extent::Copies(1));
    let folds = stage.folds().len();
    let locals = pressure(&single);
    // Hiding latency is worth more than avoiding spills, up to about as many as there are registers.
    let fits = |copies: usize| {
        copies * (locals + 4 * folds) <= 2 * extension.registers() && copies * single.len() <= MOST_STEPS
    };
    let copies = COPIES.into_iter().find(|&copies| fits(copies)).unwrap_or(1);

    let mut pinned: Vec<Value> =
        (0..folds * copies).map(|at| Value::Partial { fold: at / copies, copy: at % copies }).collect();
    let unpinned = (copies * locals + SPARE_REGISTERS).max(LEAST_REGISTERS);
    pinned.extend(
        invariants_by_use(&single)
            .into_iter()
            .take(extension.registers().saturating_sub(unpinned + pinned.len())),
    );

    let (pointers, uniforms) = inputs_by_role(stage);
    let mut function =
        Function { asm: Assembler::default(), extension, pinned, slots: 0, wide, pointers, uniforms };
    function.before_records();
    function.records(copies);
    function.wrap_in_frame()
}

/// The inputs that accesses count from, and those that are operands, each in order.
fn inputs_by_role(stage: &LaneStage) -> (Vec<usize>, Vec<usize>) {
    let (mut pointers, mut uniforms) = (Vec::new(), Vec::new());
    for node in &stage.nodes {
        let is_access = node.op.counts_from_base();
        for (position, &arg) in node.args.iter().enumerate() {
            if let Op::Given(input) = stage.nodes[arg].op {
                if is_access && position == 0 { &mut pointers } else { &mut uniforms }.push(input);
            }
        }
    }
    (distinct(pointers), distinct(uniforms))
}

/// The values that steps read but do not change, the most read first.
fn invariants_by_use(steps: &[WideStep]) -> Vec<Value> {
    let mut reads = Vec::new();
    for step in steps {
        reads.append(&mut step.uses());
    }
    reads.retain(|value| !matches!(value, Value::Local(_) | Value::Partial { .. }));
    reads.arrange();
    let mut by_value: Vec<&[Value]> = reads.chunk_by(Value::eq).collect();
    by_value.arrange_by_key(|reads| Reverse(reads.len()));
    by_value.iter().map(|reads| reads[0]).collect()
}

impl Function<'_> {
    pub fn vector(&self, number: usize) -> Arg {
        self.extension.register(number, 4).into()
    }

    pub fn pinned_register(&self, value: Value) -> Option<usize> {
        self.pinned
            .iter()
            .position(|&pinned| pinned == value)
            .map(|position| self.extension.registers() - 1 - position)
    }

    pub fn slot(&self, slot: usize) -> MemoryOperand {
        MemoryOperand::with_base_displ(RSP, (slot * self.extension.bytes()) as i64)
    }

    pub fn first_free_slot(&self) -> usize {
        TAIL_MASK_SLOT + 1 + self.uniforms.len()
    }

    /// Where an invariant is in memory, if it is not pinned. Constants are there even if they are.
    pub fn home(&mut self, value: Value) -> Arg {
        let lanes = self.extension.words();
        let halves = |bits: u64| [bits as u32, (bits >> 32) as u32];
        let words: Vec<u32> = match value {
            Value::Double(bits) => halves(bits).repeat(lanes / 2),
            Value::CountingDoubles(first) => {
                (first..first + lanes / 2).flat_map(|lane| halves(lane as u64)).collect()
            }
            Value::Splat(bits) => vec![bits; lanes],
            Value::Counting(first) => (first..first + lanes).map(|lane| lane as u32).collect(),
            Value::LowBytes(size) => {
                let source = |byte: usize| ((byte % 16 / size * 4 + byte % size) % 16) as u8;
                (0..lanes)
                    .map(|word| u32::from_le_bytes([0, 1, 2, 3].map(|byte| source(4 * word + byte))))
                    .collect()
            }
            Value::JoinHalves(size) => {
                (0..lanes).map(|word| ((word / size * 4 + word % size) % lanes) as u32).collect()
            }
            Value::Places(places) => (0..lanes).map(|lane| (places >> (4 * lane)) as u32 & 15).collect(),
            Value::PlacesInTwo(places, in_second) => {
                let start = |lane: usize| u32::from(in_second >> lane & 1) * lanes as u32;
                (0..lanes).map(|lane| start(lane) + ((places >> (4 * lane)) as u32 & 15)).collect()
            }
            Value::Lanes(set) => (0..lanes).map(|lane| u32::from(set >> lane & 1).wrapping_neg()).collect(),
            Value::TailMask => return self.slot(TAIL_MASK_SLOT).into(),
            Value::Input(input) => {
                return self
                    .slot(TAIL_MASK_SLOT + 1 + self.uniforms.partition_point(|&other| other < input))
                    .into();
            }
            Value::Local(_) | Value::Partial { .. } => unreachable!("{value:?} is not an invariant"),
        };
        self.asm.constant(words)
    }

    fn field(offset: i32) -> MemoryOperand {
        MemoryOperand::with_base_displ(RECORD, offset.into())
    }

    fn pointer(&mut self, input: usize) -> Register {
        POINTERS.get(self.pointers.partition_point(|&other| other < input)).copied().unwrap_or_else(|| {
            self.asm.emit(Mov_r64_rm64, &[BORROWED.into(), Self::field(input_offset(input)).into()]);
            BORROWED
        })
    }

    pub fn address(&mut self, Elements { input, size, step, ahead }: Elements) -> MemoryOperand {
        let offset = ahead * size as i64;
        let (index, scale) = match step * size as i64 {
            scale @ (1 | 2 | 4 | 8) => (LANE, scale as u32),
            bytes => {
                self.asm.emit(Imul_r64_rm64_imm8, &[SCALED_LANE.into(), LANE.into(), (bytes as i32).into()]);
                (SCALED_LANE, 1)
            }
        };
        let base = self.pointer(input);
        MemoryOperand::with_base_index_scale_displ_size(base, index, scale, offset, u32::from(offset != 0))
    }

    /// Copies the elements of a tail to or from the staging slot, one by one.
    pub fn copy_tail(&mut self, step: &WideStep, elements: Elements) {
        let memory = self.address(elements);
        self.asm.emit(Lea_r64_m, &[BORROWED.into(), memory.into()]);
        self.asm.emit(Mov_r64_rm64, &[LIMIT.into(), END.into()]);
        self.asm.emit(Sub_r64_rm64, &[LIMIT.into(), LANE.into()]);
        let size = elements.size as u32;
        let [memory, staging] = [BORROWED, RSP].map(|base| {
            MemoryOperand::with_base_index_scale_displ_size(base, LIMIT, size, -i64::from(size), 1)
        });
        let (from, to) =
            if matches!(step, WideStep::LaneStage(_)) { (memory, staging) } else { (staging, memory) };
        let (load, store, element) = match size {
            1 => (Movzx_r32_rm8, Mov_rm8_r8, R9L),
            2 => (Movzx_r32_rm16, Mov_rm16_r16, R9W),
            _ => (Mov_r32_rm32, Mov_rm32_r32, R9D),
        };
        let again = self.asm.label_here();
        self.asm.emit(load, &[R9D.into(), from.into()]);
        self.asm.emit(store, &[to.into(), element.into()]);
        self.asm.emit(Dec_rm64, &[LIMIT.into()]);
        self.asm.jump(Jne_rel32_64, again);
    }

    fn load(&mut self, number: usize, source: Arg) {
        self.asm.emit(self.extension.pick(LOAD), &[self.vector(number), source]);
    }

    fn spill_first_register(&mut self, value: Value) {
        let home = self.home(value);
        self.asm.emit(self.extension.pick(STORE), &[home, self.vector(0)]);
    }

    /// Sets up what is the same for every record: the tail's mask, and the pinned constants.
    fn before_records(&mut self) {
        let (lanes, words) = (self.wide.lanes(), self.extension.words());
        // A window into ones followed by zeros, that starts as many lanes before the zeros as the tail has.
        let ones_then_zeros = self.asm.constant([vec![u32::MAX; words], vec![0; words]].concat());
        self.asm.emit(Lea_r64_m, &[R9.into(), ones_then_zeros]);
        self.asm.emit(Mov_r64_rm64, &[LIMIT.into(), END.into()]);
        self.asm.emit(Sub_r64_rm64, &[LIMIT.into(), START.into()]);
        self.asm.emit(And_rm64_imm8, &[LIMIT.into(), (lanes as i32 - 1).into()]);
        self.asm.emit(Neg_rm64, &[LIMIT.into()]);
        self.load(
            0,
            MemoryOperand::with_base_index_scale_displ_size(
                R9,
                LIMIT,
                self.wide.lane_size as u32,
                4 * words as i64,
                1,
            )
            .into(),
        );
        self.spill_first_register(Value::TailMask);
        if self.extension == Extension::Avx512 {
            self.asm.emit(EVEX_Vpmovd2m_kr_zmm, &[TAIL.into(), self.vector(0)]);
        }
        for value in self.pinned.clone() {
            if let Some(number) = self
                .pinned_register(value)
                .filter(|_| !matches!(value, Value::Input(_) | Value::Partial { .. }))
            {
                let home = self.home(value);
                self.load(number, home);
            }
        }
    }

    fn read_record(&mut self, copies: usize) {
        let stage = &self.wide.stage;
        for (&input, register) in self.pointers.iter().zip(POINTERS) {
            self.asm.emit(Mov_r64_rm64, &[register.into(), Self::field(input_offset(input)).into()]);
        }
        for input in self.uniforms.clone() {
            let pinned = self.pinned_register(Value::Input(input));
            let is_double =
                stage.nodes.iter().any(|node| node.op == Op::Given(input) && node.ty.bytes() == 8);
            let broadcast = match self.wide.lane_size {
                LaneSize::Byte => VEX_Vpbroadcastb_ymm_xmmm8,
                _ if is_double => VEX_Vbroadcastsd_ymm_m64,
                _ => self.extension.pick([VEX_Vbroadcastss_ymm_m32, EVEX_Vbroadcastss_zmm_k1z_xmmm32]),
            };
            self.asm.emit(
                broadcast,
                &[self.vector(pinned.unwrap_or(0)), Self::field(input_offset(input)).into()],
            );
            if pinned.is_none() {
                self.spill_first_register(Value::Input(input));
            }
        }
        for (fold, (_, op, ty)) in stage.folds().into_iter().enumerate() {
            let identity = self.home(Value::constant(op.identity(ty), ty.bytes()));
            for copy in 0..copies {
                self.pinned_register(Value::Partial { fold, copy })
                    .into_iter()
                    .for_each(|number| self.load(number, identity));
            }
        }
    }

    fn records(&mut self, copies: usize) {
        let (wide, stage) = (self.wide, &self.wide.stage);
        let (next_record, done) = (self.asm.label_here(), self.asm.label());
        self.read_record(copies);
        self.asm.emit(Mov_r64_rm64, &[LANE.into(), START.into()]);
        for copies in COPIES.into_iter().filter(|&fewer| fewer <= copies) {
            self.lane_loop(copies);
            self.asm.emit(Cmp_r64_rm64, &[LANE.into(), END.into()]);
            self.asm.jump(Jge_rel32_64, done);
        }
        allocate::emit(self, &select::body(wide, Extent::Tail));
        self.asm.place(done);
        allocate::emit(self, &select::totals(wide, copies, &|fold| Self::field(result_offset(stage, fold))));
        self.asm.emit(Add_rm64_imm32, &[RECORD.into(), (record_bytes(stage) as i32).into()]);
        self.asm.emit(Cmp_r64_rm64, &[RECORD.into(), LAST_RECORD.into()]);
        self.asm.jump(Jb_rel32_64, next_record);
    }

    /// Runs `copies` vectors at a time, while that many are left.
    fn lane_loop(&mut self, copies: usize) {
        let lanes = (copies * self.wide.lanes()) as i32;
        let after = self.asm.label();
        self.asm
            .emit(Lea_r64_m, &[LIMIT.into(), MemoryOperand::with_base_displ(END, (-lanes).into()).into()]);
        self.asm.emit(Cmp_r64_rm64, &[LANE.into(), LIMIT.into()]);
        self.asm.jump(Jg_rel32_64, after);
        let again = self.asm.label_here();
        allocate::emit(self, &select::body(self.wide, Extent::Copies(copies)));
        self.asm.emit(Add_rm64_imm32, &[LANE.into(), lanes.into()]);
        self.asm.emit(Cmp_r64_rm64, &[LANE.into(), LIMIT.into()]);
        self.asm.jump(Jle_rel32_64, again);
        self.asm.place(after);
    }

    /// Adds the exit, and then the entry, now that the size of the frame is known.
    fn wrap_in_frame(mut self) -> Assembler {
        let saved = &POINTERS[1..self.pointers.len().clamp(1, POINTERS.len())];
        if self.wide.stage.caching == Caching::Bypass {
            // Other threads may otherwise see such stores late.
            self.asm.emit(Sfence, &[]);
        }
        self.asm.emit(VEX_Vzeroupper, &[]);
        self.asm.emit(
            Lea_r64_m,
            &[RSP.into(), MemoryOperand::with_base_displ(RBP, -8 * saved.len() as i64).into()],
        );
        saved.iter().rev().chain([&RBP]).for_each(|&register| self.asm.emit(Pop_r64, &[register.into()]));
        self.asm.emit(Retnq, &[]);

        let (bytes, alignment) = (self.slots * self.extension.bytes(), self.extension.bytes() as i32);
        self.asm.at_start(|asm| {
            asm.emit(Push_r64, &[RBP.into()]);
            asm.emit(Mov_r64_rm64, &[RBP.into(), RSP.into()]);
            saved.iter().for_each(|&register| asm.emit(Push_r64, &[register.into()]));
            asm.emit(And_rm64_imm8, &[RSP.into(), (-alignment).into()]);
            // Touching the stack every half page keeps a large frame from stepping over the guard page.
            for _ in 0..bytes / (PAGE_BYTES / 2) {
                asm.emit(Sub_rm64_imm32, &[RSP.into(), (PAGE_BYTES as i32 / 2).into()]);
                asm.emit(Mov_rm64_r64, &[MemoryOperand::with_base(RSP).into(), RBP.into()]);
            }
            asm.emit(Sub_rm64_imm32, &[RSP.into(), ((bytes % (PAGE_BYTES / 2)) as i32).into()]);
        });
        self.asm
    }
}
